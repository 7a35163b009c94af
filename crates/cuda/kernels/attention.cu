// Paged attention.
//
// Keys go in tiles and in splits of 512, both at fixed positions. Each split has a softmax of its own, and splits fold
// from left to right. A prompt's block folds them as it goes. In decode each has a block, and `merge_splits` folds them
// by the same formula, so the bits are the same.

#include "common.cuh"

constexpr int SPLIT = 512;
constexpr int MAX_HEAD_SIZE = 576;
constexpr float LOG2_E = 1.44269504f;

enum CacheType { CACHE_F16, CACHE_FP8, CACHE_F32 };

struct RowPlace {
    int position;
    // Where its block table starts.
    int table;
    // The last position that it sees. It is past its own in an image, and ascends within a chunk.
    int last;
};

// One block's work for each KV head. A query is one token's head among those that share the KV head.
struct AttentionItem {
    // Of the chunk's first token.
    int first_row;
    int first_query;
    int queries;
    // The one split to compute, or -1 for all.
    int split;
    // The row of `partials` for the chunk's first token.
    int partial_row;
};

struct MergeItem {
    int row;
    int partial_row;
    // Rows of `partials` from one split to the next.
    int stride;
    int splits;
};

struct AttentionArgs {
    const float* inputs[3];
    // The norms of queries and keys, or null.
    const float* norms[2];
    const float* rotations;
    // The key scale and the value scale of each KV head.
    const float* cache_scales;
    // A score for each query head that joins its softmax, or null.
    const float* sinks;
    // Rotated, and padded to `padded_size`. They are float32 where tensor cores go unused.
    void* queries;
    // This layer's keys within block 0. Its values follow them.
    uint8_t* cache;
    const RowPlace* places;
    const uint32_t* tables;
    const AttentionItem* items;
    const MergeItem* merges;
    // For each row and head: the unnormalised result, the largest score and the sum of weights.
    float* partials;
    float* out;
    int64_t block_bytes;
    float eps[2];
    float scale;
    // Zero for none.
    float score_cap;
    int cache_type;
    int block_size;
    // Of one token's head in the cache.
    int head_bytes;
    int query_heads;
    int kv_heads;
    // Of keys and of values together. Zero for a layer that only reads the cache.
    int stored_heads;
    int head_size;
    // Zero for float32 queries, which have no padding.
    int padded_size;
    int rotated;
    int window;
};

// `kv_head` counts on through the values' heads.
DEVICE uint8_t* cached(const AttentionArgs& args, int table, int position, int kv_head) {
    uint8_t* block = args.cache + args.tables[table + position / args.block_size] * args.block_bytes;
    return block + ((size_t)kv_head * args.block_size + position % args.block_size) * args.head_bytes;
}

DEVICE int first_visible(const AttentionArgs& args, int position) { return max(position - args.window + 1, 0); }

// A warp for each head: normalises and rotates queries and keys, and stores keys and values in the cache.
KERNEL(rotate_and_store, AttentionArgs, 128, 0) {
    begin_kernel();
    size_t row = blockIdx.x;
    int head = blockIdx.y * 4 + warp_index(), size = args.head_size;
    int kv_head = head - args.query_heads;
    if (kv_head >= args.stored_heads) return;
    int kind = kv_head < 0 ? 0 : 1 + kv_head / args.kv_heads;
    size_t index = kind == 0 ? row * args.query_heads + head : row * args.kv_heads + kv_head % args.kv_heads;
    const float* values = args.inputs[kind] + index * size;
    const float* norm = kind < 2 ? args.norms[kind] : nullptr;

    float inverse = 1;
    if (norm) {
        float sum = 0;
        for (int i = lane_index(); i < size; i += 32) sum = fmaf(values[i], values[i], sum);
        inverse = 1 / sqrtf(warp_reduce(sum, Sum()) / size + args.eps[kind]);
    }
    auto normed = [&](int i) { return norm ? values[i] * inverse * norm[i] : values[i]; };
    int pairs = kind < 2 ? args.rotated / 2 : 0;
    const float* cosines = args.rotations + row * args.rotated;
    auto rotated = [&](int i) {
        if (i >= 2 * pairs) return i < size ? normed(i) : 0;
        if (i < pairs) return normed(i) * cosines[i] - normed(i + pairs) * cosines[pairs + i];
        return normed(i) * cosines[i - pairs] + normed(i - pairs) * cosines[i];
    };

    int type = kind > 0 ? args.cache_type : args.padded_size ? CACHE_F16 : CACHE_F32;
    int element_bytes = type == CACHE_F32 ? 4 : type == CACHE_F16 ? 2 : 1;
    int len = kind > 0 ? args.head_bytes / element_bytes : max(args.padded_size, size);
    RowPlace place = args.places[row];
    uint8_t* out = kind > 0 ? cached(args, place.table, place.position, kv_head) : (uint8_t*)args.queries + index * len * element_bytes;
    for (int i = lane_index(); i < len; i += 32) {
        float value = rotated(i);
        if (type == CACHE_F32) {
            ((float*)out)[i] = value;
        } else if (type == CACHE_F16) {
            ((uint16_t*)out)[i] = (uint16_t)pack_halves(value, 0);
        } else {
            out[i] = (uint8_t)pack_fp8(value / args.cache_scales[kv_head % args.kv_heads * 2 + kind - 1], 0);
        }
    }
}

// Weights are powers of two, relative to the largest score. It is minus infinity while every key is masked.
DEVICE float reference_of(float largest) { return largest == -INFINITY ? 0 : largest; }

struct Softmax {
    float largest = -INFINITY;
    float total = 0;

    // Takes in the next split, and returns the factors of the old result and of the split's. An empty split changes no bit.
    DEVICE float2 fold(Softmax split) {
        float joined = fmaxf(largest, split.largest), reference = reference_of(joined);
        float2 factors = make_float2(exp2f(largest - reference), exp2f(split.largest - reference));
        largest = joined;
        total = fmaf(split.total, factors.y, total * factors.x);
        return factors;
    }
};

DEVICE float fold_value(float old, float split, float2 factors) { return fmaf(split, factors.y, old * factors.x); }

DEVICE float key_scale(const AttentionArgs& args, int kv_head) {
    return args.scale * LOG2_E * (args.cache_type == CACHE_FP8 ? args.cache_scales[2 * kv_head] : 1);
}

// What a head's result is divided by, once all of its splits are folded.
DEVICE float final_total(const AttentionArgs& args, int head, Softmax folded) {
    return args.sinks ? folded.total + exp2f(args.sinks[head] * LOG2_E - folded.largest) : folded.total;
}

DEVICE float normalize(const AttentionArgs& args, int kv_head, float value, float total) {
    return value / total * (args.cache_type == CACHE_FP8 ? args.cache_scales[2 * kv_head + 1] : 1);
}

// How a block's warps divide its work. A warp has 16 queries, and its registers hold only a part of a large head's result.
// At 256, the blocks along z share the values. Beyond that, four warps share each head, and add up their scores.
template <int SIZE>
struct Division {
    static constexpr bool IS_WIDE = SIZE > 256;
    static constexpr int PARTS = IS_WIDE ? 4 : 1;
    static constexpr int THREADS = IS_WIDE ? 256 : 128;
    static constexpr int KEYS = IS_WIDE ? 16 : SIZE == 256 ? 32 : 64;
    // A warp's dimensions of each key, and of each value.
    static constexpr int DEPTH = SIZE / PARTS;
    static constexpr int VALUES = SIZE == 256 ? 128 : DEPTH;

    static DEVICE int first_query() { return warp_index() / PARTS * 16; }
    static DEVICE int first_dimension() { return warp_index() % PARTS * DEPTH; }
    static DEVICE int first_value() { return IS_WIDE ? first_dimension() : blockIdx.z * VALUES; }
};

// Shared memory: two buffers that copies fill in turn, and for an FP8 cache a third with the float16 values.
// Each has a tile's keys and then its values. The queries follow them, or for a wide head the warps' scores.
template <int SIZE, bool IS_FP8>
struct KeyTiles {
    static constexpr int KEYS = Division<SIZE>::KEYS;
    static constexpr int THREADS = Division<SIZE>::THREADS;
    // The padding spreads a matrix's rows over the banks.
    static constexpr int WIDE_ROW = 2 * SIZE + 16;
    static constexpr int RAW_ROW = IS_FP8 ? SIZE : WIDE_ROW;
    static constexpr int PIECES = SIZE * (IS_FP8 ? 1 : 2) / 16;
    static constexpr int END = 2 * KEYS * (2 * RAW_ROW + (IS_FP8 ? WIDE_ROW : 0));
    static constexpr int BYTES = END + (Division<SIZE>::IS_WIDE ? THREADS * KEYS / 2 * 4 : 64 * 2 * SIZE);

    static DEVICE uint8_t* raw(int tile) { return shared_memory() + tile % 2 * 2 * KEYS * RAW_ROW; }

    // Keys outside `low..high` become zeros, since their slots may hold anything.
    static DEVICE void fetch(const AttentionArgs& args, int table, int tile, int low, int high) {
        size_t to_values = (size_t)args.kv_heads * args.block_size * args.head_bytes;
#pragma unroll 1
        for (int i = threadIdx.x; i < KEYS * PIECES; i += THREADS) {
            int key = i / PIECES, at = i % PIECES * 16, position = tile * KEYS + key;
            bool is_valid = position >= low && position < high && at < args.head_bytes;
            const uint8_t* from = is_valid ? cached(args, table, position, blockIdx.y) + at : args.cache;
            copy_async(raw(tile) + key * RAW_ROW + at, from, is_valid);
            copy_async(raw(tile) + (KEYS + key) * RAW_ROW + at, from + to_values, is_valid);
        }
        commit_copies();
    }

    static DEVICE const uint8_t* widen(int tile) {
        if constexpr (!IS_FP8) return raw(tile);
        uint8_t* wide = shared_memory() + 4 * KEYS * RAW_ROW;
#pragma unroll 2
        for (int i = threadIdx.x; i < 2 * KEYS * SIZE / 8; i += THREADS) {
            uint2 codes = ((const uint2*)raw(tile))[i];
            uint4 halves = {fp8_to_halves(codes.x), fp8_to_halves(codes.x >> 16), fp8_to_halves(codes.y), fp8_to_halves(codes.y >> 16)};
            *(uint4*)(wide + i / (SIZE / 8) * WIDE_ROW + i % (SIZE / 8) * 16) = halves;
        }
        __syncthreads();
        return wide;
    }
};

// A warp's 16 queries. A lane has a part of two of them, 8 apart.
template <int SIZE>
struct Queries {
    using D = Division<SIZE>;
    static constexpr int KEYS = D::KEYS;
    static constexpr int ROW = KeyTiles<SIZE, false>::WIDE_ROW;
    static constexpr int VALUES = D::VALUES;

    // This thread's own, for each step, 128 apart. In registers they would spill.
    uint4* fragments;
    // A wide head's tiles are short, which leaves registers for them.
    uint32_t wide_fragments[D::IS_WIDE ? D::DEPTH / 16 : 1][4];
    // By the index of a score, and by thread.
    float* partial_scores;
    // The first and the last position that each sees. The last is minus one for a query that does not exist.
    int firsts[2];
    int lasts[2];
    // Of the current split. A total is this lane's part.
    Softmax splits[2];
    float results[VALUES / 2];

    DEVICE void begin_split() {
        splits[0] = splits[1] = Softmax();
#pragma unroll
        for (int i = 0; i < VALUES / 2; i++) results[i] = 0;
    }

    DEVICE void set_fragment(int step, int index, uint32_t word) {
        if constexpr (D::IS_WIDE) {
            wide_fragments[step][index] = word;
        } else {
            ((uint32_t*)&fragments[step * 128])[index] = word;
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
        if (args.score_cap) {
            float factor = scale / (args.score_cap * LOG2_E);
#pragma unroll
            for (int i = 0; i < KEYS / 2; i++) scores[i] = tanhf(scores[i] * factor);
            scale = args.score_cap * LOG2_E;
        }

        float largest[2] = {splits[0].largest, splits[1].largest};
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
            int own = i % 4 / 2;
            int key = first_key + i / 4 * 8 + lane % 4 * 2 + i % 2;
            scores[i] = firsts[own] <= key && key <= lasts[own] ? scores[i] * scale : -INFINITY;
            largest[own] = fmaxf(largest[own], scores[i]);
        }
        float references[2], factors[2];
#pragma unroll
        for (int own = 0; own < 2; own++) {
            largest[own] = warp_reduce<4>(largest[own], Max());
            references[own] = reference_of(largest[own]);
            factors[own] = exp2f(splits[own].largest - references[own]);
            splits[own] = {largest[own], splits[own].total * factors[own]};
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
            scores[i] = exp2f(scores[i] - references[i % 4 / 2]);
            splits[i % 4 / 2].total += scores[i];
        }
#pragma unroll
        for (int i = 0; i < VALUES / 2; i++) results[i] *= factors[i % 4 / 2];

        const uint8_t* values = keys + KEYS * ROW + D::first_value() * 2;
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++) {
            uint32_t weights[4];
#pragma unroll
            for (int i = 0; i < 4; i++) weights[i] = pack_halves(scores[step * 8 + 2 * i], scores[step * 8 + 2 * i + 1]);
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

template <int SIZE, bool IS_FP8>
DEVICE void attention(const AttentionArgs& args) {
    using Tiles = KeyTiles<SIZE, IS_FP8>;
    using D = Division<SIZE>;
    constexpr int KEYS = D::KEYS, VALUES = D::VALUES;
    begin_kernel();
    AttentionItem item = args.items[blockIdx.x];
    if (item.queries == 0) return;
    int kv_head = blockIdx.y, sharing = args.query_heads / args.kv_heads, lane = lane_index();
    RowPlace place = args.places[item.first_row];
    int low = first_visible(args, place.position + item.first_query / sharing);
    int high = args.places[item.first_row + (item.first_query + item.queries - 1) / sharing].last + 1;
    if (item.split >= 0) {
        low = max(low, item.split * SPLIT);
        high = min(high, (item.split + 1) * SPLIT);
    }
    int first_tile = low / KEYS, last_tile = (high - 1) / KEYS;
    Tiles::fetch(args, place.table, first_tile, low, high);

    // The index of one of this lane's queries among the heads of rows that start at `first_row`.
    auto head_index = [&](int own, size_t first_row) {
        int query = item.first_query + D::first_query() + lane / 4 + own * 8;
        return (first_row + query / sharing) * args.query_heads + kv_head * sharing + query % sharing;
    };
    Queries<SIZE> queries;
    queries.fragments = (uint4*)(shared_memory() + Tiles::END) + threadIdx.x;
    queries.partial_scores = (float*)(shared_memory() + Tiles::END);
#pragma unroll
    for (int own = 0; own < 2; own++) {
        int query = D::first_query() + lane / 4 + own * 8;
        bool exists = query < item.queries;
        int token = (item.first_query + query) / sharing;
        queries.firsts[own] = first_visible(args, place.position + token);
        queries.lasts[own] = exists ? args.places[item.first_row + token].last : -1;
        const uint32_t* words = (const uint32_t*)args.queries + head_index(own, item.first_row) * (SIZE / 2) + lane % 4;
#pragma unroll
        for (int i = 0; i < D::DEPTH / 8; i++) {
            queries.set_fragment(i / 2, i % 2 * 2 + own, exists ? words[D::first_dimension() / 2 + i * 4] : 0);
        }
    }

    float scale = key_scale(args, kv_head);
    bool is_partial = item.split >= 0;
    bool has_queries = D::first_query() < item.queries;
    int first_value = D::first_value() + lane % 4 * 2;
    Softmax folded[2];
    for (int tile = first_tile; tile <= last_tile;) {
        bool is_first = tile == first_tile;
        queries.begin_split();
        do {
            wait_for_copies<0>();
            __syncthreads();  // This tile has arrived, and no warp still reads the one before.
            if (tile < last_tile) Tiles::fetch(args, place.table, tile + 1, low, high);
            const uint8_t* keys = Tiles::widen(tile);
            if constexpr (D::IS_WIDE) {
                if (has_queries) queries.score_part(keys);
                __syncthreads();  // Every part's scores are stored.
            }
            if (has_queries) queries.attend(args, keys, tile * KEYS, scale);
            tile++;
        } while (tile <= last_tile && tile * KEYS % SPLIT != 0);

#pragma unroll
        for (int own = 0; own < 2; own++) {
            Softmax split = {queries.splits[own].largest, warp_reduce<4>(queries.splits[own].total, Sum())};
            if (queries.lasts[own] < 0) continue;
            // The folded result waits in the output, which saves as many registers as the split's takes.
            float* out = is_partial ? args.partials + head_index(own, item.partial_row) * (args.head_size + 2)
                                    : args.out + head_index(own, item.first_row) * args.head_size;
            if (is_partial && first_value == 0) {
                out[args.head_size] = split.largest;
                out[args.head_size + 1] = split.total;
            }
            float2 factors = folded[own].fold(split);
#pragma unroll
            for (int i = 0; i < VALUES / 4; i++) {
                int at = first_value + i / 2 * 8 + i % 2;
                if (at >= args.head_size) break;
                float value = queries.results[i / 2 * 4 + own * 2 + i % 2];
                out[at] = is_partial ? value : fold_value(is_first ? 0 : out[at], value, factors);
            }
        }
    }

#pragma unroll
    for (int own = 0; own < 2; own++) {
        if (is_partial || queries.lasts[own] < 0) continue;
        float* out = args.out + head_index(own, item.first_row) * args.head_size;
        float total = final_total(args, head_index(own, 0) % args.query_heads, folded[own]);
#pragma unroll 8
        for (int i = 0; i < VALUES / 4; i++) {
            int at = first_value + i / 2 * 8 + i % 2;
            if (at < args.head_size) out[at] = normalize(args, kv_head, out[at], total);
        }
    }
}

#define ATTENTION_OF(NAME, SIZE, IS_FP8)                                                                 \
    KERNEL(attention_##NAME##_##SIZE, AttentionArgs, Division<SIZE>::THREADS, (KeyTiles<SIZE, IS_FP8>::BYTES)) { \
        attention<SIZE, IS_FP8>(args);                                                                   \
    }
#define ATTENTION(SIZE) ATTENTION_OF(f16, SIZE, false) ATTENTION_OF(fp8, SIZE, true)

ATTENTION(64)
ATTENTION(128)
ATTENTION(256)
ATTENTION(512)
ATTENTION(576)

KERNEL(merge_splits, AttentionArgs, 128, 0) {
    begin_kernel();
    MergeItem item = args.merges[blockIdx.x];
    int head = blockIdx.y, size = args.head_size;
    for (int at = threadIdx.x; at < size; at += blockDim.x) {
        Softmax folded;
        float value = 0;
#pragma unroll 4
        for (int split = 0; split < item.splits; split++) {
            size_t row = item.partial_row + split * item.stride;
            const float* partial = args.partials + (row * args.query_heads + head) * (size + 2);
            value = fold_value(value, partial[at], folded.fold({partial[size], partial[size + 1]}));
        }
        int kv_head = head / (args.query_heads / args.kv_heads);
        float total = final_total(args, head, folded);
        args.out[((size_t)item.row * args.query_heads + head) * size + at] = normalize(args, kv_head, value, total);
    }
}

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
    float total = final_total(args, blockIdx.y, folded);
#pragma unroll
    for (int i = 0; i < MAX_HEAD_SIZE / 32; i++) {
        if (i * 32 + lane < size) args.out[start + i * 32 + lane] = normalize(args, kv_head, results[i], total);
    }
}
