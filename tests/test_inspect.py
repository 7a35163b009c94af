"""`tokenmill inspect` and `list`, and adapters from the Hub's cache."""

import json
import re
import shutil

import pytest

import pooled
import tensors
import toy
from harness import ROOT, run

FIXTURES = ROOT / "crates/engine/tests/fixtures"
UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def table_of(text):
    return {cells[0]: cells[1:] for line in text.splitlines() if len(cells := re.split(r"  +", line)) > 1}


def size(text):
    number, unit = text.split()[:2]
    return float(number) * UNITS[unit]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a folder in an offline cache of the Hub, under a name."""

    def add(name, folder):
        repo = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (repo / "refs").mkdir(parents=True)
        (repo / "refs/main").write_text("a" * 40)
        return shutil.copytree(folder, repo / "snapshots" / ("a" * 40))

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return add


def test_a_config_alone_gives_what_a_server_then_has(serve, tmp_path):
    model, flags = toy.write(tmp_path, hidden_size=512, num_attention_heads=8), ["--kv-cache-memory-bytes", "8M"]
    ended = run("inspect", model, *flags)
    facts, server = table_of(ended.stdout), serve(*flags, model=model)
    assert ended.returncode == 0 and facts["Checked"] == ["its config alone"]
    (state,) = server.http.get("/model_states").json()["models"]
    assert size(facts["Weights"][0]) == pytest.approx(state["memory_bytes"] - (8 << 20), rel=0.02)
    assert int(facts["As it is"][1]) == state["max_model_len"]
    assert state["max_model_len"] * size(facts["KV cache"][0]) == pytest.approx(8 << 20, rel=0.02)
    assert 0 < float(facts["As it is"][3]) < float(facts["GGUF Q4_K_M"][3])


def test_it_says_what_does_not_fit_and_what_does_not_run(tmp_path):
    ended = run("inspect", toy.write(tmp_path / "huge", intermediate_size=1 << 22, hidden_size=1 << 16, head_dim=64))
    assert ended.returncode == 1 and table_of(ended.stdout)["As it is"][1] == "does not fit", ended.stderr
    flags = ["--port", 1, "--kv-cache-memory-bytes", "1M", "--max-model-len"]
    assert [run("inspect", toy.write(tmp_path / "toy"), *flags, context).returncode for context in (99, 9999)] == [0, 1]
    ended = run("inspect", toy.write(tmp_path / "other", architectures=["Unheard"], model_type="unheard"))
    assert ended.returncode == 1 and "does not run" in ended.stderr and "Unheard" in ended.stderr


def test_it_judges_each_of_several_models_by_the_budget(tmp_path):
    small, large = toy.write(tmp_path / "small"), toy.write(tmp_path / "large", intermediate_size=1 << 16)
    ended = run("inspect", large, small, "--memory-budget", "20M", "--max-model-len", 99)
    assert f"{large} does not fit" in ended.stderr and f"{small} runs" in ended.stdout, ended.stderr
    assert "would both be served" in run("inspect", small, small).stderr


def test_list_says_which_models_load(cached, toy_folder, tmp_path):
    assert "has no models" in run("list").stdout
    whole = toy.write(tmp_path / "whole")
    tensors.weights(whole, 1)
    cached("mill/whole", whole)
    cached("mill/bare", toy_folder)
    cached("mill/encoder", pooled.MODELS / "mpnet-mean")
    cached("mill/sql", tensors.adapter(tmp_path / "sql", 1))
    (cached("mill/other", whole) / "config.json").write_text(json.dumps({"architectures": ["Unheard\x1b"]}))
    gguf = cached("mill/quantised", FIXTURES / "gguf-llama")
    next(gguf.glob("*.gguf")).rename(gguf / "tiny-Q8_0.gguf")
    listing = run("list").stdout
    assert "\x1b" not in listing
    assert {name: cells[1].split(":")[0] for name, cells in table_of(listing).items()} == {
        "MODEL": "STATUS",
        "mill/bare": "incomplete",
        "mill/encoder": "loads, and makes embeddings",
        "mill/other": "does not load",
        "mill/quantised:tiny-Q8_0": "loads, and generates text",
        "mill/sql": "an adapter",
        "mill/whole": "loads, and generates text",
    }
    for name in ["mill/whole", "mill/quantised:tiny-Q8_0", "mill/encoder"]:
        assert "each tensor's name" in run("inspect", name).stdout


def test_an_adapter_may_be_named_on_the_hub(cached, serve, tmp_path):
    folder = tensors.adapter(tmp_path / "sql", 1)
    cached("mill/sql", folder)
    server = serve("--lora-modules", "hub=mill/sql", f"own={folder}", env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"})
    hub, own, base = (server.choice(model=name, logprobs=0) for name in ["hub", "own", "toy"])
    assert hub == own != base
    refusal = server.post("/v1/load_lora_adapter", lora_name="new", lora_path="mill/absent")
    assert refusal.status_code == 404 and "HF_HUB_OFFLINE" in refusal.text
