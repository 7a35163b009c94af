"""What an RL trainer learns of a rollout: its routed experts, and the weights that sampled it."""

import base64
import io
import json

import numpy as np
import pytest

import tensors
import toy
from harness import CHAT, COMPLETIONS, FULL_BINARY, ROOT, Server, choices_of, failure
from isolated import OFFLINE

MOE = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "moe_intermediate_size": 32}
MOE |= {"num_experts_per_tok": 3, "head_dim": 32, "num_key_value_heads": 2}
GENERATE = "/inference/v1/generate"
TESTS = ROOT / "crates/engine/tests"


def experts_of(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


@pytest.mark.parametrize(("experts", "dtype"), [(256, np.uint8), (300, np.uint16)])
def test_every_route_gives_the_routed_experts_from_the_cache_too(serve, make_llm, tmp_path, experts, dtype):
    from tokenmill import SamplingParams

    model = toy.write(tmp_path, **MOE, num_experts=experts)
    server = serve(
        "--enable-return-routed-experts", "--enable-scale-out", "--enable-prompt-tokens-details", model=model
    )
    chat = server.answer(CHAT, ignore_eos=True, return_token_ids=True)
    prompt, right = chat["prompt_token_ids"], experts_of(chat["choices"][0])
    assert (right.shape, right.dtype) == ((len(prompt) + 11, 2, 3), dtype) and 200 < right.max() < experts

    completion = server.answer(prompt=prompt, ignore_eos=True, routed_experts_prompt_start=5)
    assert completion["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    np.testing.assert_array_equal(experts_of(completion["choices"][0]), right[5:])
    params = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    np.testing.assert_array_equal(experts_of(server.choice(GENERATE, token_ids=prompt, sampling_params=params)), right)
    *earlier, last = choices_of(server.stream(GENERATE, token_ids=prompt, sampling_params=params))
    assert all(choice["routed_experts"] is None for choice in earlier) and (experts_of(last) == right).all()
    assert "at most the prompt's 3 tokens" in server.refusal(prompt=[1, 2, 3], routed_experts_prompt_start=4)["message"]

    llm = make_llm(model, enable_return_routed_experts=True)
    (output,) = llm.generate(
        {"prompt_token_ids": prompt}, SamplingParams(routed_experts_prompt_start=2, **params), use_tqdm=False
    )
    np.testing.assert_array_equal(output.outputs[0].routed_experts, right[2:])


def test_a_dense_model_has_no_experts_to_give(toy_folder):
    assert "needs a mixture of experts" in failure(
        toy_folder, "--load-format", "dummy", "--enable-return-routed-experts"
    )


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--device", "cpu", "-tp", 2], marks=pytest.mark.mpi),
        pytest.param(["--device", "cuda"], marks=pytest.mark.cuda),
        pytest.param(["--device", "wgpu"], marks=pytest.mark.lavapipe),
    ],
)
def test_other_devices_give_the_experts_of_transformers(tmp_path, flags):
    model = TESTS / "fixtures/qwen3-moe"
    prompt = json.loads((model / "expected.json").read_text())["prompt"][:24]
    flags = [*flags, "--enable-return-routed-experts", "--skip-tokenizer-init", "--dtype", "float32", "--threads", 1]
    with Server("serve", model, *flags, "--uds", tmp_path / "socket", command=[*OFFLINE, FULL_BINARY]) as server:
        found = experts_of(server.ready().choice(prompt=prompt, max_tokens=3, ignore_eos=True))
    for layer, right in json.loads((TESTS / "references/experts.json").read_text())["qwen3-moe"].items():
        assert len(found) == 26 and np.sort(found[:24, int(layer)]).tolist() == right


def test_each_token_names_the_weights_that_sampled_it(serve, tmp_path):
    server = serve(env={"VLLM_SERVER_DEV_MODE": "1"})

    def update():
        server.answer("/update_weights", weight_dir=tensors.weights(tmp_path / "new", 1), weight_version="step-1")

    choice, before = server.across_a_pause(update, return_weight_versions=True, **toy.ENDLESS)
    spans = [("default", 0, before), ("step-1", before, len(choice["token_ids"]))]
    assert choice["weight_versions"] == [{"version": name, "start": start, "end": end} for name, start, end in spans]
    assert server.http.get("/weight_info").json() == {"weight_version": "step-1"}

    assert server.answer("/update_weight_version", new_version="b") == {"success": True, "new_version": "b"}
    for route in COMPLETIONS, CHAT:
        fields = {"return_weight_versions": True, "ignore_eos": True}
        *earlier, last = choices_of(server.stream(route, **fields))
        assert (
            last["weight_versions"]
            == server.choice(route, **fields)["weight_versions"]
            == [{"version": "b", "start": 0, "end": 12}]
        )
        assert not any("weight_versions" in choice for choice in [*earlier, server.choice(route)])
