"""The token routes, and those that describe the server."""

import re

import pytest

import toy
from harness import CHAT, COMPLETIONS, MESSAGES, PROMPT, SMOL_CONTEXT, body_for, choices_of

GENERATE = "/inference/v1/generate"


def test_tokens_in_and_tokens_out(smol):
    usual = smol.choice(return_token_ids=True, logprobs=0)
    ask = {"token_ids": smol.tokenize(PROMPT), "sampling_params": {"temperature": 0, "max_tokens": 12, "logprobs": 1}}
    choice = smol.choice(GENERATE, **ask)
    streamed = [id for piece in choices_of(smol.stream(GENERATE, **ask)) for id in piece["token_ids"]]
    assert choice["token_ids"] == streamed == usual["token_ids"]
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == usual["logprobs"]["token_logprobs"]
    assert smol.text(GENERATE, output_mode="text", **ask) == usual["text"]


def test_the_token_route_needs_its_flag(serve):
    response = serve().post(GENERATE, token_ids=[1], sampling_params={})
    assert response.status_code == 403
    assert "--enable-scale-out" in response.text


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_invocations_picks_the_route_by_the_body(smol, route):
    assert smol.choice("/invocations", **body_for(route, {})) == smol.choice(route)


def test_tokenize_and_detokenize(smol):
    answer = smol.answer("/tokenize", prompt="Hello world", return_token_strs=True)
    tokens = {"tokens": [19556, 905], "token_strs": ["Hello", "Ġworld"]}
    assert answer == {"count": 2, "max_model_len": SMOL_CONTEXT} | tokens
    chat = smol.answer(CHAT, max_tokens=1, return_token_ids=True, return_prompt_text=True)
    assert smol.answer("/tokenize", messages=MESSAGES)["tokens"] == chat["prompt_token_ids"]
    assert smol.answer("/detokenize", tokens=chat["prompt_token_ids"])["prompt"] == chat["prompt_text"]
    assert "out of vocabulary" in smol.refusal("/detokenize", tokens=[10**6])["message"]


@pytest.mark.parametrize("flag", ["--skip-tokenizer-init", "--tokens-only"])
def test_without_a_tokenizer_only_ids_pass(serve, tmp_path, flag):
    (toy.write(tmp_path) / "tokenizer.json").unlink()
    server = serve(flag, model=tmp_path)
    choice = server.choice(prompt=[1, 2], logit_bias={"65": 100}, max_tokens=2, logprobs=0, return_token_ids=True)
    assert (choice["token_ids"], choice["text"], choice["logprobs"]["tokens"]) == ([65] * 2, "", ["token_id:65"] * 2)
    needs_text = [
        (COMPLETIONS, {}),
        (CHAT, {}),
        (COMPLETIONS, {"prompt": [1], "stop": "a"}),
        ("/tokenize", {"prompt": "a"}),
    ]
    for route, fields in needs_text:
        assert "needs a tokenizer" in server.refusal(route, **fields)["message"]


def test_the_openapi_document_is_whole(smol):
    response = smol.http.get("/openapi.json")
    document, links = response.json(), set(re.findall(r'"\$ref":"([^"]*)"', response.text))
    assert links == {f"#/components/schemas/{name}" for name in document["components"]["schemas"]}
    logged = set(re.findall(r"Route: (\S+), ", smol.log))
    assert logged - document["paths"].keys() == {"/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc"}


@pytest.mark.parametrize("path", ["/docs", "/redoc"])
def test_the_docs_load_nothing_from_elsewhere(smol, path):
    page = smol.http.get(path).text
    assert "POST /v1/chat/completions" in page
    assert "repetition_penalty" in page
    assert re.findall(r"(?:href|src)=\S*?>|url\(|@import|<script|//", page) == ['href="/openapi.json">']


def test_status_routes(serve):
    server = serve("--served-model-name", "first", "second", "--enable-tokenizer-info-endpoint")
    for response in [server.http.get("/health"), server.http.get("/ping"), server.http.post("/ping")]:
        assert (response.status_code, response.text) == (200, "")
    assert server.http.get("/version").json()["version"].startswith("0.36.0+tokenmill.")
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["first", "second"]
    assert server.answer(model="second")["model"] == "first"
    assert server.http.get("/tokenizer_info").json()["chat_template"] == toy.TEMPLATE
