// Operations on rows of float32 activations, which lie one after another without padding.

#include "gating.cuh"
#include "layout.cuh"

// Zero past the row's end.
DEVICE float4 load_four(const float* row, int at, int width) {
    if (width % 4 == 0) return at < width ? *(const float4*)(row + at) : float4{};
    auto value = [&](int i) { return at + i < width ? row[at + i] : 0; };
    return {value(0), value(1), value(2), value(3)};
}

DEVICE float inverse_rms(const float* row, int width, float eps) {
    // So many loads start together.
    constexpr int BATCH = 5;
    float sum = 0;
    for (int first = threadIdx.x * 4; first < width; first += BATCH * blockDim.x * 4) {
        float4 fours[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) fours[i] = load_four(row, first + i * blockDim.x * 4, width);
#pragma unroll
        for (float4 x : fours) sum = fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, fmaf(x.w, x.w, sum))));
    }
    return 1 / sqrtf(block_reduce(sum, Sum()) / width + eps);
}

struct PrepareArgs {
    const float* values;
    // What gates the values, or null.
    const float* gates;
    // The weights of an RMS norm, or null.
    const float* norm;
    // For experts, the `copies` slots of each row. Null puts each row in the slot of its own number.
    const int* row_slots;
    uint8_t* out;
    uint16_t* scales;
    Gating gating;
    float eps;
    // Of the weights that the result will meet.
    int code;
    int width;
    int copies;
    int64_t slots;
};

// Stores a warp's chunk of one row, of which each lane has four values.
DEVICE void store_chunk(const PrepareArgs& args, size_t slot, int chunk, const float (&x)[4], float largest) {
    int lane = lane_index();
    if (args.code == F32) {
        int at = chunk * CHUNK + lane * 4;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (at + i < args.width) ((float*)args.out)[slot * args.width + at + i] = x[i];
        }
        return;
    }
    size_t group = ((size_t)chunk * args.slots + slot) / 8;
    int within_core = slot % 8 * 4 + lane % 4;
    float scale;
    if (args.code == FP8_NATIVE) {
        // Rounded up to a bfloat16.
        scale = __uint_as_float((__float_as_uint(fmaxf(largest, 1e-30f) * (1.0f / 448)) + 0xFFFF) & 0xFFFF0000);
        float inverse = 1 / scale;
        uint32_t word = pack_fp8(x[0] * inverse, x[1] * inverse) | (uint32_t)pack_fp8(x[2] * inverse, x[3] * inverse) << 16;
        ((uint32_t*)args.out)[(group * 8 + lane / 4) * 32 + within_core] = word;
    } else {
        // A power of two that puts the largest value between 2^13 and 2^14, where float16 loses least.
        uint32_t exponent = max(__float_as_uint(largest) >> 23, 64u) - 13;
        scale = __uint_as_float(exponent << 23);
        float inverse = __uint_as_float((254 - exponent) << 23);
        // A lane's weights are four neighbours, and the tensor core takes two from each half of a step.
        uint32_t* words = (uint32_t*)args.out + (group * 16 + lane / 4 * 2) * 32 + within_core;
        words[0] = pack_halves(x[0] * inverse, x[1] * inverse);
        words[32] = pack_halves(x[2] * inverse, x[3] * inverse);
    }
    if (lane == 0) args.scales[(size_t)chunk * args.slots + slot] = __float_as_uint(scale) >> 16;
}

// Normalises or gates a row, and stores it as a product's input. The blocks along y share the row's chunks.
SHARING_KERNEL(prepare, PrepareArgs, 256, REDUCE_BYTES, 4) {
    launch_dependents();
    size_t row = blockIdx.x;
    const float* values = args.values + row * args.width;
    int first = (blockIdx.y * 8 + warp_index()) * CHUNK + lane_index() * 4, stride = gridDim.y * 8 * CHUNK;
    // A chunk's loads start a turn early, and a norm's first before the kernel ahead has ended.
    auto load_others = [&](int at) -> float4 {
        if (args.gating.has_one_gate) return {args.gates[row], args.gates[row], args.gates[row], args.gates[row]};
        return args.norm || args.gates ? load_four(args.norm ? args.norm : args.gates + row * args.width, at, args.width) : float4{};
    };
    float4 next_others = args.norm ? load_others(first) : float4{};
    wait_for_predecessors();
    if (!args.norm) next_others = load_others(first);
    float4 next = load_four(values, first, args.width);
    float inverse = args.norm ? inverse_rms(values, args.width, args.eps) : 1;
    for (int at = first; at / CHUNK * CHUNK < args.width; at += stride) {
        int chunk = at / CHUNK;
        float x[4] = {next.x, next.y, next.z, next.w}, other[4] = {next_others.x, next_others.y, next_others.z, next_others.w};
        next = load_four(values, at + stride, args.width);
        next_others = load_others(at + stride);
        float largest = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (args.norm) x[i] = x[i] * inverse * other[i];
            if (args.gates) x[i] = gated(args.gating, other[i], x[i]);
            largest = fmaxf(largest, fabsf(x[i]));
        }
        largest = warp_reduce(largest, Max());
        for (int copy = 0; copy < args.copies; copy++) {
            store_chunk(args, args.row_slots ? args.row_slots[row * args.copies + copy] : row, chunk, x, largest);
        }
    }
}

struct AddNormedArgs {
    const float* values;
    const float* norm;
    float* sums;
    float eps;
    int width;
};

KERNEL(add_normed, AddNormedArgs, 256, REDUCE_BYTES) {
    begin_kernel();
    size_t start = (size_t)blockIdx.x * args.width;
    float inverse = inverse_rms(args.values + start, args.width, args.eps);
    for (int i = threadIdx.x; i < args.width; i += blockDim.x) {
        args.sums[start + i] += args.values[start + i] * inverse * args.norm[i];
    }
}

struct AddArgs {
    const float* values;
    float* sums;
    int64_t len;
};

KERNEL(add_values, AddArgs, 256, 0) {
    begin_kernel();
    int64_t at = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (at < args.len) args.sums[at] += args.values[at];
}

enum MapKind { SCALE, SOFT_CAP, CLAMP, EXACT_GELU, TANH_GELU };

struct MapArgs {
    float* values;
    int64_t len;
    // A factor, a soft cap, or the bounds.
    float operands[2];
    int64_t kind;
};

KERNEL(map_values, MapArgs, 256, 0) {
    begin_kernel();
    int64_t at = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= args.len) return;
    float x = args.values[at];
    args.values[at] = args.kind == SCALE        ? x * args.operands[0]
                      : args.kind == SOFT_CAP   ? soft_cap(x, args.operands[0])
                      : args.kind == CLAMP      ? clamp(x, args.operands[0], args.operands[1])
                      : args.kind == EXACT_GELU ? 0.5f * x * (1 + erff(x * 0.70710678f))
                                                : gated({GELU_TANH, 0, 0, 0}, x, 1);
}

struct CopyArgs {
    const uint32_t* from;
    uint32_t* to;
    // The row of `from` for each row of `to`, or null for the same one.
    const uint32_t* indices;
    int64_t from_stride;
    int64_t to_stride;
    int64_t width;
};

KERNEL(copy_rows, CopyArgs, 256, 0) {
    begin_kernel();
    const uint32_t* from = args.from + (args.indices ? args.indices[blockIdx.x] : blockIdx.x) * args.from_stride;
    uint32_t* to = args.to + blockIdx.x * args.to_stride;
    for (int64_t i = blockIdx.y * blockDim.x + threadIdx.x; i < args.width; i += gridDim.y * blockDim.x) to[i] = from[i];
}

struct FiniteArgs {
    const float* values;
    uint32_t* flags;
    int64_t width;
};

KERNEL(finite_rows, FiniteArgs, 256, REDUCE_BYTES) {
    begin_kernel();
    const float* row = args.values + blockIdx.x * args.width;
    int flaws = 0;
    for (int i = threadIdx.x; i < args.width; i += blockDim.x) flaws += !(fabsf(row[i]) < INFINITY);
    flaws = block_reduce(flaws, Sum());
    if (threadIdx.x == 0) args.flags[blockIdx.x] = flaws == 0;
}

// One weight, wherever `layout.cuh` puts it.
template <Code CODE>
DEVICE float weight_at(const Weights& weights, const Layout& layout, int output, int input) {
    using F = Format<CODE>;
    constexpr int UNIT = CODE == INT4 ? 8 : 16;
    size_t panel = output / PANEL;
    int row = output % PANEL, chunk = input / CHUNK, column = input % CHUNK;
    const uint8_t* tile = weights.tiles + (panel * layout.chunks + chunk) * F::tile_bytes(layout.span_shift);
    int is_lower = row % 16 / 8, neighbour = column % 4;
    int within_step = CODE == INT4 ? neighbour % 2 * 4 + neighbour / 2 * 2 + is_lower : is_lower * 4 + neighbour;
    int bit = (column / 16 * 8 + within_step) * F::BITS;
    int lane = row % 8 * 4 + column % 16 / 4;
    const uint8_t* code = tile + row / 16 * (F::CODE_BYTES / 4) + (bit / 8 / UNIT * 32 + lane) * UNIT + bit / 8 % UNIT;

    float value;
    if constexpr (CODE == F16) {
        value = half_to_float(*(const uint16_t*)code);
    } else if constexpr (CODE == FP8) {
        value = fp8_to_float(*code);
    } else {
        const uint16_t* span = (const uint16_t*)(tile + F::CODE_BYTES) + ((column >> layout.span_shift) * PANEL + row) * 2;
        int level = CODE == INT4 ? (*code >> bit % 8 & 15) - 8 : *code - 128;
        value = fmaf(level, half_to_float(span[0]), half_to_float(span[1]));
    }
    return value * weights.scales[(panel * layout.scale_chunks + min(chunk, layout.scale_chunks - 1)) * PANEL + row];
}

// A token from here up stands for one that `sample` has drawn.
constexpr uint32_t PENDING_TOKEN = 1u << 31;

struct EmbedArgs {
    Weights table;
    const uint32_t* tokens;
    const uint32_t* sampled;
    float* out;
    Layout layout;
    int code;
    float scale;
};

KERNEL(embed, EmbedArgs, 256, 0) {
    begin_kernel();
    uint32_t token = args.tokens[blockIdx.x];
    if (token >= PENDING_TOKEN) token = args.sampled[token - PENDING_TOKEN];
    size_t width = args.layout.inputs;
    int input = blockIdx.y * blockDim.x + threadIdx.x;
    if (input >= args.layout.inputs) return;
    float value = args.code == F32    ? ((const float*)args.table.tiles)[token * width + input]
                  : args.code == F16  ? weight_at<F16>(args.table, args.layout, token, input)
                  : args.code == INT8 ? weight_at<INT8>(args.table, args.layout, token, input)
                  : args.code == INT4 ? weight_at<INT4>(args.table, args.layout, token, input)
                                      : weight_at<FP8>(args.table, args.layout, token, input);
    args.out[blockIdx.x * width + input] = value * args.scale;
}
