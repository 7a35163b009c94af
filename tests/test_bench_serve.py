"""`tokenmill bench serve` and `bench throughput`, which take vLLM's flags."""

import json
import re

import pytest

from harness import run


def figures_of(text):
    return {label: float(value) for label, value in re.findall(r"(?m)^(.+): +([\d.]+) *$", text)}


@pytest.mark.parametrize("route", ["--backend vllm", "--backend openai-chat --endpoint /v1/chat/completions"])
def test_its_figures_are_the_servers(serve, toy_folder, tmp_path, route):
    server = serve()
    flags = (
        f"{route} --model {toy_folder} --served-model-name toy --port {server.port} --dataset-name random "
        "--random-input 60 --random_output_len 9 --max-concurrency 3 --num-prompt 7 --trust-remote-code --save-result "
        f"--save-detailed --result-dir {tmp_path}/out --metadata run=a --goodput ttft:1e6 --metric-percentiles 50,99.9"
    )
    ended = run("bench", "serve", *flags.split())
    assert ended.returncode == 0, ended.stderr
    shown, (path,) = figures_of(ended.stdout), (tmp_path / "out").glob("*-infqps-concurrency3-*.json")
    saved = json.loads(path.read_text())
    assert shown["Total input tokens"] == saved["total_input_tokens"] == server.metric("prompt_tokens_total") >= 420
    assert (
        shown["Total generated tokens"] == sum(saved["output_lens"]) == server.metric("generation_tokens_total") == 63
    )
    assert (saved["completed"], saved["failed"], saved["run"], saved["request_rate"]) == (7, 0, "a", "inf")
    assert saved["output_throughput"] == pytest.approx(63 / saved["duration"])
    assert saved["request_goodput"] == saved["request_throughput"]
    assert saved["p50_ttft_ms"] == saved["median_ttft_ms"] == pytest.approx(1000 * sorted(saved["ttfts"])[3])
    assert shown["P99.9 TPOT (ms)"] == round(saved["p99.9_tpot_ms"], 2)


def test_a_file_gives_the_requests_and_failures_are_counted(mock, toy_folder, tmp_path):
    def talk(question, answer):
        return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}

    entries = [talk("first", "x" * 5), talk("no", "short question"), {"conversations": []}, talk("second", "y" * 8)]
    (tmp_path / "talks.json").write_text(json.dumps(entries, indent=1), "utf-16")
    server = mock(script=["ok", "refuse", "ok"])
    flags = f"--base-url {server.url} --model m --tokenizer {toy_folder} --backend openai-chat --max-concurrency 1"
    flags += f" --dataset-name sharegpt --dataset-path {tmp_path}/talks.json --num-prompts 3 --disable-shuffle"
    flags += " --random-output-len 2"
    ended = run("bench", "serve", *flags.split())
    assert (ended.returncode, figures_of(ended.stdout)["Failed requests"]) == (1, 1) and "HTTP" in ended.stderr
    bodies = [request["body"] for request in server.seen()]
    assert server.prompts() == ["first", "second", "first"] and [body["max_tokens"] for body in bodies] == [5, 8, 5]
    assert not {"temperature", "ignore_eos"} & bodies[0].keys()


def test_a_custom_data_set_is_used_whole_or_refused(mock, toy_folder, tmp_path):
    server, file = mock(), tmp_path / "prompts.jsonl"
    flags = f"--base-url {server.url} --model m --tokenizer {toy_folder} --num-prompts 1 --custom-output-len=-1"
    words = ["bench", "serve", *flags.split(), "--dataset-name", "custom", "--dataset-path", file]
    words += ["--backend", "openai-chat"]
    file.write_text('{"prompt": "a", "output_tokens": 3.0}\n')
    assert run(*words).returncode == 0 and server.seen()[-1]["body"]["max_tokens"] == 3
    file.write_text('{"prompt": "a", "output_tokens": 3}\n{"text": "b"}\n')
    assert "entry 2 of" in run(*words).stderr


def test_throughput_runs_in_the_process(toy_folder, tmp_path):
    flags = f"--model {toy_folder} --load-format dummy --input-len 40 --output_len 6 --num-prompts 5 --n 2 -tp 1"
    ended = run("bench", "throughput", *flags.split(), "--output-json", tmp_path / "out.json")
    saved = json.loads((tmp_path / "out.json").read_text())
    assert figures_of(ended.stdout) == {"Total num prompt tokens": 200, "Total num output tokens": 60}
    assert f"{260 / saved['elapsed_time']:.2f} total tokens/s" in ended.stdout
    too_long = run("bench", "throughput", *flags.split(), "--max-model-len", 45)
    assert too_long.returncode == 1 and "46 tokens" in too_long.stderr
