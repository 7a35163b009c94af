"""The rollout sweep, against Tokenmill by both routes."""

import itertools
import signal

import pytest

from harness import until

# What scripts that read such files rely on.
SHAPE = "case_idx kind n_prompts n_samples prompt_logprobs prompt_reuse repeat ts"
FIELDS = {
    "meta": "base_url create_training_client_s filler_id gen_max_tokens git_sha kind label model n_prompts n_samples "
    "prompt_len prompt_logprobs prompt_reuse rank repeats sampling_session_id save_weights_and_get_sampling_client_s "
    "tokenizer_vocab_size ts unique_batches",
    "case": f"{SHAPE} poll_s topk_prompt_logprobs",
    "request": f"{SHAPE} batch_wall_s client_total_s error gen_max_tokens ok output_tokens prompt_len prompt_token0 "
    "req_idx request_id sequences",
}
ONE_CASE = ["--n-samples", 1, "--prompt-logprobs", 0, "--prompt-reuse", "unique", "--prompt-len", 8, "--ignore-eos"]


@pytest.fixture
def trainer(serve, tmp_path):
    flags = ["--enable-tinker", "--state-dir", tmp_path / "state", "--enable-prompt-tokens-details", "--block-size", 16]
    return serve(*flags)


def of_kind(kind, done):
    return [line for line in done.lines if line["kind"] == kind]


@pytest.mark.parametrize("route", [["openai"], ["tinker"], ["tinker", "--rank", 0, "--filler-id", 97]])
def test_every_case_is_run_and_only_a_batch_of_one_prompt_hits_the_cache(bench, trainer, route):
    flags = ["--n-prompts", "1,3", "--n-samples", "1,2", "--prompt-len", 33, "--gen-max-tokens", 4, "--ignore-eos"]
    done = bench(trainer.url, *flags, "--route", *route, "--label", "a", command="rollout", tokenizer=None).end()
    assert all(set(FIELDS[line["kind"]].split()) <= line.keys() and list(line) == sorted(line) for line in done.lines)
    (meta,) = of_kind("meta", done)
    assert (meta["model"], meta["label"], meta["tokenizer_vocab_size"]) == ("toy", "a", 256)
    assert (meta["create_training_client_s"] is not None) == (route == ["tinker"])

    cases, requests = of_kind("case", done), of_kind("request", done)
    found = [(case["n_prompts"], case["n_samples"], case["prompt_reuse"], case["prompt_logprobs"]) for case in cases]
    assert found == list(itertools.product([1, 3], [1, 2], ["same_prompt", "unique_prompts"], [0, 1]))
    for case in cases:
        batch = [request for request in requests if request["case_idx"] == case["case_idx"]]
        assert [request["req_idx"] for request in batch] == list(range(case["n_prompts"]))
        for request in batch:
            assert request["ok"] and 0 < request["client_total_s"] <= request["batch_wall_s"]
            assert (request["sequences"], request["output_tokens"]) == (case["n_samples"], 4 * case["n_samples"])
        followers = (case["n_prompts"] - 1) * (case["prompt_reuse"] == "same_prompt")
        assert 16 * followers <= sum(request["cached_tokens"] for request in batch) <= 32 * followers
    assert trainer.metric("generation_tokens_total") == 1 + sum(request["output_tokens"] for request in requests)
    seconds = requests[-1]["batch_wall_s"]
    row = ["3 x 2, unique, logprobs", f"{seconds:.2f} sec", f"{24 / seconds:.2f} tokens/sec", "0.00%", "0"]
    assert done.tables()[0][-1] == row
    assert trainer.http.get("/api/v1/sessions").json()["sessions"] == []


@pytest.mark.parametrize("route", ["openai", "tinker"])
def test_ctrl_c_leaves_the_lines_so_far_and_an_idle_server(bench, trainer, route):
    flags = [*ONE_CASE, "--n-prompts", 2, "--gen-max-tokens", 300_000, "--route", route]
    running = bench(trainer.url, *flags, command="rollout")
    trainer.wait_for(running=2, waiting=0)
    assert [line["kind"] for line in running.lines] == ["meta", "case"]
    running.process.send_signal(signal.SIGINT)
    requests = of_kind("request", running.end(130))
    assert [(line["ok"], line["error"], line["batch_wall_s"]) for line in requests] == [
        (False, "interrupted", None)
    ] * 2
    trainer.wait_for(running=0, waiting=0)


@pytest.mark.parametrize("route", ["openai", "tinker"])
def test_a_case_that_fails_is_written_down_and_the_sweep_goes_on(bench, trainer, route):
    flags = ["--n-prompts", 1, "--n-samples", 1, "--prompt-len", 8, "--gen-max-tokens", 2, "--prompt-reuse", "same"]
    flags += ["--prompt-logprobs", "1,0", "--topk-prompt-logprobs", 99, "--repeats", 2, "--route", route]
    done = bench(trainer.url, *flags, command="rollout").end(1)
    requests = of_kind("request", done)
    assert [(line["repeat"], line["ok"]) for line in requests] == [(0, False), (1, False), (0, True), (1, True)]
    assert "20" in requests[0]["error"] and done.tables()[0][1][1:] == ["N/A", "N/A", "N/A", "2"]


def test_a_server_that_dies_leaves_every_request_with_its_cause(bench, trainer):
    running = bench(trainer.url, *ONE_CASE, "--n-prompts", "1,1", "--gen-max-tokens", 300_000, command="rollout")
    until(lambda: trainer.metric("generation_tokens_total") > 1)
    trainer.process.kill()
    errors = [line["error"] for line in of_kind("request", running.end(1))]
    assert len(errors) == 2 and all("connect" in error for error in errors)


def test_the_tinker_route_says_what_a_server_lacks(bench, serve):
    assert "--enable-tinker" in bench(serve().url, "--route", "tinker", command="rollout").end(1).said


def test_an_older_tinker_server_is_waited_for_and_held_to_what_was_asked(bench, mock):
    def sampled(*lengths, **fields):
        return 200, {"sequences": [{"tokens": [1] * length} for length in lengths]} | fields

    pending, scores = [(408, {}), (200, {"type": "try_again"})], {"prompt_logprobs": [None] + [-1.0] * 7}
    canned = {
        "create_session": [(200, {"session_id": "s"})],
        "create_sampling_session": [(200, {"sampling_session_id": "p"})],
        "asample": [(429, {}), (200, {"request_id": "r"})],
        "retrieve_future": [sampled(1), *pending, sampled(3, 4, **scores), sampled(3, **scores), sampled(3, 4)],
    }
    server = mock(canned={f"/api/v1/{route}": replies for route, replies in canned.items()})
    flags = ["--n-prompts", 1, "--n-samples", 2, "--prompt-logprobs", 1, "--prompt-reuse", "same", "--prompt-len", 8]
    done = bench(server.url, *flags, "--repeats", 3, "--route", "tinker", "--rank", 0, command="rollout").end(1)
    assert [(line["output_tokens"], line["error"]) for line in of_kind("request", done)] == [
        (7, None),
        (0, "1 samples came back, of 2"),
        (0, "0 prompt logprobs came back, of 8"),
    ]


def test_a_sample_that_the_server_gave_up_is_a_failure(bench, mock):
    usage = {"completion_tokens": 1}
    reasons = ["length", "stop", "abort", "error"]
    replies = [(200, {"choices": [{"finish_reason": reason}], "usage": usage}) for reason in reasons]
    server = mock(canned={"/v1/completions": replies})
    flags = ["--n-prompts", 1, "--n-samples", 1, "--prompt-logprobs", 0, "--prompt-reuse", "same", "--prompt-len", 8]
    done = bench(server.url, *flags, "--repeats", 3, command="rollout").end(1)
    given_up = [f"the server ended the reply with the reason `{reason}`" for reason in reasons[2:]]
    assert [line["error"] for line in of_kind("request", done)] == [None, *given_up]
