"""LoRA adapters: their flags, their routes, and what they must not share."""

import json
import math
import time

import pytest

import tensors
from harness import CHAT, COMPLETIONS, MESSAGES, at_once, run, until
from toy import ENDLESS

UPDATING = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
DETAILS = "--enable-prompt-tokens-details"
SCORED = {"prompt": list(range(200)), "logprobs": 1, "prompt_logprobs": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tensors.adapter(tmp_path_factory.mktemp(name), name) for name in "ab"}


@pytest.fixture
def modules(folders):
    return ["--lora-modules", *(f"{name}={folder}" for name, folder in folders.items())]


def load(server, name, path, route=LOAD, **fields):
    response = server.post(route, lora_name=name, lora_path=path, **fields)
    assert response.status_code == 200, response.text
    return response


def served(server):
    return [card["id"] for card in server.http.get("/v1/models").json()["data"]]


def scored(server, model):
    """The choice, and how many of its prompt's tokens came from the cache."""
    answer = server.answer(model=model, **SCORED)
    return answer["choices"][0], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_one_adapters_cache_never_serves_another(serve, folders, modules, tmp_path):
    cold = {name: scored(serve(DETAILS, *modules), name)[0] for name in ["toy", "a", "b"]}
    assert cold["toy"] != cold["a"] != cold["b"] != cold["toy"]
    server = serve(DETAILS, *modules, env=UPDATING)
    assert [scored(server, name) for name in cold] == [(choice, 0) for choice in cold.values()]
    assert [scored(server, name) for name in cold] == [(choice, 176) for choice in cold.values()]

    assert server.post(UNLOAD, lora_name="a").text == "Success: LoRA adapter 'a' removed successfully."
    assert load(server, "a", folders["b"]).text == "Success: LoRA adapter 'a' added successfully."
    assert scored(server, "a") == (cold["b"], 0)
    for seed in "ab":
        load(server, "a", tensors.adapter(tmp_path, seed), load_inplace=True)
        assert scored(server, "a") == (cold[seed], 0)


@pytest.mark.parametrize("flags", [[], ["--data-parallel-size", 2]], ids=str)
def test_a_request_that_a_pause_holds_gets_the_adapter_loaded_meanwhile(serve, folders, modules, flags):
    server = serve(*modules, *flags, env=UPDATING | {"VLLM_SERVER_DEV_MODE": "1"})
    kinds = [SCORED, {"use_beam_search": True, "n": 2, "logprobs": 1, "ignore_eos": True}]
    right = [server.answer(model="b", **fields)["choices"] for fields in kinds]
    server.answer("/pause?mode=wait")
    held = [server.send(model=name, **fields) for name in "ab" for fields in kinds]
    until(lambda: server.http.get("/load").json()["server_load"] == 4)
    load(server, "a", folders["b"], load_inplace=True)
    # Its requests keep the one that they named.
    server.post(UNLOAD, lora_name="b")
    server.answer("/resume")
    assert [json.load(request.getresponse())["choices"] for request in held] == right * 2


@pytest.mark.parametrize("flags", [[], ["--max-loras", 1], ["--spec-method", "ngram"]], ids=str)
def test_adapters_and_the_base_share_a_server(serve, modules, flags):
    plain, server, names = serve(*modules), serve(*modules, *flags), ["a", "toy", "b"] * 4
    alone = {name: plain.choice(model=name, max_tokens=100, **SCORED) for name in set(names)}
    together = at_once([lambda name=name: server.choice(model=name, max_tokens=100, **SCORED) for name in names])
    assert together == [alone[name] for name in names]


def test_a_missing_folder_inside_a_local_one_is_not_looked_for_on_the_hub(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    server = serve("--enable-lora", env=UPDATING)
    for path, is_local in [("runs/step-10", True), ("./others/step-10", True), ("others/step-10", False)]:
        error = server.post(LOAD, lora_name="a", lora_path=path).json()["error"]
        assert (error["code"], error["message"].endswith("not a folder on the server.")) == (404, is_local)


def test_a_bad_adapter_is_refused_and_fails_nobody_else(serve, tmp_path):
    server = serve("--enable-lora", "--max-lora-rank", 8, env=UPDATING)
    good = tensors.adapter(tmp_path / "good", 1)
    load(server, "kept", good)
    usual, stream = server.choice(model="kept"), server.send(stream=True, **ENDLESS)
    server.wait_for(running=1, waiting=0)
    cut = tensors.adapter(tmp_path / "cut", 1)
    with open(f"{cut}/adapter_model.safetensors", "r+b") as file:
        file.truncate(9000)
    cases = [
        (str(tmp_path / "missing"), 404, "No adapter found"),
        (str(tmp_path), 400, "has no adapter_config.json"),
        (cut, 400, "is cut off"),
        (tensors.adapter(tmp_path / "wide", 1, rank=9), 400, "rank 9 is greater than --max-lora-rank 8"),
        (tensors.adapter(tmp_path / "gpt", 1, modules={"h.0.c_attn": (64, 64)}), 400, "named `h.0.c_attn`"),
        (tensors.adapter(tmp_path / "other", 1, modules={"lm_head": (99, 64)}), 400, "for another model"),
        (tensors.adapter(tmp_path / "nan", 1, last=math.nan), 400, "NaN"),
        (tensors.adapter(tmp_path / "dora", 1, use_dora=True), 400, "`use_dora` is not supported"),
    ]
    for path, status, cause in cases:
        for name in ["new", "kept"]:
            response = server.post(LOAD, lora_name=name, lora_path=path, load_inplace=True)
            assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True), response.text
    for name, path in [("kept", good), ("toy", good), ("", good), ("new", "")]:
        error = server.post(LOAD, lora_name=name, lora_path=path).json()["error"]
        assert (error["code"], error["type"]) == (400, "InvalidUserInput")

    assert served(server) == ["toy", "kept"]
    assert server.post(COMPLETIONS, model="new").status_code == server.post(UNLOAD, lora_name="new").status_code == 404
    assert server.choice(model="kept") == usual
    server.wait_for(running=1, waiting=0)
    stream.close()


@pytest.mark.parametrize("route", ["/skyrl/v1/load_lora_adapter", "/load_lora_adapter"])
def test_a_request_keeps_the_version_that_it_began_with(serve, folders, modules, route):
    server = serve(*modules, env=UPDATING | {"VLLM_SERVER_DEV_MODE": "1"})
    choice, _ = server.across_a_pause(lambda: load(server, "a", folders["b"], route), model="a", logprobs=0, **ENDLESS)
    assert server.choice(model="a", logprobs=0) == server.choice(model="b", logprobs=0)
    load(server, "a", folders["a"], route)
    again = server.choice(model="a", logprobs=0, max_tokens=len(choice["token_ids"]), ignore_eos=True)
    assert choice["logprobs"] == again["logprobs"]


def test_adapters_are_listed_and_named_in_every_dialect(serve, folders):
    described = json.dumps({"name": "b", "path": folders["b"], "base_model_name": "elder"})
    server = serve("--enable-scale-out", "--enable-lora", "--lora-modules", f"a={folders['a']}", described)
    cards = server.http.get("/v1/models").json()["data"][1:]
    shown = [(card["id"], card["root"], card["parent"], card["max_model_len"]) for card in cards]
    assert shown == [("a", folders["a"], "toy", None), ("b", folders["b"], "elder", None)]
    bodies = {
        COMPLETIONS: {},
        CHAT: {},
        "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
        "/v1/messages": {"messages": MESSAGES, "max_tokens": 2},
        "/inference/v1/generate": {"token_ids": [1], "sampling_params": {"max_tokens": 2}},
    }
    assert {server.answer(route, model="a", **body)["model"] for route, body in bodies.items()} == {"a"}
    assert {chunk["model"] for chunk in server.stream(CHAT, model="b")} == {"b"}
    assert server.post(LOAD, lora_name="c", lora_path=folders["a"]).status_code == 404
    assert "do nothing" not in server.log


def test_the_metric_tells_which_adapters_run_and_which_wait(serve, folders, modules):
    server = serve(*modules, "--max-loras", 1, env=UPDATING | {"VLLM_SERVER_DEV_MODE": "1"})

    def state():
        (sample,) = [sample for sample in server.samples() if sample.name == "vllm:lora_requests_info"]
        assert abs(sample.value - time.time()) < 3600
        return [sample.labels[name] for name in ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]]

    first = server.send(model="a", **ENDLESS)
    until(lambda: state() == ["1", "a", ""])
    second = server.send(model="b", **ENDLESS)
    server.wait_for(running=1, waiting=1)
    until(lambda: state() == ["1", "a", "b"])
    first.close()
    until(lambda: state() == ["1", "b", ""])
    second.close()
    until(lambda: state() == ["1", "", ""])
    server.answer("/pause")
    with server.send(model="a", **ENDLESS).sock:
        until(lambda: state() == ["1", "", "a"])
        load(server, "a", folders["b"], load_inplace=True)
        server.answer("/resume")
        until(lambda: state() == ["1", "a", ""])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lora-modules", "a"], "NAME=DIR"),
        (["--lora-modules", '{"name": "a"}'], "missing field `path`"),
        (["--lora-modules", "a=nowhere"], "cannot load the adapter `a`: No adapter found for nowhere"),
        (["--max-loras", 0], "--max-loras"),
    ],
)
def test_bad_flags_stop_the_start(toy_folder, flags, cause):
    result = run("serve", toy_folder, "--load-format", "dummy", "--port", 0, *flags)
    assert result.returncode != 0
    assert cause in result.stdout + result.stderr
