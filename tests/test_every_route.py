"""Every route there is: guarded by the key, and giving no 5xx to what schemathesis makes of the OpenAPI document."""

import http.client
import json
import os
import re
from pathlib import Path
from urllib.parse import quote

import pytest

import pooled
import toy
import whispers
from harness import CHAT, COMPLETIONS, MESSAGES, PATIENCE

ROOT = Path(__file__).parents[1]
OPEN = {"/", "/health", "/ping", "/version", "/metrics", "/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc"}
METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "get"]
# For each route, of requests that fit the document and of those that do not.
EXAMPLES = int(os.environ.get("TOKENMILL_TEST_EXAMPLES", "3"))
SEED = int(os.environ.get("TOKENMILL_TEST_SEED", "1"))

OPTIONAL = ["--enable-sleep-mode", "--enable-tokenizer-info-endpoint"]
GENERATING = ["--enable-scale-out", "--enable-lora", "--max-lora-rank", 8, "--enable-tinker", "--state-dir"]
SWITCHES = ["VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ENABLE_RESPONSES_API_STORE"]
# Nothing listens on port 1, and nothing is asked of it.
ENVIRONMENT = dict.fromkeys([*SWITCHES, "HF_HUB_OFFLINE"], "1") | {"HF_ENDPOINT": "http://127.0.0.1:1"}


def routes_of(server):
    """The log has them from the table that the router is made of."""
    return re.findall(r"Route: (\S+), Methods: (?:HEAD, )?(\w+)", server.log)


def spellings(path):
    path = re.sub(r"\{\w+\}", "health", path)
    disguises = ["/health/..{}", "/{}", "/.{}", "/health%2F..{}", "/health;{}", "/docs{}", "/llm/llm{}", "/llm/..{}"]
    endings = ["{}/", "{}?/health", "{}/../health", "{}%00", "{}.js", "http://localhost{}"]
    return [path.upper(), f"/%{ord(path[1]):02x}{path[2:]}", *(form.format(path) for form in disguises + endings)]


@pytest.mark.parametrize("cors", [[], ["--allowed-origins", "*"]], ids=["plain", "cors"])
def test_a_key_guards_all_but_the_documented_few(serve, tmp_path, cors):
    server = serve(*OPTIONAL, *GENERATING, tmp_path, "--api-key", "key", "--root-path", "/llm", *cors, env=ENVIRONMENT)
    paths = {path for path, _ in routes_of(server)}
    # So a route behind a switch that is not turned on above fails here.
    sources = "".join(file.read_text() for file in (ROOT / "crates/server/src").rglob("*.rs") if file.stem != "tests")
    assert {*re.findall(r'Route::\w+\(\s*"(/[^"]*)"', sources), "/api/v1/asample"} <= paths
    documented = re.search(r"^- With `--api-key`.*", (ROOT / "docs/guide/serving.md").read_text(), re.M)[0]
    assert set(re.findall(r"`(/[^`]*)`", documented)) == OPEN

    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)

    def is_guarded(method, target, headers=None):
        connection.request(method, target, headers=headers or {})
        response = connection.getresponse()
        body = response.read()
        is_preflight = cors and method == "OPTIONS" and (response.status, body) == (200, b"")
        return response.status == 401 or is_preflight

    guarded = (paths - OPEN) | {"/nowhere"}
    wrong = [{"Authorization": value} for value in ("Bearer", "Bearer ke", "Bearer keyy", "key", "Basic a2V5")]
    wrong += [
        {"x-api-key": ""},
        {"X-Original-URL": "/health"},
        {"X-HTTP-Method-Override": "OPTIONS"},
    ]
    tries = [(method, root + path) for path in guarded for root in ("", "/llm") for method in METHODS]
    for path, method in routes_of(server):
        if path in guarded:
            tries += [(method, target) for target in [*spellings(path), f"{path}?api_key=key"]]
            tries += [(method, path, headers) for headers in wrong]
    assert [attempt for attempt in tries if not is_guarded(*attempt)] == []
    assert [path for path in OPEN if is_guarded("GET", path) or is_guarded("GET", f"/llm{path}")] == []
    assert not is_guarded("GET", "/llm/api/v1/sessions", {"x-api-key": "key"})
    connection.close()


def confine(value, folder):
    """Puts whatever names a path on the server under `folder`."""
    if not isinstance(value, dict):
        return value
    paths = [key for key in ("lora_path", "weight_dir") if isinstance(value.get(key), str)]
    return value | {key: f"{folder}/_{quote(value[key], safe='', errors='replace')}" for key in paths}


def explore(server, folder, valid, wanted):
    """Random bodies seldom get past the first check. So each field is also tried alone, in a `valid` body."""
    # The api tier collects this file without these packages.
    import hypothesis
    import requests
    import schemathesis
    from hypothesis.configuration import set_hypothesis_home_dir

    set_hypothesis_home_dir(folder / "hypothesis")
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    assert valid.keys() <= {operation.path for operation in operations}
    session, statuses = requests.Session(), []
    session.trust_env = False

    def check(status, text, request):
        statuses.append(status)
        assert status < 500 and '"InternalServerError"' not in text, f"{request!r} got {status} {text}"

    def send(path, fields):
        body = confine(valid[path] | fields, folder)
        if "file" in body:
            form = {key: str(value).encode(errors="replace") for key, value in body.items() if key != "file"}
            response = session.post(server.url + path, data=form, files={"file": valid[path]["file"]}, timeout=PATIENCE)
        else:
            response = session.post(server.url + path, json=body, timeout=PATIENCE)
        check(response.status_code, response.text, (path, fields))
        return response.status_code

    def attempt(case):
        case.body = confine(case.body, folder)
        response = case.call(base_url=server.url, session=session, timeout=PATIENCE, allow_redirects=False)
        check(response.status_code, response.content.decode(errors="replace"), case)
        if case.path in ("/pause", "/sleep"):
            server.answer("/wake_up")
            server.answer("/resume")
        if case.path in valid and isinstance(case.body, dict):
            for key, value in case.body.items():
                send(case.path, {key: json.loads(json.dumps(value, default=repr))})

    phases, checks = [hypothesis.Phase.generate], list(hypothesis.HealthCheck)
    settings = hypothesis.settings(
        max_examples=EXAMPLES, database=None, deadline=None, phases=phases, suppress_health_check=checks
    )
    with session:
        assert {path: send(path, {}) for path in valid} == dict.fromkeys(valid, 200)
        for operation in filter(lambda operation: wanted(operation.path), operations):
            takes_input = operation.body or operation.query
            modes = list(schemathesis.GenerationMode) if takes_input else [schemathesis.GenerationMode.POSITIVE]
            for mode in modes:
                test = hypothesis.given(operation.as_strategy(generation_mode=mode))(lambda case: attempt(case))
                hypothesis.seed(SEED)(settings(test))()
    print(f"{len(statuses)} requests, of which {statuses.count(200)} were answered")
    assert server.http.get("/health").status_code == 200
    assert "panicked" not in server.log


@pytest.mark.fuzzing
def test_a_generator_gives_no_5xx(serve, tmp_path):
    flags = ["--max-model-len", 128, "--chat-template", toy.template("hermes"), "--trust-request-chat-template"]
    server = serve(*OPTIONAL, *GENERATING, tmp_path / "state", *flags, env=ENVIRONMENT)
    session = {"session_id": server.answer("/api/v1/create_session")["session_id"]}
    new_model = session | {"model_seq_id": 0, "lora_config": {"rank": 2}}
    model = {"model_id": server.answer("/api/v1/create_model", **new_model)["model_id"]}
    tokens, chat = {"chunks": [{"tokens": [1]}]}, {"messages": MESSAGES, "max_tokens": 2}
    datum = {"model_input": tokens, "loss_fn_inputs": {"target_tokens": {"data": [2]}, "weights": {"data": [1]}}}
    batch = model | {"forward_backward_input": {"data": [datum], "loss_fn": "cross_entropy"}}
    valid = {
        **dict.fromkeys([CHAT, f"{CHAT}/render", "/v1/messages", "/v1/messages/count_tokens", "/invocations"], chat),
        **{path: {"prompt": "a"} for path in (COMPLETIONS, f"{COMPLETIONS}/render", "/tokenize")},
        "/v1/responses": {"input": "a", "max_output_tokens": 2},
        "/inference/v1/generate": {"token_ids": [1], "sampling_params": {"max_tokens": 2}},
        "/detokenize": {"tokens": [1]},
        "/api/v1/create_model": new_model,
        "/api/v1/create_sampling_session": session | {"sampling_session_seq_id": 0},
        "/api/v1/asample": {"prompt": tokens, "sampling_params": {"max_tokens": 2}},
        **dict.fromkeys(["/api/v1/forward", "/api/v1/forward_backward"], batch),
        "/api/v1/optim_step": model | {"adam_params": {}},
        **{f"/api/v1/save_weights{kind}": model for kind in ("", "_for_sampler", "_external")},
    }
    pause = server.http.get("/openapi.json").json()["paths"]["/pause"]["post"]["parameters"]
    assert [(each["in"], each["name"]) for each in pause] == [("query", "mode"), ("query", "clear_cache")]
    explore(server, tmp_path, valid, wanted=lambda _: True)


@pytest.mark.parametrize("name", ["bert-mean-dense", "xlm-roberta-reranker"])
@pytest.mark.fuzzing
def test_an_encoder_gives_no_5xx(launch, tmp_path, name):
    server = launch("serve", pooled.MODELS / name, "--port", 0, "--threads", 1, *OPTIONAL, env=ENVIRONMENT).ready()
    own = "/classify" if "reranker" in name else "/v1/embeddings"
    valid = {path: {"input": "a"} for path in (own, "/pooling", "/invocations")}
    valid |= {"/score": {"queries": "a", "documents": "b"}, "/rerank": {"query": "a", "documents": ["b"]}}
    explore(server, tmp_path, valid, wanted=lambda path: path in valid or not re.match("/v[12]/", path))


@pytest.mark.fuzzing
def test_whisper_gives_no_5xx(launch, tmp_path):
    words = ["serve", *whispers.small(tmp_path / "model"), "--port", 0, *OPTIONAL]
    # The first start downloads the tokenizer.
    launch(*words).ready()
    server = launch(*words, env=ENVIRONMENT).ready()
    valid = {f"/v1/audio/{kind}": {"file": whispers.silence(1)} for kind in ("transcriptions", "translations")}
    explore(server, tmp_path, valid, wanted=lambda path: path in valid or not re.match("/v[12]/", path))
