// Compares the stand-in's layouts with CuTe's, since a kernel and its twin could share one misreading of the manual.

#include <cstdio>
#include <cute/tensor.hpp>

#include "fragments.h"

using namespace cute;

int mismatches = 0;

void report(const char* name, int wrong) {
    printf("%s: %d mismatches\n", name, wrong);
    mismatches += wrong;
}

// CuTe maps a thread and an element to a place in a column-major matrix of `rows`. A warp has 16 of a group's 64.
template <typename Layout, typename Ours>
void compare(const char* name, int rows, Ours ours) {
    int wrong = 0;
    for (int thread = 0; thread < size<0>(Layout{}); thread++) {
        for (int element = 0; element < size<1>(Layout{}); element++) {
            auto [row, column] = ours(thread % 32, element);
            wrong += Layout{}(thread, element) != thread / 32 * 16 + row + column * rows;
        }
    }
    report(name, wrong);
}

// CuTe numbers the bits that the lanes name, and says where each lane's bits come from.
template <typename Operation>
void compare_load(const char* name, bool is_transposed) {
    using Traits = Copy_Traits<Operation>;
    int wrong = 0;
    for (int lane = 0; lane < 32; lane++) {
        for (int element = 0; element < 8; element++) {
            auto [row, column] = fragments::loaded(lane, element, is_transposed);
            wrong += typename Traits::DstLayout{}(lane, element * 16) != typename Traits::SrcLayout{}(row, column * 16);
        }
    }
    report(name, wrong);
}

// One step of 32 rows of inputs as `layout.cuh` has them, through the descriptor that CuTe makes for it.
template <int ROW_BYTES>
void compare_descriptor(const char* name) {
    auto layout = make_layout(Shape<Shape<_8, _4>, Shape<_16, _2>>{}, Stride<Stride<_16, Int<8 * ROW_BYTES>>, Stride<_1, _128>>{});
    auto inputs = make_tensor(make_smem_ptr((float_e4m3_t*)nullptr), layout);
    uint64_t descriptor = SM90::GMMA::make_gmma_desc<GMMA::Major::K>(inputs);
    // The top bits choose a swizzle, which ours leave at none.
    int wrong = descriptor >> 46 != 0;
    for (int row = 0; row < 32; row++) {
        for (int byte = 0; byte < 32; byte++) wrong += (int)fragments::described(descriptor, row, byte) != layout(row, byte);
    }
    report(name, wrong);
}

// Sixteen keys' values, whose core matrices have 8 dimensions of 8 keys.
void compare_transposed_descriptor(const char* name) {
    auto layout = make_layout(Shape<Shape<_8, _8>, Shape<_8, _2>>{}, Stride<Stride<_1, _64>, Stride<_8, _512>>{});
    uint64_t descriptor = SM90::GMMA::make_gmma_desc<GMMA::Major::MN>(make_tensor(make_smem_ptr((half_t*)nullptr), layout));
    int wrong = descriptor >> 46 != 0;
    for (int row = 0; row < 64; row++) {
        for (int key = 0; key < 16; key++) wrong += (int)fragments::described_transposed(descriptor, row, key) != 2 * layout(row, key);
    }
    report(name, wrong);
}

int main() {
    auto halves = [](int lane, int element) { return fragments::left(lane, element, 2); };
    auto bytes = [](int lane, int element) { return fragments::left(lane, element, 4); };
    using Mma = MMA_Traits<SM80_16x8x16_F32F16F16F32_TN>;
    compare<Mma::ALayout>("mma left", 16, halves);
    compare<Mma::BLayout>("mma right", 8, fragments::right);
    compare<Mma::CLayout>("mma sums", 16, fragments::sum);
    using Wide = MMA_Traits<SM90_64x128x16_F32F16F16_RS<GMMA::Major::K, GMMA::Major::K>>;
    using Narrow = MMA_Traits<SM90_64x8x32_F32E4M3E4M3_RS_TN<>>;
    compare<Wide::ALayout>("wgmma left, float16", 64, halves);
    compare<Narrow::ALayout>("wgmma left, FP8", 64, bytes);
    compare<Wide::CLayout>("wgmma sums, 128 wide", 64, fragments::sum);
    compare<Narrow::CLayout>("wgmma sums, 8 wide", 64, fragments::sum);
    compare_load<SM75_U32x4_LDSM_N>("ldmatrix", false);
    compare_load<SM75_U16x8_LDSM_T>("ldmatrix, transposed", true);
    compare_descriptor<128>("descriptor, FP8");
    compare_descriptor<256>("descriptor, float16");
    compare_transposed_descriptor("descriptor, transposed");
    return mismatches != 0;
}
