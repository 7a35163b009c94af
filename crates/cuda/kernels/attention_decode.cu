// Attention for a few queries, which memory limits: a block for each split, and a kernel that folds their results.
//
// A block's four warps all have the same queries. Each scores a quarter of a tile's keys, and then sums a quarter of the
// dimensions of its values. FP8 widens in registers.

#include "attention.cuh"

template <int SIZE, bool IS_FP8>
struct Decode {
    static constexpr int KEYS = TILE_KEYS<SIZE>;
    static constexpr int PIECES = SIZE * (IS_FP8 ? 1 : 2) / 16;
    // The padding spreads a matrix's rows over the banks.
    static constexpr int ROW = 16 * PIECES + 16;
    // A stage has a tile's keys and then its values. Three blocks fit on Hopper's processors.
    static constexpr int STAGE_BYTES = 2 * KEYS * ROW;
    static constexpr int STAGES = (70 << 10) / STAGE_BYTES < 2 ? 2 : (70 << 10) / STAGE_BYTES > 4 ? 4 : (70 << 10) / STAGE_BYTES;
    static constexpr int SCORES_AT = STAGES * STAGE_BYTES;
    static constexpr int RUNS_AT = SCORES_AT + 16 * KEYS * 4;
    static constexpr int BYTES = RUNS_AT + SPLIT / RUN * 8;

    static DEVICE uint8_t* stage(int tile) { return shared_memory() + tile % STAGES * STAGE_BYTES; }
    // Where each run of the split's keys starts.
    static DEVICE const uint8_t** runs() { return (const uint8_t**)(shared_memory() + RUNS_AT); }

    // Keys outside the range become zeros, since their slots may hold anything. It commits a group even past the last
    // tile, so that the number to wait for stays the same.
    static DEVICE void fetch(const AttentionArgs& args, KeyRange range, int tile) {
        if (tile * KEYS < range.high) {
            uint32_t first = threadIdx.x / PIECES, at = threadIdx.x % PIECES * 16;
#pragma unroll
            for (uint32_t key = first, turn = 0; turn < KEYS * PIECES / 128; turn++, key += 128 / PIECES) {
                bool is_valid = range.contains(tile * KEYS + key) && (int)at < args.head_bytes;
                const uint8_t* from = runs()[(tile * KEYS + key) % SPLIT / RUN] + (is_valid ? key % RUN * args.head_bytes + at : 0);
                copy_async(stage(tile) + key * ROW + at, from, is_valid);
                copy_async(stage(tile) + (KEYS + key) * ROW + at, from + value_offset(args), is_valid);
            }
        }
        commit_copies();
    }

    // Stores the scores of this warp's keys.
    static DEVICE void score(const uint32_t (&queries)[SIZE / 16][4], const uint8_t* keys) {
        constexpr int GROUPS = KEYS / 32;
        int lane = lane_index(), first_group = warp_index() * GROUPS;
        float scores[GROUPS][4] = {};
#pragma unroll
        for (int quad = 0; quad < PIECES / 4; quad++) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                uint32_t b[4];
                load_matrices(b, keys + ((first_group + group) * 8 + lane % 8) * ROW + quad * 64 + lane / 8 * 16);
#pragma unroll
                for (int i = 0; i < (IS_FP8 ? 4 : 2); i++) {
                    uint2 step = IS_FP8 ? fp8_to_halves(b[i]) : uint2{b[2 * i % 4], b[2 * i % 4 + 1]};
                    mma(scores[group], queries[quad * (IS_FP8 ? 4 : 2) + i], step.x, step.y);
                }
            }
        }
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            const float(&own)[4] = scores[group];
            ((float4*)(shared_memory() + SCORES_AT))[(first_group + group) * 32 + lane] = {own[0], own[1], own[2], own[3]};
        }
    }

    static DEVICE void add_values(float (&results)[SIZE / 8], const float (&weights)[KEYS / 2], const uint8_t* values) {
#pragma unroll
        for (int pair = 0; pair < KEYS / 32; pair++) {
            uint32_t words[2][4];
            pack_weights(words[0], weights, 2 * pair);
            pack_weights(words[1], weights, 2 * pair + 1);
#pragma unroll
            for (int piece = 0; piece < PIECES / 4; piece++) {
                uint32_t b[4];
                load_matrices_transposed(b, values + (pair * 32 + lane_index()) * ROW + (warp_index() * PIECES / 4 + piece) * 16);
#pragma unroll
                for (int step = 0; step < 2; step++) {
                    if constexpr (IS_FP8) {
                        // A word has two dimensions of two keys. The even dimensions make one product, and the odd another.
                        uint2 low = fp8_to_halves(__byte_perm(b[2 * step], 0, 0x3120));
                        uint2 high = fp8_to_halves(__byte_perm(b[2 * step + 1], 0, 0x3120));
                        mma(&results[piece * 8], words[step], low.x, high.x);
                        mma(&results[piece * 8 + 4], words[step], low.y, high.y);
                    } else {
                        mma(&results[piece * 4], words[step], b[2 * step], b[2 * step + 1]);
                    }
                }
            }
        }
    }

    // The dimension of this lane's result `i`.
    static DEVICE int dimension(int i) {
        int within = IS_FP8 ? i / 8 * 16 + lane_index() % 4 * 4 + i % 2 * 2 + i / 4 % 2 : i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
        return warp_index() * (SIZE / 4) + within;
    }

    static DEVICE void run(const AttentionArgs& args) {
        launch_dependents();
        AttentionItem item = args.items[blockIdx.x];
        if (item.queries == 0) return;
        KeyRange range = key_range(args, item);
        if (threadIdx.x < SPLIT / RUN) runs()[threadIdx.x] = cached_run(args, range, item.split * SPLIT + threadIdx.x * RUN);
        WarpQueries queries(args, item, 0);
        float scale = key_scale(args, blockIdx.y);
        __syncthreads();  // The runs are found.
        wait_for_predecessors();

        int first_tile = range.low / KEYS;
#pragma unroll 1
        for (int tile = first_tile; tile < first_tile + STAGES - 1; tile++) fetch(args, range, tile);
        uint32_t fragments[SIZE / 16][4];
        queries.load(fragments, args, item);
        float results[SIZE / 8] = {};
        for (int tile = first_tile; tile * KEYS < range.high; tile++) {
            wait_for_copies<STAGES - 2>();
            __syncthreads();  // This tile has arrived, and no warp still reads the one before or its scores.
            fetch(args, range, tile + STAGES - 1);
            score(fragments, stage(tile));
            __syncthreads();  // Every warp's scores are stored.
            float scores[KEYS / 2];
#pragma unroll
            for (int i = 0; i < KEYS / 2; i += 4) {
                float4 group = ((const float4*)(shared_memory() + SCORES_AT))[i / 4 * 32 + lane_index()];
                scores[i] = group.x, scores[i + 1] = group.y, scores[i + 2] = group.z, scores[i + 3] = group.w;
            }
            scale_rows(results, queries.weigh(scores, args, tile * KEYS, scale));
            add_values(results, scores, stage(tile) + KEYS * ROW);
        }

#pragma unroll
        for (int own = 0; own < 2; own++) {
            Softmax split = queries.end_split(own);
            if (!queries.exists(own)) continue;
            float* partial = queries.begin_partial(args, item, own, split, dimension(0) == 0);
#pragma unroll
            for (int i = 0; i < SIZE / 8; i++) {
                if (i % 4 / 2 == own && dimension(i) < args.head_size) partial[dimension(i)] = results[i];
            }
        }
    }
};

#define DECODE_OF(NAME, SIZE, IS_FP8)                                                                               \
    SHARING_KERNEL(decode_attention_##NAME##_##SIZE, AttentionArgs, 128, (Decode<SIZE, IS_FP8>::BYTES), (SIZE > 128 ? 2 : 3)) { \
        Decode<SIZE, IS_FP8>::run(args);                                                                            \
    }
#define DECODE(SIZE) DECODE_OF(f16, SIZE, false) DECODE_OF(fp8, SIZE, true)

DECODE(64)
DECODE(128)
DECODE(256)

KERNEL(merge_splits, AttentionArgs, 128, 0) {
    // So many splits' loads start together.
    constexpr int BATCH = 12;
    launch_dependents();
    MergeItem item = args.merges[blockIdx.x];
    int head = blockIdx.y, size = args.head_size, kv_head = head / (args.query_heads / args.kv_heads);
    float scale = value_scale(args, kv_head);
    wait_for_predecessors();
    for (int at = threadIdx.x; at < size; at += blockDim.x) {
        Softmax folded;
        float value = 0;
        for (int first = 0; first < item.splits; first += BATCH) {
            Softmax splits[BATCH];
            float values[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                size_t row = item.partial_row + min(first + i, item.splits - 1) * item.stride;
                const float* partial = args.partials + (row * args.query_heads + head) * (size + 2);
                values[i] = partial[at];
                splits[i] = {partial[size], partial[size + 1]};
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                bool exists = first + i < item.splits;
                value = fold_value(value, exists ? values[i] : 0, folded.fold(exists ? splits[i] : Softmax()));
            }
        }
        args.out[((size_t)item.row * args.query_heads + head) * size + at] = value * final_factor(args, head, folded, scale);
    }
}
