"""The load generator's figures. `benchmarks/generator.py` holds them to the clock, and these hold on a busy machine."""

import os
import pty
import re
import resource
import signal
import statistics
import subprocess
import time
from contextlib import suppress

import pytest
import trustme

from harness import SMOL, until

ONE_USER = ["-b", "throughput", "-m", 1, "-w", 0]


@pytest.mark.models
def test_inference_benchmarkers_command_prints_its_two_tables(bench, mock):
    server, prompt = mock(), "min_tokens=10,max_tokens=16000,num_tokens=1000,variance=6000"
    flags = ["--max-vus", 8, "--duration", "200ms", "--warmup", "100ms", "--benchmark-kind", "rate", "--no-console"]
    flags += [
        "--rates",
        "1.0",
        "--rates",
        "20.0",
        "--prompt-options",
        prompt,
        "--model-name",
        "a/b",
        "--api-key",
        "key",
    ]
    flags += ["--decode-options", "min_tokens=20,max_tokens=100,num_tokens=60,variance=40", "--tokenizer-name", SMOL]
    done = bench(f"{server.url}/v1", *flags, tokenizer=None, env={"EXTRA_META": "gpu=none,tp=1"}).end()

    parameters, (headings, *rows), _ = done.tables()
    assert dict(parameters) == {
        "Parameter": "Value",
        "Max VUs": "8",
        "Duration": "0.2",
        "Warmup Duration": "0.1",
        "Benchmark Kind": "Rate",
        "Rates": "[1.0, 20.0]",
        "Num Rates": "10",
        "Prompt Options": "num_tokens=1000,min_tokens=10,max_tokens=16000,variance=6000",
        "Decode Options": "num_tokens=60,min_tokens=20,max_tokens=100,variance=40",
        "Tokenizer": SMOL,
        "Extra Metadata": "gpu=none,tp=1",
    }
    assert "|".join(headings) == (
        "Benchmark|QPS|E2E Latency (avg)|TTFT (avg)|ITL (avg)|Throughput|Error Rate|Successful Requests|"
        "Prompt tokens per req (avg)|Decoded tokens per req (avg)"
    )
    assert [row[0] for row in rows] == ["warmup", "constant@1.00req/s", "constant@20.00req/s"]
    step = done.steps[2]
    assert rows[2][1:] == [
        f"{step['request_rate']:.2f} req/s",
        f"{step['e2e_latency_ms']['avg'] / 1000:.2f} sec",
        f"{step['time_to_first_token_ms']['avg']:.2f} ms",
        f"{step['inter_token_latency_ms']['avg']:.2f} ms",
        f"{step['token_throughput_secs']:.2f} tokens/sec",
        "0.00%",
        "4/4",
        "1000.00",
        f"{statistics.mean(request['body']['max_tokens'] for request in server.seen()[-4:]):.2f}",
    ]
    assert re.fullmatch(r"HuggingFaceTB_SmolLM2-135M-Instruct_\d{4}(-\d\d){5}\.json", done.path.name)
    request = server.seen()[0]
    assert (request["headers"]["authorization"], request["body"]["model"]) == ("Bearer key", "a/b")


@pytest.mark.parametrize("style", [{}, {"usage": False, "delta": "reasoning_content", "tokens_in_a_chunk": 5}])
def test_latencies_lie_between_the_servers_delays_and_the_length_of_the_run(bench, mock, style):
    server = mock(first_token=[0.2, 0.4, 0.6], between_tokens=0.04, **style)
    flags = ["-b", "rate", "-r", 30, "-d", 0.3, "-w", 0, "--decode-options", "num_tokens=11"]
    began = time.monotonic()
    (step,) = bench(server.url, *flags).end().steps
    took = 1000 * (time.monotonic() - began)
    assert (step["successful_requests"], step["total_tokens"], step["total_tokens_sent"]) == (9, 99, 9 * 200)

    # A slow machine adds to every time, but cannot change their order. Figures are rounded, hence the millisecond.
    first, gap, whole = (step[f"{name}_ms"] for name in ["time_to_first_token", "inter_token_latency", "e2e_latency"])
    for key, delay in {"avg": 400, "p50": 400, "p90": 600, "p99": 600}.items():
        assert delay - 1 <= first[key] <= whole[key] and delay + 400 - 1 <= whole[key] <= step["duration_ms"] + 1, key
    assert 800 - 1 <= first["avg"] + 10 * gap["avg"] <= whole["avg"] + 1
    assert step["duration_ms"] <= took
    assert [step["request_rate"], step["token_throughput_secs"]] == pytest.approx(
        [9000 / step["duration_ms"], 99000 / step["duration_ms"]], rel=0.01
    )


def test_arrivals_that_find_every_user_busy_are_counted_and_lower_the_goodput(bench, mock):
    server = mock(first_token=[1.0], cached_tokens=25)
    flags = ["-b", "rate", "-r", 1000, "-d", "10ms", "-w", 0, "-m", 2, "--goodput", "ttft:50000", "itl:50000"]
    done = bench(server.url, *flags).end()
    (step,) = done.steps
    assert (step["successful_requests"], step["dropped_requests"], len(server.seen())) == (2, 8, 2)
    assert done.tables()[2][1][-3:] == [f"{step['request_rate']:.2f} req/s (20.00%)", "8", "25.00%"]
    assert "8 arrivals were dropped" in done.said

    (step,) = bench(mock(first_token=[0.05]).url, *ONE_USER, "-d", 0.01, "--goodput", "e2e:50000,ttft:40").end().steps
    assert (step["successful_requests"], step["goodput"], step["cache_hit_rate"]) == (1, 0, None)


def test_each_kind_of_run_has_its_steps(bench, mock):
    server, brief = mock(first_token=[0.02]), ["-d", 0.1, "-w", 0]
    throughput, *rates = bench(server.url, *brief, "-m", 2, "--num-rates", 3).end().steps
    assert [step["config"]["rate"] / throughput["request_rate"] for step in rates] == pytest.approx([0.4, 0.8, 1.2])
    steps = bench(server.url, *brief, "-b", "concurrency", "--concurrencies", "1,3").end().steps
    assert [(step["id"], step["max_concurrent_requests"]) for step in steps] == [
        ("concurrency@1", 1),
        ("concurrency@3", 3),
    ]

    def arrivals(seed):
        steps = bench(server.url, *brief, "-b", "Poisson", "-r", "1000,1000", "-m", 4, "--seed", seed).end().steps
        assert steps[0]["id"] == "poisson@1000.00req/s"
        return [step["total_requests"] + step["dropped_requests"] for step in steps]

    counts = arrivals(1)
    assert counts == arrivals(1) != arrivals(2) and all(60 < count < 140 for count in counts)


def test_a_thousand_streams_are_open_at_once_despite_the_usual_limit_on_files(bench, mock):
    def confine():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    flags = ["-b", "throughput", "-m", 1000, "-d", "1ms", "-w", 0, "--prompt-options", "num_tokens=8"]
    (step,) = bench(mock(crowd=1000).url, *flags, preexec_fn=confine).end().steps
    assert (step["successful_requests"], step["failed_requests"], step["total_tokens"]) == (1000, 0, 4000)


def test_every_broken_stream_is_a_failure_with_its_cause(bench, mock):
    server = mock(script=["ok", "cut", "close", "garbage", "error", "abort", "refuse", "hang", "ok"])
    done = bench(server.url, "-b", "rate", "-r", 100, "-d", 0.1, "-w", 0, "--request-timeout", 5).end()
    (step,) = done.steps
    assert (step["successful_requests"], step["failed_requests"], step["total_tokens"]) == (3, 7, 12)
    causes = [
        "broke off",
        "closed before",
        "not a chunk",
        "engine died",
        "`abort`",
        "503: The queue is full",
        "timed out",
    ]
    assert [sum(count for error, count in step["errors"].items() if cause in error) for cause in causes] == [1] * 7
    assert done.tables()[1][1][6:8] == ["70.00%", "3/10"]
    assert all(cause in done.said for cause in causes) and "\x1b" not in done.said


def test_a_server_that_dies_leaves_the_earlier_steps_on_disk(bench, mock):
    server = mock(script=["ok", "hang"])
    running = bench(server.url, "-b", "rate", "-r", "0.01,100,1", "-d", 0.1, "-w", 0)
    until(lambda: len(server.seen()) > 1)
    assert (running.run["status"], len(running.steps)) == ("running", 1)
    server.process.kill()
    first, second = running.end(1).steps
    assert (first["successful_requests"], second["failed_requests"], running.run["status"]) == (1, 10, "failed")
    assert "no request of the step constant@100.00req/s succeeded" in running.said

    # The default warm-up of 30 s is not waited out.
    refused = bench(server.url).end(1)
    assert refused.steps[0]["failed_requests"] == 3 and "Connection refused" in refused.run["error"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_results_so_far(bench, mock, number):
    server = mock(script=["ok"] * 3 + ["hang"])
    # As under nohup, which must go on working.
    running = bench(server.url, *ONE_USER, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    until(lambda: len(server.seen()) == 4)
    running.process.send_signal(signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        running.process.wait(0.1)
    running.process.send_signal(number)
    (step,) = running.end(128 + number).steps
    assert (running.run["status"], step["successful_requests"], step["unfinished_requests"]) == ("interrupted", 3, 1)
    assert running.tables()[1][1][7] == "3/3"


@pytest.mark.parametrize("flags", [[], ["--no-console"]])
def test_a_terminal_gets_a_progress_bar(bench, mock, flags):
    screen, terminal = pty.openpty()
    running = bench(mock(first_token=[0.3]).url, *ONE_USER, "-d", 0.1, *flags, stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as reader:
        while piece := reader.read(4096):
            shown += piece
    running.end()
    assert bool(re.search(rb"1/1 throughput \[[=> ]+\].*1 in flight", shown)) == (not flags)


def test_tokenmill_is_measured_over_https_and_only_reused_prompts_hit_its_cache(bench, serve, tmp_path):
    authority, pem, key = trustme.CA(), tmp_path / "server.pem", "a-long-secret"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    server = serve("--ssl-certfile", pem, "--ssl-keyfile", pem, "--api-key", key, "--block-size", 16)
    env = {"SSL_CERT_FILE": tmp_path / "authority.pem", "API_KEY": key}
    flags = ["-b", "rate", "-r", 40, "-d", 0.1, "-w", 0, "-m", 4, "--route", "completions", "--ignore-eos"]
    flags += ["--prompt-options", "num_tokens=65", "--decode-options", "num_tokens=3"]

    unique = bench(server.url, *flags, tokenizer=None, env=env).end()
    (step,) = unique.steps
    assert (step["cache_hit_rate"], step["cache_hit_source"], unique.run["config"]["model_name"]) == (
        0,
        "metrics",
        "toy",
    )
    assert (step["total_tokens_sent"], step["total_tokens"]) == (4 * 65, 4 * 3)
    assert (server.metric("prompt_tokens_total"), server.metric("generation_tokens_total")) == (4 * 65, 4 * 3)
    assert key not in unique.path.read_text() + unique.out + unique.said
    (step,) = bench(server.url, *flags, "--reuse-prompts", 1, env=env).end().steps
    assert step["cache_hit_rate"] == pytest.approx(3 * 64 / (4 * 65))

    assert "certificate" in bench(server.url, *flags).end(1).said
    assert "HTTP 401" in bench(server.url, *flags, env=env | {"API_KEY": "other"}).end(1).said


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["-b", "rate"], 1, "--rates"),
        (["-r", 1], 1, "--rates"),
        (["-b", "swep"], 2, "sweep"),
        (["-b", "rate", "-r", 0], 2, "requests a second"),
        (["-b", "concurrency", "--concurrencies", 9, "-m", 8], 1, "above --max-vus"),
        (["--goodput", "speed:1"], 2, "ttft"),
        (["--ignore-eos"], 1, "--decode-options"),
        (["--prompt-options", "num_tokens=3"], 1, "--reuse-prompts"),
        (["--dataset", "some/set"], 1, "hf download"),
        (["--output", "/dev/null/run.json"], 1, "cannot write"),
    ],
)
def test_a_mistake_is_named_before_any_request(bench, mock, flags, status, cause):
    server = mock()
    assert cause in bench(server.url, *flags).end(status).said
    assert not server.seen()


def test_a_step_without_hope_ends_early_for_any_number_of_users(bench, mock):
    (step,) = bench(mock(script=["refuse"]).url, "-b", "throughput", "-m", 4, "-d", "1h", "-w", 0).end(1).steps
    assert step["failed_requests"] >= 3 * 4 and step["unfinished_requests"] == 0


def test_all_users_go_on_if_a_last_request_succeeds(bench, mock):
    # The seventh request is the last that two users send without hope. Each then sends one that hangs.
    server = mock(script=["refuse"] * 6 + ["ok", "hang"], first_token=[0.5])
    bench(server.url, "-b", "throughput", "-m", 2, "-d", "1h", "-w", 0)
    until(lambda: len(server.seen()) == 9)


@pytest.mark.parametrize(
    ("flag", "options", "idle"),
    [
        ("--decode-options", "min_tokens=5", ["min_tokens"]),
        ("--decode-options", "min_tokens=2,max_tokens=3,variance=1", ["variance"]),
        ("--decode-options", "min_tokens=2,num_tokens=3,variance=1", []),
        ("--prompt-options", "min_tokens=20,variance=1", ["variance"]),
    ],
)
def test_an_option_that_does_nothing_gets_a_warning(bench, mock, flag, options, idle):
    said = bench(mock().url, "-b", "rate", "-r", 10, "-d", 0.1, "-w", 0, flag, options).end().said
    assert re.findall(rf"warning: (\w+) in {flag} does nothing", said) == idle


@pytest.mark.parametrize("command", [None, "rollout"])
def test_an_output_that_exists_is_refused_before_any_request(bench, mock, tmp_path, command):
    server, output = mock(), tmp_path / "results.json"
    output.write_text("earlier results")
    said = bench(server.url, "-o", output, command=command).end(1).said
    assert "results.json exists; name another file, or pass --overwrite" in said
    assert output.read_text() == "earlier results" and not server.prompts()


def test_the_data_set_is_never_the_output(bench, mock, tmp_path):
    data, link = tmp_path / "prompts.jsonl", tmp_path / "link.json"
    data.write_text('{"text": "A prompt."}\n')
    link.hardlink_to(data)
    assert "is the data set" in bench(mock().url, "--dataset-file", data, "-o", link, "--overwrite").end(1).said
    assert data.read_text() == '{"text": "A prompt."}\n'


def test_a_run_of_empty_streams_fails_and_spares_earlier_results(bench, mock, tmp_path):
    output = tmp_path / "results.json"
    output.write_text("earlier results")
    flags = ["-b", "rate", "-r", 10, "-d", 0.1, "-w", 0, "-o", output, "--overwrite"]
    said = bench(mock(word="", usage=False).url, *flags).end(1).said
    assert "the stream had no tokens" in said and "keeps what it held" in said
    assert output.read_text() == "earlier results"
    bench(mock().url, *flags).end()
    assert '"status": "complete"' in output.read_text()
