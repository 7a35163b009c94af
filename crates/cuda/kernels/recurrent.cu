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
    int tap_count;
    int has_silu;
};

// A thread for each value. The state is a row for each tap but the last, oldest first.
KERNEL(convolve, ConvolutionArgs, 256, 0) {
    begin_kernel();
    int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= args.width) return;
    StateRow own = args.states.rows[row];
    int history = args.tap_count - 1;
    float sum = args.bias ? args.bias[column] : 0;
    for (int tap = 0; tap <= history; tap++) {
        int source = row - history + tap;
        float value = 0;
        if (source >= own.first_row) {
            value = args.inputs[source * args.width + column];
        } else if (own.initial >= 0) {
            value = *state_value(args.states, own.initial, (row - own.first_row + tap) * args.width + column);
        }
        sum = fmaf(value, args.taps[tap][column], sum);
        if (tap > 0 && own.output >= 0) *state_value(args.states, own.output, (tap - 1) * args.width + column) = value;
    }
    args.out[row * args.width + column] = args.has_silu ? times_sigmoid(sum, sum) : sum;
}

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

// One lane's part of a row.
template <int KEYS>
struct ScanToken {
    float query[KEYS];
    float key[KEYS];
    float value[4];
    float2 gates;
    int output;

    DEVICE void load(const ScanArgs& args, size_t row, int head, int key_head, int column) {
        const float4* quads = (const float4*)(args.prepared + (row * args.key_heads + key_head) * 2 * args.padded_size);
#pragma unroll
        for (int i = 0; i < KEYS; i += 4) {
            unpack(&query[i], quads[i / 4 * KEY_LANES + lane_index() % KEY_LANES]);
            unpack(&key[i], quads[(KEYS + i) / 4 * KEY_LANES + lane_index() % KEY_LANES]);
        }
        const float* values = args.inputs[2] + (row * args.value_heads + head) * args.value_size;
#pragma unroll
        for (int i = 0; i < 4; i++) value[i] = column + i < args.value_size ? values[column + i] : 0;
        gates = args.gates[row * args.value_heads + head];
        output = args.states.rows[row].output;
    }
};

template <int KEYS>
DEVICE float read_column(const float (&state)[KEYS][4], int column, const float (&factors)[KEYS]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < KEYS; i++) sum = fmaf(state[i][column], factors[i], sum);
    return warp_reduce<KEY_LANES>(sum, Sum());
}

// A warp runs through a chunk token by token, with its strip in registers.
template <int KEYS>
DEVICE void scan(const ScanArgs& args) {
    begin_kernel();
    int head_strips = (args.value_size + STRIP - 1) / STRIP;
    int strip = blockIdx.x * 4 + warp_index();
    int head = strip / head_strips;
    if (head >= args.value_heads) return;
    int key_head = head / (args.value_heads / args.key_heads);
    int key_lane = lane_index() % KEY_LANES;
    int within_strip = lane_index() / KEY_LANES * 4;
    int column = strip % head_strips * STRIP + within_strip;
    auto has_key = [&](int own) { return own * KEY_LANES + key_lane < args.key_size; };
    auto stored = [&](int state, int own) {
        uint32_t index = (strip * args.key_size + own * KEY_LANES + key_lane) * STRIP + within_strip;
        return (float4*)state_value(args.states, state, index);
    };

    int first_row = args.chunk_starts[blockIdx.y], end_row = args.chunk_starts[blockIdx.y + 1];
    int initial = args.states.rows[first_row].initial;
    float state[KEYS][4] = {};
#pragma unroll
    for (int i = 0; i < KEYS; i++) {
        if (initial >= 0 && has_key(i)) unpack(state[i], *stored(initial, i));
    }
    float skip = args.skip ? args.skip[head] : 0;
    ScanToken<KEYS> next;
    next.load(args, first_row, head, key_head, column);
#pragma unroll 1
    for (int row = first_row; row < end_row; row++) {
        // The next row arrives during this one's arithmetic.
        ScanToken<KEYS> token = next;
        next.load(args, min(row + 1, end_row - 1), head, key_head, column);
        float held[4] = {};
        if (args.betas) {
#pragma unroll
            for (int own = 0; own < 4; own++) held[own] = read_column(state, own, token.key) * token.gates.x;
        }
        float result = 0;
#pragma unroll
        for (int own = 0; own < 4; own++) {
            float update = (token.value[own] - held[own]) * token.gates.y;
#pragma unroll
            for (int i = 0; i < KEYS; i++) state[i][own] = fmaf(token.key[i], update, state[i][own] * token.gates.x);
            float sum = fmaf(token.value[own], skip, read_column(state, own, token.query));
            if (key_lane == own) result = sum;
        }
        if (key_lane < 4 && column + key_lane < args.value_size) {
            args.out[((size_t)row * args.value_heads + head) * args.value_size + column + key_lane] = result;
        }
        if (token.output < 0) continue;
#pragma unroll
        for (int i = 0; i < KEYS; i++) {
            if (has_key(i)) *stored(token.output, i) = {state[i][0], state[i][1], state[i][2], state[i][3]};
        }
    }
}

KERNEL(scan_128, ScanArgs, 128, 0) { scan<128 / KEY_LANES>(args); }
KERNEL(scan_256, ScanArgs, 128, 0) { scan<256 / KEY_LANES>(args); }
