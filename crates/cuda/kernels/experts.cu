// A mixture of experts around its products. A choice is one token's use of one expert, and choices are in token order.

#include "product.cuh"

constexpr int MAX_EXPERTS = 1024;

struct RouteArgs {
    const float* logits;
    // These have a value for each expert, or are null.
    const float* bias;
    const float* scales;
    int* chosen;
    float* weights;
    int tokens;
    int experts;
    int per_token;
    int renormalizes;
    int groups;
    int kept_groups;
};

// The lowest of the `count` highest ranks among `len` keys. A lane reads only the keys that are its own modulo 32.
DEVICE uint64_t last_chosen(const uint32_t* keys, int len, int count) {
    uint64_t last = ~0ull;
#pragma unroll 1
    for (int choice = 0; choice < count; choice++) {
        uint64_t best = 0;
#pragma unroll 1
        for (int first = lane_index(); first < len; first += 128) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int id = first + 32 * i;
                uint64_t rank = ranking(keys[id], id);
                if (id < len && (choice == 0 || rank < last)) best = Max()(best, rank);
            }
        }
        last = warp_best(best);
    }
    return last;
}

// What a warp knows of its token's experts.
struct Candidates {
    uint32_t keys[MAX_EXPERTS];
    float scores[MAX_EXPERTS];
    uint32_t group_keys[MAX_EXPERTS];
};

// Stores a token's best experts in the order of their ids. Without renormalising, `total` divides each score.
DEVICE void choose(const RouteArgs& args, size_t token, const Candidates& own, float total) {
    uint64_t last = last_chosen(own.keys, args.experts, args.per_token);
    auto rank = [&](int expert) { return ranking(own.keys[expert], expert); };
    if (args.renormalizes) {
        total = 0;
#pragma unroll 1
        for (int expert = lane_index(); expert < args.experts; expert += 32) total += rank(expert) >= last ? own.scores[expert] : 0;
        // Sigmoids may all be zero. A softmax's total is at least one, and keeps its bits.
        total = warp_reduce(total, Sum()) + 1e-20f;
    }

    size_t next = token * args.per_token;
#pragma unroll 1
    for (int first = 0; first < args.experts; first += 32) {
        int expert = first + lane_index();
        bool is_chosen = expert < args.experts && rank(expert) >= last;
        uint32_t lanes = __ballot_sync(ALL_LANES, is_chosen);
        if (is_chosen) {
            size_t choice = next + __popc(lanes & ((1u << lane_index()) - 1));
            args.chosen[choice] = expert;
            args.weights[choice] = own.scores[expert] / total * (args.scales ? args.scales[expert] : 1);
        }
        next += __popc(lanes);
    }
}

// Puts a token's logits where their scores will be. Eight loads start together.
DEVICE Candidates& load_logits(const RouteArgs& args, size_t token) {
    Candidates& own = ((Candidates*)shared_memory())[warp_index()];
#pragma unroll 1
    for (int first = lane_index(); first < args.experts; first += 256) {
        float logits[8];
#pragma unroll
        for (int i = 0; i < 8; i++) logits[i] = args.logits[token * args.experts + min(first + 32 * i, args.experts - 1)];
#pragma unroll
        for (int i = 0; i < 8; i++) own.scores[first + 32 * i] = logits[i], own.keys[first + 32 * i] = sort_key(logits[i]);
    }
    return own;
}

// Both routers have a warp for each token.
KERNEL(route_by_softmax, RouteArgs, 128, 4 * sizeof(Candidates)) {
    begin_kernel();
    size_t token = blockIdx.x * 4 + warp_index();
    if (token >= (size_t)args.tokens) return;
    Candidates& own = load_logits(args, token);
    float largest = from_sort_key(ranking_key(last_chosen(own.keys, args.experts, 1))), total = 0;
#pragma unroll 1
    for (int expert = lane_index(); expert < args.experts; expert += 32) total += own.scores[expert] = expf(own.scores[expert] - largest);
    choose(args, token, own, warp_reduce(total, Sum()));
}

// Gives the lowest key to the experts outside the best groups. A group counts by the sum of its two best scores.
DEVICE void keep_best_groups(const RouteArgs& args, uint32_t* keys, uint32_t* group_keys) {
    int size = args.experts / args.groups;
    for (int group = lane_index(); group < args.groups; group += 32) {
        uint32_t best = 0, second = 0;
        for (int expert = group * size; expert < (group + 1) * size; expert++) {
            second = max(second, min(best, keys[expert]));
            best = max(best, keys[expert]);
        }
        group_keys[group] = sort_key(from_sort_key(best) + from_sort_key(second));
    }
    __syncwarp();
    auto rank = [&](int group) { return ranking(group_keys[group], group); };
    uint64_t last = last_chosen(group_keys, args.groups, args.kept_groups);
    for (int expert = lane_index(); expert < args.experts; expert += 32) {
        if (rank(expert / size) < last) keys[expert] = 0;
    }
}

KERNEL(route_by_sigmoid, RouteArgs, 128, 4 * sizeof(Candidates)) {
    begin_kernel();
    size_t token = blockIdx.x * 4 + warp_index();
    if (token >= (size_t)args.tokens) return;
    Candidates& own = load_logits(args, token);
#pragma unroll 4
    for (int expert = lane_index(); expert < args.experts; expert += 32) {
        own.scores[expert] = times_sigmoid(1, own.scores[expert]);
        own.keys[expert] = sort_key(own.scores[expert] + (args.bias ? args.bias[expert] : 0));
    }
    __syncwarp();
    if (args.kept_groups < args.groups) keep_best_groups(args, own.keys, own.group_keys);
    choose(args, token, own, 1);
}

struct GroupArgs {
    const int* chosen;
    int* row_slots;
    int* slot_rows;
    ExpertTile* tiles;
    int choices;
    int experts;
    int tile_rows;
    int tile_count;
    int slots;
    int padding;
};

// The sum over the lanes up to this one.
DEVICE uint64_t warp_prefix_sum(uint64_t value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        uint64_t earlier = __shfl_sync(ALL_LANES, value, max(lane_index() - distance, 0));
        if (lane_index() >= distance) value += earlier;
    }
    return value;
}

// Calls `visit` with this thread's choices and their experts. Four loads start together.
template <typename Visit>
DEVICE void for_each_choice(const GroupArgs& args, Visit visit) {
#pragma unroll 1
    for (int first = threadIdx.x; first < args.choices; first += 4 * MAX_EXPERTS) {
        int experts[4];
#pragma unroll
        for (int i = 0; i < 4; i++) experts[i] = args.chosen[min(first + i * MAX_EXPERTS, args.choices - 1)];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (first + i * MAX_EXPERTS < args.choices) visit(first + i * MAX_EXPERTS, experts[i]);
        }
    }
}

// Gives each expert's choices neighbouring slots, from a multiple of 8 on, and cuts them into tiles.
// Their order varies from run to run, which no result depends on. A thread has one expert.
KERNEL(group_by_expert, GroupArgs, MAX_EXPERTS, REDUCE_BYTES + MAX_EXPERTS * sizeof(int)) {
    launch_dependents();
    uint64_t* warp_sums = (uint64_t*)shared_memory();
    int* counters = (int*)(shared_memory() + REDUCE_BYTES);
    int expert = threadIdx.x;
    counters[expert] = 0;
    __syncthreads();
    wait_for_predecessors();
    for_each_choice(args, [&](int, int chosen) { atomicAdd(&counters[chosen], 1); });
    __syncthreads();

    // Slots count in the low word, and tiles in the high one.
    int count = counters[expert], padded = (count + 7) / 8 * 8;
    uint64_t own = (uint64_t)((count + args.tile_rows - 1) / args.tile_rows) << 32 | padded, within_warp = warp_prefix_sum(own);
    if (lane_index() == 31) warp_sums[warp_index()] = within_warp;
    __syncthreads();
    uint64_t by_warp = warp_prefix_sum(warp_sums[lane_index()]), all = __shfl_sync(ALL_LANES, by_warp, 31);
    uint64_t before = __shfl_sync(ALL_LANES, by_warp, warp_index()) - warp_sums[warp_index()] + within_warp - own;
    int slot = (uint32_t)before, tile = before >> 32;
    counters[expert] = slot;
    __syncthreads();

    for_each_choice(args, [&](int choice, int chosen) {
        int own_slot = atomicAdd(&counters[chosen], 1);
        args.row_slots[choice] = own_slot;
        args.slot_rows[own_slot] = choice;
    });
#pragma unroll 1
    for (int done = 0; done < count; done += args.tile_rows) args.tiles[tile++] = {expert, slot + done, min(args.tile_rows, count - done)};
#pragma unroll 1
    for (int unused = count; unused < padded; unused++) args.slot_rows[slot + unused] = -1;
#pragma unroll 1
    for (int unused = (uint32_t)all + threadIdx.x; unused < args.slots; unused += MAX_EXPERTS) args.slot_rows[unused] = -1;
#pragma unroll 1
    for (int unused = (all >> 32) + threadIdx.x; unused < args.tile_count; unused += MAX_EXPERTS) args.tiles[unused] = {0, 0, 0};
}

struct MixArgs {
    const float* results;
    const float* weights;
    float* sums;
    // Where ranks divide the experts: each choice's expert, and the row at which the results of that expert's rank start.
    const int* chosen;
    const int* first_rows;
    int64_t width;
    int per_token;
    int adds;
};

KERNEL(mix_experts, MixArgs, 256, 0) {
    begin_kernel();
    int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= args.width) return;
    float* out = args.sums + blockIdx.x * args.width + column;
    float sum = args.adds ? *out : 0;
    for (int own = 0; own < args.per_token; own++) {
        size_t choice = (size_t)blockIdx.x * args.per_token + own;
        size_t row = choice + (args.first_rows ? args.first_rows[args.chosen[choice]] : 0);
        sum = fmaf(args.results[row * args.width + column], args.weights[choice], sum);
    }
    *out = sum;
}
