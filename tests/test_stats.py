"""`tokenmill stats` as a command. The forms of log are in crates/fleet/tests."""

import csv
import gzip
import http.server
import io
import re
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from harness import BINARY, PATIENCE, run, until

HEADER = (
    "datetime_str,n_engines_reporting,unique_ips,total_prompt_throughput_tokens_per_sec,"
    "total_generation_throughput_tokens_per_sec,total_running_requests,total_waiting_requests,"
    "avg_prompt_throughput_per_engine,avg_generation_throughput_per_engine,avg_running_requests_per_engine,"
    "avg_waiting_requests_per_engine,avg_gpu_kv_cache_usage_pct,avg_prefix_cache_hit_rate_pct,"
    "min_running_requests,max_running_requests,min_generation_throughput,max_generation_throughput\n"
)
LINE = (
    "INFO 06-12 06:27:41 [loggers.py:118] Engine 000: Avg prompt throughput: 8.4 tokens/s, Avg generation throughput: "
    "47.0 tokens/s, Running: 3 reqs, Waiting: 1 reqs, GPU KV cache usage: 0.3%, Prefix cache hit rate: 53.2%\n"
)
CSV = HEADER + "06-12 06:27:40,1,1,8.4,47.0,3,1,8.4,47.0,3.0,1.0,0.3,53.2,3,3,47.0,47.0\n"
GENERATION = "total_generation_throughput_tokens_per_sec"


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "vllm.log"
    path.write_text(LINE)
    return path


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(*words):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = stack.enter_context(subprocess.Popen([BINARY, "stats", *map(str, words)], **pipes))
            stack.callback(process.kill)
            return process

        yield start


def test_a_log_counts_once_from_a_file_or_a_pipe(log, start):
    assert run("stats", log, log).stdout == CSV
    for words in [[], ["-"]]:
        assert start(*words).communicate(gzip.compress(LINE.encode("utf-16")), PATIENCE) == (CSV.encode(), b"")


def test_a_log_without_statistics_is_an_error_that_costs_nothing_else(log, tmp_path):
    empty, output = tmp_path / "empty.log", tmp_path / "out.csv"
    empty.write_text("INFO: Application startup complete.\n")
    output.write_text("earlier results\n" * 99)
    refused = run("stats", log, "-o", output)
    assert refused.returncode == 1 and "out.csv exists; name another file, or pass --overwrite" in refused.stderr
    result = run("stats", empty, "-o", output, "--overwrite")
    assert result.returncode == 1
    assert "empty.log: it has no statistics lines" in result.stderr and "Avg prompt throughput" in result.stderr
    assert output.read_text() == "earlier results\n" * 99
    assert run("stats", empty, log, "-o", output, "--overwrite").returncode == 1
    assert output.read_text() == CSV


def test_damage_and_folding_are_warnings(log):
    log.write_text(LINE[:120] + "\n" + LINE.replace("\n", " [repeated 3x across cluster]\n"))
    result = run("stats", log)
    assert (result.returncode, result.stdout) == (0, CSV)
    assert "left out 1 statistics line as damaged" in result.stderr and "RAY_DEDUP_LOGS=0" in result.stderr


def test_mistakes_are_named(log):
    for words, cause in [
        ([log, "missing.log"], "cannot read missing.log"),
        (["localhost:8000"], "a URL starts with http://"),
        ([log.parent], "is a folder"),
        ([log, "http://127.0.0.1:1"], "either logs or URLs"),
        ([log, "--window", "0.5s"], "whole number of seconds"),
        ([log, "--window", "soon"], "expected a duration"),
        ([log, "--duration", "1m"], "for polling"),
        ([log, "-o", log, "--overwrite"], "would overwrite"),
        ([log, "-o", "/dev/full"], "No space left"),
    ]:
        result = run("stats", *words)
        assert result.returncode and cause in result.stderr and not result.stdout, result
    assert log.read_text() == LINE


def test_ctrl_c_on_an_open_pipe_gives_the_rows_so_far(start):
    process = start()
    # More than the pipe and the reader can hold, so the first line has been read when this returns.
    process.stdin.write(LINE.encode() + b"other\n" * 400_000 + LINE[:120].encode())
    process.stdin.flush()
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 130
    assert process.stdout.read().decode() == CSV
    assert process.stderr.read() == b"warning: interrupted: the rows cover only what had been read\n"


@pytest.mark.parametrize("form", ["text", "json"])
def test_our_own_server_is_read_from_its_log_and_its_metrics(serve, start, tmp_path, form):
    server = serve("--log-format", form, env={"VLLM_LOG_STATS_INTERVAL": "0.2"})
    poller = start(server.url + "/v1", "--window", "1s")
    assert poller.stdout.readline().decode() == HEADER
    server.answer(max_tokens=40, ignore_eos=True)
    server.logged(r"Avg generation throughput: [1-9]")
    while not float(rows_of(HEADER + poller.stdout.readline().decode())[0][GENERATION]):
        pass
    (tmp_path / "log").write_text(server.log)
    rows = rows_of(run("stats", tmp_path / "log").stdout)
    assert {row["n_engines_reporting"] for row in rows} == {"1"}
    assert max(float(row[GENERATION]) for row in rows) > 0


class Worker(ThreadingHTTPServer):
    """Does a fixed amount of work for each poll, and reports it through Prometheus's own client."""

    def __init__(self, engines, step, port=0):
        self.engines, self.step, self.done = engines, step, 0
        registry = CollectorRegistry()
        registry.register(self)

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                page = generate_latest(registry)
                self.send_response(200 if self.path == "/metrics" else 404)
                self.send_header("Content-Length", str(len(page)))
                self.end_headers()
                self.wfile.write(page)

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def collect(self):
        self.done += self.step
        counters = {"generation_tokens": 1, "prompt_tokens": 10, "prompt_tokens_cached": 4}
        counters |= {"prefix_cache_queries": 10, "prefix_cache_hits": 4}
        gauges = {"num_requests_running": 3, "num_requests_waiting": 2, "kv_cache_usage_perc": 0.25}
        for kind, values, scale in [(CounterMetricFamily, counters, self.done), (GaugeMetricFamily, gauges, 1)]:
            for name, value in values.items():
                family = kind(f"vllm:{name}", "", labels=["engine", "model_name"])
                for engine in range(self.engines):
                    family.add_metric([str(engine), '=cmd|"a b"}'], value * scale)
                yield family

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def test_polled_totals_are_true_through_a_hang_a_refusal_a_restart_and_ctrl_c(start, tmp_path):
    output = tmp_path / "fleet.csv"

    def rows(engines):
        found = rows_of(output.read_text()) if output.exists() else []
        return [row for row in found if row["n_engines_reporting"] == str(engines)]

    with Worker(2, 100_000) as steady, socket.create_server(("127.0.0.1", 0)) as hung:
        with Worker(1, 50_000) as mortal:
            hung_url = f"http://user:secret@127.0.0.1:{hung.getsockname()[1]}"
            process = start(
                steady.url, steady.url + "/metrics", mortal.url + "/v1/", hung_url, "-w", "1s", "-o", output
            )
            until(lambda: len(rows(3)) >= 3)
        warnings = ""
        while "Connection refused" not in warnings:
            assert process.poll() is None, warnings
            warnings += process.stderr.readline().decode()
        until(lambda: rows(2))
        before = len(rows(3))
        with Worker(1, 1000, mortal.server_port):
            until(lambda: len(rows(3)) > before)
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 0
    warnings += process.stderr.read().decode()

    assert output.read_text().startswith(HEADER)
    # Rates depend on when the answers came, so they are held to each other. The crate tests them at fixed times.
    for row in rows(3):
        figures = [float(row[name]) for name in HEADER.strip().split(",")[1:]]
        total, least, most = figures[3], figures[-2], figures[-1]
        expected = [3, 1, 6 * total, total, 9, 6, 2 * total, total / 3, 3, 2, 25, 40, 3, 3]
        assert figures[:-2] == pytest.approx(expected, rel=1e-3)
        assert least > 0 and total in (pytest.approx(least + most + twin, rel=1e-3) for twin in (least, most))
    for said in ["did not answer", "Connection refused", f"{mortal.url}/metrics has restarted", "missed"]:
        assert said in warnings
    assert "secret" not in warnings


def test_a_urls_password_is_decoded_and_follows_a_redirect_on_its_host():
    seen = set()

    class Moved(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.add((self.path, self.headers["Authorization"]))
            self.send_response(404 if self.path == "/moved" else 307)
            self.send_header("Location", "/moved")
            self.send_header("Content-Length", "0")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Moved) as host:
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        run("stats", f"http://ada:secret%40@127.0.0.1:{host.server_port}?a=b@c", "--window", "1", "--duration", "1s")
        host.shutdown()
    assert seen == {(path, "Basic YWRhOnNlY3JldEA=") for path in ["/metrics?a=b@c", "/moved"]}


def test_polling_uses_no_proxy_and_is_an_error_without_an_answer(monkeypatch):
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    with Worker(1, 1) as worker, socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        result = run("stats", worker.url + "/elsewhere", "--window", "1", "--duration", "1s")
    assert (result.returncode, result.stdout) == (1, "")
    assert "HTTP 404" in result.stderr and "no rows" in result.stderr
    assert re.search(r"missed (\d) of \1 polls", result.stderr)
