"""A checkpoint that is touched or rewritten while its model is out of memory."""

import json
import os
import shutil
import time

import pytest

import pooled
import tensors
import toy
from harness import CHAT, COMPLETIONS, until
from imaging import FOLDER, chat, flat

SLEEPS = ["--port", 0, "--enable-sleep-mode"]


def edit_in_place(path, prefix):
    """Changes a matrix by one bit, and keeps the file's size and time of writing."""
    before = path.stat()
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        tensor = next(about for name, about in header.items() if prefix in name and len(about["shape"]) == 2)
        file.seek(8 + length + tensor["data_offsets"][0])
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_encoder_wakes_after_a_touch_and_never_with_other_weights(launch, tmp_path):
    folder = shutil.copytree(pooled.MODELS / pooled.EMBEDDER, tmp_path / "model")
    weights = folder / "model.safetensors"
    opened = weights.stat()
    server = launch("serve", folder, *SLEEPS).ready()
    usual = server.answer("/v1/embeddings", input="a boat")["data"]
    server.post("/sleep")
    weights.touch()
    assert server.post("/wake_up").is_success
    assert server.answer("/v1/embeddings", input="a boat")["data"] == usual

    server.post("/sleep")
    os.utime(weights, ns=(opened.st_atime_ns, opened.st_mtime_ns))
    edit_in_place(weights, "layer")
    assert "was changed on disk" in server.post("/wake_up").text


@pytest.mark.parametrize("is_edited", [False, True])
def test_so_does_a_vision_tower(launch, tmp_path, is_edited):
    folder = shutil.copytree(FOLDER / "qwen3-vl", tmp_path / "model")
    weights = folder / "model.safetensors"
    server = launch("serve", folder, *SLEEPS).ready()
    fields = {"messages": chat([flat("red"), "What?"]), "logprobs": True}
    usual = server.answer(CHAT, **fields)["choices"]
    server.post("/sleep")
    edit_in_place(weights, "visual.blocks") if is_edited else weights.touch()
    assert server.post("/wake_up").is_success
    if is_edited:
        assert "was changed on disk" in server.post(CHAT, **fields).text
    else:
        assert server.answer(CHAT, **fields)["choices"] == usual


def test_a_model_that_is_opened_afresh_keeps_its_stored_responses_and_its_pause(launch, tmp_path):
    folders = [tensors.weights(toy.write(tmp_path / name), 1) for name in "ab"]
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_SERVER_DEV_MODE": "1"}
    server = launch("serve", *folders, *SLEEPS, "--weight-cache-size", 0, env=env).ready()
    model = {"model": folders[0]}
    stored = server.answer("/v1/responses", input="Hello", max_output_tokens=2, **model)
    for route in "/sleep", "/pause":
        assert server.http.post(route, params=model).is_success
    tensors.weights(tmp_path / "a", 2)
    assert "was changed on disk" in server.http.post("/wake_up", params=model).text
    assert server.http.get(f"/v1/responses/{stored['id']}").json() == stored

    until(lambda: server.http.post("/wake_up", params=model).is_success or time.sleep(0.2))
    assert server.http.get(f"/v1/responses/{stored['id']}").json() == stored
    held = server.send(COMPLETIONS, **model)
    until(lambda: server.metric("num_requests_waiting", model_name=folders[0]) == 1)
    assert server.http.post("/resume", params=model).is_success
    assert held.getresponse().status == 200
