"""`LLM.embed`, `classify`, `score` and `encode`."""

import numpy as np
import pytest
from tokenmill import LLM, LoRARequest, PoolingParams
from tokenmill.config import PoolerConfig

import tensors
import toy
from pooled import CLASSIFIER, DECODER, EMBEDDER, EMBEDDINGS, FEW, MODELS, QUERY, RERANKER, SHORT, TEXTS, values_of


def same_bits(got, answer):
    return np.array_equal(np.float32(got), np.float32(values_of(answer)))


def embed(llm, prompts, **options):
    return [output.outputs.embedding for output in llm.embed(prompts, use_tqdm=False, **options)]


@pytest.mark.parametrize("name", [EMBEDDER, DECODER])
def test_embeddings_are_the_servers(tiny, name):
    llm, server = LLM(MODELS / name), tiny(name)
    # More than the engine gets at once.
    prompts = SHORT + [f"{number}" for number in range(300)]
    outputs = llm.embed(prompts)
    assert same_bits([output.outputs.embedding for output in outputs], server.answer(EMBEDDINGS, input=prompts))
    assert (outputs[1].prompt_token_ids, outputs[-1].request_id) == (server.tokenize(prompts[1]), "303")
    assert embed(llm, {"prompt_token_ids": outputs[1].prompt_token_ids}) == [outputs[1].outputs.embedding]
    cut = server.answer(EMBEDDINGS, input=TEXTS, truncate_prompt_tokens=9)
    assert same_bits(embed(llm, TEXTS, tokenization_kwargs={"truncation": True, "max_length": 9}), cut)
    assert same_bits(embed(llm, TEXTS, pooling_params=PoolingParams(truncate_prompt_tokens=9)), cut)
    each = llm.encode(SHORT[1], pooling_task="token_embed")[0].outputs.data
    assert same_bits([each], server.answer("/pooling", input=SHORT[1], task="token_embed"))


def test_classes_and_scores_are_the_servers(tiny):
    outputs = LLM(MODELS / CLASSIFIER).classify(SHORT)
    assert same_bits([output.outputs.probs for output in outputs], tiny(CLASSIFIER).answer("/classify", input=SHORT))
    for name in (RERANKER, EMBEDDER):
        for queries in (QUERY, SHORT):
            scores = [output.outputs.score for output in LLM(MODELS / name).score(queries, FEW)]
            assert same_bits(scores, tiny(name).answer("/score", queries=queries, documents=FEW))


def test_parameters_and_adapters_may_differ_by_prompt(tmp_path):
    config = PoolerConfig(pooling_type="MEAN", use_activation=False)
    llm = LLM(
        tensors.weights(toy.write(tmp_path / "model"), 1),
        runner="pooling",
        override_pooler_config=config,
        enable_lora=True,
    )
    adapter = LoRARequest("tuned", 1, tensors.adapter(tmp_path / "adapter", 2))
    params = [PoolingParams(), PoolingParams(dimensions=5), PoolingParams(normalize=True), PoolingParams()]
    plain, few, unit, tuned = embed(llm, ["mill"] * 4, pooling_params=params, lora_request=[None] * 3 + [adapter])
    assert few == plain[:5] != tuned[:5]
    np.testing.assert_allclose(unit, plain / np.linalg.norm(plain), atol=1e-6)
    llm.sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        embed(llm, "mill")
    llm.wake_up()
    assert embed(llm, "mill") == [plain]


def test_nothing_runs_unless_all_can(make_llm):
    steps = []
    llm = LLM(MODELS / EMBEDDER, on_step=lambda *stats: steps.append(stats))
    with pytest.raises(ValueError, match=r"prompts\[304\] contains"):
        llm.embed(["a"] * 300 + TEXTS)
    with pytest.raises(ValueError, match="1 entry or as many"):
        llm.score(FEW[:2], FEW)
    with pytest.raises(ValueError, match="cannot generate text"):
        llm.generate("a")
    with pytest.raises(ValueError, match="cannot make embeddings"):
        make_llm().embed("a")
    assert llm.embed([]) == []
    (output,) = llm.embed("a")
    assert sum(iteration.num_prompt_tokens for _, iteration in steps if iteration) == len(output.prompt_token_ids)
