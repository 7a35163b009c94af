"""The `openai` package against the server."""

from typing import Literal

import openai
import pydantic
import pytest

import toy
from harness import CHAT, MESSAGES, PROMPT, SMOL
from toy import BRIEF, LAMP


class Mood(pydantic.BaseModel):
    mood: Literal["calm", "wild"]


@pytest.fixture
def calling(serve):
    """A client of a model that thinks and calls tools."""
    template = toy.template("hermes", thinks=True, opening="<think>")
    return serve("--chat-template", template, env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"})


def test_completions(smol):
    client, ask = smol.openai(), {"model": SMOL, "prompt": PROMPT, "temperature": 0, "max_tokens": 12}
    whole = client.completions.create(logprobs=2, **ask)
    streamed = "".join(chunk.choices[0].text for chunk in client.completions.create(stream=True, **ask))
    assert whole.choices[0].text == streamed == "".join(whole.choices[0].logprobs.tokens) == smol.text()
    assert (whole.model, whole.object, whole.usage.completion_tokens) == (SMOL, "text_completion", 12)


def test_chat(smol):
    chat = smol.openai().chat.completions
    ask = {"model": SMOL, "messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    whole = chat.create(**ask)
    with chat.stream(stream_options={"include_usage": True}, **ask) as stream:
        streamed = stream.get_final_completion()
    for answer in (whole, streamed):
        assert answer.choices[0].message.content == "The capital of France is Paris."
        assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 8)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())


def test_models_and_errors(smol):
    client = smol.openai()
    assert [(model.id, model.owned_by) for model in client.models.list()] == [(SMOL, "vllm")]
    with pytest.raises(openai.NotFoundError, match="`other` does not exist"):
        client.chat.completions.create(model="other", messages=MESSAGES)
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model=SMOL, messages=MESSAGES, top_p=7, stream=True)
    assert raised.value.param == "top_p"


def test_parsing_into_a_model(smol):
    client = smol.openai()
    chat = client.chat.completions.parse(model=SMOL, messages=MESSAGES, response_format=Mood, temperature=0)
    response = client.responses.parse(model=SMOL, input=MESSAGES, text_format=Mood, temperature=0)
    assert isinstance(response.output_parsed, Mood)
    assert chat.choices[0].message.parsed.mood == response.output_parsed.mood


def test_chat_with_tools(calling):
    chat = calling.openai().chat.completions
    ask = {"model": "toy", "tools": [LAMP], "logit_bias": BRIEF, "extra_body": {"thinking_token_budget": 2}}
    whole = chat.create(messages=MESSAGES, tool_choice="required", **ask)
    with chat.stream(messages=MESSAGES, tool_choice="required", **ask) as stream:
        streamed = stream.get_final_completion()
    for choice in whole.choices + streamed.choices:
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("set_lamp", '{"on": true}')
        assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "]]")
        history = [*MESSAGES, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "lit"}]
        assert chat.create(messages=history, **ask).choices[0].finish_reason == "stop"


def test_responses(smol):
    responses = smol.openai().responses
    ask = {"model": SMOL, "input": MESSAGES[0]["content"], "temperature": 0, "max_output_tokens": 12}
    whole = responses.create(include=["message.output_text.logprobs"], top_logprobs=2, **ask)
    with responses.stream(**ask) as stream:
        events = list(stream)
    assert events[-1].type == "response.incomplete"
    streamed = events[-1].response
    deltas = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert whole.output_text == streamed.output_text == deltas == smol.text(CHAT)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [len(entry.top_logprobs) for entry in whole.output[0].content[0].logprobs] == [2] * 12
    openai.types.responses.Response.model_validate(whole.to_dict())


def test_a_stored_response_is_continued_without_its_instructions(smol):
    responses, ask = smol.openai().responses, {"model": SMOL, "temperature": 0, "max_output_tokens": 6}
    first = responses.create(input=MESSAGES, instructions="Be brief.", **ask)
    assert responses.retrieve(first.id).output == first.output
    second = responses.create(input="Go on.", previous_response_id=first.id, store=False, **ask)
    history = [*MESSAGES, {"role": "assistant", "content": first.output_text}, {"role": "user", "content": "Go on."}]
    chat = smol.answer(CHAT, messages=history, max_tokens=6)
    assert second.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert second.output_text == chat["choices"][0]["message"]["content"]
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(second.id)


def test_nothing_is_stored_unless_the_operator_says_so(serve):
    responses = serve().openai().responses
    first = responses.create(model="toy", input="Hi", max_output_tokens=1)
    with pytest.raises(openai.NotFoundError, match="VLLM_ENABLE_RESPONSES_API_STORE"):
        responses.create(model="toy", input="Go on.", previous_response_id=first.id)


def test_responses_with_reasoning_and_tools(calling):
    responses = calling.openai().responses
    extra = {"thinking_token_budget": 2, "logit_bias": BRIEF}
    ask = {"model": "toy", "tools": [{"type": "function"} | LAMP["function"]], "extra_body": extra}
    with responses.stream(input=MESSAGES, tool_choice={"type": "function", "name": "set_lamp"}, **ask) as stream:
        streamed = stream.get_final_response()
    for response in [streamed, responses.create(input=MESSAGES, tool_choice="required", **ask)]:
        reasoning, call = response.output
        assert (reasoning.content[0].text, call.name, call.arguments) == ("]]", "set_lamp", '{"on": true}')
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "lit"}
        by_id = responses.create(input=[result], previous_response_id=response.id, **ask)
        in_full = responses.create(input=[*MESSAGES, *response.output, result], **ask)
        prompt = f"tool set_lamp\nuser: Describe a garden.;assistant: {toy.LAMP_CALL};tool: lit;assistant: <think>"
        assert by_id.usage.input_tokens == in_full.usage.input_tokens == len(calling.tokenize(prompt))


def test_an_aborted_response_ends_as_failed(serve):
    server = serve(env={"VLLM_SERVER_DEV_MODE": "1"})
    stream = server.openai().responses.create(model="toy", input="Hi", stream=True, extra_body={"ignore_eos": True})
    server.wait_for(running=1, waiting=0)
    server.answer("/abort_requests")
    *_, last = stream
    assert (last.type, last.response.status, last.response.output[-1].status) == (
        "response.failed",
        "cancelled",
        "incomplete",
    )


def test_automatic_truncation_drops_whole_turns_and_leaves_room_to_answer(serve):
    responses = serve("--max-model-len", 100).openai().responses
    turns = [{"role": role, "content": "12345678"} for _ in range(20) for role in ("user", "assistant")][:-1]
    ask = {"model": "toy", "truncation": "auto", "extra_body": {"ignore_eos": True}}
    usage = responses.create(input=turns, instructions="Hi", **ask).usage
    kept = "system: Hi\nuser: 12345678\nassistant: 12345678\nuser: 12345678\nassistant: "
    assert (usage.input_tokens, usage.output_tokens) == (len(kept), 100 - len(kept))
    assert responses.create(input="x" * 500, **ask).usage.output_tokens == 25
    assert responses.create(input="x" * 500, max_output_tokens=40, **ask).usage.output_tokens == 40
    assert responses.create(input="x" * 500, max_output_tokens=99, **ask).usage.input_tokens == 50
