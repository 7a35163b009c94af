// Operations on rows whose columns are a run of heads.

#include "product.cuh"

struct NormalizeArgs {
    const float* values;
    // For a whole row.
    const float* norm;
    float* out;
    int64_t groups;
    int row_groups;
    int size;
    float eps;
    // Whether a group has a block, and not a warp.
    int is_wide;
};

KERNEL(normalize_groups, NormalizeArgs, 256, REDUCE_BYTES) {
    begin_kernel();
    int threads = args.is_wide ? 256 : 32;
    int64_t group = ((int64_t)blockIdx.x * 256 + threadIdx.x) / threads;
    if (group >= args.groups) return;
    const float* values = args.values + group * args.size;
    float sum = 0;
    for (int i = threadIdx.x % threads; i < args.size; i += threads) sum = fmaf(values[i], values[i], sum);
    sum = args.is_wide ? block_reduce(sum, Sum()) : warp_reduce(sum, Sum());
    float inverse = inverse_root(sum / args.size + args.eps);
    const float* norm = args.norm + group % args.row_groups * args.size;
    for (int i = threadIdx.x % threads; i < args.size; i += threads) {
        args.out[group * args.size + i] = values[i] * inverse * norm[i];
    }
}

struct HeadGroupArgs {
    int* row_slots;
    int* slot_rows;
    ExpertTile* tiles;
    int tokens;
    int heads;
    // The tokens, rounded up to 8.
    int head_slots;
    int tile_rows;
};

// As `group_by_expert`, where each head is an expert that every token uses.
KERNEL(group_by_head, HeadGroupArgs, 128, 0) {
    begin_kernel();
    int token = blockIdx.x * blockDim.x + threadIdx.x, head = blockIdx.y;
    if (token >= args.tokens) return;
    int row = token * args.heads + head, slot = head * args.head_slots + token;
    args.row_slots[row] = slot;
    args.slot_rows[slot] = row;
    if (token % args.tile_rows != 0) return;
    int head_tiles = (args.tokens + args.tile_rows - 1) / args.tile_rows;
    args.tiles[head * head_tiles + token / args.tile_rows] = {head, slot, min(args.tile_rows, args.tokens - token)};
}
