// Normalises or gates rows, and stores them as a product's input. Both kernels give the same bits.

#include "gating.cuh"
#include "layout.cuh"
#include "norm.cuh"

struct PrepareArgs {
    const float* values;
    // What gates the values, or null.
    const float* gates;
    // The weights of an RMS norm, or null.
    const float* norm;
    // For experts, the `copies` slots of each row. Null puts each row in the slot of its own number.
    const int* row_slots;
    // The same the other way round, as in `ProductArgs`.
    const int* slot_rows;
    uint8_t* out;
    uint16_t* scales;
    Gating gating;
    float eps;
    // Of the weights that the result will meet.
    int code;
    int width;
    int copies;
    // From one chunk to the next and from one group of 8 slots to the next, in chunks of groups.
    int strides[2];
    int rows;
    int padding;
};

// The norm's weights or the gates of four values.
DEVICE float4 load_others(const PrepareArgs& args, size_t row, int at) {
    if (args.gating.has_one_gate) return {args.gates[row], args.gates[row], args.gates[row], args.gates[row]};
    return args.norm || args.gates ? load_four(args.norm ? args.norm : args.gates + row * args.width, at, args.width) : float4{};
}

DEVICE float4 transform(const PrepareArgs& args, float4 x, float4 other, float inverse) {
    if (args.norm) return normed(x, inverse, other);
    if (!args.gates) return x;
    const Gating& gating = args.gating;
    return {gated(gating, other.x, x.x), gated(gating, other.y, x.y), gated(gating, other.z, x.z), gated(gating, other.w, x.w)};
}

DEVICE float largest_of(float4 x) { return fmaxf(fmaxf(0, fabsf(x.x)), fmaxf(fabsf(x.y), fmaxf(fabsf(x.z), fabsf(x.w)))); }

// Rounds one row's chunk to the tensor cores' type.
struct ChunkWriter {
    float scale;
    float inverse;

    DEVICE ChunkWriter(const PrepareArgs& args, float largest) {
        if (args.code == FP8_NATIVE) {
            // Rounded up to a bfloat16.
            scale = __uint_as_float((__float_as_uint(fmaxf(largest, 1e-30f) * (1.0f / 448)) + 0xFFFF) & 0xFFFF0000);
            inverse = 1 / scale;
        } else {
            // A power of two that puts the largest value between 2^13 and 2^14, where float16 loses least.
            uint32_t exponent = max(__float_as_uint(largest) >> 23, 64u) - 13;
            scale = __uint_as_float(exponent << 23);
            inverse = __uint_as_float((254 - exponent) << 23);
        }
    }

    // Stores the chunk's values from `4 * four` on, and with the first of them its scale.
    DEVICE void store(const PrepareArgs& args, size_t slot, int chunk, int four, float4 x) const {
        size_t index = ((size_t)chunk * args.strides[0] + slot / 8 * args.strides[1]) * 8 + slot % 8;
        int within_core = slot % 8 * 4 + four % 4;
        if (args.code == FP8_NATIVE) {
            uint32_t word = pack_fp8(x.x * inverse, x.y * inverse) | (uint32_t)pack_fp8(x.z * inverse, x.w * inverse) << 16;
            ((uint32_t*)args.out)[(index / 8 * 8 + four / 4) * 32 + within_core] = word;
        } else {
            // A lane's weights are four neighbours, and the tensor core takes two from each half of a step.
            uint32_t* words = (uint32_t*)args.out + (index / 8 * 16 + four / 4 * 2) * 32 + within_core;
            words[0] = pack_halves(x.x * inverse, x.y * inverse);
            words[32] = pack_halves(x.z * inverse, x.w * inverse);
        }
        if (four == 0) args.scales[index] = __float_as_uint(scale) >> 16;
    }
};

// A block takes a row, and a warp a chunk of it at a time. The blocks along y share the row's chunks.
SHARING_KERNEL(prepare, PrepareArgs, 256, REDUCE_BYTES, 4) {
    launch_dependents();
    size_t row = blockIdx.x;
    const float* values = args.values + row * args.width;
    int first = (blockIdx.y * 8 + warp_index()) * CHUNK + lane_index() * 4, stride = gridDim.y * 8 * CHUNK;
    // A chunk's loads start a turn early, and a norm's first before the kernel ahead has ended.
    float4 next_others = args.norm ? load_others(args, row, first) : float4{};
    wait_for_predecessors();
    if (!args.norm) next_others = load_others(args, row, first);
    float4 next = load_four(values, first, args.width);
    float inverse = args.norm ? inverse_rms(values, args.width, args.eps) : 1;
    for (int at = first; at / CHUNK * CHUNK < args.width; at += stride) {
        float4 own = next, others = next_others;
        next = load_four(values, at + stride, args.width);
        next_others = load_others(args, row, at + stride);
        float4 x = transform(args, own, others, inverse);
        ChunkWriter writer(args, warp_reduce(largest_of(x), Max()));
        int own_slot = row;
        for (int copy = 0; copy < args.copies; copy++) {
            // Lanes load the slots together, or each load would wait for the store before it.
            if (args.row_slots && copy % 32 == 0) own_slot = args.row_slots[row * args.copies + min(copy + lane_index(), args.copies - 1)];
            size_t slot = __shfl_sync(ALL_LANES, own_slot, copy % 32);
            if (args.code == F32) {
                store_four((float*)args.out + slot * args.width, at, args.width, x);
            } else {
                writer.store(args, slot, at / CHUNK, lane_index(), x);
            }
        }
    }
}

// For many rows, without a norm. A warp takes a chunk of 8 slots, so that it stores whole lines.
SHARING_KERNEL(prepare_groups, PrepareArgs, 256, 0, 4) {
    begin_kernel();
    int slot = blockIdx.x * 8 + lane_index() / 4;
    size_t row = args.slot_rows ? max(args.slot_rows[slot], 0) / args.copies : min(slot, args.rows - 1);
    int chunk = blockIdx.y * 8 + warp_index(), at = chunk * CHUNK + lane_index() % 4 * 4;
    if (chunk * CHUNK >= args.width) return;
    float4 x[8];
    float largest = 0;
#pragma unroll
    for (int step = 0; step < 8; step++) x[step] = load_four(args.values + row * args.width, at + step * 16, args.width);
#pragma unroll
    for (int step = 0; step < 8; step++) {
        x[step] = transform(args, x[step], load_others(args, row, at + step * 16), 1);
        largest = fmaxf(largest, largest_of(x[step]));
    }
    ChunkWriter writer(args, warp_reduce<4>(largest, Max()));
#pragma unroll
    for (int step = 0; step < 8; step++) writer.store(args, slot, chunk, step * 4 + lane_index() % 4, x[step]);
}
