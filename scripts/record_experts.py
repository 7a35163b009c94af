"""Record the experts that Transformers routes each token to, on some fixtures, for the engine's tests.

Usage: python scripts/record_experts.py      (needs: torch, transformers)
"""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

TESTS = Path(__file__).parent.parent / "crates/engine/tests"
FIXTURES = ["deepseek-v3", "gemma4-moe", "gpt-oss", "nemotron-h-latent", "qwen3-moe", "qwen3.5-moe"]
TOKENS = 24


def experts_of(folder: Path) -> dict[int, Any]:
    """By layer and then by token, in the order of their ids."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    layers = {}

    def note(layer: int, _: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        layers[layer] = arguments[1].sort().values.tolist()

    for name, module in model.named_modules():
        if found := re.search(r"layers\.(\d+)\.(\w+\.)?experts$", name):
            module.register_forward_pre_hook(partial(note, int(found[1])))
    model(torch.tensor([json.loads((folder / "expected.json").read_text())["prompt"][:TOKENS]]))
    return layers


if __name__ == "__main__":
    records = {name: experts_of(TESTS / "fixtures" / name) for name in FIXTURES}
    (TESTS / "references/experts.json").write_text(json.dumps(records, separators=(",", ":")) + "\n")
