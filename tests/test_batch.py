"""tokenmill run-batch."""

import json
import signal
import subprocess

import pytest
from openai.types.chat import ChatCompletion

import tensors
import toy
from harness import BINARY, CHAT, COMPLETIONS, MESSAGES, PATIENCE, environment, run, strict_json, until


def request(name, url=COMPLETIONS, **body):
    usual = {"prompt": f"Nº {name}", "max_tokens": 4, "return_token_ids": True} if url == COMPLETIONS else {}
    return json.dumps({"custom_id": str(name), "method": "POST", "url": url, "body": usual | body}, ensure_ascii=False)


def parse(text):
    return [strict_json(line) for line in text.split("\n")[:-1]]


def lasting(records):
    """Without what differs between two answers to one request."""
    return [record | {"response": record["response"]["body"]["choices"]} for record in records]


class Job:
    def __init__(self, model, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        model = ["--model", model, "--served-model-name", "toy", "--load-format", "dummy", "--threads", 1, "--seed", 7]
        self.words = ["run-batch", "-i", self.input, "-o", self.output, *model]

    def write(self, lines):
        self.input.write_text("".join(f"{line}\n" for line in lines))
        return self

    def run(self, *flags):
        result = run(*self.words, *flags)
        assert (result.returncode, result.stdout) == (0, ""), result.stderr
        self.log = result.stderr
        return parse(self.output.read_text())

    def refusal(self, *flags):
        before = self.output.read_bytes() if self.output.exists() else b""
        result = run(*self.words, *flags)
        assert result.returncode == 1, result.stderr
        assert not before or self.output.read_bytes() == before
        return result.stderr

    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0


@pytest.fixture
def job(toy_folder, tmp_path):
    return Job(toy_folder, tmp_path)


def test_results_are_the_servers_in_the_inputs_order(job, serve):
    asked = [
        (COMPLETIONS, {"prompt": "Slow", "max_tokens": 200, "ignore_eos": True, "seed": 1, "logprobs": 2}),
        (CHAT, {"model": "toy", "messages": MESSAGES, "max_tokens": 3, "n": 2, "seed": 2}),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 3, "temperature": 0}),
        ("/tokenize", {"prompt": "ab"}),
    ]
    lines = [json.dumps({"custom_id": url, "method": "POST", "url": url, "body": body}) for url, body in asked]
    records, server = job.write(lines).run(), serve()
    assert [record["custom_id"] for record in records] == [url for url, _ in asked]
    for record, (url, body) in zip(records, asked, strict=True):
        fresh = {"id": None, "created": None}
        assert record["response"]["body"] | fresh == server.http.post(url, json=body).json() | fresh
        assert (record["response"]["status_code"], record["error"]) == (200, None)
        assert list(record) == ["id", "custom_id", "response", "error"]
    assert len(ChatCompletion.model_validate(records[1]["response"]["body"]).choices) == 2


def test_a_bad_line_fails_alone_and_is_named(job):
    bad = {
        '{"custom_id": "cut", "url": ': ("cut", 400, "Line 3 is not one JSON object: EOF while parsing"),
        "[1]": (None, 400, "Line 4 is not one JSON object"),
        '{"url": "/v1/completions", "body": {}}': (None, 400, "Line 5 needs a string as its `custom_id`"),
        '{"custom_id": 6, "url": "/v1/completions"}': (6, 400, "Line 6 needs an object as its `body`"),
        request("get").replace("POST", "GET"): ("get", 400, "Line 7 needs POST"),
        request("url", "/v1/nothing"): ("url", 400, "The URL /v1/nothing is not supported"),
        request("pause", "/pause"): ("pause", 400, "The URL /pause is not supported"),
        request("stream", stream=True, **toy.ENDLESS): ("stream", 400, "cannot stream"),
        request("cold", temperature=-1): ("cold", 400, "temperature"),
        request("model", model="other"): ("model", 404, "The model `other` does not exist"),
    }
    job.write([request("first"), "", *bad])
    job.input.write_bytes(job.input.read_bytes() + b'{"custom_id": "caf\xe9"}\n' + request("last").encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.environment", lambda: environment({"VLLM_SERVER_DEV_MODE": "1"}))
        first, *failures, last = job.run()
    assert [(record["custom_id"], record["error"]) for record in (first, last)] == [("first", None), ("last", None)]
    expected = [*bad.values(), (None, 400, "Line 13 is not UTF-8")]
    for number, (record, (name, status, cause)) in enumerate(zip(failures, expected, strict=True), start=3):
        response = record["response"]
        assert (record["custom_id"], record["line"], response["status_code"]) == (name, number, status)
        assert response["body"] is None
        assert cause in str(record["error"])
    assert "11 of 13 requests failed" in job.log


def test_a_line_that_would_take_all_memory_or_stack_fails_alone(job):
    lists = request("lists", metadata=[[]] * 300_000)
    cycle = "{% set n = namespace() %}{% set n.n = n %}{{ n ~ 1 }}"
    many_ids = request("ids", prompt=[1] * 2**21, truncate_prompt_tokens=1)
    job.write([lists, request("cycle", CHAT, messages=MESSAGES, chat_template=cycle), many_ids])
    records = {record["custom_id"]: str(record["error"]) for record in job.run("--trust-request-chat-template")}
    assert "Line 1 is too large: JSON may have at most 262144 objects" in records["lists"]
    assert "stack" in records["cycle"]
    assert records["ids"] == "None"


def test_a_batch_in_which_nothing_works_fails(job):
    assert "every request failed" in job.write([request(0, model="other")]).refusal()
    assert "every request failed" in job.refusal()


def test_however_a_file_was_saved_the_results_are_the_same(job):
    lines = [request(name) for name in range(5)]
    clean = lasting(job.write(lines).run())
    assert len({str(record["response"]) for record in clean}) == 5
    for saved in [
        ("\r\n".join(lines) + "\r\n").encode("utf-8-sig"),
        ("\n \t\n\n" + "\n\n".join(lines)).encode(),
        "\r\n".join(lines).encode("utf-16"),
    ]:
        job.input.write_bytes(saved)
        assert lasting(job.run("--overwrite")) == clean


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_run_goes_on_from_where_it_was_stopped(job, stop, status):
    lines = [request(name) for name in range(40)]
    whole = lasting(job.write(lines).run())
    job.output.unlink()
    # A pipe that stays open holds the first run in the middle of the batch.
    with subprocess.Popen(
        [BINARY, *map(str, job.words), "-i", "-"], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment()
    ) as first:
        first.stdin.write("".join(f"{line}\n" for line in lines[:25]).encode())
        first.stdin.flush()
        until(lambda: job.count() == 25)
        assert "another run is writing" in job.refusal()
        first.send_signal(stop)
        assert first.wait(PATIENCE) == status
    kept = job.output.read_bytes()[:-30]
    job.output.write_bytes(kept)

    assert (
        lasting(
            job.run("--max-num-seqs", 3, "--kv-cache-memory-bytes", "1G", "--weight-cache-size", 0, "--enforce-eager")
        )
        == whole
    )
    assert job.output.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    assert "Going on after the 24 results" in job.log
    assert "Wrote 16 results" in job.log
    assert lasting(job.run()) == whole
    assert "has all 40 results already" in job.log


def test_results_of_anything_else_are_neither_continued_nor_lost(job):
    job.write([request(0), request(1)]).run()
    for flags in [["--seed", 8], ["--dtype", "float32"], ["--model", "other"], ["--chat-template", toy.TEMPLATE]]:
        assert "its line 1 is not for line 1 of the input" in job.refusal(*flags)
    assert "its line 2 is not for line 3 of the input" in job.write([request(0), "", request(2)]).refusal()
    assert "the same file" in job.refusal("-i", job.output, "--overwrite")
    assert "cannot read" in job.refusal("-i", job.input.with_name("missing"), "--overwrite")
    assert "not URLs" in job.refusal("-i", "http://127.0.0.1/in.jsonl")
    job.refusal("--model", job.input.parent, "--overwrite")
    assert [record["custom_id"] for record in job.run("--overwrite")] == ["0", "2"]


def test_a_small_queue_fails_no_request(job):
    job.write(request(name, prompt=["a", "b"]) for name in range(12))
    assert [record["error"] for record in job.run("--max-num-queued-reqs", 1, "--max-num-seqs", 3)] == [None] * 12


def test_the_cache_grows_for_old_prompts_only_if_it_is_given_a_size(job):
    prompts = [f"{number:<1025}" for number in [*range(36), 35, 0]]
    job.write(request("", prompt=prompt, max_tokens=1) for prompt in prompts)

    def hits(*flags):
        records = job.run("--enable-prompt-tokens-details", "--max-num-seqs", 1, "--overwrite", *flags)
        usages = [record["response"]["body"]["usage"] for record in records]
        return sum((usage["prompt_tokens_details"] or {}).get("cached_tokens", 0) for usage in usages)

    assert (hits(), hits("--kv-cache-memory-bytes", "1G")) == (1024, 2048)


def test_standard_output_has_only_results(job):
    result = run(*job.write([request(0), request(1)]).words, "-o", "-")
    assert [record["custom_id"] for record in parse(result.stdout)] == ["0", "1"]


def test_a_full_disk_ends_the_run(job):
    assert "cannot write /dev/full: No space left" in job.write([request(0)]).refusal("-o", "/dev/full")


def test_a_run_goes_on_only_with_the_weights_that_began_it(tmp_path):
    model = toy.write(tmp_path / "model")
    job = Job(tensors.weights(model, 1), tmp_path).write([request(0)])
    job.run("--load-format", "auto")
    tensors.weights(model, 2)
    assert "from other files of this model" in job.refusal("--load-format", "auto")
    assert "from other files of this model" in job.write([request(0), request(1)]).refusal("--load-format", "auto")
    tensors.weights(model, 1)
    assert len(job.run("--load-format", "auto")) == 2


@pytest.mark.parametrize(
    ("flag", "named", "changed", "texts"),
    [
        ("--chat-template", "other/t.jinja", "other/t.jinja", [toy.TEMPLATE, f"Hi {toy.TEMPLATE}"]),
        ("--tokenizer", "other", "other/chat_template.jinja", [toy.TEMPLATE, f"Hi {toy.TEMPLATE}"]),
        ("--generation-config", "other", "other/generation_config.json", ["{}", '{"max_new_tokens": 1}']),
        ("--model", "other", "other/1_Pooling/config.json", ["{}", '{"pooling_mode_cls_token": true}']),
    ],
)
def test_a_run_goes_on_only_with_the_same_content_in_the_files_that_flags_name(
    job, tmp_path, flag, named, changed, texts
):
    toy.write(tmp_path / "other")
    (tmp_path / changed).parent.mkdir(exist_ok=True)
    (tmp_path / changed).write_text(texts[0])
    job.write([request(0)]).run(flag, tmp_path / named)
    (tmp_path / changed).write_text(texts[1])
    assert "from other files" in job.write([request(0), request(1)]).refusal(flag, tmp_path / named)


def test_a_change_to_one_small_tensor_is_noticed(tmp_path):
    model = tensors.weights(toy.write(tmp_path / "model"), 1)
    job = Job(model, tmp_path).write([request(0)])
    job.run("--load-format", "auto")
    file = tmp_path / "model/model.safetensors"
    data = bytearray(file.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    data[start + sum(json.loads(data[8:start])["model.norm.weight"]["data_offsets"]) // 2] ^= 1
    file.write_bytes(data)
    assert "from other files" in job.refusal("--load-format", "auto")
