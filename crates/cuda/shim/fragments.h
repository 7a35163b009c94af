// Which element of a matrix each lane's registers hold. `cute_check.cpp` compares these with NVIDIA's own definitions.
#pragma once

#include <cstdint>

namespace fragments {

struct Place {
    int row, column;
};

// A warp's 16 rows of the left operand. A register holds `per_word` elements: 2 of float16, or 4 of FP8.
constexpr Place left(int lane, int element, int per_word) {
    int word = element / per_word;
    return {lane / 4 + word % 2 * 8, (lane % 4 + word / 2 * 4) * per_word + element % per_word};
}

// The right operand of `mma.sync`, as 8 rows of 16 float16 values.
constexpr Place right(int lane, int element) { return {lane / 4, lane % 4 * 2 + element % 2 + element / 2 * 8}; }

// A warp's 16 rows of sums.
constexpr Place sum(int lane, int element) {
    return {lane / 4 + element % 4 / 2 * 8, element / 4 * 8 + lane % 4 * 2 + element % 2};
}

// What `ldmatrix` gives a lane, in rows of 8 values that are numbered by the lanes that name them.
constexpr Place loaded(int lane, int element, bool is_transposed) {
    int matrix = element / 2, across = lane % 4 * 2 + element % 2;
    return is_transposed ? Place{matrix * 8 + across, lane / 4} : Place{matrix * 8 + lane / 4, across};
}

// The shared address of a byte of the right operand of `wgmma`, without swizzling.
constexpr uint32_t described(uint64_t descriptor, int row, int byte) {
    auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3FFF) << 4; };
    return field(0) + byte / 16 * field(16) + row / 8 * field(32) + row % 8 * 16 + byte % 16;
}

// The same for a transposed float16 operand, by its place along the sum.
constexpr uint32_t described_transposed(uint64_t descriptor, int row, int depth) {
    return described(descriptor, row / 8 * 8 + depth % 8, depth / 8 * 16 + row % 8 * 2);
}

}  // namespace fragments
