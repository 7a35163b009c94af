"""What sentence-transformers saves beside a model: prompts, a chat template, an activation and a size."""

import json
import shutil

import numpy as np
import pytest

import toy
from harness import MESSAGES, failure
from pooled import EMBEDDER, EMBEDDINGS, FEW, MODELS, QUERY, RERANKER, values_of

PROMPTS = {"prompts": {"query": "query: ", "document": "passage: ", "none": ""}, "default_prompt_name": "query"}
AS_MESSAGES = {"modality_config": {"text": {}, "message": {"method": "forward", "format": "flat"}}}


def save(folder, model=None, transformer=None):
    (folder / "config_sentence_transformers.json").write_text(json.dumps(model or {}))
    if transformer:
        (folder / "sentence_bert_config.json").write_text(json.dumps(transformer))
    return folder


@pytest.fixture
def copy(tmp_path):
    return lambda name, *settings: save(shutil.copytree(MODELS / name, tmp_path / name, dirs_exist_ok=True), *settings)


def embed(server, text, **fields):
    return values_of(server.answer(EMBEDDINGS, input=text, **fields))


def test_a_prompt_leads_each_text_once(tiny, launch, copy):
    plain, folder = tiny(EMBEDDER), copy(EMBEDDER, PROMPTS)
    server = launch("serve", folder, "--port", 0).ready()
    assert embed(server, "a mill") == embed(server, "query: a mill") == embed(plain, "query: a mill")
    passage = embed(plain, "passage: a mill")
    assert embed(server, "a mill", prompt_name="document") == embed(server, "passage: a mill") == passage
    assert embed(server, "a mill", prompt_name="none") == embed(plain, "a mill")
    assert '"document", "none", "query"' in server.refusal(EMBEDDINGS, input="a", prompt_name="other")["message"]
    without = launch("serve", folder, "--port", 0, "--pooler-config.use_prompts", "false").ready()
    assert embed(without, "a mill") == embed(plain, "a mill")


def test_a_prompt_that_pooling_should_skip_is_refused(launch, copy):
    config = (folder := copy(EMBEDDER, PROMPTS)) / "1_Pooling/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"include_prompt": False}))
    server = launch("serve", folder, "--port", 0).ready()
    for text in "a mill", "query: a mill":
        assert "leaves its prompt out" in server.refusal(EMBEDDINGS, input=text)["message"]


def test_a_default_prompt_must_be_saved_or_one_that_every_embedder_has(tiny, launch, copy):
    assert "`prompts` has no `qurey`" in failure(copy(EMBEDDER, PROMPTS | {"default_prompt_name": "qurey"}))
    server = launch("serve", copy(EMBEDDER, {"default_prompt_name": "query"}), "--port", 0).ready()
    assert embed(server, "a mill") == embed(tiny(EMBEDDER), "a mill")


def test_a_reranker_has_its_saved_activation_and_prompt(tiny, launch, copy):
    folder = copy(RERANKER, PROMPTS | {"activation_fn": "torch.nn.modules.linear.Identity"})
    scores = launch("serve", folder, "--port", 0).ready().answer("/score", queries=QUERY, documents=FEW)
    logits = tiny(RERANKER).answer("/score", queries=f"query: {QUERY}", documents=FEW, use_activation=False)
    assert values_of(scores) == values_of(logits)


def test_sizes_and_tokenising_follow_the_saved_settings(tiny, launch, copy):
    settings = {"processing_kwargs": {"text": {"max_length": 3, "add_special_tokens": False}}}
    server = launch("serve", copy(EMBEDDER, {"truncate_dim": 4}, settings), "--port", 0).ready()
    text = "the mill stands by the river"
    expected = embed(tiny(EMBEDDER), text, dimensions=4, truncate_prompt_tokens=3, add_special_tokens=False)
    assert np.shape(expected) == (1, 4) and embed(server, text, truncate_prompt_tokens=-1) == expected
    unknown = copy(EMBEDDER, {}, {"processing_kwargs": {"text": {"split_special_tokens": True}}})
    assert "`split_special_tokens` in `processing_kwargs`" in failure(unknown)


def test_texts_go_through_the_chat_template_of_a_model_that_was_trained_so(serve, tmp_path):
    folder = save(toy.write(tmp_path), PROMPTS | {"default_prompt_name": None}, AS_MESSAGES)
    server = serve("--runner", "pooling", model=folder)

    def of_messages(*messages):
        return values_of(server.answer(EMBEDDINGS, messages=messages))

    text, system = MESSAGES[0]["content"], {"role": "system", "content": "query: "}
    assert embed(server, text) == of_messages(*MESSAGES)
    assert embed(server, text, prompt_name="query") == of_messages(system, *MESSAGES)
    assert embed(server, text, truncate_prompt_tokens=10) == of_messages({"role": "user", "content": text[:3]})
