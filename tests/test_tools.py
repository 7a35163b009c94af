"""Tool calls and reasoning, with the parser picked from the template."""

import json
import re

import pytest

import toy
from harness import CHAT, MESSAGES, SMOL, choices_of, failure
from toy import BRIEF, LAMP

BELL = {"type": "function", "function": {"name": "ring"}}
LAMP_ON = ("set_lamp", '{"on": true}')

HERMES = '<tool_call>\n{"name": "set_lamp", "arguments": {"on":true}}\n</tool_call>'
XML = "<tool_call>\n<function=set_lamp>\n<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>"
LLAMA = '{"name": "set_lamp", "parameters": {"on": true}}'
MISTRAL = '{"name": "set_lamp", "arguments": {"on": true}}'
# For each parser: an output's first token and rest, with two calls.
FORMATS = {
    "hermes": ("O", f"K\n{HERMES}\n{HERMES}"),
    "qwen3_coder": ("O", f"K\n{XML}\n{XML}"),
    "llama3_json": ("<|python_tag|>", f"{LLAMA}; {LLAMA}"),
    "mistral": ("O", f"K[TOOL_CALLS][{MISTRAL}, {MISTRAL}]"),
}


def turn(server, **fields):
    """The reasoning, content, calls and finish reason, which a stream must agree on."""

    def read(pieces, key):
        def joined(field):
            return "".join(piece[key].get(field) or "" for piece in pieces)

        calls: list[dict] = []
        for call in (call for piece in pieces for call in piece[key].get("tool_calls", [])):
            if "id" in call:
                calls.append(call)
            else:
                calls[-1]["function"]["arguments"] += call["function"]["arguments"]
            assert key == "message" or call["index"] == len(calls) - 1
        assert len({call["id"] for call in calls}) == len(calls)
        assert joined("reasoning") == joined("reasoning_content")
        functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        return joined("reasoning"), joined("content"), functions, pieces[-1]["finish_reason"]

    fields = {"max_tokens": 400} | fields
    whole = read([server.choice(CHAT, **fields)], "message")
    assert read(choices_of(server.stream(CHAT, **fields)), "delta") == whole
    return whole


@pytest.fixture(params=FORMATS)
def parser(request):
    return request.param


@pytest.fixture
def server(serve, parser):
    return serve("--chat-template", toy.template(parser))


def test_tool_choice_is_obeyed(server):
    named = {"type": "function", "function": {"name": "set_lamp"}}
    assert turn(server, tools=[BELL, LAMP], tool_choice=named, logit_bias=BRIEF) == ("", "", [LAMP_ON], "stop")
    assert turn(server, tools=[LAMP], tool_choice="required", logit_bias=BRIEF) == ("", "", [LAMP_ON], "tool_calls")
    assert turn(server, tools=[BELL], tool_choice="required", logit_bias=BRIEF)[2] == [("ring", "{}")]
    assert turn(server, tools=[LAMP], tool_choice="required", parallel_tool_calls=False)[2][1:] == []
    assert turn(server, tools=[LAMP], tool_choice="none", guided_choice=[LLAMA]) == ("", LLAMA, [], "stop")
    assert "set_lamp" in server.refusal(CHAT, tools=[BELL], tool_choice=named)["message"]
    assert "`tools`" in server.refusal(CHAT, tool_choice="required")["message"]


def test_calls_are_found_in_free_output(server, parser):
    first, rest = FORMATS[parser]
    said = turn(server, tools=[LAMP], guided_choice=[first + rest], logit_bias=toy.favour(first))
    assert said == ("", "OK" if first == "O" else "", [LAMP_ON] * 2, "tool_calls")


def test_a_turn_that_is_cut_off_says_so(server, parser):
    first, rest = FORMATS[parser]
    required = {"tool_choice": "required", "logit_bias": BRIEF}
    auto = {"guided_choice": [first + rest], "logit_bias": toy.favour(first)}
    for fields in [required | {"tools": [BELL]}, required | {"tools": [LAMP]}, auto | {"tools": [LAMP]}]:
        for limit in range(1, len(server.ids(CHAT, max_tokens=400, **fields)), 2):
            _, _, calls, reason = turn(server, max_tokens=limit, **fields)
            assert reason == "length"
            assert {call for call in calls if call[1].endswith("}")} <= {LAMP_ON, ("ring", "{}")}


def test_the_servers_own_message_can_be_sent_back(server, parser):
    message = server.choice(CHAT, tools=[LAMP], tool_choice="required", logit_bias=BRIEF, max_tokens=400)["message"]
    call_id = message["tool_calls"][0]["id"]
    assert parser != "mistral" or (len(call_id) == 9 and call_id.isalnum())
    history = [*MESSAGES, message | {"content": None}, {"role": "tool", "tool_call_id": call_id, "content": "lit"}]
    prompt = server.answer(CHAT, messages=history, tools=[LAMP], return_prompt_text=True)["prompt_text"]
    assert re.fullmatch(
        r"(?s)tool set_lamp\nuser: Describe a garden.;assistant: .*set_lamp.*true.*;tool: lit;assistant: ", prompt
    )
    server.logged(rf"Tool call parser: {parser} \(it reads back the template's own calls\)")


def test_a_flag_beats_the_template(serve):
    fields = {"tools": [LAMP], "tool_choice": "required", "logit_bias": BRIEF}
    named = serve(
        "--enable-auto-tool-choice", "--tool-call-parser", "mistral", "--chat-template", toy.template("llama3_json")
    )
    assert named.answer("/detokenize", tokens=named.ids(CHAT, **fields))["prompt"].startswith("[TOOL_CALLS]")
    named.logged("The chat template writes calls that `llama3_json` reads and `mistral` does not")
    unknown = serve("--chat-template", "{# <tool_call> #}" + toy.template())
    assert "--tool-call-parser" in unknown.refusal(CHAT, **fields)["message"]


def test_reasoning_is_split_from_the_answer(serve):
    says = {"guided_choice": ["yes"], "thinking_token_budget": 3}
    detected = serve("--chat-template", toy.template(thinks=True))
    assert turn(detected, logit_bias=toy.favour("y"), **says) == ("", "yes", [], "stop")
    assert turn(detected, logit_bias=toy.favour("<think>"), **says) == ("<think>" * 3, "yes", [], "stop")

    opened = serve("--chat-template", toy.template(thinks=True, opening="<think>"))
    for server in [opened, serve("--reasoning-parser", "qwen3"), serve("--reasoning-parser", "deepseek_r1")]:
        muses = {"logit_bias": toy.favour("m")}
        assert turn(server, max_tokens=4, **muses) == ("mmmm", "", [], "length")
        assert turn(server, **says, **muses) == ("mmm", "yes", [], "stop")
        assert turn(server, include_reasoning=False, **says, **muses) == ("", "yes", [], "stop")
        assert server.answer(CHAT, **says, **muses)["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3}


def test_thinking_can_be_limited_or_turned_off(serve):
    server, fields = serve("--reasoning-parser", "qwen3"), {"logit_bias": toy.favour("m"), "max_tokens": 4}
    assert turn(server, thinking_token_budget=0, **fields)[:2] == ("", "mmm")
    assert turn(server, thinking_token_budget=2, **fields)[:2] == ("mm", "m")
    assert turn(server, thinking_token_budget=-1, **fields)[:2] == ("mmmm", "")
    assert turn(server, chat_template_kwargs={"enable_thinking": False}, **fields)[:2] == ("", "mmmm")
    assert turn(server, reasoning_effort="none", **fields)[:2] == ("", "mmmm")
    assert server.refusal(CHAT, thinking_token_budget=-2)["param"] == "thinking_token_budget"


def test_a_budget_holds_with_the_parser_off(serve):
    server = serve("--chat-template", toy.template(thinks=True, opening="<think>"), "--reasoning-parser", "none")
    fields = {"thinking_token_budget": 2, "logit_bias": toy.favour("m"), "max_tokens": 4}
    assert server.ids(CHAT, **fields) == [toy.token(text) for text in ("m", "m", "</think>", "m")]
    assert server.text(CHAT, guided_regex=".*", **fields) == serve().text(CHAT, **fields) == "mmmm"


@pytest.mark.models
def test_a_budget_holds_with_the_parser_off_where_a_call_is_optional(launch):
    template = toy.template("hermes", thinks=True, opening="<think>")
    server = launch("serve", SMOL, "--port", 0, "--chat-template", template, "--reasoning-parser", "none").ready()
    (letter,) = server.tokenize("m")
    fields = {"thinking_token_budget": 2, "logit_bias": {str(letter): 100}, "max_tokens": 8}
    strict = LAMP | {"function": LAMP["function"] | {"strict": True}}
    for offer in [{"tools": [LAMP]}, {"tools": [LAMP], "parallel_tool_calls": False}, {"tools": [strict]}]:
        assert server.text(CHAT, **offer, **fields).startswith("mm</think>m")


def test_a_budget_that_ends_inside_a_character_lets_it_finish(serve):
    bias = {str(byte): 100 for byte in "é".encode()}
    fields = {"guided_choice": ["yes"], "thinking_token_budget": 3, "logit_bias": bias}
    assert turn(serve("--reasoning-parser", "qwen3"), **fields) == ("éé", "yes", [], "stop")


@pytest.mark.models
def test_a_closing_tag_of_several_tokens_is_written_for_the_model(launch):
    server = launch("serve", SMOL, "--port", 0, "--reasoning-parser", "deepseek_r1").ready()
    reasoning, content, _, _ = turn(server, thinking_token_budget=3, guided_choice=["yes"])
    assert (len(server.tokenize(reasoning)), content) == (3, "yes")


def test_a_call_follows_reasoning(serve):
    server = serve("--chat-template", toy.template("hermes", thinks=True, opening="<think>"))
    fields = {"tool_choice": "required", "thinking_token_budget": 2, "logit_bias": BRIEF}
    reasoning, _, [(name, arguments)], reason = turn(server, tools=[LAMP], **fields)
    assert (reasoning, name, json.loads(arguments), reason) == ("]]", "set_lamp", {"on": True}, "tool_calls")


def test_a_template_that_would_hide_the_tools_is_refused(serve):
    server = serve("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    for choice in ["auto", "required"]:
        assert "ignores `tools`" in server.refusal(CHAT, tools=[LAMP], tool_choice=choice)["message"]
    assert "ignores `documents`" in server.refusal(CHAT, documents=[{"text": "a"}])["message"]
    assert server.ids(CHAT, tools=[LAMP], tool_choice="none") == server.ids(CHAT)
    renaming = serve("--chat-template", "{% set tools = tools | default([]) %}" + toy.template("hermes"))
    assert renaming.ids(CHAT, tools=[LAMP])


def test_thousands_of_tools_can_be_required(serve):
    def tools(count, properties):
        schema = {"type": "object", "additionalProperties": False}
        functions = [{"name": f"t{at}", "parameters": schema | {"properties": properties(at)}} for at in range(count)]
        return [{"type": "function", "function": function} for function in functions]

    server = serve("--chat-template", "{{ messages | length }} {{ tools | length }}", "--tool-call-parser", "hermes")
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "logit_bias": toy.favour("}", "t")}
    alike = tools(3000, lambda at: {"on": {"type": "boolean", "description": f"Lamp {at}."}})
    distinct = tools(3000, lambda at: {f"on{at}": {"type": "boolean"}})
    for offer in (alike, distinct):
        ((name, _),) = turn(server, tools=offer, **fields)[2]
        assert 0 <= int(name[1:]) < 3000
    too_many = tools(3000, lambda at: {f"{key}{at}": {} for key in "abcdefghij"})
    message = server.refusal(CHAT, tools=too_many, **fields)["message"]
    assert "compiling its grammar was given up" in message and "panic" not in message + server.log


def test_a_calls_name_comes_before_its_arguments_are_written(server):
    chunks = server.stream(CHAT, tools=[LAMP], tool_choice="required", logit_bias=BRIEF, max_tokens=400)
    functions = [call["function"] for choice in choices_of(chunks) for call in choice["delta"].get("tool_calls", [])]
    assert functions[0]["name"] == "set_lamp" and "true" not in functions[0]["arguments"]
    assert len(functions) > 1


def test_only_allowed_tools_are_called_and_all_are_listed(server):
    ask = {"tools": [LAMP, BELL], "logit_bias": toy.favour("<end>", "]", "s")}
    for tool, name in [(LAMP, "set_lamp"), (BELL, "ring")]:
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
        assert [called for called, _ in turn(server, tool_choice=choice, **ask)[2]] == [name]
        assert (
            server.answer(CHAT, tool_choice=choice, return_prompt_text=True, **ask)["prompt_text"].count("tool ") == 2
        )


def test_the_older_functions_field(serve):
    server = serve("--chat-template", toy.template("hermes"))
    chat, ask = server.openai().chat.completions, {"model": "toy", "functions": [LAMP["function"]], "logit_bias": BRIEF}
    forced = {"messages": MESSAGES, "function_call": {"name": "set_lamp"}}
    message = chat.create(**forced, **ask).choices[0].message
    assert (message.function_call.name, message.function_call.arguments, message.tool_calls) == (*LAMP_ON, None)
    pieces = [chunk.choices[0].delta.function_call for chunk in chat.create(stream=True, **forced, **ask)]
    assert "".join((piece.name or "") + piece.arguments for piece in pieces if piece) == "".join(LAMP_ON)
    chosen = chat.create(messages=MESSAGES, extra_body={"tool_choice": "required"}, **ask)
    assert chosen.choices[0].finish_reason == "function_call"
    history = [*MESSAGES, message.to_dict(), {"role": "function", "name": "set_lamp", "content": "lit"}]
    prompt = server.answer(CHAT, messages=history, functions=ask["functions"], return_prompt_text=True)["prompt_text"]
    assert prompt.endswith(f"assistant: {toy.LAMP_CALL};tool: lit;assistant: ")


def test_harmony_has_channels_for_reasoning_answers_and_calls(serve):
    server = serve("--chat-template", "{# <|channel|>analysis<|message|> #}" + toy.template("openai"))
    thinks = {"thinking_token_budget": 2, "logit_bias": toy.favour("<end>", "a", "t")}
    assert turn(server, guided_choice=["yes"], **thinks) == ("aa", "yes", [], "stop")
    assert turn(server, guided_choice=["yes"], logit_bias=toy.favour("f")) == ("", "yes", [], "stop")
    calls = {"tools": [LAMP], "tool_choice": "required", "parallel_tool_calls": False}
    assert turn(server, **calls, logit_bias=toy.favour("<", "|", "t"), thinking_token_budget=0)[2] == [LAMP_ON]


def test_a_models_own_response_template_is_its_parser(serve, tmp_path):
    folder = toy.write(tmp_path)
    fields = {"tool_calls": {"open_pattern": r"\s*@(?P<name>\w+)", "close": "!", "content": "json", "repeats": True}}
    source = toy.template().replace(toy.CALLS["none"], f"@{toy.NAME}{toy.ARGUMENTS}!")
    config = {"eos_token": "<end>", "chat_template": source, "response_template": {"fields": fields}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for flags in [(), ("--tool-call-parser", "hf")]:
        server = serve(*flags, model=folder)
        assert turn(server, tools=[LAMP], tool_choice="required", logit_bias=BRIEF)[2] == [LAMP_ON]
        server.logged(r"Tool call parser: hf \(it reads back")


def test_a_strict_call_that_breaks_its_schema_is_never_whole(server):
    pair = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    parameters = toy.SWITCH | {"properties": {"on": pair}}
    tool = {"type": "function", "function": {"name": "set_lamps", "parameters": parameters, "strict": True}}
    ask = {"tools": [tool], "tool_choice": "required", "logit_bias": BRIEF, "max_tokens": 400}
    response = server.post(CHAT, **ask)
    assert response.status_code == 400 and "`set_lamps` does not match its schema: at `#/on`" in response.text
    *chunks, last = server.stream(CHAT, **ask)
    functions = [call["function"] for choice in choices_of(chunks) for call in choice["delta"].get("tool_calls", [])]
    assert "}" not in "".join(function["arguments"] for function in functions)
    assert last == response.json()


def test_a_given_template_must_show_the_messages_and_may_be_in_transformers_json(serve, toy_folder, tmp_path):
    file = tmp_path / "chat_template.json"
    flags = [toy_folder, "--load-format", "dummy", "--chat-template"]
    assert "does not exist" in failure(*flags, "${DIR}/chat.jinja")
    for text in ["", "404: Not Found", "{{ bos_token }}", '{"chat_template": "{{ messages }}",}']:
        file.write_text(text)
        assert "cannot use --chat-template" in failure(*flags, file)
    file.write_text(json.dumps({"chat_template": f"Hi {toy.TEMPLATE}"}))
    assert serve("--chat-template", file).ids(CHAT) == serve("--chat-template", f"Hi {toy.TEMPLATE}").ids(CHAT)


def test_a_broken_link_to_a_template_is_an_error(tmp_path):
    (toy.write(tmp_path) / "chat_template.jinja").symlink_to("missing")
    assert "chat_template.jinja" in failure(tmp_path, "--load-format", "dummy")
