// All inline PTX. `shim/twin.h` has a twin of each function, with which the same kernels run on a CPU.
#pragma once

#define KERNEL(NAME, Args, THREADS, SHARED_BYTES) SHARING_KERNEL(NAME, Args, THREADS, SHARED_BYTES, 1)

// Of `wgmma`. With `F16_TRANSPOSED`, a core matrix's 16 bytes run along the result's columns, and not along the sum.
enum Operands { F16_OPERANDS, F16_TRANSPOSED, FP8_OPERANDS };

#ifndef __CUDACC__
#include "twin.h"
#else

#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define HAS_WGMMA (__CUDA_ARCH__ == 900)

// The host reads a kernel's block size, shared memory and argument size from `NAME_shape`. The compiler leaves registers
// for `BLOCKS` on a processor.
#define SHARING_KERNEL(NAME, Args, THREADS, SHARED_BYTES, BLOCKS)                \
    extern "C" {                                                                 \
    __device__ uint32_t NAME##_shape[3] = {THREADS, SHARED_BYTES, sizeof(Args)}; \
    }                                                                            \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) NAME(const __grid_constant__ Args args)

DEVICE uint8_t* shared_memory() {
    extern __shared__ __align__(128) uint8_t bytes[];
    return bytes;
}

DEVICE uint32_t shared_address(const void* pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

// Lets the next kernel start, so that it can fetch weights while this one runs.
DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until this returns, earlier kernels may still run, and only weights, staged values, the step's plan and earlier
// steps' states may be read.
DEVICE void wait_for_predecessors() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Tells the compiler that a whole warp has this value, so that it can go in a uniform register.
DEVICE int uniform(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }

// Results below float32's normal range are zero.
DEVICE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

DEVICE float fast_reciprocal(float x) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
    return reciprocal;
}

// Adds without waiting for the old value. Subnormal numbers count as zero.
DEVICE void add_to_global(float* sum, float value) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(value)); }

// Two float16 values share a word, the first in its low half.
DEVICE uint32_t pack_halves(float low, float high) {
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

DEVICE float half_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

DEVICE uint32_t halves_fma(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t word;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
    return word;
}

// Multiplies both halves by the low one of `terms`, and adds the high one.
DEVICE uint32_t halves_affine(uint32_t halves, uint32_t terms) {
    uint32_t word;
    asm("{ .reg .b16 low, high; .reg .b32 factor, term; mov.b32 {low, high}, %2; mov.b32 factor, {low, low};"
        "mov.b32 term, {high, high}; fma.rn.f16x2 %0, %1, factor, term; }"
        : "=r"(word)
        : "r"(halves), "r"(terms));
    return word;
}

// Multiplies both halves by one half of `factors`.
template <int HALF>
DEVICE uint32_t halves_scale(uint32_t halves, uint32_t factors) {
    __half2 both = *(const __half2*)&factors, product = __hmul2_rn(*(const __half2*)&halves, HALF ? __high2half2(both) : __low2half2(both));
    return *(const uint32_t*)&product;
}

// `word & mask | bits`, which the compiler would make two instructions.
DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
}

DEVICE uint32_t halves_subtract(uint32_t a, uint32_t b) {
    uint32_t word;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));
    return word;
}

// Values beyond 448 saturate.
DEVICE uint16_t pack_fp8(float low, float high) {
    return __nv_cvt_float2_to_fp8x2(make_float2(low, high), __NV_SATFINITE, __NV_E4M3);
}

// Four codes, the first two in `x`.
DEVICE uint2 fp8_to_halves(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
    uint2 words;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(words.x), "=r"(words.y)
        : "r"(codes));
    return words;
#else
    // A code's bits, moved into a float16's fields, give its value divided by 256. NaN becomes 480.
    auto widen = [](uint32_t spread) { return halves_fma((spread & 0x80008000) | (spread >> 1 & 0x3F803F80), 0x5C005C00, 0x80008000); };
    return {widen(__byte_perm(codes, 0, 0x1404)), widen(__byte_perm(codes, 0, 0x3424))};
#endif
}

// Four 8x8 matrices of 16-bit values. Each lane names one row.
DEVICE void load_matrices(uint32_t (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// d[16x8] += a[16x16] * b[16x8], in float16 with float32 sums.
DEVICE void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Starts to copy 16 bytes to shared memory. Unless `is_valid`, it reads nothing and writes zeros.
DEVICE void copy_async(void* to, const void* from, bool is_valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(is_valid ? 16 : 0)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the last `PENDING`.
template <int PENDING>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Hides a value from the compiler, which then keeps nothing that follows from it in registers.
DEVICE void pin_register(int& value) { asm volatile("" : "+r"(value)::"memory"); }

#if HAS_WGMMA

// Orders earlier accesses to shared memory before those of later bulk copies and `wgmma`.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void barrier_init(uint64_t* barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
    fence_async_proxy();
}

DEVICE void barrier_arrive(uint64_t* barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives, and makes the phase wait for `bytes` of bulk copies too.
DEVICE void barrier_expect(uint64_t* barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}

// Waits until the phase with this parity has ended.
DEVICE void barrier_wait(uint64_t* barrier, uint32_t parity) {
    uint32_t has_ended;
    do {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(has_ended)
                     : "r"(shared_address(barrier)), "r"(parity)
                     : "memory");
    } while (!has_ended);
}

DEVICE void copy_bulk(void* to, const void* from, uint32_t bytes, uint64_t* barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
}

// Keeps the compiler from moving a register's uses across the instructions that own it asynchronously.
template <int COUNT>
DEVICE void pin_registers(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(values[i])::"memory");
}

DEVICE void pin_registers(uint32_t (&values)[4]) {
    asm volatile("" : "+r"(values[0]), "+r"(values[1]), "+r"(values[2]), "+r"(values[3])::"memory");
}

// A warpgroup's threads go down or up to `COUNT` registers each.
template <int COUNT>
DEVICE void release_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of this warp's committed groups but the last `PENDING`.
template <int PENDING = 0>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                                \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
             ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(SHAPE, NAMES, FLAG, TAIL, ...)                                                                                   \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " FLAG ", 0; wgmma.mma_async.sync.aligned." SHAPE " " NAMES ", p, 1, 1" TAIL "; }" \
                 : __VA_ARGS__                                                                                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)accumulate))
#define WGMMA_TYPES(N, NAMES, FLAG, ...)                                    \
    if constexpr (OPERANDS == FP8_OPERANDS) {                               \
        WGMMA("m64n" N "k32.f32.e4m3.e4m3", NAMES, FLAG, "", __VA_ARGS__);  \
    } else if constexpr (OPERANDS == F16_OPERANDS) {                        \
        WGMMA("m64n" N "k16.f32.f16.f16", NAMES, FLAG, ", 0", __VA_ARGS__); \
    } else {                                                                \
        WGMMA("m64n" N "k16.f32.f16.f16", NAMES, FLAG, ", 1", __VA_ARGS__); \
    }

// d[64xN] = a[64xK] * b[KxN], plus d if `accumulate`. K is 32 bytes, and `b` describes shared memory.
template <int N, Operands OPERANDS>
DEVICE void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    if constexpr (N == 8) {
        WGMMA_TYPES("8", "{%0, %1, %2, %3}, {%4, %5, %6, %7}, %8", "%9", SUMS_4(0))
    } else if constexpr (N == 16) {
        WGMMA_TYPES("16", "{" NAMES_8 "}, {%8, %9, %10, %11}, %12", "%13", SUMS_4(0), SUMS_4(4))
    } else if constexpr (N == 32) {
        WGMMA_TYPES("32", "{" NAMES_16 "}, {%16, %17, %18, %19}, %20", "%21", SUMS_16(0))
    } else if constexpr (N == 64) {
        WGMMA_TYPES("64", "{" NAMES_32 "}, {%32, %33, %34, %35}, %36", "%37", SUMS_16(0), SUMS_16(16))
    } else {
        static_assert(N == 128);
        WGMMA_TYPES("128", "{" NAMES_64 "}, {%64, %65, %66, %67}, %68", "%69", SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48))
    }
}

#endif
#endif
