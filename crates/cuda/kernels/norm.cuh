// Reading a row of activations, and its RMS norm.
#pragma once

#include "common.cuh"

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
    return inverse_root(block_reduce(sum, Sum()) / width + eps);
}
