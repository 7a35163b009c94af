"""The memory budget, under limits on the process: what fits is served, and what does not is refused alone."""

import json
import math
import re
import struct
from contextlib import ExitStack, closing

import pytest
import tinker

import tensors
import toy
from harness import BINARY, COMPLETIONS, Server, at_once, until
from training import learn, lesson, logprobs, sample

MIB = 1 << 20
LIMITS = {"data": "RLIMIT_DATA", "as": "RLIMIT_AS"}
# An adapter on it has 24,000 weights for each unit of rank.
WIDE = {"hidden_size": 256, "intermediate_size": 1280, "num_hidden_layers": 4, "num_attention_heads": 4}
SMALL_CACHE = ["--max-model-len", 1024, "--kv-cache-memory-bytes", "16M"]


@pytest.fixture(params=LIMITS)
def limit(request):
    return request.param


@pytest.fixture
def limited(tmp_path):
    """Serves a toy model with Tinker, in a process that may map this many MiB besides the program's code."""

    def start(mebibytes, *flags, limit="data", env=None, trains=True, **config):
        size = mebibytes * MIB + (mapped_code() if limit == "as" else 0)
        words = ["serve", toy.write(tmp_path / "toy", **config), "--served-model-name", "toy", "--load-format", "dummy"]
        words += ["--threads", 1, "--port", 0, "--state-dir", tmp_path / "state", *flags]
        words += ["--enable-tinker"] * trains
        command = ("prlimit", f"--{limit}={size}", "--core=0", BINARY)
        return stack.enter_context(Server(*words, env=env, command=command))

    with ExitStack() as stack:
        yield start


def mapped_code():
    """The sum of the binary's loadable segments, which is far larger in a debug build."""
    with BINARY.open("rb") as file:
        head = file.read(4096)
    (start,), (size, count) = struct.unpack_from("<Q", head, 32), struct.unpack_from("<HH", head, 54)
    segments = [struct.unpack_from("<I36xQ", head, start + size * at) for at in range(count)]
    return sum(length for kind, length in segments if kind == 1)


def test_the_default_cache_fits_the_limit(limited, limit):
    server = limited(4096, limit=limit).ready()
    assert len(server.ids(ignore_eos=True)) == 12
    assert 1.5 < float(server.logged(r"Available KV cache memory: ([\d.]+) GiB")[1]) < 2


def test_a_cache_that_is_too_large_is_refused_with_the_limit(limited, limit):
    server = limited(1024, "--kv-cache-memory-bytes", "2G", limit=limit)
    assert server.exit_status() == 1
    server.logged(f"a KV cache of .* does not fit: .* within {LIMITS[limit]}")


def test_a_rank_that_does_not_fit_is_refused_and_another_trains(limited, connect, limit):
    with connect(limited(1024, limit=limit, **WIDE).ready()) as service:
        cause = f"not enough memory for training at rank 1024: it needs .* is available within {LIMITS[limit]}"
        with pytest.raises(tinker.RequestFailedError, match=cause):
            service.create_lora_training_client("toy", rank=1024).result()
        trainer = service.create_lora_training_client("toy", rank=8, seed=1).result()
        assert learn(trainer) > learn(trainer)


def test_training_goes_on_with_the_bits_that_it_has_without_a_limit(limited, connect, tmp_path):
    def steps(server):
        with connect(server.ready()) as service:
            trainer = service.create_lora_training_client("toy", rank=64, seed=1).result()
            losses, samplers = [], []
            for _ in range(7):
                losses.append(learn(trainer))
                samplers.append(trainer.save_weights_and_get_sampling_client().result())
            spilled = any(tmp_path.glob("state/spilled/*/*/adapter_model.safetensors"))
            return spilled, losses, sample(samplers[0]).sequences[0].logprobs

    ample, short = (steps(limited(size, *SMALL_CACHE, **WIDE)) for size in (1 << 16, 256))
    assert (ample[0], short[0]) == (False, True) and ample[1:] == short[1:]


def test_models_are_refused_once_memory_is_full_and_each_can_still_save(limited, connect):
    server = limited(256, *SMALL_CACHE, **WIDE).ready()
    usual, trainers = server.ids(), []
    with connect(server) as service:
        with pytest.raises(tinker.RequestFailedError, match="not enough memory for training at rank 32"):
            for _ in range(60):
                trainers.append(service.create_lora_training_client("toy", rank=32, seed=1).result())
        assert len(trainers) > 2
        assert len(set(at_once([lambda each=each: each.save_state("a").result().path for each in trainers]))) > 2
    assert server.ids() == usual


def test_batches_up_to_the_longest_that_fits_run_and_a_longer_one_changes_nothing(limited, connect):
    server = limited(320, "--max-model-len", "64k", "--kv-cache-memory-bytes", "40M", num_hidden_layers=2).ready()
    with connect(server) as service:
        trainer, twin = (service.create_lora_training_client("toy", rank=4, seed=1).result() for _ in range(2))
        with pytest.raises(tinker.RequestFailedError, match="memory for a batch whose longest example has 60000"):
            trainer.forward_backward([lesson(), lesson([1] * 60_001)], "cross_entropy").result()
        assert (learn(trainer), logprobs(trainer)) == (learn(twin), logprobs(twin))


def test_trainers_whose_batches_fit_only_one_at_a_time_take_turns(limited, connect):
    with connect(limited(380, *SMALL_CACHE, **WIDE).ready()) as service:
        trainers = [service.create_lora_training_client("toy", rank=4, seed=1).result() for _ in range(3)]
        futures = [each.forward_backward([lesson([1] * 1000)] * 2, "cross_entropy") for each in trainers]
        assert len({future.result().metrics["loss:sum"] for future in futures}) == 1


def zero_adapter(folder, rank):
    """Its file is sparse, and so takes no time to write."""
    header, end = {}, 0
    for name, (outputs, inputs) in tensors.MODULES.items():
        for side, shape in [("A", (rank, inputs)), ("B", (outputs, rank))]:
            start, end = end, end + 4 * math.prod(shape)
            about = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
            header[f"base_model.model.{name}.lora_{side}.weight"] = about
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 8}))
    with (folder / "adapter_model.safetensors").open("wb") as file:
        words = json.dumps(header).encode()
        file.truncate(file.write(struct.pack("<Q", len(words)) + words) + end)
    return str(folder)


def test_adapters_load_until_memory_is_full_and_again_after_an_unload(limited, tmp_path, limit):
    server = limited(256, *SMALL_CACHE, limit=limit, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}).ready()
    usual, folder = server.ids(), zero_adapter(tmp_path / "large", 4096)

    def load(name, path=folder):
        return server.post("/v1/load_lora_adapter", lora_name=str(name), lora_path=path)

    assert "not enough memory for the tensor" in load("huge", zero_adapter(tmp_path / "huge", 1 << 21)).text
    assert "not enough memory for" in load("in part", zero_adapter(tmp_path / "part", 1 << 17)).text
    count, refusal = next((name, reply) for name in range(40) if (reply := load(name)).status_code != 200)
    assert count > 2 and re.search(f"not enough memory for .* within {LIMITS[limit]}", refusal.text)
    assert server.ids() == server.ids(model="0") == usual
    for name in "01":
        server.post("/v1/unload_lora_adapter", lora_name=name).raise_for_status()
    assert load("again").status_code == 200


def test_a_wake_is_refused_while_others_have_the_models_memory(limited, connect):
    flags = ["--enable-sleep-mode", "--max-model-len", 1024, "--kv-cache-memory-bytes", "240M"]
    server = limited(448, *flags, **WIDE).ready()
    usual = server.ids()
    server.post("/sleep").raise_for_status()
    with connect(server) as service:
        trainer = service.create_lora_training_client("toy", rank=300).result()
        assert "not enough memory for the KV cache" in server.post("/wake_up").text
        server.answer("/api/v1/unload_model", model_id=trainer.model_id)
    until(lambda: server.post("/wake_up").status_code == 200)
    assert server.ids() == usual


def test_an_update_of_the_weights_needs_no_second_cache(limited, tmp_path):
    server = limited(1024, "--gpu-memory-utilization", 0.9, env={"VLLM_SERVER_DEV_MODE": "1"}).ready()
    before = server.ids()
    server.answer("/update_weights", weight_dir=tensors.weights(tmp_path / "new", 1))
    assert server.ids() != before


def test_replies_that_nobody_reads_are_refused_before_they_fill_memory(limited):
    server = limited(192, *SMALL_CACHE, "--max-logprobs", -1, "--max-unread-bytes", "8G").ready()
    usual = server.ids()
    # Each has 300 x 320 logprobs, of 1.1 MiB, for each of its prompts.
    large = {"prompt": [[1] * 300] * 8, "max_tokens": 1, "prompt_logprobs": 319}
    with ExitStack() as stack:
        replies = (stack.enter_context(closing(server.send(COMPLETIONS, **large))).getresponse() for _ in range(60))
        unread = []
        for reply in replies:
            if reply.status != 200:
                break
            unread.append(reply)
        assert unread and reply.status == 503 and "not enough memory for" in reply.read().decode()
        assert server.ids() == usual
    until(lambda: server.post(COMPLETIONS, **large | {"prompt": [[1] * 300]}).status_code == 200)


def test_a_reply_that_outgrows_memory_fails_alone(limited):
    server = limited(160, *SMALL_CACHE, "--max-logprobs", -1, "--max-reply-tokens", 1 << 30).ready()
    usual = server.ids()
    reply = server.post(COMPLETIONS, prompt=[1], n=256, temperature=1, max_tokens=200, ignore_eos=True, logprobs=319)
    assert reply.status_code == 503 and "a reply that has not been read yet" in reply.json()["error"]["message"]
    assert server.ids() == usual


def test_requests_with_grammars_are_refused_before_they_fill_memory(limited):
    server = limited(256, *SMALL_CACHE, env={"VLLM_SERVER_DEV_MODE": "1"}).ready()
    usual = server.ids()
    schema = {"type": "object", "properties": {f"key{at}": {"type": "string"} for at in range(50)}}
    reply = server.post(COMPLETIONS, prompt="a", n=4096, temperature=1, guided_json=schema)
    assert reply.status_code == 503 and "each choice's copy of the grammar" in reply.text
    server.answer("/pause?mode=keep")
    with ExitStack() as stack:
        for _ in range(2000):
            reply = stack.enter_context(closing(server.send(guided_json=schema, stream=True))).getresponse()
            if reply.status != 200:
                break
        assert reply.status == 503 and "not enough memory for" in reply.read().decode()
    server.answer("/resume")
    assert server.ids() == usual


def test_embeddings_that_memory_cannot_hold_are_refused(limited):
    server = limited(192, *SMALL_CACHE, "--convert", "embed", trains=False, **WIDE).ready()
    reply = server.post("/pooling", input=[[1] * 1000] * 100, task="token_embed")
    assert reply.status_code == 503 and "not enough memory for the request's results" in reply.text
    assert len(server.answer("/pooling", input=[[1] * 100], task="token_embed")["data"][0]["data"]) == 100


def test_a_file_that_reaches_its_size_limit_ends_nothing(toy_folder, tmp_path):
    words = ["serve", toy_folder, "--load-format", "dummy", "--port", 0, "--step-stats-file", tmp_path / "steps"]
    # Its log goes through a pipe, which has no such limit.
    with Server(*words, command=("prlimit", "--fsize=100", BINARY)) as server:
        usual = server.ready().ids()
        server.logged("cannot write .*steps: File too large")
        assert server.ids() == usual


def test_a_body_that_memory_cannot_hold_is_refused(limited):
    server = limited(160, *SMALL_CACHE).ready()
    usual = server.ids()
    reply = server.post(COMPLETIONS, prompt=[1] * 4_000_000)
    assert reply.status_code == 503 and "not enough memory for a parsed body" in reply.text
    assert server.ids() == usual


def test_a_default_cache_shrinks_for_a_wake_while_others_have_its_memory(limited, connect):
    server = limited(640, "--enable-sleep-mode", "--max-model-len", 1024, **WIDE).ready()
    usual = server.ids()
    server.post("/sleep").raise_for_status()
    with connect(server) as service:
        for _ in range(3):
            service.create_lora_training_client("toy", rank=220).result()
        server.post("/wake_up").raise_for_status()
        assert server.ids() == usual and server.logged("Memory is short, so the KV cache has")
