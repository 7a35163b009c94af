// The operations on rows that vision towers add to a decoder's.

#include "common.cuh"

struct LayerNormArgs {
    const float* values;
    const float* weights;
    const float* biases;
    // May be the values.
    float* out;
    float eps;
    int width;
};

KERNEL(layer_norm, LayerNormArgs, 256, REDUCE_BYTES) {
    begin_kernel();
    size_t start = (size_t)blockIdx.x * args.width;
    const float* row = args.values + start;
    float sum = 0, squares = 0;
    for (int i = threadIdx.x; i < args.width; i += blockDim.x) sum += row[i];
    float mean = block_reduce(sum, Sum()) / args.width;
    for (int i = threadIdx.x; i < args.width; i += blockDim.x) squares = fmaf(row[i] - mean, row[i] - mean, squares);
    float inverse = inverse_root(block_reduce(squares, Sum()) / args.width + args.eps);
    for (int i = threadIdx.x; i < args.width; i += blockDim.x) {
        args.out[start + i] = fmaf((row[i] - mean) * inverse, args.weights[i], args.biases[i]);
    }
}

struct RotateArgs {
    float* values;
    const float* rotations;
    int width;
    int head_size;
    int64_t group;
};

// A thread for each pair. The blocks along y share a row.
KERNEL(rotate_pairs, RotateArgs, 256, 0) {
    begin_kernel();
    int pair = blockIdx.y * blockDim.x + threadIdx.x, half = args.group / 2;
    if (2 * pair >= args.width) return;
    int column = pair / half * 2 * half + pair % half;
    float* values = args.values + (size_t)blockIdx.x * args.width + column;
    const float* rotation = args.rotations + (size_t)blockIdx.x * args.head_size + column % args.head_size;
    float x = values[0], y = values[half];
    values[0] = x * rotation[0] - y * rotation[half];
    values[half] = y * rotation[0] + x * rotation[half];
}
