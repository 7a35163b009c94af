"""Streams, stop strings and UTF-8."""

import pytest

import toy
from harness import CHAT, COMPLETIONS, choices_of, text_of

ENDS_BY_ITSELF = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 60}


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_a_stream_is_the_whole_answer_in_pieces(smol, route):
    whole = smol.answer(route)
    *chunks, last = smol.stream(route, stream_options={"include_usage": True})
    pieces = choices_of(chunks)
    assert text_of(*pieces) == text_of(*whole["choices"]) != ""
    assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert last["choices"] == []
    for count in ["prompt_tokens", "completion_tokens", "total_tokens"]:
        assert last["usage"][count] == whole["usage"][count]


@pytest.mark.parametrize(("route", "fields", "reason"), [(COMPLETIONS, {}, "length"), (CHAT, ENDS_BY_ITSELF, "stop")])
def test_text_that_almost_was_a_stop_string_is_released(smol, route, fields, reason):
    text = smol.text(route, **fields)
    pieces = choices_of(smol.stream(route, stop=text[-4:] + "@@@", **fields))
    assert (text_of(*pieces), pieces[-1]["finish_reason"]) == (text, reason)


def test_a_stop_string_is_found_across_any_token_border(smol):
    text = smol.text(max_tokens=7)
    for stop in {text[at : at + 5] for at in range(len(text) - 4)}:
        for pieces in [[smol.choice(stop=[stop])], choices_of(smol.stream(stop=[stop]))]:
            assert text_of(*pieces) == text[: text.find(stop)]
            assert (pieces[-1]["finish_reason"], pieces[-1]["stop_reason"]) == ("stop", stop)


def test_streamed_logprobs_keep_in_step_with_held_text(smol):
    fields = {"logprobs": True, "top_logprobs": 3, "stop": [smol.text(CHAT)[:20] + "@@"]}
    pieces = choices_of(smol.stream(CHAT, **fields))
    streamed = [entry for piece in pieces if piece["logprobs"] for entry in piece["logprobs"]["content"]]
    assert streamed == smol.choice(CHAT, **fields)["logprobs"]["content"]
    assert len(streamed) == 12


def test_a_character_of_several_tokens_arrives_whole_or_not_at_all(serve):
    server = serve()
    for limit in range(1, 13):
        fields = {"guided_regex": "🦩{30}", "max_tokens": limit}
        assert server.text(**fields) == text_of(*choices_of(server.stream(**fields))) == "🦩" * (limit // 4)


def test_usage_can_come_with_every_chunk(serve):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = serve().stream(stream_options=options, return_token_ids=True, ignore_eos=True)
    counts = [len(choice["token_ids"]) for choice in choices_of(chunks)]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [
        sum(counts[: at + 1]) for at in range(len(chunks))
    ]
    assert sum(counts) == 12


def test_stream_interval_groups_tokens(serve):
    pieces = choices_of(serve("--stream-interval", 5).stream(logit_bias=toy.favour("a")))
    assert [piece["text"] for piece in pieces] == ["a", "aaaaa", "aaaaa", "a"]


def test_a_silent_stream_gets_comments(serve):
    server = serve("--sse-keep-alive-interval", 0.01, env={"VLLM_SERVER_DEV_MODE": "1"})
    server.answer("/pause")
    assert server.send(stream=True).getresponse().readline() == b": keep-alive\n"
