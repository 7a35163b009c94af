"""Embedders, classifiers and rerankers against what scripts/record_pooling.py recorded."""

import json

import numpy as np
import pytest

from pooled import DOCUMENTS, MODELS, QUERY, TEXTS, values_of

TINY = sorted(path.parent.name for path in MODELS.glob("*/expected.json"))
PUBLISHED = json.loads((MODELS / "published.json").read_text())


def ask(server, route, chosen=slice(None)):
    inputs = {"queries": QUERY, "documents": DOCUMENTS[chosen]} if route == "/score" else {"input": TEXTS[chosen]}
    return server.answer(route, truncate_prompt_tokens=-1, **inputs)


def check(server, expected, tolerance):
    """Returns the values, which must also have the same bits when each input comes alone."""
    route, answer = expected["route"], ask(server, expected["route"])
    assert answer["usage"]["prompt_tokens"] == expected["tokens"]
    values = values_of(answer)
    for index, (got, right) in enumerate(zip(values, expected["values"], strict=True)):
        np.testing.assert_allclose(np.ravel(got), right, atol=tolerance, rtol=0)
        assert values_of(ask(server, route, slice(index, index + 1))) == [got]
    return np.array([np.ravel(got)[: len(expected["values"][0])] for got in values])


@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 3e-3), ("float32", 5e-5)])
@pytest.mark.parametrize("name", TINY)
def test_every_family_and_head(launch, name, dtype, tolerance):
    expected = json.loads((MODELS / name / "expected.json").read_text())
    server = launch("serve", MODELS / name, "--port", 0, "--dtype", dtype, *expected.get("flags", [])).ready()
    check(server, expected, tolerance)
    assert "WARNING" not in server.log


@pytest.mark.parametrize("model", PUBLISHED)
@pytest.mark.models
def test_published_models(launch, model):
    expected = PUBLISHED[model]
    got, right = check(launch("serve", model, "--port", 0).ready(), expected, 0.01), np.array(expected["values"])
    print(f"{model}: the largest difference is {abs(got - right).max():.6f}")
    if expected["route"] == "/v1/embeddings":
        cosines = (got * right).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(right, axis=1)
        print(f"the least cosine is {cosines.min():.8f}")
        assert cosines.min() >= 0.9999
    else:
        assert list(got[:, 0].argsort()) == list(right[:, 0].argsort())


def test_modernberts_sliding_window_is_half_of_its_local_attention_and_beats_it(launch):
    folder, overrides = MODELS / "modernbert-mean", json.dumps({"local_attention": 128, "sliding_window": 12})
    server = launch("serve", folder, "--port", 0, "--hf-overrides", overrides).ready()
    check(server, json.loads((folder / "expected.json").read_text()), 3e-3)
