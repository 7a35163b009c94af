// Attention for a few queries, which memory limits: a block for each split, and a kernel that folds their results.
//
// A block's four warps all have the same queries. Each weighs a quarter of a tile's keys, and then sums a quarter of the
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
    static constexpr int STAGES = STAGE_BYTES < 12 << 10 ? 4 : STAGE_BYTES < 24 << 10 ? 3 : 2;

    // What the warps exchange, after the stages.
    struct Exchange {
        // Where each run of the split's keys starts.
        const uint8_t* runs[SPLIT / RUN];
        // By the lane's queries, and by warp.
        float2 tops[8][4];
        // By warp, and by lane.
        float2 sums[4][32];
        // By step, and by lane.
        uint4 weights[KEYS / 16][32];
    };
    static constexpr int BYTES = STAGES * STAGE_BYTES + sizeof(Exchange);

    static DEVICE uint8_t* stage(uint32_t tile) { return shared_memory() + tile % STAGES * STAGE_BYTES; }
    static DEVICE Exchange& exchange() { return *(Exchange*)(shared_memory() + STAGES * STAGE_BYTES); }

    // Each warp copies its own keys, and their values. Those outside the range become zeros, since their slots may hold
    // anything. It commits a group even past the last tile, so that the number to wait for stays the same.
    static DEVICE void fetch(const AttentionArgs& args, KeyRange range, int tile) {
        constexpr int KEYS_A_TURN = 32 / PIECES, TURNS = KEYS / 4 / KEYS_A_TURN;
        uint32_t first = threadIdx.x / 32 * (KEYS / 4) + threadIdx.x % 32 / PIECES, at = threadIdx.x % PIECES * 16;
        uint8_t* to = stage(tile) + first * ROW + at;
        const uint8_t* run = exchange().runs[(tile * KEYS + first) % SPLIT / RUN];
        if (tile * KEYS >= range.low && (tile + 1) * KEYS <= range.high && args.head_bytes == 16 * PIECES) {
            const uint8_t* keys = run + first % RUN * 16 * PIECES + at;
            const uint8_t* values = keys + value_offset(args);
#pragma unroll
            for (int turn = 0; turn < TURNS; turn++) {
                copy_async(to + turn * KEYS_A_TURN * ROW, keys + turn * 512);
                copy_async(to + (KEYS + turn * KEYS_A_TURN) * ROW, values + turn * 512);
            }
        } else if (tile * KEYS < range.high) {
#pragma unroll 1
            for (uint32_t key = first; key < first + KEYS / 4; key += KEYS_A_TURN, to += KEYS_A_TURN * ROW) {
                bool is_valid = range.contains(tile * KEYS + key) && (int)at < args.head_bytes;
                const uint8_t* from = run + (is_valid ? key % RUN * args.head_bytes + at : 0);
                copy_async(to, from, is_valid);
                copy_async(to + KEYS * ROW, from + value_offset(args), is_valid);
            }
        }
        commit_copies();
    }

    // Of this warp's keys.
    static DEVICE void score(float (&scores)[KEYS / 8], const uint32_t (&queries)[SIZE / 16][4], const uint8_t* keys) {
        constexpr int GROUPS = KEYS / 32;
        int lane = lane_index(), first_group = warp_index() * GROUPS;
#pragma unroll
        for (int quad = 0; quad < PIECES / 4; quad++) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                uint32_t b[4];
                load_matrices(b, keys + ((first_group + group) * 8 + lane % 8) * ROW + quad * 64 + lane / 8 * 16);
#pragma unroll
                for (int i = 0; i < (IS_FP8 ? 4 : 2); i++) {
                    uint2 step = IS_FP8 ? fp8_to_halves(b[i]) : uint2{b[2 * i % 4], b[2 * i % 4 + 1]};
                    mma(&scores[group * 4], queries[quad * (IS_FP8 ? 4 : 2) + i], step.x, step.y);
                }
            }
        }
    }

    // `WarpQueries::weigh` for a warp that has a quarter of the scores. It leaves the weights in the exchange.
    static DEVICE float2 weigh(WarpQueries& queries, float (&scores)[KEYS / 8], const AttentionArgs& args, int tile, float scale) {
        Exchange& shared = exchange();
        int warp = warp_index(), lane = lane_index();
        scale = queries.cap_and_mask(scores, args, tile * KEYS + warp * (KEYS / 4), scale);
        float2 tops = shared_tops(top_scores(scores, scale));
        if (lane % 4 == 0) shared.tops[lane / 4][warp] = tops;
        __syncthreads();  // Every warp's largest scores are stored, and its values have arrived.
#pragma unroll
        for (float2 other : shared.tops[lane / 4]) tops = make_float2(fmaxf(tops.x, other.x), fmaxf(tops.y, other.y));
        float2 factors = queries.raise(tops);
        shared.sums[warp][lane] = queries.exponentiate<KEYS / 8>(scores, scale);
#pragma unroll
        for (int group = 0; group < KEYS / 32; group++) {
            int index = warp * (KEYS / 32) + group;
            const float* own = &scores[group * 4];
            ((uint2*)&shared.weights[index / 2][lane])[index % 2] = {pack_halves(own[0], own[1]), pack_halves(own[2], own[3])};
        }
        return factors;
    }

    static DEVICE void add_values(float (&results)[SIZE / 8], const uint8_t* values) {
#pragma unroll
        for (int pair = 0; pair < KEYS / 32; pair++) {
            uint4 first = exchange().weights[2 * pair][lane_index()], second = exchange().weights[2 * pair + 1][lane_index()];
            uint32_t words[2][4] = {{first.x, first.y, first.z, first.w}, {second.x, second.y, second.z, second.w}};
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
        if (threadIdx.x < SPLIT / RUN) exchange().runs[threadIdx.x] = cached_run(args, range, item.split * SPLIT + threadIdx.x * RUN);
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
            __syncwarp();
            float scores[KEYS / 8] = {};
            score(scores, fragments, stage(tile));
            float2 factors = weigh(queries, scores, args, tile, scale);
            // Every warp has left the tile before, or it would not have stored its scores.
            fetch(args, range, tile + STAGES - 1);
            __syncthreads();  // Every warp's weights are stored.
            const auto& sums = exchange().sums;
            queries.add_weights<4>(factors, {sums[0][lane_index()], sums[1][lane_index()], sums[2][lane_index()], sums[3][lane_index()]});
            scale_rows(results, factors);
            add_values(results, stage(tile) + KEYS * ROW);
        }

#pragma unroll
        for (int own = 0; own < 2; own++) {
            Softmax split = queries.end_split(own);
            if (!queries.exists(own)) continue;
            float* partial = queries.begin_partial(args, item, own, item.split, split, dimension(0) == 0);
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

// A thread for each dimension of a head. Of each 32 splits, a lane finds the factors of one, and shares them.
SHARING_KERNEL(merge_splits, AttentionArgs, 128, 0, 5) {
    launch_dependents();
    MergeItem item = args.merges[blockIdx.x];
    int head = blockIdx.y, size = args.head_size, lane = lane_index();
    float scale = value_scale(args, head / (args.query_heads / args.kv_heads));
    uint32_t stride = item.stride * args.query_heads * (size + 2);
    const float* partials = args.partials + ((size_t)item.partial_row * args.query_heads + head) * (size + 2);
    int at = blockIdx.z * blockDim.x + threadIdx.x;
    wait_for_predecessors();
    if (at - lane >= size) return;

    Softmax folded;
    float value = 0;
    for (int first = 0; first < item.splits; first += 32) {
        // All loads start together.
        const float* own = partials + (first + lane) * stride + size;
        Softmax split = first + lane < item.splits ? Softmax{own[0], own[1]} : Softmax();
        float values[32];
#pragma unroll
        for (int i = 0; i < 32; i++) values[i] = first + i < item.splits && at < size ? partials[(first + i) * stride + at] : 0;

        // The largest reference up to each lane's split.
        float joined = fmaxf(folded.largest, split.largest);
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) joined = fmaxf(joined, __shfl_sync(ALL_LANES, joined, max(lane - distance, 0)));
        float before = __shfl_sync(ALL_LANES, joined, max(lane - 1, 0));
        float2 own_factors = Softmax{lane ? before : folded.largest, 0}.fold(split);
#pragma unroll
        for (int i = 0; i < 32; i++) {
            float2 factors = make_float2(__shfl_sync(ALL_LANES, own_factors.x, i), __shfl_sync(ALL_LANES, own_factors.y, i));
            folded.total = fold_value(folded.total, __shfl_sync(ALL_LANES, split.total, i), factors);
            value = fold_value(value, values[i], factors);
        }
        folded.largest = __shfl_sync(ALL_LANES, joined, 31);
    }
    if (at < size) args.out[((size_t)item.row * args.query_heads + head) * size + at] = value * final_factor(args, head, folded, scale);
}
