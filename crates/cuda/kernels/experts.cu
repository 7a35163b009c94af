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

// The lowest of the `count` highest ranks among `len`.
template <typename Rank>
DEVICE uint64_t last_chosen(int count, int len, Rank rank) {
    uint64_t last = 0;
    for (int choice = 0; choice < count; choice++) {
        uint64_t best = 0;
        for (int id = lane_index(); id < len; id += 32) {
            if (choice == 0 || rank(id) < last) best = Max()(best, rank(id));
        }
        last = warp_reduce(best, Max());
    }
    return last;
}

// Stores a token's best experts in the order of their ids. Without renormalising, `total` divides each score.
template <typename Rank, typename Score>
DEVICE void choose(const RouteArgs& args, size_t token, Rank rank, Score score, float total) {
    uint64_t last = last_chosen(args.per_token, args.experts, rank);
    if (args.renormalizes) {
        total = 0;
        for (int expert = lane_index(); expert < args.experts; expert += 32) {
            if (rank(expert) >= last) total += score(expert);
        }
        // Sigmoids may all be zero. A softmax's total is at least one, and keeps its bits.
        total = warp_reduce(total, Sum()) + 1e-20f;
    }

    size_t next = token * args.per_token;
    for (int first = 0; first < args.experts; first += 32) {
        int expert = first + lane_index();
        bool is_chosen = expert < args.experts && rank(expert) >= last;
        uint32_t lanes = __ballot_sync(ALL_LANES, is_chosen);
        if (is_chosen) {
            size_t choice = next + __popc(lanes & ((1u << lane_index()) - 1));
            args.chosen[choice] = expert;
            args.weights[choice] = score(expert) / total * (args.scales ? args.scales[expert] : 1);
        }
        next += __popc(lanes);
    }
}

// Both routers have a warp for each token.
KERNEL(route_by_softmax, RouteArgs, 128, 0) {
    begin_kernel();
    size_t token = blockIdx.x * 4 + warp_index();
    if (token >= (size_t)args.tokens) return;
    const float* logits = args.logits + token * args.experts;
    auto rank = [&](int expert) { return ranking(sort_key(logits[expert]), expert); };
    float largest = from_sort_key(ranking_key(last_chosen(1, args.experts, rank)));
    auto score = [&](int expert) { return expf(logits[expert] - largest); };
    float total = 0;
    if (!args.renormalizes) {
        for (int expert = lane_index(); expert < args.experts; expert += 32) total += score(expert);
        total = warp_reduce(total, Sum());
    }
    choose(args, token, rank, score, total);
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
    uint64_t last = last_chosen(args.kept_groups, args.groups, rank);
    for (int expert = lane_index(); expert < args.experts; expert += 32) {
        if (rank(expert / size) < last) keys[expert] = 0;
    }
}

KERNEL(route_by_sigmoid, RouteArgs, 128, 4 * 2 * MAX_EXPERTS * sizeof(uint32_t)) {
    begin_kernel();
    size_t token = blockIdx.x * 4 + warp_index();
    if (token >= (size_t)args.tokens) return;
    const float* logits = args.logits + token * args.experts;
    auto score = [&](int expert) { return times_sigmoid(1, logits[expert]); };
    uint32_t* keys = (uint32_t*)shared_memory() + warp_index() * 2 * MAX_EXPERTS;
    for (int expert = lane_index(); expert < args.experts; expert += 32) {
        keys[expert] = sort_key(score(expert) + (args.bias ? args.bias[expert] : 0));
    }
    __syncwarp();
    if (args.kept_groups < args.groups) keep_best_groups(args, keys, keys + MAX_EXPERTS);
    choose(args, token, [&](int expert) { return ranking(keys[expert], expert); }, score, 1);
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
};

// Gives each expert's choices neighbouring slots, from a multiple of 8 on, and cuts them into tiles.
// Their order varies from run to run, which no result depends on.
KERNEL(group_by_expert, GroupArgs, 256, 2 * MAX_EXPERTS * sizeof(int)) {
    begin_kernel();
    int* counts = (int*)shared_memory();
    int* next_slots = counts + MAX_EXPERTS;
    for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) counts[expert] = 0;
    for (int tile = threadIdx.x; tile < args.tile_count; tile += blockDim.x) args.tiles[tile] = {0, 0, 0};
    __syncthreads();
    for (int choice = threadIdx.x; choice < args.choices; choice += blockDim.x) atomicAdd(&counts[args.chosen[choice]], 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) {
        if (counts[expert] == 0) continue;
        int slot = 0, tile = 0;
        for (int earlier = 0; earlier < expert; earlier++) {
            slot += (counts[earlier] + 7) / 8 * 8;
            tile += (counts[earlier] + args.tile_rows - 1) / args.tile_rows;
        }
        next_slots[expert] = slot;
        for (int done = 0; done < counts[expert]; done += args.tile_rows) {
            args.tiles[tile++] = {expert, slot + done, min(args.tile_rows, counts[expert] - done)};
        }
    }
    __syncthreads();
    for (int choice = threadIdx.x; choice < args.choices; choice += blockDim.x) {
        int slot = atomicAdd(&next_slots[args.chosen[choice]], 1);
        args.row_slots[choice] = slot;
        args.slot_rows[slot] = choice;
    }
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
