"""Shutdown and health."""

import os
import signal
import socket
import time

import pytest

import toy
from harness import SMOL, choices_of, chunks_of, until
from toy import ENDLESS

DRAINING = "taking no new requests"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_an_idle_server_exits_cleanly(serve, number):
    server = serve("--shutdown-timeout", 1000)
    server.answer()
    server.process.send_signal(number)
    assert server.exit_status() == 0


def test_running_requests_finish_and_new_ones_are_turned_away(launch):
    server = launch("serve", SMOL, "--port", 0, "--enable-log-outputs").ready()
    connection = server.send(stream=True, max_tokens=150, ignore_eos=True)
    stream = connection.getresponse()
    server.process.terminate()
    server.logged(DRAINING)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", server.port))
    assert choices_of(chunks_of(stream.read()))[-1]["finish_reason"] == "length"
    assert server.exit_status() == 0
    assert server.log.index(DRAINING) < server.log.index("Generated response")


def test_the_deadline_aborts_what_is_left(serve):
    server = serve("--shutdown-timeout", 0.1)
    connection = server.send(stream=True, **ENDLESS)
    stream = connection.getresponse()
    server.process.terminate()
    assert choices_of(chunks_of(stream.read()))[-1]["finish_reason"] == "abort"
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


def test_a_prefill_that_outlasts_the_timeout_is_healthy_and_lets_others_by(serve):
    patience = 3
    server = serve(env={"VLLM_ENGINE_ITERATION_TIMEOUT_S": str(patience)})
    request = server.send(prompt="x" * (toy.CONTEXT - 9))
    server.wait_for(running=1, waiting=0)
    began = time.monotonic()
    while time.monotonic() - began < patience + 1:
        assert server.http.get("/health").status_code == 200
        time.sleep(0.1)
    assert len(server.ids(max_tokens=1)) == server.metric("generation_tokens_total") == 1
    request.close()
