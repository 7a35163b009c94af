"""What embedders, classifiers and rerankers refuse."""

import json

import pytest

import tensors
import toy
from harness import CHAT, COMPLETIONS, MESSAGES, run
from pooled import CLASSIFIER, CONTEXT, DECODER, DOCUMENTS, EMBEDDER, EMBEDDINGS, FEW, MODELS, QUERY, RERANKER


@pytest.mark.parametrize(
    ("name", "route", "fields", "cause"),
    [
        (EMBEDDER, EMBEDDINGS, {"input": []}, "input is empty"),
        (EMBEDDER, EMBEDDINGS, {"input": [[]]}, "input[0] is empty"),
        (EMBEDDER, EMBEDDINGS, {"input": " ", "add_special_tokens": False}, "has no tokens"),
        (EMBEDDER, EMBEDDINGS, {}, "either `input` or `messages`"),
        (EMBEDDER, EMBEDDINGS, {"input": ["a", None]}, "body.input[1]"),
        (EMBEDDER, EMBEDDINGS, {"input": [[1, 300]]}, "input[0]: Token id 300 is out of vocabulary"),
        (EMBEDDER, EMBEDDINGS, {"input": ["a", [1] * (CONTEXT + 1)]}, "300 tokens. However, input[1] contains 301"),
        (DECODER, EMBEDDINGS, {"input": "mill " * 10**6}, "input contains at least"),
        (EMBEDDER, EMBEDDINGS, {"input": "a b", "truncate_prompt_tokens": 2}, "no room"),
        (EMBEDDER, EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": CONTEXT + 1}, "from 1 to 300"),
        (EMBEDDER, EMBEDDINGS, {"input": "a", "dimensions": 25}, "from 1 to 24"),
        (EMBEDDER, EMBEDDINGS, {"input": "a", "encoding_format": "hex"}, "one of `float`"),
        (EMBEDDER, EMBEDDINGS, {"input": "a", "stream": True}, "cannot stream"),
        (EMBEDDER, EMBEDDINGS, {"messages": MESSAGES}, "no chat template"),
        (EMBEDDER, "/pooling", {"input": "a", "task": "classify"}, "`embed` or `token_embed`"),
        (CLASSIFIER, "/classify", {"input": "a", "dimensions": 1}, "this model classifies"),
        (RERANKER, "/rerank", {"query": QUERY, "documents": DOCUMENTS}, "query with documents[4] contains"),
        (RERANKER, "/rerank", {"query": "a", "documents": [{"image": "b"}]}, "expected a text"),
        (RERANKER, "/rerank", {"query": QUERY, "documents": []}, "documents is empty"),
        (RERANKER, "/rerank", {"query": QUERY, "documents": FEW, "top_n": -1}, "top_n"),
        (RERANKER, "/score", {"queries": FEW[:2], "documents": FEW}, "there are 2 and 4"),
        (RERANKER, "/score", {"queries": "a", "documents": "b", "instruction": "c"}, "--chat-template"),
        (EMBEDDER, COMPLETIONS, {}, "cannot generate text. It serves /v1/embeddings, /score"),
        (DECODER, CHAT, {}, "cannot generate text. It serves /v1/embeddings"),
        (DECODER, "/v1/completions/render", {"prompt": "a"}, "cannot generate text"),
        (EMBEDDER, "/classify", {"input": "a"}, "cannot classify texts. It serves /v1/embeddings"),
        (RERANKER, EMBEDDINGS, {"input": "a"}, "cannot make embeddings. It serves /classify, /score"),
        (CLASSIFIER, "/score", {"queries": "a", "documents": "b"}, "It serves /classify, /pooling."),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_cause(tiny, name, route, fields, cause):
    response = tiny(name).post(route, **fields)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text


def test_a_request_cannot_multiply_its_query_without_bound(serve):
    server = serve("--runner", "pooling")
    assert "once for each document" in server.post("/rerank", query="a" * 2000, documents=["b"] * 10_000).text
    assert "at most 16384 inputs" in server.post(EMBEDDINGS, input=["b"] * 20_000).text
    kwargs = {"chat_template_kwargs": {"x": "y" * 100_000}}
    assert "at most 16384 inputs" in server.post(EMBEDDINGS, input=[MESSAGES] * 20_000, **kwargs).text
    assert "once for each conversation" in server.post(EMBEDDINGS, input=[MESSAGES] * 10_000, **kwargs).text
    assert server.post(EMBEDDINGS, input=[MESSAGES] * 2, **kwargs).is_success


def test_a_request_cannot_multiply_its_wording_without_bound(tiny):
    response = tiny(RERANKER).post("/rerank", query="a", documents=["b"] * 10_000, chat_template="c" * 2000)
    assert "chat_template, once for each document" in response.text


def test_a_huge_text_with_few_tokens_is_not_read_whole(tiny):
    server, text = tiny(EMBEDDER), "a" + "\u3000" * 350_000 + "b"
    assert "input has too many bytes" in server.post(EMBEDDINGS, input=text).text
    cut = server.answer(EMBEDDINGS, input=text, truncate_prompt_tokens=-1)
    assert cut["data"] == server.answer(EMBEDDINGS, input="a")["data"]


@pytest.mark.parametrize(
    ("modules", "without", "statuses"),
    [
        (["LogitScore"], None, [200, 400]),
        (["Pooling"], None, [200, 200]),
        (["Pooling"], "lm_head", [400, 200]),
        (["Pooling", "Unheard"], None, [200, 400]),
    ],
    ids=str,
)
def test_a_generator_stays_one_and_embeds_if_its_modules_pool(launch, tmp_path, modules, without, statuses):
    folder = toy.write(tmp_path / "model")
    tensors.weights(folder, 1, without=without or ())
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text('{"pooling_mode": "lasttoken"}')
    listed = [{"type": f"sentence_transformers.models.{name}", "path": "pool"} for name in ["Transformer", *modules]]
    (folder / "modules.json").write_text(json.dumps(listed))
    server = launch("serve", folder, "--port", 0).ready()
    assert [server.post(COMPLETIONS).status_code, server.post(EMBEDDINGS, input="a").status_code] == statuses


def test_a_damaged_list_of_modules_is_named(launch, tmp_path):
    folder = toy.write(tmp_path / "model")
    tensors.weights(folder, 1)
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Pool')
    assert "modules.json is not a list of modules" in launch("serve", folder, "--port", 0).ready().log


def test_a_batch_file_cannot_hold_bytes(tmp_path):
    bodies = [{"input": "a", "encoding_format": kind} for kind in ("bytes", "bytes_only")]
    lines = (json.dumps({"custom_id": n, "url": EMBEDDINGS, "body": body}) for n, body in enumerate(bodies))
    (tmp_path / "in").write_text("\n".join(lines))
    result = run("run-batch", "-i", tmp_path / "in", "-o", "-", "--model", MODELS / EMBEDDER)
    records = map(json.loads, result.stdout.splitlines())
    assert [(record["response"]["status_code"], "base64" in record["error"]) for record in records] == [(400, True)] * 2


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        (EMBEDDER, ["--runner", "generate"], "an encoder cannot generate"),
        (EMBEDDER, ["--max-model-len", 301], "this model's 300 positions"),
        (EMBEDDER, ["--convert", "classify"], "no tensor `classifier.weight`"),
        (EMBEDDER, ["--hf-overrides.hidden_act", "relu"], "`relu` is not supported"),
        (EMBEDDER, ["--pooler-config.step_tag_id", 1], "unknown field `step_tag_id`"),
        (EMBEDDER, ["--enable-tinker"], "needs a model that generates"),
        (DECODER, ["--speculative-config.method", "ngram"], "needs a decoder that generates"),
        (DECODER, ["--runner", "generate"], "`Qwen3Model` is not supported"),
        ("gemma3-converted", ["--convert", "classify"], "needs a `score` layer"),
        ("gemma3-converted", ["--pooler-config.pooling_type", "MEAN"], "needs --runner pooling"),
        ("gemma3-converted", ["--runner", "generate", "--task", "embed"], "disagree"),
    ],
)
def test_flags_that_cannot_be_obeyed_are_refused(name, flags, cause):
    result = run("serve", MODELS / name, "--port", 0, *flags)
    assert (result.returncode, cause in result.stdout + result.stderr) == (1, True), result.stdout + result.stderr
