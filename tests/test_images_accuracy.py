"""Models that take images, against what scripts/record_images.py recorded."""

import json
import shutil
from statistics import fmean

import pytest
from safetensors.numpy import load_file, save_file

from harness import CHAT, FULL_BINARY, Server, at_once
from imaging import FAMILIES, FOLDER, SCORED, SMOLVLM, chat, errors_against, recordings

FLAGS = ["--port", 0, "--trust-request-mm-kwargs", "--num-gpu-blocks-override", 1024]


def mean_error(server, name, cases=slice(None)):
    return max(fmean(errors_against(server, expected)) for expected in recordings(name)[cases])


@pytest.mark.parametrize(("dtype", "limit"), [("auto", 0.004), ("float32", 0.002)])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family(launch, name, dtype, limit):
    server = launch("serve", FOLDER / name, *FLAGS, "--dtype", dtype).ready()
    assert mean_error(server, name) < limit
    assert "WARNING" not in server.log


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_from_gguf(launch, name):
    # These files have no vocabulary, and so do not say which token pads.
    flags = [*FLAGS, "--tokenizer", FOLDER / name, "--hf-overrides.pad_token_id", 2, "--dtype", "float32"]
    server = launch("serve", FOLDER / name / "gguf", *flags).ready()
    assert mean_error(server, name) < 0.004
    assert "WARNING" not in server.log


def test_qwens_experts_load_as_transformers_saves_them_too(launch, tmp_path):
    folder = shutil.copytree(FOLDER / "qwen3-vl-moe", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors").items()
    turned = {name: one.transpose(0, 2, 1).copy() if ".experts." in name else one for name, one in tensors}
    save_file(turned, folder / "model.safetensors")
    assert mean_error(launch("serve", folder, *FLAGS).ready(), "qwen3-vl-moe") < 0.004


def test_a_decoder_loads_as_transformers_5_5_nested_it(launch, tmp_path):
    folder = shutil.copytree(FOLDER / "gemma3", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    nested = {f"model.{name}": one for name, one in tensors.items()}
    assert "model.language_model.model.norm.weight" in nested
    save_file(nested, folder / "model.safetensors")
    assert mean_error(launch("serve", folder, *FLAGS).ready(), "gemma3") < 0.004


def without_the_mask(config, _):
    del config["text_config"]["use_bidirectional_attention"]


def normalising_by_nothing(_, processor):
    processor |= {"do_normalize": True, "image_mean": 0, "image_std": None}


@pytest.mark.parametrize(
    ("name", "respell"),
    [("gemma4-unified", without_the_mask), ("gemma4-e", normalising_by_nothing)],
)
def test_other_spellings_of_a_config_mean_the_same(launch, tmp_path, name, respell):
    folder = shutil.copytree(FOLDER / name, tmp_path / "model")
    paths = [folder / "config.json", folder / "processor_config.json"]
    config, processor = (json.loads(path.read_text()) for path in paths)
    respell(config, processor["image_processor"])
    for path, content in zip(paths, [config, processor], strict=True):
        path.write_text(json.dumps(content))
    assert mean_error(launch("serve", folder, *FLAGS).ready(), name) < 0.004


def test_a_towers_rope_base_may_stand_alone(launch):
    def answer(vision):
        server = launch("serve", FOLDER / "gemma4-e", *FLAGS, "--hf-overrides", json.dumps({"vision_config": vision}))
        return server.ready().choice(CHAT, messages=chat(["small"]), logprobs=True)

    nested = answer({"rope_parameters": {"rope_theta": 30}})
    assert answer({"rope_parameters": None, "rope_theta": 30}) == nested != answer({})


@pytest.mark.parametrize("name", ["gemma3", "gemma4-dense", "qwen3-vl", "qwen3-5"])
def test_the_bits_depend_on_no_chunk_cache_crowd_or_draft(launch, name):
    first = ["Look: ", "tall", " and ", "small"]
    chats = [chat(first), chat(first, ["Yes."], ["wide", "Now?"]), chat(["Look: ", "small", "tall"]), chat(["Text."])]

    def outputs(server, together=False):
        def ask(messages):
            fields = {"messages": messages, "n": 2, "temperature": 1, "seed": 5, "max_tokens": 20}
            return lambda: server.answer(CHAT, **fields | SCORED | {"prompt_logprobs": None})["choices"]

        return at_once([*map(ask, chats)]) if together else [ask(messages)() for messages in chats]

    def start(*flags):
        return launch("serve", FOLDER / name, "--port", 0, "--max-model-len", 1100, *flags).ready()

    right = outputs(start("--no-enable-prefix-caching", "--threads", 1))
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})
    strained = start("--max-num-batched-tokens", 7, "--threads", 3, "--speculative-config", drafts)
    assert outputs(strained, together=True) == right
    assert outputs(strained) == right
    assert strained.metric("prefix_cache_hits_total") > 100


@pytest.mark.parametrize("name", ["smolvlm", "gemma4-e", "gemma4-dense", "gemma4-unified", "qwen3-vl"])
@pytest.mark.cuda
def test_cuda_runs_the_tower_and_the_decoder(name):
    flags = [*FLAGS, "--device", "cuda", "--threads", 1]
    with Server("serve", FOLDER / name, *flags, command=[FULL_BINARY]) as server:
        # The last conversation has the smallest images, which suits the stand-in driver.
        assert mean_error(server.ready(), name, slice(2, 3)) < 0.01


@pytest.mark.lavapipe
def test_vulkan_takes_images_unless_their_tokens_must_see_each_other():
    flags = [*FLAGS, "--device", "wgpu", "--threads", 1, "--dtype", "float32"]
    with Server("serve", FOLDER / "qwen3-vl", *flags, command=[FULL_BINARY]) as server:
        assert mean_error(server.ready(), "qwen3-vl", slice(2, 3)) < 0.002
    with Server("serve", FOLDER / "gemma3", *flags, command=[FULL_BINARY]) as server:
        assert "must see each other" in server.ready().refusal(CHAT, messages=chat(["small"]))["message"]
        assert server.ids(CHAT)


@pytest.mark.models
def test_smolvlm(launch):
    server = launch("serve", SMOLVLM, "--port", 0, "--trust-request-mm-kwargs").ready()
    for expected in recordings(SMOLVLM):
        error = fmean(errors_against(server, expected))
        print(f"{expected['turns']}: {len(expected['prompt'])} tokens, and a mean error of {error:.4f}")
        assert len(expected["generated"]) == 24 and error < 0.02
