"""`tokenmill report`, with its page in Chromium."""

import csv
import io
import json

import pytest

from harness import run

HOSTILE = '=HYPERLINK("x")</title><script>document.title=1</script><img src=x>|*b*{{7*7}}'


def step(rate, tokens, first_token):
    """With only the fields that inference-benchmarker writes."""

    def times(median):
        return dict.fromkeys(["p50", "p60", "p70", "p80", "p90", "p95", "avg"], median) | {"p99": 2 * median}

    return {
        "id": f"constant@{rate:.2f}req/s" if rate else "warmup",
        "executor_type": "ConstantArrivalRate" if rate else "ConstantVUs",
        "config": {"max_vus": 8, "duration_secs": 10, "rate": rate},
        "total_requests": 11,
        "successful_requests": 10,
        "failed_requests": 1,
        "total_tokens": 10 * tokens,
        "total_tokens_sent": 2000,
        "token_throughput_secs": tokens,
        "request_rate": 1.0,
        "duration_ms": 10_000,
        "time_to_first_token_ms": times(first_token),
        "inter_token_latency_ms": times(20),
        "e2e_latency_ms": times(900),
    }


def write_run(path, speed, **config):
    steps = [step(None, 9999, 9999), *(step(rate, speed * rate, 50 * rate) for rate in [4, 1, 2])]
    path.write_text(json.dumps({"config": {"max_vus": 8} | config, "results": steps}))
    return path


def write_sweep(path, seconds):
    """Two batches of one case, and a third that was cut off."""
    lines = [{"kind": "meta", "model": "m"}]
    for repeat, wall in enumerate([seconds, 3 * seconds, None]):
        case = {"case_idx": 1, "repeat": repeat, "n_prompts": 2, "n_samples": 8, "prompt_logprobs": 1}
        case |= {"prompt_reuse": "same_prompt"}
        request = case | {"kind": "request", "ok": True, "batch_wall_s": wall, "output_tokens": 100}
        lines += [case | {"kind": "case"}, *[request] * (2 if wall else 0)]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines) + '{"batch_wall_s": 4')
    return path


@pytest.fixture
def report(tmp_path):
    def make(*words):
        done = run("report", *words, "-o", tmp_path / "report.html")
        assert done.returncode == 0, done.stderr
        return done.stdout, tmp_path / "report.html"

    return make


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_points_are_drawn_where_the_axes_say(report, visit, tmp_path):
    _, html = report(write_run(tmp_path / "slow.json", 100, model_name="a"), write_run(tmp_path / "fast.json", 150))
    page = visit(html)
    assert page.texts(".legend li") == ["slow", "fast"] and page.texts(".differs th") == ["model_name"]
    charts = page.eval("""[...document.querySelectorAll("svg")].map(svg => {
        const centre = box => ({x: box.x + box.width / 2, y: box.y + box.height / 2});
        const read = (axis, node) => {
            const ticks = [...svg.querySelectorAll(`text.${axis}`)], [first, last] = [ticks[0], ticks.at(-1)];
            const [from, to, at] = [first, last, node].map(one => centre(one.getBoundingClientRect())[axis]);
            return +first.textContent + (last.textContent - first.textContent) * (at - from) / (to - from);
        };
        return [...svg.querySelectorAll("g")].map(line => ({
            colour: getComputedStyle(line.querySelector("polyline")).stroke,
            points: [...line.querySelectorAll("circle")].flatMap(dot => [read("x", dot), read("y", dot)]),
        }));
    })""")
    throughput, first_token = charts[:2]
    for line, slope in zip(throughput + first_token, [100, 150, 50, 100, 50, 100], strict=True):
        assert line["points"][::2] == pytest.approx([1, 2, 4], abs=0.02)
        assert line["points"][1::2] == pytest.approx([slope, 2 * slope, 4 * slope], abs=5)
    assert throughput[0]["colour"] == first_token[0]["colour"] != throughput[1]["colour"]
    assert (page.requests(), page.problems()) == ([html.as_uri()], [])


def test_the_summary_has_every_step_and_compares_it_with_the_first_run(report, tmp_path):
    files = [write_run(tmp_path / name, speed, run_id="same") for name, speed in [("a.json", 100), ("b.json", 150)]]
    rows = rows_of(report(*files, "--format", "csv")[0])
    assert [row["run"] for row in rows] == ["same"] * 4 + ["same (2)"] * 4
    wanted = {"step": "constant@2.00req/s", "tokens_per_s": "300", "throughput_vs_first_run": "1.5"}
    wanted |= {"ttft_p99_ms": "200", "failed_requests": "1", "dropped_requests": "", "decoded_tokens_avg": "300"}
    assert rows[-1].items() >= wanted.items()
    lines = report(*files, "--label", "old", "--label", "new")[0].splitlines()
    assert lines[0].startswith("| Run | Step | Req/s | Tokens/s | Tokens/s over first run's | TTFT p50 (ms) |")
    assert lines[-1].startswith("| new | constant@2.00req/s | 1.00 | 300.0 | 1.50 | 100.0 | 200.0 |")


def test_runs_with_other_numbers_of_users_have_no_ratio(report, tmp_path):
    files = [write_run(tmp_path / name, 100) for name in ["eight.json", "four.json"]]
    files[1].write_text(files[1].read_text().replace('"max_vus": 8', '"max_vus": 4'))
    ratios = [row["throughput_vs_first_run"] for row in rows_of(report(*files, "--format", "csv")[0])]
    # The paced steps had the same load, whatever the limit on users.
    assert ratios[4:] == ["", "1", "1", "1"]


def test_every_column_fits_on_paper(report, visit, tmp_path):
    _, html = report(write_run(tmp_path / "a.json", 100, model_name="m" * 200), write_run(tmp_path / "b.json", 150))
    # A4 on its side, less the margins.
    page = visit(html, width=1030)
    page.call("Emulation.setEmulatedMedia", media="print")
    edges = page.eval("[...document.querySelectorAll('table')].map(table => table.getBoundingClientRect().right)")
    assert len(edges) >= 2 and max(edges) <= 1030


def test_sweeps_are_compared_by_their_whole_batches(report, visit, tmp_path):
    text, html = report(write_sweep(tmp_path / "a.jsonl", 2), write_sweep(tmp_path / "b.jsonl", 1), "-f", "csv")
    found = [(row["step"], row["batch_s"], row["tokens_per_s"], row["batches"]) for row in rows_of(text)]
    assert found == [("2 x 8, same, logprobs", "4", "50", "2"), ("2 x 8, same, logprobs", "2", "100", "2")]
    page = visit(html, width=400, dark=True)
    slow, fast, *_ = page.eval("[...document.querySelectorAll('.bar')].map(bar => bar.getBoundingClientRect().width)")
    assert slow == pytest.approx(2 * fast, abs=1) and fast > 20
    assert "a: The file's last line is cut off." in page.texts(".notes li")
    assert page.eval("document.documentElement.scrollWidth") <= 400


def test_names_and_a_servers_words_stay_text(bench, mock, report, visit, tmp_path):
    flags = ["-b", "rate", "-r", "100,200", "-d", 0.03, "-w", 0, "--model-name", HOSTILE, "--run-id", HOSTILE]
    done = bench(mock(script=["ok", "error", "ok"]).url, *flags).end()
    result = done.run
    result["results"][0] |= {"id": HOSTILE, "errors": {HOSTILE: 1}}
    done.path.write_text(json.dumps(result))
    text, html = report(done.path, write_sweep(tmp_path / "@sum.jsonl", 1), "--format", "csv", "--title", HOSTILE)
    rows = rows_of(text)
    assert (rows[0]["run"], rows[0]["step"], rows[-1]["run"]) == (f"'{HOSTILE}", f"'{HOSTILE}", "'@sum")
    assert float(rows[1]["ttft_p50_ms"]) == result["results"][1]["time_to_first_token_ms"]["p50"]

    page = visit(html)
    assert page.eval("[document.title, document.querySelectorAll('script, img').length]") == [HOSTILE, 0]
    for place in ["h1", ".legend li", ".figures td", ".settings td", ".notes li", "circle title"]:
        assert any(HOSTILE in text for text in page.texts(place)), place
    assert (page.requests(), page.problems()) == ([html.as_uri()], [])
    assert r"\</title\>\<script\>document.title=1\</script\>\<img src=x\>\|\*b\*" in report(done.path)[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON"),
        ('{"duration": 1}', "neither"),
        ('{"config": {}, "results": [{"id": "a"}]}', "missing field"),
        ('{"kind": "meta"}\n{"kind": "request"}\n', "line 2"),
        ('{"kind": "meta"}\n{"kind" 1}\n{"kind": "meta"}\n', "line 2"),
    ],
)
def test_another_file_is_refused_with_the_cause_and_nothing_is_overwritten(tmp_path, text, cause):
    path, html = tmp_path / "other.json", tmp_path / "report.html"
    path.write_text(text)
    done = run("report", path, "-o", html)
    assert done.returncode == 1 and cause in done.stderr and "other.json" in done.stderr and not html.exists()
    assert "one of the results" in run("report", path, "-o", path).stderr and path.read_text() == text


def test_a_report_replaces_only_an_earlier_report(tmp_path):
    result, html = tmp_path / "sweep.jsonl", tmp_path / "report.html"
    result.write_text('{"kind": "meta"}\n')
    for title in ["First", "Second"]:
        assert run("report", result, "-o", html, "--title", title).returncode == 0
        assert f"<title>{title}</title>" in html.read_text()
    for name, text in [("keep.json", result.read_text()), ("mine.html", "<!doctype html>\n" + "Notes. " * 99)]:
        (tmp_path / name).write_text(text)
        done = run("report", result, "-o", tmp_path / name)
        assert done.returncode == 1 and f"{name} exists and is not a report" in done.stderr
        assert (tmp_path / name).read_text() == text
