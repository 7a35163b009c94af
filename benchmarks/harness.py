"""Starts the server and talks to it, with the standard library alone."""

import http.client
import json
import os
import random
import re
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("TOKENMILL_BINARY", str(ROOT / "target/release/tokenmill"))


def random_prompt(length: int) -> list[int]:
    """New each time, so that no cache has it."""
    return [random.randrange(1000, 30000) for _ in range(length)]


class Server:
    def __init__(self, *words: str, cores: Sequence[int] = (), metrics: bool = False) -> None:
        self.launched = time.perf_counter()
        command = [BINARY, "serve", "--port", "0", "--disable-uvicorn-access-log", *words]
        command += [] if metrics else ["--disable-log-stats"]
        if cores:
            command = ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.log = ""
        self.later_lines: list[str] = []
        for line in self.process.stdout or []:
            self.log += line
            if "startup complete" in line:
                self.port = int(self.logged(r"server on http://\S+:(\d+)"))
                # A full pipe would stop the server.
                threading.Thread(target=self.later_lines.extend, args=[self.process.stdout], daemon=True).start()
                return
        raise SystemExit(f"the server did not start:\n{self.log}")

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def logged(self, pattern: str) -> str:
        return str(re.findall(pattern, self.log)[0])

    def memory_bytes(self, field: str) -> int:
        """`VmRSS` is now, and `VmHWM` the peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def post(self, route: str, **body: Any) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(response.read().decode())
        return response

    def _post(self, prompt: str | list[int], tokens: int, **fields: Any) -> http.client.HTTPResponse:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, **fields}
        return self.post("/v1/completions", **body)

    def complete(self, prompt: str | list[int], tokens: int, **fields: Any) -> Any:
        return json.load(self._post(prompt, tokens, **fields))["choices"][0]

    def time(self, prompt: str | list[int], tokens: int, **fields: Any) -> float:
        began = time.perf_counter()
        self.complete(prompt, tokens, **fields)
        return time.perf_counter() - began

    def token_times(self, prompt: str | list[int], tokens: int, **fields: Any) -> Iterator[float]:
        with self._post(prompt, tokens, stream=True, **fields) as response:
            yield from (time.perf_counter() for line in response if line.startswith(b"data: {"))
