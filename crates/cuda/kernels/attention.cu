// Attention for prompts and shared prefixes with `mma.sync`, which also decodes with heads wider than 256, and in plain float32.

#include "attention.cuh"

// How a block's warps divide its work. A warp has 16 queries, and its registers hold only a part of a large head's result.
// At 256, the blocks along z share the values. Beyond that, four warps share each head, and add up their scores.
template <int PADDED_SIZE, int QUERIES>
struct Division {
    static constexpr int SIZE = PADDED_SIZE;
    static constexpr bool IS_WIDE = SIZE > 256;
    static constexpr int PARTS = IS_WIDE ? 4 : 1;
    static constexpr int THREADS = QUERIES / 16 * PARTS * 32;
    static constexpr int KEYS = TILE_KEYS<SIZE>;
    // A warp's dimensions of each key, and of each value.
    static constexpr int DEPTH = SIZE / PARTS;
    static constexpr int VALUES = SIZE == 256 ? 128 : DEPTH;

    static DEVICE int first_query() { return warp_index() / PARTS * 16; }
    static DEVICE int first_dimension() { return warp_index() % PARTS * DEPTH; }
    static DEVICE int first_value() { return IS_WIDE ? first_dimension() : blockIdx.z * VALUES; }
};

// Shared memory: two buffers that copies fill in turn, and for an FP8 cache a third with the float16 values.
// Each has a tile's keys and then its values. The queries follow them, or for a wide head the warps' scores.
template <typename D, bool IS_FP8>
struct KeyTiles {
    static constexpr int SIZE = D::SIZE, KEYS = D::KEYS, THREADS = D::THREADS;
    // So many tiles are on their way. A buffer of FP8 is free again once it is widened.
    static constexpr int AHEAD = IS_FP8 ? 2 : 1;
    // So many threads copy from one run.
    static constexpr int SHARING = THREADS / (KEYS / RUN);
    // The padding spreads a matrix's rows over the banks.
    static constexpr int WIDE_ROW = 2 * SIZE + 16;
    static constexpr int RAW_ROW = IS_FP8 ? SIZE : WIDE_ROW;
    static constexpr int PIECES = SIZE * (IS_FP8 ? 1 : 2) / 16;
    static constexpr int END = 2 * KEYS * (2 * RAW_ROW + (IS_FP8 ? WIDE_ROW : 0));
    static constexpr int BYTES = END + (D::IS_WIDE ? THREADS * KEYS / 2 * 4 : 64 * 2 * SIZE);

    static DEVICE uint8_t* raw(int tile) { return shared_memory() + tile % 2 * 2 * KEYS * RAW_ROW; }

    static DEVICE const uint8_t* find_run(const AttentionArgs& args, KeyRange range, int tile) {
        return cached_run(args, range, tile * KEYS + threadIdx.x / SHARING * RUN);
    }

    // Copies from `run`, and finds the next tile's. Keys outside the range become zeros, since their slots may hold
    // anything. It commits a group even past the last tile, so that the number to wait for stays the same.
    static DEVICE void fetch(const AttentionArgs& args, KeyRange range, int tile, const uint8_t*& run) {
        int first = threadIdx.x / SHARING * RUN;
        if (tile * KEYS >= range.low && (tile + 1) * KEYS <= range.high && args.head_bytes == 16 * PIECES) {
            const uint8_t* values = run + value_offset(args);
#pragma unroll
            for (uint32_t turn = 0; turn < RUN * PIECES; turn += SHARING) {
                uint32_t i = turn + threadIdx.x % SHARING;
                if (RUN * PIECES % SHARING && i >= RUN * PIECES) break;
                uint8_t* to = raw(tile) + first * RAW_ROW + i * 16 + i / PIECES * (RAW_ROW - 16 * PIECES);
                copy_async(to, run + i * 16);
                copy_async(to + KEYS * RAW_ROW, values + i * 16);
            }
        } else if (tile * KEYS < range.high) {
#pragma unroll 1
            for (uint32_t i = threadIdx.x % SHARING; i < RUN * PIECES; i += SHARING) {
                int key = first + i / PIECES, at = i % PIECES * 16;
                bool is_valid = range.contains(tile * KEYS + key) && at < args.head_bytes;
                const uint8_t* from = run + (is_valid ? i / PIECES * args.head_bytes + at : 0);
                copy_async(raw(tile) + key * RAW_ROW + at, from, is_valid);
                copy_async(raw(tile) + (KEYS + key) * RAW_ROW + at, from + value_offset(args), is_valid);
            }
        }
        commit_copies();
        run = find_run(args, range, tile + 1);
    }

    static DEVICE const uint8_t* widen(int tile) {
        if constexpr (!IS_FP8) return raw(tile);
        uint8_t* wide = shared_memory() + 4 * KEYS * RAW_ROW;
        // A key's piece and its value's are loaded together.
#pragma unroll 2
        for (uint32_t i = threadIdx.x; i < KEYS * PIECES; i += THREADS) {
            uint4 key = ((const uint4*)raw(tile))[i], value = ((const uint4*)raw(tile))[KEYS * PIECES + i];
            uint4* to = (uint4*)(wide + i / PIECES * WIDE_ROW + i % PIECES * 32);
            widen_step(to[0], to[1], key, true);
            widen_step(to[KEYS * WIDE_ROW / 16], to[KEYS * WIDE_ROW / 16 + 1], value, false);
        }
        __syncthreads();
        return wide;
    }
};

// A warp's work on its queries.
template <typename D>
struct Queries : WarpQueries {
    static constexpr int SIZE = D::SIZE, KEYS = D::KEYS;
    static constexpr int ROW = KeyTiles<D, false>::WIDE_ROW;
    static constexpr int VALUES = D::VALUES;

    // This thread's own, for each step, 128 apart. In registers they would spill.
    uint4* fragments;
    // A wide head's tiles are short, which leaves registers for them.
    uint32_t wide_fragments[D::IS_WIDE ? D::DEPTH / 16 : 1][4];
    // By the index of a score, and by thread.
    float* partial_scores;
    float results[VALUES / 2];

    // `spare` is the shared memory after the tiles.
    DEVICE Queries(const AttentionArgs& args, const AttentionItem& item, uint8_t* spare)
        : WarpQueries(args, item, D::first_query()), fragments((uint4*)spare + threadIdx.x), partial_scores((float*)spare) {
        if constexpr (D::IS_WIDE) {
            load(wide_fragments, args, item, D::first_dimension());
        } else {
            uint32_t words[SIZE / 16][4];
            load(words, args, item);
#pragma unroll
            for (int step = 0; step < SIZE / 16; step++) fragments[step * 128] = {words[step][0], words[step][1], words[step][2], words[step][3]};
        }
    }

    // Stores the scores of this warp's part of a wide head.
    DEVICE void score_part(const uint8_t* keys) {
        int lane = lane_index();
        const uint8_t* row = keys + (lane / 16 * 8 + lane % 8) * ROW + D::first_dimension() * 2 + lane / 8 % 2 * 16;
        float scores[KEYS / 2] = {};
#pragma unroll
        for (int step = 0; step < D::DEPTH / 16; step++) {
            uint32_t b[4];
            load_matrices(b, row + step * 32);
            mma(&scores[0], wide_fragments[step], b[0], b[1]);
            mma(&scores[4], wide_fragments[step], b[2], b[3]);
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) partial_scores[i * D::THREADS + threadIdx.x] = scores[i];
    }

    DEVICE void add_parts(float (&scores)[KEYS / 2]) {
        const float* first = partial_scores + warp_index() / D::PARTS * D::PARTS * 32 + lane_index();
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
#pragma unroll
            for (int part = 0; part < D::PARTS; part++) scores[i] += first[i * D::THREADS + part * 32];
        }
    }

    DEVICE void score(float (&scores)[KEYS / 2], const uint8_t* keys) {
        int lane = lane_index();
#pragma unroll
        for (int pair = 0; pair < SIZE / 32; pair++) {
            uint4 first = fragments[2 * pair * 128], second = fragments[(2 * pair + 1) * 128];
#pragma unroll
            for (int group = 0; group < KEYS / 8; group++) {
                uint32_t b[4];
                load_matrices(b, keys + (group * 8 + lane % 8) * ROW + pair * 64 + lane / 8 * 16);
                mma(&scores[group * 4], {first.x, first.y, first.z, first.w}, b[0], b[1]);
                mma(&scores[group * 4], {second.x, second.y, second.z, second.w}, b[2], b[3]);
            }
        }
    }

    DEVICE void attend(const AttentionArgs& args, const uint8_t* keys, int first_key, float scale) {
        int lane = lane_index();
        float scores[KEYS / 2] = {};
        if constexpr (D::IS_WIDE) {
            add_parts(scores);
        } else {
            score(scores, keys);
        }
        rescale(results, weigh(scores, args, first_key, scale));

        const uint8_t* values = keys + KEYS * ROW + D::first_value() * 2;
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++) {
            uint32_t weights[4];
            pack_weights(weights, scores, step);
#pragma unroll
            for (int pair = 0; pair < VALUES / 16; pair++) {
                uint32_t b[4];
                load_matrices_transposed(b, values + (step * 16 + lane % 16) * ROW + pair * 32 + lane / 16 * 16);
                mma(&results[pair * 8], weights, b[0], b[1]);
                mma(&results[pair * 8 + 4], weights, b[2], b[3]);
            }
        }
    }
};

template <typename D, bool IS_FP8>
DEVICE void attention(const AttentionArgs& args) {
    using Tiles = KeyTiles<D, IS_FP8>;
    constexpr int KEYS = D::KEYS, VALUES = D::VALUES;
    begin_kernel();
    AttentionItem item = args.items[blockIdx.x];
    if (item.queries == 0) return;
    int kv_head = blockIdx.y, lane = lane_index();
    KeyRange range = key_range(args, item);
    int first_tile = range.low / KEYS, last_tile = (range.high - 1) / KEYS;
    const uint8_t* run = Tiles::find_run(args, range, first_tile);
#pragma unroll 1
    for (int tile = first_tile; tile < first_tile + Tiles::AHEAD; tile++) Tiles::fetch(args, range, tile, run);
    Queries<D> queries(args, item, shared_memory() + Tiles::END);

    float scale = key_scale(args, kv_head);
    bool is_partial = item.splits > 0;
    bool has_queries = D::first_query() < item.queries;
    int first_value = D::first_value() + lane % 4 * 2;
    Softmax folded[2];
    for (int tile = first_tile; tile <= last_tile;) {
        bool is_first = tile == first_tile;
#pragma unroll
        for (int i = 0; i < VALUES / 2; i++) queries.results[i] = 0;
        do {
            wait_for_copies<Tiles::AHEAD - 1>();
            __syncthreads();  // This tile has arrived, and no warp still reads the one before.
            const uint8_t* keys = Tiles::widen(tile);
            Tiles::fetch(args, range, tile + Tiles::AHEAD, run);
            if constexpr (D::IS_WIDE) {
                if (has_queries) queries.score_part(keys);
                __syncthreads();  // Every part's scores are stored.
            }
            if (has_queries) queries.attend(args, keys, tile * KEYS, scale);
            tile++;
        } while (tile <= last_tile && tile * KEYS % SPLIT != 0);

#pragma unroll
        for (int own = 0; own < 2; own++) {
            Softmax split = queries.end_split(own);
            if (!queries.exists(own)) continue;
            // The folded result waits in the output, which saves as many registers as the split's takes.
            float* out = is_partial ? queries.begin_partial(args, item, own, (tile - 1) * KEYS / SPLIT, split, first_value == 0)
                                    : args.out + queries.head_index(args, item, own) * args.head_size;
            float2 factors = folded[own].fold(split);
            float factor = 1;
            if (tile > last_tile) factor = final_factor(args, queries.head(args, own), folded[own], value_scale(args, kv_head));
            // A batch's loads come before its first store, or each would wait for the one before.
            constexpr int BATCH = VALUES == 144 ? 12 : 16;
            int left = args.head_size - first_value;
            pin_register(left);
            out += first_value;
#pragma unroll
            for (int first = 0; first < VALUES / 4; first += BATCH) {
                float old[BATCH];
#pragma unroll
                for (int i = first; i < first + BATCH; i++) old[i - first] = !is_first && !is_partial && i / 2 * 8 + i % 2 < left ? out[i / 2 * 8 + i % 2] : 0;
#pragma unroll
                for (int i = first; i < first + BATCH; i++) {
                    float value = queries.results[i / 2 * 4 + own * 2 + i % 2];
                    if (i / 2 * 8 + i % 2 < left) out[i / 2 * 8 + i % 2] = is_partial ? value : fold_value(old[i - first], value, factors) * factor;
                }
            }
        }
    }
}

#define ATTENTION_OF(NAME, SIZE, QUERIES, IS_FP8, BLOCKS)                                                                           \
    SHARING_KERNEL(NAME, AttentionArgs, (Division<SIZE, QUERIES>::THREADS), (KeyTiles<Division<SIZE, QUERIES>, IS_FP8>::BYTES), BLOCKS) { \
        attention<Division<SIZE, QUERIES>, IS_FP8>(args);                                                                           \
    }
#define ATTENTION(KIND, SIZE, QUERIES, BLOCKS)                              \
    ATTENTION_OF(KIND##_attention_f16_##SIZE, SIZE, QUERIES, false, BLOCKS) \
    ATTENTION_OF(KIND##_attention_fp8_##SIZE, SIZE, QUERIES, true, BLOCKS)

ATTENTION(mma, 64, 64, 1)
ATTENTION(mma, 128, 64, 1)
ATTENTION(mma, 256, 64, 1)
ATTENTION(mma, 512, 32, 1)
ATTENTION(mma, 576, 32, 1)
// Smaller blocks, more of which share a processor.
ATTENTION(decode, 512, 16, 3)

DEVICE float cached_value(const AttentionArgs& args, const uint8_t* head, int at) {
    if (args.cache_type == CACHE_F32) return ((const float*)head)[at];
    return args.cache_type == CACHE_F16 ? half_to_float(((const uint16_t*)head)[at]) : fp8_to_float(head[at]);
}

// The yardstick: a warp for each row and head, in float32. Each lane scores one key of 32.
KERNEL(attention_f32, AttentionArgs, 32, 32 * sizeof(float)) {
    begin_kernel();
    RowPlace place = args.places[blockIdx.x];
    int kv_head = blockIdx.y / (args.query_heads / args.kv_heads), size = args.head_size, lane = lane_index();
    size_t start = ((size_t)blockIdx.x * args.query_heads + blockIdx.y) * size;
    const float* query = (const float*)args.queries + start;
    float* weights = (float*)shared_memory();
    float results[MAX_HEAD_SIZE / 32] = {};
    Softmax folded;
    for (int first = first_visible(args, place.position); first <= place.last; first += 32) {
        int keys = min(32, place.last + 1 - first);
        float score = -INFINITY;
        if (lane < keys) {
            const uint8_t* key = cached(args, place.table, first + lane, kv_head);
            score = 0;
            for (int at = 0; at < size; at++) score = fmaf(query[at], cached_value(args, key, at), score);
            score *= key_scale(args, kv_head);
            if (args.score_cap) score = soft_cap(score, args.score_cap * LOG2_E);
        }
        float largest = warp_reduce(score, Max());
        weights[lane] = exp2f(score - reference_of(largest));
        float2 factors = folded.fold({largest, warp_reduce(weights[lane], Sum())});
        __syncwarp();
#pragma unroll
        for (int i = 0; i < MAX_HEAD_SIZE / 32; i++) {
            if (i * 32 + lane >= size) continue;
            float sum = 0;
#pragma unroll 1
            for (int key = 0; key < keys; key++) {
                const uint8_t* value = cached(args, place.table, first + key, args.kv_heads + kv_head);
                sum = fmaf(weights[key], cached_value(args, value, i * 32 + lane), sum);
            }
            results[i] = fold_value(results[i], sum, factors);
        }
        __syncwarp();
    }
    float factor = final_factor(args, blockIdx.y, folded, value_scale(args, kv_head));
#pragma unroll
    for (int i = 0; i < MAX_HEAD_SIZE / 32; i++) {
        if (i * 32 + lane < size) args.out[start + i * 32 + lane] = results[i] * factor;
    }
}
