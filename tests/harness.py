"""Runs the binary, and talks to it as a client does, for the tests and the benchmarks.

Packages are imported where they are used, since most benchmarks run with the standard library alone.
"""

import json
import math
import os
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).resolve().parents[1]
BINARY = Path(os.environ.get("TOKENMILL_BINARY", ROOT / "target/release/tokenmill")).absolute()
# Built with CUDA, and for the lavapipe suite with Vulkan too.
FULL_BINARY = Path(os.environ.get("TOKENMILL_FULL_BINARY", BINARY.parents[1] / "debug/tokenmill")).absolute()
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VOCABULARY = 49152
SMOL_CONTEXT = 1024
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = "The small boat left the harbour and"
MESSAGES = [{"role": "user", "content": "Describe a garden."}]
# Only a test that fails waits this long.
PATIENCE = 60


def environment(extra=None):
    """Ours, without the settings that a developer's shell may have for vLLM."""
    return {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")} | (extra or {})


def run(*words):
    """For a command that ends by itself."""
    return subprocess.run(
        [BINARY, *map(str, words)],
        input="",
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=environment(),
        check=False,
    )


def failure(model, *flags, env=None):
    """The log of a server, with every feature, that must refuse to start."""
    with Server("serve", model, "--port", 0, *flags, env=env, command=[FULL_BINARY]) as server:
        assert server.exit_status() == 1 and "panicked" not in server.log, server.log
        return server.log


def until(probe, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (found := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return found


def at_once(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def chunks_of(stream):
    """The data of a whole stream, which must end with its only [DONE]."""
    *events, last = [line.removeprefix("data: ") for line in stream.decode().split("\n") if line.startswith("data: ")]
    assert last == "[DONE]"
    return [strict_json(event) for event in events]


def choices_of(chunks, index=0):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def text_of(*choices):
    """Joins choices of either route, whole or streamed."""
    return "".join(
        c["text"] if "text" in c else (c.get("delta") or c.get("message", {})).get("content") or "" for c in choices
    )


def body_for(route, fields):
    inputs: dict[str, dict] = {COMPLETIONS: {"prompt": PROMPT}, CHAT: {"messages": MESSAGES}}
    return inputs[route] | {"temperature": 0, "max_tokens": 12} | fields if route in inputs else fields


def mean_divergence(wanted: list[dict], found: list[dict]) -> float:
    """The mean KL divergence between rows of `prompt_logprobs`. The tokens that either row lacks count as one."""
    total = 0.0
    for one, other in zip(wanted, found, strict=True):
        pairs = [(one[token]["logprob"], other[token]["logprob"]) for token in one.keys() & other.keys()]
        rest = [math.log(max(1 - sum(map(math.exp, side)), 1e-7)) for side in zip(*pairs, strict=True)]
        total += sum(math.exp(p) * (p - q) for p, q in [*pairs, rest])
    return total / len(wanted)


def memory_bytes(pid: int, field: str) -> int:
    """`VmRSS` is now, `VmHWM` the peak, and `RssAnon` leaves out mapped files."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


class Server:
    """Any command, with its output in `log`. Once a server is `ready`, the other methods talk to it."""

    def __init__(self, *words, env=None, command=(BINARY,)):
        self.lines: list[str] = []
        self.log_changed, self.log_ended = threading.Event(), False
        self.process = subprocess.Popen(
            [*command, *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment(env)
        )
        self.reader = threading.Thread(target=self.read_log, args=[self.process.stdout], daemon=True)
        self.reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.exit_status()
        if "http" in vars(self):
            self.http.close()

    def read_log(self, pipe):
        with pipe:
            for line in pipe:
                self.lines.append(line.decode())
                self.log_changed.set()
        self.log_ended = True
        self.log_changed.set()

    # The first start may have a model to download.
    def ready(self, patience=600):
        self.logged("Application startup complete", patience)
        address = self.logged(r'Starting vLLM server on ([^\s"]+)')[1]
        self.socket = address.removeprefix("unix:") if address.startswith("unix:") else None
        self.url = "http://localhost" if self.socket else address
        return self

    @cached_property
    def http(self):
        import httpx

        transport = httpx.HTTPTransport(uds=self.socket, verify=False)
        return httpx.Client(base_url=self.url, transport=transport, timeout=PATIENCE, trust_env=False)

    @property
    def log(self):
        return "".join(self.lines)

    @property
    def port(self):
        return urlsplit(self.url).port

    def logged(self, pattern, patience=PATIENCE):
        """Returns as soon as the line comes, so that a benchmark can time a start."""
        deadline = time.monotonic() + patience
        while True:
            self.log_changed.clear()
            had_ended = self.log_ended
            if found := re.search(pattern, self.log, re.M):
                return found
            assert not had_ended, f"the server ended without logging {pattern!r}:\n{self.log}"
            assert time.monotonic() < deadline, f"the server never logged {pattern!r}:\n{self.log}"
            self.log_changed.wait(0.1)

    def memory_bytes(self, field: str) -> int:
        return memory_bytes(self.process.pid, field)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def exit_status(self):
        status = self.process.wait(PATIENCE)
        self.reader.join(PATIENCE)
        assert not self.reader.is_alive(), "a process that the server started has outlived it"
        return status

    def openai(self, key="unused"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)

    def anthropic(self, key="unused"):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, timeout=PATIENCE)

    def post(self, route, headers=None, **fields):
        return self.http.post(route, json=body_for(route, fields), headers=headers)

    def answer(self, route=COMPLETIONS, **fields):
        response = self.post(route, **fields)
        assert response.status_code == 200, response.text
        return strict_json(response.content)

    def choice(self, route=COMPLETIONS, **fields):
        return self.answer(route, **fields)["choices"][0]

    def text(self, route=COMPLETIONS, **fields):
        return text_of(self.choice(route, **fields))

    def ids(self, route=COMPLETIONS, **fields):
        return self.choice(route, return_token_ids=True, **fields)["token_ids"]

    def stream(self, route=COMPLETIONS, **fields):
        response = self.post(route, stream=True, **fields)
        assert response.status_code == 200, response.text
        return chunks_of(response.content)

    def refusal(self, route=COMPLETIONS, **fields):
        """The error of a request that gets 400, whether or not it asks for a stream."""
        plain, streamed = (self.post(route, stream=stream, **fields) for stream in (False, True))
        assert (plain.status_code, streamed.status_code) == (400, 400), plain.text
        assert plain.json() == streamed.json()
        return plain.json()["error"]

    def send(self, route=COMPLETIONS, **fields):
        """Sends a request and leaves it in flight. Closing the connection hangs up."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request("POST", route, json.dumps(body_for(route, fields)), {"Content-Type": "application/json"})
        return connection

    def tokenize(self, text):
        return self.answer("/tokenize", prompt=text)["tokens"]

    def samples(self):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = [s.value for s in self.samples() if s.name == f"vllm:{name}" and labels.items() <= s.labels.items()]
        return value

    def across_a_pause(self, change, **fields):
        """Calls `change` in the middle of a request. Returns its choice, and how many of its tokens came before."""
        request = self.send(return_token_ids=True, **fields)
        until(lambda: self.metric("generation_tokens_total"))
        self.answer("/pause?mode=keep&clear_cache=false")
        before = int(self.metric("generation_tokens_total"))
        change()
        self.answer("/resume")
        until(lambda: self.metric("generation_tokens_total") > before + 20)
        self.answer("/abort_requests")
        return json.load(request.getresponse())["choices"][0], before

    def wait_for(self, running, waiting):
        until(lambda: (self.metric("num_requests_running"), self.metric("num_requests_waiting")) == (running, waiting))
