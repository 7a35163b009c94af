// The portable products: `mma.sync` on any card from sm_80 on, and plain float32.

#include "product.cuh"

// What one stage of the pipeline holds in shared memory.
template <Code CODE, int TOKENS, int PANELS>
struct Stage {
    static constexpr int TILE = Format<CODE>::MAX_TILE_BYTES;
    static constexpr int INPUTS_AT = PANELS * TILE;
    static constexpr int INPUT_BYTES = TOKENS * Format<CODE>::INPUT_BYTES;
    static constexpr int SCALES_AT = INPUTS_AT + INPUT_BYTES;
    static constexpr int BYTES = (SCALES_AT + TOKENS * 2 + 127) / 128 * 128;
    // sm_86, sm_89 and sm_120 give a block no more.
    static constexpr int COUNT = (99 << 10) / BYTES;
    static_assert(COUNT >= 2);

    static DEVICE uint8_t* of(uint32_t chunk) { return shared_memory() + chunk % COUNT * BYTES; }
};

template <int MAX_BYTES>
DEVICE void copy_together(uint8_t* to, const void* from, uint32_t bytes = MAX_BYTES) {
#pragma unroll
    for (uint32_t first = 0; first < MAX_BYTES; first += 128 * 16) {
        uint32_t at = threadIdx.x % 128 * 16;
        if (first + at < bytes) copy_async(to + at + first, (const uint8_t*)from + at + first);
    }
}

template <Code CODE, int TOKENS, int PANELS>
DEVICE void portable_product(const ProductArgs& args) {
    using S = Stage<CODE, TOKENS, PANELS>;
    begin_kernel();
    Job job = find_job<TOKENS, PANELS * PANEL>(args, blockIdx.x);
    if (job.rows == 0) return;

    // It commits a group even past the last chunk, so that the number to wait for stays the same.
    auto fetch = [&](int chunk) {
        if (chunk < args.layout.chunks) {
#pragma unroll
            for (int panel = 0; panel < PANELS; panel++) {
                int bytes = Format<CODE>::tile_bytes(args.layout.span_shift);
                copy_together<S::TILE>(S::of(chunk) + panel * S::TILE, weight_tile<CODE>(args, job, panel, chunk), bytes);
            }
            copy_together<S::INPUT_BYTES>(S::of(chunk) + S::INPUTS_AT, input_chunk<CODE>(args, job, chunk));
            copy_together<TOKENS * 2>(S::of(chunk) + S::SCALES_AT, input_scales(args, job, chunk));
        }
        commit_copies();
    };
#pragma unroll 1
    for (int chunk = 0; chunk < S::COUNT - 1; chunk++) fetch(chunk);

    float totals[PANELS][TOKENS / 2] = {};
    for (int chunk = 0; chunk < args.layout.chunks; chunk++) {
        float2 scales[PANELS] = {};
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            if (has_chunk_scales<CODE>(args)) scales[panel] = lane_scales(weight_scales(args, job, panel, chunk));
        }
        wait_for_copies<S::COUNT - 2>();
        __syncthreads();  // This chunk has arrived, and no warp still reads the one before.
        fetch(chunk + S::COUNT - 1);

        const uint8_t* stage = S::of(chunk);
        float sums[PANELS][TOKENS / 2] = {};
#pragma unroll
        for (int pair = 0; pair < CHUNK / 32; pair++) {
            uint32_t first[PANELS][4], second[PANELS][4];
#pragma unroll
            for (int panel = 0; panel < PANELS; panel++) {
                widen<CODE>(first[panel], second[panel], stage + panel * S::TILE, pair, args.layout.span_shift);
            }
#pragma unroll
            for (int group = 0; group < TOKENS / 8; group++) {
                uint32_t b[4];
                load_matrices(b, stage + S::INPUTS_AT + (group * 16 + pair * 4) * CORE_BYTES + lane_index() * 16);
#pragma unroll
                for (int panel = 0; panel < PANELS; panel++) {
                    mma(&sums[panel][group * 4], first[panel], b[0], b[1]);
                    mma(&sums[panel][group * 4], second[panel], b[2], b[3]);
                }
            }
        }
        RowScales<TOKENS> row_scales;
        row_scales.load(stage + S::SCALES_AT);
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            if (has_chunk_scales<CODE>(args)) scale_rows(sums[panel], scales[panel]);
            row_scales.add(totals[panel], sums[panel]);
        }
    }
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) store_panel(args, job, panel, totals[panel], panel_terms<CODE>(args, job, panel));
}

template <Code CODE, int TOKENS, int PANELS>
constexpr int PORTABLE_BYTES = Stage<CODE, TOKENS, PANELS>::COUNT * Stage<CODE, TOKENS, PANELS>::BYTES;

// A kernel's name ends with its tile's rows and outputs.
#define MMA(NAME, CODE, TOKENS, OUTPUTS)                                                                 \
    KERNEL(mma_##NAME##_##TOKENS##x##OUTPUTS, ProductArgs, 128, (PORTABLE_BYTES<CODE, TOKENS, OUTPUTS / PANEL>)) { \
        portable_product<CODE, TOKENS, OUTPUTS / PANEL>(args);                                                        \
    }
#define MMA_TILES(NAME, CODE) MMA(NAME, CODE, 8, 64) MMA(NAME, CODE, 32, 64) MMA(NAME, CODE, 64, 128)

MMA_TILES(f16, F16)
MMA_TILES(fp8, FP8)
MMA_TILES(int8, INT8)
MMA_TILES(int4, INT4)
MMA_TILES(fp4, FP4)

// The yardstick: a warp for each output, on inputs that are plain rows.
KERNEL(fma_f32_8x8, ProductArgs, 256, 0) {
    begin_kernel();
    Job job = find_job<8, 8>(args, blockIdx.x);
    int output = job.first_output + warp_index();
    if (output >= job.weights.outputs) return;
    size_t width = args.layout.inputs;
    const float* weights = (const float*)job.weights.tiles + output * width;
    for (int row = 0; row < job.rows; row++) {
        int slot = job.first_slot + row;
        const float* inputs = (const float*)args.inputs + slot * width;
        float sum = 0;
        for (size_t i = lane_index(); i < width; i += 32) sum = fmaf(weights[i], inputs[i], sum);
        sum = warp_reduce(sum, Sum());
        float* results = result_row(job, args.slot_rows ? args.slot_rows[slot] : slot);
        if (lane_index() == 0) store_result(results + output, sum + bias_of(job, output), job.adds);
    }
}
