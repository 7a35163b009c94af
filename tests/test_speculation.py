"""Speculative decoding changes the metrics and nothing else."""

import json

import toy
from harness import SMOL

COUNTERS = ["drafts", "draft_tokens", "accepted_tokens"]


def assert_same_and_drafted(speculating, plain, requests):
    for fields in requests:
        assert speculating.choice(logprobs=2, **fields) == plain.choice(logprobs=2, **fields)
    drafts, drafted, accepted = (speculating.metric(f"spec_decode_num_{name}_total") for name in COUNTERS)
    by_position = [s.value for s in speculating.samples() if s.name.endswith("accepted_tokens_per_pos_total")]
    assert 0 < drafts <= drafted
    assert 0 < accepted == sum(by_position) <= drafted
    assert len(by_position) == 3


def test_ngram(launch, smol):
    config = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4})
    server = launch("serve", SMOL, "--port", 0, "--speculative-config", config).ready()
    repeats = {"prompt": "one two three four five, " * 4, "max_tokens": 24}
    assert_same_and_drafted(server, smol, [repeats, repeats | {"temperature": 1, "seed": 1, "min_p": 0.1}])


def test_draft_model(serve, tmp_path):
    draft = toy.write(tmp_path, num_hidden_layers=1, hidden_size=32, intermediate_size=32)
    server = serve("--speculative-config.model", draft, "--speculative-config.num_speculative_tokens", 3)
    sampled = {"temperature": 1, "seed": 1, "max_tokens": 60}
    assert_same_and_drafted(server, serve(), [{}, sampled, sampled | {"guided_regex": "[a-f]{40}"}])


def test_mtp_head_by_its_familys_name(serve, tmp_path):
    sizes = {"head_dim": 32, "num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    # Drafting pays only beside many layers and small states.
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    model = toy.write(tmp_path, architectures=["Qwen3_5ForCausalLM"], num_hidden_layers=12, **sizes)
    server = serve("--speculative-config.method", "qwen3_5_mtp", model=model)
    sampled = {"temperature": 1, "seed": 1, "max_tokens": 60}
    assert_same_and_drafted(server, serve(model=model), [{}, sampled, sampled | {"guided_regex": "[a-f]{40}"}])
