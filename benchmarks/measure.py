"""Measures a release build over HTTP. Run it on a quiet machine: python3 benchmarks/measure.py NAME [FLAG...]

Further flags go to the server.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from adapters import SMOLLM2_135M, write_adapter
from support import ROOT, TimedServer, mean_divergence, random_prompt

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
GIB = 1 << 30
# What one token reads of each shape's weights: all but an untied embedding and the experts that it does not choose.
SHARE_READ = {"qwen3-0.6b": 1.0, "gemma3-1b": 1.0, "qwen2.5-7b-fp8": 0.878, "qwen3-30b-a3b-w4a16": 0.122}


def stall(flags: list[str]) -> None:
    """The gaps between 8 streams' tokens while a 6,000-token prompt is computed."""
    done = threading.Event()

    def stream(server: TimedServer) -> list[float]:
        return list(itertools.takewhile(lambda _: not done.is_set(), server.token_times(random_prompt(32), 4000)))

    with TimedServer(MODEL, *flags) as server, ThreadPoolExecutor(8) as pool:
        streams = [pool.submit(stream, server) for _ in range(8)]
        time.sleep(2)
        began = time.perf_counter()
        ended = began + server.time(random_prompt(6000), 1)
        time.sleep(1)
        done.set()
        pairs = [pair for times in streams for pair in itertools.pairwise(times.result())]
    for label, (start, end) in {"before it": (0.0, began), "during it": (began, ended)}.items():
        gaps = [1000 * (later - earlier) for earlier, later in pairs if start < later <= end]
        cuts = statistics.quantiles(gaps, n=100, method="inclusive")
        print(f"{label}: p50 {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms, longest {max(gaps):.0f} ms")


def neighbour(flags: list[str]) -> None:
    """The slowdown beside one busy process, and the slowdown that its share of the cores accounts for."""
    cores = len(os.sched_getaffinity(0))
    with TimedServer(MODEL, *flags) as server:
        for label, length, tokens in [("decode", 32, 256), ("prefill", 2048, 1)]:
            slowdowns, expected = [], []
            for _ in range(5):
                alone = server.time(random_prompt(length), tokens)
                busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                beside = server.time(random_prompt(length), tokens)
                busy.kill()
                used = os.wait4(busy.pid, 0)[2]
                slowdowns.append(beside / alone)
                expected.append(cores / (cores - (used.ru_utime + used.ru_stime) / beside))
            print(
                f"{label}: {statistics.median(slowdowns):.2f}x as long; its share is {statistics.median(expected):.2f}x"
            )


def shapes(flags: list[str]) -> None:
    """Made-up weights in the shapes of large models: peak memory, and the rate at which decoding reads them."""
    for name, share in SHARE_READ.items():
        dummy = ["--load-format", "dummy", "--skip-tokenizer-init", "--max-model-len", "2048"]
        with TimedServer(str(ROOT / "crates/engine/tests/shapes" / name), *dummy, *flags) as server:
            weights, peak = float(server.logged(r"took (\S+) GiB")[1]) * GIB, server.memory_bytes("VmHWM")
            gaps = [later - earlier for earlier, later in itertools.pairwise(server.token_times(random_prompt(8), 32))]
            gap, prefill = statistics.median(gaps), 256 / server.time(random_prompt(256), 1)
            print(
                f"{name}: weights {weights / 1e9:.2f} GB, peak {peak / weights:.2f}x; decode {1 / gap:.1f} tokens/s, "
                f"{weights * share / gap / 1e9:.1f} GB/s; prefill {prefill:.0f} tokens/s"
            )


def long_prompt(flags: list[str]) -> None:
    """Peak memory beyond the weights, as the prompt grows to 32,000 tokens."""
    model = str(ROOT / "crates/engine/tests/shapes/qwen3-0.6b")
    # Every layer takes the same, so a few show the growth.
    dummy = ["--load-format", "dummy", "--skip-tokenizer-init", "--hf-overrides.num_hidden_layers", "4"]
    for length in (4000, 8000, 16000, 32000):
        with TimedServer(model, *dummy, *flags) as server:
            before, seconds = server.memory_bytes("VmHWM"), server.time(random_prompt(length), 1)
            print(f"{length} tokens: {(server.memory_bytes('VmHWM') - before) / 1e6:.0f} MB more, {seconds:.1f} s")


def speculation(flags: list[str]) -> None:
    """Plain decoding against the given flags, or against n-gram drafts, on an edit and on free writing."""
    source = (ROOT / "benchmarks/texts/edit.txt").read_text().removesuffix("\n")
    tasks = {
        "edit": (
            f"Rename `Server` to `Target` in this file.\n```python\n{source}\n```",
            f"```python\n{source[:12]}",
            0.0,
        ),
        "story": ("Write a story about a lighthouse.", "", 0.8),
    }
    with TimedServer(MODEL) as plain, TimedServer(MODEL, *(flags or ["--spec-method", "ngram"])) as drafting:
        for name, (request, start, temperature) in tasks.items():
            prompt = f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{start}"
            seconds: dict[TimedServer, list[float]] = {plain: [], drafting: []}
            texts = set()
            for server in [plain, drafting] * 3:
                began = time.perf_counter()
                texts.add(server.complete(prompt, 192, temperature=temperature, seed=1, cache_salt=str(began))["text"])
                seconds[server].append(time.perf_counter() - began)
            gain = statistics.median(seconds[plain]) / statistics.median(seconds[drafting])
            print(f"{name}: {gain:.2f}x as fast, {'the same text' if len(texts) == 1 else 'DIFFERENT TEXT'}")


def divergence(flags: list[str]) -> None:
    """The KL divergence from ORIGINAL (by default MODEL) in float32, over the later half of each 512 tokens of TEXT."""
    text = Path(os.environ.get("TEXT", ROOT / "docs/reference/vllm-differences.md")).read_text()
    wide = ["--max-logprobs", "1000"]
    original = os.environ.get("ORIGINAL", MODEL)
    with TimedServer(original, "--dtype", "float32", *wide) as exact, TimedServer(MODEL, *flags, *wide) as tested:
        tokens = exact.complete(text[:12000], 0, return_token_ids=True)["prompt_token_ids"]
        prompts = [tokens[start : start + 512] for start in range(0, 2048, 512)]
        wanted, found = (
            [row for own in prompts for row in server.complete(own, 0, prompt_logprobs=1000)["prompt_logprobs"][257:]]
            for server in (exact, tested)
        )
    print(f"mean KL divergence {mean_divergence(wanted, found):.6f} over {len(found)} positions")


def lora(flags: list[str]) -> None:
    """How soon a rank-16 adapter is ready, and what 8 of them cost across 32 sequences. For SmolLM2-135M only."""
    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    names = [f"adapter-{index}" for index in range(8)]
    with tempfile.TemporaryDirectory() as folder, TimedServer(MODEL, *flags) as server, ThreadPoolExecutor(32) as pool:
        loads = []
        for name in names:
            write_adapter(Path(folder), SMOLLM2_135M)
            began = time.perf_counter()
            server.request("/v1/load_lora_adapter", lora_name=name, lora_path=folder).read()
            loads.append(1000 * (time.perf_counter() - began))
        print(f"ready after {statistics.median(loads):.0f} ms (median of 8; the longest {max(loads):.0f} ms)")

        def crowd(models: list[str]) -> float:
            began = time.perf_counter()
            list(pool.map(lambda model: server.complete(random_prompt(32), 64, model=model), models))
            return time.perf_counter() - began

        ratios = sorted(crowd(names * 4) / crowd([MODEL] * 32) for _ in range(7))
        print(f"8 adapters take {ratios[3]:.2f}x as long as the base (median of 7; {ratios[0]:.2f} to {ratios[6]:.2f})")


def large_adapter(flags: list[str]) -> None:
    """How soon a rank-16 adapter on all of Qwen3-30B-A3B's experts is ready, and the memory that it takes."""
    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    shape = ROOT / "crates/engine/tests/shapes/qwen3-30b-a3b-w4a16"
    dummy = ["--load-format", "dummy", "--skip-tokenizer-init", "--max-model-len", "512"]
    small_cache = ["--kv-cache-memory-bytes", "100M"]
    with tempfile.TemporaryDirectory() as folder, TimedServer(str(shape), *dummy, *small_cache, *flags) as server:
        write_adapter(Path(folder), json.loads((shape / "config.json").read_text()))
        before, loads = server.memory_bytes("VmRSS"), []
        for _ in range(5):
            began = time.perf_counter()
            server.request("/v1/load_lora_adapter", lora_name="large", lora_path=folder).read()
            loads.append(time.perf_counter() - began)
            server.request("/v1/unload_lora_adapter", lora_name="large").read()
        print(f"ready after {statistics.median(loads):.2f} s (median of 5; the longest {max(loads):.2f} s)")
        print(f"memory peaks {(server.memory_bytes('VmHWM') - before) / 1e9:.2f} GB above the model's")


def scoring(flags: list[str]) -> None:
    """Prompt logprobs: 8 identical prompts against one, and the memory that they add at 32,000 tokens."""
    with TimedServer(MODEL, *flags) as server, ThreadPoolExecutor(8) as pool:

        def score(copies: int) -> float:
            began, prompts = time.perf_counter(), [random_prompt(1024)] * copies
            list(pool.map(lambda prompt: server.complete(prompt, 1, prompt_logprobs=0), prompts))
            return time.perf_counter() - began

        print(f"8 prompts take {statistics.median(score(8) / score(1) for _ in range(3)):.2f}x as long as one")
    # Logits take memory by the vocabulary, so a narrow model with the whole of it shows as much.
    narrow = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    dummy = ["--load-format", "dummy", "--skip-tokenizer-init", "--hf-overrides", json.dumps(narrow)]
    for label, count in [("without", None), ("with", 0)]:
        with TimedServer(str(ROOT / "crates/engine/tests/shapes/qwen3-0.6b"), *dummy, *flags) as server:
            before = server.memory_bytes("VmHWM")
            server.complete(random_prompt(32000), 1, prompt_logprobs=count)
            print(f"32,000 tokens {label} prompt logprobs: {(server.memory_bytes('VmHWM') - before) / 1e6:.0f} MB more")


MEASUREMENTS: list[Callable[[list[str]], None]] = [
    stall,
    neighbour,
    shapes,
    long_prompt,
    speculation,
    divergence,
    lora,
    large_adapter,
    scoring,
]

if __name__ == "__main__":
    chosen = [each for each in MEASUREMENTS if sys.argv[1:2] == [each.__name__]]
    if not chosen:
        raise SystemExit("\n".join([__doc__, *(f"{each.__name__:<12} {each.__doc__}" for each in MEASUREMENTS)]))
    chosen[0](sys.argv[2:])
