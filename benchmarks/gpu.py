"""Runs a GPU build on a trained model, and times a large one: python3 benchmarks/gpu.py [greedy|speed] [FLAG...]

Further flags go to the server. scripts/check-gpu builds it.
"""

import itertools
import json
import os
import random
import re
import statistics
import struct
import sys
from functools import partial
from pathlib import Path
from typing import Any

from support import ROOT, TimedServer, at_once, random_prompt

RECORDINGS = ROOT / "crates/engine/tests"
# Rounding may put two tokens in either order if their logprobs are this close.
NEAR_TIE = 0.02
PROMPT_TOKENS = int(os.environ.get("PROMPT_TOKENS", 10_000))
OUTPUT_TOKENS = 256
# As in vLLM's published run.
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
PUBLISHED_SHAPE = "qwen2.5-32b-fp8"
PUBLISHED = {"first_token_seconds": 1.3, "milliseconds_a_token": {1: 16.7, 8: 23.5}}
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 30_000}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def device_of(server: TimedServer) -> str:
    if not (found := re.search(r"Using \w+:.*", server.log)):
        raise SystemExit(
            "the server runs on the CPU: this needs a build with the feature `cuda` or `gpu`, and a --device"
        )
    return found[0]


def greedy(flags: list[str]) -> None:
    """Greedy tokens and logprobs against Transformers' in float32."""
    recording = json.loads((RECORDINGS / "references/smollm2-135m.json").read_text())
    errors: list[float] = []
    with TimedServer(recording["model"], *flags) as server:
        print(device_of(server))
        for case in recording["cases"]:
            prompt, expected = case["prompt"], case["greedy"]
            drawn = server.complete(prompt, len(expected), return_token_ids=True)["token_ids"]
            rows = server.complete(prompt + expected, 1, prompt_logprobs=1)["prompt_logprobs"][1:]
            found = [row[str(token)]["logprob"] for row, token in zip(rows, (prompt + expected)[1:], strict=True)]
            errors += [abs(own - recorded) for own, recorded in zip(found, case["logprobs"], strict=True)]
            agreed = next((at for at, token in enumerate(expected) if drawn[at] != token), len(expected))
            print(f"{agreed} of {len(expected)} greedy tokens are the same")
            at = len(prompt) - 1 + agreed
            if agreed < len(expected) and rows[at].get(str(drawn[agreed]), {}).get("logprob", 9) - found[at] > NEAR_TIE:
                raise SystemExit("the next differs, and is no near tie")
    mean, p99 = statistics.mean(errors), statistics.quantiles(errors, n=100)[98]
    print(f"logprob error over {len(errors)} positions: mean {mean:.4f}, p99 {p99:.4f}")
    if mean > 0.005 or p99 > 0.05:
        raise SystemExit("the limits are 0.005 and 0.05")


def write_adapter(folder: Path, config: dict[str, Any], rank: int = 16) -> None:
    """For every linear layer of a Qwen shape's attention and MLPs or experts. All matrices share one run of values."""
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


def speed(flags: list[str], is_small: bool = False, shape: str = PUBLISHED_SHAPE) -> dict[str, Any]:
    """Made-up weights and an FP8 cache. The default shape is that of vLLM's published run on an H100."""
    dummy = ["--load-format", "dummy", "--skip-tokenizer-init", "--kv-cache-dtype", "fp8"]
    dummy += ["--hf-overrides", json.dumps(SMALL), "--num-gpu-blocks-override", "512"] * is_small
    length, tokens, crowd = (40, 3, 9) if is_small else (PROMPT_TOKENS, OUTPUT_TOKENS, 64)
    with TimedServer(str(RECORDINGS / "shapes" / shape), *dummy, *flags) as server:
        report: dict[str, Any] = {"device": device_of(server), "loading": server.logged(r"Model loading took .*")[0]}

        def milliseconds_a_token(prompts: list[list[int]]) -> float:
            streams = at_once([partial(list, server.token_times(prompt, tokens, **SAMPLING)) for prompt in prompts])
            return 1000 * statistics.median(b - a for times in streams for a, b in itertools.pairwise(times))

        # These also leave the prompts in the cache, so that the streams below start together.
        prompts = [random_prompt(length) for _ in range(8)]
        first_token = statistics.median(server.time(prompt, 1) for prompt in prompts)
        gaps = {users: milliseconds_a_token((prompts * 8)[:users]) for users in (1, 8, crowd)}
    report |= {"prompt_tokens": length, "first_token_seconds": first_token, "milliseconds_a_token": gaps}
    return report | ({"vllm_published": PUBLISHED} if shape == PUBLISHED_SHAPE else {})


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["greedy", *flags]:
            greedy(flags)
        case ["speed", *flags]:
            print(json.dumps(speed(flags), indent=2))
        case _:
            sys.exit(__doc__)
