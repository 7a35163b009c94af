"""Random PEFT adapters on every projection of a model with Llama's or Qwen's names."""

import itertools
import json
import random
import struct
from pathlib import Path
from typing import Any

SMOLLM2_135M = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536}
SMOLLM2_135M |= {"num_attention_heads": 9, "num_key_value_heads": 3}


def write_adapter(folder: Path, config: dict[str, Any], rank: int = 16) -> None:
    """In float16. All matrices share one run of values."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    size = config.get("head_dim", hidden // heads)
    queries, keys = heads * size, config["num_key_value_heads"] * size
    shapes = {f"self_attn.{x}_proj": (outputs, hidden) for x, outputs in zip("qkv", [queries, keys, keys], strict=True)}
    shapes["self_attn.o_proj"] = (hidden, queries)
    width = config.get("moe_intermediate_size", config["intermediate_size"])
    for mlp in [f"mlp.experts.{index}" for index in range(config.get("num_experts", 0))] or ["mlp"]:
        shapes |= {f"{mlp}.{x}_proj": (width, hidden) for x in ("gate", "up")} | {f"{mlp}.down_proj": (hidden, width)}

    header, sizes, end = {}, [], 0
    for layer, (name, (outputs, inputs)) in itertools.product(range(config["num_hidden_layers"]), shapes.items()):
        for side, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
            sizes.append(2 * shape[0] * shape[1])
            entry = {"dtype": "F16", "shape": shape, "data_offsets": [end, end := end + sizes[-1]]}
            header[f"base_model.model.model.layers.{layer}.{name}.lora_{side}.weight"] = entry
    values = b"".join(struct.pack("<e", random.gauss(0, 0.01)) for _ in range(max(sizes) // 2))
    text = json.dumps(header).encode()
    folder.mkdir(exist_ok=True)
    with (folder / "adapter_model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(values[:size] for size in sizes)
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
