"""The smaller flags, routes and fields of vLLM 0.36."""

import os

import pytest

import pooled
import tensors
import toy
from harness import CHAT, COMPLETIONS, MESSAGES, PROMPT, ROOT

BATCH = f"{CHAT}/batch"


def test_one_model_can_be_asked_for(serve):
    server = serve("--served-model-name", "mill/toy 1")
    assert server.openai().models.retrieve("mill/toy 1").id == "mill/toy 1"
    assert server.http.get("/v1/models/mill/toy 1").json()["max_model_len"] == toy.CONTEXT
    assert server.http.get("/v1/models/other").status_code == 404


def test_a_batch_of_conversations_is_each_one_alone(serve):
    server, asked = serve(), {"temperature": 0, "max_tokens": 5, "logprobs": True, "ignore_eos": True}
    talks = [[{"role": "user", "content": text}] for text in ["a", "a longer one", "b"]]
    whole, alone = (
        server.answer(BATCH, messages=talks, **asked),
        [server.answer(CHAT, messages=t, **asked) for t in talks],
    )
    assert whole["choices"] == [answer["choices"][0] | {"index": index} for index, answer in enumerate(alone)]
    assert whole["usage"]["total_tokens"] == sum(answer["usage"]["total_tokens"] for answer in alone)
    faults = [("list of lists", {"messages": MESSAGES}), ("n must be 1", {"n": 2}), ("cannot stream", {"stream": True})]
    for cause, fields in [*faults, ("messages[1]", {"messages": [MESSAGES, [{"content": "no role"}]]})]:
        refusal = server.post(BATCH, **{"messages": talks} | toy.ENDLESS | fields)
        assert refusal.status_code == 400 and cause in refusal.text
    server.wait_for(running=0, waiting=0)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_a_stream_may_show_its_prefill(serve, route):
    server, text = serve("--max-num-batched-tokens", 64), "x" * 300
    asked = {"prompt": text} if route == COMPLETIONS else {"messages": [{"role": "user", "content": text}]}
    progress = [
        chunk["prompt_progress"]
        for chunk in server.stream(route, return_progress=True, **asked)
        if not chunk["choices"]
    ]
    done = [step["processed"] for step in progress]
    assert len(done) >= 4 and done == sorted(set(done)) and done[-1] < progress[0]["total"] >= 300
    assert all(chunk["choices"] for chunk in server.stream(route, cache_salt="new", **asked))


def test_flags_mask_tokens_map_efforts_and_bound_tokenising(serve):
    template = "{% if messages %}{{ reasoning_effort }} {{ enable_thinking }}{% endif %}"
    flags = ["--masked-token-ids", 97, 98, "--max-tokenize-tokens", 20, "--reasoning-effort-map.none", "low"]
    server = serve(*flags, "--chat-template", template, "--override-generation-config.skip_special_tokens", "false")
    assert server.text(logit_bias=toy.favour("a", "b", "<think>"), max_tokens=2) == "<think><think>"
    for effort, prompt in [("none", "low True"), ("high", "high True")]:
        assert server.answer(CHAT, reasoning_effort=effort, return_prompt_text=True)["prompt_text"] == prompt
    assert len(server.tokenize("x" * 20)) == 20
    assert "--max-tokenize-tokens is 20" in server.post("/tokenize", prompt="x" * 21).text


def test_only_the_target_modules_are_adapted(serve, tmp_path):
    kept = {name: shape for name, shape in tensors.MODULES.items() if name.endswith(("q_proj", "k_proj", "v_proj"))}
    adapters = [f"all={tensors.adapter(tmp_path / 'all', 1, modules=kept | tensors.MODULES)}"]
    adapters.append(f"few={tensors.adapter(tmp_path / 'few', 1, modules=kept)}")
    plain, restricted = (
        serve("--lora-modules", *adapters),
        serve("--lora-modules", *adapters, "--lora-target-modules", "qkv_proj"),
    )
    assert restricted.choice(model="all", logprobs=0) == plain.choice(model="few", logprobs=0)
    assert restricted.choice(model="all", logprobs=0) != plain.choice(model="all", logprobs=0)
    assert "8 modules of the adapter 'all' are left out" in restricted.log


def test_fp8_rounds_dense_weights_and_leaves_an_fp8_checkpoint_alone(launch):
    def start(name, *flags):
        model = ROOT / "crates/engine/tests/fixtures" / name
        server = launch("serve", model, "--skip-tokenizer-init", "--port", 0, *flags).ready()
        return server.choice(prompt=[*range(5, 90)], max_tokens=0, echo=True, logprobs=0)["logprobs"]["token_logprobs"][
            1:
        ]

    errors = [abs(a - b) for a, b in zip(start("llama3"), start("llama3", "-q", "fp8"), strict=True)]
    # Three bits of mantissa, in a model whose logprobs spread over several units.
    assert 0.01 < sum(errors) / len(errors) < 0.3
    assert start("fp8-block") == start("fp8-block", "-q", "fp8")


def test_openmps_variable_limits_the_threads(launch, toy_folder):
    def threads(value, *flags):
        server = launch(
            "serve", toy_folder, "--load-format", "dummy", "--port", 0, *flags, env={"OMP_NUM_THREADS": value}
        )
        return int(server.logged(r"threads=(\d+)")[1])

    usual = threads("")
    assert [threads("1"), threads("1,4"), threads("1", "--threads", 3)] == [1, 1, 3]
    assert [threads("0"), threads(str(2 * os.cpu_count()))] == [usual] * 2


def test_health_generate_fails_while_the_model_cannot_run(serve):
    server, statuses = serve("--enable-sleep-mode", env={"VLLM_SERVER_DEV_MODE": "1"}), []
    for order in ["/pause", "/resume", "/sleep", "/wake_up"]:
        server.answer(order)
        statuses.append(server.http.get("/health_generate?timeout_s=5").status_code)
    assert statuses == [503, 200, 503, 200]


@pytest.mark.parametrize("name", ["mpnet-mean", "qwen3-last"])
def test_no_chunk_sinks_an_ingestion(launch, tiny, name):
    server = launch("serve", pooled.MODELS / name, "--port", 0, "--truncate-prompt-tokens", -1).ready()
    chunks = [PROMPT, "", " \n", "mill " * 9000]
    found = server.answer("/v1/embeddings", input=chunks)["data"]
    assert found == tiny(name).answer("/v1/embeddings", input=chunks, truncate_prompt_tokens=-1)["data"]
    assert [sum(value**2 for value in row["embedding"]) > 0 for row in found] == [True] * 4
    refusal = tiny(name).post("/v1/embeddings", input=chunks).text
    assert "input[3]" in refusal and "--truncate-prompt-tokens" in refusal
    ranked = server.answer("/rerank", query=PROMPT, documents=chunks, return_documents=False)["results"]
    assert len(ranked) == 4 and ranked[0].keys() == {"index", "relevance_score"}


def test_a_batch_of_conversations_may_be_longer_than_the_queue(serve):
    server = serve("--max-num-queued-reqs", 2, "--max-num-seqs", 2)
    answer = server.answer(BATCH, messages=[MESSAGES] * 16, max_tokens=200, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 3200


def test_the_docs_can_be_hidden(serve):
    server = serve("--disable-fastapi-docs")
    assert [server.http.get(path).status_code for path in ["/docs", "/openapi.json", "/"]] == [404, 404, 200]
