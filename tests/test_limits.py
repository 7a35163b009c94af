"""Each limit in docs/reference/limits.md, passed by a server that has little memory."""

import http.client
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest

import toy
import whispers
from harness import BINARY, CHAT, COMPLETIONS, Server, at_once, until

# It counts what is mapped, and so every stack too.
CAPPED = ("prlimit", f"--data={2 << 30}", "--core=0")
JSON = {"Content-Type": "application/json"}
SAMPLED = {"temperature": 1, "max_tokens": 1}
ENDLESS_LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = '{% set n = namespace(s="x") %}{% for i in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}'
RECURSION = "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}"
FLOOD = '{% set line = "x" * 99999 %}{% for i in range(99999) %}{{ line }}{% endfor %}'
# The model's own template does whichever of these the first message names.
MISBEHAVIOURS = {"loop": ENDLESS_LOOP, "double": DOUBLING, "recurse": RECURSION, "flood": FLOOD}
TEMPLATE = (
    "{% if tools %}{% endif %}"
    + toy.TEMPLATE
    + "".join(
        f'{{% if messages[0].content == "{name}" %}}{source}{{% endif %}}' for name, source in MISBEHAVIOURS.items()
    )
)


@pytest.fixture(scope="module")
def capped_server(tmp_path_factory, toy_folder):
    flags = ["--load-format", "dummy", "--threads", 1, "--port", 0, "--kv-cache-memory-bytes", "64M"]
    flags += ["--max-model-len", "64k", "--max-logprobs", -1, "--enable-scale-out", "--tool-call-parser", "qwen3_coder"]
    flags += ["--chat-template", TEMPLATE, "--trust-request-chat-template"]
    flags += ["--enable-tinker", "--state-dir", tmp_path_factory.mktemp("state")]
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with Server("serve", toy_folder, *flags, env=env, command=(*CAPPED, BINARY)) as server:
        server.usual = server.ready().ids()
        yield server


@pytest.fixture
def capped(capped_server):
    """It must answer as usual after every test."""
    yield capped_server
    assert capped_server.ids() == capped_server.usual


def listed(item, count):
    return b"[%b%b]" % ((item + b",") * (count - 1), item)


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


def strict_tool(names, definitions, strict=True):
    each = {"$ref": "#/$defs/a"} if definitions else {"type": "integer"}
    parameters = {"properties": dict.fromkeys(names, each), "$defs": definitions}
    return {"type": "function", "function": {"name": "f", "strict": strict, "parameters": parameters}}


def chain(length, link):
    """A schema of definitions that each refer to the next."""
    links = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "integer"}}, "$ref": "#/$defs/d0"}


def call_with(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def assert_refused(response, status, limit):
    """The refusal names the limit, and the docs have the number that it gives."""
    assert response.status_code == status, response.text[:300]
    assert re.search(limit, response.json()["error"]["message"]), response.text[:300]
    table = (Path(__file__).parents[1] / "docs/reference/limits.md").read_text()
    assert set(re.findall(r"\d+(?: MiB)?", limit)) <= set(re.findall(r"\d+(?: MiB)?", table.replace(",", "")))


def test_the_cap_binds():
    taken = [subprocess.run([*CAPPED, sys.executable, "-c", f"bytes({size} << 30)"], check=False) for size in (1, 2)]
    assert [process.returncode for process in taken] == [0, 1]


BODIES = {
    "bytes": (lambda: b" " * (2**26 + 1), 413, "64 MiB"),
    "depth": (lambda: b"[" * 2**20, 400, "127 levels"),
    "numbers": (lambda: b'{"x":%b}' % listed(b"0", 30_000_000), 400, "1048576 values"),
    "ids": (lambda: b'{"prompt":%b}' % listed(b"0", 30_000_000), 400, "8388608 token ids"),
    "objects": (lambda: b'{"prompt":%b}' % listed(b'{"":0}', 9_000_000), 400, "262144 objects"),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_body_past_a_limit_is_not_parsed(capped, name):
    make, status, limit = BODIES[name]
    body = make()
    for route in (COMPLETIONS, "/api/v1/sessions/any/finish"):
        assert_refused(capped.http.post(route, content=body, headers=JSON), status, limit)


def test_large_bodies_do_not_add_up(capped):
    # Each takes 300 MB once it is parsed.
    body = b'{"max_tokens":1,"truncate_prompt_tokens":1,"prompt":%b}' % listed(b"0", 2**22)
    responses = at_once([lambda: capped.http.post(COMPLETIONS, content=body, headers=JSON, timeout=600)] * 8)
    assert [response.status_code for response in responses] == [200] * 8


def test_as_many_ids_as_a_body_may_have_fit(capped):
    body = b'{"max_tokens":1,"truncate_prompt_tokens":1,"prompt":%b}' % listed(b"0", 2**23)
    assert capped.http.post(COMPLETIONS, content=body, headers=JSON).status_code == 200


TINY_VALUES = "[" + "0," * 600_000 + "0]"
# A slow machine uses up its processor time before it has taken the memory.
MEMORY_OR_TIME = "512 MiB of memory|5 seconds of processor time"
WORDS = [f"word{at}" for at in range(400)]
REQUESTS = {
    "n": (COMPLETIONS, SAMPLED | {"n": 2**62}, "from 1 to 16384"),
    "prompts": (COMPLETIONS, {"prompt": ["a"] * 1025}, "1024 prompts"),
    "prompts x n": (COMPLETIONS, SAMPLED | {"prompt": ["a"] * 1024, "n": 16384}, "16384 choices"),
    "n x length": (COMPLETIONS, SAMPLED | {"prompt": [1] * 60_000, "n": 16384}, "67108864 prompt tokens"),
    "prompts x ids": (COMPLETIONS, {"prompt": ["a"] * 1024, "stop_token_ids": [1] * 10**6}, "33554432 ids"),
    "stop strings": (COMPLETIONS, {"stop": ["a"] * 65}, "64 strings"),
    "stop bytes": (COMPLETIONS, {"stop": "a" * 1025}, "1024 bytes"),
    "bad words": (COMPLETIONS, {"bad_words": ["a"] * 1025}, "1024 entries"),
    "bad word bytes": (COMPLETIONS, {"bad_words": ["a" * 1025]}, "1024 bytes"),
    "request id": (COMPLETIONS, {"request_id": "a" * 1025}, "1024 bytes"),
    "logprobs": (COMPLETIONS, {"logprobs": toy.VOCABULARY + 1}, "--max-logprobs"),
    "n x scores": (
        COMPLETIONS,
        SAMPLED | {"prompt": [1] * 1000, "n": 16384, "echo": True, "logprobs": 20},
        "16777216 tokens and logprobs",
    ),
    "streamed scores": (
        CHAT,
        said("a" * 60_000) | {"prompt_logprobs": -1, "stream": True},
        "16777216 tokens.*--max-reply-tokens",
    ),
    "n x length x logprobs": (
        COMPLETIONS,
        {"temperature": 1, "n": 256, "max_tokens": 60_000, "ignore_eos": True, "logprobs": -1},
        "16777216 tokens and logprobs that are not streamed",
    ),
    "n x echo": (
        CHAT,
        SAMPLED
        | said("a " * 10**5)
        | {"add_generation_prompt": False, "truncate_prompt_tokens": 1}
        | {"echo": True, "n": 16384},
        "268435456 bytes",
    ),
    "prompts x rendered": (
        "/v1/completions/render",
        {"prompt": ["a"] * 1024, "stream_options": {"x": [0] * 10**5}},
        "268435456 bytes",
    ),
    "unbroken text": ("/tokenize", {"prompt": "a" * 30_000_000}, "2 MiB without the end of a word"),
    "values in arguments": (CHAT, {"messages": [call_with(TINY_VALUES)] * 2}, "1048576 values"),
    "values in a quoted schema": (COMPLETIONS, {"guided_json": TINY_VALUES * 2}, "1048576 values"),
    "grammar bytes": (COMPLETIONS, {"guided_regex": "a" * 2**20}, "1048576"),
    "grammar x n": (COMPLETIONS, SAMPLED | {"guided_choice": WORDS, "n": 16384}, "32 MiB"),
    "parameters x definitions": (CHAT, {"tools": [strict_tool(WORDS, {"a": {"const": "a" * 10**7}})]}, "1048576 bytes"),
    "loose tools x n": (
        CHAT,
        SAMPLED | {"tools": [strict_tool(WORDS, {}, strict=False)], "tool_choice": "required", "n": 16384},
        "32 MiB",
    ),
    "triggers": (
        COMPLETIONS,
        {"structural_tag": {"triggers": ["<"] * 1025, "structures": [{"begin": "<", "schema": {}, "end": ">"}]}},
        "1024 triggers",
    ),
    "doubling references": (
        COMPLETIONS,
        {"guided_json": chain(40, lambda next: {"allOf": [{"properties": {"a": next, "b": next}}] * 2})},
        "too large",
    ),
    "grammar memory": (COMPLETIONS, {"guided_regex": r"\w" * 200_000}, MEMORY_OR_TIME),
    "a grammar's schema": (COMPLETIONS, {"guided_grammar": f'start: %json {{"const": {-(2**63)}}}'}, "given up"),
    "the model's loop": (CHAT, said("loop"), "4000000 to 50000000"),
    "the model's doubling": (CHAT, said("double"), "4000000 to 50000000"),
    "the model's recursion": (CHAT, said("recurse"), "recursion limit"),
    "the model's output": (CHAT, said("flood"), "128 MiB"),
    "a request's loop": (CHAT, {"chat_template": ENDLESS_LOOP}, "4000000 to 50000000"),
    "a request's memory": (CHAT, said("a" * 10**5) | {"chat_template": DOUBLING}, MEMORY_OR_TIME),
    "a request's cycle": (CHAT, {"chat_template": "{% set n = namespace() %}{% set n.n = n %}{{ n ~ 1 }}"}, "stack"),
    "a request's syntax": (CHAT, {"chat_template": "{{ a" + ".a" * 500_000 + " }}"}, "stack"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_past_a_limit_is_refused(capped, name):
    route, fields, limit = REQUESTS[name]
    assert_refused(capped.post(route, **fields), 400, limit)


def test_what_lies_within_the_limits_is_answered(capped):
    nested = json.loads("[" * 124 + "]" * 124)
    own = {"chat_template": toy.TEMPLATE, "chat_template_kwargs": {"a": {"b": nested}}}
    assert capped.ids(CHAT, **own) == capped.ids(CHAT)
    assert capped.text(guided_choice=WORDS, max_tokens=20) in WORDS
    text = "Tide and rope, 水。\n" * 500_000
    assert bytes(capped.tokenize(text)) == text.encode()


def test_replies_as_long_as_may_be_fit_beside_each_other(capped):
    """Each has over 16 million logprobs, and their clients read only the start."""
    repeated = SAMPLED | {"prompt": [1] * 1000, "n": 790, "prompt_logprobs": 20}
    generated = {"temperature": 1, "n": 2048, "max_tokens": 25, "ignore_eos": True, "logprobs": -1}
    with ExitStack() as stack:
        for fields in (repeated, repeated, generated):
            response = stack.enter_context(closing(capped.send(**fields))).getresponse()
            assert (response.status, len(response.read(2**20))) == (200, 2**20)
        assert capped.ids() == capped.usual


def test_a_body_that_waits_for_its_model_leaves_room_for_others(serve):
    server, body = serve("--enable-sleep-mode"), {"prompt": [0] * 2**23, "truncate_prompt_tokens": 1}
    server.answer("/sleep")
    with closing(server.send(**body)) as waiting:
        until(lambda: server.http.get("/model_states").json()["models"][0]["waiting_requests"])
        assert server.answer("/detokenize", tokens=[97] * 20_000)["prompt"] == "a" * 20_000
        server.answer("/wake_up")
        assert waiting.getresponse().status == 200


def test_a_sandbox_that_was_killed_is_replaced(capped):
    assert at_once([lambda: capped.ids(CHAT, chat_template=toy.TEMPLATE)] * 12) == [capped.ids(CHAT)] * 12
    children = psutil.Process(capped.process.pid).children()
    assert children
    for child in children:
        child.kill()
    assert capped.ids(CHAT, chat_template=toy.TEMPLATE) == capped.ids(CHAT)


def test_a_models_own_template_cannot_overflow_the_servers_stack(serve):
    nesting = "{% set n = namespace(v=1) %}{% for i in range(99999) %}{% set n.v = [[[[n.v]]]] %}{% endfor %}{{ n.v }}"
    server = serve("--chat-template", toy.TEMPLATE + f'{{% if messages[0].content == "nest" %}}{nesting}{{% endif %}}')
    assert "the chat template failed" in server.refusal(CHAT, **said("nest"))["message"]
    assert server.ids(CHAT) == serve().ids(CHAT)


def test_what_needs_a_child_process_is_refused_when_none_can_start(serve):
    server = serve("--trust-request-chat-template")
    usual, process = server.ids(CHAT), psutil.Process(server.process.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    # The client's connection is open already, and no pipe can be made.
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    assert_refused(server.post(CHAT, chat_template=toy.TEMPLATE), 503, "cannot start one")
    process.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert server.ids(CHAT, chat_template=toy.TEMPLATE) == usual


def test_a_chat_of_very_many_short_messages_is_tokenised(smol):
    def count(messages):
        return smol.answer("/tokenize", messages=[{"role": "user", "content": "then"}] * messages)["count"]

    assert count(60_000) == count(1) + 59_999 * (count(2) - count(1))


def test_a_slow_grammar_is_given_up_and_an_outside_kill_is_not_held_against_it(capped):
    def killed_at_work():
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(capped.process.pid).children()
            return [child.kill() for child in children if child.num_threads() > 1]

    # A fifth as many patterns are too slow already, so no machine is too fast for this.
    schema = {"type": "object", "patternProperties": {f"^a{at}$": {} for at in range(20_000)}}
    with ThreadPoolExecutor() as pool:
        response = pool.submit(capped.post, COMPLETIONS, guided_json=schema)
        until(killed_at_work)
        assert_refused(response.result(), 400, "5 seconds")
    assert "SIGKILL" in capped.log


def test_the_oldest_stored_responses_go(capped):
    ids = [capped.answer("/v1/responses", input="a", max_output_tokens=1, user="a" * 2**23)["id"] for _ in range(8)]
    assert capped.http.get(f"/v1/responses/{ids[1]}").json()["id"] == ids[1]
    assert_refused(capped.http.get(f"/v1/responses/{ids[0]}"), 404, "64 MiB")


def test_futures_that_are_kept_are_bounded(capped):
    session = capped.answer("/api/v1/create_session")["session_id"]
    sampler = capped.answer("/api/v1/create_sampling_session", session_id=session, sampling_session_seq_id=0)

    def ask(tokens):
        params = {"temperature": 0, "max_tokens": tokens, "stop": []}
        fields = {"prompt": {"chunks": [{"tokens": [1]}]}, "sampling_params": params, "num_samples": 16384}
        return capped.post("/api/v1/asample", **sampler, **fields)

    failure = capped.answer("/api/v1/retrieve_future", request_id=ask(1025).json()["request_id"])
    assert "at most 16777216 tokens" in failure["error"]
    # All are taken before any has ended. Together they would hold 2.4 GB.
    capped.answer("/pause?mode=keep")
    futures = [ask(100).json()["request_id"] for _ in range(30)]
    capped.answer("/resume")
    until(lambda: capped.http.get("/load").json()["server_load"] == 0)
    assert_refused(ask(1), 429, "512 MiB")
    capped.answer("/api/v1/create_model", session_id=session, model_seq_id=0, lora_config={"rank": 1})
    for future in futures:
        capped.answer("/api/v1/cancel_future", request_id=future)
    assert ask(1).status_code == 200
    capped.answer(f"/api/v1/sessions/{session}/finish")


def test_a_batch_of_empty_examples_is_not_decoded(capped):
    headers = {"Content-Type": "application/x-protobuf"}
    response = capped.http.post("/api/v1/forward_backward", content=b"\x1a\x00" * 2**25, headers=headers)
    assert_refused(response, 400, "2097152 fields")


def test_a_flag_sets_the_limit_of_a_reply_and_streams_have_none(serve):
    server, fields = serve("--max-reply-tokens", 30), {"logprobs": 2, "ignore_eos": True}
    assert [server.post(COMPLETIONS, max_tokens=count, **fields).status_code for count in (10, 11)] == [200, 400]
    assert server.stream(max_tokens=11, **fields)


@pytest.mark.models
def test_a_small_file_of_much_sound_is_not_decoded(tmp_path):
    words = ["serve", *whispers.small(tmp_path), "--port", 0]
    with Server(*words, command=(*CAPPED, BINARY)) as server:
        # At 16 kHz it would take 830 MB.
        response = server.ready().http.post("/v1/audio/transcriptions", files={"file": whispers.silence(13_000)})
        assert_refused(response, 400, "600 seconds")


def test_sessions_are_bounded_but_for_the_shared_one(serve, tmp_path):
    server = serve("--enable-tinker", "--state-dir", tmp_path, "--disable-uvicorn-access-log")
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        for _ in range(4096):
            connection.request("POST", "/api/v1/create_session", b"{}", JSON)
            assert b"session_id" in connection.getresponse().read()
    assert_refused(server.post("/api/v1/create_session"), 503, "4096 sessions")
    server.answer("/api/v1/asample", prompt={"chunks": [{"tokens": [1]}]}, sampling_params={"max_tokens": 1})
