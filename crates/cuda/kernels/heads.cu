// Operations on rows whose columns are a run of heads.

#include "norm.cuh"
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

SHARING_KERNEL(normalize_groups, NormalizeArgs, 256, REDUCE_BYTES, 6) {
    launch_dependents();
    int threads = args.is_wide ? 256 : 32, thread = args.is_wide ? threadIdx.x : lane_index();
    uint32_t group = args.is_wide ? blockIdx.x : blockIdx.x * 8 + warp_index();
    if (group >= args.groups) return;
    const float* norm = args.norm + group % args.row_groups * args.size;
    float4 weights = load_four(norm, thread * 4, args.size);
    wait_for_predecessors();
    size_t start = (size_t)group * args.size;
    float sum = own_squares<2>(args.values + start, args.size, thread, threads);
    sum = args.is_wide ? block_reduce(sum, Sum()) : warp_reduce(sum, Sum());
    float inverse = inverse_root(sum / args.size + args.eps);
    for (int at = thread * 4; at < args.size; at += threads * 4) {
        float4 x = normed(load_four(args.values + start, at, args.size), inverse, weights);
        weights = load_four(norm, at + threads * 4, args.size);
        store_four(args.out + start, at, args.size, x);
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
    int row = token * args.heads + head, slot = head * args.head_slots + token;
    if (token < args.head_slots) args.slot_rows[slot] = token < args.tokens ? row : -1;
    if (token >= args.tokens) return;
    args.row_slots[row] = slot;
    if (token % args.tile_rows != 0) return;
    int head_tiles = (args.tokens + args.tile_rows - 1) / args.tile_rows;
    args.tiles[head * head_tiles + token / args.tile_rows] = {head, slot, min(args.tile_rows, args.tokens - token)};
}
