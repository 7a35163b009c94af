"""Both GPU back ends through the server, each on its first device."""

import json
import os
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tensors
import toy
from harness import COMPLETIONS, FULL_BINARY, Server, at_once, failure, until

RECORDINGS = Path(__file__).parents[1] / "crates/engine/tests"
FIXTURES = sorted(path.name for path in (RECORDINGS / "fixtures").iterdir())
ADAPTERS = sorted(path.name for path in (RECORDINGS / "adapters").iterdir())
# An FP8 cache magnifies the smallest difference whenever it tips a rounding, and tensor cores round to float16.
FP8_CACHED = ["fp8-kv-by-head", "fp8-static-kv"]
# The families whose blocks Vulkan lacks.
CUDA_ONLY = re.compile(
    r"deepseek|gemma[24]|glm4|gpt-oss|granite-hybrid|kimi|lfm2|minimax|ministral3|nemotron|olmo|qwen2-moe"
    r"|qwen3\.5|qwen3-next"
)
# Between them, these have each way to keep keys or a state.
STRAINED = ["qwen3.5-moe", "gemma4-e", "gpt-oss", "deepseek-v3", "nemotron-h"]
# Without a GPU, the others score only so many tokens of their prompts. That still passes every window.
PREFIX = 96
ALWAYS_WHOLE = [*FP8_CACHED, "llama3", "qwen3.5-moe", "gemma4-moe", "glm4-moe-lite", "ministral3"]
DRAFTING = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}']
SMALL = ["--port", 0, "--threads", 1, "--num-gpu-blocks-override", 256, "--weight-cache-size", 0]
SMALL += shlex.split(os.environ.get("TOKENMILL_TEST_FLAGS", ""))
# The models of one server share the kernels, which take a while to compile.
VARIANTS = {
    "toy": [],
    "alone": ["--max-num-seqs", 1, "--no-enable-prefix-caching"],
    "chunked": ["--max-num-batched-tokens", 7, "--block-size", 32],
    "eager": ["--enforce-eager"],
    "tight": ["--num-gpu-blocks-override", 24, "--max-model-len", 340],
    "drafting": DRAFTING,
    "processed": ["--logprobs-mode", "processed_logprobs"],
    "single": ["--dtype", "float32"],
    "cpu": ["--device", "cpu", "--dtype", "float32"],
}
SCORED = {"logprobs": 2, "prompt_logprobs": 1, "ignore_eos": True, "return_token_ids": True}


def recording(kind, name):
    return json.loads((RECORDINGS / kind / name / "expected.json").read_text())


def gpu_server(device, *words, env=None):
    return Server("serve", "--device", device, *SMALL, *words, env=env, command=[FULL_BINARY])


def is_refused(device, name):
    return device == "wgpu" and bool(CUDA_ONLY.search(name))


def models(server):
    return {model["id"]: model for model in server.http.get("/model_states").json()["models"]}


def all_ready(server, refused=()):
    server.ready()
    until(lambda: all(model["state"] != "Loading" for model in models(server).values()), patience=900)
    assert {name for name, model in models(server).items() if model["state"] == "Failed"} == set(refused), server.log
    server.http.timeout = 600
    return server


@pytest.fixture(scope="module")
def families(device):
    words = ["--skip-tokenizer-init", "--max-lora-rank", 64]
    for name in FIXTURES:
        own = [f"{a}-lora={RECORDINGS}/adapters/{a}" for a in ADAPTERS if recording("adapters", a)["base"] == name]
        words += ["--with-model", RECORDINGS / "fixtures" / name, "--served-model-name", name]
        words += ["--lora-modules", *own] * bool(own)
    for name in FP8_CACHED:
        words += ["--with-model", RECORDINGS / "fixtures" / name, "--served-model-name", f"{name}-single"]
        words += ["--no-tensor-cores"]
    for name in STRAINED * (device == "cuda"):
        words += ["--with-model", RECORDINGS / "fixtures" / name, "--served-model-name", f"{name}-strained"]
        words += ["--max-num-batched-tokens", 19, "--block-size", 32, *DRAFTING]
    with gpu_server(device, *words) as server:
        yield all_ready(server, [name for name in FIXTURES if is_refused(device, name)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tensors.weights(toy.write(tmp_path_factory.mktemp("model"), max_position_embeddings=1024), 1)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return tensors.adapter(tmp_path_factory.mktemp("adapter"), 2)


@pytest.fixture(scope="module")
def variants(device, model, adapter):
    words = ["--max-logprobs", 64, "--enable-prompt-tokens-details"]
    for name, flags in VARIANTS.items():
        words += ["--with-model", model, "--served-model-name", name, "--lora-modules", f"{name}+={adapter}", *flags]
    with gpu_server(device, *words) as server:
        yield all_ready(server)


def prompt_logprobs(choice, prompt):
    return [row[str(token)]["logprob"] for row, token in zip(choice["prompt_logprobs"][1:], prompt[1:], strict=True)]


def assert_matches(server, device, model, base, expected, mean=0.01):
    if is_refused(device, base):
        assert re.search(r"Vulkan does not support \w+", models(server)[base]["error"])
        return
    prompt = recording("fixtures", base)["prompt"]
    if re.search("Stand-in|llvmpipe", server.log) and model.removesuffix("-single") not in ALWAYS_WHOLE:
        prompt = prompt[:PREFIX]
    choice = server.choice(model=model, prompt=prompt, max_tokens=1, prompt_logprobs=0)
    errors = np.abs(np.array(prompt_logprobs(choice, prompt)) - expected[: len(prompt) - 1])
    print(f"mean {errors.mean():.5f}, p99 {np.quantile(errors, 0.99):.5f}")
    assert errors.mean() <= mean and np.quantile(errors, 0.99) <= 0.1


@pytest.mark.parametrize("name", FIXTURES)
def test_every_family_and_format_matches_transformers_or_is_refused(families, device, name):
    expected = recording("fixtures", name)["logprobs"]
    if name in FP8_CACHED:
        assert_matches(families, device, f"{name}-single", name, expected)
    assert_matches(families, device, name, name, expected, mean=0.02 if name in FP8_CACHED else 0.01)


@pytest.mark.parametrize("name", ADAPTERS)
def test_every_adapter_matches_peft(families, device, name):
    expected = recording("adapters", name)
    assert_matches(families, device, f"{name}-lora", expected["base"], expected["logprobs"])


def test_the_log_names_the_device(families, device):
    running = [model for model in models(families).values() if model["state"] != "Failed"]
    assert families.log.count(f"device_config={device}") == len(running)
    assert re.search(rf"Using {device}:0 \(.+\), with(out)? tensor cores", families.log)
    assert "The portable kernels serve" not in families.log


@pytest.mark.parametrize("name", ["qwen3-moe", "gemma3", "fp8-kv-by-head"])
def test_experts_windows_and_an_fp8_cache_give_the_same_bits_in_a_crowd(families, name):
    prompt = recording("fixtures", name)["prompt"]
    fields = SCORED | {"model": name, "temperature": 1, "max_tokens": 4}
    calls = [partial(families.choice, prompt=prompt[:length], seed=length, **fields) for length in (3, 47, 130)]
    assert at_once([partial(call, cache_salt="crowd") for call in calls]) == [call(cache_salt="one") for call in calls]


@pytest.mark.parametrize("name", STRAINED)
def test_newer_blocks_keep_their_bits_in_chunks_in_a_crowd_and_with_drafts(families, device, name):
    if is_refused(device, name):
        assert "Vulkan does not support" in families.post(COMPLETIONS, model=name, prompt=[1]).text
        return
    prompt = recording("fixtures", name)["prompt"]
    fields = SCORED | {"temperature": 1, "max_tokens": 7}
    calls = [partial(families.choice, prompt=prompt[:length], seed=length, **fields) for length in (3, 41, 70)]
    alone = [call(model=name, cache_salt=str(index)) for index, call in enumerate(calls)]
    assert at_once([partial(call, model=f"{name}-strained") for call in calls]) == alone
    # Now from the cache.
    assert calls[2](model=f"{name}-strained") == alone[2]


def requests(server, name):
    """They end at different times, cross blocks and a split of attention, and are drawn on either side."""
    text = list(b"the boat left the harbour, and " * 10)
    asked = [
        {"prompt": text[:250], "max_tokens": 20, "temperature": 1},
        {"prompt": text[:250], "max_tokens": 9, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "n": 2},
        {"prompt": text[:45], "max_tokens": 22, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "logprobs": 40},
        {"prompt": text[:14], "max_tokens": 18, "temperature": 1, "min_p": 0.05, "model": f"{name}+"},
        {"prompt": text[:70], "max_tokens": 5, "temperature": 1, "guided_regex": "[a-f]{9}"},
        {"prompt": text[:30], "max_tokens": 30, "temperature": 1, "stop_token_ids": list(range(0, 256, 8))},
    ]
    return [partial(server.answer, **SCORED | {"model": name, "seed": seed} | own) for seed, own in enumerate(asked)]


@pytest.fixture(scope="module")
def quiet_twins(variants):
    return [call()["choices"] for call in requests(variants, "alone")]


@pytest.mark.parametrize("name", ["toy", "chunked", "eager", "tight", "drafting"])
def test_the_same_bits_in_any_batch_and_from_the_cache(variants, device, quiet_twins, name):
    assert [answer["choices"] for answer in at_once(requests(variants, name))] == quiet_twins
    again = [call() for call in reversed(requests(variants, name))][::-1]
    assert [answer["choices"] for answer in again] == quiet_twins
    assert again[0]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 192
    assert name != "drafting" or variants.metric("spec_decode_num_draft_tokens_total", model_name=name) > 0
    assert device != "cuda" or "Captured a CUDA graph" in variants.log


def test_sampled_tokens_have_the_logprobs_of_scored_ones(variants, quiet_twins):
    for index in (0, 2, 4):
        choice = quiet_twins[index][0]
        whole, drawn = choice["prompt_token_ids"] + choice["token_ids"], choice["logprobs"]["token_logprobs"]
        for alternatives in (0, 40):
            scored = variants.choice(model="alone", prompt=whole, max_tokens=1, prompt_logprobs=alternatives)
            assert prompt_logprobs(scored, whole)[-len(drawn) :] == drawn


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"repetition_penalty": 1.5},
        {"presence_penalty": 1.5, "frequency_penalty": -0.4},
        {"logit_bias": toy.favour("<end>", "a"), "min_tokens": 5, "ignore_eos": False},
        {"logit_bias": toy.favour("a", "b"), "bad_words": ["aa"]},
        {"allowed_token_ids": [5, 50, 150], "logprobs": 3},
        {"temperature": 1.5, "top_k": 1},
    ],
    ids=str,
)
def test_greedy_tokens_and_alternatives_are_the_cpus(variants, fields):
    found, expected = (variants.choice(model=name, **SCORED | fields) for name in ("single", "cpu"))
    assert found["token_ids"] == expected["token_ids"]
    for key in ("top_logprobs", "token_logprobs"):
        assert found["logprobs"][key] == [pytest.approx(each, abs=1e-3) for each in expected["logprobs"][key]]
    ranks = [[sorted(s["rank"] for s in row.values()) for row in c["prompt_logprobs"][1:]] for c in (found, expected)]
    assert ranks[0] == ranks[1]


def test_asking_for_logprobs_changes_no_token(variants):
    sample = partial(variants.ids, model="toy", temperature=1, seed=5, ignore_eos=True)
    assert sample() == sample(logprobs=1) == sample(logprobs=64) != sample(seed=6)


def test_processed_logprobs_are_those_of_what_was_left(variants):
    fields = {"prompt": "ab", "temperature": 0.7, "top_k": 2, "seed": 1, "logprobs": 2, "max_tokens": 4}
    rows = variants.choice(model="processed", return_tokens_as_token_ids=True, **fields)["logprobs"]["top_logprobs"]
    assert [np.exp(list(row.values())).sum() for row in rows] == pytest.approx([1] * 4, abs=1e-5)


def test_sleep_and_new_weights_keep_the_bits(device, model, adapter, tmp_path):
    flags = ["--served-model-name", "toy", "--enable-sleep-mode", "--lora-modules", f"a={adapter}"]
    with gpu_server(device, model, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        assert server.ready().http.get("/server_info?config_format=json").text.count(f'"device":"{device}"') == 1

        def answers():
            return [server.choice(model=name, temperature=1, seed=1, **SCORED) for name in ("toy", "a")]

        first = answers()
        server.answer("/sleep")
        server.answer("/wake_up")
        assert answers() == first
        server.answer("/update_weights", weight_dir=tensors.weights(tmp_path / "new", 2))
        second = answers()
        shutil.rmtree(tmp_path / "new")
        server.answer("/sleep")
        server.answer("/wake_up")
        assert answers() == second != first


@pytest.mark.lavapipe
def test_a_missing_driver_or_device_is_named(model):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "VK_ICD_FILENAMES": "/none", "VK_DRIVER_FILES": "/none"}
    assert "--device wgpu: no Vulkan driver is installed" in failure(model, "--device", "wgpu", env=hidden)
    assert re.search(
        r"--device cuda: (NVIDIA's driver \(libcuda.so.1\) is not installed|.*no device 0.*CUDA_VISIBLE_DEVICES)",
        failure(model, "--device", "cuda", env=hidden),
    )


@pytest.mark.lavapipe
def test_auto_never_picks_a_software_rasteriser(model):
    software = {"CUDA_VISIBLE_DEVICES": "", "VK_DRIVER_FILES": os.environ["TOKENMILL_TEST_LAVAPIPE"]}
    with Server("serve", model, "--port", 0, env=software, command=[FULL_BINARY]) as server:
        server.ready().logged(r"Using the CPU, since no GPU can be used\. cuda: .*wgpu: llvmpipe.* software rasteriser")
        assert "device_config=cpu" in server.log
