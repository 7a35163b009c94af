"""Shutdown and health."""

import json
import os
import select
import signal
import socket
from http.client import HTTPConnection
from itertools import pairwise

import pytest

import toy
from harness import COMPLETIONS, choices_of, chunks_of, until
from toy import ENDLESS

DRAINING = "taking no new requests"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_an_idle_server_exits_cleanly(serve, number):
    server = serve("--shutdown-timeout", 1000)
    server.answer()
    server.process.send_signal(number)
    assert server.exit_status() == 0


def test_accepted_requests_finish_and_new_ones_are_turned_away(serve):
    server = serve("--max-num-seqs", 1, "--shutdown-timeout", 1000, "--enable-log-outputs")
    # The second request cannot run until the test hangs up on the first.
    first = server.send(**ENDLESS)
    server.wait_for(running=1, waiting=0)
    second = server.send(stream=True, ignore_eos=True)
    server.wait_for(running=1, waiting=1)
    server.process.terminate()
    server.logged(DRAINING)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", server.port))
    assert "Generated response" not in server.log
    first.close()
    assert choices_of(chunks_of(second.getresponse().read()))[-1]["finish_reason"] == "length"
    assert server.exit_status() == 0
    assert server.log.index(DRAINING) < server.log.index("Generated response")


def test_the_deadline_aborts_what_is_left(serve):
    server = serve("--shutdown-timeout", 0.1)
    connection = server.send(stream=True, **ENDLESS)
    stream = connection.getresponse()
    server.process.terminate()
    assert choices_of(chunks_of(stream.read()))[-1]["finish_reason"] == "abort"
    assert server.exit_status() == 0


@pytest.mark.parametrize("hold", ["/pause?mode=keep", "/sleep?mode=keep", "/sleep?mode=keep&level=0"])
def test_frozen_requests_do_not_wait_for_the_deadline(serve, hold):
    server = serve("--shutdown-timeout", 1000, "--enable-sleep-mode", env={"VLLM_SERVER_DEV_MODE": "1"})
    request = server.send(**ENDLESS)
    server.wait_for(running=1, waiting=0)
    server.answer(hold)
    server.process.terminate()
    assert json.load(request.getresponse())["choices"][0]["finish_reason"] == "abort"
    assert server.exit_status() == 0


def test_a_pause_that_waits_loses_only_the_held_requests(serve):
    server = serve("--shutdown-timeout", 1000, env={"VLLM_SERVER_DEV_MODE": "1"})
    running = server.send(**ENDLESS)
    server.wait_for(running=1, waiting=0)
    pause = server.send("/pause?mode=wait")
    until(lambda: server.http.get("/is_paused").json()["is_paused"])
    held = server.send()
    server.wait_for(running=1, waiting=1)
    server.process.terminate()
    assert json.load(held.getresponse())["choices"][0]["finish_reason"] == "abort"
    assert not select.select([running.sock], [], [], 0.2)[0]
    running.close()
    assert (pause.getresponse().status, server.exit_status()) == (200, 0)


def test_a_request_that_reaches_a_pause_after_the_signal_ends_too(serve):
    server = serve("--shutdown-timeout", 1000, env={"VLLM_SERVER_DEV_MODE": "1"})
    server.answer("/pause")
    body, late = b'{"prompt": "a"}', HTTPConnection("127.0.0.1", server.port, timeout=60)
    headers = {"Content-Type": "application/json", "Content-Length": str(len(body)), "Expect": "100-continue"}
    late.request("POST", COMPLETIONS, headers=headers)
    assert select.select([late.sock], [], [], 60)[0]
    server.process.terminate()
    server.logged(DRAINING)
    late.send(body)
    response = late.getresponse()
    assert response.status == 503 or json.load(response)["choices"][0]["finish_reason"] == "abort"
    assert server.exit_status() == 0


def test_a_second_signal_ends_the_wait(serve):
    server = serve("--shutdown-timeout", 1000)
    request = server.send(**ENDLESS)
    server.wait_for(running=1, waiting=0)
    server.process.terminate()
    server.logged(DRAINING)
    assert server.process.poll() is None
    server.process.terminate()
    assert server.exit_status() == 0
    request.close()


def test_a_signal_during_loading_exits_cleanly(launch, toy_folder, tmp_path):
    # Reading a pipe keeps the server loading for as long as the test likes.
    os.mkfifo(tmp_path / "template")
    server = launch("serve", toy_folder, "--port", 0, "--chat-template", tmp_path / "template")
    with open(tmp_path / "template", "w"):
        server.process.terminate()
        assert server.exit_status() == 0


def test_health_fails_while_a_step_is_overdue(serve):
    server = serve(env={"VLLM_ENGINE_ITERATION_TIMEOUT_S": "0.000001"})
    request = server.send(prompt="x" * (toy.CONTEXT - 9))
    until(lambda: server.http.get("/health").status_code == 503)
    request.close()
    server.wait_for(running=0, waiting=0)
    until(lambda: server.http.get("/health").status_code == 200)


def test_a_prefill_that_outlasts_the_timeout_is_healthy_and_lets_others_by(serve, tmp_path):
    timeout, records, statuses = 1, tmp_path / "steps.jsonl", set()
    server = serve("--step-stats-file", records, env={"VLLM_ENGINE_ITERATION_TIMEOUT_S": str(timeout)})

    def step_ends():
        whole_lines = records.read_text().split("\n")[:-1]
        return [json.loads(line)["iteration_stats"]["iteration_timestamp"] for line in whole_lines]

    def has_outlasted_the_timeout():
        statuses.add(server.http.get("/health").status_code)
        return step_ends()[-1] - began > 2 * timeout

    request = server.send(prompt="x" * (toy.CONTEXT - 9))
    began = until(step_ends)[0]
    until(has_outlasted_the_timeout)
    assert len(server.ids(max_tokens=1)) == server.metric("generation_tokens_total") == 1
    request.close()
    # On a slow machine one step may really be overdue, and only that excuses a failed check.
    until(lambda: statuses == {200} or any(end - start > timeout for start, end in pairwise(step_ends())))
