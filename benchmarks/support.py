"""Gives the benchmarks the tests' harness and toy models, and adds timing."""

import http.client
import json
import os
import random
import sys
import time
from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import tensors
import toy
import whispers
from harness import BINARY, COMPLETIONS, ROOT, Server, at_once, mean_divergence

__all__ = ["BINARY", "ROOT", "TimedServer", "at_once", "mean_divergence", "random_prompt", "tensors", "toy", "whispers"]


def random_prompt(length: int) -> list[int]:
    """New each time, so that no cache has it."""
    return [random.randrange(1000, 30000) for _ in range(length)]


class TimedServer(Server):
    """A ready server. Its requests have no timeout and no pool of connections, which would be measured too."""

    def __init__(self, *words: str, cores: Sequence[int] = (), metrics: bool = False) -> None:
        flags = ["--port", "0", "--disable-uvicorn-access-log", *words, *([] if metrics else ["--disable-log-stats"])]
        pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))] if cores else []
        self.launched = time.perf_counter()
        super().__init__("serve", *flags, env=dict(os.environ), command=[*pinned, BINARY])
        self.ready(patience=inf)

    def request(self, route: str, **body: Any) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(response.read().decode())
        return response

    def generate(self, prompt: str | list[int], tokens: int, **fields: Any) -> http.client.HTTPResponse:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, **fields}
        return self.request(COMPLETIONS, **body)

    def complete(self, prompt: str | list[int], tokens: int, **fields: Any) -> Any:
        return json.load(self.generate(prompt, tokens, **fields))["choices"][0]

    def time(self, prompt: str | list[int], tokens: int, **fields: Any) -> float:
        began = time.perf_counter()
        self.complete(prompt, tokens, **fields)
        return time.perf_counter() - began

    def token_times(self, prompt: str | list[int], tokens: int, **fields: Any) -> Iterator[float]:
        with self.generate(prompt, tokens, stream=True, **fields) as response:
            yield from (time.perf_counter() for line in response if line.startswith(b"data: {"))
