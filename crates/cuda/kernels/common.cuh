// What most kernels share. Every reduction has a fixed tree, so its bits do not depend on timing.
#pragma once

#include "ptx.cuh"

constexpr uint32_t ALL_LANES = 0xFFFFFFFF;
constexpr float LOG2_E = 1.44269504f;
// Enough for the scratch space of a block's reductions.
constexpr int REDUCE_BYTES = 32 * sizeof(uint64_t);

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }

DEVICE void begin_kernel() {
    launch_dependents();
    wait_for_predecessors();
}

struct Sum {
    template <typename T>
    DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }

    template <typename T>
    DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

// Over each run of `LANES` lanes, all of which get the result.
template <int LANES = 32, typename T, typename Combine>
DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// The sums of `warp_reduce` for several values, in fewer shuffles. A run's lanes share them out in order, so that each is
// left with `COUNT / LANES` of them, or with one that its neighbours have too.
template <int LANES, int COUNT, int LEFT = COUNT>
DEVICE void warp_reduce_scatter(float (&values)[COUNT]) {
    if constexpr (LEFT == 1) {
        values[0] = warp_reduce<LANES>(values[0], Sum());
    } else if constexpr (LANES > 1) {
        bool is_upper = lane_index() & LANES / 2;
#pragma unroll
        for (int i = 0; i < LEFT / 2; i++) {
            float lower = values[i], upper = values[LEFT / 2 + i];
            values[i] = (is_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, LANES / 2);
        }
        warp_reduce_scatter<LANES / 2, COUNT, LEFT / 2>(values);
    }
}

// It uses the first `REDUCE_BYTES` of shared memory.
template <typename T, typename Combine>
DEVICE T block_reduce(T value, Combine combine) {
    T* warps = (T*)shared_memory();
    value = warp_reduce(value, combine);
    if (lane_index() == 0) warps[warp_index()] = value;
    __syncthreads();  // Every warp's result is stored.
    value = warps[0];
    for (int warp = 1; warp < (int)blockDim.x / 32; warp++) value = combine(value, warps[warp]);
    __syncthreads();  // The next reduction may overwrite them.
    return value;
}

DEVICE float times_sigmoid(float x, float of) { return x * fast_reciprocal(1 + fast_exp2(-of * LOG2_E)); }
DEVICE float soft_cap(float x, float cap) { return cap * tanhf(x / cap); }

// NaN stays NaN.
DEVICE float clamp(float x, float least, float most) { return x < least ? least : x > most ? most : x; }

// Of a sum of squares, whose overflow must show as NaN, and not as a row of zeros.
DEVICE float inverse_root(float squares) { return squares < INFINITY ? 1 / sqrtf(squares) : NAN; }

// An integer that sorts as the float does.
DEVICE uint32_t sort_key(float value) {
    uint32_t bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float from_sort_key(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7FFFFFFF : ~key); }

// Sorts by key, and puts the lower id first among equal keys.
DEVICE uint64_t ranking(uint32_t key, uint32_t id) { return (uint64_t)key << 32 | ~id; }
DEVICE uint32_t ranking_key(uint64_t rank) { return rank >> 32; }
DEVICE uint32_t ranking_id(uint64_t rank) { return ~(uint32_t)rank; }

DEVICE uint64_t warp_best(uint64_t rank) {
    uint32_t key = __reduce_max_sync(ALL_LANES, ranking_key(rank));
    return (uint64_t)key << 32 | __reduce_max_sync(ALL_LANES, ranking_key(rank) == key ? (uint32_t)rank : 0);
}

// Neighbouring values that one instruction loads.
template <int N>
struct alignas(4 * N) Floats {
    static constexpr int COUNT = N;
    float values[N];

    DEVICE float& operator[](int i) { return values[i]; }
};

DEVICE float fp8_to_float(uint8_t code) { return half_to_float((uint16_t)fp8_to_halves(code).x); }

// A lane's sums from the tensor cores are of two rows, and each has its factor.
template <int COUNT>
DEVICE void scale_rows(float (&sums)[COUNT], float2 scales) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] *= i % 4 / 2 ? scales.y : scales.x;
}
