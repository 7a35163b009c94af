"""The CPU back end on all of a host's cores, beside Transformers, which is the only peer that a borrowed host has."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from support import TimedServer, at_once, random_prompt

from .stage import Run

SMOLLM2_1_7B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
# Users, and tokens in and out.
WORKLOADS = {"decode": (1, 32, 32), "prefill": (1, 1024, 1), "crowd": (32, 16, 16)}


def seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def ours(server: TimedServer, users: int, length: int, tokens: int) -> None:
    at_once([partial(server.complete, random_prompt(length), tokens) for _ in range(users)])


def theirs(model: Any, users: int, length: int, tokens: int) -> None:
    model.generate(torch.randint(1000, 30_000, (users, length)), min_new_tokens=tokens, max_new_tokens=tokens)


def cpu(run: Run) -> bool:
    """Seconds for each workload. The quarter of the cores shows how it scales, and AVX-512 alone what AMX gains."""
    cores = len(os.sched_getaffinity(0))
    sizes = SMALL if run.is_rehearsal else SMOLLM2_1_7B
    config = transformers.LlamaConfig(
        **sizes, vocab_size=49_152, max_position_embeddings=8192, tie_word_embeddings=True
    )
    run.command("lscpu", "lscpu")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config.to_dict() | {"dtype": "bfloat16"}))
        variants = [(cores, []), (cores, ["--quantization=int8"]), (max(cores // 4, 1), [])]
        variants += [(cores, ["--isa=avx512-vnni"])] * ("amx_int8" in Path("/proc/cpuinfo").read_text())
        answers = []
        for threads, flags in variants:
            words = ["--device=cpu", "--load-format=dummy", "--skip-tokenizer-init", f"--threads={threads}", *flags]
            with TimedServer(folder, *words) as server:
                report = run.report[" ".join(words[3:])] = {"isa": server.logged(r"isa=([\w-]+)")[1]}
                if "--quantization=int8" not in flags:
                    answers.append(server.complete(list(range(200)), 3, logprobs=2)["logprobs"])
                for name, load in WORKLOADS.items():
                    report[name] = statistics.median(seconds(partial(ours, server, *load)) for _ in range(3))
    is_same = run.report["same_bits"] = all(answer == answers[0] for answer in answers)

    torch.set_num_threads(cores)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    theirs(model, 1, 8, 2)
    report = run.report["transformers"] = {}
    for name, load in WORKLOADS.items():
        report[name] = seconds(partial(theirs, model, *load))
    return is_same
