"""The real Tinker SDK, on loopback only."""

import fcntl
import json
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import tinker
from tinker import types

import tensors
import toy
from harness import SMOL, run, until
from training import PROMPT, STEP, learn, lesson, logprobs, sample, text


@pytest.fixture
def start(serve, tmp_path):
    return lambda *flags: serve("--enable-tinker", "--state-dir", tmp_path / "state", *flags)


@pytest.mark.models
def test_the_trainer_has_the_samplers_logprobs_bit_for_bit(launch, connect, tmp_path):
    server = launch("serve", SMOL, "--port", 0, "--enable-tinker", env={"XDG_STATE_HOME": str(tmp_path)}).ready()
    with connect(server) as service:
        trainer = service.create_lora_training_client(SMOL, rank=8, seed=1).result()
        before = logprobs(trainer)
        trainer.forward_backward([lesson()], "cross_entropy")
        trainer.optim_step(types.AdamParams(learning_rate=1e-3))
        assert sum(logprobs(trainer)) > sum(before)
        result = sample(trainer.save_weights_and_get_sampling_client().result(), 3, {"include_prompt_logprobs": True})
        assert len({tuple(sequence.tokens) for sequence in result.sequences}) == 3
        for sequence in result.sequences:
            assert logprobs(trainer, lesson(PROMPT + sequence.tokens)) == result.prompt_logprobs[1:] + sequence.logprobs


HYBRID = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32, "full_attention_interval": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 1}
FAMILIES = {
    "qwen3.5": {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"} | HYBRID | EXPERTS,
    "gpt-oss": {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"} | EXPERTS,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_stacked_experts_learn_and_are_sampled_from_a_checkpoint_with_the_same_bits(serve, connect, tmp_path, family):
    model = toy.write(tmp_path / "model", **FAMILIES[family])
    with connect(serve("--enable-tinker", "--state-dir", tmp_path / "state", model=model)) as service:
        trainer = service.create_lora_training_client("toy", rank=4, seed=1).result()
        assert learn(trainer) > learn(trainer)
        path = trainer.save_weights_for_sampler("a").result().path
        sampler = service.create_sampling_client(model_path=path).result()
        result = sample(sampler, 1, {"include_prompt_logprobs": True})
        sequence = result.sequences[0]
        assert logprobs(trainer, lesson(PROMPT + sequence.tokens)) == result.prompt_logprobs[1:] + sequence.logprobs
        resumed = service.create_training_client_from_state(trainer.save_state("b").result().path).result()
        assert logprobs(resumed) == logprobs(trainer)


def test_a_model_that_cannot_be_trained_stops_the_start(tmp_path):
    model = toy.write(tmp_path / "model", architectures=["Olmo2ForCausalLM"], model_type="olmo2")
    flags = ["--served-model-name", "toy", "--load-format", "dummy", "--port", 0, "--state-dir", tmp_path / "state"]
    failed = run("serve", model, *flags, "--enable-tinker")
    assert failed.returncode == 1
    assert "cannot train `toy`" in failed.stderr and "does not support a norm across heads" in failed.stderr


def test_sampling_options(start, connect):
    server = start()
    with connect(server) as service:
        sampler = service.create_sampling_client(base_model="toy").result()
        asked = {"include_prompt_logprobs": True, "topk_prompt_logprobs": 3}
        first, again = sample(sampler, 2, asked, temperature=0), sample(sampler, 1, asked, temperature=0)
        greedy = server.ids(prompt=PROMPT, max_tokens=8, ignore_eos=True)
        assert [(each.tokens, each.stop_reason) for each in first.sequences] == [(greedy, "length")] * 2
        assert (first.prompt_cache_hit_tokens, again.prompt_cache_hit_tokens) == (0, 16)
        assert first.prompt_logprobs == again.prompt_logprobs == sampler.compute_logprobs(text(PROMPT)).result()
        assert [row and len(row) for row in first.topk_prompt_logprobs] == [None] + [3] * (len(PROMPT) - 1)
        tail = sample(sampler, 1, {"include_prompt_logprobs": True, "prompt_logprobs_last_n": 2})
        assert tail.prompt_logprobs == [None] * (len(PROMPT) - 2) + first.prompt_logprobs[-2:]

        stopped = sample(sampler, temperature=0, stop=[greedy[0]]).sequences[0]
        assert (stopped.tokens, stopped.stop_reason) == (greedy[:1], "stop")
        with pytest.raises(tinker.RequestFailedError, match="top_p must be"):
            sample(sampler, top_p=2)


def test_a_sampler_keeps_its_weights_while_it_waits_on_disk(start, connect, tmp_path):
    def spilled():
        return len(list((tmp_path / "state/spilled").glob("*/*/adapter_model.safetensors")))

    with connect(start()) as service:
        trainer = service.create_lora_training_client("toy", rank=4, seed=1).result()
        samplers, scores, losses = [], [], []
        for _ in range(12):
            losses.append(learn(trainer))
            samplers.append(trainer.save_weights_and_get_sampling_client().result())
            scores.append(logprobs(trainer))
        assert losses[-1] < 0.8 * losses[0]
        assert spilled() == 4
        assert [sampler.compute_logprobs(text(PROMPT)).result()[1:] for sampler in samplers] == scores
    until(lambda: spilled() == 0)


@pytest.mark.parametrize(
    ("loss", "config", "term"),
    [
        ("importance_sampling", None, lambda p: -2 * math.e),
        ("ppo", None, lambda p: -2 * 1.2),
        ("ppo", {"clip_high_threshold": 1.5}, lambda p: -2 * 1.5),
        ("cispo", {"clip_high_threshold": 2.0}, lambda p: -2 * 2.0 * p),
    ],
)
def test_losses_are_sums(start, connect, loss, config, term):
    with connect(start()) as service:
        trainer = service.create_lora_training_client("toy", seed=1).result()
        now = logprobs(trainer)
        datum = lesson(logprobs=[p - 1 for p in now], advantages=[2.0] * len(now))
        result = trainer.forward_backward([datum, datum], loss, config).result()
        assert result.metrics["loss:sum"] == pytest.approx(2 * sum(map(term, now)), rel=1e-5)
        if loss != "cross_entropy":
            masked = lesson(logprobs=now, advantages=[2.0] * len(now), weights=[0.0] * len(now))
            with pytest.raises(tinker.RequestFailedError, match="reads no weights"):
                trainer.forward_backward([masked], loss, config).result()


def test_a_large_batch_is_taken_or_refused_whole(start, connect):
    short = lesson(PROMPT[:2])
    with connect(start()) as service:
        large, single = (service.create_lora_training_client("toy", rank=2, seed=1).result() for _ in range(2))
        with pytest.raises(tinker.RequestFailedError, match="in example 1100"):
            large.forward_backward([short] * 1100 + [lesson(weights=[1.0])], "cross_entropy").result()
        gradients = large.forward_backward([short] * 1100, "cross_entropy")
        norm = large.optim_step(STEP).result().metrics["grad_norm"]
        single.forward_backward([short], "cross_entropy")
        assert norm == pytest.approx(1100 * single.optim_step(STEP).result().metrics["grad_norm"], rel=1e-3)
        assert len(gradients.result().loss_fn_outputs) == 1100


def test_a_malformed_batch_is_refused_and_changes_nothing(start, connect):
    ones = [1.0] * (len(PROMPT) - 1)
    cases = [
        (lesson(weights=ones[1:]), "cross_entropy", "in `weights`: its shape"),
        (lesson(weights=[math.nan, *ones[1:]]), "cross_entropy", "finite|NaN"),
        (lesson([*PROMPT, toy.VOCABULARY]), "cross_entropy", "vocabulary"),
        (lesson([*PROMPT, -1]), "cross_entropy", "-1 is not a valid id"),
        (lesson(), "ppo", "advantages|logprobs"),
        (lesson(), "dro", "`dro` is not supported"),
    ]
    with connect(start()) as service:
        troubled, clean = (service.create_lora_training_client("toy", seed=1).result() for _ in range(2))
        for datum, loss, cause in cases:
            with pytest.raises(tinker.RequestFailedError, match=cause):
                troubled.forward_backward([lesson(), datum], loss).result()
        with pytest.raises(tinker.RequestFailedError, match=r"`clip_high_threshold` in loss_fn_config must be a"):
            troubled.forward_backward([lesson()], "ppo", {"clip_high_threshold": "1.3"}).result()
        assert (learn(troubled), logprobs(troubled)) == (learn(clean), logprobs(clean))
        with pytest.raises(tinker.BadRequestError, match="has the base model `toy`"):
            service.create_lora_training_client("another", seed=1).result()


def test_a_run_resumes_bit_for_bit_after_a_kill_during_saves(start, connect):
    server = start()
    with connect(server) as service:
        trainer = service.create_lora_training_client("toy", rank=64, seed=1).result()
        learn(trainer)
        path = trainer.save_state("good").result().path
        expected = [learn(trainer), learn(trainer), logprobs(trainer)]
        rewritten = trainer.save_state("rewritten").result().path
        for _ in range(200):
            server.answer("/api/v1/save_weights", model_id=trainer.model_id, path="rewritten", overwrite=True)
    server.process.kill()
    server.exit_status()

    with connect(start()) as service:
        resumed = service.create_training_client_from_state_with_optimizer(path).result()
        assert [learn(resumed), learn(resumed), logprobs(resumed)] == expected
        assert logprobs(service.create_training_client_from_state(rewritten).result()) == expected[-1]
        forgetful = service.create_training_client_from_state(path).result()
        assert learn(forgetful) == expected[0] and learn(forgetful) != expected[1]


def test_checkpoints_are_listed_served_exported_and_deleted(start, serve, connect, tmp_path):
    server = start()
    with connect(server) as service:
        trainer, rest = (
            service.create_lora_training_client("toy", rank=4, seed=1).result(),
            tinker.RestClient(base_url=server.url),
        )
        learn(trainer)
        paths = [trainer.save_state("..").result().path, trainer.save_weights_for_sampler("é 1").result().path]
        for name in ["../../out", "", "x" * 300]:
            with pytest.raises(tinker.RequestFailedError, match="a checkpoint's name"):
                trainer.save_state(name).result()
        with pytest.raises(tinker.RequestFailedError, match="exists"):
            trainer.save_state("..").result()
        assert [path.name for path in tmp_path.iterdir()] == ["state"]
        assert [each.tinker_path for each in rest.list_checkpoints(trainer.model_id).result().checkpoints] == paths
        assert rest.get_training_run(trainer.model_id).result().lora_rank == 4
        assert len(rest.list_training_runs().result().training_runs) == 1
        sampler = service.create_sampling_client(model_path=paths[1]).result()
        assert sampler.compute_logprobs(text(PROMPT)).result()[1:] == logprobs(trainer)

        exported = trainer.save_weights_external("final").result().path
        folder = tmp_path / "peft"
        folder.mkdir()
        for file, url in rest.get_external_weights_urls(exported).result().urls.items():
            (folder / file).write_bytes(httpx.get(url, trust_env=False).raise_for_status().content)
        elsewhere = serve("--enable-lora", "--lora-modules", f"tuned={folder}")
        scored = elsewhere.choice(model="tuned", prompt=PROMPT, max_tokens=0, echo=True, logprobs=0)
        assert scored["logprobs"]["token_logprobs"][1:] == logprobs(trainer)

        rest.delete_checkpoint_from_tinker_path(exported).result()
        assert len(rest.list_user_checkpoints().result().checkpoints) == 2


def call(server, route, **fields):
    return server.answer(f"/api/v1/{route}", **fields)


def result_of(server, route, **fields):
    return call(server, "retrieve_future", request_id=call(server, route, **fields)["request_id"])


def test_older_clients_json_and_retries(start):
    server = start()
    session = call(server, "create_session")["session_id"]
    model = result_of(server, "create_model", session_id=session, model_seq_id=0, lora_config={"rank": 2})["model_id"]
    prompt = {"chunks": [{"type": "encoded_text", "tokens": [1, 2]}, {"tokens": [3]}]}
    inputs = {
        "target_tokens": {"data": [2, 9, 3, 9, 4, 9], "dtype": "int64", "shape": [3, 2]},
        "weights": {"data": [1.0], "shape": [3, 2], "sparse_crow_indices": [0, 0, 1, 1], "sparse_col_indices": [0]},
    }
    batch = {"data": [{"model_input": prompt, "loss_fn_inputs": inputs}], "loss_fn": "cross_entropy"}

    def norm_after(number, attempts):
        step = call(server, "optim_step", model_id=model, seq_id=number + 1, adam_params={"learning_rate": 0})
        for _ in range(attempts):
            result_of(server, "forward_backward", model_id=model, seq_id=number, forward_backward_input=batch)
        return call(server, "retrieve_future", request_id=step["request_id"])["metrics"]["grad_norm"]

    assert norm_after(1, attempts=1) == norm_after(3, attempts=3) > 0
    forward = result_of(server, "forward", model_id=model, seq_id=5, forward_input=batch)
    scores = forward["loss_fn_outputs"][0]["logprobs"]
    assert scores["shape"] == [3, 2] and forward["metrics"]["loss:sum"] == pytest.approx(-scores["data"][2])

    sampler = result_of(server, "save_weights_for_sampler", model_id=model, seq_id=6, sampling_session_seq_id=0)
    asked = {"prompt": prompt, "sampling_params": {"max_tokens": 20, "stop": []}, "prompt_logprobs": True}
    first, retry = (result_of(server, "asample", **sampler, seq_id=0, **asked) for _ in range(2))
    assert first == retry and server.metric("generation_tokens_total") == 20
    assert first["prompt_logprobs"] == [None, scores["data"][0], scores["data"][2]]
    assert result_of(server, "asample", base_model="toy", **asked)["prompt_logprobs"] == first["prompt_logprobs"]

    path = result_of(server, "save_weights", model_id=model, seq_id=7, path="old")["path"]
    assert result_of(server, "load_weights", model_id=model, seq_id=8, path=path)["path"] == path
    assert result_of(server, "unload_model", model_id=model)["model_id"] == model
    assert server.post("/api/v1/get_info", model_id=model).status_code == 404


def test_an_abandoned_session_expires_with_its_work_and_a_checkpoint_at_its_time(start):
    server = start("--tinker-session-timeout", 4)
    session = call(server, "create_session")["session_id"]
    model = result_of(server, "create_model", session_id=session, model_seq_id=0, lora_config={"rank": 2})["model_id"]
    for name, ttl in [("brief", 0), ("kept", None)]:
        result_of(server, "save_weights", model_id=model, path=name, ttl_seconds=ttl)
    sampler = call(server, "create_sampling_session", session_id=session, sampling_session_seq_id=0)
    call(server, "asample", **sampler, seq_id=0, prompt={"chunks": [{"tokens": [1]}]}, sampling_params={"stop": []})
    server.logged("session .* has expired")
    until(lambda: server.metric("request_success_total", finished_reason="abort") == 1)
    assert server.post("/api/v1/session_heartbeat", session_id=session).status_code == 410
    listed = json.loads(server.http.get("/api/v1/checkpoints").text)["checkpoints"]
    assert [each["checkpoint_id"] for each in listed] == ["weights/kept"]


def test_a_checkpoint_with_damaged_notes_is_kept_and_can_be_given_new_ones(start, tmp_path):
    server = start()
    session = call(server, "create_session")["session_id"]
    model = result_of(server, "create_model", session_id=session, model_seq_id=0, lora_config={"rank": 2})["model_id"]
    result_of(server, "save_weights", model_id=model, path="a", ttl_seconds=9999)
    (notes,) = (tmp_path / "state").rglob("tinker.json")
    notes.write_text("{")

    def expiries():
        return [each["expires_at"] for each in server.http.get("/api/v1/checkpoints").json()["checkpoints"]]

    assert expiries() == [None]
    server.logged("WARNING .*Cannot read the expiry")
    server.http.put(f"/api/v1/training_runs/{model}/checkpoints/weights/a/ttl", json={"ttl_seconds": 9999})
    assert [bool(expiry) for expiry in expiries()] == [True]


def new_model(server, rank=2):
    session = call(server, "create_session")["session_id"]
    return result_of(server, "create_model", session_id=session, model_seq_id=0, lora_config={"rank": rank})["model_id"]


def batch_of(count, length):
    inputs = {"target_tokens": {"data": [1] * length}, "weights": {"data": [1.0] * length}}
    datum = {"model_input": {"chunks": [{"tokens": [2] * length}]}, "loss_fn_inputs": inputs}
    return {"forward_backward_input": {"data": [datum] * count, "loss_fn": "cross_entropy"}}


def saved_in(state):
    return sorted(path.name for path in state.glob("checkpoints/*/*/*"))


@contextmanager
def locked(folder):
    """A save in this folder waits meanwhile, as it does for another server's."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def test_sigterm_finishes_accepted_saves_that_nobody_polls(start, connect, tmp_path):
    server, state = start(), tmp_path / "state"
    model = new_model(server)
    first = result_of(server, "save_weights", model_id=model, seq_id=1, path="first")["path"]
    with locked(next(state.glob("checkpoints/*/weights"))):
        call(server, "save_weights", model_id=model, seq_id=2, path="second")
        call(server, "forward_backward", model_id=model, seq_id=3, **batch_of(1, 8))
        call(server, "optim_step", model_id=model, seq_id=4, adam_params={"learning_rate": 0.01})
        call(server, "save_weights", model_id=model, seq_id=5, path="third", user_metadata={"step": "1"})
        call(server, "save_weights", model_id=model, seq_id=7, path="stranded")
        server.process.terminate()
        server.logged("finishing 3 accepted saves")
    assert server.exit_status() == 0 and saved_in(state) == ["first", "second", "third"]
    server.logged("ERROR .*/stranded was not saved: its request was out of order")

    server = start()
    with connect(server) as service:
        paths = [first.replace("first", name) for name in saved_in(state)]
        scores = [logprobs(service.create_training_client_from_state_with_optimizer(path).result()) for path in paths]
    assert scores[0] == scores[1] != scores[2]
    assert server.http.get("/api/v1/checkpoints").json()["checkpoints"][-1]["user_metadata"] == {"step": "1"}


def test_a_save_outlasts_the_shutdown_timeout_and_is_named_if_a_second_signal_ends_it(start, tmp_path):
    server = start("--shutdown-timeout", 0)
    model = new_model(server)
    result_of(server, "save_weights", model_id=model, path="first")
    with locked(next(tmp_path.glob("state/checkpoints/*/weights"))):
        call(server, "save_weights", model_id=model, path="late")
        server.process.terminate()
        server.logged("finishing 1 accepted saves")
        server.process.terminate()
        server.exit_status()
    server.logged("ERROR .*/late was not saved before the server stopped")


def test_a_checkpoint_is_never_without_its_expiry_and_metadata(start, tmp_path):
    server = start()
    model = new_model(server)
    asked = {"model_id": model, "path": "a", "overwrite": True, "ttl_seconds": 9999, "user_metadata": {"by": "me"}}
    result_of(server, "save_weights", **asked)
    (folder,) = tmp_path.glob("state/checkpoints/*/weights/a")
    last = [call(server, "save_weights", **asked) for _ in range(100)][-1]
    with ThreadPoolExecutor(1) as pool:
        ended = pool.submit(call, server, "retrieve_future", request_id=last["request_id"])
        while not ended.done():
            # A reader holds this lock, and gets it right after each swap.
            with locked(folder.parent):
                notes = json.loads((folder / "tinker.json").read_text())
            assert notes["expires_at"] and notes["user_metadata"] == {"by": "me"}
    assert ended.result()["path"].endswith("/a")


def test_what_a_killed_save_left_goes_at_the_next_start_and_a_running_saves_files_stay(start, tmp_path):
    server, state = start(), tmp_path / "state"
    for model in [new_model(server), new_model(server)]:
        result_of(server, "save_weights", model_id=model, path="kept")
    killed, running = (shutil.copytree(path, path.with_name(".saving")) for path in [*state.glob("checkpoints/*/*/*")])
    with locked(running.parent):
        start()
    assert (killed.exists(), running.exists(), saved_in(state)) == (False, True, [".saving", "kept", "kept"])


def test_a_step_behind_a_failed_batch_fails_too(start, connect):
    with connect(start()) as service:
        troubled, clean = (service.create_lora_training_client("toy", seed=1).result() for _ in range(2))
        assert learn(troubled) == learn(clean)
        troubled.forward_backward([lesson()], "cross_entropy")
        failed = troubled.forward_backward([lesson(weights=[1.0])], "cross_entropy")
        with pytest.raises(tinker.RequestFailedError, match="forward_backward before this step failed"):
            troubled.optim_step(STEP).result()
        with pytest.raises(tinker.RequestFailedError, match="its shape"):
            failed.result()
        assert (learn(troubled), logprobs(troubled)) == (learn(clean), logprobs(clean))


def test_only_what_a_server_left_is_cleared_away(start, tmp_path):
    for name in ("server-old", "mine"):
        (tmp_path / "state/spilled" / name).mkdir(parents=True)
    start()
    assert [(tmp_path / "state/spilled" / name).exists() for name in ("server-old", "mine")] == [False, True]


def test_a_checkpoint_of_another_model_or_a_damaged_one_is_refused(start, serve, tmp_path):
    server, state = start("--max-lora-rank", 2), tmp_path / "state"
    new = {"session_id": call(server, "create_session")["session_id"], "model_seq_id": 0}
    assert "above --max-lora-rank" in server.post("/api/v1/create_model", **new, lora_config={"rank": 3}).text
    model = result_of(server, "create_model", **new, lora_config={"rank": 2})["model_id"]
    path = result_of(server, "save_weights", model_id=model, path="first")["path"]

    twin = serve("--enable-tinker", "--state-dir", state, model=toy.write(tmp_path / "twin"))
    session = call(twin, "create_session")["session_id"]

    def sampler(number, **fields):
        asked = {"session_id": session, "sampling_session_seq_id": number, "model_path": path} | fields
        return twin.post("/api/v1/create_sampling_session", **asked)

    assert "was trained on" in twin.post("/api/v1/load_weights", session_id=session, model_seq_id=0, path=path).text
    assert "was trained on" in sampler(0).text
    assert sampler(1, base_model="toy").status_code == 200
    (weights,) = state.glob("checkpoints/*/weights/first/adapter_model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\1")
    assert "adapter_model.safetensors" in sampler(2, base_model="toy").json()["error"]["message"]


def test_it_is_off_by_default_and_needs_a_folder_that_it_can_write(serve, toy_folder):
    assert serve().post("/api/v1/create_session").status_code == 404
    flags = ["--load-format", "dummy", "--port", 0, "--enable-tinker", "--state-dir", toy_folder / "config.json"]
    failed = run("serve", toy_folder, *flags)
    assert failed.returncode == 1 and "--state-dir" in failed.stderr


def test_a_checkpoint_is_not_put_on_other_weights_of_the_same_name(serve, tmp_path):
    def start(seed):
        model = tensors.weights(toy.write(tmp_path / "model"), seed)
        return serve("--load-format", "auto", "--enable-tinker", "--state-dir", tmp_path / "state", model=model)

    first = start(1)
    path = result_of(first, "save_weights", model_id=new_model(first), path="a")["path"]
    same = start(1)
    assert "error" not in result_of(same, "load_weights", model_id=new_model(same), path=path)
    other = start(2)
    assert "other weights of" in result_of(other, "load_weights", model_id=new_model(other), path=path)["error"]


def test_a_checkpoint_belongs_to_the_weights_of_the_latest_update(serve, tmp_path):
    def start(seed):
        model = tensors.weights(toy.write(tmp_path / "model"), seed)
        (tmp_path / "model/generation_config.json").write_text(json.dumps({"temperature": seed}))
        flags = ["--load-format", "auto", "--enable-tinker", "--state-dir", tmp_path / "state"]
        return serve(*flags, model=model, env={"VLLM_SERVER_DEV_MODE": "1"})

    def loads(server, path):
        return "error" not in result_of(server, "load_weights", model_id=new_model(server), path=path)

    server = start(1)
    before = result_of(server, "save_weights", model_id=new_model(server), path="a")["path"]
    server.answer("/update_weights", weight_dir=tensors.weights(tmp_path / "update", 2))
    tensors.weights(tmp_path / "update", 3)
    after = result_of(server, "save_weights", model_id=new_model(server), path="b")["path"]
    assert [loads(server, before), loads(server, after)] == [False, True]
    assert [loads(start(1), after), loads(start(2), after)] == [False, True]
