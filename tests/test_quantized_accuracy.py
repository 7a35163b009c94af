"""Narrow arithmetic may add a twentieth to the divergence that a file's own rounding causes in a trained model."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors import deserialize

from harness import ROOT, SMOL, Server, mean_divergence

pytestmark = pytest.mark.models

TOP = 50
FLAGS = ["--port", 0, "--max-logprobs", TOP, "--max-model-len", 1024]


def write_gguf(path):
    """The real model, rounded to 4 bits with and without offsets by llama.cpp's library."""
    import gguf

    config = json.loads(Path(hf_hub_download(SMOL, "config.json")).read_text())
    writer = gguf.GGUFWriter(path, "llama")
    keys = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "layer_norm_rms_eps": "rms_norm_eps",
        "rope_freq_base": "rope_theta",
        "vocab_size": "vocab_size",
    }
    for key, source in keys.items():
        getattr(writer, f"add_{key}")(config[source])
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for source, tensor in deserialize(Path(hf_hub_download(SMOL, "model.safetensors")).read_bytes()):
        name, shape = names.get_name(source, [".weight"]), tensor["shape"]
        values = gguf.dequantize(np.frombuffer(tensor["data"], np.uint8), gguf.GGMLQuantizationType.BF16)
        # GGUF's Llama rotates neighbouring dimensions, and the checkpoint a head's halves.
        if "attn_q" in name or "attn_k" in name:
            values = values.reshape(-1, 2, half_head, shape[1]).transpose(0, 2, 1, 3)
        kind = gguf.GGMLQuantizationType["F32" if "norm" in name else "Q4_1" if "attn" in name else "Q4_0"]
        writer.add_tensor(name, gguf.quantize(values.reshape(shape), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def distributions(model, *flags):
    cases = json.loads((ROOT / "crates/engine/tests/references/smollm2-135m.json").read_text())["cases"]
    with Server("serve", model, *FLAGS, *flags) as server:
        server.ready()
        choices = [server.choice(prompt=case["prompt"], max_tokens=1, prompt_logprobs=TOP) for case in cases]
    return [row for choice in choices for row in choice["prompt_logprobs"][1:]]


def test_narrow_arithmetic_adds_little_to_a_4_bit_files_divergence(tmp_path):
    file = [write_gguf(tmp_path / "model.gguf"), "--tokenizer", SMOL]
    original, exact, narrow = distributions(SMOL), distributions(*file, "--dtype", "float32"), distributions(*file)
    floor, found = mean_divergence(original, exact), mean_divergence(original, narrow)
    print(f"KL divergence {found:.4f}, and {floor:.4f} in float32")
    assert 0.05 < floor < 0.5
    assert found < 1.05 * floor
    assert 0 < mean_divergence(exact, narrow) < 0.05 * floor
