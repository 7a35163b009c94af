"""Write tiny random checkpoints in every family and format, each with what Transformers computes on it in float32.

Usage: python scripts/record_fixtures.py [NAME...]
Needs: torch, transformers, accelerate, compressed-tensors, gguf
"""

import json
import shutil
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from fixtures.catalogue import FIXTURES
from fixtures.common import Converter, Tensors, randomize, write_json
from fixtures.gguf_newer import GGUF_COPIES
from fixtures.recipe import Fixture
from fixtures.routing import avoid_ties

OUT = Path(__file__).parent.parent / "crates/engine/tests/fixtures"
PROMPT_TOKENS = 300


class Fp8Cache(transformers.DynamicCache):
    """Rounds keys and values as an FP8 cache with the checkpoint's scales does."""

    def __init__(self, scales: Tensors) -> None:
        super().__init__()
        self.scales = scales

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        def rounded(states: torch.Tensor, name: str) -> torch.Tensor:
            prefix = f"model.layers.{layer}."
            (scale,) = (v for k, v in self.scales.items() if k.startswith(prefix) and k.endswith(name))
            scale = scale.float().view(-1, 1, 1)
            return (states / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

        return super().update(rounded(keys, "k_scale"), rounded(values, "v_scale"), layer, *args, **kwargs)


def load_tensors(folder: Path) -> Tensors:
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def save_random_model(fixture: Fixture, folder: Path) -> None:
    model_class = getattr(transformers, fixture.architecture)
    model = model_class(model_class.config_class(**json.loads(json.dumps(fixture.config))))
    randomize(model, fixture.dtype)
    model.save_pretrained(folder, **fixture.save_options)
    (folder / "generation_config.json").unlink()
    if fixture.hub_spelling:
        header = {"architectures": [fixture.architecture], "model_type": model.config.model_type}
        dtype = str(fixture.dtype).removeprefix("torch.")
        write_json(folder / "config.json", header | {"torch_dtype": dtype} | fixture.config)


def write_expected(path: Path, expected: dict[str, Any]) -> None:
    path.write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def five_places(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def drafts(logits: torch.Tensor) -> dict[str, Any]:
    best = logits[0].topk(2)
    return {"drafts": best.indices[:, 0].tolist(), "margins": five_places(best.values[:, 0] - best.values[:, 1])}


@torch.no_grad()
def record(name: str, fixture: Fixture, plain: Path) -> None:
    torch.manual_seed(zlib.crc32(name.encode()))
    folder = OUT / name
    shutil.rmtree(folder, ignore_errors=True)
    save_random_model(fixture, plain)
    if fixture.convert is None:
        shutil.copytree(plain, folder)
    else:
        folder.mkdir(parents=True)
        config = json.loads((plain / "config.json").read_text())
        dequantized = fixture.convert(folder, config, load_tensors(plain))
        save_file({k: v.float().contiguous() for k, v in dequantized.items()}, plain / "model.safetensors")

    model, report = getattr(transformers, fixture.architecture).from_pretrained(
        plain,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    vocabulary = model.config.get_text_config().vocab_size
    tokens = torch.randint(vocabulary, (1, PROMPT_TOKENS))
    head = fixture.mtp_head(model) if fixture.mtp_head else None
    if fixture.routing_margin:
        avoid_ties(head or model, tokens, vocabulary, fixture.routing_margin)
    if head is not None:
        save_file(load_tensors(folder) | head.published(), folder / "model.safetensors")
        write_expected(folder / "mtp.json", drafts(head(tokens)) | {"second": drafts(head.second_logits(tokens))})
    scales = {k: v for k, v in load_tensors(folder).items() if k.endswith(("k_scale", "v_scale"))}
    logits = model(tokens, cache=Fp8Cache(scales) if scales else None).logits
    if fixture.transformers_reads_gguf:
        twin = type(model).from_pretrained(folder, gguf_file="model.gguf", dtype=torch.float32)
        torch.testing.assert_close(twin(tokens).logits, logits, atol=2e-3, rtol=0)
    chosen = logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
    write_expected(folder / "expected.json", {"prompt": tokens[0].tolist(), "logprobs": five_places(chosen)})
    print(f"{name}: {sum(path.stat().st_size for path in folder.iterdir()) // 1000} kB")


def copy(name: str, source: str, convert: Converter) -> None:
    """Writes a recorded fixture in a format that loses nothing, and so has the same results."""
    folder = OUT / name
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(OUT / source, folder, ignore=shutil.ignore_patterns("config.json", "*.safetensors"))
    tensors = load_tensors(OUT / source)
    config = json.loads((OUT / source / "config.json").read_text())
    assert all(real.equal(tensors[key].float()) for key, real in convert(folder, config, tensors).items())


def main(names: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    for name in names or [*FIXTURES, *GGUF_COPIES]:
        if name in GGUF_COPIES:
            copy(name, *GGUF_COPIES[name])
            continue
        with tempfile.TemporaryDirectory() as plain:
            record(name, FIXTURES[name], Path(plain))


if __name__ == "__main__":
    main(sys.argv[1:])
