"""Writes tests/beams.json: the beams that Transformers finds on some fixtures. It needs torch and transformers."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

ROOT = Path(__file__).resolve().parents[1]
PROMPTS = [list(range(5, 25)), list(range(60, 40, -1))]


def beams_of(name: str) -> list[list[int]]:
    model = AutoModelForCausalLM.from_pretrained(ROOT / "crates/engine/tests/fixtures" / name, dtype=torch.float32)
    model.generation_config = GenerationConfig(num_beams=4, num_return_sequences=4, max_new_tokens=20, pad_token_id=0)
    return list(model.generate(torch.tensor(PROMPTS))[:, len(PROMPTS[0]) :].tolist())


if __name__ == "__main__":
    recorded = {name: {"prompts": PROMPTS, "beams": beams_of(name)} for name in ["llama3", "qwen3.5"]}
    (ROOT / "tests/beams.json").write_text(json.dumps(recorded) + "\n")
