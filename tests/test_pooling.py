"""The routes for embeddings, classes and scores."""

import base64
import json
import random
import shutil
from functools import partial

import numpy as np
import pytest
from transformers import AutoTokenizer

import tensors
import toy
from harness import CHAT, MESSAGES, at_once, run, until
from pooled import (
    CLASSIFIER,
    DECODER,
    DOCUMENTS,
    EMBEDDER,
    EMBEDDINGS,
    FEW,
    MODELS,
    QUERY,
    RERANKER,
    SHORT,
    TEXTS,
    values_of,
)


def embed(server, inputs, **fields):
    return values_of(server.answer(EMBEDDINGS, input=inputs, **fields))


def test_the_openai_client_gets_the_same_bits_as_floats_and_as_base64(tiny):
    server = tiny(EMBEDDER)
    answer = server.openai().embeddings.create(model="", input=SHORT)
    assert np.array_equal(np.float32([item.embedding for item in answer.data]), np.float32(embed(server, SHORT)))
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, map(server.tokenize, SHORT)))
    assert (answer.object, answer.data[0].object, answer.id[:5]) == ("list", "embedding", "embd-")


def test_inputs_come_in_every_shape(tiny):
    server, vectors = tiny(EMBEDDER), embed(tiny(EMBEDDER), SHORT[:2])
    ids = [server.tokenize(text) for text in SHORT[:2]]
    assert embed(server, SHORT[0]) + embed(server, ids[1]) == embed(server, ids) == vectors
    assert embed(server, SHORT[0], add_special_tokens=False) == embed(server, ids[0][1:-1]) != vectors[:1]
    assert server.answer("/detokenize", tokens=ids[1])["prompt"] == "[CLS] what a wonderful , warm loaf ! [SEP]"
    assert values_of(server.answer("/pooling", input=SHORT[:2])) == vectors
    assert values_of(server.answer("/invocations", input=SHORT[:2])) == vectors


def test_conversations_go_through_the_template(serve):
    server = serve("--runner", "pooling")
    expected = embed(server, "user: Describe a garden.\n")
    assert values_of(server.answer(EMBEDDINGS, messages=MESSAGES)) == expected
    assert embed(server, [MESSAGES, MESSAGES]) == expected * 2


@pytest.mark.parametrize(
    ("dtype", "order", "layout", "error"),
    [("float32", "big", ">f4", 0), ("float16", "little", "<f2", 1e-3), ("bfloat16", "big", ">u2", 4e-3)],
)
def test_binary_formats(tiny, dtype, order, layout, error):
    server, fields = tiny(EMBEDDER), {"input": SHORT, "embed_dtype": dtype, "endianness": order}
    parts = [
        base64.b64decode(text) for text in values_of(server.answer(EMBEDDINGS, encoding_format="base64", **fields))
    ]
    got = np.frombuffer(b"".join(parts), layout)
    got = (got.astype("u4") << 16).view("f4") if dtype == "bfloat16" else got
    np.testing.assert_allclose(got, np.float32(embed(server, SHORT)).ravel(), rtol=error)

    described = server.post(EMBEDDINGS, encoding_format="bytes", request_id="né\n🎟", **fields)
    metadata = json.loads(described.headers["metadata"])
    assert [described.content[item["start"] : item["end"]] for item in metadata["data"]] == parts
    assert (metadata["id"], metadata["data"][0]["shape"]) == ("embd-né\n🎟", [24])
    bare = server.post(EMBEDDINGS, encoding_format="bytes_only", **fields)
    assert (bare.content, "metadata" in bare.headers) == (described.content, False)


def test_fewer_dimensions_are_normalised_again(tiny, launch):
    server = tiny(EMBEDDER)
    raw = np.array(embed(server, SHORT, use_activation=False))[:, :8]
    np.testing.assert_allclose(
        embed(server, SHORT, dimensions=8), raw / np.linalg.norm(raw, axis=1)[:, None], atol=1e-6
    )
    flags = ["--hf-overrides", '{"matryoshka_dimensions": [8, 24]}', "--pooler-config.dimensions", 8]
    listed = launch("serve", MODELS / EMBEDDER, "--port", 0, *flags).ready()
    assert embed(listed, SHORT) == embed(server, SHORT, dimensions=8)
    assert "one of [8, 24]" in listed.post(EMBEDDINGS, input="a", dimensions=9).text


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_is_that_of_transformers_at_any_length(tiny, side):
    server, rng = tiny(RERANKER), random.Random(side)
    tokenizer = AutoTokenizer.from_pretrained(MODELS / RERANKER, truncation_side=side)
    words = " ".join(TEXTS + DOCUMENTS).split()
    for _ in range(12):
        texts = [" ".join(rng.choices(words, k=rng.choice(counts))) for counts in ([1, 9, 40], [1, 9, 40, 2000])]
        keep = rng.randint(6, 90)
        ask = partial(server.answer, truncate_prompt_tokens=keep, truncation_side=side)
        for got, given in [
            (ask("/score", text_1=texts[0], text_2=texts[1]), texts),
            (ask("/classify", input=texts[1]), texts[1:]),
        ]:
            right = server.answer("/classify", input=tokenizer(*given, truncation=True, max_length=keep).input_ids)
            assert (np.ravel(values_of(got)), got["usage"]) == (np.ravel(values_of(right)), right["usage"])


@pytest.mark.parametrize("name", [EMBEDDER, DECODER, "gemma3-converted"])
def test_a_vector_has_the_same_bits_in_any_batch_on_any_threads(launch, name):
    rng, flags = random.Random(1), ["--port", 0, "--runner", "pooling", "--pooler-config.pooling_type", "MEAN"]
    stem = rng.choices(range(9, 200), k=40)
    inputs = [
        stem[: rng.choice([0, 40])] + rng.choices(range(9, 200), k=rng.choice([1, 7, 33, 255])) for _ in range(24)
    ]
    plain = launch("serve", MODELS / name, *flags, "--threads", 1, "--no-enable-prefix-caching").ready()
    alone = [embed(plain, ids)[0] for ids in inputs]
    # The decoders are cut into chunks, and have little cache. The encoders take long inputs a layer at a time.
    tight = ["--threads", 3, "--max-num-batched-tokens", 100, "--num-gpu-blocks-override", 40]
    busy = launch("serve", MODELS / name, *flags, *tight).ready()
    batches = [rng.sample(range(len(inputs)), rng.randint(2, 12)) for _ in range(6)]
    answers = at_once([partial(embed, busy, [inputs[at] for at in batch]) for batch in batches])
    assert answers == [[alone[at] for at in batch] for batch in batches]


def test_a_decoder_reuses_a_prefix_and_takes_adapters(launch, tmp_path):
    folder, adapter = tensors.weights(toy.write(tmp_path / "model"), 1), tensors.adapter(tmp_path / "adapter", 2)
    flags = ["--task", "embed", "--enable-lora", "--lora-modules", f"tuned={adapter}"]
    server = launch("serve", folder, "--port", 0, *flags).ready()
    first = embed(server, DOCUMENTS[1])
    assert server.metric("prefix_cache_hits_total") == 0
    assert embed(server, DOCUMENTS[1]) == first != embed(server, DOCUMENTS[1], model="tuned")
    assert server.metric("prefix_cache_hits_total") > 100
    (each,) = values_of(server.answer("/pooling", input=DOCUMENTS[1], task="token_embed"))
    assert (len(each), each[-1]) == (len(DOCUMENTS[1]), first[0])


def test_classes_have_labels(tiny):
    for item in tiny(CLASSIFIER).answer("/classify", input=SHORT)["data"]:
        assert (item["label"], item["num_classes"]) == (["river", "bread", "night"][np.argmax(item["probs"])], 3)
    logits, probs = (values_of(tiny(CLASSIFIER).answer("/classify", input="a", use_activation=on)) for on in (0, 1))
    np.testing.assert_allclose(1 / (1 + np.exp(-np.array(logits))), probs, atol=1e-6)


@pytest.mark.parametrize("name", [RERANKER, EMBEDDER])
def test_every_spelling_of_score_and_rerank_agrees(tiny, name):
    server = tiny(name)
    scores = values_of(server.answer("/score", queries=QUERY, documents=FEW))
    for first, second in [("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2")]:
        assert values_of(server.answer("/v1/score", **{first: [QUERY] * len(FEW), second: FEW})) == scores
    best = sorted(zip(scores, range(len(FEW)), FEW, strict=True), reverse=True)
    for route, top_n in [("/rerank", 0), ("/v1/rerank", 2), ("/v2/rerank", 99), ("/invocations", 1)]:
        results = server.answer(route, query=QUERY, documents=[{"text": text} for text in FEW], top_n=top_n)["results"]
        assert [(r["relevance_score"], r["index"], r["document"]["text"]) for r in results] == best[: top_n or None]
    limited = server.answer(
        "/score", queries=QUERY, documents=DOCUMENTS[-1], max_tokens_per_query=2, max_tokens_per_doc=5
    )
    assert limited["usage"]["prompt_tokens"] == 2 + 5 + 4
    if name == EMBEDDER:
        np.testing.assert_allclose(scores, np.array(embed(server, FEW)) @ embed(server, QUERY)[0], atol=1e-6)


def test_a_reranker_template_words_the_pair_and_survives_truncation(serve):
    template = "{{ instruction }}{% for m in messages if m.role != 'system' %}<{{ m.content }}>{% endfor %}Good?"
    head = {"classifier_from_token": ["n", "y"], "method": "from_2_way_softmax"}
    server = serve("--convert", "classify", "--hf-overrides", json.dumps(head), "--chat-template", template)
    for fields, text in [({}, "Judge<ab><cdefgh>Good?"), ({"truncate_prompt_tokens": 19}, "Judge<ab><cde>Good?")]:
        scores = values_of(server.answer("/score", queries="ab", documents="cdefgh", instruction="Judge", **fields))
        assert [scores] == values_of(server.answer("/classify", input=text))
    assert "no room" in server.post("/score", queries="ab", documents="cd", truncate_prompt_tokens=9).text


def test_files_that_windows_saved_give_the_same_vectors(tiny, launch, tmp_path):
    folder = shutil.copytree(MODELS / EMBEDDER, tmp_path / "model")
    for path in [*folder.rglob("*.json"), folder / "vocab.txt"]:
        path.write_text(path.read_text().replace("\n", " \n"), "utf-8-sig", newline="\r\n")
    assert embed(launch("serve", folder, "--port", 0).ready(), SHORT) == embed(tiny(EMBEDDER), SHORT)
    (folder / "1_Pooling/config.json").unlink()
    result = run("serve", folder, "--port", 0)
    assert "1_Pooling/config.json" in result.stdout + result.stderr


def test_an_encoder_parks_and_wakes_beside_a_generator(launch, toy_folder):
    encoder = ["--with-model", MODELS / EMBEDDER, "--served-model-name", "encoder"]
    generator = ["--with-model", toy_folder, "--load-format", "dummy", "--served-model-name", "toy"]
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    server = launch("serve", "--enable-sleep-mode", "--port", 0, *encoder, *generator, env=env).ready()
    vectors = embed(server, SHORT, model="encoder")
    assert server.answer(model="toy")["usage"]["completion_tokens"] > 0
    assert "It serves /v1/chat/completions" in server.post(EMBEDDINGS, model="toy", input="a").text
    assert server.metric("request_success_total", model_name="encoder", finished_reason="stop") == len(SHORT)
    tokens = sum(server.answer("/tokenize", model="encoder", prompt=text)["count"] for text in SHORT)
    assert server.metric("prompt_tokens_total", model_name="encoder") == tokens

    assert server.post("/sleep?model=encoder").status_code == 200
    # The wrong route is refused at once, and the right one waits.
    assert "cannot generate" in server.post(CHAT, model="encoder").text
    waiting = server.send(EMBEDDINGS, model="encoder", input=SHORT)
    aborted = server.send(EMBEDDINGS, model="encoder", input=SHORT, request_id="a")
    until(lambda: server.http.get("/load").json()["server_load"] == 2)
    assert server.answer("/abort_requests", model="encoder", request_ids=["embd-a"])["aborted"] == 1
    assert aborted.getresponse().status == 499
    assert server.post("/wake_up?model=encoder").status_code == 200
    assert values_of(json.load(waiting.getresponse())) == vectors


@pytest.mark.parametrize("name", [EMBEDDER, DECODER])
def test_the_queue_is_bounded_and_a_hang_up_leaves_it(launch, name):
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    server = launch("serve", MODELS / name, "--port", 0, "--max-num-queued-reqs", 5, env=env).ready()
    server.answer("/pause")
    held = server.send(EMBEDDINGS, input=SHORT)
    server.wait_for(running=0, waiting=len(SHORT))
    assert server.post(EMBEDDINGS, input=SHORT).status_code == 503
    held.close()
    until(lambda: server.metric("request_success_total", finished_reason="abort") == len(SHORT))
    server.answer("/resume")
    assert len(embed(server, SHORT * 2)) == 2 * len(SHORT)


def test_a_batch_file_gives_the_servers_answers(tiny, tmp_path):
    bodies = {
        EMBEDDINGS: {"input": SHORT},
        "/v1/score": {"queries": QUERY, "documents": FEW},
        "/v2/rerank": {"query": QUERY, "documents": FEW},
        CHAT: {"messages": MESSAGES},
    }
    lines = (json.dumps({"custom_id": url, "method": "POST", "url": url, "body": body}) for url, body in bodies.items())
    (tmp_path / "in").write_text("\n".join(lines))
    result = run("run-batch", "-i", tmp_path / "in", "-o", "-", "--model", MODELS / EMBEDDER, "--seed", 1)
    *records, refused = map(json.loads, result.stdout.splitlines())
    for record, key in zip(records, ["data", "data", "results"], strict=True):
        url = record["custom_id"]
        assert record["response"]["body"][key] == tiny(EMBEDDER).answer(url, **bodies[url])[key]
    assert "cannot generate text" in refused["error"]["error"]["message"]
