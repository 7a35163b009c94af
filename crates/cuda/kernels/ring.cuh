// A ring of slots in shared memory, which some warps fill and others use.
#pragma once

#include "common.cuh"

#if HAS_WGMMA

// Each thread has its own, and goes through the slots in order.
template <int COUNT, int SLOT_BYTES>
struct Ring {
    static_assert(COUNT >= 2 && COUNT <= 16 && SLOT_BYTES % 128 == 0);
    // The barriers follow the slots.
    static constexpr int BYTES = COUNT * SLOT_BYTES + 256;

    uint8_t* start;
    int index = 0;
    uint32_t parity = 0;

    DEVICE uint8_t* slot() const { return start + index * SLOT_BYTES; }
    DEVICE uint64_t* filled() const { return (uint64_t*)(start + COUNT * SLOT_BYTES) + index; }
    DEVICE uint64_t* emptied() const { return filled() + COUNT; }

    // One warp calls it, before the block meets. Each thread arrives for itself, which racecheck can follow.
    DEVICE void init(int producers, int consumers) const {
        if (lane_index() < 2 * COUNT) barrier_init(filled() + lane_index(), lane_index() < COUNT ? producers : consumers);
    }

    DEVICE void advance() {
        if (++index == COUNT) index = 0, parity ^= 1;
    }

    DEVICE Ring next() const {
        Ring ahead = *this;
        ahead.advance();
        return ahead;
    }

    // A new barrier counts the phase before its first as ended, so the first round does not wait.
    DEVICE void wait_until_empty() const {
        barrier_wait(emptied(), parity ^ 1);
        fence_async_proxy();
    }

    DEVICE void report_filled() const { barrier_arrive(filled()); }

    DEVICE void wait_until_filled() const {
        barrier_wait(filled(), parity);
        __syncwarp();
    }

    // An arrival can overtake this thread's loads from shared memory, so their values must have been used, or
    // `fence_async_proxy` must follow them.
    DEVICE void release() const { barrier_arrive(emptied()); }
};

#endif
