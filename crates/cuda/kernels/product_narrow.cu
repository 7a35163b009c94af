// Hopper's products for a few rows, which memory limits.
//
// A block has one panel, and one warpgroup alone would widen it more slowly than it arrives. So in each round several
// take a chunk each, and exchange their sums through shared memory to add them in order.

#include "product_hopper.cuh"

#if HAS_WGMMA


template <Code CODE, int TOKENS>
struct Narrow {
    using W = WeightSlot<CODE>;
    using I = InputSlot<CODE, TOKENS>;
    static constexpr int WARPGROUPS = CODE == F16 ? 2 : 4;
    static constexpr int THREADS = 128 * WARPGROUPS;
    // A chunk's sums in the order of their registers, and then its rows' scales.
    static constexpr int SUMS = TOKENS * PANEL;
    static constexpr int EXCHANGED = SUMS + 32;
    // Rounds use two buffers in turn.
    static constexpr int EXCHANGE_BYTES = 2 * WARPGROUPS * EXCHANGED * 4;
    static constexpr int SLOT_BYTES = W::BYTES + I::BYTES;
    // A block takes a whole processor. Otherwise those that start early would crowd on the few that are free.
    static constexpr int FITTING = ((226 << 10) - EXCHANGE_BYTES - 256) / (WARPGROUPS * SLOT_BYTES);
    static constexpr int DEPTH = FITTING < 2 ? 2 : FITTING;
    static constexpr int EXCHANGE_AT = DEPTH * WARPGROUPS * SLOT_BYTES;
    static constexpr int BARRIERS_AT = EXCHANGE_AT + EXCHANGE_BYTES;
    static constexpr int BYTES = BARRIERS_AT + DEPTH * WARPGROUPS * 8;
};

template <Code CODE, int TOKENS>
DEVICE void narrow_product(const ProductArgs& args) {
    using N = Narrow<CODE, TOKENS>;
    constexpr int WARPGROUPS = N::WARPGROUPS, OWN = N::SUMS / N::THREADS;
    launch_dependents();
    // An earlier kernel chooses the experts.
    if (args.experts) wait_for_predecessors();
    Job job = find_job<TOKENS, PANEL>(args, blockIdx.x);
    if (job.rows == 0) return;

    int warpgroup = uniform(threadIdx.x / 128), thread = threadIdx.x % 128, chunks = args.layout.chunks;
    uint8_t* slots = shared_memory() + warpgroup * N::DEPTH * N::SLOT_BYTES;
    uint64_t* filled = (uint64_t*)(shared_memory() + N::BARRIERS_AT) + warpgroup * N::DEPTH;
    uint32_t first_tile = panel_index(job, 0) * chunks;
    // Different warps issue the two copies.
    auto fetch_weights = [&](int slot, int chunk) {
        if (thread == 0 && chunk < chunks) N::W::fetch(slots + slot * N::SLOT_BYTES, args, job.weights, first_tile + chunk, filled + slot);
    };
    auto fetch_inputs = [&](int slot, int chunk) {
        if (thread == 32 && chunk < chunks) N::I::fetch(slots + slot * N::SLOT_BYTES + N::W::BYTES, args, job, chunk, filled + slot);
    };
    for (int slot = 0; slot < N::DEPTH; slot++) {
        if (thread == 0) barrier_init(filled + slot, 2);
        fetch_weights(slot, slot * WARPGROUPS + warpgroup);
    }

    // This thread totals the same element of each `THREADS` of a chunk's sums, all of which are of one output.
    int holder = threadIdx.x / 4, element = threadIdx.x % 4;
    auto output_of = [&](int own) { return (holder + own * N::THREADS / 4) % 128 / 32 * 16 + holder % 32 / 4 + element / 2 * 8; };
    auto row_of = [&](int own) { return own * N::THREADS / 512 * 8 + holder % 4 * 2 + element % 2; };
    constexpr int OUTPUTS = 512 / N::THREADS;
    OutputTerms terms[OUTPUTS];
#pragma unroll
    for (int own = 0; own < OUTPUTS; own++) terms[own] = output_terms<CODE>(args, job, 0, output_of(own));
    __syncthreads();  // The barriers exist.
    wait_for_predecessors();
    for (int slot = 0; slot < N::DEPTH; slot++) fetch_inputs(slot, slot * WARPGROUPS + warpgroup);

    float totals[OWN] = {};
    int slot = 0, parity = 0;
    for (int first = 0; first < chunks; first += WARPGROUPS) {
        float* exchange = (float*)(shared_memory() + N::EXCHANGE_AT) + first / WARPGROUPS % 2 * WARPGROUPS * N::EXCHANGED;
        if (first + warpgroup < chunks) {
            const uint8_t* weights = slots + slot * N::SLOT_BYTES;
            const uint8_t* inputs = weights + N::W::BYTES;
            float* own = exchange + warpgroup * N::EXCHANGED;
            barrier_wait(filled + slot, parity);
            __syncwarp();
            Fragments<CODE> fragments;
            float sums[TOKENS / 2] = {};
            fragments.load(args, weights);
            fragments.start(sums, inputs);
            float scale = ((const float*)(inputs + N::I::SCALES_AT))[thread % TOKENS];
            fragments.finish(args, sums);
            if (thread < TOKENS) own[N::SUMS + thread] = scale;
#pragma unroll
            for (int i = 0; i < TOKENS / 2; i += 4) ((float4*)own)[i * 32 + thread] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        }
        __syncthreads();  // The round's sums are stored, and its slots are free.
        fetch_weights(slot, first + N::DEPTH * WARPGROUPS + warpgroup);
        fetch_inputs(slot, first + N::DEPTH * WARPGROUPS + warpgroup);
        if (++slot == N::DEPTH) slot = 0, parity ^= 1;
#pragma unroll
        for (int from = 0; from < WARPGROUPS; from++) {
            if (first + from >= chunks) break;
            const float* sums = exchange + from * N::EXCHANGED;
#pragma unroll
            for (int own = 0; own < OWN; own++) {
                totals[own] = fmaf(sums[own * N::THREADS + threadIdx.x], sums[N::SUMS + row_of(own)], totals[own]);
            }
        }
    }
#pragma unroll
    for (int own = 0; own < OWN; own++) {
        int output = job.first_output + output_of(own);
        if (row_of(own) < job.rows && output < job.weights.outputs) {
            store_result(job, result_row(args, job, row_of(own)) + output, totals[own], terms[own % OUTPUTS]);
        }
    }
}

#define NARROW(NAME, CODE, TOKENS)                                                                                        \
    KERNEL(wgmma_##NAME##_##TOKENS##x64, ProductArgs, (Narrow<CODE, TOKENS>::THREADS), (Narrow<CODE, TOKENS>::BYTES)) { \
        narrow_product<CODE, TOKENS>(args);                                                                               \
    }
#define NARROW_TILES(NAME, CODE) NARROW(NAME, CODE, 8) NARROW(NAME, CODE, 16)

NARROW_TILES(f16, F16)
NARROW_TILES(fp8, FP8)
NARROW_TILES(int8, INT8)
NARROW_TILES(int4, INT4)
NARROW_TILES(fp8native, FP8_NATIVE)

#endif
