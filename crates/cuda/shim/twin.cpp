#include "ptx.cuh"

#include <array>
#include <map>
#include <vector>

#include "fragments.h"

namespace {

// A card reserves the start of a block's shared memory.
constexpr uint32_t SHARED_START = 1024;

struct Copy {
    void* to;
    // Null for zeros.
    const void* from;
    uint32_t bytes;
    int group;
};

struct Wgmma {
    float* d;
    // The instruction reads these registers until it is awaited.
    const uint32_t* a;
    uint64_t b;
    int width;
    bool is_fp8;
    bool is_transposed;
    bool accumulate;
    int group;
};

struct Thread {
    std::vector<Copy> copies;
    int committed_groups;
    std::vector<Wgmma> products;
    int committed_products;
    // Of the products that the warp now waits for.
    size_t awaited;
    bool has_fenced;
};

struct Barrier {
    uint32_t arrivals, missing_arrivals, parity;
    int64_t missing_bytes;
    std::vector<Copy> copies;
};

Thread threads[simt::MAX_THREADS];
std::map<uint64_t*, Barrier> barriers;

Thread& own() { return threads[threadIdx.x]; }

void require_aligned(const void* pointer) {
    if ((uintptr_t)pointer % 16) simt::fail("a copy or a matrix row is not aligned to 16 bytes");
}

Copy begin_copy(void* to, const void* from, uint32_t bytes, int group) {
    require_aligned(to);
    require_aligned(from);
    require_aligned((void*)(uintptr_t)bytes);
    shared_address(to);
    memset(to, simt::POISON, bytes);
    return {to, from, bytes, group};
}

void finish_copy(const Copy& copy) {
    if (copy.from) {
        memcpy(copy.to, copy.from, copy.bytes);
    } else {
        memset(copy.to, 0, copy.bytes);
    }
}

Barrier& find_barrier(uint64_t* address) {
    auto found = barriers.find(address);
    if (found == barriers.end()) simt::fail("a barrier is used before it is initialised");
    return found->second;
}

const std::array<float, 256> FP8_VALUES = [] {
    std::array<float, 256> values;
    for (int code = 0; code < 128; code++) {
        values[code] = code == 127 ? NAN : code < 8 ? ldexpf(code, -9) : ldexpf(8 + code % 8, code / 8 - 10);
        values[128 + code] = -values[code];
    }
    return values;
}();

uint8_t round_to_fp8(float value) {
    if (value != value) return 0x7F;
    float magnitude = fminf(fabsf(value), 448);
    int exponent = max(ilogbf(fmaxf(magnitude, 1e-30f)), -6);
    return ((exponent + 6) * 8 + (int)nearbyintf(ldexpf(magnitude, 3 - exponent))) | (signbit(value) ? 0x80 : 0);
}

float element(const void* elements, int index, bool is_fp8) {
    if (is_fp8) return FP8_VALUES[((const uint8_t*)elements)[index]];
    uint16_t bits;
    memcpy(&bits, (const uint8_t*)elements + 2 * index, 2);
    return half_to_float(bits);
}

// A warp's 16 rows of the left operand, by column.
template <int DEPTH>
struct Left {
    float columns[DEPTH][16];

    void read(int lane, const uint32_t* words) {
#pragma GCC unroll 16
        for (int i = 0; i < DEPTH / 2; i++) {
            auto [row, column] = fragments::left(lane, i, DEPTH / 8);
            columns[column][row] = element(words, i, DEPTH == 32);
        }
    }

    // Tensor cores round their sums in another way.
    void multiply(const float* right, float* sums) const {
        float own[16] = {};
        for (int k = 0; k < DEPTH; k++) {
            for (int row = 0; row < 16; row++) own[row] += columns[k][row] * right[k];
        }
        memcpy(sums, own, sizeof own);
    }
};

template <int DEPTH>
void finish_wgmma(const Thread* warp, size_t index) {
    const Wgmma& first = warp->products[index];
    Left<DEPTH> left;
    for (int lane = 0; lane < 32; lane++) left.read(lane, warp[lane].products[index].a);
    float sums[128][16];
    for (int column = 0; column < first.width; column++) {
        float right[DEPTH];
        for (int half = 0; half < 2; half++) {
            uint32_t address = first.is_transposed ? fragments::described_transposed(first.b, column, half * 8)
                                                   : fragments::described(first.b, column, half * 16);
            const uint8_t* start = shared_memory() + (address - SHARED_START);
            int stride = first.is_transposed ? 8 : 1;
            for (int k = 0; k < DEPTH / 2; k++) right[half * DEPTH / 2 + k] = element(start, k * stride, DEPTH == 32);
        }
        left.multiply(right, sums[column]);
    }
    for (int lane = 0; lane < 32; lane++) {
        float* d = warp[lane].products[index].d;
        for (int i = 0; i < first.width / 2; i++) {
            auto [row, column] = fragments::sum(lane, i);
            d[i] = (first.accumulate ? d[i] : 0) + sums[column][row];
        }
    }
}

struct Load {
    uint32_t* out;
    const void* row;
};

template <bool IS_TRANSPOSED>
void load(void* const* lanes) {
    uint16_t rows[32][8];
    for (int lane = 0; lane < 32; lane++) {
        const void* row = ((Load*)lanes[lane])->row;
        require_aligned(row);
        memcpy(rows[lane], row, 16);
    }
    for (int lane = 0; lane < 32; lane++) {
        uint16_t values[8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            auto [row, column] = fragments::loaded(lane, i, IS_TRANSPOSED);
            values[i] = rows[row][column];
        }
        memcpy(((Load*)lanes[lane])->out, values, 16);
    }
}

}  // namespace

void simt::begin_block() {
    for (uint32_t thread = 0; thread < blockDim.x; thread++) {
        threads[thread].copies.clear();
        threads[thread].products.clear();
        threads[thread].committed_groups = 0;
        threads[thread].committed_products = 0;
        threads[thread].has_fenced = false;
    }
    barriers.clear();
}

void __syncwarp() {
    simt::meet_warp(nullptr, [](void* const*) {});
}

uint32_t __ballot_sync(uint32_t, bool vote) {
    uint32_t votes = vote;
    simt::meet_warp(&votes, [](void* const* lanes) {
        uint32_t all = 0;
        for (int lane = 0; lane < 32; lane++) all |= *(uint32_t*)lanes[lane] << lane;
        for (int lane = 0; lane < 32; lane++) *(uint32_t*)lanes[lane] = all;
    });
    return votes;
}

uint64_t shuffle(uint64_t bits, int from) {
    struct Shuffle {
        uint64_t given, taken;
        int from;
    } operands = {bits, 0, from};
    simt::meet_warp(&operands, [](void* const* lanes) {
        for (int lane = 0; lane < 32; lane++) {
            auto* own = (Shuffle*)lanes[lane];
            own->taken = ((Shuffle*)lanes[own->from])->given;
        }
    });
    return operands.taken;
}

uint32_t halves_fma(uint32_t a, uint32_t b, uint32_t c) {
    // The sum is rounded to an odd float32 if inexact, so that rounding it again gives what one rounding would.
    auto own = [&](int shift) {
        double exact = (double)half_to_float(a >> shift) * half_to_float(b >> shift) + half_to_float(c >> shift);
        uint64_t bits = std::bit_cast<uint64_t>(exact), dropped = (1ull << 29) - 1;
        return (float)std::bit_cast<double>(bits & dropped ? (bits & ~dropped) | (dropped + 1) : bits);
    };
    return pack_halves(own(0), own(16));
}

uint16_t pack_fp8(float low, float high) { return round_to_fp8(low) | round_to_fp8(high) << 8; }

uint2 fp8_to_halves(uint32_t codes) {
    auto value = [&](int byte) { return FP8_VALUES[codes >> 8 * byte & 255]; };
    return {pack_halves(value(0), value(1)), pack_halves(value(2), value(3))};
}

uint32_t shared_address(const void* pointer) {
    uintptr_t offset = (uintptr_t)pointer - (uintptr_t)shared_memory();
    if (offset >= 1 << 18) simt::fail("an address is not in shared memory");
    return SHARED_START + offset;
}

void load_matrices(uint32_t (&out)[4], const void* row) {
    Load operands = {out, row};
    simt::meet_warp(&operands, load<false>);
}

void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
    Load operands = {out, row};
    simt::meet_warp(&operands, load<true>);
}

void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    struct Mma {
        float* d;
        const uint32_t* a;
        uint32_t b[2];
    } operands = {d, a, {b0, b1}};
    simt::meet_warp(&operands, [](void* const* lanes) {
        Left<16> left;
        float right[8][16], sums[8][16];
        for (int lane = 0; lane < 32; lane++) {
            left.read(lane, ((Mma*)lanes[lane])->a);
            for (int i = 0; i < 4; i++) {
                auto [row, column] = fragments::right(lane, i);
                right[row][column] = element(((Mma*)lanes[lane])->b, i, false);
            }
        }
        for (int column = 0; column < 8; column++) left.multiply(right[column], sums[column]);
        for (int lane = 0; lane < 32; lane++) {
            for (int i = 0; i < 4; i++) {
                auto [row, column] = fragments::sum(lane, i);
                ((Mma*)lanes[lane])->d[i] += sums[column][row];
            }
        }
    });
}

void copy_async(void* to, const void* from, bool is_valid) {
    own().copies.push_back(begin_copy(to, is_valid ? from : nullptr, 16, own().committed_groups));
}

void commit_copies() { own().committed_groups++; }

void wait_for_copies(int pending) {
    auto& copies = own().copies;
    auto next = copies.begin();
    while (next != copies.end() && next->group < own().committed_groups - pending) finish_copy(*next++);
    copies.erase(copies.begin(), next);
}

void barrier_init(uint64_t* barrier, uint32_t arrivals) {
    *barrier = 0;
    barriers[barrier] = {arrivals, arrivals, 0, 0, {}};
}

void barrier_arrive(uint64_t* address) { barrier_expect(address, 0); }

void barrier_expect(uint64_t* address, uint32_t bytes) {
    Barrier& barrier = find_barrier(address);
    if (barrier.missing_arrivals == 0) simt::fail("a barrier has more arrivals than its phase takes");
    barrier.missing_bytes += bytes;
    barrier.missing_arrivals--;
    if (barrier.missing_arrivals == 0 && barrier.missing_bytes == 0 && barrier.copies.empty()) {
        barrier.missing_arrivals = barrier.arrivals;
        barrier.parity ^= 1;
    }
    simt::wake_sleepers();
}

void copy_bulk(void* to, const void* from, uint32_t bytes, uint64_t* address) {
    Barrier& barrier = find_barrier(address);
    barrier.copies.push_back(begin_copy(to, from, bytes, 0));
    barrier.missing_bytes -= bytes;
    simt::wake_sleepers();
}

void barrier_wait(uint64_t* address, uint32_t parity) {
    Barrier& barrier = find_barrier(address);
    while (barrier.parity == parity) {
        if (barrier.missing_arrivals || barrier.missing_bytes) {
            simt::sleep();
            continue;
        }
        for (const Copy& copy : barrier.copies) finish_copy(copy);
        barrier = {barrier.arrivals, barrier.arrivals, parity ^ 1, 0, {}};
    }
}

void wgmma_begin() { own().has_fenced = true; }

void start_wgmma(float* d, const uint32_t* a, uint64_t b, int width, bool is_fp8, bool is_transposed, bool accumulate) {
    if (!own().has_fenced) simt::fail("a `wgmma` has no fence before it");
    own().products.push_back({d, a, b, width, is_fp8, is_transposed, accumulate, own().committed_products});
}

void wgmma_commit() { own().committed_products++; }

// A warp's rows depend on no other warp's registers, so the warps of a group need not meet.
void wait_for_wgmma(int pending) {
    Thread& thread = own();
    auto is_awaited = [&](const Wgmma& product) { return product.group < thread.committed_products - pending; };
    thread.awaited = std::ranges::count_if(thread.products, is_awaited);
    simt::meet_warp(&thread, [](void* const* lanes) {
        auto* warp = (Thread*)lanes[0];
        for (size_t index = 0; index < warp->awaited; index++) {
            (warp->products[index].is_fp8 ? finish_wgmma<32> : finish_wgmma<16>)(warp, index);
        }
    });
    std::erase_if(thread.products, is_awaited);
    thread.has_fenced = false;
}
