// What Hopper's two kinds of product share: bulk copies of their operands, and `wgmma` on a chunk.
#pragma once

#include "product.cuh"

#if HAS_WGMMA

// Some of a panel's tiles in shared memory, and then their outputs' scales if each chunk has its own.
template <Code CODE, int CHUNKS = 1>
struct WeightSlot {
    static constexpr int SCALES_AT = CHUNKS * Format<CODE>::MAX_TILE_BYTES;
    static constexpr int BYTES = SCALES_AT + (Format<CODE>::IS_FP8 ? CHUNKS * PANEL * 4 : 0);

    static DEVICE uint8_t* tile(uint8_t* slot, const ProductArgs& args, int chunk) {
        return slot + chunk * Format<CODE>::tile_bytes(args.layout.span_shift);
    }

    // `first` counts the matrix's tiles, by panel and then by chunk.
    static DEVICE void fetch(uint8_t* slot, const ProductArgs& args, const Weights& weights, uint32_t first, int count, uint64_t* barrier) {
        uint32_t bytes = Format<CODE>::tile_bytes(args.layout.span_shift);
        bool has_scales = has_chunk_scales<CODE>(args);
        barrier_expect(barrier, count * (bytes + (has_scales ? PANEL * 4 : 0)));
        copy_bulk(slot, weights.tiles + (size_t)first * bytes, count * bytes, barrier);
        if (has_scales) copy_bulk(slot + SCALES_AT, weights.scales + (size_t)first * PANEL, count * PANEL * 4, barrier);
    }
};

// A chunk of a tile's rows in shared memory, and then their scales.
template <Code CODE, int TOKENS>
struct InputSlot {
    static constexpr int SCALES_AT = TOKENS * Format<CODE>::INPUT_BYTES;
    static constexpr int BYTES = SCALES_AT + (TOKENS * 2 + 127) / 128 * 128;

    static DEVICE void fetch(uint8_t* slot, const ProductArgs& args, const Job& job, int chunk, uint64_t* barrier) {
        barrier_expect(barrier, SCALES_AT + TOKENS * 2);
        copy_bulk(slot, input_chunk<CODE>(args, job, chunk), SCALES_AT, barrier);
        copy_bulk(slot + SCALES_AT, input_scales(args, job, chunk), TOKENS * 2, barrier);
    }
};

// This lane's part of a tile, as `wgmma` takes it.
template <Code CODE>
struct Fragments {
    static constexpr bool IS_NATIVE = CODE == FP8_NATIVE;
    static constexpr int STEPS = IS_NATIVE ? 4 : 8;

    uint32_t words[STEPS][4];
    float2 chunk_scales;

    template <int CHUNKS = 1>
    DEVICE void load(const ProductArgs& args, uint8_t* slot, int chunk = 0) {
        using W = WeightSlot<CODE, CHUNKS>;
        // Whether or not they are used, since a branch would hold back the other loads.
        if (Format<CODE>::IS_FP8) chunk_scales = lane_scales((const float*)(slot + W::SCALES_AT) + chunk * PANEL);
        const uint8_t* tile = W::tile(slot, args, chunk);
        // The usual span needs far fewer loads, once the compiler knows it.
        constexpr int USUAL_SHIFT = CODE == FP4 ? 5 : CHUNK_SHIFT;
        if (Format<CODE>::HAS_SPANS && args.layout.span_shift != USUAL_SHIFT) {
            load_words(tile, args.layout.span_shift);
        } else {
            load_words(tile, USUAL_SHIFT);
        }
    }

    DEVICE void load_words(const uint8_t* tile, int span_shift) {
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            if constexpr (IS_NATIVE) {
                uint4 codes = ((const uint4*)tile)[(warp_index() % 4 * 4 + pair) * 32 + lane_index()];
                words[pair][0] = codes.x, words[pair][1] = codes.y, words[pair][2] = codes.z, words[pair][3] = codes.w;
            } else {
                widen<CODE>(words[2 * pair], words[2 * pair + 1], tile, pair, span_shift);
            }
        }
#pragma unroll
        for (int step = 0; step < STEPS; step++) pin_registers(words[step]);
    }

    // Starts to sum a chunk from zero. `group_bytes` is from 8 rows of inputs to the next.
    template <int COUNT>
    DEVICE void start(float (&sums)[COUNT], const uint8_t* inputs, int group_bytes = 8 * Format<CODE>::INPUT_BYTES) {
        uint64_t described = describe_operand(shared_address(inputs), CORE_BYTES, group_bytes);
        pin_registers(sums);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint64_t right = advance_operand(described, step * 2 * CORE_BYTES);
            wgmma<2 * COUNT, IS_NATIVE ? FP8_OPERANDS : F16_OPERANDS>(sums, words[step], right, step > 0);
        }
        wgmma_commit();
    }

    template <int COUNT>
    DEVICE void finish(const ProductArgs& args, float (&sums)[COUNT]) {
        wgmma_wait();
        pin_registers(sums);
        if (has_chunk_scales<CODE>(args)) scale_rows(sums, chunk_scales);
    }
};

#endif
