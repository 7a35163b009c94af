// What comes between logits and their draws: penalties, masks and edits, and then each slice's best token.

#include "logits.cuh"

// Extreme penalties must neither overflow nor ban.
DEVICE float penalize(float logit, float penalty) {
    return logit == -INFINITY ? logit : fminf(fmaxf(logit > 0 ? logit / penalty : logit * penalty, -1e30f), 1e30f);
}

struct RowLimits {
    // Where these two sets of tokens start among the words, or -1.
    int seen;
    int allowed;
    float penalty;
};

struct Edit {
    // Minus one for padding.
    int row;
    int token;
    float bias;
    float penalty;
    float discount;
};

struct EditArgs {
    const float* raw;
    float* edited;
    const RowLimits* limits;
    const uint32_t* words;
    const Edit* edits;
    int64_t width;
};

DEVICE bool contains(const EditArgs& args, int set, uint32_t token) { return args.words[set + token / 32] >> token % 32 & 1; }

// Copies the logits, a slice for each warp.
KERNEL(limit_logits, EditArgs, 256, 0) {
    begin_kernel();
    RowLimits limits = args.limits[blockIdx.x];
    int64_t start = blockIdx.x * args.width;
    for_each_in_slice(args.raw + start, args.width, blockIdx.y * 8 + warp_index(), [&](uint32_t id, float logit) {
        if (limits.seen >= 0 && contains(args, limits.seen, id)) logit = penalize(logit, limits.penalty);
        args.edited[start + id] = limits.allowed < 0 || contains(args, limits.allowed, id) ? logit : -INFINITY;
    });
}

KERNEL(edit_logits, EditArgs, 256, 0) {
    begin_kernel();
    Edit edit = args.edits[blockIdx.x * blockDim.x + threadIdx.x];
    int64_t at = edit.row * args.width + edit.token;
    if (edit.row < 0 || args.edited[at] == -INFINITY) return;
    args.edited[at] = penalize(args.raw[at] + edit.bias, edit.penalty) - edit.discount;
}

struct RankArgs {
    // The grid's z chooses.
    RankedLogits logits[2];
    int64_t width;
};

KERNEL(rank_slices, RankArgs, 256, 0) {
    begin_kernel();
    RankedLogits logits = args.logits[blockIdx.z];
    int64_t slice = blockIdx.y * 8 + warp_index(), slices = slice_count(args.width);
    if (slice >= slices) return;
    uint64_t best = 0;
    for_each_in_slice(logits.values + blockIdx.x * args.width, args.width, slice,
                      [&](uint32_t id, float logit) { best = Max()(best, ranking(logit_key(logit), id)); });
    best = warp_best(best);
    if (lane_index() == 0) logits.slices[blockIdx.x * slices + slice] = best;
}
