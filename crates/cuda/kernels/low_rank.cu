// Adapters, in float32. Two launches serve all of a step's adapters, for every part and expert of a product.
//
// With many rows, a warp takes a group of 8 slots, which mostly share their update. That changes no bit.

#include "norm.cuh"
#include "product.cuh"

// So many inputs have a sum of their own, and these are added in order.
constexpr int SEGMENT = 1024;

struct Update {
    // `[rank, inputs]`.
    const float* a;
    // `[rank, outputs]`, already scaled.
    const float* b;
    // Zero where the adapter leaves the layer alone.
    int64_t rank;
};

struct LowRankArgs {
    float* results[MAX_PARTS];
    int64_t outputs[MAX_PARTS];
    // By adapter, expert and part.
    const Update* updates;
    // Each token's adapter, or -1.
    const int* token_adapters;
    // Each row's expert, or null.
    const int* chosen;
    // As in `ProductArgs`.
    const int* slot_rows;
    const float* inputs;
    // By row, part, segment and rank.
    float* shrunk;
    int width;
    int max_rank;
    int experts;
    // The rows of results for each token, and for each row of inputs.
    int per_token;
    int per_input;
    int parts;
    int slots;
    int segments;
};

// Some neighbouring slots, for one part. Lane `i` knows slot `i % ROWS`.
template <int ROWS>
struct AdaptedGroup {
    int row = -1;
    int index = -1;
    Update update = {};

    DEVICE AdaptedGroup(const LowRankArgs& args, int group, int part) {
        launch_dependents();
        // An earlier kernel chooses the experts.
        if (args.chosen) wait_for_predecessors();
        int slot = group * ROWS + lane_index() % ROWS;
        if (slot < args.slots) row = args.slot_rows ? args.slot_rows[slot] : slot;
        int adapter = row < 0 ? -1 : args.token_adapters[row / args.per_token], expert = row >= 0 && args.chosen ? args.chosen[row] : 0;
        if (adapter >= 0) index = (adapter * args.experts + expert) * args.parts + part, update = args.updates[index];
        wait_for_predecessors();
    }

    // Calls `visit` with each update, and this lane's row if that has it, or else -1.
    template <typename Visit>
    DEVICE void for_each_update(Visit visit) const {
        uint32_t pending = __ballot_sync(ALL_LANES, update.rank > 0);
#pragma unroll 1
        while (pending) {
            auto of_first = [first = __ffs(pending) - 1](auto value) { return __shfl_sync(ALL_LANES, value, first); };
            bool has_it = index == of_first(index);
            Update shared = {(const float*)of_first((uint64_t)update.a), (const float*)of_first((uint64_t)update.b), of_first((int)update.rank)};
            pending &= ~__ballot_sync(ALL_LANES, has_it);
            visit(shared, has_it ? row : -1);
        }
    }
};

DEVICE float* shrunk_row(const LowRankArgs& args, int row, int part) {
    return args.shrunk + ((size_t)row * args.parts + part) * args.segments * args.max_rank;
}

// A warp has one segment of `SIDE` rows and `SIDE` ranks, and a block two such runs of ranks for two groups of rows.
template <int SIDE>
DEVICE void shrink(const LowRankArgs& args) {
    int part = blockIdx.z % args.parts, segment = blockIdx.z / args.parts, first_rank = (blockIdx.y * 2 + warp_index() % 2) * SIDE;
    int first = segment * SEGMENT + lane_index() * 4;
    AdaptedGroup<SIDE>(args, blockIdx.x * 2 + warp_index() / 2, part).for_each_update([&](Update update, int own_row) {
        if (first_rank >= update.rank) return;
        int input_rows[SIDE];
#pragma unroll
        for (int i = 0; i < SIDE; i++) input_rows[i] = __shfl_sync(ALL_LANES, max(own_row, 0) / args.per_input, i);
        float sums[SIDE * SIDE] = {};
        auto add = [&](int at, int width) {
            float4 inputs[SIDE];
#pragma unroll
            for (int i = 0; i < SIDE; i++) inputs[i] = load_four(args.inputs + (size_t)input_rows[i] * args.width, at, width);
#pragma unroll
            for (int rank = 0; rank < SIDE; rank++) {
                float4 weights = load_four(update.a + (size_t)min(first_rank + rank, (int)update.rank - 1) * args.width, at, width);
#pragma unroll
                for (int i = 0; i < SIDE; i++) sums[i * SIDE + rank] = add_products(sums[i * SIDE + rank], inputs[i], weights);
            }
        };
        // Groups of rows always have such a width.
        if (SIDE > 1 || args.width % 4 == 0) {
#pragma unroll(SIDE == 1 ? 8 : 1)
            for (int at = 0; at < SEGMENT; at += 128) {
                if (SIDE > 1 && segment * SEGMENT + at >= args.width) break;
                add(first + at, args.width & ~3);
            }
        } else {
#pragma unroll 1
            for (int at = 0; at < SEGMENT; at += 128) add(first + at, args.width);
        }
        warp_reduce_scatter<32>(sums);
        constexpr int KEPT = SIDE == 1 ? 1 : SIDE * SIDE / 32;
        int own = lane_index() * KEPT, row = __shfl_sync(ALL_LANES, own_row, own / SIDE % SIDE);
#pragma unroll
        for (int i = 0; i < KEPT; i++) {
            int rank = first_rank + own % SIDE + i;
            if (own < SIDE * SIDE && row >= 0 && rank < update.rank) shrunk_row(args, row, part)[segment * args.max_rank + rank] = sums[i];
        }
    });
}

// So many ranks of a group's shrunk rows are in shared memory at a time.
constexpr int RANKS_AT_A_TIME = 16;

// A block has a group of rows, and a thread four of their outputs.
template <int ROWS>
DEVICE void expand(const LowRankArgs& args) {
    int part = blockIdx.z, outputs = args.outputs[part], at = (blockIdx.y * blockDim.x + threadIdx.x) * 4;
    if ((int)(blockIdx.y * blockDim.x * 4) >= outputs) return;
    float* factors = (float*)shared_memory();
    AdaptedGroup<ROWS>(args, blockIdx.x, part).for_each_update([&](Update update, int own_row) {
        float4 sums[ROWS] = {};
#pragma unroll 1
        for (int first = 0; first < update.rank; first += RANKS_AT_A_TIME) {
            float4 weights[RANKS_AT_A_TIME];
#pragma unroll
            for (int i = 0; i < RANKS_AT_A_TIME; i++) {
                weights[i] = load_four(update.b + (size_t)min(first + i, (int)update.rank - 1) * outputs, at, outputs);
            }
            int rank = first + threadIdx.x / ROWS;
            float factor = 0;
            if (threadIdx.x < RANKS_AT_A_TIME * ROWS && own_row >= 0 && rank < update.rank) {
                const float* partials = shrunk_row(args, own_row, part) + rank;
#pragma unroll 8
                for (int segment = 0; segment < args.segments; segment++) factor += partials[segment * args.max_rank];
            }
            __syncthreads();  // No warp still reads the factors before.
            if (threadIdx.x < RANKS_AT_A_TIME * ROWS) factors[threadIdx.x] = factor;
            __syncthreads();
#pragma unroll
            for (int i = 0; i < RANKS_AT_A_TIME * ROWS; i++) {
                float4 &sum = sums[i % ROWS], b = weights[i / ROWS];
                sum = {fmaf(b.x, factors[i], sum.x), fmaf(b.y, factors[i], sum.y), fmaf(b.z, factors[i], sum.z), fmaf(b.w, factors[i], sum.w)};
            }
        }
        int rows[ROWS] = {};
        float4 old[ROWS];
        auto results = [&](int i) { return args.results[part] + (size_t)max(rows[i], 0) * outputs; };
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            rows[i] = __shfl_sync(ALL_LANES, own_row, i);
            old[i] = load_four(results(i), rows[i] < 0 ? outputs : at, outputs);
        }
#pragma unroll
        for (int i = 0; i < ROWS; i++) store_four(results(i), rows[i] < 0 ? outputs : at, outputs, add_fours(old[i], sums[i]));
    });
}

SHARING_KERNEL(low_rank_shrink_1, LowRankArgs, 128, 0, 5) { shrink<1>(args); }
SHARING_KERNEL(low_rank_shrink_8, LowRankArgs, 128, 0, 3) { shrink<8>(args); }
SHARING_KERNEL(low_rank_expand_1, LowRankArgs, 128, RANKS_AT_A_TIME * 4, 4) { expand<1>(args); }
SHARING_KERNEL(low_rank_expand_8, LowRankArgs, 128, RANKS_AT_A_TIME * 8 * 4, 3) { expand<8>(args); }
