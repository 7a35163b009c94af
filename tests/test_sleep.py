"""/sleep and /wake_up, and the cache of packed weights that they rest on."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

import tensors
import toy
from harness import SMOL, at_once, chunks_of, run, until
from toy import ENDLESS

SCORED = {"logprobs": 2, "prompt_logprobs": 1, "ignore_eos": True, "temperature": 1, "seed": 3}


@pytest.fixture
def model(tmp_path):
    return Path(tensors.weights(toy.write(tmp_path / "model"), 1))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(serve, model, cache):
    usual = ["--load-format", "auto", "--enable-sleep-mode", "--weight-cache-dir", cache]
    return lambda *flags, env=None: serve(*usual, *flags, model=model, env=env)


def is_sleeping(server):
    return server.http.get("/is_sleeping").json()["is_sleeping"]


def status(server):
    return server.http.get("/model_states").json()["models"][0]


@pytest.mark.parametrize("cache_size", [0, "1G"])
def test_answers_are_the_same_after_any_sleeps(start, tmp_path, cache_size):
    server = start("--weight-cache-size", cache_size, "--lora-modules", f"a={tensors.adapter(tmp_path / 'a', 2)}")
    record = [server.choice(model=name, **SCORED) for name in ["toy", "a"]]
    assert record[0] != record[1]
    for level, state in [(0, None), (1, "weights_offloaded"), (2, "discard_all")] * 3:
        for _ in range(2):
            assert server.answer(f"/sleep?level={level}") == {"status": "sleeping", "level": level}
        assert is_sleeping(server)
        assert server.http.get("/health").status_code == 200
        shown = [s.labels["sleep_state"] for s in server.samples() if s.name == "vllm:engine_sleep_state" and s.value]
        assert shown == [state] * bool(state)
        assert at_once([lambda: server.answer("/wake_up")] * 2) == [{"status": "awake", "tags": None}] * 2
        assert not is_sleeping(server)
        assert server.metric("engine_sleep_state", sleep_state="awake") == 1
        assert [server.choice(model=name, **SCORED) for name in ["toy", "a"]] == record


def test_a_request_waits_until_every_tag_is_woken(start):
    server = start()
    expected = server.text()
    server.answer("/sleep")
    request = server.send()
    until(lambda: status(server)["waiting_requests"])
    assert server.metric("num_requests_waiting") == 1
    assert server.answer("/wake_up?tags=weights") == {"status": "sleeping", "tags": ["weights"]}
    assert (status(server)["state"], status(server)["waiting_requests"], is_sleeping(server)) == ("Standby", 1, True)
    assert server.answer("/wake_up?tags=kv_cache&tags=weights")["status"] == "awake"
    assert json.load(request.getresponse())["choices"][0]["text"] == expected
    server.wait_for(running=0, waiting=0)


def test_shutdown_does_not_wait_for_a_wake_that_cannot_come(start):
    server = start("--shutdown-timeout", 1000, "--resume-timeout", 1000)
    server.answer("/sleep")
    request = server.send()
    until(lambda: status(server)["waiting_requests"])
    server.process.terminate()
    assert (request.getresponse().status, server.exit_status()) == (503, 0)


def test_a_request_that_waits_too_long_is_told_why(start):
    server = start("--resume-timeout", 0.05)
    server.answer("/sleep")
    response = server.post("/v1/completions")
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert "asleep until a POST to /wake_up" in response.text
    assert server.tokenize("ab") == [97, 98]


def test_a_request_that_waits_for_the_wake_can_be_aborted(start):
    server = start(env={"VLLM_SERVER_DEV_MODE": "1"})
    server.answer("/sleep")
    *aborted, kept = (server.send(request_id=name) for name in "abc")
    until(lambda: status(server)["waiting_requests"] == 3)
    assert server.answer("/abort_requests", request_ids=["a", "cmpl-b", "chatcmpl-c"])["aborted"] == 2
    assert [request.getresponse().status for request in aborted] == [499, 499]
    server.answer("/wake_up")
    assert kept.getresponse().status == 200


def test_a_stream_is_aborted_or_kept_and_never_falsely_stopped(start):
    server = start(env={"VLLM_SERVER_DEV_MODE": "1"})
    fields = {"return_token_ids": True, "temperature": 1, "seed": 1, "stream": True} | ENDLESS
    stream = server.send(**fields)
    until(lambda: server.metric("generation_tokens_total"))
    server.answer("/sleep?mode=keep&level=2")
    before = server.metric("generation_tokens_total")
    server.answer("/wake_up")
    until(lambda: server.metric("generation_tokens_total") > before + 5)
    server.answer("/sleep")
    choices = [chunk["choices"][0] for chunk in chunks_of(stream.getresponse().read())]
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["abort"]
    ids = [id for choice in choices for id in choice["token_ids"] or []]
    server.answer("/wake_up")
    assert ids == server.ids(temperature=1, seed=1, ignore_eos=True, max_tokens=len(ids))


def test_requests_among_sleeps_and_wakes_are_answered_in_full(start):
    server = start()
    expected = server.choice(**SCORED)

    def cycle():
        for level in [1, 0, 2] * 5:
            server.answer(f"/sleep?level={level}&mode={'keep' if level == 2 else 'wait'}")
            server.answer("/wake_up")
        return []

    answers = at_once([cycle, cycle, *[lambda: [server.choice(**SCORED) for _ in range(15)]] * 3])
    assert [answer for some in answers for answer in some] == [expected] * 45


def test_a_sleep_that_aborts_ends_one_that_waits(start):
    server = start()
    request = server.send(**ENDLESS)
    until(lambda: server.metric("generation_tokens_total"))
    patient = server.send("/sleep?mode=wait")
    until(lambda: is_sleeping(server))
    server.answer("/sleep?mode=abort")
    assert patient.getresponse().status == 200
    assert json.load(request.getresponse())["choices"][0]["finish_reason"] == "abort"


def test_the_routes_need_their_flag_and_refuse_nonsense(serve):
    assert serve(env={"VLLM_SERVER_DEV_MODE": "1"}).post("/sleep").status_code == 404
    server = serve("--enable-sleep-mode", "--api-key", "k")
    assert [server.post("/sleep").status_code, server.http.get("/model_states").status_code] == [401, 401]
    server.http.headers["x-api-key"] = "k"
    for route, cause in [("/sleep?level=3", "0, 1 or 2"), ("/sleep?mode=x", "mode"), ("/wake_up?tags=x", "kv_cache")]:
        assert cause in server.refusal(route)["message"]
    assert not is_sleeping(server)


def test_a_replaced_checkpoint_is_the_next_servers_and_not_this_ones(start, model):
    server = start()
    old = server.choice(**SCORED)
    server.answer("/sleep")
    tensors.weights(model, 2)
    server.answer("/wake_up")
    assert server.choice(**SCORED) == old
    assert start().choice(**SCORED) == start("--weight-cache-size", 0).choice(**SCORED) != old


def test_a_failed_wake_names_its_cause_and_an_update_mends_it(start, model):
    server = start("--weight-cache-size", 0, env={"VLLM_SERVER_DEV_MODE": "1"})
    kept = server.send(**ENDLESS)
    until(lambda: server.metric("generation_tokens_total"))
    server.answer("/sleep?mode=keep")
    tensors.weights(model, 2)
    for response in [server.post("/wake_up"), server.post("/v1/completions")]:
        assert response.status_code == 503
        assert "was changed on disk" in response.text
    assert b"was changed on disk" in kept.getresponse().read()
    assert server.http.get("/health").status_code == 503
    server.answer("/update_weights", weight_dir=str(model))
    server.answer("/wake_up")
    assert server.choice(**SCORED) == start().choice(**SCORED)


def test_pull_packs_what_serve_maps_and_cache_lists_and_clears_it(start, model, cache, tmp_path):
    other = shutil.copytree(model, tmp_path / "other\x1b[2J")
    pulled = run("pull", model, "nowhere/", "--weight-cache-dir", cache, "--with-model", other, "-q", "int8")
    assert pulled.returncode == 1
    assert "cannot pull nowhere/" in pulled.stderr
    listed = run("cache", "--weight-cache-dir", cache).stdout
    assert re.search(rf"int16 int8 .*other\\u{{1b}}\[2J\n.*int16 .*{model}\n2 entries", listed), listed

    server = start()
    server.logged("Mapped the packed weights")
    expected = server.text()
    server.answer("/sleep")
    assert "no entry for `x/y`" in run("cache", "clear", "x/y", "--weight-cache-dir", cache).stderr
    assert "Removed 1 entry" in run("cache", "clear", other, "--weight-cache-dir", cache).stdout
    assert "Removed 1 entry" in run("cache", "clear", "--weight-cache-dir", cache).stdout
    assert run("cache", "list", "--weight-cache-dir", cache).stdout.startswith("0 entries")
    server.answer("/wake_up")
    assert server.text() == expected


def test_a_kill_while_packing_leaves_nothing_that_is_used(smol, launch, cache):
    def kill_in_mid_write():
        puller = launch("pull", SMOL, "--weight-cache-dir", cache)
        until(lambda: (cache / "writing.partial").exists() or puller.process.poll() is not None)
        puller.process.kill()
        puller.exit_status()
        return not [entry.unlink() for entry in cache.glob("*.packed")]

    until(kill_in_mid_write)
    for damage in ["nothing", "a cut"]:
        server = launch("serve", SMOL, "--port", 0, "--weight-cache-dir", cache).ready()
        assert server.choice(logprobs=1) == smol.choice(logprobs=1)
        entry = Path(server.logged(r"Saved the packed weights in (\S+)")[1])
        assert ("it is cut off" in server.log) == (damage == "a cut")
        assert not (cache / "writing.partial").exists()
        server.process.kill()
        entry.chmod(0o600)
        os.truncate(entry, entry.stat().st_size // 2)
    assert "damaged" in run("cache", "--weight-cache-dir", cache).stdout
    shutil.rmtree(cache)
