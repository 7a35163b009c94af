"""Random PEFT adapters on every projection of SmolLM2-135M."""

import json
import random
import struct
from pathlib import Path

LAYERS, HIDDEN, KEYS, WIDTH = 30, 576, 192, 1536
SHAPES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (WIDTH, HIDDEN),
    "mlp.up_proj": (WIDTH, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDTH),
}


def write_adapter(folder: Path, rank: int) -> None:
    longest = rank * WIDTH
    noise = struct.pack(f"<{longest}f", *(random.gauss(0, 0.01) for _ in range(longest)))
    header, data = {}, bytearray()
    for layer in range(LAYERS):
        for module, (outputs, inputs) in SHAPES.items():
            for side, shape in [("A", (rank, inputs)), ("B", (outputs, rank))]:
                start = len(data)
                data += noise[: 4 * shape[0] * shape[1]]
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{side}.weight"
                header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 2 * rank}))
