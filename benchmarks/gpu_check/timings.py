"""The stages that measure the card, our kernels beside PyTorch's, and the server."""

import json
import subprocess
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import gpu

from .stage import PROGRAMS, Report, Run

# Operands take turns until they are this large together, so that none stays in the L2 cache.
ROTATED_BYTES = 256 << 20
FP8 = torch.float8_e4m3fn
FOUR_BIT_SHAPES = ["qwen3-30b-a3b-w4a16", "qwen3.5-4b-w4a16", "gpt-oss-20b-mxfp4", "gemma4-e4b-w4a16"]


def seconds(run: Run, calls: list[Callable[[], Any]]) -> float:
    """Of one call. On a card they replay from a graph, as ours do."""

    def all_calls() -> None:
        for call in calls:
            call()

    replay, wait = all_calls, lambda: None
    all_calls()
    if not run.is_rehearsal:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            all_calls()
        replay, wait = graph.replay, torch.cuda.synchronize
    replay()
    wait()
    began = time.perf_counter()
    for _ in range(10):
        replay()
    wait()
    return (time.perf_counter() - began) / 10 / len(calls)


def random(run: Run, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=run.torch_device, dtype=torch.bfloat16)


def copies(run: Run, size: int) -> range:
    return range(1 if run.is_rehearsal else 1 + ROTATED_BYTES // size)


def product_seconds(run: Run, rows: int, outputs: int, inputs: int, is_fp8: bool) -> float:
    x = random(run, rows, inputs)
    weights = [random(run, outputs, inputs) for _ in copies(run, outputs * inputs)]
    if not is_fp8:
        return seconds(run, [partial(torch.matmul, x, each.T) for each in weights])
    one = torch.ones((), device=run.torch_device)
    scaled = partial(torch._scaled_mm, x.to(FP8), scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    return seconds(run, [partial(scaled, each.to(FP8).T) for each in weights])


def attention_seconds(run: Run, case: Report) -> float:
    """On a bfloat16 cache without pages."""
    is_prefill = case["phase"] == "prefill"
    queries = random(run, case["users"], case["query_heads"], case["context"] if is_prefill else 1, case["head_size"])
    shape = (2, case["users"], case["kv_heads"], case["context"], case["head_size"])
    attend = partial(torch.nn.functional.scaled_dot_product_attention, queries, is_causal=is_prefill, enable_gqa=True)
    return seconds(run, [partial(attend, *random(run, *shape)) for _ in copies(run, case["bytes"])])


def bandwidth(run: Run) -> float:
    """Bytes read and written a second. A kernel moves them, since a graph's plain copy is a fifth slower."""
    source = random(run, 1 << (16 if run.is_rehearsal else 30))
    return 2 * source.nbytes / seconds(run, [partial(torch.neg, source, out=torch.empty_like(source))])


def card(run: Run) -> bool:
    size = 128 if run.is_rehearsal else 8192
    run.report |= {"torch": torch.__version__, "bytes_a_second": bandwidth(run)}
    for name in "bf16", "fp8":
        run.report[f"{name}_flops"] = 2 * size**3 / product_seconds(run, size, size, size, name == "fp8")
    query = "--query-gpu=name,driver_version,memory.total,power.limit,clocks.max.sm"
    return run.is_rehearsal or run.command("nvidia-smi", "nvidia-smi", query, "--format=csv")


def timings(run: Run) -> bool:
    """At few rows the goal is 0.85 of the bandwidth, and at many 0.8 of PyTorch's speed."""
    limit = bandwidth(run)
    theirs: dict[tuple[Any, ...], float] = {}
    for kernels, filters in {"default": [], "fp8": ["only=fp8"], "portable": ["only=fp8,attention"]}.items():
        words = [str(PROGRAMS / "measure"), "timings", kernels, *filters, *["small"] * run.is_rehearsal]
        ended = subprocess.run(words, capture_output=True, text=True, check=False)
        ours = run.report[kernels] = json.loads(ended.stdout) if ended.returncode == 0 else {"error": ended.stderr}
        for case in ours.get("products", []):
            key = (case["rows"], case["outputs"], case["inputs"], case["weights"] == "fp8")
            case["torch_seconds"] = theirs[key] = theirs.get(key) or product_seconds(run, *key)
        for case in ours.get("attention", []):
            case["torch_seconds"] = attention_seconds(run, case)
        for case in ours.get("products", []) + ours.get("attention", []):
            case["of_bandwidth"] = round(case["bytes"] / case["seconds"] / limit, 3)
            case["of_torch"] = round(case["torch_seconds"] / case["seconds"], 3)
    products = [case for ours in run.report.values() for case in ours.get("products", [])]
    return "error" not in run.report["default"] and all(case["same_bits"] for case in products)


def serving(run: Run) -> bool:
    for name, flags in {"default": [], "fp8_activations": ["--fp8-activations"]}.items():
        run.report[name] = gpu.speed(["--device", "cuda", *flags, *run.server_flags], is_small=run.is_rehearsal)
    flags = ["--device", "cuda", *run.server_flags]
    for shape in [] if run.is_rehearsal else FOUR_BIT_SHAPES:
        run.report[shape] = gpu.speed(flags, shape=shape)
    adapted = gpu.PUBLISHED_SHAPE if run.is_rehearsal else FOUR_BIT_SHAPES[0]
    run.report["adapter"] = gpu.speed(flags, run.is_rehearsal, adapted, is_adapted=True)
    return True
