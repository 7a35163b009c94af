// Rows of logits go in slices, and the best token of each spares a draw most of its passes over the row.
#pragma once

#include "common.cuh"

constexpr int SLICE = 256;

struct RankedLogits {
    const float* values;
    // By row, the `ranking` of each slice's best token.
    uint64_t* slices;
};

DEVICE int64_t slice_count(int64_t width) { return (width + SLICE - 1) / SLICE; }

// NaN sorts as infinity, and adding zero makes the two zeros equal.
DEVICE uint32_t logit_key(float value) { return sort_key(value == value ? value + 0.0f : INFINITY); }

// Calls `visit` with the id and the logit of each of this lane's tokens. All loads start together.
template <typename Visit>
DEVICE void for_each_in_slice(const float* row, uint32_t width, uint32_t slice, Visit visit) {
    uint32_t first = slice * SLICE + lane_index();
    float logits[SLICE / 32];
#pragma unroll
    for (uint32_t i = 0; i < SLICE / 32; i++) logits[i] = first + 32 * i < width ? row[first + 32 * i] : 0;
#pragma unroll
    for (uint32_t i = 0; i < SLICE / 32; i++) {
        if (first + 32 * i < width) visit(first + 32 * i, logits[i]);
    }
}
