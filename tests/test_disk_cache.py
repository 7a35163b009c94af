"""`--kv-cache-dir`, as operators meet it. The engine's own tests cover the kinds of cache and of damage."""

import json
import shutil
import stat

import pytest

import imaging
import tensors
from harness import BINARY, CHAT, FULL_BINARY, ROOT, Server, at_once, failure, run, until

PROMPT = list(range(1, 201))
HIT = 192
DEV = {"VLLM_SERVER_DEV_MODE": "1"}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def start(serve, folder):
    return lambda *flags, **more: serve("--kv-cache-dir", folder, "--enable-prompt-tokens-details", *flags, **more)


def ask(server, route="/v1/completions", **fields):
    """The cached tokens, and the choices."""
    usual = {"prompt": PROMPT, "logprobs": 1} if route != CHAT else {"logprobs": True}
    answer = server.answer(route, **usual | fields)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["choices"]


def stop(server):
    server.process.terminate()
    assert server.exit_status() == 0


def blocks_in(folder):
    return list(folder.glob("*/*/*.kv0"))


def test_a_prompt_outlives_a_stop_and_a_park_and_is_counted(start, folder):
    first = start()
    cached, right = ask(first)
    stop(first)
    second = start("--standby-after", 0.1)
    assert (cached, ask(second)) == (0, (HIT, right))
    second.logged("fall asleep")
    assert ask(second) == (HIT, right)
    counts = [second.metric(f"external_prefix_cache_{name}_total") for name in ("queries", "hits")]
    sources = ["external_kv_transfer", "local_cache_hit", "local_compute"]
    counts += [second.metric("prompt_tokens_by_source_total", source=source) for source in sources]
    assert counts == [400, 2 * HIT, 2 * HIT, 0, 16]
    assert all(not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in [folder, *folder.rglob("*")])


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(serve, tmp_path):
    serve("--kv-cache-dir=~/kv", env={"HOME": str(tmp_path)})
    assert (tmp_path / "kv/tokenmill-kv").is_dir()


def test_a_reset_clears_it_unless_told_otherwise_and_a_pause_does_not(start):
    server = start(env=DEV)
    ask(server, kv_transfer_params={"do_remote_decode": True})
    for routes, cached in [
        (["/pause", "/resume"], HIT),
        (["/reset_prefix_cache?reset_external=false"], HIT),
        (["/reset_prefix_cache"], 0),
    ]:
        assert all(map(server.answer, routes))
        assert ask(server)[0] == cached


def test_a_reset_also_clears_what_earlier_weights_wrote(start, folder, tmp_path):
    server = start(env=DEV)
    for seed in 1, 2:
        ask(server, kv_transfer_params={"do_remote_decode": True})
        server.answer("/update_weights", weight_dir=tensors.weights(tmp_path / str(seed), seed))
    assert len({block.parent for block in blocks_in(folder)}) == 2
    server.answer("/reset_prefix_cache")
    until(lambda: not blocks_in(folder))


def test_adapters_and_images_are_known_by_their_content(start, launch, folder, tmp_path):
    def with_adapter(name, seed):
        server = start("--lora-modules", f"{name}={tensors.adapter(tmp_path / name, seed)}")
        return ask(server, model=name, kv_transfer_params={"do_remote_decode": True})

    first, other, renamed = with_adapter("a", 1), with_adapter("a", 2), with_adapter("b", 1)
    assert (first[0], other[0], renamed) == (0, 0, (HIT, first[1]))

    def with_image(colour):
        server = launch(
            "serve", imaging.FOLDER / "gemma3", "--port", 0, "--kv-cache-dir", folder, "--enable-prompt-tokens-details"
        ).ready()
        messages = imaging.chat([imaging.flat(colour), "What is there to see here?"])
        found = ask(server, CHAT, messages=messages, kv_transfer_params={"do_remote_decode": True})
        return *found, server.metric("mm_cache_hits_total")

    red, blue, again = map(with_image, ["red", "blue", "red"])
    assert (red[::2], blue[::2], again) == ((0, 0), (0, 0), (80, red[1], 1))


def test_batches_and_python_keep_their_prompts(start, folder, toy_folder, make_llm, tmp_path):
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": {"prompt": PROMPT}}))
    flags = ["--model", toy_folder, "--load-format", "dummy", "--kv-cache-dir", folder]
    assert run("run-batch", *flags, "-i", tmp_path / "in", "-o", "-").returncode == 0
    llm = make_llm(kv_cache_dir=folder)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in (PROMPT, PROMPT[::-1])], use_tqdm=False)
    assert [output.num_cached_tokens for output in outputs] == [HIT, 0]
    del llm
    assert ask(start(), prompt=PROMPT[::-1])[0] == HIT


def test_a_kill_while_writing_leaves_only_whole_blocks(start, serve, folder):
    prompt = [at % 251 for at in range(3000)]
    _, right = ask(serve("--enable-prompt-tokens-details"), prompt=prompt)
    for written in 1, 30, 90:
        server = start("--max-num-batched-tokens", 64)
        request = server.send(prompt=prompt)
        until(lambda: len(blocks_in(folder)) >= written)  # noqa: B023
        server.process.kill()
        server.exit_status()
        request.close()
    server = start()
    cached, found = ask(server, prompt=prompt)
    assert cached >= 90 * 16 and found == right and "WARNING" not in server.log


def test_it_keeps_to_its_size_and_loses_the_oldest_prompts_ends_first(start, folder):
    size, prompts = 1 << 20, [[first] * 400 for first in range(1, 9)]
    server = start("--kv-cache-disk-size", size)
    for prompt in prompts:
        # The first prompt is used all along, though only ever found in memory.
        for used in prompts[0], prompt:
            ask(server, prompt=used, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
            assert sum(path.stat().st_blocks * 512 for path in folder.glob("*/*/*")) <= size
    reader = start("--kv-transfer-config.kv_role", "kv_consumer")
    before = sorted(blocks_in(folder))
    first, *others = [ask(reader, prompt=prompt)[0] for prompt in prompts]
    assert first == others[-1] == 384 and others[0] == 0 and others == sorted(others)
    stop(reader)
    assert sorted(blocks_in(folder)) == before


def test_servers_share_it_while_it_is_deleted_under_them(start, serve, folder):
    prompts = [[first] * 300 for first in range(1, 13)]
    plain = serve("--enable-prompt-tokens-details")
    right = [ask(plain, prompt=prompt)[1] for prompt in prompts]
    servers = [start("--num-gpu-blocks-override", 40, "--max-model-len", 400) for _ in range(3)]

    def client(server, deletes):
        for prompt, choices in list(zip(prompts, right, strict=True)) * 3:
            assert ask(server, prompt=prompt)[1] == choices
            if deletes and prompt[0] % 5 == 0:
                shutil.rmtree(folder, ignore_errors=True)

    at_once([lambda server=server: client(server, server is servers[0]) for server in servers])
    ask(servers[0], kv_transfer_params={"do_remote_decode": True})
    assert ask(servers[1], kv_transfer_params={"do_remote_prefill": True})[0] == HIT


@pytest.mark.network
@pytest.mark.parametrize(
    ("mount", "cached"), [("mount -t tmpfs -o size=4k none {0}", 0), ("mount --bind -o ro {0} {0}", HIT)]
)
def test_a_full_or_read_only_disk_fails_no_request(start, folder, toy_folder, mount, cached):
    writer = start()
    right = ask(writer, kv_transfer_params={"do_remote_decode": True})[1]
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount.format(folder)} && exec "$0" "$@"', BINARY]
    flags = ["--load-format", "dummy", "--port", 0, "--kv-cache-dir", folder, "--enable-prompt-tokens-details"]
    with Server("serve", toy_folder, *flags, command=command) as server:
        assert ask(server.ready()) == (cached, right)
        for first in 1, 2:
            ask(server, prompt=[first] * 99, kv_transfer_params={"do_remote_decode": True})
        stop(server)
        assert server.log.count("takes no more blocks") == 1


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["llama3", "qwen3.5-moe"])
def test_cuda_stores_blocks_of_its_own(folder, name):
    def once(device):
        flags = ["--skip-tokenizer-init", "--port", 0, "--kv-cache-dir", folder, "--enable-prompt-tokens-details"]
        flags += ["--device", device, "--num-gpu-blocks-override", 256, "--max-model-len", 64]
        with Server("serve", ROOT / "crates/engine/tests/fixtures" / name, *flags, command=[FULL_BINARY]) as server:
            return ask(server.ready(), prompt=PROMPT[:36], max_tokens=3, kv_transfer_params={"do_remote_decode": True})

    on_cpu, cold, warm = map(once, ["cpu", "cuda", "cuda"])
    assert (on_cpu[0], cold[0], warm) == (0, 0, (32, cold[1]))


def test_what_cannot_be_done_is_refused_by_name(serve, toy_folder, folder, tmp_path):
    (tmp_path / "tokenmill-kv").mkdir()
    (tmp_path / "tokenmill-kv").chmod(0o777)
    for flags, cause in [
        (["--kv-cache-dir", tmp_path], "must belong to this user and have the mode 700"),
        (["--kv-cache-dir", toy_folder / "config.json"], "cannot use --kv-cache-dir"),
        (["--kv-cache-dir", folder, "--no-enable-prefix-caching"], "need prefix caching"),
        (["--kv-cache-disk-size", "1G"], "needs --kv-cache-dir"),
        (["--kv-transfer-config", '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'], "needs --kv-cache-dir"),
        (["--kv-cache-dir", folder, "--kv-transfer-config.kv_role", "both"], "kv_producer"),
        (["--kv-events-config.end_point", "a"], "unknown field `end_point`"),
    ]:
        assert cause in failure(toy_folder, "--load-format", "dummy", *flags)
    assert "--kv-cache-dir" in serve().refusal(kv_transfer_params={"do_remote_decode": True})["message"]
