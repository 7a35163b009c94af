"""Launch commands, config files, and failures to start."""

import json
import re
import shutil
from pathlib import Path

import pytest

import toy
from harness import CHAT, SMOL, run

CHECKPOINT = Path(__file__).parents[1] / "crates/engine/tests/fixtures/mistral-window"


@pytest.mark.models
def test_a_command_for_vllms_container_runs_as_written(launch):
    words = (
        f"--max-model-len 2650 --model {SMOL} --disable-log-requests --max_num_batched_tokens 60000 "
        "--kv-cache-dtype fp8 --enable-chunked-prefill --gpu_memory_utilization 0.9 --port 0"
    )
    server = launch(*words.split()).ready()
    assert "Paris" in server.text(
        CHAT, model=SMOL, messages=[{"role": "user", "content": "What is the capital of France?"}]
    )
    assert server.metric("cache_config_info", cache_dtype="fp8") == 1
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 2650


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_however_they_were_saved(launch, toy_folder, tmp_path, encoding):
    template, config = tmp_path / "chat.jinja", tmp_path / "serve.yaml"
    template.write_text("{{ greeting }},\n{{ messages[0].content }}\n", encoding, newline="\r\n")
    settings = f"""\
model: {toy_folder}
load_format: dummy
port: 0
max-model-len: 1K  # The command line wins.
served-model-name: [one, two]
enable-prefix-caching: false
chat-template: {template}
default-chat-template-kwargs:
  greeting: Grüß dich
"""
    config.write_text(settings, encoding, newline="\r\n")
    server = launch("serve", "--config", config, "--max-model-len", 99).ready()
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("one", 99), ("two", 99)]
    assert server.answer(CHAT, return_prompt_text=True)["prompt_text"] == "Grüß dich,\nDescribe a garden."
    assert server.metric("cache_config_info", enable_prefix_caching="False") == 1


def test_help_has_one_line_for_each_flag():
    shown = run("serve", "--help")
    flags = [line for line in shown.stdout.splitlines() if line.startswith(" ")]
    assert shown.returncode == 0
    assert any("--max-model-len" in line for line in flags)
    assert [line for line in flags if not re.match(r" +[-\[]\S.*  \S", line)] == []
    assert "--swap-space" not in shown.stdout


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--nonsense", 2, "--nonsense"),
        ("--max-model-len 1.5K", 2, "32K"),
        ("--tool-call-parser unheard", 2, "hermes"),
        ("--config missing.yaml", 2, "missing.yaml"),
        ("--max-model-len 1M", 1, "VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
        ("--block-size 24", 1, "multiple of 16"),
        ("--api-key=", 1, "--api-key is empty"),
        ("--host=", 1, "--host or TOKENMILL_HOST is empty"),
        ("--device cuda", 1, "needs a GPU back end"),
        ("--device cdua", 1, '"cdua" is not auto'),
        ("--pipeline-parallel-size 2", 1, "--pipeline-parallel-size 2 is not supported"),
        ("--tokenizer-mode mistral", 1, "--tokenizer-mode mistral is not supported"),
        ("--calculate-kv-scales --kv-cache-dtype fp8", 1, "--calculate-kv-scales is not supported"),
        ("--chat-template missing.jinja", 1, "missing.jinja"),
        ("--chat-template {%if%}messages", 1, "chat template is not valid"),
        ("--ssl-certfile missing.pem", 1, "missing.pem"),
        ("--override-generation-config.top_p 7", 1, "top_p"),
        ("--speculative-config.method eagle", 1, "eagle"),
        ("--speculative-config.method mtp", 1, "has no MTP head"),
        ("--spec-method mtp --spec-model other", 1, "leave out `model`"),
    ],
)
def test_a_bad_flag_is_named(toy_folder, flags, status, cause):
    ended = run("serve", toy_folder, "--load-format", "dummy", "--port", 0, *flags.split())
    assert ended.returncode == status
    assert cause in ended.stderr


def test_a_port_in_use_is_reported_before_the_model_loads(serve):
    port = serve().port
    ended = run("serve", "./missing", "--port", port)
    assert ended.returncode == 1
    assert f"cannot listen on 127.0.0.1:{port}" in ended.stderr


def test_a_missing_or_cut_off_checkpoint_is_named(tmp_path):
    weights = shutil.copytree(CHECKPOINT, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    cases = [
        (tmp_path / "absent", "absent"),
        (toy.write(tmp_path / "bare"), "safetensors"),
        (weights.parent, weights.name),
    ]
    for model, cause in cases:
        ended = run("serve", model, "--port", 0, "--skip-tokenizer-init")
        assert ended.returncode == 1
        assert cause in ended.stderr


def test_the_containers_entry_point_takes_vllms_arguments(launch, toy_folder):
    recipe = (Path(__file__).parents[1] / "Dockerfile").read_text()
    _, *entry = json.loads(re.search(r"^ENTRYPOINT (.*)", recipe, re.M)[1])
    env = {re.search(r"^ENV (\w+)=0\.0\.0\.0$", recipe, re.M)[1]: "127.0.0.2"}
    usual = ["--load-format", "dummy", "--port", 0]
    for words, host in [(["--model", toy_folder], "127.0.0.2"), ([toy_folder, "--host", "127.0.0.1"], "127.0.0.1")]:
        server = launch(*entry, *words, *usual, env=env).ready()
        assert server.url.startswith(f"http://{host}:")
        assert server.http.get("/health").status_code == 200


def test_the_binary_needs_only_the_c_library(serve):
    mapped = Path(f"/proc/{serve().process.pid}/maps").read_text()
    assert set(re.findall(r"/(lib\w+)[-.\d]*\.so", mapped)) <= {"libc", "libm", "libdl", "libpthread", "librt"}
    assert "/libc" in mapped
