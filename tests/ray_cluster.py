"""What `test_ray.py` does inside its own network: it drives a Ray cluster, and writes what it saw to report.json."""

import json
import os
import re
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import ray
from ray import serve
from tokenmill.ray_serve import build

import toy
from harness import CHAT, COMPLETIONS, PATIENCE, at_once, body_for, chunks_of, until

FOLDER = Path(sys.argv[1])
REQUESTS = json.loads((FOLDER / "requests.json").read_text())
http = httpx.Client(base_url="http://127.0.0.1:8000/llm", timeout=PATIENCE, trust_env=False)


def choices():
    calls = [lambda body=body: http.post(COMPLETIONS, json=body_for(COMPLETIONS, body)) for body in REQUESTS]
    return [response.raise_for_status().json()["choices"] for response in at_once(calls)]


def servers():
    """The process of each replica's server."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * ("tokenmill._server_process" in process.cmdline())
    return found


def ask(server, path):
    folder = Path(server.cmdline()[-1]).parent
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(folder / "socket")), timeout=PATIENCE) as client:
        return client.get(f"http://localhost{path}")


def load():
    return sum(ask(server, "/load").json()["server_load"] for server in servers())


def has_generated(server):
    (tokens,) = re.findall(r"^vllm:generation_tokens_total\S* (\S+)$", ask(server, "/metrics").text, re.M)
    return float(tokens) > 0


def until_both_serve(instead_of=None):
    def both_serve():
        with suppress(httpx.HTTPError, psutil.Error):
            both = servers()
            return len(both) == 2 and instead_of not in both and choices() and all(map(has_generated, both))

    until(both_serve, 3 * PATIENCE)


def replicas(model):
    flags = {"served_model_name": "toy", "num_replicas": "2"}
    serve.run(build({"model": model} | flags), route_prefix="/llm")
    until_both_serve()
    report = {"choices": choices(), "replicas": [server.ppid() for server in servers()]}
    report["stream"] = chunks_of(http.post(CHAT, json=body_for(CHAT, {"stream": True})).content)
    refusal = http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": -1})
    report["refusal"] = refusal.status_code, refusal.json()

    with http.stream("POST", COMPLETIONS, json={"prompt": "a", "stream": True} | toy.ENDLESS) as response:
        lines = response.iter_lines()
        report["first_line"], report["load"] = next(lines), load()
    until(lambda: load() == 0)
    # The test saves this process's log once both replicas' statistics are in it.
    print("Both replicas have served.", flush=True)
    while not (FOLDER / "ray.log").exists():
        choices()

    victim = servers()[0]
    os.kill(victim.ppid(), signal.SIGKILL)
    until_both_serve(instead_of=victim)
    report["choices_after_a_kill"] = choices()
    serve.delete("default")
    until(lambda: not servers())
    return report


if __name__ == "__main__":
    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
    (FOLDER / "report.json").write_text(json.dumps(replicas(str(FOLDER / "toy"))))
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
