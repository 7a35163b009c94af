// The activations between an MLP's layers.
#pragma once

#include "common.cuh"

enum Activation { SILU, GELU_TANH, SIGMOID, RELU, IDENTITY, CLAMPED_SWIGLU };

struct Gating {
    int activation;
    // Whether a row has one gate for all of its columns.
    int has_one_gate;
    // For `CLAMPED_SWIGLU`.
    float alpha;
    float limit;
};

DEVICE float gated(const Gating& gating, float gate, float up) {
    if (gating.activation == IDENTITY) return gate * up;
    if (gating.activation == RELU) return (gate < 0 ? 0 : gate) * up;
    float argument = gate;
    // The tanh form of GELU is a sigmoid too.
    if (gating.activation == GELU_TANH) argument = 1.5957691f * fmaf(0.044715f * gate * gate, gate, gate);
    if (gating.activation == CLAMPED_SWIGLU) {
        gate = clamp(gate, -INFINITY, gating.limit);
        up = clamp(up, -gating.limit, gating.limit) + 1;
        argument = gating.alpha * gate;
    }
    return times_sigmoid(gating.activation == SIGMOID ? 1 : gate, argument) * up;
}
