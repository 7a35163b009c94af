// The twins of `kernels/ptx.cuh`, and of what CUDA C++ has built in.
//
// Asynchronous work is done as late as it may be, and its target is poisoned until then.
#pragma once

#include <math.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include "simt.h"

#define DEVICE inline
#define HAS_WGMMA 1

#define SHARING_KERNEL(NAME, Args, THREADS, SHARED_BYTES, BLOCKS)                                      \
    static void NAME(const Args& args);                                                                \
    static bool NAME##_is_registered = simt::register_kernel(                                          \
        {#NAME, [](const void* args) { NAME(*(const Args*)args); }, {THREADS, SHARED_BYTES, sizeof(Args)}}); \
    static void NAME(const Args& args)

using simt::shared_memory;
using std::max;
using std::min;

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) int2 {
    int x, y;
};
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

inline float2 make_float2(float x, float y) { return {x, y}; }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sin(x * M_PI), *cosine = cos(x * M_PI); }
inline void __syncthreads() { simt::sync_block(); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t word = 0;
    for (int i = 0; i < 4; i++) word |= uint32_t(bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return word;
}

template <typename T>
T atomicAdd(T* sum, T value) {
    T old = *sum;
    *sum += value;
    return old;
}

void __syncwarp();
uint32_t __ballot_sync(uint32_t lanes, bool vote);
inline bool __any_sync(uint32_t lanes, bool vote) { return __ballot_sync(lanes, vote) != 0; }
uint64_t shuffle(uint64_t bits, int from);

template <typename T>
T __shfl_sync(uint32_t, T value, int lane) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = shuffle(bits, lane);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <typename T>
T __shfl_xor_sync(uint32_t lanes, T value, int distance) {
    return __shfl_sync(lanes, value, threadIdx.x % 32 ^ distance);
}

inline uint32_t __reduce_max_sync(uint32_t lanes, uint32_t value) {
    for (int distance = 16; distance > 0; distance /= 2) value = max(value, __shfl_xor_sync(lanes, value, distance));
    return value;
}

// Kernels run one after another here.
inline void launch_dependents() {}
inline void wait_for_predecessors() {}

inline int uniform(int value) { return value; }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline void add_to_global(float* sum, float value) { *sum += value; }

inline float half_to_float(uint16_t bits) { return std::bit_cast<_Float16>(bits); }

inline uint32_t pack_halves(float low, float high) {
    return std::bit_cast<uint16_t>((_Float16)low) | (uint32_t)std::bit_cast<uint16_t>((_Float16)high) << 16;
}

inline uint32_t halves_subtract(uint32_t a, uint32_t b) {
    return pack_halves(half_to_float(a) - half_to_float(b), half_to_float(a >> 16) - half_to_float(b >> 16));
}

uint32_t halves_fma(uint32_t a, uint32_t b, uint32_t c);
inline uint32_t halves_affine(uint32_t halves, uint32_t terms) {
    return halves_fma(halves, __byte_perm(terms, 0, 0x1010), __byte_perm(terms, 0, 0x3232));
}
template <int HALF>
uint32_t halves_scale(uint32_t halves, uint32_t factors) {
    return halves_fma(halves, __byte_perm(factors, 0, HALF ? 0x3232 : 0x1010), 0x80008000);
}
inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) { return (word & mask) | bits; }
uint16_t pack_fp8(float low, float high);
uint2 fp8_to_halves(uint32_t codes);

uint32_t shared_address(const void* pointer);
void load_matrices(uint32_t (&out)[4], const void* row);
void load_matrices_transposed(uint32_t (&out)[4], const void* row);
void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

void copy_async(void* to, const void* from, bool is_valid = true);
void commit_copies();
void wait_for_copies(int pending);

template <int PENDING>
void wait_for_copies() {
    wait_for_copies(PENDING);
}

inline void fence_async_proxy() {}
void barrier_init(uint64_t* barrier, uint32_t arrivals);
void barrier_arrive(uint64_t* barrier);
void barrier_expect(uint64_t* barrier, uint32_t bytes);
void barrier_wait(uint64_t* barrier, uint32_t parity);
void copy_bulk(void* to, const void* from, uint32_t bytes, uint64_t* barrier);

template <typename T>
void pin_registers(T&) {}

inline void pin_register(int&) {}

template <int COUNT>
void release_registers() {}

template <int COUNT>
void claim_registers() {}

void wgmma_begin();
void wgmma_commit();
void wait_for_wgmma(int pending);
void start_wgmma(float* d, const uint32_t* a, uint64_t b, int width, bool is_fp8, bool is_transposed, bool accumulate);

template <int PENDING = 0>
void wgmma_wait() {
    wait_for_wgmma(PENDING);
}

template <int N, Operands OPERANDS>
void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    start_wgmma(d, a, b, N, OPERANDS == FP8_OPERANDS, OPERANDS == F16_TRANSPOSED, accumulate);
}
