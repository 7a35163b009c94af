"""Schemas, patterns, choices and grammars."""

import json
import re
import select

import pytest

import toy
from harness import CHAT, COMPLETIONS, choices_of, text_of
from toy import SWITCH


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


SWITCH_TEXT = r'\s*\{\s*"on"\s*:\s*(true|false)\s*\}\s*'


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", SWITCH, SWITCH_TEXT),
        ("json", json.dumps(SWITCH), SWITCH_TEXT),
        ("regex", r"[0-9]{3}/é", r"[0-9]{3}/é"),
        ("choice", ["red", 'sea "green"'], 'red|sea "green"'),
        ("choice", ["", "a", "ab"], "|a|ab"),
        ("grammar", 'root ::= "n=" digit digit\ndigit ::= [0-9]', r"n=\d\d"),
        ("grammar", 'start: "n=" DIGIT DIGIT\nDIGIT: /[0-9]/', r"n=\d\d"),
    ],
    ids=str,
)
def test_each_kind_holds_in_both_spellings(serve, kind, value, pattern):
    server = serve()
    for route in (COMPLETIONS, CHAT):
        for spelling in [{"structured_outputs": {kind: value}}, {f"guided_{kind}": value}]:
            fields = {"temperature": 1, "seed": 1, "n": 3, "max_tokens": 200} | spelling
            chunks = server.stream(route, **fields)
            for choice in server.answer(route, **fields)["choices"]:
                assert re.fullmatch(pattern, text_of(choice))
                assert choice["finish_reason"] == "stop"
                assert text_of(*choices_of(chunks, choice["index"])) == text_of(choice)


def test_any_object_and_json_options(serve):
    text = serve().text
    brief = {"logit_bias": toy.favour("<end>", "}", "{")}
    assert text(response_format={"type": "json_object"}, **brief) == "{}"
    assert text(structured_outputs={"json_object": True}, **brief) == "{}"
    spacious = {"logit_bias": toy.favour(" ", ",", "t"), "max_tokens": 50}
    loose = {"type": "object", "properties": SWITCH["properties"], "required": ["on"]}
    options = {"json": loose, "disable_any_whitespace": True, "disable_additional_properties": True}
    assert text(structured_outputs=options, **spacious) == '{"on": true}'
    tested = loose | {
        "if": {"properties": {"other": {"const": 1}}},
        "then": {"properties": {"other": {"const": 1}}},
        "else": False,
    }
    assert text(structured_outputs=options | {"json": tested}, **spacious) == '{"on": true}'
    assert text(structured_outputs={"json": SWITCH, "whitespace_pattern": " "}, **spacious) == '{ "on" : true }'


def test_a_trigger_leads_into_its_tag(serve):
    structures = [{"begin": "@lamp", "schema": {"const": 7}, "end": "!"}]
    tags = {"type": "structural_tag", "structures": structures, "triggers": ["@"]}
    assert serve().text(response_format=tags, logit_bias=toy.favour("@", "7", "!"), max_tokens=14) == "@lamp7!@lamp7!"


def test_a_schema_beats_the_prompt(smol):
    poem = [{"role": "user", "content": "Write a poem."}]
    schema = response_format(object_of(mood={"enum": ["calm", "wild"]}))
    choices = smol.answer(CHAT, messages=poem, response_format=schema, temperature=1, seed=0, n=20, max_tokens=99)
    assert {json.loads(text_of(choice))["mood"] for choice in choices["choices"]} <= {"calm", "wild"}


def test_whitespace_is_bounded(smol):
    bias = {str(id): 100 for blank in " \n" for id in smol.tokenize(blank)}
    choice = smol.choice(CHAT, response_format=response_format(SWITCH), logit_bias=bias, max_tokens=200)
    assert choice["finish_reason"] == "stop"
    assert re.fullmatch(SWITCH_TEXT, text_of(choice))


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": response_format({"type": "string", "pattern": "(["})},
        {"response_format": {"type": "jsn"}},
        {"response_format": {"type": "json_schema"}},
        {"guided_json": "{"},
        {"guided_regex": "("},
        {"guided_choice": []},
        {"guided_grammar": "root ::= missing"},
        {"structured_outputs": {}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
    ],
    ids=str,
)
def test_a_broken_constraint_is_refused(serve, fields):
    assert next(iter(fields)) in serve().refusal(CHAT, **fields)["param"]


def test_a_slow_grammar_holds_up_no_other_stream(serve):
    server = serve()
    server.text(guided_choice=["the compiler is built on first use"])
    # About a second, which is far from both the time of five short streams and the sandbox's limit.
    slow = server.send(guided_regex="a?" * 6000, stream=True)
    for _ in range(5):
        assert text_of(*choices_of(server.stream(logit_bias=toy.favour("a")))) == "a" * 12
    assert not select.select([slow.sock], [], [], 0)[0], "the slow request was answered first"
    assert slow.getresponse().status == 200


def chain_of_rules(first, defines, length=5000):
    links = [f'r{at}{defines} "a" r{at + 1}' for at in range(length)]
    return "\n".join([f"{first}{defines} r0", *links, f'r{length}{defines} "a"'])


LARGE = {
    "choices": {"guided_choice": [f"a{at}" for at in range(5000)]},
    "keys": {"guided_json": object_of(**{f"a{at}": {"type": "null"} for at in range(9000)})},
    "lark": {"guided_grammar": chain_of_rules("start", ":")},
    "gbnf": {"guided_grammar": chain_of_rules("root", " ::=")},
    "references": {
        "guided_json": {
            "$ref": "#/$defs/0",
            "$defs": {str(at): object_of(a={"$ref": f"#/$defs/{at + 1}"}) for at in range(5000)} | {"5000": {}},
        }
    },
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_long_chain_or_list_is_compiled(serve, kind):
    text = serve().text(logit_bias=toy.favour("a", '"', "{"), **LARGE[kind])
    assert text.startswith(("a", '{"a'))


def test_a_grammar_that_is_too_large_is_refused(serve):
    server = serve()
    assert "at most 1048576" in server.refusal(guided_regex="a" * 2**20)["message"]
    assert "backtrace" not in server.refusal(guided_grammar=chain_of_rules("start", ":", 40_000))["message"]


def test_constraints_that_leave_no_token_are_the_requests_fault(serve):
    response = serve().post(COMPLETIONS, prompt="x", guided_choice=["a"], min_tokens=5, max_tokens=8)
    assert response.status_code == 400
    assert "allow no next token" in response.json()["error"]["message"]
