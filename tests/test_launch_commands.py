"""Commands that people publish for vLLM, each on a test model of its family.

Their flags are those of vLLM's recipes and Kubernetes guide, and of the Gateway API Inference Extension's manifests.
"""

import json
import re
import shlex
import shutil

import pytest

import imaging
import toy
from harness import CHAT, ROOT, run

FIXTURES = ROOT / "crates/engine/tests/fixtures"
SOURCES = {
    "qwen3.5": imaging.FOLDER / "qwen3-5",
    "gemma4": imaging.FOLDER / "gemma4-dense",
    "gpt-oss": FIXTURES / "gpt-oss",
    "glm": FIXTURES / "glm4-moe",
    "mistral": FIXTURES / "mistral-window",
    "llama": FIXTURES / "llama3",
}
QWEN = "--enable-expert-parallel --reasoning-parser qwen3 --enable-prefix-caching"
GEMMA_TOOLS = "--enable-auto-tool-choice --reasoning-parser gemma4 --tool-call-parser gemma4"
GLM_TOOLS = "--reasoning-parser glm45 --enable-auto-tool-choice"
MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'"""
ROCM = "--attention-backend ROCM_AITER_UNIFIED_ATTN -cc.pass_config.fuse_rope_kvcache=True"

# Each with what its server must then show of itself.
STARTING = [
    ("qwen3.5", f"-dp 8 {QWEN} --language-model-only", {"engines": 8, "images": 0}),
    ("qwen3.5", f"-dp 8 {QWEN} --mm-encoder-tp-mode data --mm-processor-cache-type shm", {"engines": 8, "images": 5}),
    ("qwen3.5", f"-tp 2 {QWEN} --language-model-only", {"ranks": 2, "images": 0}),
    ("qwen3.5", "--tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3", {"ranks": 8}),
    ("gemma4", "--max-model-len 32768 --gpu-memory-utilization 0.90", {"context": 32768}),
    ("gemma4", "--quantization int8_per_channel_weight_only --max-model-len 32768", {"bits": 8}),
    ("gemma4", """--max-model-len 8192 --limit-mm-per-prompt '{"image": 4, "audio": 1}'""", {"images": 4}),
    ("gemma4", """--mm-processor-kwargs '{"max_soft_tokens": 560}'""", {"images": 5}),
    (
        "gemma4",
        "--tensor-parallel-size 2 --max-model-len 32768 --no-enable-prefix-caching --async-scheduling "
        """--limit-mm-per-prompt '{"image": 0, "audio": 0}'""",
        {"ranks": 2, "images": 0, "caches": False},
    ),
    ("gpt-oss", "", {"ranks": 1, "caches": True}),
    ("gpt-oss", "--gpu-memory-utilization 0.95 --max-num-batched-tokens 1024", {"engines": 1}),
    ("gpt-oss", "--tensor-parallel-size 4", {"ranks": 4}),
    ("gpt-oss", "--tool-call-parser openai --enable-auto-tool-choice", {"ranks": 1}),
    ("gpt-oss", f"--tensor-parallel-size=8 {ROCM} --gpu-memory-utilization 0.95 --block-size=64", {"block": 64}),
    (
        "gpt-oss",
        "--tensor_parallel_size 8 --max-model-len 131072 --max-num-batched-tokens 10240 --max-num-seqs 128 "
        "--gpu-memory-utilization 0.85 --no-enable-prefix-caching",
        {"ranks": 8, "context": 131072, "caches": False},
    ),
    ("gpt-oss", "--config blackwell.yaml --tensor-parallel-size 1", {"cache": "fp8", "caches": False}),
    ("glm", f"--tensor-parallel-size 8 --tool-call-parser glm45 {GLM_TOOLS}", {"ranks": 8}),
    ("mistral", "--trust-remote-code --enable-chunked-prefill --max-num-batched-tokens 1024", {"ranks": 1}),
    (
        "llama",
        "--tensor-parallel-size 1 --max-num-seq 1024 --compilation-config 3 --enable-lora --max-loras 2 "
        "--max-lora-rank 8 --max-cpu-loras 12",
        {"adapters": 2},
    ),
]
# Each with a pattern for every cause, which has what to do instead.
REFUSED = [
    ("qwen3.5", f"--tensor-parallel-size 8 {MTP} --reasoning-parser qwen3", ["`mtp` cannot run with.*use `ngram`"]),
    (
        "gemma4",
        f"--max-model-len 16384 {GEMMA_TOOLS} --chat-template examples/tool_chat_template_gemma4.jinja",
        ["tool_chat_template_gemma4.jinja.*the model's own is used"],
    ),
    ("gpt-oss", "--tool-server demo", ["--tool-server.*have the client run them"]),
    (
        "glm",
        "--tensor-parallel-size 4 --speculative-config.method mtp --speculative-config.num_speculative_tokens 1 "
        f"--tool-call-parser glm47 {GLM_TOOLS}",
        ["`mtp` cannot run with.*use `ngram`"],
    ),
    ("mistral", "--grpc --trust-remote-code", ["--grpc.*leave it out"]),
    (
        "llama",
        "--tensor-parallel-size 8 --pipeline-parallel-size 2 --nnodes 2 --node-rank 1 --master-addr lead --headless",
        ["--pipeline-parallel-size 2.*--tensor-parallel-size", "--nnodes 2.*mpirun", "--node-rank 1", "--headless"],
    ),
]


@pytest.fixture
def words_of(tmp_path, monkeypatch):
    """The family's fixture gets eight heads and a long context, and so made-up weights."""

    def words(family, flags):
        source, model = SOURCES[family], tmp_path / "model"
        whole = json.loads((source / "config.json").read_text())
        config = whole.get("text_config", whole)
        config.setdefault("head_dim", 32)
        config |= {"num_attention_heads": 8, "num_key_value_heads": 1, "max_position_embeddings": 262144}
        if (source / "tokenizer.json").exists():
            shutil.copytree(source, model, ignore=shutil.ignore_patterns("*.safetensors", "gguf"))
        else:
            config["vocab_size"] = toy.VOCABULARY
            toy.write(model)
        (model / "config.json").write_text(json.dumps(whole))
        return ["serve", model, *shlex.split(flags), "--load-format", "dummy", "--port", 0]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "blackwell.yaml").write_text(
        "kv-cache-dtype: fp8\nno-enable-prefix-caching: true\nmax-cudagraph-capture-size: 2048\nstream-interval: 20\n"
    )
    return words


def shown_by(server, name):
    def labels(metric):
        return [sample.labels for sample in server.samples() if sample.name == f"vllm:{metric}"]

    def takes_images(count):
        return server.post(CHAT, messages=imaging.chat(["small"] * count), max_tokens=1).status_code == 200

    return {
        "engines": lambda: len(labels("num_requests_running")),
        "ranks": lambda: server.http.get("/get_world_size?include_dp=false").json()["world_size"],
        "context": lambda: server.http.get("/v1/models").json()["data"][0]["max_model_len"],
        "images": lambda: max([0, *filter(takes_images, [1, 4, 5])]),
        "caches": lambda: labels("cache_config_info")[0]["enable_prefix_caching"] == "True",
        "cache": lambda: labels("cache_config_info")[0]["cache_dtype"],
        "block": lambda: int(labels("cache_config_info")[0]["block_size"]),
        "adapters": lambda: int(labels("lora_requests_info")[0]["max_lora"]),
        "bits": lambda: 8 if "quantization=int8" in server.log else 16,
    }[name]()


def case(family, flags, shows):
    splits = re.search(r"(-tp|tensor.parallel.size)[ =][2-9]", flags)
    return pytest.param(family, flags, shows, marks=[pytest.mark.mpi] if splits else [], id=f"{family} {flags[:50]}")


@pytest.mark.parametrize(("family", "flags", "shows"), [case(*row) for row in STARTING])
def test_it_starts_and_means_what_it_meant(launch, words_of, family, flags, shows):
    server = launch(*words_of(family, flags), env={"VLLM_SERVER_DEV_MODE": "1"}).ready()
    assert server.answer(CHAT, max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    assert {name: shown_by(server, name) for name in shows} == shows


@pytest.mark.parametrize(("family", "flags", "causes"), REFUSED)
def test_it_is_refused_with_every_cause(words_of, family, flags, causes):
    ended = run(*words_of(family, flags))
    assert ended.returncode == 1
    assert [cause for cause in causes if not re.search(cause, ended.stderr)] == []


def test_a_fault_before_the_model_or_with_one_dash_hides_no_other():
    assert "3 flags cannot be used" in run("serve", "--unheard", "model", "-x", "--headless").stderr


def test_mistakes_of_every_kind_are_named_in_one_run(words_of):
    flags = "--max-modle-len 9 --unheard a b --tool-call-parser nobody --tokenizer-mode mistral --block-size 7 -q quark"
    ended = run(*words_of("llama", flags))
    causes = re.findall(r"(?m)^- (.*)", ended.stderr)
    right = ["similar one is --max-model-len", "--unheard", "hermes", "mistral", "quark", "multiple of 16"]
    assert ended.returncode == 2 and len(causes) == len(right), ended.stderr
    assert all(words in cause for words, cause in zip(right, causes, strict=True)), ended.stderr
