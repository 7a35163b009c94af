"""`--data-parallel-size`: several engines behind one port."""

import json
import os
from functools import partial
from pathlib import Path

import pytest

import pooled
import tensors
import toy
from harness import FULL_BINARY, ROOT, Server, at_once, failure, until

DEV = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_LOG_STATS_INTERVAL": "0.05"}
SCORED = {"logprobs": 2, "temperature": 1, "seed": 1, "n": 2}


def by_engine(server, name):
    return [server.metric(name, engine=engine) for engine in "01"]


def on(rank):
    return {"headers": {"X-data-parallel-rank": str(rank)}}


def test_each_engine_has_its_cores_its_labels_and_the_bits_of_one(serve, tmp_path):
    adapter = ["--lora-modules", f"a={tensors.adapter(tmp_path / 'a', 1)}"]
    one, two = serve(*adapter), serve("-dp", 2, "--step-stats-file", tmp_path / "steps", *adapter, env=DEV)
    for fields in {}, {"model": "a"}, {"prompt": ["a", "b", "c"]}:
        right = one.answer(**SCORED | fields)["choices"]
        assert all(two.answer(**SCORED | fields | rank)["choices"] == right for rank in (on(0), on(1), {}))
    assert "must be below 2" in two.refusal(**on(2))["message"]
    assert all(by_engine(two, "generation_tokens_total")) and by_engine(two, "cache_config_info") == [1, 1]
    assert two.logged("Engine 000: Avg prompt") and two.logged("Engine 001: Avg prompt")
    until(lambda: {json.loads(line)["engine"] for line in (tmp_path / "steps").read_text().split()} == {0, 1})
    assert [two.http.get(f"/get_world_size{query}").json()["world_size"] for query in ("", "?include_dp=false")] == [
        2,
        1,
    ]

    threads = [
        task for task in Path(f"/proc/{two.process.pid}/task").iterdir() if (task / "comm").read_text() == "engine\n"
    ]
    first, second = (os.sched_getaffinity(int(task.name)) for task in threads)
    assert first | second == os.sched_getaffinity(0) and (len(first | second) == 1 or not first & second)


def test_requests_follow_their_prefix_and_else_go_where_there_is_less_to_do(serve):
    server = serve("--data-parallel-size", 2)
    for question in range(3):
        for document in range(1, 6):
            server.answer(prompt=[document] * 256 + [question], max_tokens=1)
    assert sorted(by_engine(server, "prefix_cache_hits_total")) == [2 * 2 * 256, 3 * 2 * 256]

    endless = [server.send(prompt=[at], **toy.ENDLESS) for at in range(6)]
    until(lambda: by_engine(server, "num_requests_running") == [3, 3])
    for connection in endless:
        connection.close()
    until(lambda: by_engine(server, "num_requests_running") == [0, 0])


def test_controls_reach_every_engine(serve, tmp_path):
    one, two = (serve("-dp", size, "--enable-sleep-mode", env=DEV) for size in (1, 2))
    weights = tensors.weights(tmp_path / "new", 1)
    assert two.post("/update_weights", weight_dir=tensors.weights(tmp_path / "bad", 1, float("nan"))).status_code == 400
    for server in one, two:
        server.answer("/update_weights", weight_dir=weights, weight_version="7")
        assert server.http.post("/sleep").status_code == 200
    assert [two.metric("engine_sleep_state", engine=engine, sleep_state="awake") for engine in "01"] == [0, 0]
    for server in one, two:
        assert server.http.post("/wake_up").status_code == 200
    fields = SCORED | {"return_weight_versions": True}
    assert at_once([partial(two.choice, **fields | on(rank)) for rank in (0, 1)]) == [one.choice(**fields)] * 2

    running = [two.send(prompt=[at], **toy.ENDLESS) for at in range(2)]
    until(lambda: by_engine(two, "num_requests_running") == [1, 1])
    two.answer("/pause")
    assert [json.load(request.getresponse())["choices"][0]["finish_reason"] for request in running] == ["abort"] * 2
    two.answer("/resume")
    assert two.ids(**on(1))


def test_python_spreads_a_batch(make_llm):
    from tokenmill import SamplingParams

    prompts, params = [f"Prompt {at}" for at in range(20)], SamplingParams(seed=1)
    one, two = (make_llm(data_parallel_size=size).generate(prompts, params, use_tqdm=False) for size in (1, 2))
    assert [output.outputs for output in one] == [output.outputs for output in two]


@pytest.mark.cuda
def test_each_engine_has_a_card_and_the_adapters_on_it():
    tests = ROOT / "crates/engine/tests"
    flags = ["--skip-tokenizer-init", "--port", 0, "--device", "cuda", "-dp", 2, "--max-model-len", 64]
    flags += ["--lora-modules", f"a={tests / 'adapters/llama-head'}", "--num-gpu-blocks-override", 64]
    with Server("serve", tests / "fixtures/llama3", *flags, command=[FULL_BINARY]) as server:
        ask = partial(server.ready().choice, prompt=[1, 2, 3], max_tokens=2, logprobs=1)
        assert ask(model="a", **on(0)) == ask(model="a", **on(1)) != ask(**on(1))
        assert "Using cuda:0" in server.log and "Using cuda:1" in server.log


def test_what_it_cannot_copy_is_refused(toy_folder):
    assert "cannot be combined with --tensor-parallel-size" in failure(toy_folder, "-dp", 2, "-tp", 2)
    assert "copies only decoders" in failure(pooled.MODELS / "mpnet-mean", "-dp", 2)
    assert "needs a server with one model" in failure(
        toy_folder, "--with-model", pooled.MODELS / "qwen3-last", "-dp", 2
    )
