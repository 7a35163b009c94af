// What the portable and the Hopper product share: their arguments, widening weights, and storing results.
//
// An output's sum runs over the chunks in order. Tensor cores sum each chunk from zero, and the result is scaled and
// added in float32. A scale for a whole row of weights multiplies the total. So the bits depend neither on the
// tile nor on the other rows.
#pragma once

#include "gating.cuh"
#include "layout.cuh"

constexpr int MAX_PARTS = 5;
// Neighbouring jobs share weights, and this many tiles of rows stay in the L2 cache beside them.
constexpr int ROW_TILES_AT_A_TIME = 16;

// Some rows that use one expert.
struct ExpertTile {
    int expert;
    int first_slot;
    int rows;
};

// One of the matrices that a launch applies.
struct Part {
    // For experts it only has the number of outputs.
    Weights weights;
    float* results;
    int adds;
    // Among the launch's tiles of outputs.
    int first_tile;
};

struct ProductArgs {
    Part parts[MAX_PARTS];
    // By expert and part, or null. An entry without outputs is left to another launch.
    const Weights* experts;
    const ExpertTile* expert_tiles;
    // The row of the results for each slot of the inputs, or -1 for a slot that is not used.
    const int* slot_rows;
    const uint8_t* inputs;
    const uint16_t* input_scales;
    Layout layout;
    int part_count;
    int rows;
    int slots;
    int row_tiles;
    int output_tiles;
    int padding;
    // For a gated product, whose parts are the gate and what it gates. They share their tiles, and the first's results.
    Gating gating;
};

// One tile of the results.
struct Job {
    Weights weights;
    float* results;
    bool adds;
    int first_output;
    int first_slot;
    int rows;
    int expert;
};

DEVICE Weights weights_of(const ProductArgs& args, int expert, int part) {
    return args.experts ? args.experts[expert * args.part_count + part] : args.parts[part].weights;
}

template <int TOKENS, int OUTPUTS>
DEVICE Job find_job(const ProductArgs& args, uint32_t index) {
    uint32_t first_tile = index / (ROW_TILES_AT_A_TIME * args.output_tiles) * ROW_TILES_AT_A_TIME;
    uint32_t together = min(ROW_TILES_AT_A_TIME, args.row_tiles - (int)first_tile);
    index -= first_tile * args.output_tiles;
    int tile = first_tile + index % together, output_tile = index / together, part = 0;
    while (part + 1 < args.part_count && args.parts[part + 1].first_tile <= output_tile) part++;
    const Part& own = args.parts[part];
    Job job = {own.weights, own.results, own.adds != 0, (output_tile - own.first_tile) * OUTPUTS, tile * TOKENS, 0, 0};
    if (!args.experts) {
        job.rows = min(TOKENS, args.rows - job.first_slot);
        return job;
    }
    ExpertTile rows = args.expert_tiles[tile];
    job.expert = rows.expert;
    job.weights = weights_of(args, job.expert, part);
    job.first_slot = rows.first_slot;
    job.rows = job.weights.outputs ? rows.rows : 0;
    return job;
}

// A block that overhangs its matrix repeats the last panel, and stores nothing of it.
DEVICE uint32_t panel_index(const Job& job, int panel) {
    return min(job.first_output / PANEL + panel, ((int)job.weights.outputs - 1) / PANEL);
}

template <Code CODE>
DEVICE const uint8_t* weight_tile(const ProductArgs& args, const Job& job, int panel, int chunk) {
    size_t index = (size_t)panel_index(job, panel) * args.layout.chunks + chunk;
    return job.weights.tiles + index * Format<CODE>::tile_bytes(args.layout.span_shift);
}

DEVICE const float* weight_scales(const ProductArgs& args, const Job& job, int panel, int chunk) {
    return job.weights.scales + ((size_t)panel_index(job, panel) * args.layout.scale_chunks + chunk) * PANEL;
}

// Otherwise an output has one scale, which multiplies its total.
template <Code CODE>
DEVICE bool has_chunk_scales(const ProductArgs& args) {
    return Format<CODE>::IS_FP8 && args.layout.scale_chunks > 1;
}

template <Code CODE>
DEVICE const uint8_t* input_chunk(const ProductArgs& args, const Job& job, int chunk) {
    return args.inputs + ((size_t)chunk * args.slots + job.first_slot) * Format<CODE>::INPUT_BYTES;
}

DEVICE const uint16_t* input_scales(const ProductArgs& args, const Job& job, int chunk) {
    return args.input_scales + (size_t)chunk * args.slots + job.first_slot;
}

// The first of this lane's two outputs within a panel.
DEVICE int lane_output() { return warp_index() % 4 * 16 + lane_index() / 4; }

// This lane's float16 fragments for the steps `2 * pair` and `2 * pair + 1` of a tile in shared memory.
template <Code CODE>
DEVICE void widen(uint32_t (&first)[4], uint32_t (&second)[4], const uint8_t* tile, int pair, int span_shift) {
    const uint8_t* codes = tile + warp_index() % 4 * (Format<CODE>::CODE_BYTES / 4);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t(&a)[4] = half ? second : first;
        int step = 2 * pair + half;
        if constexpr (CODE == F16) {
            uint4 words = ((const uint4*)codes)[step * 32 + lane_index()];
            a[0] = words.x, a[2] = words.y, a[1] = words.z, a[3] = words.w;
        } else if constexpr (CODE == INT4) {
            uint2 words = ((const uint2*)codes)[pair * 32 + lane_index()];
            uint32_t word = half ? words.y : words.x;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                // The lowest four bits of a float16 of 1024 count in ones, as do the next four of 64. Codes are stored plus 8.
                uint32_t biased = mask_and_set(word >> i / 2 * 8, i % 2 ? 0x00F000F0 : 0x000F000F, i % 2 ? 0x54005400 : 0x64006400);
                a[i] = halves_subtract(biased, i % 2 ? 0x54805480 : 0x64086408);
            }
        } else if constexpr (CODE == FP4) {
            uint2 words = ((const uint2*)codes)[pair * 32 + lane_index()];
            uint32_t word = half ? words.y : words.x;
            const uint32_t* span = (const uint32_t*)(tile + Format<CODE>::CODE_BYTES) + (step * 16 >> span_shift) * (PANEL / 2);
            uint32_t scales = span[threadIdx.x % 128 / 4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t value = (word << fp4_sign_shift(i) & 0x80008000) | (word << fp4_magnitude_shift(i) & 0x0E000E00);
                a[i] = i % 2 ? halves_scale<1>(value, scales) : halves_scale<0>(value, scales);
            }
        } else {
            uint4 words = ((const uint4*)codes)[pair * 32 + lane_index()];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t word = i % 2 ? (half ? words.w : words.y) : (half ? words.z : words.x);
                if constexpr (CODE == FP8) {
                    a[i] = i / 2 ? fp8_to_halves(word).y : fp8_to_halves(word).x;
                } else {
                    a[i] = halves_subtract(__byte_perm(word, 0x64, i / 2 ? 0x4342 : 0x4140), 0x64806480);
                }
            }
        }
        if constexpr (CODE == INT4 || CODE == INT8) {
            const uint32_t* span = (const uint32_t*)(tile + Format<CODE>::CODE_BYTES) + (step * 16 >> span_shift) * PANEL;
#pragma unroll
            for (int i = 0; i < 4; i++) a[i] = halves_affine(a[i], span[lane_output() + i % 2 * 8]);
        }
    }
}

DEVICE float2 lane_scales(const float* panel) { return make_float2(panel[lane_output()], panel[lane_output() + 8]); }

// A chunk's scales for this lane's rows, two in each group of 8.
template <int TOKENS>
struct RowScales {
    uint32_t pairs[TOKENS / 8];

    DEVICE void load(const uint8_t* scales, int group_bytes = 16) {
#pragma unroll
        for (int group = 0; group < TOKENS / 8; group++) pairs[group] = ((const uint32_t*)(scales + group * group_bytes))[lane_index() % 4];
    }

    // Adds the chunk's sums to the totals. A second use unpacks the scales by other instructions, or the compiler would
    // keep them unpacked, in twice the registers.
    DEVICE void add(float (&totals)[TOKENS / 2], const float (&sums)[TOKENS / 2], bool is_second_use = false) const {
#pragma unroll
        for (int i = 0; i < TOKENS / 2; i++) {
            uint32_t pair = pairs[i / 4];
            uint32_t scale = is_second_use ? __byte_perm(pair, 0, i % 2 ? 0x3244 : 0x1044) : i % 2 ? pair & 0xFFFF0000 : pair << 16;
            totals[i] = fmaf(sums[i], __uint_as_float(scale), totals[i]);
        }
    }
};

DEVICE float bias_of(const Job& job, int output) {
    return job.weights.bias && output < job.weights.outputs ? job.weights.bias[output] : 0;
}

// What turns the totals of this lane's two outputs into results.
struct PanelTerms {
    float2 scales;
    float2 biases;

    DEVICE float result(const float* totals, int i) const {
        return i % 4 / 2 ? fmaf(totals[i], scales.y, biases.y) : fmaf(totals[i], scales.x, biases.x);
    }
};

template <Code CODE>
DEVICE PanelTerms panel_terms(const ProductArgs& args, const Job& job, int panel) {
    int output = job.first_output + panel * PANEL + lane_output();
    float2 scales = has_chunk_scales<CODE>(args) ? make_float2(1, 1) : lane_scales(weight_scales(args, job, panel, 0));
    return {scales, make_float2(bias_of(job, output), bias_of(job, output + 8))};
}

DEVICE float* result_row(const Job& job, int row) { return job.results + row * job.weights.outputs; }

// The rows of the results for this lane's two slots in each group of 8, or -1 past the job's end.
template <int TOKENS>
struct ResultRows {
    int rows[TOKENS / 4];

    DEVICE ResultRows(const ProductArgs& args, const Job& job) {
#pragma unroll
        for (int own = 0; own < TOKENS / 4; own++) {
            int row = own / 2 * 8 + lane_index() % 4 * 2 + own % 2, slot = job.first_slot + row;
            rows[own] = row >= job.rows ? -1 : args.slot_rows ? args.slot_rows[slot] : slot;
        }
    }
};

// No two threads add to one result, so the bits are fixed.
DEVICE void store_result(float* result, float value, bool adds) {
    if (adds) {
        add_to_global(result, value);
    } else {
        *result = value;
    }
}

// A lane has two outputs in each of its rows.
template <int COUNT>
DEVICE void store_rows(const Job& job, int panel, const float (&totals)[COUNT], PanelTerms terms, const ResultRows<2 * COUNT>& rows) {
    int output = job.first_output + panel * PANEL + lane_output();
    auto store_all = [&](bool adds) {
#pragma unroll
        for (int own = 0; own < COUNT / 2; own++) {
            float* results = job.results + output + (size_t)(uint32_t)rows.rows[own] * (uint32_t)job.weights.outputs;
            int i = own / 2 * 4 + own % 2;
            if (rows.rows[own] >= 0 && output < job.weights.outputs) store_result(results, terms.result(totals, i), adds);
            if (rows.rows[own] >= 0 && output + 8 < job.weights.outputs) store_result(results + 8, terms.result(totals, i + 2), adds);
        }
    };
    job.adds ? store_all(true) : store_all(false);
}

template <int COUNT>
DEVICE void store_panel(const ProductArgs& args, const Job& job, int panel, const float (&totals)[COUNT], PanelTerms terms) {
    int output = job.first_output + panel * PANEL + lane_output();
    if (args.slot_rows || job.rows < 2 * COUNT || output + 8 >= job.weights.outputs) {
        return store_rows(job, panel, totals, terms, {args, job});
    }
    // Most tiles are whole, and need no checks.
    auto store_all = [&](bool adds) {
        char* first = (char*)(result_row(job, job.first_slot + lane_index() % 4 * 2) + output);
        uint32_t stride = job.weights.outputs * 4;
#pragma unroll
        for (uint32_t own = 0; own < COUNT / 2; own++) {
            float* results = (float*)(first + (size_t)(own / 2 * 8 + own % 2) * stride);
            store_result(results, terms.result(totals, own / 2 * 4 + own % 2), adds);
            store_result(results + 8, terms.result(totals, own / 2 * 4 + own % 2 + 2), adds);
        }
    };
    job.adds ? store_all(true) : store_all(false);
}
