"""Two workers behind the real vllm-router."""

import json
import os
import random
import string
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count

import httpx
import pytest

import toy
from harness import CHAT, COMPLETIONS, PATIENCE, Server, choices_of, text_of, until

pytestmark = pytest.mark.router

# A worker comes back at its old address, and the router cannot report a port that it picked. So this process has
# loopback addresses of its own, and a port below those that the system hands out.
HOST = f"127.{1 + os.getpid() // 250 % 250}.{os.getpid() % 250}.{{}}"
PORT = 18000
# Those of docs/guide/replicas.md.
FAILOVER = ["--cb-failure-threshold", 2, "--cb-success-threshold", 1, "--cb-timeout-duration-secs", 1]


class Router(Server):
    def __init__(self, *flags):
        host = HOST.format(9)
        super().__init__(
            *flags,
            *["--host", host, "--port", PORT, "--prometheus-host", host, "--prometheus-port", PORT + 1],
            *["--worker-startup-check-interval", 1, "--log-level", "error"],
            command=[sys.executable, "-m", "vllm_router.launch_router"],
            env={"OTEL_SDK_DISABLED": "true", "NO_PROXY": "*"},
        )
        self.url = f"http://{host}:{PORT}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def is_ready(self):
        assert self.process.poll() is None, self.log
        with suppress(httpx.ConnectError):
            answer = self.http.get("/readiness")
            # In prefill-and-decode mode it gives no count.
            return answer.status_code == 200 and answer.json().get("healthy_workers", 2) == 2


@pytest.fixture
def start_worker(serve):
    return lambda index, *flags: serve(
        "--host", HOST.format(index + 1), "--port", PORT, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}
    )


@pytest.fixture
def workers(start_worker):
    return [start_worker(index) for index in range(2)]


@pytest.fixture
def route(workers):
    """Starts the router with a policy, in the place of any earlier one."""

    def start(policy):
        stack.close()
        router = stack.enter_context(
            Router("--policy", policy, "--worker-urls", *[worker.url for worker in workers], *FAILOVER)
        )
        until(router.is_ready)
        return router

    with ExitStack() as stack:
        yield start


def answered(worker):
    return worker.log.count(f"POST {COMPLETIONS}")


def documents(count):
    rng = random.Random(1)
    return ["".join(rng.choices(string.ascii_letters, k=160)) for _ in range(count)]


def test_answers_and_streams_are_a_workers_own(route, workers):
    router = route("round_robin")
    for path, logprobs in [(COMPLETIONS, 2), (CHAT, True)]:
        fields = {"temperature": 1, "seed": 3, "logprobs": logprobs, "ignore_eos": True}
        direct = workers[0].choice(path, **fields)
        assert [router.choice(path, **fields) for _ in workers] == [direct, direct]
        assert text_of(*choices_of(router.stream(path, **fields))) == text_of(direct)
    assert all(worker.metric("prompt_tokens_total") for worker in workers)
    assert "toy" in router.http.get("/get_server_info").text
    assert router.http.get("/health_generate").status_code == 200


def test_a_stream_shows_as_load_until_its_client_hangs_up(route, workers):
    router = route("power_of_two")

    def loads():
        return sorted(worker["load"] for worker in router.http.get("/get_loads").json()["workers"])

    with router.http.stream("POST", COMPLETIONS, json={"prompt": "a", "stream": True} | toy.ENDLESS) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data: {")
        assert loads() == [0, 1]
    until(lambda: loads() == [0, 0])
    until(lambda: sum(worker.metric("request_success_total", finished_reason="abort") for worker in workers) == 1)


def test_a_session_stays_with_one_worker(route, workers):
    router = route("consistent_hash")

    def worker_of(session, prompt):
        before = [*map(answered, workers)]
        router.answer(headers={"X-Session-ID": f"session-{session}"}, prompt=prompt, max_tokens=1)
        after = until(lambda: (now := [*map(answered, workers)]) != before and now)
        return int(after[1] > before[1])

    homes = [{worker_of(session, prompt) for prompt in documents(3)} for session in range(32)]
    assert all(len(home) == 1 for home in homes)
    assert set.union(*homes) == {0, 1}


def test_cache_aware_routing_hits_more_than_round_robin(route, workers):
    def hits():
        return sum(worker.metric("prefix_cache_hits_total") for worker in workers)

    found = {}
    for policy in ["cache_aware", "round_robin"]:
        router, before = route(policy), hits()
        assert router.http.post("/flush_cache").status_code == 200
        # An odd number, so that round robin shows each to both workers.
        for question in "123":
            for document in documents(7):
                router.answer(prompt=document + question, max_tokens=2)
        found[policy] = (hits() - before) / (7 * 160)
    assert found == {"cache_aware": 2, "round_robin": 1}


@pytest.mark.parametrize("policy", ["round_robin", "cache_aware", "consistent_hash"])
def test_killing_a_worker_fails_no_later_request(route, workers, policy):
    router = route(policy)

    def texts():
        return [router.text(headers={"X-Session-ID": prompt[:8]}, prompt=prompt) for prompt in documents(8)]

    before = texts()
    busiest = max(workers, key=lambda worker: worker.metric("prompt_tokens_total"))
    busiest.process.kill()
    busiest.exit_status()
    assert texts() == before


def test_a_rolling_restart_fails_no_request(route, workers, start_worker):
    router, done = route("round_robin"), threading.Event()
    fields = {"max_tokens": 200, "ignore_eos": True}
    expected = workers[0].text(**fields)

    def client(streams):
        while not done.is_set():
            assert (text_of(*choices_of(router.stream(**fields))) if streams else router.text(**fields)) == expected

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, number % 2) for number in range(4)]

        def until_busy(worker):
            until(lambda: any(client.done() for client in clients) or answered(worker) > 8)

        try:
            for index, worker in enumerate(workers):
                until_busy(worker)
                worker.process.terminate()
                assert worker.exit_status() == 0
                until_busy(start_worker(index))
        finally:
            done.set()
        for finished in clients:
            finished.result()


def test_one_worker_prefills_for_the_other(start_worker, serve, tmp_path):
    def start(index, role):
        transfer = json.dumps({"kv_connector": "NixlConnector", "kv_role": role})
        return start_worker(index, "--kv-cache-dir", tmp_path, "--kv-transfer-config", transfer)

    prefiller, decoder, plain = start(0, "kv_producer"), start(1, "kv_consumer"), serve()
    with Router(
        "--vllm-pd-disaggregation", "--prefill", prefiller.url, "--decode", decoder.url, "--policy", "round_robin"
    ) as router:
        until(router.is_ready)
        first, second, third = (document * 9 for document in documents(3))
        for path, fields in [
            (COMPLETIONS, {"prompt": first, "logprobs": 1}),
            (CHAT, {"messages": [{"role": "user", "content": second}], "logprobs": True}),
        ]:
            assert router.choice(path, **fields) == plain.choice(path, **fields)
        assert text_of(*choices_of(router.stream(prompt=third))) == plain.text(prompt=third)
    computed = [
        worker.metric("prompt_tokens_by_source_total", source="local_compute") for worker in (prefiller, decoder)
    ]
    assert computed[0] > 3 * 9 * 160 and computed[1] <= 3 * 16
    assert prefiller.metric("generation_tokens_total") == 3


def test_kv_aware_routing_follows_the_workers_events(start_worker):
    def start(index):
        # With `::` it is listened on. This is IPv4's loopback, since the router has no IPv6.
        endpoints = dict.fromkeys(["endpoint", "replay_endpoint"], "tcp://[::ffff:127.0.0.1]:0")
        worker = start_worker(index, "--kv-events-config", json.dumps({"enable_kv_cache_events": True} | endpoints))
        for flag, verb in [("--kv-event-source", "published"), ("--kv-event-replay-source", "replayed")]:
            flags.extend([flag, worker.url + "=tcp://127.0.0.1:" + worker.logged(rf"are {verb} on .*:(\d+)")[1]])
        return worker

    flags = ["--policy", "kv_aware", "--kv-event-model", "toy"]
    workers, prompts = [start(0), start(1)], ([token % 256, token // 256] * 100 for token in count())

    def follows():
        """The router has seen none of these prompts, and so can know their workers only from events."""
        placed = [(workers[home], next(prompts)) for home in (0, 0, 1, 0, 1, 1, 1, 0, 1, 0, 0, 0)]
        for worker, prompt in placed:
            worker.answer(prompt=prompt, max_tokens=1)
        before = sum(worker.metric("prefix_cache_hits_total") for worker in workers)
        for _, prompt in placed:
            router.answer(model="toy", prompt=prompt, max_tokens=1)
        return sum(worker.metric("prefix_cache_hits_total") for worker in workers) == before + 192 * len(placed)

    with Router("--worker-urls", *[worker.url for worker in workers], *flags) as router:
        until(router.is_ready)
        until(lambda: follows() and follows() and follows())
