// What the attention kernels share: their arguments, and the arithmetic that gives all of them the same bits.
//
// Keys go in tiles and in splits of 512, both at fixed positions. Each split has a softmax of its own, and splits fold
// from left to right. A prompt's block folds them as it goes. In decode each has a block, and `merge_splits` folds them
// by the same formula. Sequences that decode from the same cached prefix go through its splits together, as a prompt's tokens do.
#pragma once

#include "common.cuh"

constexpr int SPLIT = 512;
// So many keys are neighbours in the cache, from any multiple of it on. A block has a multiple of it, or is the only one.
constexpr int RUN = 16;
constexpr int MAX_HEAD_SIZE = 576;
// A weight may be up to 2^8 before its softmax takes a new reference. Most tiles then need no rescaling.
constexpr float HEADROOM = 8;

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
    // The first split to store in `partials`, and their number. With none, the block folds all splits itself.
    int split;
    int splits;
    // The row of `partials` for the chunk's first token.
    int partial_row;
    // Minus one, unless the tokens are of several chunks that share these splits. They are then those of `merges` from here on.
    int merge;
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
    // Rotated, padded to `padded_size`, and ordered by `query_place`. They are float32 where tensor cores go unused.
    void* queries;
    // This layer's keys within block 0. Its values follow them.
    uint8_t* cache;
    const RowPlace* places;
    const uint32_t* tables;
    // Those of the kernel that is launched.
    const AttentionItem* items;
    const MergeItem* merges;
    // For each row and head: the unnormalised result, and then its `Softmax`.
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

// The keys of a tile, by the padded size of a head.
template <int SIZE>
constexpr int TILE_KEYS = SIZE > 256 ? 16 : SIZE == 256 ? 32 : 64;

// Tensor cores take two of a lane's four dimensions from each half of a step. With FP8 keys the four are one word, so
// keys and queries both put each word's first two in the first half. Returns where a query's dimension goes.
DEVICE int query_place(int at) { return at / 16 * 16 + at % 4 / 2 * 8 + at % 16 / 4 * 2 + at % 2; }

// Sixteen dimensions of an FP8 key or value, as the two halves of a step.
DEVICE void widen_step(uint4& first, uint4& second, uint4 codes, bool is_key) {
    uint2 a = fp8_to_halves(codes.x), b = fp8_to_halves(codes.y), c = fp8_to_halves(codes.z), d = fp8_to_halves(codes.w);
    first = is_key ? uint4{a.x, b.x, c.x, d.x} : uint4{a.x, a.y, b.x, b.y};
    second = is_key ? uint4{a.y, b.y, c.y, d.y} : uint4{c.x, c.y, d.x, d.y};
}

// The positions from `low` up to `high` that some query of an item sees, and where their block table starts.
struct KeyRange {
    int table;
    int low;
    int high;

    DEVICE bool contains(int position) const { return position >= low && position < high; }
};

DEVICE KeyRange key_range(const AttentionArgs& args, const AttentionItem& item) {
    int sharing = args.query_heads / args.kv_heads;
    RowPlace place = args.places[item.first_row];
    if (item.merge >= 0) return {place.table, item.split * SPLIT, (item.split + item.splits) * SPLIT};
    int low = first_visible(args, place.position + item.first_query / sharing);
    int high = args.places[item.first_row + (item.first_query + item.queries - 1) / sharing].last + 1;
    if (item.splits == 0) return {place.table, low, high};
    return {place.table, max(low, item.split * SPLIT), min(high, (item.split + 1) * SPLIT)};
}

// The run of keys from `position` on, or any address in the cache if the range has none of them.
DEVICE const uint8_t* cached_run(const AttentionArgs& args, KeyRange range, int position) {
    bool is_seen = position + RUN > range.low && position < range.high && range.low < range.high;
    return is_seen ? cached(args, range.table, position, blockIdx.y) : args.cache;
}

// From a key in the cache to its value.
DEVICE size_t value_offset(const AttentionArgs& args) { return (size_t)args.kv_heads * args.block_size * args.head_bytes; }

// What a weight's exponent is measured from. Scores beyond about 2^28 round so coarsely that they give NaN.
DEVICE float reference_of(float largest) { return largest == -INFINITY ? 0 : largest; }

struct Softmax {
    // A score within `HEADROOM` of the largest, or minus infinity while every key is masked.
    float largest = -INFINITY;
    float total = 0;

    // Takes in the next split, and returns the factors of the old result and of the split's. An empty split changes no bit.
    DEVICE float2 fold(Softmax split) {
        float joined = fmaxf(largest, split.largest), reference = reference_of(joined);
        float2 factors = make_float2(fast_exp2(largest - reference), fast_exp2(split.largest - reference));
        largest = joined;
        total = fmaf(split.total, factors.y, total * factors.x);
        return factors;
    }
};

DEVICE float fold_value(float old, float split, float2 factors) { return fmaf(split, factors.y, old * factors.x); }

DEVICE float key_scale(const AttentionArgs& args, int kv_head) {
    return args.scale * LOG2_E * (args.cache_type == CACHE_FP8 ? args.cache_scales[2 * kv_head] : 1);
}

DEVICE float value_scale(const AttentionArgs& args, int kv_head) {
    return args.cache_type == CACHE_FP8 ? args.cache_scales[2 * kv_head + 1] : 1;
}

// What a head's result is multiplied by, once all of its splits are folded.
DEVICE float final_factor(const AttentionArgs& args, int head, Softmax folded, float value_scale) {
    return value_scale / (args.sinks ? folded.total + exp2f(args.sinks[head] * LOG2_E - folded.largest) : folded.total);
}

// This lane's largest scaled score of each of its two queries. `scale` is positive.
template <int COUNT>
DEVICE float2 top_scores(const float (&scores)[COUNT], float scale) {
    float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < COUNT; i++) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
    return make_float2(fmaxf(tops[0], tops[1]) * scale, fmaxf(tops[2], tops[3]) * scale);
}

// Over the four lanes that share two queries.
DEVICE float2 shared_tops(float2 tops) { return make_float2(warp_reduce<4>(tops.x, Max()), warp_reduce<4>(tops.y, Max())); }

// A warp's 16 queries of the KV head `blockIdx.y`. A lane has a part of two of them, 8 apart.
struct WarpQueries {
    // The first of this lane's, among those of the item's chunk.
    int query;
    // The first and the last position that each sees. The last is minus one for a query that does not exist.
    int firsts[2];
    int lasts[2];
    // What all of the warp's queries see, which needs no mask. Those that do not exist have no result, and do not count.
    int shared_first;
    int shared_last;
    // Of the current split. A total is this lane's part.
    Softmax splits[2];

    // `first` counts within the item.
    DEVICE WarpQueries(const AttentionArgs& args, const AttentionItem& item, int first) {
        query = item.first_query + first + lane_index() / 4;
#pragma unroll
        for (int own = 0; own < 2; own++) {
            bool exists = query + own * 8 < item.first_query + item.queries;
            RowPlace place = exists ? args.places[row(args, item, own)] : RowPlace{0, 0, -1};
            firsts[own] = first_visible(args, place.position);
            lasts[own] = place.last;
        }
        shared_first = uniform(warp_reduce(max(firsts[0], firsts[1]), Max()));
        shared_last = uniform(-warp_reduce(max(exists(0) ? -lasts[0] : -INT32_MAX, exists(1) ? -lasts[1] : -INT32_MAX), Max()));
    }

    DEVICE bool exists(int own) const { return lasts[own] >= 0; }

    DEVICE int head(const AttentionArgs& args, int own) const {
        int sharing = args.query_heads / args.kv_heads;
        return blockIdx.y * sharing + (query + own * 8) % sharing;
    }

    // Among those of the item.
    DEVICE int token(const AttentionArgs& args, int own) const { return (query + own * 8) / (args.query_heads / args.kv_heads); }

    DEVICE int row(const AttentionArgs& args, const AttentionItem& item, int own) const {
        return item.merge < 0 ? item.first_row + token(args, own) : args.merges[item.merge + token(args, own)].row;
    }

    // Among the heads of all rows.
    DEVICE size_t head_index(const AttentionArgs& args, const AttentionItem& item, int own) const {
        return (size_t)row(args, item, own) * args.query_heads + head(args, own);
    }

    // The left operand of some steps, from dimension `first` on.
    template <int STEPS>
    DEVICE void load(uint32_t (&fragments)[STEPS][4], const AttentionArgs& args, const AttentionItem& item, int first = 0) const {
#pragma unroll
        for (int own = 0; own < 2; own++) {
            const uint32_t* words = (const uint32_t*)args.queries + ((exists(own) ? head_index(args, item, own) : 0) * args.padded_size + first) / 2;
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++) fragments[i / 2][i % 2 * 2 + own] = exists(own) ? words[i * 4 + lane_index() % 4] : 0;
        }
    }

    // Caps and masks the scores of the keys from `first_key` on. Returns the factor that they still lack.
    template <int COUNT>
    DEVICE float cap_and_mask(float (&scores)[COUNT], const AttentionArgs& args, int first_key, float scale) const {
        if (args.score_cap) {
            float factor = scale / (args.score_cap * LOG2_E);
#pragma unroll
            for (int i = 0; i < COUNT; i++) scores[i] = tanhf(scores[i] * factor);
            scale = args.score_cap * LOG2_E;
        }
        if (first_key < shared_first || first_key + 2 * COUNT - 1 > shared_last) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                int own = i % 4 / 2, key = first_key + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
                if (key < firsts[own] || key > lasts[own]) scores[i] = -INFINITY;
            }
        }
        return scale;
    }

    // Takes in each query's largest scaled score of a tile, and returns the factors of the two results so far.
    DEVICE float2 raise(float2 tops) {
        float factors[2];
#pragma unroll
        for (int own = 0; own < 2; own++) {
            float top = own ? tops.y : tops.x, largest = top > splits[own].largest + HEADROOM ? top : splits[own].largest;
            factors[own] = largest == splits[own].largest ? 1 : fast_exp2(splits[own].largest - largest);
            splits[own].largest = largest;
        }
        return make_float2(factors[0], factors[1]);
    }

    // Turns the scores of a quarter of a tile into weights, and returns this lane's sums of them.
    template <int COUNT>
    DEVICE float2 exponentiate(float* scores, float scale) const {
        float sums[2];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int own = i % 4 / 2;
            scores[i] = fast_exp2(fmaf(scores[i], scale, -reference_of(splits[own].largest)));
            sums[own] = i == 2 * own ? scores[i] : sums[own] + scores[i];
        }
        return make_float2(sums[0], sums[1]);
    }

    template <int PARTS>
    DEVICE void add_weights(float2 factors, const float2 (&sums)[PARTS]) {
        float2 sum = sums[0];
#pragma unroll
        for (int part = 1; part < PARTS; part++) sum.x += sums[part].x, sum.y += sums[part].y;
        splits[0].total = fmaf(splits[0].total, factors.x, sum.x);
        splits[1].total = fmaf(splits[1].total, factors.y, sum.y);
    }

    // Turns a whole tile's scores into weights, and returns the factors of the two results so far. A tile that a query
    // does not see changes no bit of it.
    template <int COUNT>
    DEVICE float2 weigh(float (&scores)[COUNT], const AttentionArgs& args, int first_key, float scale) {
        constexpr int PARTS = COUNT < 16 ? 1 : 4;
        scale = cap_and_mask(scores, args, first_key, scale);
        float2 tops = top_scores(scores, scale), factors = make_float2(1, 1), sums[PARTS];
        if (__any_sync(ALL_LANES, tops.x > splits[0].largest + HEADROOM || tops.y > splits[1].largest + HEADROOM)) {
            factors = raise(shared_tops(tops));
        }
#pragma unroll
        for (int part = 0; part < PARTS; part++) sums[part] = exponentiate<COUNT / PARTS>(scores + part * COUNT / PARTS, scale);
        add_weights(factors, sums);
        return factors;
    }

    // Returns a query's finished split, and begins its next.
    DEVICE Softmax end_split(int own) {
        Softmax split = {splits[own].largest, warp_reduce<4>(splits[own].total, Sum())};
        splits[own] = Softmax();
        return split;
    }

    // Where the unnormalised result of split number `index` goes. One thread stores the softmax after it.
    DEVICE float* begin_partial(const AttentionArgs& args, const AttentionItem& item, int own, int index, Softmax split, bool stores) const {
        size_t partial_row = item.partial_row + token(args, own);
        if (item.merge >= 0) {
            MergeItem merge = args.merges[item.merge + token(args, own)];
            partial_row = merge.partial_row + index * merge.stride;
        }
        float* partial = args.partials + (partial_row * args.query_heads + head(args, own)) * (args.head_size + 2);
        if (stores) partial[args.head_size] = split.largest, partial[args.head_size + 1] = split.total;
        return partial;
    }
};

template <int COUNT>
DEVICE void rescale(float (&results)[COUNT], float2 factors) {
    if (__any_sync(ALL_LANES, factors.x != 1 || factors.y != 1)) scale_rows(results, factors);
}

// The left operand of one step through a tile's values.
template <int COUNT>
DEVICE void pack_weights(uint32_t (&words)[4], const float (&weights)[COUNT], int step) {
#pragma unroll
    for (int i = 0; i < 4; i++) words[i] = pack_halves(weights[step * 8 + 2 * i], weights[step * 8 + 2 * i + 1]);
}
