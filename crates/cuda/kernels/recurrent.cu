// Layers with a recurrent state, in float32. A step never writes a state that it reads, so no block waits for another.

#include "common.cuh"

constexpr int MAX_TAPS = 16;

// A state is named by where its blocks start in `States::tables`, or by -1 if there is none.
struct StateRow {
    // Of the row's chunk.
    int first_row;
    int initial;
    // Takes the state that follows this row.
    int output;
};

struct States {
    uint8_t* cache;
    const StateRow* rows;
    const uint32_t* tables;
    int64_t block_bytes;
    uint32_t block_values;
    // Of this layer's values within a state.
    uint32_t offset;
};

DEVICE float* state_value(const States& states, int state, uint32_t index) {
    uint32_t at = states.offset + index;
    uint8_t* block = states.cache + states.tables[state + at / states.block_values] * states.block_bytes;
    return (float*)block + at % states.block_values;
}

struct ConvolutionArgs {
    States states;
    const float* taps[MAX_TAPS];
    const float* bias;
    const float* inputs;
    float* out;
    int64_t width;
    int rows;
    int block_rows;
    int tap_count;
    int has_silu;
};

// A thread has `N` columns of some rows. The state is a row for each tap but the last, oldest first.
template <int N>
DEVICE void convolve(const ConvolutionArgs& args) {
    // So many taps' loads start together.
    constexpr int BATCH = 4;
    using Run = Floats<N>;
    launch_dependents();
    int row = blockIdx.x * args.block_rows, end_row = min(row + args.block_rows, args.rows);
    int column = (blockIdx.y * blockDim.x + threadIdx.x) * N, history = args.tap_count - 1;
    if (column >= args.width) return;
    auto stored = [&](int state, int tap) { return (Run*)state_value(args.states, state, tap * args.width + column); };
    StateRow next = args.states.rows[row];
    wait_for_predecessors();
#pragma unroll 1
    for (; row < end_row; row++) {
        StateRow own = next;
        next = args.states.rows[min(row + 1, end_row - 1)];
        Run sum = args.bias ? *(const Run*)(args.bias + column) : Run{};
#pragma unroll 1
        for (int first = 0; first <= history; first += BATCH) {
            const Run* sources[BATCH];
            Run values[BATCH], weights[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                int tap = min(first + i, history), source = row - history + tap;
                weights[i] = *(const Run*)(args.taps[tap] + column);
                sources[i] = source >= own.first_row ? (const Run*)(args.inputs + source * args.width + column)
                             : own.initial >= 0      ? stored(own.initial, row - own.first_row + tap)
                                                     : nullptr;
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) values[i] = sources[i] ? *sources[i] : Run{};
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (first + i > history) break;
#pragma unroll
                for (int at = 0; at < N; at++) sum[at] = fmaf(values[i][at], weights[i][at], sum[at]);
                if (first + i > 0 && own.output >= 0) *stored(own.output, first + i - 1) = values[i];
            }
        }
#pragma unroll
        for (int at = 0; at < N; at++) sum[at] = args.has_silu ? times_sigmoid(sum[at], sum[at]) : sum[at];
        *(Run*)(args.out + row * args.width + column) = sum;
    }
}

SHARING_KERNEL(convolve_1, ConvolutionArgs, 128, 0, 8) { convolve<1>(args); }
SHARING_KERNEL(convolve_4, ConvolutionArgs, 128, 0, 6) { convolve<4>(args); }

// A state's columns do not meet, so a warp takes a strip of 8 of one head's. Each half of the warp has four of those,
// and a lane every 16th key. The cache holds a strip by key, so that a warp's accesses are consecutive.
constexpr int STRIP = 8;
constexpr int KEY_LANES = 16;
// Under the root that scales a key or a query to unit length.
constexpr float LENGTH_EPS = 1e-6f;

struct ScanArgs {
    States states;
    // Each chunk's first row, and then the number of rows.
    const int* chunk_starts;
    const float* inputs[3];
    const float* time_steps;
    const float* rates;
    const float* time_bias;
    // The delta rule has betas, and Mamba2 a skip. The other is null.
    const float* betas;
    const float* skip;
    // By row and key head: the query and then the key, padded to `padded_size`, and in the order of the lanes' loads.
    float* prepared;
    // By row and value head: the decay and the gain.
    float2* gates;
    float* out;
    float time_limits[2];
    int key_heads;
    int value_heads;
    int key_size;
    int value_size;
    int64_t padded_size;
};

DEVICE float2 scan_gates(const ScanArgs& args, size_t row, int head) {
    size_t at = row * args.value_heads + head;
    float time = args.time_steps[at] + args.time_bias[head];
    time = time > 20 ? time : log1pf(expf(time));
    if (args.skip) time = clamp(time, args.time_limits[0], args.time_limits[1]);
    return make_float2(expf(-args.rates[head] * time), args.skip ? time : times_sigmoid(1, args.betas[at]));
}

// Does all that needs no state, for all rows at once: a thread for each value head, and a warp for each query and key.
KERNEL(prepare_scan, ScanArgs, 128, 0) {
    begin_kernel();
    size_t row = blockIdx.x;
    int value_head = blockIdx.y * blockDim.x + threadIdx.x;
    if (value_head < args.value_heads) args.gates[row * args.value_heads + value_head] = scan_gates(args, row, value_head);

    int job = blockIdx.y * 4 + warp_index();
    if (job >= 2 * args.key_heads) return;
    bool is_key = job % 2;
    const float* values = args.inputs[is_key] + (row * args.key_heads + job / 2) * args.key_size;
    float factor = 1;
    if (args.betas) {
        float sum = 0;
        for (int i = lane_index(); i < args.key_size; i += 32) sum = fmaf(values[i], values[i], sum);
        factor = inverse_root(warp_reduce(sum, Sum()) + LENGTH_EPS) * (is_key ? 1 : 1 / sqrtf(args.key_size));
    }
    float* out = args.prepared + (row * 2 * args.key_heads + job) * args.padded_size;
    for (int key = lane_index(); key < args.padded_size; key += 32) {
        int own = key / KEY_LANES;
        out[(own / 4 * KEY_LANES + key % KEY_LANES) * 4 + own % 4] = key < args.key_size ? values[key] * factor : 0;
    }
}

DEVICE void unpack(float* out, float4 values) { out[0] = values.x, out[1] = values.y, out[2] = values.z, out[3] = values.w; }

// A block runs through a chunk token by token, with four strips of a head in its warps' registers.
template <int KEYS>
struct Scan {
    // So many tokens are fetched while those before them are computed.
    static constexpr int BATCH = 8;
    static constexpr int COLUMNS = 4 * STRIP;
    static constexpr int QUADS = KEYS * KEY_LANES / 4;

    struct Token {
        // The query, and then the key.
        float4 quads[2 * QUADS];
        float values[COLUMNS];
        // The decay, the gain, and the bits of `StateRow::output`.
        Floats<4> terms;
    };
    static constexpr int BYTES = 2 * BATCH * sizeof(Token);

    // This thread's share of a batch's values and terms, on their way to shared memory.
    struct Share {
        float values[2];
        Floats<4> terms;
    };

    const ScanArgs& args;
    int head, first_column, end_row;
    float state[KEYS][4] = {};

    static DEVICE Token* batch(int index) { return (Token*)shared_memory() + index % 2 * BATCH; }
    static DEVICE int key_lane() { return lane_index() % KEY_LANES; }
    // The first of this lane's four, among the block's.
    static DEVICE int lane_column() { return threadIdx.x / KEY_LANES * 4; }

    DEVICE Share fetch(Token* tokens, int first_row) const {
        int key_head = head / (args.value_heads / args.key_heads), count = min(BATCH, end_row - first_row);
#pragma unroll 1
        for (uint32_t i = threadIdx.x; (int)i < count * 2 * QUADS; i += 128) {
            size_t row = first_row + i / (2 * QUADS);
            const float4* quads = (const float4*)args.prepared + (row * args.key_heads + key_head) * 2 * QUADS;
            copy_async(&tokens[i / (2 * QUADS)].quads[i % (2 * QUADS)], quads + i % (2 * QUADS));
        }
        commit_copies();
        Share share = {};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int row = first_row + i * 4 + warp_index(), column = first_column + lane_index();
            if (row < end_row && column < args.value_size) {
                share.values[i] = args.inputs[2][((size_t)row * args.value_heads + head) * args.value_size + column];
            }
        }
        if ((int)threadIdx.x < count) {
            size_t row = first_row + threadIdx.x;
            float2 gates = args.gates[row * args.value_heads + head];
            share.terms[0] = gates.x, share.terms[1] = gates.y;
            share.terms[2] = __uint_as_float(args.states.rows[row].output);
        }
        return share;
    }

    static DEVICE void finish_fetch(Token* tokens, const Share& share) {
#pragma unroll
        for (int i = 0; i < 2; i++) tokens[i * 4 + warp_index()].values[lane_index()] = share.values[i];
        if (threadIdx.x < BATCH) tokens[threadIdx.x].terms = share.terms;
        wait_for_copies<0>();
        __syncthreads();  // This batch has arrived, and no warp still reads the one before.
    }

    static DEVICE void load(float (&factors)[KEYS], const float4* quads) {
#pragma unroll
        for (int i = 0; i < KEYS; i += 4) unpack(&factors[i], quads[i / 4 * KEY_LANES + key_lane()]);
    }

    // This lane's part of each column's product with a key or a query.
    DEVICE void multiply(float (&sums)[4], const float (&factors)[KEYS]) const {
#pragma unroll
        for (int i = 0; i < 4 * KEYS; i++) sums[i % 4] = fmaf(state[i / 4][i % 4], factors[i / 4], i < 4 ? 0 : sums[i % 4]);
    }

    // Calls `visit` with each of this lane's keys, and its four columns in the cache.
    template <typename Visit>
    DEVICE void for_each_stored(int stored, Visit visit) {
        int column = first_column + lane_column(), head_strips = (args.value_size + STRIP - 1) / STRIP;
        if (stored < 0 || column / STRIP >= head_strips) return;
        uint32_t first = (head * head_strips + column / STRIP) * args.key_size * STRIP + column % STRIP;
        // The blocks are all looked up before the first is touched.
        float4* places[KEYS];
#pragma unroll
        for (int i = 0; i < KEYS; i++) {
            places[i] = (float4*)state_value(args.states, stored, first + min(i * KEY_LANES + key_lane(), args.key_size - 1) * STRIP);
        }
#pragma unroll
        for (int i = 0; i < KEYS; i++) {
            if (i * KEY_LANES + key_lane() < args.key_size) visit(state[i], *places[i]);
        }
    }

    template <bool IS_DELTA>
    DEVICE void run_tokens(int first_row) {
        int own_column = lane_column() + key_lane() / 4;
        bool stores = key_lane() % 4 == 0 && first_column + own_column < args.value_size;
        int stride = args.value_heads * args.value_size;
        float* out = args.out + (int64_t)(first_row - 1) * stride + head * args.value_size + first_column + own_column;
        float skip = IS_DELTA ? 0 : args.skip[head];
        // A token's result is found beside the next one's update, whose shuffles would otherwise leave the warp idle.
        float query[KEYS] = {}, skipped = 0;
        auto result = [&] {
            float sums[4];
            multiply(sums, query);
            warp_reduce_scatter<KEY_LANES>(sums);
            return fmaf(skipped, skip, sums[0]);
        };

        Share share = fetch(batch(0), first_row);
#pragma unroll 1
        for (int row = first_row, index = 0; row < end_row; index++) {
            finish_fetch(batch(index), share);
            share = fetch(batch(index + 1), row + BATCH);
            Token* token = batch(index);
            float key[KEYS];
            load(key, token->quads + QUADS);
#pragma unroll 1
            for (int end = min(row + BATCH, end_row); row < end; row++, out += stride) {
                Floats<4> values = *(const Floats<4>*)&token->values[lane_column()], terms = token->terms;
                float held[4] = {};
                if constexpr (IS_DELTA) {
                    multiply(held, key);
#pragma unroll
                    for (float& sum : held) sum = warp_reduce<KEY_LANES>(sum, Sum()) * terms[0];
                }
                float last = result();
#pragma unroll
                for (int i = 0; i < 4 * KEYS; i++) {
                    float update = (values[i % 4] - held[i % 4]) * terms[1];
                    state[i / 4][i % 4] = fmaf(key[i / 4], update, state[i / 4][i % 4] * terms[0]);
                }
                load(query, token->quads);
                skipped = token->values[own_column];
                token += row + 1 < end;
                load(key, token->quads + QUADS);
                if (stores && row > first_row) *out = last;
                int output = __float_as_uint(terms[2]);
                if (output >= 0) for_each_stored(output, [](float* own, float4& stored) { stored = {own[0], own[1], own[2], own[3]}; });
            }
        }
        float last = result();
        if (stores) *out = last;
    }

    static DEVICE void run(const ScanArgs& args) {
        launch_dependents();
        int head_blocks = (args.value_size + COLUMNS - 1) / COLUMNS, first_row = args.chunk_starts[blockIdx.y];
        Scan scan = {args, (int)blockIdx.x / head_blocks, (int)blockIdx.x % head_blocks * COLUMNS, args.chunk_starts[blockIdx.y + 1]};
        // An earlier step wrote this state.
        scan.for_each_stored(args.states.rows[first_row].initial, [](float* own, float4& stored) { unpack(own, stored); });
        wait_for_predecessors();
        args.betas ? scan.run_tokens<true>(first_row) : scan.run_tokens<false>(first_row);
    }
};

SHARING_KERNEL(scan_128, ScanArgs, 128, Scan<128 / KEY_LANES>::BYTES, 4) { Scan<128 / KEY_LANES>::run(args); }
KERNEL(scan_256, ScanArgs, 128, Scan<256 / KEY_LANES>::BYTES) { Scan<256 / KEY_LANES>::run(args); }
