// Hopper's products for a few rows, which memory limits.
//
// A job is one panel, and one warpgroup alone would widen it more slowly than it arrives. So a slot of the ring has
// a chunk for each of several warpgroups, which leave their sums in place of their weights. The next warpgroup adds
// those in order, and two further warps copy. A block stays for several jobs, so that its copies run ahead into the next.

#include "product_hopper.cuh"
#include "ring.cuh"

#if HAS_WGMMA

// Of one block, which finds them all at its start.
constexpr int MAX_NARROW_JOBS = 64;

template <Code CODE, int TOKENS>
struct Narrow {
    static constexpr int CHUNKS = CODE == F16 ? 2 : 4;
    static constexpr int THREADS = 128 * CHUNKS + 128 + 64;
    using W = WeightSlot<CODE, CHUNKS>;
    // The weights are followed by each group of 8 rows: its inputs, and then their scales.
    static constexpr int INPUT_BYTES = 8 * Format<CODE>::INPUT_BYTES;
    static constexpr int SCALES_AT = CHUNKS * INPUT_BYTES;
    static constexpr int GROUP_BYTES = SCALES_AT + 128;
    static constexpr int SLOT_BYTES = W::BYTES + TOKENS / 8 * GROUP_BYTES;
    static constexpr int JOB_BYTES = MAX_NARROW_JOBS * sizeof(Job);
    // A block takes a whole processor. Otherwise those that start early would crowd on the few that are free.
    static constexpr int SLOTS = ((226 << 10) - JOB_BYTES) / SLOT_BYTES;
    using Operands = Ring<SLOTS, SLOT_BYTES>;
    // Only its barriers are used, which tell when a slot has its sums.
    using Sums = Ring<SLOTS, 0>;
    static constexpr int BYTES = Operands::BYTES + Sums::BYTES + JOB_BYTES;
    static_assert(16 * TOKENS * 4 <= Format<CODE>::CODE_BYTES / 4, "a warp's sums fit where its codes were");

    const ProductArgs& args;
    int job_count;
    Operands operands = {shared_memory()};

    static DEVICE Job* jobs() { return (Job*)(shared_memory() + Operands::BYTES + Sums::BYTES); }
    DEVICE Sums sums() const { return {shared_memory() + Operands::BYTES, operands.index, operands.parity}; }

    // Calls `visit` with each slot's first chunk, and the number of its chunks.
    template <typename Visit>
    DEVICE void for_each_slot(const Job& job, Visit visit) {
        if (job.rows == 0) return;
#pragma unroll 1
        for (int first = 0; first < args.layout.chunks; first += CHUNKS) {
            visit(first, min(CHUNKS, args.layout.chunks - first));
            operands.advance();
        }
    }

    // This lane's sums of a slot's chunk, 32 apart.
    DEVICE float4* sums_of(int chunk) const {
        return (float4*)(W::tile(operands.slot(), args, chunk) + warp_index() % 4 * (Format<CODE>::CODE_BYTES / 4)) + lane_index();
    }

    DEVICE void copy_weights(const Job& job) {
        for_each_slot(job, [&](int first, int count) {
            operands.wait_until_empty();
            W::fetch(operands.slot(), args, job.weights, panel_index(job, 0) * args.layout.chunks + first, count, operands.filled());
        });
    }

    DEVICE void copy_inputs(const Job& job) {
        int groups = TOKENS > 8 && job.rows > 8 ? 2 : 1;
        for_each_slot(job, [&](int first, int count) {
            operands.wait_until_empty();
            barrier_expect(operands.filled(), groups * count * (INPUT_BYTES + 16));
#pragma unroll 1
            for (int group = 0; group < groups; group++) {
                size_t index = (size_t)(job.first_slot / 8 + group) * args.layout.chunks + first;
                uint8_t* to = operands.slot() + W::BYTES + group * GROUP_BYTES;
                copy_bulk(to, args.inputs + index * INPUT_BYTES, count * INPUT_BYTES, operands.filled());
                copy_bulk(to + SCALES_AT, args.input_scales + index * 8, count * 16, operands.filled());
            }
        });
    }

    DEVICE void multiply(const Job& job, int chunk) {
        for_each_slot(job, [&](int, int count) {
            operands.wait_until_filled();
            if (chunk < count) {
                Fragments<CODE> fragments;
                float own[TOKENS / 2] = {};
                fragments.template load<CHUNKS>(args, operands.slot(), chunk);
                fragments.start(own, operands.slot() + W::BYTES + chunk * INPUT_BYTES, GROUP_BYTES);
                fragments.finish(args, own);
                __syncwarp();  // Every lane has read its codes.
#pragma unroll
                for (int i = 0; i < TOKENS / 2; i += 4) sums_of(chunk)[i * 8] = {own[i], own[i + 1], own[i + 2], own[i + 3]};
            }
            sums().report_filled();
            operands.release();
        });
    }

    DEVICE void add(const Job& job, float (&totals)[TOKENS / 2]) {
        for_each_slot(job, [&](int, int count) {
            operands.wait_until_filled();
            sums().wait_until_filled();
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                float own[TOKENS / 2];
#pragma unroll
                for (int i = 0; i < TOKENS / 2; i += 4) {
                    float4 four = sums_of(chunk)[i * 8];
                    own[i] = four.x, own[i + 1] = four.y, own[i + 2] = four.z, own[i + 3] = four.w;
                }
                RowScales<TOKENS> scales;
                scales.load(operands.slot() + W::BYTES + SCALES_AT + chunk * 16, GROUP_BYTES);
                if (chunk < count) scales.add(totals, own);
            }
            fence_async_proxy();
            operands.release();
        });
    }

    // What a job's results need is loaded a job early.
    DEVICE void add_all() {
        auto terms_of = [&](const Job& job) { return job.rows ? panel_terms<CODE>(args, job, 0) : PanelTerms{}; };
        PanelTerms next_terms = terms_of(jobs()[0]);
        ResultRows<TOKENS> next_rows(args, jobs()[0]);
        wait_for_predecessors();
#pragma unroll 1
        for (int index = 0; index < job_count; index++) {
            PanelTerms terms = next_terms;
            ResultRows<TOKENS> rows = next_rows;
            if (index + 1 < job_count) next_terms = terms_of(jobs()[index + 1]), next_rows = {args, jobs()[index + 1]};
            float totals[TOKENS / 2] = {};
            add(jobs()[index], totals);
            Job job = jobs()[index];
            store_rows(job, 0, totals, terms, rows);
        }
    }

    template <typename Visit>
    DEVICE void for_each_job(Visit visit) {
#pragma unroll 1
        for (int index = 0; index < job_count; index++) visit(Job(jobs()[index]));
    }

    static DEVICE void run(const ProductArgs& args) {
        launch_dependents();
        Narrow narrow = {args, (int)((args.row_tiles * args.output_tiles - blockIdx.x + gridDim.x - 1) / gridDim.x)};
        int warp = uniform(warp_index());
        if (warp == 2) narrow.operands.init(2, 128 * (CHUNKS + 1));
        if (warp == 3) narrow.sums().init(128 * CHUNKS, 1);
        // An earlier kernel chooses the experts.
        if (args.experts) wait_for_predecessors();
        if ((int)threadIdx.x < narrow.job_count) jobs()[threadIdx.x] = find_job<TOKENS, PANEL>(args, blockIdx.x + threadIdx.x * gridDim.x);
        __syncthreads();  // The barriers and the jobs exist.
        if (warp < 4 * CHUNKS) {
            narrow.for_each_job([&](const Job& job) { narrow.multiply(job, warp / 4); });
        } else if (warp < 4 * CHUNKS + 4) {
            narrow.add_all();
        } else if (warp == 4 * CHUNKS + 4 && lane_index() == 0) {
            narrow.for_each_job([&](const Job& job) { narrow.copy_weights(job); });
        } else if (lane_index() == 0) {
            wait_for_predecessors();
            narrow.for_each_job([&](const Job& job) { narrow.copy_inputs(job); });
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
NARROW_TILES(fp4, FP4)
NARROW_TILES(fp8native, FP8_NATIVE)

#endif
