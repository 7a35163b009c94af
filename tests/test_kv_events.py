"""`--kv-events-config`, read with pyzmq."""

import json
from contextlib import ExitStack
from itertools import count

import pytest

import imaging
import tensors
from harness import CHAT, PATIENCE, until

pytestmark = pytest.mark.telemetry

END = (-1).to_bytes(8, signed=True)


@pytest.fixture
def open_socket():
    import zmq

    def start(kind):
        socket = stack.enter_context(context.socket(getattr(zmq, kind)))
        socket.linger, socket.rcvtimeo = 0, 1000 * PATIENCE
        return socket

    with zmq.Context() as context, ExitStack() as stack:
        yield start


@pytest.fixture
def settings(tmp_path):
    def flags(**more):
        usual = {
            "enable_kv_cache_events": True,
            "endpoint": f"ipc://{tmp_path}/live",
            "replay_endpoint": f"ipc://{tmp_path}/replay",
        }
        return "--kv-events-config", json.dumps(usual | more)

    return flags


@pytest.fixture
def replayed(open_socket, tmp_path):
    """The batches from a number on, by their numbers."""
    import msgpack

    def batches(first=0, suffix=""):
        socket, found = open_socket("DEALER"), {}
        socket.connect(f"ipc://{tmp_path}/replay{suffix}")
        socket.send_multipart([b"", first.to_bytes(8)])
        while (frames := socket.recv_multipart())[2] != END:
            found[int.from_bytes(frames[2])] = msgpack.unpackb(frames[3])
        return found

    return batches


def events_of(batches, kind):
    return [event for _, events, _ in batches.values() for event in events if event["type"] == kind]


def first_message(server, socket):
    """A subscriber misses what comes before it has joined."""
    for token in count():
        server.answer(prompt=[token % 256, token // 256] * 9, max_tokens=1)
        if socket.poll(20):
            return socket.recv_multipart()


def test_a_subscriber_knows_what_the_cache_holds(serve, settings, open_socket, replayed, tmp_path):
    import msgpack

    flags = ["--num-gpu-blocks-override", 12, "--max-model-len", 150, "--enable-prompt-tokens-details"]
    server = serve(*settings(topic="kv@a@toy"), *flags, env={"VLLM_SERVER_DEV_MODE": "1"})
    socket = open_socket("SUB")
    socket.subscribe("kv@")
    socket.connect(f"ipc://{tmp_path}/live")
    topic, number, payload = first_message(server, socket)
    assert topic == b"kv@a@toy" and replayed()[int.from_bytes(number)] == msgpack.unpackb(payload)

    def held():
        """The tokens up to the end of each block, once the server has published all."""
        marker = [next(markers)] * 17
        server.answer(prompt=marker, max_tokens=1)
        until(lambda: any(event["token_ids"] == marker[:16] for event in events_of(replayed(), "BlockStored")))
        prefixes, present = {None: ()}, set()
        for event in (event for _, events, _ in replayed().values() for event in events):
            if event["type"] == "BlockStored":
                tokens = prefixes[event["parent_block_hash"]]
                for at, block in enumerate(event["block_hashes"]):
                    assert block not in present and (event["block_size"], event["medium"]) == (16, "GPU")
                    prefixes[block] = tokens = (*tokens, *event["token_ids"][16 * at : 16 * at + 16])
                    present.add(block)
            else:
                assert present >= set(event.get("block_hashes", []))
                present -= set(event.get("block_hashes", present))
        return {prefixes[block] for block in present}

    markers, hits = count(200), []
    for step in range(30):
        if step == 20:
            server.answer("/reset_prefix_cache")
        prompt, known = [100 + step * step % 4] * (20 + step * 37 % 110), held()
        predicted = max(end for end in range(0, len(prompt), 16) if end == 0 or tuple(prompt[:end]) in known)
        hits.append(server.answer(prompt=prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"])
        assert hits[-1] == predicted
    assert len(set(hits)) > 3 and events_of(replayed(), "BlockRemoved")
    assert list(replayed(5)) == list(range(5, len(replayed())))


def test_events_say_what_else_a_block_depends_on(serve, launch, settings, replayed, tmp_path):
    adapter = ["--lora-modules", f"a={tensors.adapter(tmp_path / 'a', 1)}"]
    server = serve(*settings(buffer_steps=1), *adapter, "-dp", 2, env={"VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0"})
    for token in 1, 2:
        server.answer(
            model="a", prompt=[token] * 40, max_tokens=1, cache_salt="s", headers={"X-data-parallel-rank": "1"}
        )
    ((_, (event,), rank),) = until(
        lambda: (found := replayed(suffix="_dp1")) and 2 in next(iter(found.values()))[1][0]["token_ids"] and found
    ).values()
    assert (rank, event["lora_name"], event["extra_keys"]) == (1, "a", [["a", "s"], ["a"]])
    assert [len(block) for block in event["block_hashes"]] == [32, 32]
    server.process.kill()
    server.exit_status()

    server = launch("serve", imaging.FOLDER / "gemma4-e", "--port", 0, *settings()).ready()
    server.answer(CHAT, messages=imaging.chat(["small"]), max_tokens=1)
    events = until(lambda: events_of(replayed(), "BlockStored"))
    assert {event.get("kv_cache_spec_sliding_window") for event in events} == {None, 24}
    ((name, offset),), ((same, next_offset),) = events[0]["extra_keys"][:2]
    assert (len(name), same, next_offset) == (64, name, offset - 16)


def test_it_connects_to_a_subscriber_that_comes_and_goes(serve, settings, open_socket):
    socket = open_socket("SUB")
    endpoint = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
    socket.close()
    server = serve(*settings(endpoint=endpoint), "--num-gpu-blocks-override", 4, "--max-model-len", 40)
    for _ in range(2):
        assert server.ids()
        socket = open_socket("SUB")
        socket.subscribe("")
        socket.bind(endpoint)
        assert len(first_message(server, socket)) == 3
        socket.close()
