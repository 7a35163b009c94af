"""Several models in one server."""

import json
import random
import shutil
import time
from functools import partial

import pytest

import tensors
import toy
from harness import COMPLETIONS, Server, at_once, run, until
from toy import ENDLESS

SCORED = {"logprobs": 1, "ignore_eos": True, "max_tokens": 4}
# Each model then takes a little under 3 MiB.
SMALL = ["--kv-cache-memory-bytes", "2600K", "--max-model-len", "auto"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    base = tmp_path_factory.mktemp("models")
    return [tensors.weights(toy.write(base / str(seed)), seed) for seed in range(4)]


@pytest.fixture(scope="module")
def alone(folders):
    """What each model answers in a server of its own."""

    def answer(folder):
        with Server("serve", folder, "--port", 0) as server:
            return server.ready().choice(**SCORED)

    return [answer(folder) for folder in folders]


@pytest.fixture
def host(launch, folders):
    """Serves the models as `a`, `b` and so on, each with its list of own flags."""

    def start(*own_flags, shared=(), env=None):
        words = ["serve", *shared]
        for name, folder, flags in zip("abcd", folders, own_flags, strict=False):
            words += ["--with-model", folder, "--served-model-name", name, *flags]
        server = launch(*words, "--port", 0, env=env).ready()
        until(lambda: "Loading" not in states(server))
        return server

    return start


def statuses(server):
    return server.http.get("/model_states").json()["models"]


def states(server):
    return [model["state"] for model in statuses(server)]


def test_each_model_has_its_own_flags_answers_and_engine(host, alone, tmp_path):
    adapter = ["--lora-modules", f"tuned={tensors.adapter(tmp_path, 1)}"]
    own = [[], ["--max-model-len", 64, *adapter], ["--no-enable-prompt-tokens-details"]]
    env = {"VLLM_LOG_STATS_INTERVAL": "0.05", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    server = host(*own, shared=["--max-model-len", 128, "--enable-prompt-tokens-details"], env=env)
    answers = at_once([lambda name=name: server.answer(model=name, **SCORED) for name in "abc"])
    assert [answer["choices"][0] for answer in answers] == alone[:3]
    assert [bool(answer["usage"].get("prompt_tokens_details")) for answer in answers] == [True, True, False]
    assert server.choice(model="tuned", **SCORED) not in alone
    cards = [(card.id, card.max_model_len, card.parent) for card in server.openai().models.list()]
    assert cards == [("a", 128, None), ("b", 64, None), ("tuned", None, "b"), ("c", 128, None)]

    tokens = [server.metric("generation_tokens_total", engine=str(n), model_name=name) for n, name in enumerate("abc")]
    assert tokens == [4, 8, 4]
    page = server.http.get("/metrics").text
    series = [line.rsplit(" ", 1)[0] for line in page.splitlines()]
    assert len(series) == len(set(series))
    for engine in range(3):
        server.logged(f"Engine 00{engine}: Avg prompt throughput")

    assert "give one as `model`: a, b, c" in server.refusal()["message"]
    assert server.post(COMPLETIONS, model="z").status_code == 404
    taken = server.refusal("/v1/load_lora_adapter?model=a", lora_name="tuned", lora_path=str(tmp_path))
    assert "names another model" in taken["message"]
    folder = tensors.adapter(tmp_path / "contested", 1)
    for name in map(str, range(20)):
        routes = [f"/v1/load_lora_adapter?model={model}" for model in "abc"]
        replies = at_once([partial(server.post, route, lora_name=name, lora_path=folder) for route in routes])
        assert sorted(reply.status_code for reply in replies) == [200, 400, 400]


def test_the_model_used_longest_ago_parks_and_a_pinned_one_never_does(host, alone):
    server = host([], [], [], ["--pin"], shared=[*SMALL, "--memory-budget", "9M"])
    assert states(server) == ["Ready", "Ready", "Standby", "Ready"]
    for name, expected in [("a", "RRSR"), ("c", "RSRR"), ("b", "SRRR")]:
        assert server.choice(model=name, **SCORED) == alone["abcd".index(name)]
        assert "".join(state[0] for state in states(server)) == expected

    history = statuses(server)[1]["history"]
    assert [step["state"] for step in history] == ["Loading", "Ready", "Standby", "Resuming", "Ready"]
    assert history[2]["reason"] == "c needs the memory"
    times = [step["time"] for step in history]
    assert times == sorted(times)
    assert times[0] == pytest.approx(time.time(), abs=600)
    ours = {(s.name, s.labels.get("model_name"), s.labels.get("state")): s.value for s in server.samples()}
    assert [ours["tokenmill:model_state", "a", state] for state in ["Standby", "Ready"]] == [1, 0]
    assert ours["tokenmill:model_resume_seconds_count", "b", None] == 1


def test_a_context_is_sized_for_what_pinned_models_leave(host, alone):
    server = host(["--pin", *SMALL], ["--max-model-len", "auto"], shared=["--memory-budget", "6M"])
    assert server.choice(model="b", **SCORED) == alone[1]


def test_a_file_may_name_paths_in_the_home_folder(launch, folders, alone, tmp_path):
    shutil.copytree(folders[0], tmp_path / "model")
    tensors.adapter(tmp_path / "adapter", 1)
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    config = tmp_path / "serve.yaml"
    config.write_text("model: ~/model\nlora-modules: a=~/adapter\nchat-template: ~/chat.jinja\nstandby-after: never")
    server = launch("serve", "--config", config, "--port", 0, env={"HOME": str(tmp_path)}).ready()
    assert server.choice(model="~/model", **SCORED) == alone[0] != server.choice(model="a", **SCORED)


def test_an_idle_model_parks_and_looking_at_it_does_not_wake_it(host, alone):
    server = host(["--standby-after", 0.05], [])
    until(lambda: states(server) == ["Standby", "Ready"])
    assert server.http.get("/health").json() == {"models": {"a": "Standby", "b": "Ready"}}
    assert [card.id for card in server.openai().models.list()] == ["a", "b"]
    assert server.metric("num_requests_running", model_name="a") == 0
    assert server.answer("/tokenize", model="a", prompt="x")["count"] == 1
    assert statuses(server)[0]["history"][-2]["state"] == "Ready"
    assert "Resuming" not in server.log
    assert server.choice(model="a", **SCORED) == alone[0]


def test_a_sole_model_parks_too_and_is_not_reported_as_sleeping(serve):
    server = serve("--standby-after", 0.01, "--enable-sleep-mode")
    expected = server.text()
    until(lambda: states(server) == ["Standby"])
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert (server.http.get("/health").text, server.text()) == ("", expected)


def test_thirty_models_cycle_through_a_budget_for_three(launch, folders, alone, tmp_path):
    items = [{"model": folders[n % 4], "served-model-name": f"m{n}"} for n in range(30)]
    (tmp_path / "all.yaml").write_text(json.dumps({"memory_budget": "9M", "models": items}))
    server = launch("serve", "--config", tmp_path / "all.yaml", *SMALL, "--port", 0).ready()

    def client(seed):
        for n in random.Random(seed).sample(range(30), 30):
            assert server.choice(model=f"m{n}", **SCORED) == alone[n % 4]
            assert sum(state in ["Ready", "Resuming"] for state in states(server)) <= 3

    at_once([lambda seed=seed: client(seed) for seed in range(6)])
    assert states(server).count("Ready") == 3


def test_a_busy_model_finishes_what_it_has_begun_before_it_makes_room(host, alone):
    server = host([], [], shared=["--kv-cache-memory-bytes", "220M", "--memory-budget", "300M", "--enable-sleep-mode"])
    running = server.send(model="a", **ENDLESS)
    until(lambda: statuses(server)[0]["active_requests"])
    waiting = server.send(model="b", **SCORED)

    def a_takes_no_more():
        probe = server.send(model="a", **SCORED)
        time.sleep(0.1)
        return probe if statuses(server)[0]["waiting_requests"] else probe.close()

    later = until(a_takes_no_more)
    assert states(server) == ["Ready", "Standby"]
    server.answer("/sleep?model=a&level=0&mode=keep")
    assert server.answer("/wake_up?model=a")["status"] == "awake"
    running.close()
    assert [json.load(request.getresponse())["choices"][0] for request in [later, waiting]] == alone[:2]


def test_a_model_that_fails_fails_only_its_own_requests_until_it_is_mended(launch, folders, alone, tmp_path):
    missing, poisoned = tmp_path / "missing", tensors.weights(toy.write(tmp_path / "nan"), 1, last=float("nan"))
    large = ["--with-model", folders[1], "--kv-cache-memory-bytes", "10M"]
    server = launch(
        "serve", missing, poisoned, folders[0], *SMALL, "--memory-budget", "9M", *large, "--port", 0
    ).ready()
    for model, cause in [(missing, "missing"), (poisoned, "NaN"), (folders[1], "does not fit")]:
        response = server.post(COMPLETIONS, model=str(model))
        assert (response.status_code, cause in response.text.split("failed:")[1]) == (503, True), response.text
    assert server.choice(model=folders[0], **SCORED) == alone[0]
    assert states(server) == ["Failed", "Failed", "Ready", "Failed"]
    assert "NaN" in statuses(server)[1]["error"]
    assert server.http.get("/health").status_code == 200

    for mended in [missing, poisoned]:
        shutil.copytree(folders[2], mended, dirs_exist_ok=True)
    for mended in [str(missing), poisoned]:
        until(lambda mended=mended: server.post(COMPLETIONS, model=mended).is_success or time.sleep(0.2))
        assert server.choice(model=mended, **SCORED) == alone[2]


def test_sleep_and_training_reach_the_model_that_they_are_for(host, alone, tmp_path):
    server = host([], ["--enable-tinker", "--state-dir", tmp_path], shared=["--enable-sleep-mode"])
    assert [model["pinned"] for model in statuses(server)] == [False, True]
    capabilities = server.http.get("/api/v1/get_server_capabilities").json()
    assert [model["model_name"] for model in capabilities["supported_models"]] == ["b"]
    assert server.answer("/api/v1/create_session")["session_id"]
    assert "several models" in server.refusal("/sleep")["message"]
    server.answer("/sleep?model=a")
    assert states(server) == ["Standby", "Ready"]
    assert server.choice(model="b", **SCORED) == alone[1]


@pytest.mark.parametrize(
    ("words", "file", "cause"),
    [
        ("x x", None, "both be served as `x`"),
        ("x y --enable-tinker", None, "only one model can have --enable-tinker"),
        ("--with-model x y", None, "put --with-model before each model"),
        ("--with-model --pin", None, "--with-model needs a model"),
        ("x --with-model y --max-num-seqs many", None, "in the flags of y"),
        ("x --enable-prefix-caching True", None, "unexpected argument 'True'"),
        ("x --pin y", None, "unexpected argument 'y'"),
        ("--with x", None, "--with-model cannot be shortened"),
        ("", "api-key: a\nmodels:\n- model: x\n  api-key: b", "--api-key is for the whole server"),
        ("x y --memory-budget 999T", None, "of memory is available"),
        ("", "models:\n- model: x\n  port: 1", "--port is for the whole server"),
        ("", "models:\n- x\n- pin: true", "in item 2 of `models`"),
        ("", "models:\n- model: x\n  pim: true", "`pim` is not a flag"),
        ("", "models: {x: {}}", "`models` must be a list"),
    ],
)
def test_a_wrong_list_of_models_is_refused_with_the_cause(words, file, cause, tmp_path):
    (tmp_path / "c.yaml").write_text(file or "")
    done = run("serve", "--port", 0, "--config", tmp_path / "c.yaml", *words.split())
    assert done.returncode != 0
    assert cause in done.stderr
