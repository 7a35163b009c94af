"""Load the adapters that training saves with PEFT, and record their hashes and PEFT's logprobs in float32.

Usage: TOKENMILL_EXPORTS=FOLDER cargo test -p tokenmill-train exports; python scripts/record_exports.py FOLDER
Needs: torch, transformers, peft
"""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "crates/engine/tests/fixtures"
OUT = ROOT / "crates/train/tests/recordings/exports.json"


@torch.no_grad()
def record(folder: Path) -> dict[str, Any]:
    fixture = FIXTURES / folder.name
    model_class = getattr(transformers, json.loads((fixture / "config.json").read_text())["architectures"][0])
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = peft.PeftModel.from_pretrained(model_class.from_pretrained(fixture, **options), folder)
    example = json.loads((folder / "example.json").read_text())
    logits = model(input_ids=torch.tensor([example["tokens"]])).logits[0]
    found = logits.log_softmax(-1).gather(1, torch.tensor(example["targets"])[:, None])[:, 0]
    hashes = json.loads((folder / "training.json").read_text())["blake3"]
    return {"blake3": hashes, "logprobs": [round(value, 6) for value in found.tolist()]}


def main(root: Path) -> None:
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("error", ".*Found (missing|unexpected) adapter keys")
    lines = [f"{json.dumps(folder.name)}: {json.dumps(record(folder))}" for folder in sorted(root.iterdir())]
    OUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
