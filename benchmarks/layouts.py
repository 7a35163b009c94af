"""Times the ways of using two cores. Run it on a quiet machine, with vllm-router and Open MPI installed:

python3 benchmarks/layouts.py MODEL [ROUNDS]
"""

import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

from support import TimedServer, random_prompt

CORES = sorted(os.sched_getaffinity(0))[:2]
FLAGS = ["--max-model-len", "4096", "--kv-cache-memory-bytes", "2G"]
# Users, and the tokens of each one's prompt and answer.
WORKLOADS = {"1 user": (1, 32, 256), "32 users": (32, 128, 128), "a long prompt": (1, 2048, 1)}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def behind_router(model: str) -> Iterator[TimedServer]:
    with ExitStack() as stack:
        workers = [stack.enter_context(TimedServer(model, *FLAGS, cores=[core])) for core in CORES]
        port, urls = free_port(), [f"http://127.0.0.1:{worker.port}" for worker in workers]
        flags = f"--policy round_robin --port {port} --prometheus-port {free_port()} --log-level error --worker-urls"
        command = [sys.executable, "-m", "vllm_router.launch_router", *flags.split(), *urls]
        router = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(router.kill)
        while router.poll() is None:
            try:
                build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/readiness").close()
                break
            except URLError:
                time.sleep(0.1)
        workers[0].url = f"http://127.0.0.1:{port}"
        yield workers[0]


def seconds(server: TimedServer, users: int, prompt: int, answer: int) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(users) as pool:
        list(pool.map(lambda _: server.complete(random_prompt(prompt), answer), range(users)))
    return time.perf_counter() - began


def main(model: str, rounds: str = "3") -> None:
    layouts: dict[str, Callable[[], AbstractContextManager[TimedServer]]] = {
        "One worker with one core": lambda: TimedServer(model, *FLAGS, cores=CORES[:1]),
        "Two such workers behind vllm-router": lambda: behind_router(model),
        "Two ranks with a core each": lambda: TimedServer(model, *FLAGS, "--tensor-parallel-size", "2", cores=CORES),
        "One process with both cores": lambda: TimedServer(model, *FLAGS, cores=CORES),
    }
    times: dict[str, list[list[float]]] = {name: [] for name in layouts}
    # They take turns, so that a drift in the machine's speed meets them all.
    for _ in range(int(rounds)):
        for name, start in layouts.items():
            with start() as server:
                seconds(server, 2, 32, 8)
                times[name].append([seconds(server, *workload) for workload in WORKLOADS.values()])
    print(f"| Layout | {' | '.join(WORKLOADS)} |\n|{'---|' * (len(WORKLOADS) + 1)}")
    for name, runs in times.items():
        print(f"| {name} | {' | '.join(f'{statistics.median(each):.2f}' for each in zip(*runs, strict=True))} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
