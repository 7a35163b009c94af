"""The models that are soaked, with their adapters."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

from support import tensors, toy

CONTEXT = 256
# Its weights are finite, so it loads, but its products are not.
OVERFLOWING = "overflowing"


@dataclass
class Subject:
    model: str
    # The folder of each version of an adapter.
    adapters: dict[str, str]
    round_requests: int
    requests_between_orders: int
    # Too few for the requests that run together.
    blocks: int
    has_tools: bool = False
    # Any sequence that has this token turns to NaN from there on.
    poison_token: int | None = None
    # A copy of its weights, to be swapped in.
    weights: str | None = None
    flags: list[str] = field(default_factory=list)
    spec_method: str = "ngram"
    has_images: bool = False
    # For the server under load alone.
    busy_flags: list[str] = field(default_factory=list)


def write_adapters(folder: Path, modules: dict[str, tuple[int, int]], alpha: float) -> dict[str, str]:
    def write(name: str, rank: int, alpha: float) -> str:
        return str(tensors.adapter(folder / name, name, rank, modules, lora_alpha=alpha))

    return {f"v{rank}": write(f"v{rank}", rank, alpha) for rank in (2, 4, 8)} | {
        OVERFLOWING: write(OVERFLOWING, 2, 1e30)
    }


def fill_row(weights: Path, name: str, row: int, value: float) -> None:
    data = bytearray(weights.read_bytes())
    start = 8 + struct.unpack_from("<Q", data)[0]
    tensor = json.loads(data[8:start])[name]
    width = tensor["shape"][-1]
    struct.pack_into(f"<{width}f", data, start + tensor["data_offsets"][0] + 4 * width * row, *[value] * width)
    weights.write_bytes(data)


def poisoned(model: Path, adapters: dict[str, str], blocks: int, spec_method: str) -> Subject:
    """Makes the last token's embedding zero. A norm with no epsilon then divides zero by zero."""
    fill_row(model / "model.safetensors", "model.embed_tokens.weight", toy.VOCABULARY - 1, 0)
    return Subject(
        str(model),
        adapters,
        round_requests=600,
        requests_between_orders=25,
        blocks=blocks,
        has_tools=True,
        poison_token=toy.VOCABULARY - 1,
        weights=str(model),
        flags=["--tool-call-parser=hermes", "--chat-template", "{% if tools %}tools: {% endif %}" + toy.TEMPLATE],
        spec_method=spec_method,
    )


def tiny(folder: Path) -> Subject:
    """One of its two layers has a sliding window, so the cache has two groups."""
    window = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40, "num_key_value_heads": 2}
    model = toy.write(
        folder / "tiny", architectures=["MistralForCausalLM"], model_type="mistral", rms_norm_eps=1e-60, **window
    )
    tensors.weights(model, 1)
    return poisoned(model, write_adapters(folder, tensors.MODULES, 4), blocks=112, spec_method="ngram")


def recurrent(folder: Path) -> Subject:
    """A Qwen3.5 of DeltaNet and attention in turn, deep enough for its MTP head to be worth drafting with."""
    hidden, heads, head_size = tensors.HIDDEN, 2, 32
    model = toy.write(
        folder / "recurrent",
        architectures=["Qwen3_5ForCausalLM"],
        model_type="qwen3_5_text",
        rms_norm_eps=1e-60,
        layer_types=["linear_attention", "full_attention"] * 3,
        num_hidden_layers=6,
        head_dim=head_size,
        num_key_value_heads=heads,
        linear_num_key_heads=heads,
        linear_num_value_heads=heads,
        linear_key_head_dim=head_size,
        linear_value_head_dim=head_size,
        linear_conv_kernel_dim=4,
        mtp_num_hidden_layers=1,
        tie_word_embeddings=False,
    )
    mlp = {name: shape for name, shape in tensors.SHAPES.items() if name.startswith("mlp")}
    attention = tensors.SHAPES | {"self_attn.q_proj": (2 * hidden, hidden)}
    outputs = {"in_proj_qkv": 3 * hidden, "in_proj_z": hidden, "in_proj_a": heads, "in_proj_b": heads}
    delta_net = {f"linear_attn.{name}": (rows, hidden) for name, rows in (outputs | {"out_proj": hidden}).items()}
    layers = {f"model.layers.{at}": attention if at % 2 else delta_net | mlp for at in range(6)}
    layers["mtp.layers.0"] = attention
    modules = {f"{layer}.{name}": shape for layer, own in layers.items() for name, shape in own.items()}

    scans = [f"{layer}.linear_attn" for layer, own in layers.items() if own is not attention]
    norms = [f"{layer}.{kind}_layernorm" for layer in layers for kind in ("input", "post_attention")]
    norms += ["model.norm", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"]
    head_norms = [f"{layer}.self_attn.{x}_norm" for layer, own in layers.items() if own is attention for x in "qk"]
    weights: dict[str, tuple[int, ...]] = {
        **modules,
        **dict.fromkeys(norms, (hidden,)),
        **dict.fromkeys([*head_norms, *(f"{scan}.norm" for scan in scans)], (head_size,)),
        **dict.fromkeys(["model.embed_tokens", "lm_head"], (toy.VOCABULARY, hidden)),
        **{f"{scan}.conv1d": (3 * hidden, 1, 4) for scan in scans},
        "mtp.fc": (hidden, 2 * hidden),
    }
    rates = {f"{scan}.{name}": (heads,) for scan in scans for name in ("A_log", "dt_bias")}
    tensors.save(model / "model.safetensors", {f"{name}.weight": shape for name, shape in weights.items()} | rates, 1)
    # A state that fades slowly shows in the answer if it is wrong.
    for scan in scans:
        fill_row(model / "model.safetensors", f"{scan}.A_log", 0, -5)
    adapted = {name: shape for name, shape in modules.items() if name.startswith("model")}
    return poisoned(model, write_adapters(folder, adapted, 4), blocks=80, spec_method="mtp")


def images(folder: Path) -> Subject:
    """A Gemma 4 that reads images, with FP8 weights and a small cache on disk."""
    model = Path(toy.__file__).parent / "vision/gemma4-dense"
    width = json.loads((model / "config.json").read_text())["text_config"]
    modules = {"model.language_model.layers.0.mlp.up_proj": (width["intermediate_size"], width["hidden_size"])}
    return Subject(
        str(model),
        write_adapters(folder, modules, 4),
        round_requests=400,
        requests_between_orders=25,
        blocks=160,
        flags=["--quantization", "fp8", "--mm-processor-kwargs.max_soft_tokens", "70"],
        has_images=True,
        busy_flags=["--kv-cache-dir", str(folder), "--kv-cache-disk-size", "4M"],
    )


def smollm2(folder: Path) -> Subject:
    modules = {f"model.layers.{layer}.self_attn.{x}_proj": (576, 576) for layer in range(0, 30, 6) for x in "qo"}
    adapters = write_adapters(folder, modules, 0.5)
    return Subject("HuggingFaceTB/SmolLM2-135M-Instruct", adapters, 36, requests_between_orders=3, blocks=32)


SUBJECTS = {"tiny": tiny, "recurrent": recurrent, "images": images, "smollm2": smollm2}
