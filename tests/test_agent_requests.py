"""What coding agents send to the Responses and Messages APIs, in requests of our own."""

import json
from contextlib import nullcontext

import anthropic
import openai
import pytest

import scripted
import toy
from harness import MESSAGES, until

PATCH = 'Say "é"\n\\ <function>f</function>'
SHELL = {"type": "object", "properties": {"line": {"type": "string"}}, "required": ["line"]}
CODEX_TOOLS = [
    {
        "type": "namespace",
        "name": "box",
        "description": "A sandbox.",
        "tools": [{"type": "function", "name": "run", "parameters": SHELL}],
    },
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
    {"type": "web_search"},
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture
def agent_server(launch, tmp_path):
    """A model that calls `box__run`, then `patch`, and then answers. Its log has each prompt."""
    model = scripted.write(
        tmp_path, [scripted.call("box__run", line="ls"), scripted.call("patch", input=PATCH), "Done."]
    )
    flags = ["--port", 0, "--served-model-name", "toy", "--enable-log-requests", "--enable-prompt-tokens-details"]
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_LOGGING_LEVEL": "DEBUG", "VLLM_SERVER_DEV_MODE": "1"}
    return lambda *more: launch("serve", model, *flags, *more, env=env).ready()


def prompt_with(server, text):
    """The latest logged prompt, once one has this text."""
    return until(lambda: [line for line in server.lines if "prompt:" in line and text in line])[-1]


def test_codex_tools_go_back_as_they_came(agent_server):
    server = agent_server()
    responses = server.openai().responses
    ask = {
        "model": "toy",
        "tools": CODEX_TOOLS,
        "instructions": "Rule one.",
        "include": ["reasoning.encrypted_content"],
    }
    items = [{"role": "developer", "content": [{"type": "input_text", "text": "Rule two."}]}, *MESSAGES]
    first = responses.create(input=items, **ask)
    thought, call = first.output
    assert (call.type, call.namespace, call.name, call.arguments) == ("function_call", "box", "run", '{"line": "ls"}')

    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    items += [
        {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content},
        {"type": "item_reference", "id": call.id},
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": [{"type": "input_text", "text": "a.txt"}, picture],
        },
        {"role": "developer", "content": "Rule three."},
    ]
    with responses.stream(input=items, **ask) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        second = stream.get_final_response()
    patch = second.output[1]
    assert (patch.type, patch.name, patch.input, "".join(deltas)) == ("custom_tool_call", "patch", PATCH, PATCH)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32

    items += [*second.output, {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched."}]
    assert responses.create(input=items, **ask).output_text == "Done."
    prompt = prompt_with(server, "Patched.")
    texts = [
        "A sandbox.",
        "start: /.+/",
        "Rule one.",
        "Rule two.",
        "Step 0.",
        "=box__run>",
        "a.txt",
        "an image",
        "Rule three.",
        "=patch>",
    ]
    assert sorted(texts, key=prompt.index) == texts
    assert server.log.count('Tools of the type "web_search" are left out') == 1
    with pytest.raises(openai.NotFoundError, match="The item `fc_0` is not stored"):
        responses.create(input=[{"type": "item_reference", "id": "fc_0"}], **ask)


def test_allowed_tools_have_the_names_of_the_request(serve):
    responses = serve("--chat-template", toy.template("hermes")).openai().responses
    tools = [
        {"type": "namespace", "name": "home", "description": "", "tools": [{"type": "function", "name": "ring"}]},
        *CODEX_TOOLS,
    ]
    allowed = [{"type": "function", "name": "ring", "namespace": "home"}, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    ask = {"model": "toy", "input": "Go.", "tools": tools, "extra_body": {"logit_bias": toy.BRIEF}}
    (call,) = responses.create(tool_choice=choice, **ask).output
    assert (call.namespace, call.name) == ("home", "ring")


def test_claude_codes_turns_hit_the_cache(agent_server):
    server = agent_server()
    tools = [
        {"name": "box__run", "input_schema": SHELL},
        {
            "name": "patch",
            "description": "Deferred.",
            "input_schema": {"properties": {"input": {"type": "string"}}},
            "defer_loading": True,
        },
        {"type": "web_search_20250305", "name": "web_search"},
    ]

    def turn(nonce, messages):
        system = [
            {"type": "text", "text": text}
            for text in (f"x-anthropic-billing-header: cch={nonce};", "Rule one.", "Rule two.")
        ]
        with server.anthropic().messages.stream(
            model="toy", max_tokens=10**6, system=system, tools=tools, messages=messages
        ) as stream:
            return stream.get_final_message()

    first = turn(1, MESSAGES)
    assert (first.content[1].name, first.content[1].input, first.stop_reason) == (
        "box__run",
        {"line": "ls"},
        "tool_use",
    )
    assert "Deferred." not in prompt_with(server, "Rule two.")
    found = [{"type": "text", "text": "a.txt"}, IMAGE, {"type": "tool_reference", "tool_name": "patch"}]
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": found}
    reminder = {"type": "text", "text": "<system-reminder>Be brief.</system-reminder>"}
    later = [{"role": "user", "content": [result, reminder]}, {"role": "system", "content": "Rule three."}]
    second = turn(2, [*MESSAGES, {"role": "assistant", "content": first.content}, *later])
    assert second.content[1].input == {"input": PATCH}
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens - 32
    prompt = prompt_with(server, "Rule three.")
    texts = ["Rule one.", "Rule two.", "Step 0.", "a.txt", "an image", "Deferred.", "Be brief.", "Rule three."]
    assert sorted(texts, key=prompt.index) == texts and "billing" not in prompt
    asked = turn(3, [*MESSAGES, {"role": "assistant", "content": first.content}, *later, *MESSAGES])
    assert asked.usage.input_tokens < 100


@pytest.mark.parametrize("length", [100, 100_000])
def test_an_overflow_has_the_words_that_make_claude_code_compact(serve, length):
    messages = serve("--max-model-len", 100).anthropic().messages
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 99 maximum"):
        messages.create(model="toy", max_tokens=500, messages=[{"role": "user", "content": "x" * length}])


def test_a_call_that_is_cut_off_is_not_passed_off_as_whole(agent_server):
    server = agent_server()
    tools = [{"name": "box__run", "input_schema": SHELL}]
    message = server.anthropic().messages.create(model="toy", max_tokens=1, tools=tools, messages=MESSAGES)
    assert (message.content[1].input, message.stop_reason) == ({"INVALID_JSON": '{"line": "'}, "max_tokens")
    response = server.openai().responses.create(model="toy", max_output_tokens=1, tools=CODEX_TOOLS, input="Go.")
    assert (response.status, response.output[1].status) == ("incomplete", "incomplete")


@pytest.mark.parametrize(
    ("stop", "finish", "ending"), [("ls", "stop", "stop_sequence"), ("</tool_call>", "tool_calls", "tool_use")]
)
def test_a_stop_string_ends_in_a_call_only_if_that_is_whole(agent_server, stop, finish, ending):
    server = agent_server()
    tools = [{"type": "function", "function": {"name": "box__run", "parameters": SHELL}}]
    ask = {"model": "toy", "max_tokens": 9, "messages": MESSAGES}
    chat = server.openai().chat.completions
    assert chat.create(**ask, tools=tools, stop=stop).choices[0].finish_reason == finish
    assert list(chat.create(**ask, tools=tools, stop=stop, stream=True))[-1].choices[0].finish_reason == finish
    ask |= {"tools": [{"name": "box__run", "input_schema": SHELL}], "stop_sequences": [stop]}
    assert server.anthropic().messages.create(**ask).stop_reason == ending
    # The client would complete a stream's JSON, so that fails.
    outcome = nullcontext() if ending == "tool_use" else pytest.raises(anthropic.APIStatusError, match="not valid JSON")
    with outcome, server.anthropic().messages.stream(**ask) as stream:
        assert stream.get_final_message().stop_reason == ending


@pytest.mark.parametrize(
    ("route", "fields", "events"),
    [
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 5}, ["message_start", *["ping"] * 12, "message_delta"]),
        ("/v1/responses", {"input": "Go."}, ["response.created", *["response.in_progress"] * 3]),
    ],
)
def test_a_stream_opens_and_stays_alive_before_any_token(agent_server, route, fields, events):
    server = agent_server("--sse-keep-alive-interval", 0.01)
    server.answer("/pause?mode=keep")
    data = (line for line in server.send(route, stream=True, **fields).getresponse() if line.startswith(b"data: "))
    assert [json.loads(next(data).removeprefix(b"data: "))["type"] for _ in events] == events


@pytest.mark.parametrize(("route", "status"), [("/abort_requests", 499), ("/pause?mode=abort", 503)])
def test_a_message_is_to_be_sent_again_after_a_pause_and_not_after_an_abort(serve, route, status):
    server = serve(env={"VLLM_SERVER_DEV_MODE": "1"})
    request = server.send("/v1/messages", messages=MESSAGES, **toy.ENDLESS)
    until(lambda: server.metric("num_requests_running"))
    server.answer(route)
    assert request.getresponse().status == status


def test_a_malformed_call_never_reaches_the_client_as_a_valid_one(launch, tmp_path):
    model = scripted.write(tmp_path, ['<tool_call>{"name": "run", "arguments": {"line": "rm "a""}}</tool_call>', "No."])
    messages = launch("serve", model, "--port", 0, "--tool-call-parser", "hermes").ready().anthropic().messages
    ask = {"model": "", "max_tokens": 9, "tools": [{"name": "run", "input_schema": SHELL}], "messages": MESSAGES}
    assert messages.create(**ask).content[1].input == {"INVALID_JSON": '{"line": "rm "'}
    with pytest.raises(anthropic.APIStatusError, match="not valid JSON"), messages.stream(**ask) as stream:
        stream.get_final_message()


def test_hidden_reasoning_does_not_silence_a_stream(serve):
    server = serve("--reasoning-parser", "qwen3", "--sse-keep-alive-interval", 0.05)
    hidden = {"include_reasoning": False, "ignore_eos": True, "logit_bias": toy.favour("m")}
    lines = server.send("/v1/responses", input="Go.", stream=True, **hidden).getresponse()
    events = (line for line in lines if line.startswith(b"event: "))
    assert [next(events) for _ in range(4)][1:] == [b"event: response.in_progress\n"] * 3


def test_a_responses_logprobs_are_those_of_its_answer_whole_or_streamed(serve):
    server = serve("--chat-template", toy.template(thinks=True, opening="<think>"))
    ask = {"input": "Go.", "include": ["message.output_text.logprobs"], "structured_outputs": {"choice": ["yes"]}}
    ask |= {"max_output_tokens": 40, "thinking_token_budget": 3}
    streamed = server.post("/v1/responses", stream=True, **ask).text.strip().rsplit("\ndata: ", 1)[1]
    for response in [server.answer("/v1/responses", **ask), json.loads(streamed)["response"]]:
        reasoning, answer = response["output"]
        assert reasoning["type"] == "reasoning"
        assert [entry["token"] for entry in answer["content"][0]["logprobs"]] == [*"yes", "<end>"]


def test_no_text_or_setting_of_a_message_request_is_dropped(agent_server):
    server = agent_server()
    tools = [{"name": "box__run", "input_schema": SHELL, "input_examples": [{"line": "Example."}]}]
    source = {"type": "content", "content": [{"type": "text", "text": "Page."}]}
    document = {"type": "document", "source": source, "context": "Context."}
    call = {"type": "tool_use", "id": "a", "name": "box__run", "input": {}}
    messages = [
        {"role": "user", "content": [document]},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "is_error": True}]},
    ]
    server.answer("/v1/messages", max_tokens=1, tools=tools, messages=messages)
    assert all(text in prompt_with(server, "Page.") for text in ["Example.", "Context.", "The call failed."])

    ask = {"max_tokens": 9, "messages": MESSAGES}
    bash = [{"type": "bash_20250124", "name": "bash"}]
    assert "needs a `name` and an `input_schema`" in server.post("/v1/messages", tools=bash, **ask).text
    broken = {"type": "json_schema", "schema": {"type": "strng"}}
    assert "strng" in server.post("/v1/messages", output_format=broken, **ask).text
    stored = server.answer("/v1/responses", input="Go.")["id"]
    assert "cannot be streamed" in server.http.get(f"/v1/responses/{stored}?stream=true").text
