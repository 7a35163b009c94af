// From a row of logits to a token and its scores, a block for each draw.
//
// Logits are compared by their sort keys. Probability mass is summed in integers, so the order of a sum does not matter.

#include "logits.cuh"

constexpr int MAX_ALTERNATIVES = 32;
constexpr uint32_t NOT_FORCED = 0xFFFFFFFF;
// The sort keys of the lowest and the highest finite number.
constexpr uint32_t LOWEST = 0x00800000;
constexpr uint32_t HIGHEST = 0xFF7FFFFF;
// The mass of the best token.
constexpr float FULL_MASS = 1ull << 40;
// The histogram has this many copies, so that lanes seldom meet on one counter.
constexpr int COPIES = 16;
constexpr int DIGITS = 256;
constexpr int DRAW_THREADS = 1024;
// Up to so many tokens that may still be drawn are listed, so that further passes need not read the whole row.
constexpr int MAX_LISTED = 4096;

// What a draw keeps in shared memory, after the space for reductions.
struct DrawMemory {
    unsigned long long tallies[DIGITS][COPIES];
    uint64_t digit_masses[DIGITS];
    // Of each 16 digits.
    uint64_t group_masses[DIGITS / 16];
    uint64_t rankings[MAX_LISTED];
    int listed;
};

DEVICE DrawMemory& draw_memory() { return *(DrawMemory*)(shared_memory() + REDUCE_BYTES); }

DEVICE uint64_t block_best(uint64_t rank) {
    uint64_t* warps = (uint64_t*)shared_memory();
    rank = warp_best(rank);
    if (lane_index() == 0) warps[warp_index()] = rank;
    __syncthreads();  // Every warp's best is stored.
    rank = warp_best(warps[lane_index()]);
    __syncthreads();  // The next reduction may overwrite them.
    return rank;
}

struct Draw {
    uint32_t row;
    uint32_t forced;
    // Zero for the best token.
    float temperature;
    uint32_t top_k;
    float top_p;
    // How far below the best logit min-p reaches.
    float reach;
    uint32_t noise[2];
    // How many alternatives to score, or -1 for no scores.
    int alternatives;
};

enum Outcome { DRAWN, NOT_FINITE, NONE_ALLOWED };

struct Drawn {
    uint64_t mass;
    uint32_t token;
    uint32_t outcome;
    float logit;
    uint32_t better;
    float largest;
    uint32_t padding;
    uint32_t best_ids[MAX_ALTERNATIVES];
    float best_logits[MAX_ALTERNATIVES];
};

struct SampleArgs {
    // Tokens are drawn from `edited`, and scored by `raw`.
    RankedLogits raw;
    RankedLogits edited;
    const Draw* draws;
    Drawn* results;
    // For the next step's `embed`.
    uint32_t* tokens;
    int64_t width;
};

struct Logits {
    const float* values;
    // The best token of each slice.
    const uint64_t* slices;
    int width;
    // How many tokens are listed in shared memory, or -1 if the row stands for them.
    int listed = -1;

    // Calls `visit` with the id and the sort key of each of this thread's tokens.
    template <typename Visit>
    DEVICE void for_each(Visit visit) const {
        if (listed >= 0) {
            for (int i = threadIdx.x; i < listed; i += DRAW_THREADS) {
                visit(ranking_id(draw_memory().rankings[i]), ranking_key(draw_memory().rankings[i]));
            }
        } else if (width % 4 != 0) {
            for (uint32_t id = threadIdx.x; id < (uint32_t)width; id += DRAW_THREADS) visit(id, logit_key(values[id]));
        } else {
            // The next four are on their way while these are visited.
            auto load = [&](uint32_t id) { return id < (uint32_t)width ? *(const float4*)(values + id) : float4{}; };
            float4 next = load(threadIdx.x * 4), after = load((threadIdx.x + DRAW_THREADS) * 4);
#pragma unroll 1
            for (uint32_t id = threadIdx.x * 4; id < (uint32_t)width; id += DRAW_THREADS * 4) {
                float four[4] = {next.x, next.y, next.z, next.w};
                next = after, after = load(id + 2 * DRAW_THREADS * 4);
#pragma unroll
                for (int i = 0; i < 4; i++) visit(id + i, logit_key(four[i]));
            }
        }
    }

    // The best token of this thread's slices, or zero.
    DEVICE uint64_t best_of_slices() const {
        uint64_t best = 0;
        for (int slice = threadIdx.x; slice * SLICE < width; slice += DRAW_THREADS) best = Max()(best, slices[slice]);
        return best;
    }

    // The best token that ranks below `limit`, or zero.
    DEVICE uint64_t best_below(uint64_t limit) const {
        uint64_t best = 0;
        for_each([&](uint32_t id, uint32_t key) {
            if (ranking(key, id) < limit) best = Max()(best, ranking(key, id));
        });
        return block_best(best);
    }

    // Lists the tokens that reach `floor`, if they fit. No result depends on their order.
    DEVICE void narrow(uint32_t floor) {
        if (listed >= 0) return;
        DrawMemory& memory = draw_memory();
        if (threadIdx.x == 0) memory.listed = 0;
        __syncthreads();
        // A warp reads only those of its slices that have such a token.
        for (int first = warp_index(); first * SLICE < width; first += DRAW_THREADS) {
            int own = first + lane_index() * 32;
            uint32_t lanes = __ballot_sync(ALL_LANES, own * SLICE < width && ranking_key(slices[own]) >= floor);
            for (; lanes; lanes &= lanes - 1) {
                for_each_in_slice(values, width, first + (__ffs(lanes) - 1) * 32, [&](uint32_t id, float logit) {
                    if (logit_key(logit) < floor) return;
                    int at = atomicAdd(&memory.listed, 1);
                    if (at < MAX_LISTED) memory.rankings[at] = ranking(logit_key(logit), id);
                });
            }
        }
        __syncthreads();
        if (memory.listed <= MAX_LISTED) listed = memory.listed;
        __syncthreads();  // A later list may reset the count.
    }
};

// How tokens count: by their probability, or each as one if the temperature is zero.
struct Measure {
    float largest;
    float temperature;

    DEVICE float log_weight(uint32_t key) const { return (from_sort_key(key) - largest) / temperature; }
    DEVICE uint64_t mass(uint32_t key) const { return temperature == 0 ? 1 : (uint64_t)(expf(log_weight(key)) * FULL_MASS); }
};

DEVICE uint64_t mass_from(const Logits& logits, Measure measure, uint32_t floor) {
    uint64_t sum = 0;
    logits.for_each([&](uint32_t, uint32_t key) {
        if (key >= floor) sum += measure.mass(key);
    });
    return block_reduce(sum, Sum());
}

// The highest key, from `floor` up, that tokens of mass `wanted` reach. Radix selection finds it a byte at a time.
DEVICE uint32_t cut(const Logits& logits, Measure measure, uint32_t floor, uint64_t wanted) {
    DrawMemory& memory = draw_memory();
    uint32_t known = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (int i = threadIdx.x; i < DIGITS * COPIES; i += DRAW_THREADS) memory.tallies[i / COPIES][i % COPIES] = 0;
        __syncthreads();
        // Neighbouring tokens often share a digit, and then share one addition.
        uint32_t last_digit = 0;
        unsigned long long pending = 0;
        auto add = [&] {
            if (pending) atomicAdd(&memory.tallies[last_digit][threadIdx.x % COPIES], pending);
        };
        logits.for_each([&](uint32_t, uint32_t key) {
            uint32_t digit = (key ^ known) >> shift;
            if (key < floor || digit >= DIGITS) return;
            if (digit != last_digit) add(), pending = 0, last_digit = digit;
            pending += measure.mass(key);
        });
        add();
        __syncthreads();
        if (threadIdx.x < DIGITS) {
            uint64_t mass = 0;
            for (int copy = 0; copy < COPIES; copy++) mass += memory.tallies[threadIdx.x][(threadIdx.x + copy) % COPIES];
            memory.digit_masses[threadIdx.x] = mass;
            mass = warp_reduce<16>(mass, Sum());
            if (threadIdx.x % 16 == 0) memory.group_masses[threadIdx.x / 16] = mass;
        }
        __syncthreads();
        // If all tokens together fall short, every digit is zero and the floor holds.
        int group = DIGITS / 16 - 1;
        while (group > 0 && memory.group_masses[group] < wanted) wanted -= memory.group_masses[group--];
        int digit = group * 16 + 15;
        while (digit > 0 && memory.digit_masses[digit] < wanted) wanted -= memory.digit_masses[digit--];
        known |= (uint32_t)digit << shift;
    }
    return max(known, floor);
}

// MurmurHash3's finaliser.
DEVICE uint32_t scramble(uint32_t word) {
    word = (word ^ word >> 16) * 0x85EBCA6B;
    word = (word ^ word >> 13) * 0xC2B2AE35;
    return word ^ word >> 16;
}

// The winner of an exponential race among the tokens that reach `floor`, each at the rate of its probability.
DEVICE uint32_t race(const Logits& logits, Measure measure, uint32_t floor, const Draw& draw) {
    uint64_t best = 0;
    logits.for_each([&](uint32_t id, uint32_t key) {
        if (key < floor) return;
        uint32_t noise = scramble(scramble(scramble(id) + draw.noise[0]) + draw.noise[1]);
        float uniform = fminf(((float)noise + 0.5f) * 0x1p-32f, 0.9999999f);
        best = Max()(best, ranking(sort_key(fmaxf(measure.log_weight(key), -1e30f) - logf(-log1pf(-uniform))), id));
    });
    return ranking_id(block_best(best));
}

// A key, from `floor` up, that the `count` best tokens reach, since so many threads' best tokens do.
DEVICE uint32_t floor_of_best(const Logits& logits, uint32_t floor, uint32_t count) {
    draw_memory().rankings[threadIdx.x] = logits.best_of_slices();
    return cut({nullptr, nullptr, 0, DRAW_THREADS}, {0, 0}, floor, count);
}

DEVICE uint32_t draw_at_random(Logits logits, const Draw& draw, float largest) {
    Measure measure = {largest, draw.temperature};
    uint32_t floor = max(sort_key(largest - draw.reach), LOWEST);
    if (draw.top_k) floor = floor_of_best(logits, floor, draw.top_k);
    if (floor > LOWEST) logits.narrow(floor);
    if (draw.top_k) floor = cut(logits, {0, 0}, floor, draw.top_k);
    if (draw.top_p < 1) {
        uint64_t mass = mass_from(logits, measure, floor);
        // Tokens below this weight have at most half of the mass that is left out.
        float negligible = (1 - draw.top_p) * (mass / FULL_MASS) / (2.0f * logits.width);
        floor = max(floor, sort_key(largest + draw.temperature * logf(negligible)));
        logits.narrow(floor);
        floor = cut(logits, measure, floor, Max()((uint64_t)((double)draw.top_p * mass), (uint64_t)1));
    }
    return race(logits, measure, floor, draw);
}

DEVICE void score(Logits logits, uint32_t token, int alternatives, uint64_t best, Drawn& result) {
    float largest = from_sort_key(ranking_key(best));
    uint64_t better = mass_from(logits, {0, 0}, sort_key(logits.values[token] + 0.0f) + 1);
    uint64_t mass = mass_from(logits, {largest, 1}, LOWEST);
    if (threadIdx.x == 0) {
        result.logit = logits.values[token];
        result.better = better;
        result.largest = largest;
        result.mass = mass;
    }
    if (alternatives > 2) logits.narrow(floor_of_best(logits, 0, alternatives));
    for (int rank = 0; rank < alternatives; rank++) {
        if (rank > 0) best = logits.best_below(best);
        if (threadIdx.x == 0) {
            result.best_ids[rank] = ranking_id(best);
            result.best_logits[rank] = logits.values[ranking_id(best)];
        }
    }
}

KERNEL(sample, SampleArgs, DRAW_THREADS, REDUCE_BYTES + sizeof(DrawMemory)) {
    begin_kernel();
    Draw draw = args.draws[blockIdx.x];
    auto row_of = [&](RankedLogits all) {
        return Logits{all.values + draw.row * args.width, all.slices + draw.row * slice_count(args.width), (int)args.width};
    };
    Logits raw = row_of(args.raw), edited = row_of(args.edited);
    uint64_t raw_best = block_best(raw.best_of_slices());
    Outcome outcome = ranking_key(raw_best) > HIGHEST || ranking_key(raw_best) < LOWEST ? NOT_FINITE : DRAWN;

    // A draw that fails still gives a token that exists, since the next step may already embed it.
    uint32_t token = draw.forced == NOT_FORCED ? 0 : draw.forced;
    if (outcome == DRAWN && draw.forced == NOT_FORCED) {
        uint64_t best = block_best(edited.best_of_slices());
        if (ranking_key(best) < LOWEST) {
            outcome = NONE_ALLOWED;
        } else {
            token = draw.temperature > 0 ? draw_at_random(edited, draw, from_sort_key(ranking_key(best))) : ranking_id(best);
        }
    }
    Drawn& result = args.results[blockIdx.x];
    if (threadIdx.x == 0) {
        result.token = args.tokens[blockIdx.x] = token;
        result.outcome = outcome;
    }
    if (outcome == DRAWN && draw.alternatives >= 0) score(raw, token, draw.alternatives, raw_best, result);
}
