"""What a reinforcement-learning trainer calls besides generation."""

import json
import math

import pytest

import tensors
import toy
from harness import CHAT, COMPLETIONS, PROMPT, at_once, until
from toy import ENDLESS

CONTROL = {"VLLM_SERVER_DEV_MODE": "1"}
GENERATE = "/inference/v1/generate"
REAL_WEIGHTS = ["--load-format", "auto", "--enable-prompt-tokens-details"]
SCORED = {"prompt": list(range(200)), "logprobs": 1, "prompt_logprobs": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return [tensors.weights(toy.write(tmp_path_factory.mktemp("weights")), seed) for seed in (1, 2)]


def choice_of(connection):
    return json.load(connection.getresponse())["choices"][0]


def test_requests_are_aborted_by_id_or_all_at_once(serve):
    server = serve("--enable-scale-out", env=CONTROL)
    requests = [server.send(request_id=name, **ENDLESS) for name in ["one", "two", "three", "four"]]
    server.wait_for(running=4, waiting=0)
    assert server.answer("/abort_requests", request_ids=["cmpl-one", "nobody"]) == {"status": "aborted", "aborted": 1}
    assert choice_of(requests[0])["finish_reason"] == "abort"
    for ids in ([], ["two"]):
        response = server.post("/inference/v1/abort_requests", request_ids=ids)
        assert (response.status_code, response.text) == (200, "")
    assert choice_of(requests[1])["finish_reason"] == "abort"
    server.wait_for(running=2, waiting=0)

    server.answer("/pause?mode=keep")
    requests.append(server.send())
    until(lambda: server.http.get("/load").json() == {"server_load": 3})
    assert server.answer("/abort_requests")["aborted"] == 3
    assert [choice_of(request)["finish_reason"] for request in requests[2:]] == ["abort"] * 3


def test_the_routes_that_change_things_are_off_by_default(serve):
    server = serve()
    routes = ["/abort_requests", "/update_weights", "/load_lora_adapter", "/skyrl/v1/load_lora_adapter"]
    assert (
        {server.post(route).status_code for route in routes} == {server.http.get("/server_info").status_code} == {404}
    )
    assert server.post("/inference/v1/abort_requests", request_ids=["a"]).status_code == 403


def test_new_weights_answer_as_a_cold_server_does(serve, checkpoints, tmp_path):
    lora = ["--lora-modules", f"a={tensors.adapter(tmp_path, 1)}"]
    server, cold = (serve(*REAL_WEIGHTS, *lora, model=folder, env=CONTROL) for folder in checkpoints)
    before = [server.choice(model=model, **SCORED) for model in ["toy", "a"]]
    server.answer("/update_weights", weight_dir=checkpoints[1])
    for model, old in zip(["toy", "a"], before, strict=True):
        answer = server.answer(model=model, **SCORED)
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert answer["choices"][0] == cold.choice(model=model, **SCORED) != old


def test_a_request_paused_across_an_update_goes_on_with_the_new_weights(serve, checkpoints):
    server, cold = (serve(*REAL_WEIGHTS, model=folder, env=CONTROL) for folder in checkpoints)
    choice, done = server.across_a_pause(lambda: server.answer("/update_weights", weight_dir=checkpoints[1]), **ENDLESS)
    so_far, rest = choice["prompt_token_ids"] + choice["token_ids"][:done], choice["token_ids"][done:]
    assert rest == cold.ids(prompt=so_far, max_tokens=len(rest), ignore_eos=True)


def test_a_refused_update_changes_nothing(serve, checkpoints, tmp_path):
    server = serve(*REAL_WEIGHTS, model=checkpoints[0], env=CONTROL)
    before = server.choice(**SCORED)
    cases = [
        (tensors.weights(tmp_path / "nan", 2, last=math.nan), "NaN"),
        (tensors.weights(tmp_path / "part", 2, without="lm_head"), "no tensor `lm_head.weight`"),
        (
            tensors.weights(toy.write(tmp_path / "other", num_hidden_layers=1), 2),
            "its layers number 1, and the served one's 2",
        ),
        (
            tensors.weights(toy.write(tmp_path / "eps", rms_norm_eps=0.5), 2),
            "another model: its config gives 0.5 for `eps`",
        ),
        (str(tmp_path), "no .safetensors"),
        (str(tmp_path / "missing"), "not a folder"),
    ]
    for folder, cause in cases:
        assert cause in server.refusal("/update_weights", weight_dir=folder)["message"]
    assert "NCCL" in server.refusal("/update_weights", update_info={"names": ["lm_head.weight"]})["message"]
    assert "NCCL" in server.refusal("/init_weight_transfer_engine", init_info={})["message"]
    assert server.choice(**SCORED) == before


@pytest.mark.parametrize("fields", [{}, {"guided_regex": "[a-f]{9}"}, {"logit_bias": {"70": 1}, "top_k": 9}], ids=str)
def test_a_rendered_request_gives_the_same_tokens(serve, tmp_path, fields):
    server = serve("--enable-scale-out", model=toy.write(tmp_path, {"temperature": 0.7, "repetition_penalty": 1.5}))
    ask = {"max_tokens": 20, "seed": 1, "temperature": None} | fields
    chat = server.answer(f"{CHAT}/render", messages=[{"role": "user", "content": "Hi"}], **ask)
    assert bytes(chat["token_ids"]) == b"user: Hi\nassistant: "
    assert server.choice(GENERATE, **chat)["token_ids"] == server.ids(prompt=chat["token_ids"], **ask)
    rendered = server.answer(f"{COMPLETIONS}/render", prompt=[PROMPT, "b"], **ask)
    found = [server.choice(GENERATE, **body)["token_ids"] for body in rendered]
    assert found == [server.ids(prompt=prompt, **ask) for prompt in [PROMPT, "b"]]
    assert "out of vocabulary" in server.refusal(f"{COMPLETIONS}/render", prompt=[10**6])["message"]


def test_the_server_tells_its_settings(serve):
    server = serve("--logprobs-mode", "processed_logprobs", "--max-logprobs", 100, env=CONTROL)
    config = server.http.get("/server_info?config_format=json").json()["vllm_config"]["model_config"]
    assert (config["logprobs_mode"], config["max_logprobs"]) == ("processed_logprobs", 100)
    assert "'max_logprobs': 100" in server.http.get("/server_info").json()["vllm_config"]


def test_eight_scorings_of_one_prompt_cost_one_prefill(serve):
    server = serve()
    ask = {"prompt": [7 * at % 251 for at in range(4000)], "prompt_logprobs": 1, "max_tokens": 1}
    choices = at_once([lambda: server.choice(**ask)] * 8)
    assert choices == [choices[0]] * 8
    assert server.metric("prompt_tokens_by_source_total", source="local_compute") <= 4000 + 7 * 32


def test_each_request_can_log_its_timings(serve):
    server = serve("--enable-log-timings", env=CONTROL)
    server.answer(request_id="x", prompt=[1, 2, 3], n=2, temperature=1)
    about = r"\[vLLM timing\] generate req=cmpl-x prompt_len=3 max_tokens=12 n=2 lora_id=None"
    queue, total, first = map(float, server.logged(rf"{about} queue_s=(\S+) total_s=(\S+) first_tok_s=(\S+)").groups())
    assert 0 <= queue <= first <= total

    server.answer("/pause")
    held = server.send(request_id="y")
    until(lambda: server.answer("/abort_requests")["aborted"])
    server.logged(r"req=cmpl-y .* queue_s=None total_s=\S+ first_tok_s=None")
    held.close()
