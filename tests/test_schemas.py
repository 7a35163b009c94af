"""Schemas as Pydantic and Zod write them. A whole answer is always valid, by a validator that is not ours."""

import datetime
import decimal
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field

import toy
from harness import CHAT


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


TYPES = {
    "set": set[Literal[1, 2, 3]],
    "frozen set": Annotated[frozenset[bool], Field(min_length=2)],
    "keys of an enum": dict[Literal["a", "b"], bool],
    "short keys": dict[Annotated[str, Field(max_length=2)], bool],
    "keys of a pattern": dict[Annotated[str, Field(pattern="^[ab]$")], bool],
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "recursion": Dog,
    "tuple": tuple[bool, Literal["x"]],
    "optional": Annotated[str, Field(max_length=3)] | None,
    "path": pathlib.Path,
    "secret": pydantic.SecretStr,
    "bytes": bytes,
    "decimal": decimal.Decimal,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "date": datetime.date,
    "datetime": datetime.datetime,
    "address": pydantic.IPvAnyAddress,
    "json text": pydantic.Json[bool],
    "range": Annotated[int, Field(gt=2, le=20, multiple_of=3)],
}
BOOLEAN = {"type": "boolean"}
# In the shapes that Zod's `toJSONSchema` gives.
ZOD = {
    "record": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": BOOLEAN},
    "overlapping xor": {"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]},
    "email": {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-c.]{1,4}@[a-c]{2}\.org$"},
    "password": {"type": "string", "pattern": r"^(?=.*[A-C])(?=.*\d)[A-C\d]{3}$"},
    "cuid": {"type": "string", "format": "cuid", "pattern": "^c[a-z]{2}$"},
    "starts with": {"type": "string", "format": "starts_with", "pattern": "^ab.*", "maxLength": 4},
    "never": {"type": "object", "properties": {"gone": {"not": {}}}, "additionalProperties": False},
    "intersection": {"allOf": [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}]},
    "int64": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "never or": {"anyOf": [{"not": {}}, BOOLEAN]},
    "safe integer": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
    "base64": {"type": "string", "format": "base64", "contentEncoding": "base64", "pattern": "^$|^[A-Z]{4}$"},
}


def schemas():
    for name, kind in TYPES.items():
        yield (
            name,
            pydantic.create_model("Holder", value=(kind, ...), __config__={"extra": "forbid"}).model_json_schema(),
        )
    for name, value in ZOD.items():
        draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        yield name, draft | toy.SWITCH | {"properties": {"value": value}, "required": ["value"]}


@pytest.mark.parametrize(("parser", "most_unseen"), [("none", 0), ("hermes", 0), ("qwen3_coder", 8)])
def test_a_whole_answer_matches_its_schema(serve, parser, most_unseen):
    """A bare string of any text ends only at a closing tag, which random tokens never spell."""
    server, refusals, unseen = serve("--chat-template", toy.template(parser)), 0, set()
    bias = {str(ord(letter)): 3 for letter in '"}],'} | {str(byte): -100 for byte in range(128, 256)}
    for name, schema in schemas():
        function = {"name": "hold", "parameters": schema, "strict": True}
        calling = {"tools": [{"type": "function", "function": function}], "tool_choice": {"function": {"name": "hold"}}}
        ask = {"guided_json": schema} if parser == "none" else calling
        unseen.add(name)
        for seed in range(8):
            response = server.post(CHAT, temperature=1, seed=seed, max_tokens=250, logit_bias=bias, **ask)
            if response.status_code != 200:
                assert "does not match its schema" in response.json()["error"]["message"], name
                refusals += 1
            elif (choice := response.json()["choices"][0])["finish_reason"] == "stop":
                calls = choice["message"].get("tool_calls")
                answer = json.loads(calls[0]["function"]["arguments"] if calls else choice["message"]["content"])
                jsonschema.validate(answer, schema, format_checker=jsonschema.FormatChecker(["date", "uuid"]))
                unseen.discard(name)
    assert refusals > 0 and len(unseen) <= most_unseen, unseen


def test_a_schema_that_is_not_valid_fails_only_a_strict_tool(serve):
    server = serve("--chat-template", toy.template("qwen3_coder"), "--tool-strict-level", "function")
    parameters = toy.SWITCH | {"properties": {"on": {"type": "boolean", "uniqueItems": True, "minLength": "one"}}}
    ask = {"tool_choice": "required", "logit_bias": toy.favour("<end>", "t", "/"), "max_tokens": 200}
    lax, strict = (
        [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": on}}]
        for on in (False, True)
    )
    assert server.choice(CHAT, tools=lax, **ask)["finish_reason"] == "tool_calls"
    assert server.refusal(CHAT, tools=strict, **ask)["param"] == "tools"


def test_a_structural_tag_has_a_format(serve):
    value = {"type": "json_schema", "json_schema": toy.SWITCH}
    tag = {"type": "tag", "begin": "<lamp>", "content": value, "end": "</lamp>"}
    tagged = {
        "type": "structural_tag",
        "format": {"type": "triggered_tags", "triggers": ["<l"], "tags": [tag], "at_least_one": True},
    }
    server, ask = serve(), {"logit_bias": toy.favour("<end>", "t", '"', ":", "}"), "max_tokens": 60}
    for fields in [{"response_format": tagged}, {"structured_outputs": {"structural_tag": json.dumps(tagged)}}]:
        assert server.text(CHAT, **fields, **ask) == '<lamp>{"on":true}</lamp>'
    unknown = server.refusal(CHAT, response_format=tagged | {"format": {"type": "poem"}})
    assert "unknown variant `poem`" in unknown["message"]
