// Reading and writing a row of activations, and its RMS norm.
#pragma once

#include "common.cuh"

// Zero past the row's end.
DEVICE float4 load_four(const float* row, int at, int width) {
    if (width % 4 == 0) return at < width ? *(const float4*)(row + at) : float4{};
    auto value = [&](int i) { return at + i < width ? row[at + i] : 0; };
    return {value(0), value(1), value(2), value(3)};
}

DEVICE void store_four(float* row, int at, int width, float4 x) {
    if (width % 4 == 0) {
        if (at < width) *(float4*)(row + at) = x;
        return;
    }
    float values[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (at + i < width) row[at + i] = values[i];
    }
}

DEVICE float4 add_fours(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

DEVICE float add_products(float sum, float4 a, float4 b) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum)))); }

DEVICE float4 normed(float4 x, float inverse, float4 weights) {
    return {x.x * inverse * weights.x, x.y * inverse * weights.y, x.z * inverse * weights.z, x.w * inverse * weights.w};
}

// One of `threads` threads' part of a row's squares. `BATCH` loads start together.
template <int BATCH>
DEVICE float own_squares(const float* row, int width, int thread, int threads) {
    float sum = 0;
#pragma unroll 1
    for (int first = thread * 4; first < width; first += BATCH * threads * 4) {
        float4 fours[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) fours[i] = load_four(row, first + i * threads * 4, width);
#pragma unroll
        for (float4 x : fours) sum = add_products(sum, x, x);
    }
    return sum;
}

template <int BATCH = 5>
DEVICE float inverse_rms(const float* row, int width, float eps) {
    return inverse_root(block_reduce(own_squares<BATCH>(row, width, threadIdx.x, blockDim.x), Sum()) / width + eps);
}
