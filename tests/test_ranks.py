"""`--tensor-parallel-size`, with real processes under Open MPI."""

import json
import os
import re
import signal
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest

import imaging
import tensors
import toy
from harness import COMPLETIONS, FULL_BINARY, ROOT, Server, at_once, memory_bytes, until
from isolated import OFFLINE

pytestmark = pytest.mark.mpi

DUMMY = ["--load-format", "dummy"]
# Wide enough for padding to hide no share.
DENSE = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 384, "head_dim": 32}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 4}
MOE = DENSE | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "moe_intermediate_size": 128}
MOE |= {"num_experts": 8, "num_experts_per_tok": 3}
MIXED = MOE | {"mlp_only_layers": [1]}
SCORED = {"prompt": list(range(40)), "logprobs": 2, "prompt_logprobs": 1, "temperature": 1, "seed": 1, "n": 2}
# Over TCP, and with a host name for each rank.
MPIRUN = "mpirun --allow-run-as-root --oversubscribe -n 2 --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
OWN_HOST = ["unshare", "--uts", "sh", "-c", 'hostname "node$OMPI_COMM_WORLD_RANK" && exec "$0" "$@"']


@pytest.fixture
def start(tmp_path_factory):
    """Starts a server in a network of its own, and reaches it through a socket."""

    def start(model, ranks, *flags, env=None, under=()):
        usual = [
            "--device",
            "cpu",
            "--uds",
            folder / str(next(numbers)),
            "--threads",
            1,
            "--max-model-len",
            100_000,
            "-tp",
            ranks,
        ]
        env = {"VLLM_SERVER_DEV_MODE": "1", "TMPDIR": str(folder)} | (env or {})
        server = Server("serve", model, *usual, *flags, env=env, command=[*OFFLINE, *under, FULL_BINARY])
        return stack.enter_context(server)

    folder, numbers = tmp_path_factory.mktemp("r"), count()
    with ExitStack() as stack:
        yield start


def shares(server):
    """Each rank's bytes of weights, and of a cache block."""
    return [(int(a), int(b)) for a, b in re.findall(r"takes (\d+) bytes of weights, and (\d+)", server.log)]


def pids(server):
    return [int(pid) for pid in re.findall(r"Rank \d+ is process (\d+)", server.log)]


def answers(server, *models):
    return at_once([lambda model=model: server.answer(model=model, **SCORED)["choices"] for model in models])


def with_an_adapter(folder, config):
    """Flags that serve made-up weights as `toy`, and an adapter for them as `a`."""
    modules = {"0.self_attn.v_proj": (128, 128)}
    if config is not MOE:
        modules["1.mlp.down_proj"] = (128, 256)
    if config is not DENSE:
        modules |= {f"0.mlp.experts.{expert}.up_proj": (128, 128) for expert in (1, 2, 6)}
    modules = {f"model.layers.{name}": shape for name, shape in modules.items()}
    adapter = tensors.adapter(folder / "a", 1, modules=modules)
    return [*DUMMY, "--served-model-name", "toy", "--lora-modules", f"a={adapter}"]


def assert_all_end(server):
    """`mpirun` has the log's pipe too, and waits for its ranks."""
    until(lambda: not server.reader.is_alive())
    until(lambda: not any(is_running(pid) for pid in pids(server)))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("config", [DENSE, MOE], ids=["dense", "moe"])
def test_2_and_4_ranks_match_1_with_a_share_of_the_weights_each(start, tmp_path, config):
    flags, model = with_an_adapter(tmp_path, config), toy.write(tmp_path / "model", **config)
    servers = {ranks: start(model, ranks, *flags) for ranks in (1, 2, 4)}
    base, adapted = answers(servers[1].ready(), "toy", "a")
    assert base != adapted
    (cache,) = [sample.labels for sample in servers[1].samples() if sample.name == "vllm:cache_config_info"]
    block = int(cache["kv_cache_memory_bytes"]) // int(cache["num_gpu_blocks"])
    for ranks in 2, 4:
        server = servers[ranks].ready()
        assert answers(server, "toy", "a") == [base, adapted]
        assert server.http.get("/get_world_size").json() == {"world_size": ranks}
        assert len(set(pids(server))) == ranks
        assert [share[1] for share in shares(server)] == [block // ranks] * ranks
    halves, quarters = ([share[0] for share in shares(servers[ranks])] for ranks in (2, 4))
    assert all(quarter == pytest.approx(half / 2, rel=0.03) for half in halves for quarter in quarters)


def test_a_rank_holds_only_its_share_in_memory(start, toy_folder, tmp_path):
    heavy = toy.write(tmp_path / "heavy", hidden_size=512, intermediate_size=16_384, head_dim=32)
    small, large = (start(model, 2, *DUMMY) for model in (toy_folder, heavy))
    for idle, loaded, (share, _) in zip(pids(small.ready()), pids(large.ready()), shares(large), strict=True):
        assert memory_bytes(loaded, "RssAnon") - memory_bytes(idle, "RssAnon") == pytest.approx(share, rel=0.4)


def test_sleep_updates_and_a_draft_model(start, tmp_path):
    old, new = (tensors.weights(toy.write(tmp_path / name), seed) for seed, name in enumerate(["old", "new"]))
    flags = ["--served-model-name", "toy", "--lora-modules", f"a={tensors.adapter(tmp_path / 'a', 1)}"]
    # It has half of the layers, and no output layer of its own.
    small = tensors.weights(tmp_path / "small", 0, without=("model.layers.1.", "lm_head"))
    small = toy.write(Path(small), num_hidden_layers=1, tie_word_embeddings=True)
    draft = ["--speculative-config", json.dumps({"model": str(small), "num_speculative_tokens": 2})]
    split, *plain = start(old, 2, *flags, *draft, "--enable-sleep-mode"), start(old, 1, *flags), start(new, 1, *flags)
    before, after = (answers(server.ready(), "toy", "a") for server in plain)
    assert answers(split.ready(), "toy", "a") == before != after
    assert split.metric("spec_decode_num_drafts_total") > 0

    def sleep_and_wake():
        for route in "/sleep?level=2", "/wake_up":
            assert split.post(route).status_code == 200

    Path(old, "model.safetensors").unlink()
    sleep_and_wake()
    assert answers(split, "toy", "a") == before
    broken = split.post("/update_weights", weight_dir=tensors.weights(tmp_path / "broken", 1, last=float("nan")))
    assert (broken.status_code, "on rank 1" in broken.text) == (400, True), broken.text
    assert answers(split, "toy", "a") == before
    split.answer("/update_weights", weight_dir=tensors.weights(tmp_path / "update", 1))
    (tmp_path / "update/model.safetensors").unlink()
    sleep_and_wake()
    assert answers(split, "toy", "a") == after


def test_each_of_several_models_has_its_own_ranks(start, toy_folder):
    whole = ["--with-model", toy_folder, "--served-model-name", "whole", "-tp", 1]
    embed = ["--with-model", toy_folder, "--convert", "embed", "--served-model-name"]
    server = start(toy_folder, 2, *DUMMY, *whole, *embed, "a", *embed, "b", "-tp", 1).ready()
    assert answers(server, str(toy_folder)) == answers(server, "whole")
    split, plain = (server.answer("/v1/embeddings", model=name, input="harbour")["data"] for name in "ab")
    assert split == plain
    assert len(pids(server)) == 4
    sizes = [
        server.http.get(f"/get_world_size{query}").json()["world_size"]
        for query in ["?include_dp=false", "?model=whole"]
    ]
    assert sizes == [2, 1]
    # mpirun's ports are in a network of its own.
    assert " 0A " not in Path(f"/proc/{server.process.pid}/net/tcp").read_text()
    server.process.terminate()
    assert server.exit_status() == 0
    assert_all_end(server)


@pytest.mark.parametrize(
    ("victim", "how", "cause"),
    [(0, signal.SIGKILL, "one has died"), (1, signal.SIGKILL, "one has died"), (1, signal.SIGSTOP, "has stalled")],
)
def test_a_rank_that_fails_ends_the_group_and_the_request(start, toy_folder, victim, how, cause):
    patience = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "5"} if how == signal.SIGSTOP else {}
    server = start(toy_folder, 2, *DUMMY, env=patience).ready()
    body = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=body) as response:
        lines = response.iter_lines()
        next(lines)
        os.kill(pids(server)[victim], how)
        assert cause in next(line for line in lines if '"error"' in line)
    assert server.process.wait(60) == 1
    assert_all_end(server)
    server.logged(f"ERROR.*the ranks are lost: .*{cause}")


def test_an_idle_server_notices_a_death_and_ranks_notice_the_servers(start, toy_folder):
    bereaved, killed = (start(toy_folder, 2, *DUMMY) for _ in range(2))
    os.kill(pids(bereaved.ready())[1], signal.SIGKILL)
    killed.ready().process.kill()
    assert bereaved.exit_status() == 1
    bereaved.logged(r"rank 1 .* exited on signal 9")
    assert_all_end(bereaved)
    assert_all_end(killed)


def test_a_stall_outside_a_step_hangs_nothing(start, toy_folder, tmp_path):
    env = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "5", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    asked, *killed = (start(toy_folder, 2, *DUMMY, "--enable-lora", env=env) for _ in range(3))
    os.kill(pids(asked.ready())[1], signal.SIGSTOP)
    for rank, server in enumerate(killed):
        os.kill(pids(server.ready())[rank], signal.SIGSTOP)
        server.process.kill()
    assert (
        "has stalled" in asked.post("/v1/load_lora_adapter", lora_name="a", lora_path=tensors.adapter(tmp_path, 1)).text
    )
    assert asked.exit_status() == 1
    for server in asked, *killed:
        assert_all_end(server)


def test_ranks_start_in_a_clusters_job_of_one_task(start, toy_folder):
    job = {"SLURM_JOBID": "5", "SLURM_NODELIST": "localhost", "SLURM_TASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": "2"}
    assert len(pids(start(toy_folder, 2, *DUMMY, env=job).ready())) == 2


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_stalls_before_it_joins_fails_the_start(start, toy_folder, tmp_path, rank):
    script = tmp_path / "stall.sh"
    script.write_text(f'[ "$OMPI_COMM_WORLD_RANK" = {rank} ] && exec sleep 600\nexec "$@"\n')
    env = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "0.2", "OMPI_MCA_orte_fork_agent": f"/bin/sh {script}"}
    server = start(toy_folder, 2, *DUMMY, env=env)
    assert server.exit_status() == 1
    server.logged("has stalled")


def test_ranks_that_are_lost_during_a_drain_make_the_exit_a_failure(start, toy_folder):
    server = start(toy_folder, 2, *DUMMY, "--shutdown-timeout", 600).ready()
    body = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=body) as response:
        lines = response.iter_lines()
        next(lines)
        server.process.terminate()
        server.logged("taking no new requests")
        os.kill(pids(server)[1], signal.SIGKILL)
        assert any("one has died" in line for line in lines)
    assert server.exit_status() == 1
    assert_all_end(server)


def test_an_update_keeps_a_draft_model_of_the_same_shape(start, tmp_path):
    old, draft, new = (tensors.weights(toy.write(tmp_path / name), seed) for seed, name in enumerate("abc"))
    config = json.dumps({"model": str(draft), "num_speculative_tokens": 2})
    server = start(old, 2, "--served-model-name", "toy", "--speculative-config", config, "--enable-sleep-mode").ready()
    server.answer("/update_weights", weight_dir=new)
    expected = answers(server, "toy")
    Path(draft, "model.safetensors").unlink()
    for route in "/sleep?level=2", "/wake_up":
        assert server.post(route).status_code == 200
    assert answers(server, "toy") == expected


def test_the_users_own_mpirun(start, toy_folder):
    server, plain = start(toy_folder, 2, *DUMMY, under=MPIRUN.split() + OWN_HOST), start(toy_folder, 1, *DUMMY)
    assert answers(server.ready(), str(toy_folder)) == answers(plain.ready(), str(toy_folder))
    assert re.findall(r"process \d+ on (\w+)", server.log) == ["node0", "node1"]
    os.kill(pids(server)[0], signal.SIGTERM)
    assert server.exit_status() == 0, server.log


@pytest.mark.parametrize(
    ("device", "ranks", "logged"),
    [
        pytest.param("wgpu:0", 2, "device_config=wgpu", marks=pytest.mark.lavapipe),
        pytest.param("cuda:0", 2, "cuda:0 .*joined through the host", marks=pytest.mark.cuda),
        pytest.param("cuda", 2, "cuda:1 .*joined by NCCL", marks=pytest.mark.cuda),
        pytest.param("cuda", 3, "cuda:2 .*joined by NCCL", marks=pytest.mark.cuda),
    ],
)
def test_ranks_on_gpus_have_the_bits_of_one(start, tmp_path, device, ranks, logged):
    """One model has a layer of experts and a dense one, since each start tests the GPU's kernels."""
    flags = [*with_an_adapter(tmp_path, MIXED), "--device", device, "--max-model-len", 64, "--max-logprobs", 40]
    flags += ["--num-gpu-blocks-override", 64]
    model = toy.write(tmp_path / "model", **MIXED)
    whole, split = (start(model, count, *flags) for count in (1, ranks))
    usual = {"prompt": list(range(9)), "max_tokens": 6, "ignore_eos": True, "logprobs": 2, "return_token_ids": True}
    seeded = {"temperature": 1, "seed": 1, "n": 2, "top_p": 0.9, "frequency_penalty": 1, "prompt_logprobs": 1}
    # The host lists this many alternatives.
    on_the_host = {"temperature": 1, "seed": 2, "allowed_token_ids": list(range(50)), "logprobs": 40}

    def choices(server):
        server.ready().http.timeout = 600
        asked = [("toy", {}), ("a", {}), ("a", seeded), ("toy", on_the_host), ("toy", {"guided_regex": "[a-f]{9}"})]
        return [server.answer(model=name, **usual | fields)["choices"] for name, fields in asked]

    expected, found = at_once([lambda: choices(whole), lambda: choices(split)])
    assert found == expected
    assert expected[0] != expected[1]
    split.logged(logged)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["nemotron-h", "deepseek-v3", "gemma4-e"])
def test_newer_blocks_on_ranks_with_nccl_have_the_bits_of_one(start, name):
    """They have a state, experts without gates, latent attention, and an embedding that follows a gather."""
    flags = ["--device", "cuda", "--skip-tokenizer-init", "--max-model-len", 64, "--num-gpu-blocks-override", 256]
    whole, split = (start(ROOT / "crates/engine/tests/fixtures" / name, count, *flags) for count in (1, 2))

    def choices(server):
        server.ready().http.timeout = 600
        return server.answer(**SCORED, max_tokens=4, ignore_eos=True, return_token_ids=True)["choices"]

    expected, found = at_once([lambda: choices(whole), lambda: choices(split)])
    assert found == expected
    split.logged("joined by NCCL")


def test_what_cannot_start_says_why(start, toy_folder):
    failures = {
        "3 is more than the model's 2 heads": start(toy_folder, 3, *DUMMY),
        "mpirun started 2 processes; use -n 4": start(toy_folder, 4, *DUMMY, under=MPIRUN.split()),
        "install Open MPI": start(toy_folder, 2, *DUMMY, under=["env", "PATH=/nowhere"]),
    }
    for cause, server in failures.items():
        assert (server.exit_status(), cause in server.log) == (1, True), server.log


def test_an_mpirun_that_cannot_be_confined_needs_a_flag(start, toy_folder):
    # It holds only within the test's own namespaces.
    no_namespaces = ["sh", "-c", 'echo 0 >/proc/sys/user/max_net_namespaces && exec "$0" "$@"']
    refused = start(toy_folder, 2, *DUMMY, under=no_namespaces)
    assert refused.exit_status() == 1 and "--allow-unconfined-mpirun" in refused.log
    allowed = start(toy_folder, 2, *DUMMY, "--allow-unconfined-mpirun", under=no_namespaces).ready()
    assert allowed.ids() and allowed.logged("mpirun listens on every address")


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma4-dense"])
def test_images_give_the_bits_of_one_process(start, name):
    messages = imaging.chat(["Compare ", "tall", " with ", "small"])
    servers = [start(imaging.FOLDER / name, ranks, "--max-model-len", 1024) for ranks in (1, 2)]
    alone, divided = (
        server.ready().choice("/v1/chat/completions", messages=messages, logprobs=True) for server in servers
    )
    assert alone == divided
