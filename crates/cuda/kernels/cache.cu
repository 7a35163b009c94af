// Readies a step's queries, and stores its keys and values in the paged cache.

#include <type_traits>

#include "attention.cuh"

// `LANES` lanes normalise and rotate a head, each four neighbouring dimensions at a time. Their number changes no bit.
template <int LANES>
DEVICE void rotate_and_store(const AttentionArgs& args) {
    size_t row = blockIdx.x;
    int lane = threadIdx.x % LANES, size = args.head_size, last_head = args.query_heads + args.stored_heads - 1;
    int own_head = (blockIdx.y * blockDim.x + threadIdx.x) / LANES, head = min(own_head, last_head);
    int kv_head = head - args.query_heads;
    int kind = kv_head < 0 ? 0 : 1 + kv_head / args.kv_heads;
    size_t index = kind == 0 ? row * args.query_heads + head : row * args.kv_heads + kv_head % args.kv_heads;
    int type = kind > 0 ? args.cache_type : args.padded_size ? CACHE_F16 : CACHE_F32;
    int element_bytes = type == CACHE_F32 ? 4 : type == CACHE_F16 ? 2 : 1;
    int len = kind > 0 ? args.head_bytes / element_bytes : max(args.padded_size, size);
    RowPlace place = args.places[row];
    uint8_t* out = kind > 0 ? cached(args, place.table, place.position, kv_head) : (uint8_t*)args.queries + index * len * element_bytes;
    float cache_scale = type == CACHE_FP8 ? args.cache_scales[kv_head % args.kv_heads * 2 + kind - 1] : 1;
    wait_for_predecessors();
    // Only now, since attention's blocks would crowd on the few processors that a product leaves free.
    launch_dependents();

    const float* values = args.inputs[kind] + index * size;
    const float* norm = kind < 2 ? args.norms[kind] : nullptr;
    float inverse = 1;
    if (args.norms[0] || args.norms[1]) {
        // Each is what one lane of a whole warp would sum.
        float sums[32 / LANES] = {};
#pragma unroll 4
        for (int first = lane; first < size; first += 32) {
#pragma unroll
            for (int i = 0; i < 32 / LANES; i++) {
                float value = first + i * LANES < size ? values[first + i * LANES] : 0;
                sums[i] = fmaf(value, value, sums[i]);
            }
        }
        if constexpr (LANES == 8) sums[0] = (sums[0] + sums[2]) + (sums[1] + sums[3]);
        inverse = inverse_root(warp_reduce<LANES>(sums[0], Sum()) / size + args.eps[kind % 2]);
    }
    if (own_head > last_head) return;
    int pairs = kind < 2 ? args.rotated / 2 : 0;
    const float* cosines = args.rotations + row * args.rotated;
    // Of neighbours that are all on one side of each boundary. It has no branches, so that its loads all start together.
    auto rotate = [&](auto& out, int at) {
        using Run = std::remove_reference_t<decltype(out)>;
        bool turns = at < 2 * pairs, is_first = at < pairs;
        int pair = is_first ? at : at - pairs, own_at = at < size ? at : 0, other_at = !turns ? 0 : is_first ? at + pairs : pair;
        auto load = [](bool exists, const float* from) { return exists ? *(const Run*)from : Run{}; };
        Run own = load(true, values + own_at), other = load(true, values + other_at);
        Run own_norm = load(norm, norm + own_at), other_norm = load(norm, norm + other_at);
        Run cosine = load(turns, cosines + pair), sine = load(turns, cosines + pairs + pair);
#pragma unroll
        for (int i = 0; i < Run::COUNT; i++) {
            float a = norm ? own[i] * inverse * own_norm[i] : own[i], b = norm ? other[i] * inverse * other_norm[i] : other[i];
            out[i] = turns ? a * cosine[i] + b * (is_first ? -sine[i] : sine[i]) : at < size ? a : 0;
        }
    };

    for (int at = lane * 4; at < len; at += LANES * 4) {
        Floats<4> x;
        if (size % 4 == 0 && pairs % 4 == 0) {
            rotate(x, at);
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                Floats<1> one;
                rotate(one, at + i);
                x[i] = one[0];
            }
        }
        if (type == CACHE_F32) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (at + i < len) ((float*)out)[at + i] = x[i];
            }
        } else if (type == CACHE_F16) {
            bool is_reordered = kind == 0 && args.cache_type == CACHE_FP8;
#pragma unroll
            for (int i = 0; i < 4; i += 2) ((uint32_t*)out)[(is_reordered ? query_place(at + i) : at + i) / 2] = pack_halves(x[i], x[i + 1]);
        } else {
            uint32_t low = pack_fp8(x[0] / cache_scale, x[1] / cache_scale), high = pack_fp8(x[2] / cache_scale, x[3] / cache_scale);
            ((uint32_t*)out)[at / 4] = low | high << 16;
        }
    }
}

// A warp for each head ends soonest, and fewer lanes do less work in all.
SHARING_KERNEL(rotate_and_store_32, AttentionArgs, 128, 0, 7) { rotate_and_store<32>(args); }
SHARING_KERNEL(rotate_and_store_8, AttentionArgs, 128, 0, 7) { rotate_and_store<8>(args); }
