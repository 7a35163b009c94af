// Operations on rows of float32 activations, which lie one after another without padding.

#include "gating.cuh"
#include "layout.cuh"
#include "norm.cuh"

struct AddNormedArgs {
    const float* values;
    const float* norm;
    float* sums;
    float eps;
    int width;
};

SHARING_KERNEL(add_normed, AddNormedArgs, 512, REDUCE_BYTES, 3) {
    launch_dependents();
    int first = threadIdx.x * 4;
    float4 norm = load_four(args.norm, first, args.width);
    wait_for_predecessors();
    const float* values = args.values + (size_t)blockIdx.x * args.width;
    float* sums = args.sums + (size_t)blockIdx.x * args.width;
    float4 old = load_four(sums, first, args.width);
    float inverse = inverse_rms<2>(values, args.width, args.eps);
    for (int at = first; at < args.width; at += blockDim.x * 4) {
        if (at > first) norm = load_four(args.norm, at, args.width), old = load_four(sums, at, args.width);
        store_four(sums, at, args.width, add_fours(old, normed(load_four(values, at, args.width), inverse, norm)));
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

struct RotationArgs {
    const float* frequencies;
    // Each token's time, row and column.
    const uint32_t* places;
    float* out;
    int sections[2];
    int pairs;
    float amplitude;
};

KERNEL(compute_rotations, RotationArgs, 64, 0) {
    begin_kernel();
    int pair = blockIdx.y * blockDim.x + threadIdx.x, axis = pair % 3;
    if (pair >= args.pairs) return;
    if (axis > 0 && pair / 3 >= args.sections[axis - 1]) axis = 0;
    // The angle is rounded to float32, as in training. Whole turns then leave it in float64.
    double turns = (float)args.places[blockIdx.x * 3 + axis] * args.frequencies[pair] * (0.5 / M_PI);
    float sine, cosine;
    sincospif(2 * (turns - rint(turns)), &sine, &cosine);
    float* out = args.out + (size_t)blockIdx.x * 2 * args.pairs + pair;
    out[0] = cosine * args.amplitude;
    out[args.pairs] = sine * args.amplitude;
}

// One weight, wherever `layout.cuh` puts it.
template <Code CODE>
DEVICE float weight_at(const Weights& weights, const Layout& layout, int output, int input) {
    using F = Format<CODE>;
    constexpr int UNIT = F::BITS == 4 ? 8 : 16;
    size_t panel = output / PANEL;
    int row = output % PANEL, chunk = input / CHUNK, column = input % CHUNK;
    const uint8_t* tile = weights.tiles + (panel * layout.chunks + chunk) * F::tile_bytes(layout.span_shift);
    int is_lower = row % 16 / 8, neighbour = column % 4;
    int within_step = CODE == FP4 ? neighbour % 2 * 4 : CODE == INT4 ? neighbour % 2 * 4 + neighbour / 2 * 2 + is_lower : is_lower * 4 + neighbour;
    int bit = (column / 16 * 8 + within_step) * F::BITS;
    int lane = row % 8 * 4 + column % 16 / 4;
    const uint8_t* code = tile + row / 16 * (F::CODE_BYTES / 4) + (bit / 8 / UNIT * 32 + lane) * UNIT + bit / 8 % UNIT;

    float value;
    if constexpr (CODE == F16) {
        value = half_to_float(*(const uint16_t*)code);
    } else if constexpr (CODE == FP8) {
        value = fp8_to_float(*code);
    } else if constexpr (CODE == FP4) {
        int half = *(const uint16_t*)code, i = neighbour / 2 * 2 + is_lower;
        const uint16_t* span = (const uint16_t*)(tile + F::CODE_BYTES) + (column >> layout.span_shift) * PANEL;
        value = half_to_float((half << fp4_sign_shift(i) & 0x8000) | (half << fp4_magnitude_shift(i) & 0x0E00));
        value *= half_to_float(span[(row / 16 * 8 + row % 8) * 2 + is_lower]);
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
                  : args.code == FP4  ? weight_at<FP4>(args.table, args.layout, token, input)
                                      : weight_at<FP8>(args.table, args.layout, token, input);
    args.out[blockIdx.x * width + input] = value * args.scale;
}
