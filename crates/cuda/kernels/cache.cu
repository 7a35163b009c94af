// Readies a step's queries, and stores its keys and values in the paged cache.

#include "attention.cuh"

// A warp for each head, which it normalises and rotates. A lane takes four neighbouring dimensions at a time.
SHARING_KERNEL(rotate_and_store, AttentionArgs, 128, 0, 8) {
    size_t row = blockIdx.x;
    int head = blockIdx.y * 4 + warp_index(), size = args.head_size;
    int kv_head = head - args.query_heads;
    if (kv_head >= args.stored_heads) return;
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
    if (norm) {
        float sum = 0;
        for (int i = lane_index(); i < size; i += 32) sum = fmaf(values[i], values[i], sum);
        inverse = 1 / sqrtf(warp_reduce(sum, Sum()) / size + args.eps[kind]);
    }
    auto normed = [&](int i) { return norm ? values[i] * inverse * norm[i] : values[i]; };
    int pairs = kind < 2 ? args.rotated / 2 : 0;
    const float* cosines = args.rotations + row * args.rotated;
    // Without branches, so that a lane's loads all start together.
    auto rotated = [&](int i) {
        bool turns = i < 2 * pairs, is_first = i < pairs;
        int pair = is_first ? i : i - pairs;
        float own = normed(min(i, size - 1)), other = normed(!turns ? 0 : is_first ? i + pairs : pair);
        float cosine = turns ? cosines[pair] : 0, sine = turns ? cosines[pairs + pair] : 0;
        return turns ? own * cosine + other * (is_first ? -sine : sine) : i < size ? own : 0;
    };

    for (int at = lane_index() * 4; at < len; at += 128) {
        float x[4] = {rotated(at), rotated(at + 1), rotated(at + 2), rotated(at + 3)};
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
