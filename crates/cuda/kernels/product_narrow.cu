// Hopper's products for a few rows, which memory limits.
//
// A block has one panel, and one warpgroup alone would widen it more slowly than it arrives. So a slot of the ring has
// a chunk for each of several warpgroups, which leave their sums in place of their weights. The next warpgroup adds
// those in order, and two further warps copy.

#include "product_hopper.cuh"
#include "ring.cuh"

#if HAS_WGMMA

template <Code CODE, int TOKENS>
struct Narrow {
    using I = InputSlot<CODE, TOKENS>;
    static constexpr int CHUNKS = CODE == F16 ? 2 : 4;
    static constexpr int THREADS = 128 * CHUNKS + 128 + 64;
    using W = WeightSlot<CODE, CHUNKS>;
    static constexpr int SLOT_BYTES = W::BYTES + CHUNKS * I::BYTES;
    // A block takes a whole processor. Otherwise those that start early would crowd on the few that are free.
    static constexpr int SLOTS = (226 << 10) / SLOT_BYTES;
    using Operands = Ring<SLOTS, SLOT_BYTES>;
    // Only its barriers are used, which tell when a slot has its sums.
    using Sums = Ring<SLOTS, 0>;
    static constexpr int BYTES = Operands::BYTES + Sums::BYTES;
    static_assert(16 * TOKENS * 4 <= Format<CODE>::CODE_BYTES / 4, "a warp's sums fit where its codes were");

    // Calls `visit` with each slot's first chunk, and the number of its chunks.
    template <typename Visit>
    static DEVICE void for_each_slot(const ProductArgs& args, Visit visit) {
        Operands operands = {shared_memory()};
        Sums sums = {shared_memory() + Operands::BYTES};
#pragma unroll 1
        for (int first = 0; first < args.layout.chunks; first += CHUNKS) {
            visit(operands, sums, first, min(CHUNKS, args.layout.chunks - first));
            operands.advance();
            sums.advance();
        }
    }

    // This lane's sums of a slot's chunk, 32 apart.
    static DEVICE float4* sums_in(const ProductArgs& args, uint8_t* slot, int chunk) {
        return (float4*)(W::tile(slot, args, chunk) + warp_index() % 4 * (Format<CODE>::CODE_BYTES / 4)) + lane_index();
    }

    static DEVICE void multiply(const ProductArgs& args, int chunk) {
        for_each_slot(args, [&](const Operands& operands, const Sums& summed, int, int count) {
            operands.wait_until_filled();
            if (chunk < count) {
                Fragments<CODE> fragments;
                float sums[TOKENS / 2] = {};
                fragments.template load<CHUNKS>(args, operands.slot(), chunk);
                fragments.start(sums, operands.slot() + W::BYTES + chunk * I::BYTES);
                fragments.finish(args, sums);
                __syncwarp();  // Every lane has read its codes.
                float4* out = sums_in(args, operands.slot(), chunk);
#pragma unroll
                for (int i = 0; i < TOKENS / 2; i += 4) out[i * 8] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
            }
            summed.report_filled();
            operands.release();
        });
    }

    static DEVICE void add(const ProductArgs& args, const Job& job) {
        PanelTerms terms = panel_terms<CODE>(args, job, 0);
        float totals[TOKENS / 2] = {};
        wait_for_predecessors();
        for_each_slot(args, [&](const Operands& operands, const Sums& summed, int, int count) {
            operands.wait_until_filled();
            summed.wait_until_filled();
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                float sums[TOKENS / 2];
#pragma unroll
                for (int i = 0; i < TOKENS / 2; i += 4) {
                    float4 four = sums_in(args, operands.slot(), chunk)[i * 8];
                    sums[i] = four.x, sums[i + 1] = four.y, sums[i + 2] = four.z, sums[i + 3] = four.w;
                }
                RowScales<TOKENS> scales;
                scales.load(operands.slot() + W::BYTES + chunk * I::BYTES + I::SCALES_AT);
                if (chunk < count) scales.add(totals, sums);
            }
            fence_async_proxy();
            operands.release();
        });
        store_panel(args, job, 0, totals, terms);
    }

    static DEVICE void run(const ProductArgs& args) {
        launch_dependents();
        // An earlier kernel chooses the experts.
        if (args.experts) wait_for_predecessors();
        Job job = find_job<TOKENS, PANEL>(args, blockIdx.x);
        if (job.rows == 0) return;
        int warp = uniform(warp_index());
        if (warp == 0) {
            Operands{shared_memory()}.init(1 + CHUNKS, 128 * (CHUNKS + 1));
            Sums{shared_memory() + Operands::BYTES}.init(128 * CHUNKS, 1);
        }
        __syncthreads();  // The barriers exist.
        if (warp < 4 * CHUNKS) {
            multiply(args, warp / 4);
        } else if (warp < 4 * CHUNKS + 4) {
            add(args, job);
        } else if (warp == 4 * CHUNKS + 4 && lane_index() == 0) {
            for_each_slot(args, [&](const Operands& ring, const Sums&, int first, int count) {
                ring.wait_until_empty();
                W::fetch(ring.slot(), args, job.weights, panel_index(job, 0) * args.layout.chunks + first, count, ring.filled());
            });
        } else if (lane_index() == 0) {
            wait_for_predecessors();
            for_each_slot(args, [&](const Operands& ring, const Sums&, int first, int count) {
                ring.wait_until_empty();
#pragma unroll
                for (int chunk = 0; chunk < CHUNKS; chunk++) {
                    if (chunk < count) {
                        I::fetch(ring.slot() + W::BYTES + chunk * I::BYTES, args, job, first + chunk, ring.filled());
                    } else {
                        barrier_arrive(ring.filled());
                    }
                }
            });
        }
    }
};

#define NARROW(NAME, CODE, TOKENS)                                                                                     \
    KERNEL(wgmma_##NAME##_##TOKENS##x64, ProductArgs, (Narrow<CODE, TOKENS>::THREADS), (Narrow<CODE, TOKENS>::BYTES)) { \
        Narrow<CODE, TOKENS>::run(args);                                                                               \
    }
#define NARROW_TILES(NAME, CODE) NARROW(NAME, CODE, 8) NARROW(NAME, CODE, 16)

NARROW_TILES(f16, F16)
NARROW_TILES(fp8, FP8)
NARROW_TILES(int8, INT8)
NARROW_TILES(int4, INT4)
NARROW_TILES(fp8native, FP8_NATIVE)

#endif
