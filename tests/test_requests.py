"""Bodies as people send them, and the refusal of those that cannot be honoured."""

import json

import pytest

import toy
from harness import CHAT, COMPLETIONS, MESSAGES, PROMPT, SMOL_CONTEXT, SMOL_VOCABULARY, body_for

JSON = {"Content-Type": "application/json"}


def test_the_context_can_be_filled_and_not_exceeded(serve):
    server = serve("--max-model-len", 64)
    assert server.answer(prompt=[5] * 63)["usage"]["total_tokens"] == 64
    assert server.answer(prompt=[5] * 64, max_tokens=0, echo=True, logprobs=1)["usage"]["prompt_tokens"] == 64
    long_chat = {"messages": [{"role": "user", "content": "x" * 128}], "max_tokens": None}
    for route, fields in [(COMPLETIONS, {"prompt": [5] * 64}), (COMPLETIONS, {"prompt": [5] * 65}), (CHAT, long_chat)]:
        assert server.refusal(route, **fields)["message"].startswith("This model's maximum context length is 64 tokens")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *[({"prompt": empty}, "empty") for empty in ("", [""], [], [[]])],
        ({"prompt": [SMOL_VOCABULARY]}, "out of vocabulary"),
        ({"prompt": [-1]}, "body.prompt[0]: expected an integer from 0 to 4294967295, got -1"),
        ({"prompt": 5}, "expected a string, a list of token ids"),
        ({"prompt": None}, "prompt"),
        ({"stop_token_ids": [SMOL_VOCABULARY], "min_tokens": 1}, "out of vocabulary"),
        ({"allowed_token_ids": [SMOL_VOCABULARY]}, "out of vocabulary"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"logit_bias": {str(SMOL_VOCABULARY): 1}}, "out of vocabulary"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"logit_bias": []}, "expected an object, got []"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1.5}, "body.max_tokens: expected an integer, got 1.5"),
        ({"max_tokens": SMOL_CONTEXT + 1}, f"max_model_len={SMOL_CONTEXT}"),
        ({"min_tokens": 13}, "min_tokens"),
        ({"temperature": "hot"}, 'expected a number, got "hot"'),
        *[({"temperature": value}, "temperature") for value in (-1, 2.5, "nan")],
        ({"top_p": 0}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": 2}, "min_p"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"frequency_penalty": -3}, "frequency_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"n": 0}, "n must be"),
        ({"n": 2}, "greedy"),
        ({"logprobs": 21}, "--max-logprobs"),
        ({"stop": [""]}, "stop"),
        ({"stop": list(map(str, range(65)))}, "64"),
        ({"stop_token_ids": 5}, "expected a list, got 5"),
        ({"bad_words": [""]}, "bad_words"),
        ({"echo": 7}, "expected true or false, got 7"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncation_side": 1}, "expected one of `left`, `right`, got 1"),
    ],
    ids=str,
)
def test_a_bad_value_is_refused_with_its_cause(smol, fields, cause):
    assert cause in smol.refusal(**fields)["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "takes no images"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"chat_template": "Hi"}, "--trust-request-chat-template"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "--tool-call-parser"),
    ],
    ids=str,
)
def test_a_bad_chat_is_refused_with_its_cause(smol, fields, cause):
    assert cause in smol.refusal(CHAT, **fields)["message"]


def test_what_we_lack_is_refused_by_name_unless_it_asks_for_nothing(smol):
    lacking = {
        "best_of": 3,
        "prompt_embeds": "AAAA",
        "logits_processors": ["a.b"],
        "logprob_token_ids": [1],
        "repetition_detection": {"min_count": 2},
        "vllm_xargs": {"a": 1},
        "functions": [{"name": "f"}],
    }
    for name, value in lacking.items():
        error = smol.refusal(**{name: value})
        assert error["param"] == name
        assert f"`{name}` is not supported" in error["message"]
    assert smol.text(use_beam_search=False, best_of=1, suffix="", vllm_xargs={}, functions=[]) == smol.text()
    assert smol.text(use_beam_search="false") == smol.text()
    assert smol.refusal(CHAT, suffix="0")["param"] == "suffix"


def test_odd_but_valid_input_is_answered(smol):
    assert len(smol.ids(prompt=[SMOL_VOCABULARY - 1], max_tokens=1)) == 1
    assert len(smol.ids(CHAT, messages=[{"role": "assistant", "content": "Hello."}], max_tokens=1)) == 1
    parts = [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}], "name": None}]
    assert smol.text(CHAT, messages=parts, tools=[]) == smol.text(CHAT)


def test_an_id_that_only_the_model_has_can_come_out_and_go_back_in(serve):
    server, wide = serve(), toy.TOKENS + 7
    choice = server.choice(logit_bias={str(wide): 100}, max_tokens=2, logprobs=1, return_token_ids=True)
    assert (choice["token_ids"], choice["text"]) == ([wide, wide], "")
    assert server.choice(prompt=[wide, 65], echo=True, logprobs=1, max_tokens=0)["text"] == "A"
    assert server.answer("/detokenize", tokens=[wide, 65]) == {"prompt": "A"}


@pytest.mark.parametrize(
    ("route", "required", "output"),
    [
        (COMPLETIONS, {"prompt": PROMPT}, lambda answer: answer["choices"]),
        (CHAT, {"messages": MESSAGES}, lambda answer: answer["choices"]),
        ("/v1/responses", {"input": PROMPT}, lambda answer: answer["output"][0]["content"]),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 9}, lambda answer: answer["content"]),
    ],
)
def test_null_is_the_same_as_leaving_a_field_out(serve, route, required, output):
    server = serve("--max-model-len", 64, "--override-generation-config.top_k", 1)
    document = server.http.get("/openapi.json").json()
    groups = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]["allOf"]
    schemas = [document["components"]["schemas"][group["$ref"].split("/")[-1]] for group in groups]
    optional = {name for schema in schemas for name in schema["properties"]} - required.keys()
    assert {"temperature", "stream", "stop"} <= optional
    usual = output(server.http.post(route, json=required).json())
    for names in [optional, *([name] for name in optional)]:
        assert output(server.http.post(route, json=required | dict.fromkeys(names)).json()) == usual, names


def test_a_body_is_read_however_it_was_saved(serve):
    server, body = serve(), body_for(COMPLETIONS, {"prompt": "café", "logprobs": 1})
    text = json.dumps(body, indent=2, ensure_ascii=False)
    forms = [
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        text.replace("\n", "\r\n").encode(),
        json.dumps(body | {"max_tokens": 12.0, "logprobs": 1.0}),
        json.dumps(body | {"max_tokens": "12", "temperature": "0", "stream": "false"}),
        json.dumps(body | {"never_heard_of": {"it": 1}, "user": "me"}),
    ]
    for form in forms:
        response = server.http.post(COMPLETIONS, content=form, headers={"Content-Type": "Application/JSON; charset=x"})
        assert response.json()["choices"] == server.answer(**body)["choices"]


def test_what_is_not_a_request_gets_a_json_error(smol):
    cases = [
        (smol.http.post(COMPLETIONS, content='{"prompt": ', headers=JSON), 400, "not valid JSON"),
        (smol.http.post(COMPLETIONS, content="[]", headers=JSON), 400, "expected an object"),
        (smol.http.post(COMPLETIONS, content='{"prompt": "a"}'), 400, "application/json"),
        (smol.post(COMPLETIONS, stream_options={"include_usage": True}), 400, "stream"),
        (smol.post(COMPLETIONS, model="other"), 404, "The model `other` does not exist."),
        (smol.http.get(COMPLETIONS), 405, "GET"),
        (smol.post("/pause"), 404, "/pause"),
    ]
    for response, status, cause in cases:
        assert response.status_code == response.json()["error"]["code"] == status
        assert cause in response.json()["error"]["message"]


def test_a_suffix_asks_for_the_middle(serve, tmp_path):
    assert "fill-in-the-middle" in serve().refusal(suffix="0")["message"]
    marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
    folder = toy.write(tmp_path)
    (folder / "tokenizer_config.json").write_text(json.dumps({"additional_special_tokens": marks}))
    server = serve(model=folder)
    prefix, suffix, middle, pad = server.tokenize("".join(marks))
    choice = server.choice(prompt="a", suffix="z", return_token_ids=True, logit_bias={str(pad): 100})
    assert choice["prompt_token_ids"] == [prefix, ord("a"), suffix, ord("z"), middle]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert server.refusal(suffix="z", echo=True)["param"] == "suffix"
