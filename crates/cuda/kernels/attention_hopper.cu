// Hopper's attention for prompts and shared prefixes. It has the bits of the other kernels, since `wgmma` and `mma.sync` round alike.
//
// Two warpgroups have 64 queries each. A third copies tiles into a ring as core matrices, and widens them if they are FP8.

#include "attention.cuh"
#include "layout.cuh"
#include "ring.cuh"

#if HAS_WGMMA

template <int SIZE, bool IS_FP8>
struct HopperAttention {
    static constexpr int KEYS = TILE_KEYS<SIZE>;
    // The dimensions of the values that a block sums. Registers hold no more, so the blocks along z share a wider head.
    static constexpr int VALUES = SIZE < 128 ? SIZE : 128;

    // So many dimensions of a tile's keys or values in shared memory.
    template <int DIMENSIONS>
    struct Operand {
        // Of 16 bytes, in the cache.
        static constexpr int PIECES = DIMENSIONS * (IS_FP8 ? 1 : 2) / 16;
        // Neighbouring lanes copy a key's pieces to neighbouring core matrices, and the padding spreads them over the banks.
        // An FP8 piece widens to two, which go `PIECES` apart.
        static constexpr int CORE_STRIDE = CORE_BYTES + (PIECES < 8 ? 32 : 16);
        // Of eight keys.
        static constexpr int GROUP_BYTES = DIMENSIONS / 8 * CORE_STRIDE;
        static constexpr int BYTES = KEYS / 8 * GROUP_BYTES;
    };
    using K = Operand<SIZE>;
    using V = Operand<VALUES>;
    using Tiles = Ring<4, K::BYTES + V::BYTES>;
    // The folded results follow the ring, since they would not fit in registers.
    static constexpr int BYTES = Tiles::BYTES + 128 * VALUES * 4;

    static DEVICE int first_value() { return VALUES < SIZE ? blockIdx.z * VALUES : 0; }

    // A warp copies the keys or the values of every other tile. Those outside the range become zeros.
    template <bool IS_KEY>
    static DEVICE void copy(const AttentionArgs& args, KeyRange range, int turn) {
        using O = Operand<IS_KEY ? SIZE : VALUES>;
        constexpr int PIECES = O::PIECES, HEAD_BYTES = K::PIECES * 16;
        // A lane has 16 loads in flight at most, so a large tile takes two passes.
        constexpr int KEYS_A_LOAD = 32 / PIECES, LOADS = KEYS / KEYS_A_LOAD < 16 ? KEYS / KEYS_A_LOAD : 16;
        int key = lane_index() / PIECES, piece = lane_index() % PIECES;
        int at = piece * 16 + (IS_KEY ? 0 : first_value() * (IS_FP8 ? 1 : 2));
        Tiles ring = {shared_memory(), turn};
        // Each lane finds one run, a tile early, and they share them.
        auto find_run = [&](int tile) {
            const uint8_t* run = cached_run(args, range, tile * KEYS + lane_index() % (KEYS / RUN) * RUN);
            return run - args.cache + (IS_KEY ? 0 : value_offset(args));
        };
        uint64_t next_run = find_run(range.low / KEYS + turn);
#pragma unroll 1
        for (int tile = range.low / KEYS + turn; tile * KEYS < range.high; tile += 2) {
            uint64_t own_run = next_run;
            bool is_whole = tile * KEYS >= range.low && (tile + 1) * KEYS <= range.high && args.head_bytes == HEAD_BYTES;
#pragma unroll 1
            for (int first = 0; first < KEYS; first += LOADS * KEYS_A_LOAD) {
                uint4 words[LOADS];
                auto load = [&](auto is_valid, int head_bytes) {
                    const uint8_t* from = nullptr;
#pragma unroll
                    for (int i = 0; i < LOADS; i++) {
                        int next = i * KEYS_A_LOAD;
                        if (next % RUN == 0) {
                            from = args.cache + __shfl_sync(ALL_LANES, own_run, (first + next) / RUN) + key * head_bytes + at;
                        }
                        bool exists = is_valid(tile * KEYS + first + next + key);
                        words[i] = exists ? *(const uint4*)(from + next % RUN * head_bytes) : uint4{};
                    }
                };
                if (is_whole) {
                    load([](int) { return true; }, HEAD_BYTES);
                } else {
                    load([&](int position) { return range.contains(position) && at < args.head_bytes; }, args.head_bytes);
                }
                if (first == 0) {
                    next_run = find_run(tile + 2);
                    ring.wait_until_empty();
                }
                uint8_t* own = ring.slot() + (IS_KEY ? 0 : K::BYTES) + first / 8 * O::GROUP_BYTES + piece * O::CORE_STRIDE + key * 16;
#pragma unroll
                for (int i = 0; i < LOADS; i++) {
                    uint8_t* to = own + i * KEYS_A_LOAD / 8 * O::GROUP_BYTES + i * KEYS_A_LOAD % 8 * 16;
                    if constexpr (IS_FP8) {
                        widen_step(*(uint4*)to, *(uint4*)(to + PIECES * O::CORE_STRIDE), words[i], IS_KEY);
                    } else {
                        *(uint4*)to = words[i];
                    }
                }
            }
            fence_async_proxy();
            ring.report_filled();
            ring = ring.next().next();
        }
    }

    static DEVICE void start_scores(float (&scores)[KEYS / 2], const uint32_t (&queries)[SIZE / 16][4], const uint8_t* slot) {
        uint64_t keys = describe_operand(shared_address(slot), (IS_FP8 ? K::PIECES : 1) * K::CORE_STRIDE, K::GROUP_BYTES);
        pin_registers(scores);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < SIZE / 16; step++) {
            wgmma<KEYS, F16_OPERANDS>(scores, queries[step], advance_operand(keys, step * (IS_FP8 ? 1 : 2) * K::CORE_STRIDE), step > 0);
        }
        wgmma_commit();
    }

    static DEVICE void start_values(float (&results)[VALUES / 2], uint32_t (&weights)[KEYS / 16][4], const uint8_t* slot) {
        uint64_t values = describe_operand(shared_address(slot) + K::BYTES, V::GROUP_BYTES, V::CORE_STRIDE);
        pin_registers(results);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++) {
            wgmma<VALUES, F16_TRANSPOSED>(results, weights[step], advance_operand(values, step * 2 * V::GROUP_BYTES), true);
        }
        wgmma_commit();
    }

    // Stores one query's results, which `pair` gives two at a time.
    template <typename Pair>
    static DEVICE void store(const AttentionArgs& args, float* out, Pair pair) {
        int first = first_value() + lane_index() % 4 * 2, left = args.head_size - first;
        pin_register(left);
#pragma unroll
        for (int i = 0; i < VALUES / 8; i++) {
            float2 both = pair(i);
            int at = IS_FP8 ? i % V::PIECES * 16 + i / V::PIECES * 8 : i * 8;
            if (args.head_size == SIZE) {
                *(float2*)(out + first + at) = both;
            } else {
                if (at < left) out[first + at] = both.x;
                if (at + 1 < left) out[first + at + 1] = both.y;
            }
        }
    }

    // For a warpgroup without queries.
    static DEVICE void skip(KeyRange range) {
        Tiles ring = {shared_memory()};
#pragma unroll 1
        for (int tile = range.low / KEYS; tile * KEYS < range.high; tile++, ring.advance()) {
            ring.wait_until_filled();
            ring.release();
        }
    }

    template <bool IS_PARTIAL>
    static DEVICE void attend(const AttentionArgs& args, const AttentionItem& item, KeyRange range) {
        WarpQueries queries(args, item, warp_index() * 16);
        float scale = key_scale(args, blockIdx.y);
        uint32_t fragments[SIZE / 16][4], weights[KEYS / 16][4];
        queries.load(fragments, args, item);
#pragma unroll
        for (int step = 0; step < SIZE / 16; step++) pin_registers(fragments[step]);
        float4* kept = (float4*)(shared_memory() + Tiles::BYTES) + threadIdx.x;
#pragma unroll
        for (int i = 0; i < VALUES / 8 && !IS_PARTIAL; i++) kept[i * 256] = {0, 0, 0, 0};

        float scores[KEYS / 2] = {}, results[VALUES / 2] = {};
        Softmax folded[2];
        auto end_split = [&](int end_tile, Softmax upper_split, Softmax lower_split) {
            if constexpr (IS_PARTIAL) {
                pin_register(queries.query);
#pragma unroll
                for (int own = 0; own < 2; own++) {
                    if (!queries.exists(own)) continue;
                    bool is_first = first_value() == 0 && lane_index() % 4 == 0;
                    float* out = queries.begin_partial(args, args.items[blockIdx.x], own, (end_tile - 1) * KEYS / SPLIT, own ? lower_split : upper_split, is_first);
                    store(args, out, [&](int i) { return make_float2(results[4 * i + 2 * own], results[4 * i + 2 * own + 1]); });
                }
#pragma unroll
                for (float& result : results) result = 0;
                return;
            }
            float2 upper = folded[0].fold(upper_split), lower = folded[1].fold(lower_split);
#pragma unroll
            for (int i = 0; i < VALUES / 8; i++) {
                float4 old = kept[i * 256];
                float* own = &results[4 * i];
                kept[i * 256] = {fold_value(old.x, own[0], upper), fold_value(old.y, own[1], upper), fold_value(old.z, own[2], lower),
                                 fold_value(old.w, own[3], lower)};
                own[0] = own[1] = own[2] = own[3] = 0;
            }
        };
        auto pack = [&] {
#pragma unroll
            for (int step = 0; step < KEYS / 16; step++) {
                pack_weights(weights[step], scores, step);
                pin_registers(weights[step]);
            }
        };

        Tiles ring = {shared_memory()};
        int tile = range.low / KEYS;
        ring.wait_until_filled();
        start_scores(scores, fragments, ring.slot());
        wgmma_wait();
        pin_registers(scores);
        queries.weigh(scores, args, tile * KEYS, scale);
        pack();
        if ((tile + 1) * KEYS < range.high) ring.next().wait_until_filled();
        // A tile's softmax runs while the tensor cores sum the values of the one before.
#pragma unroll 1
        for (tile++; tile * KEYS < range.high; tile++) {
            Tiles next = ring.next();
            start_scores(scores, fragments, next.slot());
            start_values(results, weights, ring.slot());
            bool begins_split = tile * KEYS % SPLIT == 0;
            Softmax ended[2];
            if (begins_split) ended[0] = queries.end_split(0), ended[1] = queries.end_split(1);
            wgmma_wait<1>();
            pin_registers(scores);
            float2 factors = queries.weigh(scores, args, tile * KEYS, scale);
            pin_registers(scores);
            // This loop also keeps the compiler from moving the wait below it above the softmax.
            if ((tile + 1) * KEYS < range.high) next.next().wait_until_filled();
            wgmma_wait();
            pin_registers(results);
            ring.release();
            ring = next;
            if (begins_split) {
                end_split(tile, ended[0], ended[1]);
            } else {
                rescale(results, factors);
            }
            pack();
        }
        start_values(results, weights, ring.slot());
        wgmma_wait();
        pin_registers(results);
        Softmax upper = queries.end_split(0), lower = queries.end_split(1);
        end_split(tile, upper, lower);
        if (IS_PARTIAL) return;
        pin_register(queries.query);

#pragma unroll
        for (int own = 0; own < 2; own++) {
            if (!queries.exists(own)) continue;
            float factor = final_factor(args, queries.head(args, own), folded[own], value_scale(args, blockIdx.y));
            store(args, args.out + queries.head_index(args, args.items[blockIdx.x], own) * args.head_size, [&](int i) {
                float2 both = ((const float2*)&kept[i * 256])[own];
                return make_float2(both.x * factor, both.y * factor);
            });
        }
    }

    static DEVICE void run(const AttentionArgs& args) {
        launch_dependents();
        AttentionItem item = args.items[blockIdx.x];
        if (item.queries == 0) return;
        KeyRange range = key_range(args, item);
        if (warp_index() == 0) Tiles{shared_memory()}.init(64, 256);
        __syncthreads();  // The barriers exist.
        wait_for_predecessors();
        int warp = uniform(warp_index());
        if (warp >= 8) {
            release_registers<SIZE < 256 ? 104 : 88>();
            if (warp < 10) {
                copy<true>(args, range, warp % 2);
            } else {
                copy<false>(args, range, warp % 2);
            }
        } else {
            claim_registers<SIZE < 256 ? 200 : 208>();
            if (warp / 4 * 64 >= item.queries) return skip(range);
            item.splits > 0 ? attend<true>(args, item, range) : attend<false>(args, item, range);
        }
    }
};

#define HOPPER_ATTENTION_OF(NAME, SIZE, IS_FP8)                                                           \
    KERNEL(wgmma_attention_##NAME##_##SIZE, AttentionArgs, 384, (HopperAttention<SIZE, IS_FP8>::BYTES)) { \
        HopperAttention<SIZE, IS_FP8>::run(args);                                                         \
    }
#define HOPPER_ATTENTION(SIZE) HOPPER_ATTENTION_OF(f16, SIZE, false) HOPPER_ATTENTION_OF(fp8, SIZE, true)

HOPPER_ATTENTION(64)
HOPPER_ATTENTION(128)
HOPPER_ATTENTION(256)

#endif
