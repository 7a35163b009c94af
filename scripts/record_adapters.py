"""Write random LoRA adapters for the tiny checkpoints, each with what PEFT computes with it in float32.

Usage: python scripts/record_adapters.py [NAME...]
Needs: torch, transformers, peft
"""

import json
import shutil
import sys
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from fixtures.common import Tensors, write_json
from fixtures.routing import NearTies

TESTS = Path(__file__).parent.parent / "crates/engine/tests"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@dataclass
class Recipe:
    base: str
    targets: list[str] | str
    options: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    # Transformers 4 has a module for each expert, and PEFT then saves tensors for each.
    per_expert: bool = False
    # The adapter is redrawn while some router's choice is closer than this.
    routing_margin: float = 0.0


RECIPES = {
    "llama-head": Recipe("llama3", [*ATTENTION, *MLP, "lm_head"]),
    "phi3-fp8": Recipe("fp8-native-tensor", "all-linear"),
    "mistral-rslora": Recipe("mistral-window", ["q_proj", "v_proj"], {"use_rslora": True, "r": 17}, torch.float16),
    "qwen2-patterns": Recipe(
        "qwen2-yarn-window",
        "all-linear",
        {
            "rank_pattern": {r"layers\.0\.self_attn\.[qo]_proj": 1, "o_proj": 5, "proj": 9},
            "alpha_pattern": {"^model.layers.1.mlp.up_proj": 11, "v_proj": 2.5},
        },
        torch.float32,
    ),
    "qwen3-tied-head": Recipe("qwen3-yarn", ["k_proj", "down_proj", "lm_head"]),
    "qwen3-moe-stacked": Recipe(
        "qwen3-moe-stacked", ATTENTION, {"target_parameters": STACKS, "rank_pattern": {"gate_up_proj": 2}}
    ),
    "qwen3-moe-gate-up": Recipe("qwen3-moe-stacked", [], {"target_parameters": [STACKS[0], "mlp.gate.weight"]}),
    "qwen3-moe-per-expert": Recipe("qwen3-moe-stacked", MLP, per_expert=True),
    "gemma3": Recipe("gemma3", "all-linear"),
    "gemma3-vision": Recipe("gemma3-vision", ["q_proj", "v_proj"]),
    "phi3-fused": Recipe("phi3-partial-rotary", "all-linear"),
    "qwen3.5": Recipe("qwen3.5", "all-linear"),
    "qwen3-next": Recipe("qwen3-next", "all-linear", routing_margin=0.003),
    "gemma4-e": Recipe("gemma4-e", "all-linear"),
    "gpt-oss": Recipe("gpt-oss", ATTENTION, routing_margin=0.003),
    "gpt-oss-experts": Recipe("gpt-oss", [], {"target_parameters": STACKS}, routing_margin=0.003),
    "qwen3.5-moe": Recipe("qwen3.5-moe", MLP, {"target_parameters": STACKS}, routing_margin=0.003),
    "deepseek-v3": Recipe("deepseek-v3", [*LATENT, *MLP], routing_margin=0.001),
    "lfm2": Recipe("lfm2", "all-linear"),
    # PEFT refuses the `out_proj` of a Mamba layer.
    "nemotron-h": Recipe("nemotron-h", [*ATTENTION, "in_proj", "up_proj", "down_proj"], routing_margin=0.003),
    "nemotron-h-experts": Recipe(
        "nemotron-h", [], {"target_parameters": ["experts.up_proj", "experts.down_proj"]}, routing_margin=0.003
    ),
}


def load_base(name: str) -> Any:
    folder = TESTS / "fixtures" / name
    config = json.loads((folder / "config.json").read_text())
    model_class = getattr(transformers, config["architectures"][0])
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    if config.pop("quantization_config", None) is None:
        return model_class.from_pretrained(folder, **options)
    tensors = load_file(folder / "model.safetensors")
    real = {k: v.float() * tensors.get(f"{k}_scale", 1) for k, v in tensors.items() if not k.endswith("_scale")}
    with tempfile.TemporaryDirectory() as plain:
        write_json(Path(plain) / "config.json", config)
        save_file(real, Path(plain) / "model.safetensors")
        return model_class.from_pretrained(plain, **options)


def noise(side: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(shape) * (shape[1] ** -0.5 if side == "A" else 0.1)


def per_expert_tensors(config: Any, rank: int) -> Tensors:
    hidden, width = config.hidden_size, config.moe_intermediate_size
    shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    return {
        f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{name}.lora_{side}.weight": noise(side, shape)
        for layer in range(config.num_hidden_layers)
        for expert in range(config.num_experts)
        for name, (outputs, inputs) in shapes.items()
        for side, shape in [("A", (rank, inputs)), ("B", (outputs, rank))]
    }


def save_random_adapter(recipe: Recipe, folder: Path) -> None:
    base, file = load_base(recipe.base), folder / "adapter_model.safetensors"
    config = peft.LoraConfig(target_modules=recipe.targets, **{"r": 3, "lora_alpha": 5} | recipe.options)
    if recipe.per_expert:
        config.save_pretrained(str(folder))
        tensors = per_expert_tensors(base.config, config.r)
    else:
        model = peft.get_peft_model(base, config)
        for name, weight in model.named_parameters():
            if ".lora_" in name:
                weight.copy_(noise("A" if ".lora_A" in name else "B", weight.shape))
        model.save_pretrained(str(folder))
        (folder / "README.md").unlink()
        tensors = load_file(file)
    save_file({name: tensor.to(recipe.dtype) for name, tensor in tensors.items()}, file)
    saved = json.loads((folder / "adapter_config.json").read_text())
    write_json(folder / "adapter_config.json", saved | {"base_model_name_or_path": recipe.base})


@torch.no_grad()
def record(name: str, recipe: Recipe) -> None:
    torch.manual_seed(zlib.crc32(name.encode()))
    folder = TESTS / "adapters" / name
    tokens = torch.tensor(json.loads((TESTS / "fixtures" / recipe.base / "expected.json").read_text())["prompt"])
    while True:
        shutil.rmtree(folder, ignore_errors=True)
        save_random_adapter(recipe, folder)
        model = peft.PeftModel.from_pretrained(load_base(recipe.base), folder)
        with NearTies(recipe.routing_margin) as ties:
            logits = model(input_ids=tokens[None]).logits
        if not ties.positions:
            break
    chosen = logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    expected = {"base": recipe.base, "logprobs": [round(value, 5) for value in chosen.tolist()]}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
    print(f"{name}: {sum(path.stat().st_size for path in folder.iterdir()) // 1000} kB")


def main(names: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    for name in names or RECIPES:
        record(name, RECIPES[name])


if __name__ == "__main__":
    main(sys.argv[1:])
