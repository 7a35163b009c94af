"""Record three AdamW steps of PEFT with PyTorch, in float32, on a tiny checkpoint of each family.

Usage: python scripts/record_training.py [NAME...]
Needs: torch, transformers, peft
"""

import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import save_file

from fixtures.routing import avoid_ties

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "crates/engine/tests/fixtures"
OUT = ROOT / "crates/train/tests/recordings"

# crates/train/tests/training/pytorch.rs has the same settings.
RANK, ALPHA = 2, 3
STEPS = [["cross_entropy"], ["importance_sampling", "ppo"], ["cispo"]]
CLIP_NORMS = [0.0, 5.0, 1e6]
LOW, HIGH = 0.8, 1.2
ADAMW: dict[str, Any] = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.5}


@dataclass
class Case:
    fixture: str
    overrides: dict[str, Any] = field(default_factory=dict)
    # Of the first example that cross-entropy sees.
    length: int = 75
    # Tokens are redrawn while some router's choice is closer than this.
    routing_margin: float = 0.0


CASES = {
    "llama": Case("llama3"),
    "llama-biases": Case("llama3-biases-f32"),
    "mistral": Case("mistral-window"),
    "qwen2": Case("qwen2-yarn-window", length=1100),
    "qwen3": Case("qwen3-yarn"),
    "gemma3": Case("gemma3"),
    "phi3": Case("phi3-partial-rotary"),
    "qwen3-moe": Case("qwen3-moe"),
    "qwen3-moe-unnormalized": Case("qwen3-moe", {"norm_topk_prob": False}),
    "qwen3.5": Case("qwen3.5", length=2100),
    "qwen3.5-moe": Case("qwen3.5-moe", routing_margin=0.01),
    "qwen3-next": Case("qwen3-next", routing_margin=0.01),
    "gpt-oss": Case("gpt-oss", routing_margin=0.01),
    "qwen2-moe": Case("qwen2-moe", routing_margin=0.01),
    "mixtral": Case("mixtral", routing_margin=0.01),
}


def linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None)
    layer.weight.data = weight.detach().clone()
    if bias is not None:
        layer.bias.data = bias.detach().clone()
    return layer


class SeparateExperts(torch.nn.ModuleList):
    """Stacked experts as linear layers, so that each projection gets an adapter of its own."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        self.activate = stacked._apply_gate
        for index, (gate_up, down) in enumerate(zip(stacked.gate_up_proj, stacked.down_proj, strict=True)):
            if stacked.is_transposed:
                first = {"gate_up_proj": linear(gate_up.T, stacked.gate_up_proj_bias[index])}
                last = linear(down.T, stacked.down_proj_bias[index])
            else:
                first = dict(zip(("gate_proj", "up_proj"), map(linear, gate_up.chunk(2)), strict=True))
                last = linear(down)
            self.append(torch.nn.ModuleDict(first | {"down_proj": last}))

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(hidden)
        for index, expert in enumerate(self):
            *first, last = expert.values()
            output = last(self.activate(torch.cat([layer(hidden) for layer in first], -1)))
            total = total + output * (weights * (chosen == index)).sum(-1, keepdim=True)
        return total


def adapted_model(case: Case) -> tuple[Any, list[torch.Tensor]]:
    """The model, and each module's A and B in the order of the modules' names."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        FIXTURES / case.fixture, dtype=torch.float32, attn_implementation="eager", **case.overrides
    )
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = SeparateExperts(layer.mlp.experts)
            # Under its own type, PEFT would look for the stacked experts.
            model.config.model_type = "qwen3"
    linears = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    names = sorted(name for name in linears if not name.endswith("shared_expert_gate"))
    peft.inject_adapter_in_model(peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=names), model)
    modules = [model.get_submodule(name) for name in names]
    parameters = [side["default"].weight for module in modules for side in (module.lora_A, module.lora_B)]
    # A formula, so that the recording need not hold the starting point.
    index = torch.arange(sum(parameter.numel() for parameter in parameters))
    torch.nn.utils.vector_to_parameters(((index * index * 31 + index * 7) % 257 - 128) / 1024, parameters)
    return model, parameters


def loss_terms(loss: str, logprobs: torch.Tensor, factors: torch.Tensor, sampled: torch.Tensor) -> torch.Tensor:
    ratio = (logprobs - sampled).exp()
    return {
        "cross_entropy": -factors * logprobs,
        "importance_sampling": -ratio * factors,
        "ppo": -torch.minimum(ratio * factors, ratio.clamp(LOW, HIGH) * factors),
        "cispo": -ratio.clamp(LOW, HIGH).detach() * logprobs * factors,
    }[loss]


def backward(model: Any, margin: float, loss: str, length: int, per_token: int) -> dict[str, torch.Tensor]:
    """Adds a random example's gradients, and returns the example with its logprobs and loss."""
    shape = (length, per_token)
    tokens, targets = torch.randint(model.config.vocab_size, (length,)), torch.randint(model.config.vocab_size, shape)
    if margin:
        with torch.no_grad():
            avoid_ties(lambda tokens: model(tokens, use_cache=False), tokens[None], model.config.vocab_size, margin)
    factors = torch.randn(shape) * (torch.rand(shape) > 0.3)
    logprobs = model(tokens[None], use_cache=False).logits[0].log_softmax(-1).gather(1, targets)
    # Ratios on both sides of both bounds, and near neither.
    sampled = logprobs.detach() + torch.tensor([-0.6, -0.05, 0.05, 0.6])[torch.randint(4, shape)]
    total = loss_terms(loss, logprobs, factors, sampled).sum()
    total.backward()
    example = {"tokens": tokens, "targets": targets, "factors": factors, "logprobs": logprobs, "loss": total}
    return example if loss == "cross_entropy" else example | {"sampled": sampled}


def record(name: str, case: Case) -> None:
    model, parameters = adapted_model(case)
    torch.manual_seed(zlib.crc32(name.encode()))
    optimizer = torch.optim.AdamW(parameters, **ADAMW)
    recorded: dict[str, torch.Tensor] = {}
    for step, (losses, clip_norm) in enumerate(zip(STEPS, CLIP_NORMS, strict=True)):
        for loss in losses:
            shapes = [(case.length, 1), (1, 2), (38, 3)] if loss == "cross_entropy" else [(40, 1), (5, 2)]
            for index, shape in enumerate(shapes):
                example = backward(model, case.routing_margin, loss, *shape)
                recorded |= {f"{loss}.{index}.{key}": value for key, value in example.items()}
        if step == 0:
            recorded["gradients"] = torch.cat([parameter.grad.flatten() for parameter in parameters])
        recorded[f"norm.{step}"] = torch.nn.utils.clip_grad_norm_(parameters, clip_norm or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
    recorded["weights"] = torch.nn.utils.parameters_to_vector(parameters)
    save_file({key: value.detach().float().flatten() for key, value in recorded.items()}, OUT / f"{name}.safetensors")


def main(names: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    OUT.mkdir(exist_ok=True)
    for name in names or CASES:
        record(name, CASES[name])


if __name__ == "__main__":
    main(sys.argv[1:])
