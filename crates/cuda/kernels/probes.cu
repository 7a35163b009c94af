// Each primitive alone, so that a card's results can be held against its twin's. A thread has 8 words in and 64 out.

#include "layout.cuh"

constexpr int PROBE_OUTPUTS = 64;
constexpr int PROBE_SHARED_BYTES = 4096;

struct ProbeArgs {
    // Any byte is a finite FP8 code, and any half a finite float16.
    const uint32_t* in;
    uint32_t* out;
};

DEVICE const uint32_t* own_inputs(const ProbeArgs& args) { return args.in + threadIdx.x * 8; }
DEVICE uint32_t* own_outputs(const ProbeArgs& args) { return args.out + threadIdx.x * PROBE_OUTPUTS; }

KERNEL(probe_conversions, ProbeArgs, 128, 0) {
    begin_kernel();
    const uint32_t* in = own_inputs(args);
    uint32_t* out = own_outputs(args);
    float low = half_to_float((uint16_t)in[0]) * 333.3f, high = half_to_float(in[0] >> 16) / 3;
    out[0] = pack_halves(low, high);
    out[1] = pack_fp8(low, high);
    out[2] = fp8_to_halves(in[1]).x ^ fp8_to_halves(in[0]).y;
    out[3] = halves_fma(in[2], in[3], in[4]);
    out[4] = halves_subtract(in[2], in[3]);
    out[5] = __byte_perm(in[5], in[6], 0x4172);
    out[6] = __shfl_xor_sync(ALL_LANES, in[7], 5);
    out[7] = __ballot_sync(ALL_LANES, in[7] & 1);
}

KERNEL(probe_loads, ProbeArgs, 128, PROBE_SHARED_BYTES) {
    begin_kernel();
    copy_async(shared_memory() + threadIdx.x * 16, own_inputs(args), threadIdx.x % 7 != 0);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    uint32_t plain[4], transposed[4];
    load_matrices(plain, shared_memory() + threadIdx.x * 37 % 128 * 16);
    load_matrices_transposed(transposed, shared_memory() + threadIdx.x * 37 % 128 * 16);
    for (int i = 0; i < 4; i++) {
        own_outputs(args)[i] = plain[i];
        own_outputs(args)[4 + i] = transposed[i];
    }
}

KERNEL(probe_mma, ProbeArgs, 128, 0) {
    begin_kernel();
    const uint32_t* in = own_inputs(args);
    float sums[4] = {1, 2, 3, 4};
    mma(sums, {in[0], in[1], in[2], in[3]}, in[4], in[5]);
    for (int i = 0; i < 4; i++) own_outputs(args)[i] = __float_as_uint(sums[i]);
}

#if HAS_WGMMA

// The first 8 columns are the same for every width, so their bits show whether the width matters.
template <int N, Operands OPERANDS>
DEVICE void probe_wgmma(const ProbeArgs& args) {
    begin_kernel();
    uint64_t* barrier = (uint64_t*)(shared_memory() + PROBE_SHARED_BYTES);
    if (threadIdx.x == 0) {
        barrier_init(barrier, 1);
        barrier_expect(barrier, PROBE_SHARED_BYTES);
        copy_bulk(shared_memory(), args.in, PROBE_SHARED_BYTES, barrier);
    }
    __syncthreads();
    barrier_wait(barrier, 0);
    __syncwarp();
    const uint32_t* in = own_inputs(args);
    uint32_t a[4] = {in[0], in[1], in[2], in[3]};
    float sums[N / 2] = {};
    pin_registers(a);
    pin_registers(sums);
    wgmma_begin();
    wgmma<N, OPERANDS>(sums, a, describe_operand(shared_address(shared_memory()), CORE_BYTES, 2 * CORE_BYTES), false);
    wgmma_commit();
    wgmma_wait();
    pin_registers(sums);
#pragma unroll
    for (int i = 0; i < N / 2; i++) own_outputs(args)[i] = __float_as_uint(sums[i]);
}

#define PROBE_OPERANDS(NAME, N, OPERANDS) \
    KERNEL(probe_wgmma_##NAME##_##N, ProbeArgs, 128, PROBE_SHARED_BYTES + 8) { probe_wgmma<N, OPERANDS>(args); }
#define PROBE_WGMMA(N) PROBE_OPERANDS(f16, N, F16_OPERANDS) PROBE_OPERANDS(fp8, N, FP8_OPERANDS)

PROBE_OPERANDS(transposed, 8, F16_TRANSPOSED)
PROBE_OPERANDS(transposed, 64, F16_TRANSPOSED)
PROBE_WGMMA(8)
PROBE_WGMMA(32)
PROBE_WGMMA(128)

#endif
