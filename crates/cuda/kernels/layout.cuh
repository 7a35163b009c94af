// The layouts of a product's operands. `src/matrix.rs` packs the weights, and `prepare.cu` the inputs.
//
// Weights are the tensor cores' left operand, in tiles of 64 outputs (a panel) by 128 inputs (a chunk). A tile is in
// the order of the registers that it is loaded to. A lane holds outputs `lane / 4` and `lane / 4 + 8` of its warp's 16,
// and inputs `4 * (lane % 4)` to `4 * (lane % 4) + 3` of each step of 16. Integer tiles end with a float16 scale and
// offset for each span and output, and FP4 tiles with the scales alone, a lane's two in one word. Each output has a float32
// scale too, for the whole row or for each chunk.
//
// Inputs are ordered by chunk, by group of 8 rows, and then by core matrix: 16 bytes of each of the 8 rows. For Hopper's narrow
// products the group comes first, so that one copy takes several chunks.
// Each row has a bfloat16 scale for each chunk, since loading float32 ones would take a quarter of shared memory's bandwidth.
#pragma once

#include "common.cuh"

// `FP8_NATIVE` has the layout of `FP8`, and meets FP8 inputs. `F32` is plain rows.
enum Code { F16, FP8, INT8, INT4, FP4, FP8_NATIVE, F32 };

constexpr int PANEL = 64;
constexpr int CHUNK_SHIFT = 7;
constexpr int CHUNK = 1 << CHUNK_SHIFT;
constexpr int CORE_BYTES = 128;

// Each half of an FP4 word has a code for each of a step's four registers. These shifts put a code's sign and its other
// bits where they make a float16 of 2^-14 times its value.
DEVICE constexpr int fp4_sign_shift(int i) { return 0x2130 >> 4 * i & 3; }
DEVICE constexpr int fp4_magnitude_shift(int i) { return 3 * i; }

template <Code CODE>
struct Format {
    static constexpr bool HAS_SPANS = CODE == INT8 || CODE == INT4 || CODE == FP4;
    static constexpr int SPAN_BYTES = !HAS_SPANS ? 0 : CODE == FP4 ? PANEL * 2 : PANEL * 4;
    static constexpr bool IS_FP8 = CODE == FP8 || CODE == FP8_NATIVE;
    static constexpr int BITS = CODE == F16 ? 16 : CODE == INT4 || CODE == FP4 ? 4 : 8;
    static constexpr int CODE_BYTES = PANEL * CHUNK * BITS / 8;
    static constexpr int MAX_TILE_BYTES = CODE_BYTES + CHUNK / 16 * SPAN_BYTES;
    // Of one row's chunk of inputs.
    static constexpr int INPUT_BYTES = CODE == FP8_NATIVE ? CHUNK : 2 * CHUNK;

    static DEVICE int tile_bytes(int span_shift) { return CODE_BYTES + (CHUNK >> span_shift) * SPAN_BYTES; }
};

struct Weights {
    const uint8_t* tiles;
    // By panel, by chunk if they differ, and by output.
    const float* scales;
    const float* bias;
    int64_t outputs;
};

struct Layout {
    int inputs;
    int chunks;
    int span_shift;
    // The number of chunks, or 1 if a scale is for a whole row.
    int scale_chunks;
};

// A `wgmma` descriptor of the right operand at this address in shared memory. The strides are from one core matrix to the
// next, along the sum and along the result's columns.
DEVICE uint64_t describe_operand(uint32_t address, uint32_t depth_stride, uint32_t column_stride) {
    return (address & 0x3FFFF) >> 4 | (uint64_t)(depth_stride >> 4) << 16 | (uint64_t)(column_stride >> 4) << 32;
}

// The same operand from so many bytes on. Only the low word changes, which spares a carry.
DEVICE uint64_t advance_operand(uint64_t described, uint32_t bytes) {
    return (described & 0xFFFFFFFF00000000) | ((uint32_t)described + bytes / 16);
}
