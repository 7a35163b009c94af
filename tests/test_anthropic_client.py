"""The `anthropic` package against the server."""

import anthropic
import pytest

import toy
from harness import CHAT, MESSAGES, SMOL
from toy import BRIEF, SWITCH

GREEDY = {"model": SMOL, "max_tokens": 12, "extra_body": {"temperature": 0}}


def both_ways(messages_api, **ask):
    with messages_api.stream(**ask) as stream:
        return [stream.get_final_message(), messages_api.create(**ask)]


def test_a_message_is_the_chat_routes_answer(smol):
    api, system = smol.anthropic().messages, "You are a gardener."
    chat = smol.answer(CHAT, messages=[{"role": "system", "content": system}, *MESSAGES])
    counted = api.count_tokens(model=SMOL, messages=MESSAGES, system=system).input_tokens
    assert counted == chat["usage"]["prompt_tokens"]
    for message in both_ways(api, messages=MESSAGES, system=[{"type": "text", "text": system}], **GREEDY):
        assert [block.text for block in message.content] == [chat["choices"][0]["message"]["content"]]
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 12)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted


def test_a_stop_sequence_is_named(smol):
    text = smol.text(CHAT)
    stop = text[15:22]
    for message in both_ways(smol.anthropic().messages, messages=MESSAGES, stop_sequences=[stop], **GREEDY):
        assert (message.content[0].text, message.stop_reason) == (text[: text.find(stop)], "stop_sequence")
        assert message.stop_sequence == stop


def test_a_final_assistant_message_is_continued(smol):
    start = {"role": "assistant", "content": smol.text(CHAT, max_tokens=3)}
    rest = smol.anthropic().messages.create(messages=[*MESSAGES, start], **GREEDY).content[0].text
    assert start["content"] + rest == smol.text(CHAT, max_tokens=15)


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "set_lamp"}])
def test_thinking_and_tools(serve, choice):
    server = serve("--chat-template", toy.template("hermes", thinks=True, opening="<think>"))
    api, offer = server.anthropic().messages, {"model": "toy", "tools": [{"name": "set_lamp", "input_schema": SWITCH}]}
    ask = {"max_tokens": 200, "thinking": {"type": "enabled", "budget_tokens": 2}, "extra_body": {"logit_bias": BRIEF}}
    for message in both_ways(api, messages=MESSAGES, tool_choice=choice, **offer, **ask):
        thought, call = message.content
        assert (thought.thinking, call.name, call.input) == ("]]", "set_lamp", {"on": True})
        assert message.stop_reason == "tool_use"
        result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "lit"}]}
        history = [*MESSAGES, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        prompt = f"tool set_lamp\nuser: Describe a garden.;assistant: {toy.LAMP_CALL};tool: lit;assistant: <think>"
        assert api.count_tokens(messages=history, **offer).input_tokens == len(server.tokenize(prompt))
        assert api.create(messages=history, **offer, **ask).stop_reason == "end_turn"


def test_tools_that_are_hidden_are_not_counted(serve):
    server = serve("--chat-template", toy.template("hermes"), "--exclude-tools-when-tool-choice-none")
    api, ask = server.anthropic().messages, {"model": "toy", "messages": MESSAGES}
    unused = {"tools": [{"name": "set_lamp", "input_schema": SWITCH}], "tool_choice": {"type": "none"}}
    used = api.create(max_tokens=1, **ask, **unused).usage.input_tokens
    assert api.count_tokens(**ask, **unused).input_tokens == api.count_tokens(**ask).input_tokens == used


def test_errors_have_this_apis_shape(smol):
    with pytest.raises(anthropic.BadRequestError) as raised:
        smol.anthropic().messages.create(model=SMOL, messages=MESSAGES, max_tokens=0)
    assert raised.value.body["type"] == "error"
    assert "max_tokens" in raised.value.body["error"]["message"]
