"""Beam search, against Transformers' recorded beams and a plain search over the server's own logprobs."""

import json
import select
import time

import pytest

import toy
from harness import CHAT, COMPLETIONS, ROOT, until

FIXTURES = ROOT / "crates/engine/tests/fixtures"
RECORDED = json.loads((ROOT / "tests/beams.json").read_text())


@pytest.fixture
def start(launch):
    flags = ["--skip-tokenizer-init", "--dtype", "float32", "--threads", 1, "--port", 0]
    return lambda name, *more: launch("serve", FIXTURES / name, *flags, *more).ready()


def beams(server, prompt, **fields):
    choices = server.answer(prompt=prompt, use_beam_search=True, return_token_ids=True, **fields)["choices"]
    return [(choice["token_ids"], choice["finish_reason"]) for choice in choices]


@pytest.mark.parametrize("name", RECORDED)
def test_the_beams_are_those_of_transformers(start, name):
    prompts, right = RECORDED[name]["prompts"], RECORDED[name]["beams"]
    found = beams(start(name), prompts, n=4, max_tokens=20, ignore_eos=True)
    assert found == [(ids, "length") for ids in right]


@pytest.mark.parametrize("length_penalty", [-1, 0, 1, 2])
def test_beams_end_and_rank_as_in_a_search_that_never_stops_early(start, length_penalty):
    server, prompt, ends = start("llama3", "--masked-token-ids", 50), [5, 6, 7], set(range(0, 101, 6))

    def score(beam):
        return beam[0] / len(beam[1]) ** length_penalty

    live, ended = [(0.0, [])], []
    for _ in range(8):
        grown = []
        for logprob, ids in live:
            top = server.choice(prompt=prompt + ids, max_tokens=1, logprobs=7)["logprobs"]["top_logprobs"][0]
            steps = sorted(((value, int(token.split(":")[1])) for token, value in top.items()), reverse=True)
            grown += [(logprob + value, [*ids, token]) for value, token in steps if token != 50][:6]
        ended += [beam for beam in grown if beam[1][-1] in ends]
        live = sorted((beam for beam in grown if beam[1][-1] not in ends), reverse=True)[:3]
    right = [(ids, "stop" if ids[-1] in ends else "length") for _, ids in sorted(ended + live, key=score)[:-4:-1]]
    asked = {"stop_token_ids": [*ends], "ignore_eos": True, "length_penalty": length_penalty}
    assert beams(server, prompt, n=3, max_tokens=8, **asked) == right


def test_chat_and_python_search_alike_and_one_beam_is_greedy(serve, make_llm):
    from tokenmill.sampling_params import BeamSearchParams

    server, asked = serve(), {"max_tokens": 6, "ignore_eos": True}
    assert server.choice(CHAT, use_beam_search=True, logprobs=True, **asked) == server.choice(
        CHAT, logprobs=True, **asked
    )
    chat = server.answer(CHAT, use_beam_search=True, n=3, return_token_ids=True, **asked)
    (found,) = make_llm().beam_search({"prompt_token_ids": chat["prompt_token_ids"]}, BeamSearchParams(3, **asked))
    assert [beam.tokens for beam in found.sequences] == [
        chat["prompt_token_ids"] + choice["token_ids"] for choice in chat["choices"]
    ]
    assert found.sequences[0].cum_logprob > found.sequences[2].cum_logprob
    assert found.sequences[0].text.startswith("user: Describe a garden.")


def test_what_it_cannot_do_is_refused_and_it_can_be_aborted(serve):
    server = serve(env={"VLLM_SERVER_DEV_MODE": "1"})
    faults = {
        "stream": {"stream": True},
        "logit_bias": {"logit_bias": {"5": 1}},
        "structured output": {"structured_outputs": {"regex": "a"}},
        "10 beams": {"n": 11},
        "length_penalty": {"length_penalty": 1e9},
    }
    for cause, fields in faults.items():
        refusal = server.post(COMPLETIONS, use_beam_search=True, **fields)
        assert refusal.status_code == 400 and cause in refusal.text
    request = server.send(use_beam_search=True, n=2, **toy.ENDLESS)
    until(lambda: server.metric("generation_tokens_total") > 10)
    server.answer("/abort_requests")
    assert [choice["finish_reason"] for choice in json.load(request.getresponse())["choices"]] == ["abort"] * 2


def test_a_pause_aborts_it_or_waits_for_it(serve):
    server = serve(env={"VLLM_SERVER_DEV_MODE": "1"})
    for mode, tokens, reason in [("abort", toy.CONTEXT, "abort")] * 4 + [("wait", 300, "length")]:
        before = server.metric("generation_tokens_total")
        request = server.send(use_beam_search=True, n=2, max_tokens=tokens, ignore_eos=True)
        until(lambda before=before: server.metric("generation_tokens_total") > before)
        server.answer(f"/pause?mode={mode}")
        assert json.load(request.getresponse())["choices"][0]["finish_reason"] == reason
        server.answer("/resume")


def test_a_pause_holds_a_new_search_whole(serve):
    server = serve("--enable-sleep-mode", env={"VLLM_SERVER_DEV_MODE": "1"})
    first = server.send(use_beam_search=True, n=2, **toy.ENDLESS)
    until(lambda: server.metric("generation_tokens_total"))
    pause = server.send("/pause?mode=wait")
    until(lambda: server.http.get("/is_paused").json()["is_paused"])
    held = server.send(use_beam_search=True, n=2, max_tokens=9, ignore_eos=True, return_weight_versions=True)
    until(lambda: server.http.get("/load").json()["server_load"] == 2)
    before = server.metric("generation_tokens_total")
    until(lambda: server.metric("generation_tokens_total") > before + 10)
    assert not select.select([pause.sock], [], [], 0)[0]
    first.close()
    assert pause.getresponse().status == 200
    # None of these waits for the held search, or ends it.
    for route in ["/pause?mode=wait", "/pause?mode=abort", "/sleep?mode=wait", "/wake_up", "/sleep", "/wake_up"]:
        server.answer(route)
    server.answer("/update_weight_version", new_version="next")
    server.answer("/resume")
    versions = [choice["weight_versions"] for choice in json.load(held.getresponse())["choices"]]
    assert versions == [[{"version": "next", "start": 0, "end": 9}]] * 2


@pytest.mark.parametrize("level", [0, 1])
def test_a_sleep_does_not_wait_for_a_search_that_an_earlier_one_kept(serve, level):
    server = serve("--enable-sleep-mode")
    search = server.send(use_beam_search=True, n=2, **toy.ENDLESS)
    until(lambda: server.metric("generation_tokens_total"))
    for route in [f"/sleep?level={level}&mode=keep", f"/sleep?level={level}&mode=wait", "/wake_up"]:
        server.answer(route)
    before = server.metric("generation_tokens_total")
    until(lambda: server.metric("generation_tokens_total") > before + 10)
    search.close()


def test_held_requests_do_not_crowd_out_a_search_and_a_resume_ends_the_wait_for_it(serve):
    server = serve("--max-num-queued-reqs", 3, env={"VLLM_SERVER_DEV_MODE": "1"})
    search = server.send(use_beam_search=True, n=2, **toy.ENDLESS)
    until(lambda: server.metric("generation_tokens_total"))
    pause = server.send("/pause?mode=wait")
    until(lambda: server.http.get("/is_paused").json()["is_paused"])
    held = [server.send() for _ in range(4)]
    assert select.select([request.sock for request in held], [], [])[0]
    before = server.metric("generation_tokens_total")
    until(lambda: server.metric("generation_tokens_total") > before + 10)
    server.answer("/resume")
    assert pause.getresponse().status == 409
    assert not select.select([search.sock], [], [], 0)[0]


def test_its_steps_are_timed_from_their_own_start(serve):
    server, began = serve(), time.monotonic()
    server.answer(use_beam_search=True, n=2, max_tokens=100, ignore_eos=True)
    # Two steps run at a time.
    assert 0 < server.metric("e2e_request_latency_seconds_sum") <= 2 * (time.monotonic() - began)


def test_it_is_held_to_a_replys_limit_and_invents_no_beam(serve):
    server = serve("--max-reply-tokens", 100)
    assert "at most 100" in server.post(COMPLETIONS, use_beam_search=True, n=2, **toy.ENDLESS).text
    likeliest = server.choice(max_tokens=1, logprobs=20, return_tokens_as_token_ids=True)["logprobs"]["top_logprobs"][0]
    ids = [int(token.split(":")[1]) for token in likeliest]
    assert len(server.ids(use_beam_search=True, min_tokens=2, stop_token_ids=ids[:2])) >= 2
    assert "forbids too many" in server.post(COMPLETIONS, use_beam_search=True, min_tokens=2, stop_token_ids=ids).text
