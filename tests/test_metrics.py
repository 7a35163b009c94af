"""/metrics, as Prometheus's own client reads it."""

import time

import toy
from harness import CHAT, COMPLETIONS, until

FIRST_TOKEN = (
    "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0 40.0 80.0 160.0 640.0 2560.0"
)
GAP = "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0 40.0 80.0"
REQUEST = "0.3 0.5 0.8 1.0 1.5 2.0 2.5 5.0 10.0 15.0 20.0 30.0 40.0 50.0 60.0 120.0 240.0 480.0 960.0 1920.0 7680.0"
LENGTH = "1.0 2.0 5.0 10.0 20.0 50.0 100.0"
EDGES = {
    "time_to_first_token_seconds": FIRST_TOKEN,
    "inter_token_latency_seconds": GAP,
    "time_per_output_token_seconds": GAP,
    "request_time_per_output_token_seconds": GAP,
    "e2e_request_latency_seconds": REQUEST,
    **{f"request_{stage}_time_seconds": REQUEST for stage in ["queue", "inference", "prefill", "decode"]},
    **{f"request_{kind}_tokens": LENGTH for kind in ["prompt", "generation", "max_num_generation", "params_max"]},
    "request_prefill_kv_computed_tokens": LENGTH,
    "iteration_tokens_total": "1.0 8.0 16.0 32.0 64.0 128.0 256.0 512.0 1024.0 2048.0 4096.0 8192.0 16384.0",
    "request_num_preemptions": "1.0 2.0 3.0 4.0 5.0 10.0 20.0",
    "request_params_n": "1.0 2.0 5.0 10.0 20.0",
}


def test_names_labels_and_buckets_are_vllms(serve):
    server = serve("--max-model-len", 128, "--num-gpu-blocks-override", 20)
    for _ in range(2):
        server.answer(prompt="x" * 40, ignore_eos=True)
    samples = server.samples()
    for name, edges in EDGES.items():
        assert [s.labels["le"] for s in samples if s.name == f"vllm:{name}_bucket"] == [*edges.split(), "+Inf"], name
        assert server.metric(f"{name}_count", model_name="toy", engine="0") >= 2
    expected = {
        "prefix_cache_queries_total": 80,
        "gpu_prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "gpu_prefix_cache_hits_total": 32,
        "prompt_tokens_cached_total": 32,
        "inter_token_latency_seconds_count": 22,
        "num_preemptions_total": 0,
        "gpu_cache_usage_perc": 0,
    }
    assert {name: server.metric(name, model_name="toy", engine="0") for name in expected} == expected
    assert server.metric("prompt_tokens_by_source_total", source="local_compute") == 48
    assert server.metric("cache_config_info", block_size="16", num_gpu_blocks="20", enable_prefix_caching="True") == 1
    ends = {s.labels["finished_reason"]: s.value for s in samples if s.name == "vllm:request_success_total"}
    assert ends == {"stop": 0, "length": 2, "abort": 0, "error": 0, "repetition": 0}
    answered = {"handler": COMPLETIONS, "method": "POST", "status": "2xx"}
    assert [s.value for s in samples if s.name == "http_requests_total" and s.labels == answered] == [2]


def test_counters_add_up_and_gauges_come_back(serve):
    server = serve()
    usages = [server.answer(route, n=2, temperature=1)["usage"] for route in [COMPLETIONS] * 3 + [CHAT] * 2]
    assert server.metric("prompt_tokens_total") == sum(usage["prompt_tokens"] for usage in usages)
    assert server.metric("generation_tokens_total") == sum(usage["completion_tokens"] for usage in usages)

    connections = [server.send(stream=True, **toy.ENDLESS) for _ in range(5)]
    streams = [connection.getresponse() for connection in connections]
    assert all(stream.readline().startswith(b"data: ") for stream in streams)
    assert server.metric("kv_cache_usage_perc") > 0
    for connection in connections:
        connection.close()
    server.wait_for(running=0, waiting=0)
    assert server.metric("kv_cache_usage_perc") == 0
    assert server.metric("request_success_total", finished_reason="abort") == 5


def test_a_prompt_is_computed_once_for_all_its_samples(serve):
    server = serve()
    server.answer(prompt=list(range(81)), n=4, temperature=1)
    until(lambda: server.metric("request_prefill_kv_computed_tokens_count") == 4)
    assert server.metric("request_prefill_kv_computed_tokens_sum") == 81


def test_preemption_is_counted_and_changes_nothing(serve):
    fields = {"prompt": ["one", "two", "three"], "max_tokens": 100, "ignore_eos": True, "logprobs": 1}
    cramped = serve("--max-model-len", 128, "--num-gpu-blocks-override", 10)
    assert cramped.answer(**fields)["choices"] == serve().answer(**fields)["choices"]
    assert cramped.metric("num_preemptions_total") > 0


def test_the_process_is_described(serve):
    server = serve()
    first, second = ({s.name: s.value for s in server.samples() if s.name.startswith("process_")} for _ in range(2))
    assert 1e9 < first["process_start_time_seconds"] == second["process_start_time_seconds"] < time.time() + 60
    assert 0 <= first["process_cpu_seconds_total"] <= second["process_cpu_seconds_total"]
    assert 2**20 < first["process_resident_memory_bytes"] < 2**30


def test_statistics_can_be_turned_off(serve):
    server = serve("--disable-log-stats")
    server.answer()
    assert {sample.name.split("_")[0] for sample in server.samples()} == {"http", "process", "tokenmill:model"}
