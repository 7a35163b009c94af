"""Runs a GPU build on a trained model, and times a large one: python3 benchmarks/gpu.py [greedy|speed] [FLAG...]

Further flags go to the server. scripts/check-gpu builds it.
"""

import itertools
import json
import os
import re
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from adapters import write_adapter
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


def add_adapter(server: TimedServer, shape: str, overrides: dict[str, Any]) -> float:
    """The seconds until it is ready."""
    config = json.loads((RECORDINGS / "shapes" / shape / "config.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder), config | overrides)
        began = time.perf_counter()
        server.request("/v1/load_lora_adapter", lora_name="adapter", lora_path=folder).read()
        return time.perf_counter() - began


def speed(
    flags: list[str], is_small: bool = False, shape: str = PUBLISHED_SHAPE, is_adapted: bool = False
) -> dict[str, Any]:
    """Made-up weights and an FP8 cache. The default shape is that of vLLM's published run on an H100."""
    dummy = ["--load-format", "dummy", "--skip-tokenizer-init", "--kv-cache-dtype", "fp8"]
    dummy += ["--hf-overrides", json.dumps(SMALL), "--num-gpu-blocks-override", "512"] * is_small
    length, tokens, crowd = (40, 3, 9) if is_small else (PROMPT_TOKENS, OUTPUT_TOKENS, 64)
    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    with TimedServer(str(RECORDINGS / "shapes" / shape), *dummy, *flags) as server:
        report: dict[str, Any] = {"device": device_of(server), "loading": server.logged(r"Model loading took .*")[0]}
        model = {"model": "adapter"} if is_adapted else {}
        if is_adapted:
            report["adapter_seconds"] = add_adapter(server, shape, SMALL if is_small else {})

        def milliseconds_a_token(prompts: list[list[int]]) -> float:
            requests = [server.token_times(prompt, tokens, **SAMPLING, **model) for prompt in prompts]
            streams = at_once([partial(list, request) for request in requests])
            return 1000 * statistics.median(b - a for times in streams for a, b in itertools.pairwise(times))

        # These also leave the prompts in the cache, so that the streams below start together.
        prompts = [random_prompt(length) for _ in range(8)]
        first_token = statistics.median(server.time(prompt, 1, **model) for prompt in prompts)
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
