// Hopper's products for many rows. A block stays for several jobs, so that its copies run ahead into the next.
//
// Its last warps only copy: one for each warpgroup's weights, and one for the inputs. Weights have rings of their own,
// whose slots are smaller than a whole chunk's, and so are free sooner.

#include "product_hopper.cuh"
#include "ring.cuh"

#if HAS_WGMMA

// With `IS_GATED`, a warpgroup has the same panel of two matrices, and stores the second's results gated by the first's.
template <Code CODE, int TOKENS, int OUTPUTS, bool IS_GATED = false>
struct Wide {
    using W = WeightSlot<CODE>;
    using I = InputSlot<CODE, TOKENS>;
    // Of those that multiply.
    static constexpr int WARPGROUPS = OUTPUTS == PANEL ? 1 : 2;
    static constexpr int THREADS = WARPGROUPS == 1 ? 192 : 384;
    static constexpr int PANELS = IS_GATED ? 2 : OUTPUTS / PANEL / WARPGROUPS;
    // The inputs get about half of the shared memory, and the weights the rest.
    static constexpr int LARGEST_INPUT_SLOTS = PANELS == 1 && CODE != F16 ? 4 : 3;
    static constexpr int INPUT_SLOTS = I::BYTES > 32 << 10 ? LARGEST_INPUT_SLOTS : I::BYTES > 16 << 10 ? 6 : 8;
    using Inputs = Ring<INPUT_SLOTS, I::BYTES>;
    static constexpr int FITTING = (((227 << 10) - Inputs::BYTES) / WARPGROUPS - 256) / W::BYTES;
    using Tiles = Ring<FITTING < 16 ? FITTING : 16, W::BYTES>;
    static constexpr int BYTES = Inputs::BYTES + WARPGROUPS * Tiles::BYTES;

    static DEVICE Inputs input_ring() { return {shared_memory()}; }
    static DEVICE Tiles weight_ring(int warpgroup) { return {shared_memory() + Inputs::BYTES + warpgroup * Tiles::BYTES}; }

    // A warpgroup's panel, among those of its job.
    static DEVICE int panel_of(int warpgroup, int own) { return IS_GATED ? warpgroup : warpgroup * PANELS + own; }

    template <typename Visit>
    static DEVICE void for_each_job(const ProductArgs& args, Visit visit) {
#pragma unroll 1
        for (int index = blockIdx.x; index < args.row_tiles * args.output_tiles; index += gridDim.x) {
            Job job = find_job<TOKENS, OUTPUTS>(args, index);
            if (job.rows > 0) visit(job, index);
        }
    }

    static DEVICE void copy_weights(const ProductArgs& args, int warpgroup) {
        Tiles ring = weight_ring(warpgroup);
        for_each_job(args, [&](const Job& job, int) {
            uint32_t first = panel_index(job, panel_of(warpgroup, 0)) * args.layout.chunks;
            uint32_t last = panel_index(job, panel_of(warpgroup, PANELS - 1)) * args.layout.chunks;
#pragma unroll 1
            for (uint32_t unit = 0; unit < (uint32_t)args.layout.chunks * PANELS; unit++) {
                Weights weights = IS_GATED ? weights_of(args, job.expert, unit % PANELS) : job.weights;
                ring.wait_until_empty();
                W::fetch(ring.slot(), args, weights, (unit % PANELS ? last : first) + unit / PANELS, 1, ring.filled());
                ring.advance();
            }
        });
    }

    static DEVICE void copy_inputs(const ProductArgs& args) {
        Inputs ring = input_ring();
        wait_for_predecessors();
        for_each_job(args, [&](const Job& job, int) {
#pragma unroll 1
            for (int chunk = 0; chunk < args.layout.chunks; chunk++) {
                ring.wait_until_empty();
                I::fetch(ring.slot(), args, job, chunk, ring.filled());
                ring.advance();
            }
        });
    }

    static DEVICE void store(const ProductArgs& args, int index, int warpgroup, float (&totals)[PANELS][TOKENS / 2]) {
        Job job = find_job<TOKENS, OUTPUTS>(args, index);
        PanelTerms terms[PANELS];
#pragma unroll
        for (int own = 0; own < PANELS; own++) {
            if (IS_GATED && own) job.weights = weights_of(args, job.expert, 1);
            terms[own] = panel_terms<CODE>(args, job, panel_of(warpgroup, own));
        }
        if constexpr (IS_GATED) {
            auto gate_all = [&](Activation activation) {
                Gating gating = {activation, 0, args.gating.alpha, args.gating.limit};
#pragma unroll
                for (int i = 0; i < TOKENS / 2; i++) {
                    totals[0][i] = gated(gating, terms[0].result(totals[0], i), terms[1].result(totals[1], i));
                }
            };
            int activation = args.gating.activation;
            activation == SILU ? gate_all(SILU) : activation == GELU_TANH ? gate_all(GELU_TANH) : gate_all(CLAMPED_SWIGLU);
            // These terms change no bit.
            store_panel(args, job, warpgroup, totals[0], {{1, 1}, {-0.0f, -0.0f}});
        } else {
#pragma unroll
            for (int own = 0; own < PANELS; own++) store_panel(args, job, panel_of(warpgroup, own), totals[own], terms[own]);
        }
    }

    // While a tile multiplies, the warpgroup waits for the next one's slots, and loads what it has registers for.
    static DEVICE void multiply(const ProductArgs& args, int warpgroup) {
        constexpr bool LOADS_EARLY = PANELS == 1, KEEPS_SCALES = PANELS == 1 || CODE == FP8_NATIVE;
        Inputs inputs = input_ring();
        Tiles tiles = weight_ring(warpgroup);
        wait_for_predecessors();
        for_each_job(args, [&](const Job&, int index) {
            float totals[PANELS][TOKENS / 2] = {};
            float sums[TOKENS / 2] = {};
            RowScales<TOKENS> scales;
            Inputs before = inputs;
            auto step = [&](Fragments<CODE>& own, Fragments<CODE>& next, int panel, int chunk) {
                bool ends_chunk = panel == PANELS - 1, has_next = !ends_chunk || chunk + 1 < args.layout.chunks;
                if (!LOADS_EARLY) own.load(args, tiles.slot());
                own.start(sums, inputs.slot());
                // The last chunk's scales have surely been loaded only now that their sums are overwritten.
                if (panel == 0 && chunk > 0) before.release();
                if (KEEPS_SCALES && panel == 0) scales.load(inputs.slot() + I::SCALES_AT);
                if (has_next) tiles.next().wait_until_filled();
                if (has_next && ends_chunk) inputs.next().wait_until_filled();
                if (has_next && LOADS_EARLY) next.load(args, tiles.next().slot());
                own.finish(args, sums);
                tiles.release();
                tiles.advance();
                if (!KEEPS_SCALES) scales.load(inputs.slot() + I::SCALES_AT);
                scales.add(totals[panel], sums, panel > 0);
                if (ends_chunk) before = inputs, inputs.advance();
            };
            // Two steps a turn, so that the two sets of fragments swap roles without a copy.
            Fragments<CODE> even, odd;
            tiles.wait_until_filled();
            inputs.wait_until_filled();
            if (LOADS_EARLY) even.load(args, tiles.slot());
#pragma unroll 1
            for (int chunk = 0; chunk < args.layout.chunks; chunk += 2 / PANELS) {
                step(even, odd, 0, chunk);
                if (PANELS == 2 || chunk + 1 < args.layout.chunks) step(odd, even, PANELS - 1, chunk + 2 - PANELS);
            }
            fence_async_proxy();
            before.release();

            // The job is found again, since it would not fit in registers beside the sums.
            pin_register(index);
            store(args, index, warpgroup, totals);
        });
    }

    static DEVICE void run(const ProductArgs& args) {
        launch_dependents();
        // An earlier kernel chooses the experts.
        if (args.experts) wait_for_predecessors();
        int warp = uniform(warp_index());
        if (warp < WARPGROUPS) weight_ring(warp).init(1, 128);
        if (warp == WARPGROUPS) input_ring().init(1, 128 * WARPGROUPS);
        __syncthreads();  // The barriers exist.
        if (warp >= 4 * WARPGROUPS) {
            // Three warpgroups start with 168 registers a thread, too few for two panels' sums.
            if constexpr (WARPGROUPS == 2) release_registers<24>();
            int copier = warp - 4 * WARPGROUPS;
            if (lane_index() == 0 && copier < WARPGROUPS) copy_weights(args, copier);
            if (lane_index() == 0 && copier == WARPGROUPS) copy_inputs(args);
        } else {
            if constexpr (WARPGROUPS == 2) claim_registers<240>();
            multiply(args, warp / 4);
        }
    }
};

#define WIDE_KERNEL(NAME, ...) \
    KERNEL(NAME, ProductArgs, (Wide<__VA_ARGS__>::THREADS), (Wide<__VA_ARGS__>::BYTES)) { Wide<__VA_ARGS__>::run(args); }
#define WIDE(NAME, CODE, TOKENS, OUTPUTS) WIDE_KERNEL(wgmma_##NAME##_##TOKENS##x##OUTPUTS, CODE, TOKENS, OUTPUTS)
#define WIDE_TILES(NAME, CODE)                                                   \
    WIDE(NAME, CODE, 32, 64) WIDE(NAME, CODE, 64, 64) WIDE(NAME, CODE, 64, 128) \
    WIDE(NAME, CODE, 128, 128) WIDE(NAME, CODE, 128, 256) WIDE_KERNEL(wgmma_gated_##NAME, CODE, 128, 128, true)

WIDE_TILES(f16, F16)
WIDE_TILES(fp8, FP8)
WIDE_TILES(int8, INT8)
WIDE_TILES(int4, INT4)
WIDE_TILES(fp4, FP4)
WIDE_TILES(fp8native, FP8_NATIVE)

#endif
