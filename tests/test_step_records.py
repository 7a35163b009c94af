"""--step-stats-file."""

import time

from harness import run, strict_json, until

LONG = "The tide was out, and the boats lay on their sides in the mud. "


def records_of(server, path):
    server.process.terminate()
    assert server.exit_status() == 0
    return [strict_json(line) for line in path.read_text().splitlines()]


def total(records, *keys):
    for key in keys:
        records = [record[key] for record in records]
    return sum(records)


def test_each_step_has_a_record(serve, tmp_path):
    path, began = tmp_path / "steps.jsonl", time.time()
    server = serve("--step-stats-file", path, "--disable-log-stats", env={"VLLM_SERVER_DEV_MODE": "1"})
    server.answer(prompt=LONG, max_tokens=3, n=2, temperature=1, ignore_eos=True)
    server.answer(prompt=LONG, max_tokens=1)
    server.answer("/reset_prefix_cache")
    until(lambda: '"reset":true' in path.read_text())
    records = records_of(server, path)

    assert {(record["engine"], record["model_name"]) for record in records} == {(0, "toy")}
    assert [record["scheduler_stats"]["step_counter"] for record in records] == list(range(len(records)))
    caches = [record["scheduler_stats"]["prefix_cache_stats"] for record in records]
    assert [(c["requests"], c["queries"], c["hits"]) for c in caches if c["requests"]] == [(1, 63, 0), (1, 63, 48)]
    assert [cache["reset"] for cache in caches] == [False] * (len(records) - 1) + [True]

    steps = [record["iteration_stats"] for record in records]
    assert all(began < step["iteration_timestamp"] < time.time() for step in steps)
    steps = [step for step in steps if step["num_generation_tokens"]]
    assert [step["num_generation_tokens"] for step in steps] == [2, 2, 2, 1]
    assert [step["num_prompt_tokens"] for step in steps] == [63, 0, 0, 63]
    assert steps[3]["prompt_token_stats"] == {
        "computed": 15,
        "local_cache_hit": 48,
        "external_kv_transfer": 0,
        "cached_tokens": 48,
        "total": 63,
    }
    assert [len(step["time_to_first_tokens_iter"]) for step in steps] == [2, 0, 0, 1]
    assert [len(step["inter_token_latencies_iter"]) for step in steps] == [0, 2, 2, 0]
    assert (steps[2]["n_params_iter"], steps[2]["max_num_generation_tokens_iter"]) == ([2], [3])
    ends = steps[2]["finished_requests"]
    assert [(end["finish_reason"], end["num_generation_tokens"]) for end in ends] == [("length", 3)] * 2
    assert all(0 < end["decode_time"] < end["inference_time"] < end["e2e_latency"] for end in ends)


def test_records_add_up_to_the_metrics_under_preemption(serve, tmp_path):
    path = tmp_path / "steps.jsonl"
    server = serve("--step-stats-file", path, "--max-model-len", 128, "--num-gpu-blocks-override", 10)
    server.answer(prompt=["a", "b", "c"], max_tokens=100, ignore_eos=True)
    preemptions, queries = server.metric("num_preemptions_total"), server.metric("prefix_cache_queries_total")
    records = records_of(server, path)
    assert total(records, "iteration_stats", "num_generation_tokens") == 300
    assert total(records, "iteration_stats", "num_preempted_reqs") == preemptions > 0
    assert total(records, "scheduler_stats", "prefix_cache_stats", "preempted_requests") == preemptions
    assert total(records, "scheduler_stats", "prefix_cache_stats", "queries") == queries == 3


def test_a_full_disk_is_reported_and_stops_no_request(serve):
    server = serve("--step-stats-file", "/dev/full")
    assert len(server.ids(prompt="a", max_tokens=5, ignore_eos=True)) == 5
    server.process.terminate()
    assert server.exit_status() == 0
    assert server.log.count("Step records are being dropped: cannot write /dev/full: No space left") == 1
    assert "5 step records are missing from /dev/full." in server.log


def test_a_file_that_cannot_be_opened_stops_the_start(toy_folder, tmp_path):
    result = run("serve", toy_folder, "--load-format", "dummy", "--port", 0, "--step-stats-file", tmp_path / "no/file")
    assert result.returncode == 1
    assert "no/file for step records: No such file" in result.stderr


def test_records_are_appended_only_to_records(serve, toy_folder, tmp_path):
    path, requests = tmp_path / "steps.jsonl", tmp_path / "requests.jsonl"
    for count in (1, 2):
        server = serve("--step-stats-file", path)
        server.answer(max_tokens=1)
        assert total(records_of(server, path), "iteration_stats", "num_generation_tokens") == count

    line = '{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}}\n'
    requests.write_text(line)
    batch = ["run-batch", toy_folder, "--load-format", "dummy", "-i", requests, "-o", tmp_path / "out.jsonl"]
    for taken in (requests, tmp_path / "out.jsonl"):
        result = run(*batch, "--step-stats-file", taken)
        assert result.returncode == 1 and "in use for something other than step records" in result.stderr
    assert requests.read_text() == line
