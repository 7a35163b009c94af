"""The server's processor time for each thing that has a limit, at its usual size and at ten times that.

The models are made up and tiny, so that what is measured is the request's own cost. Arguments pick rows by a word.
"""

import http.client
import itertools
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from support import TimedServer, toy, whispers

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
# It does all but run the model, whose attention grows with the square of a prompt's length.
RENDER = f"{CHAT}/render"
SENTENCE = "The small boat left the harbour at 6, and the gulls followed it. "
LETTER_A = "81"
# A size is repeated until it has taken this long.
LEAST_SECONDS = 0.3

Work = Callable[[int], object]
fresh = itertools.count()


def children(pid: int) -> Iterator[int]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_text().rsplit(")", 1)[1].split()[1]) == pid:
                yield int(stat.parent.name)


def processor_seconds(pid: int) -> float:
    """With its children's, those that have ended too."""
    ended = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[13:15]
    own = time.clock_gettime(~pid << 3 | 2) + sum(map(int, ended)) / os.sysconf("SC_CLK_TCK")
    return own + sum(map(processor_seconds, children(pid)))


def cost(server: TimedServer, work: Work, size: int) -> float:
    work(size)
    began, runs = processor_seconds(server.process.pid), 0
    while (spent := processor_seconds(server.process.pid) - began) < LEAST_SECONDS or runs < 2:
        work(size)
        runs += 1
    return spent / runs


def words(count: int) -> list[str]:
    """New each time, so that a grammar of them has not passed the sandbox before."""
    salt = next(fresh)
    return [f"w{salt}_{at}" for at in range(count)]


def record(count: int) -> dict[str, Any]:
    properties = {word: {"type": "integer"} for word in words(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def nested(depth: int) -> dict[str, Any]:
    return {"type": "object", "properties": {"a": nested(depth - 1) if depth else {}}, "required": ["a"]}


def linked(count: int) -> dict[str, Any]:
    names = words(count + 1)
    links = {name: {"type": "array", "items": {"$ref": f"#/$defs/{to}"}} for name, to in itertools.pairwise(names)}
    return {"$defs": links | {names[-1]: {"type": "integer"}}, "$ref": f"#/$defs/{names[0]}"}


def rules(count: int) -> str:
    names = ["start", *words(count)]
    return "".join(f'{name}: "{to}" | "(" {to} ")"\n' for name, to in itertools.pairwise(names)) + f'{names[-1]}: "a"'


def tools(count: int) -> list[dict[str, Any]]:
    return [{"type": "function", "function": {"name": name, "parameters": record(5)}} for name in words(count)]


def turns(count: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": SENTENCE}] * count


def generator_rows(server: TimedServer) -> Iterator[tuple[str, int, Work]]:
    def post(route: str, **body: Any) -> Any:
        return json.loads(server.request(route, **body).read())

    def complete(**fields: Any) -> Any:
        return post(COMPLETIONS, **{"prompt": "a", "max_tokens": 1, "ignore_eos": True, "seed": 1} | fields)

    def repeat_a(**fields: Any) -> Any:
        return complete(max_tokens=200, temperature=0, logit_bias={LETTER_A: 100}, **fields)

    def ask_while_idle(count: int) -> None:
        with ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            complete()

    def sample(count: int) -> None:
        asked = {"prompt": {"chunks": [{"tokens": [1]}]}, "sampling_params": {"max_tokens": 1}}
        for future in [post("/api/v1/asample", **asked) for _ in range(count)]:
            post("/api/v1/retrieve_future", request_id=future["request_id"])

    yield "Kilobytes of text", 300, lambda n: post("/tokenize", prompt=SENTENCE * (n * 1000 // len(SENTENCE)))
    yield "Token ids in a body", 100_000, lambda n: complete(prompt=[1234] * n, truncate_prompt_tokens=1)
    yield "Objects in a body", 10_000, lambda n: complete(metadata=[{"a": 1}] * n)
    yield "Levels of JSON", 12, lambda n: complete(metadata=[json.loads("[" * n + "]" * n)] * 100)
    yield "`n`", 16, lambda n: complete(n=n, max_tokens=8)
    yield "Prompts", 100, lambda n: complete(prompt=words(n))
    yield "Stop strings of 100 bytes", 6, lambda n: repeat_a(stop=["a" * 90 + word for word in words(n)])
    yield "Bytes in 64 stop strings", 100, lambda n: repeat_a(stop=["a" * n + word for word in words(64)])
    yield "`bad_words`", 100, lambda n: repeat_a(bad_words=words(n))
    yield "`logit_bias`", 3000, lambda n: complete(max_tokens=50, logit_bias=dict.fromkeys(map(str, range(n)), 1))
    yield "`stop_token_ids`", 1000, lambda n: repeat_a(stop_token_ids=list(range(1000, 1000 + n)))
    yield "Logprobs for a token", 20, lambda n: repeat_a(logprobs=n)
    yield "Echoes of 2,000 scores", 8, lambda n: complete(prompt=[9] * 100, n=n, echo=True, logprobs=19)
    yield "Messages", 100, lambda n: post(RENDER, messages=turns(n))
    yield "Messages, with a request's template", 100, lambda n: post(RENDER, messages=turns(n), chat_template=toy.TURNS)
    yield "Tools under a grammar", 20, lambda n: post(CHAT, **with_tools(n))
    yield "A schema's properties", 50, lambda n: complete(guided_json=record(n))
    yield "A schema's levels", 5, lambda n: complete(guided_json=nested(n))
    yield "A schema's chained `$ref`s", 20, lambda n: complete(guided_json=linked(n))
    yield "Choices", 200, lambda n: complete(guided_choice=words(n))
    yield "A regular expression's parts", 20, lambda n: complete(guided_regex=r"\w+\s?".join(words(n)))
    yield "A grammar's rules", 100, lambda n: complete(guided_grammar=rules(n))
    yield "Idle connections", 500, ask_while_idle
    yield "Stored responses", 100, lambda n: [post("/v1/responses", input="a", max_output_tokens=1) for _ in range(n)]
    yield "Futures", 100, sample


def with_tools(count: int) -> dict[str, Any]:
    short = {"max_tokens": 1, "truncate_prompt_tokens": 1}
    return {"messages": turns(1), "tools": tools(count), "tool_choice": "required"} | short


def transcribe(server: TimedServer, seconds: int) -> None:
    head = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    body, kind = head + whispers.silence(seconds) + b"\r\n--cut--\r\n", "multipart/form-data; boundary=cut"
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/audio/transcriptions", body, {"Content-Type": kind})
    if (response := connection.getresponse()).status != 200:
        raise SystemExit(response.read().decode())


def report(server: TimedServer, name: str, usual: int, work: Work) -> None:
    if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
        small, large = (cost(server, work, size) * 1000 for size in (usual, 10 * usual))
        print(f"| {name} | {usual:,} | {small:.1f} | {large:.1f} | {large / small:.1f} |", flush=True)


def main(folder: Path) -> None:
    os.environ["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"
    flags = [toy.write(folder / "toy", vocab_size=49152), "--tokenizer", TOKENIZER, "--load-format", "dummy"]
    flags += ["--threads", 1, "--max-model-len", "64k", "--max-logprobs", -1, "--enable-tinker", "--state-dir", folder]
    flags += ["--chat-template", toy.template("hermes"), "--trust-request-chat-template"]
    print("| What | Usual size | ms | ms at ten times | Ratio |\n|---|---|---|---|---|")
    with TimedServer(*map(str, flags)) as server:
        for row in generator_rows(server):
            report(server, *row)
    with TimedServer(*map(str, whispers.small(folder / "whisper"))) as whisper:
        report(whisper, "Seconds of audio", 30, lambda seconds: transcribe(whisper, seconds))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
