"""Scores of outputs and of prompts."""

import json
import math
from functools import partial

import pytest

import toy
from harness import CHAT, MESSAGES, PROMPT, at_once, choices_of


@pytest.mark.parametrize("limit", [0, 1])
def test_echo_scores_the_prompt(smol, limit):
    answer = smol.answer(echo=True, logprobs=1, max_tokens=limit)
    choice, usage = answer["choices"][0], answer["usage"]
    lists = choice["logprobs"]
    assert {len(values) for values in lists.values()} == {usage["prompt_tokens"] + limit}
    assert [at for at, value in enumerate(lists["token_logprobs"]) if value is None] == [0]
    assert usage["completion_tokens"] == limit
    assert choice["text"] == PROMPT + smol.text(max_tokens=limit) == "".join(lists["tokens"])
    assert lists["text_offset"] == [len("".join(lists["tokens"][:at])) for at in range(len(lists["tokens"]))]


def test_no_alternative_is_lost_to_another_of_the_same_spelling(serve):
    server, fields = serve(), {"prompt": "一二三四", "echo": True, "logprobs": 20, "ignore_eos": True}
    spelt, by_id = (server.choice(return_tokens_as_token_ids=ids, **fields)["logprobs"] for ids in (False, True))
    assert any(key.startswith("token_id:") for top in spelt["top_logprobs"][1:] for key in top)
    for at, top in list(enumerate(spelt["top_logprobs"]))[1:]:
        assert list(top.values()) == list(by_id["top_logprobs"][at].values())
        assert top[spelt["tokens"][at]] == spelt["token_logprobs"][at]


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.parametrize("fields", [{"echo": True, "temperature": 1, "top_k": 1}, {"temperature": 0.01, "top_p": 0.3}])
def test_every_logprob_is_a_finite_number(serve, mode, fields):
    lists = serve("--logprobs-mode", mode).choice(logprobs=5, ignore_eos=True, **fields)["logprobs"]
    values = lists["token_logprobs"][1:] + [value for top in lists["top_logprobs"][1:] for value in top.values()]
    assert all(-9999 <= value <= 0 for value in values)


def test_each_request_gets_its_own_number_of_alternatives(smol):
    calls = [partial(smol.choice, CHAT, logprobs=True, top_logprobs=count, max_tokens=4) for count in (None, 0, 1, 5)]
    for call, together, count in zip(calls, at_once(calls), [0, 0, 1, 5], strict=True):
        assert together == call()
        tops = [[other["logprob"] for other in entry["top_logprobs"]] for entry in together["logprobs"]["content"]]
        assert [len(top) for top in tops] == [count] * 4
        assert all(top == sorted(top, reverse=True) for top in tops)


@pytest.mark.parametrize("length", [15, 16, 17, 33, 200])
def test_prompt_scores_do_not_depend_on_the_cache(smol, length):
    prompt = list(range(1000, 1000 + length))
    score = partial(smol.choice, prompt=prompt, echo=True, logprobs=1, max_tokens=0)
    cold, again = score(cache_salt=f"cold {length}"), score(cache_salt=f"cold {length}")
    smol.choice(prompt=prompt, max_tokens=1, cache_salt=f"plain {length}")
    assert cold == again == score(cache_salt=f"plain {length}")
    assert len(cold["logprobs"]["token_logprobs"]) == length


def test_scoring_a_sampled_token_gives_the_same_bits(smol):
    sampled = smol.choice(logprobs=0, return_token_ids=True)
    ids = sampled["token_ids"]
    scores = smol.choice(prompt=sampled["prompt_token_ids"] + ids, prompt_logprobs=0, max_tokens=0)["prompt_logprobs"]
    scored = [position[str(id)] for position, id in zip(scores[-len(ids) :], ids, strict=True)]
    assert [entry["logprob"] for entry in scored] == sampled["logprobs"]["token_logprobs"]
    assert {entry["rank"] for entry in scored} == {1}


def test_each_logprobs_mode_reports_its_own_stage(serve):
    def reported(mode):
        server = serve("--logprobs-mode", mode, "--max-logprobs", -1, "--return-tokens-as-token-ids")
        choice = server.choice(logprobs=-1, max_tokens=1, temperature=0.5, top_k=3, logit_bias={"65": 50})
        return {name: value for name, value in choice["logprobs"]["top_logprobs"][0].items() if value > -9999}

    def normalised(logits):
        total = math.log(sum(map(math.exp, logits.values())))
        return pytest.approx({name: logit - total for name, logit in logits.items()}, abs=1e-3)

    logits = reported("raw_logits")
    assert len(logits) == toy.VOCABULARY
    assert logits != normalised(logits)
    assert reported("raw_logprobs") == normalised(logits)
    logits["token_id:65"] += 50
    kept = {name: logits[name] / 0.5 for name in sorted(logits, key=logits.get)[-3:]}
    assert reported("processed_logits") == pytest.approx(kept, abs=1e-3)
    assert reported("processed_logprobs") == normalised(kept)


def test_bytes_are_the_tokens_own(serve):
    choice = serve().choice(CHAT, logprobs=True, logit_bias={str(0xF0): 100}, max_tokens=1)
    assert choice["logprobs"]["content"][0]["bytes"] == [0xF0]


def test_replies_and_events_that_are_written_piece_by_piece_are_whole(serve):
    """Each of these takes over 4 MiB, and is compared with a stream's short events or with fewer alternatives."""
    server, count = serve("--max-logprobs", -1), 300
    fields = {"temperature": 0, "ignore_eos": True, "top_logprobs": -1, "logit_bias": toy.favour("a")}
    chat = {"logprobs": True, "max_tokens": count} | fields
    whole = server.post(CHAT, **chat)
    assert "content-length" not in whole.headers
    streamed = [choice["logprobs"] for choice in choices_of(server.stream(CHAT, **chat))]
    entries = [entry for logprobs in streamed if logprobs for entry in logprobs["content"]]
    assert len(entries) == count and whole.json()["choices"][0]["logprobs"]["content"] == entries

    asked = {"input": MESSAGES, "max_output_tokens": count, "include": ["message.output_text.logprobs"]} | fields
    last_line = server.post("/v1/responses", stream=True, **asked).text.strip().rsplit("\ndata: ", 1)[1]
    for response in [server.answer("/v1/responses", **asked), json.loads(last_line)["response"]]:
        assert response["output"][0]["content"][0]["logprobs"] == entries

    scored = {"prompt": [1] * count, "max_tokens": 1}
    (chunk,) = choices_of(server.stream(prompt_logprobs=-1, **scored))
    assert chunk["prompt_logprobs"] == server.choice(prompt_logprobs=-1, **scored)["prompt_logprobs"]
    few = server.choice(prompt_logprobs=1, **scored)["prompt_logprobs"]
    assert all(some.items() <= every.items() for some, every in zip(few[1:], chunk["prompt_logprobs"][1:], strict=True))


def test_offsets_count_a_character_once_however_many_tokens_it_takes(serve):
    choice = serve().choice(prompt="😀é a", echo=True, logprobs=0, max_tokens=0)
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 1, 1, 2, 2, 3]
