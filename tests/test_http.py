"""Keys, CORS, addresses, TLS and request ids."""

import http.client
import re
import ssl
import time

import httpx
import pytest
import trustme

from harness import COMPLETIONS, MESSAGES


def test_any_of_the_keys_lets_a_client_in(serve):
    server = serve("--api-key", "first-key", "second-key")
    assert server.post(COMPLETIONS).json() == {"error": "Unauthorized"}
    assert server.openai("first-key").models.list().data[0].id == "toy"
    assert server.anthropic("second-key").messages.count_tokens(model="toy", messages=MESSAGES).input_tokens > 0
    assert server.post(COMPLETIONS, headers={"Authorization": "bearer first-key"}).status_code == 200


def test_a_key_can_come_from_the_environment(serve):
    server = serve(env={"VLLM_API_KEY": "the-key"})
    statuses = [server.post(COMPLETIONS, headers={"x-api-key": key}).status_code for key in ("the-key", "the-ke")]
    assert statuses == [200, 401]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("VLLM_API_KEY", " ", "is empty"),
        ("VLLM_API_KEY", "caf\udce9", "is not UTF-8"),
        ("TOKENMILL_HOST", "", "is empty"),
    ],
)
def test_a_key_or_host_that_cannot_be_used_is_not_passed_over(launch, toy_folder, name, value, cause):
    server = launch("serve", toy_folder, "--port", 0, env={name: value})
    assert server.exit_status() == 1 and f"{name} {cause}" in server.log


def test_a_keyless_server_answers_only_to_its_own_names(serve):
    def statuses(server, *hosts):
        return [server.http.get("/v1/models", headers={"Host": host, "x-api-key": "key"}).status_code for host in hosts]

    assert (
        statuses(serve(), "localhost:1", "[::1]", "127.0.0.1", "rebound.test", "127.0.0.1.test")
        == [200] * 3 + [403] * 2
    )
    assert statuses(serve("--allowed-hosts", "proxy.test"), "Proxy.test:443", "localhost", "other.test") == [
        200,
        200,
        403,
    ]
    assert (
        statuses(serve("--allowed-hosts", "*"), "any.test") == statuses(serve("--api-key", "key"), "any.test") == [200]
    )


def test_another_sites_page_cannot_post_to_a_keyless_server(serve):
    server = serve("--enable-sleep-mode")
    for origin in ["https://theirs.test", "null", "http://127.0.0.1:1"]:
        refused = server.http.post("/sleep", content="x", headers={"Origin": origin, "Content-Type": "text/plain"})
        assert refused.status_code == 403 and "--allowed-origins" in refused.text
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert server.post(COMPLETIONS, headers={"Origin": server.url}).status_code == 200


def test_only_listed_origins_are_allowed(serve):
    def allowed(server, origin):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = server.http.options(COMPLETIONS, headers={"Origin": origin} | asks)
        actual = server.post(COMPLETIONS, headers={"Origin": origin})
        (answer,) = {response.headers.get("access-control-allow-origin") for response in (preflight, actual)}
        return answer

    ours, theirs = "https://ours.test", "https://theirs.test"
    listed = serve("--allowed-origins", f'["{ours.upper()}/"]', "--api-key", "key")
    assert (allowed(listed, ours), allowed(listed, theirs), allowed(serve(), ours)) == (ours, None, None)
    assert allowed(serve("--allowed-origins", "*"), theirs) == "*"
    assert allowed(serve("--allowed-origins", "*", "--allow-credentials"), theirs) == theirs


def test_the_root_path_may_be_left_on_or_taken_off(serve):
    server = serve("--root-path", "llm/")
    statuses = [server.http.get(path).status_code for path in ("/llm/v1/models", "/v1/models", "/llmv1/models")]
    assert statuses == [200, 200, 404]
    assert server.http.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
    server = serve("--root-path", "/v1")
    paths = ["/v1/models", "/v1/v1/models", "/v1/models/toy", "/v1/health", "/health"]
    assert [server.http.get(path).status_code for path in paths] == [200] * 5


def test_a_unix_socket_is_reused_after_a_crash_and_removed_at_exit(serve, tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    crashed = serve("--uds", path)
    crashed.process.kill()
    crashed.exit_status()
    server = serve("--uds", path)
    assert len(server.ids(max_tokens=1)) == 1
    server.process.terminate()
    assert (server.exit_status(), path.exists()) == (0, False)


@pytest.mark.parametrize(("demand", "admitted"), [(0, {"none", "ours", "other"}), (1, {"none", "ours"}), (2, {"ours"})])
def test_tls_and_client_certificates(serve, tmp_path, demand, admitted):
    authority = trustme.CA()
    own = authority.issue_cert("127.0.0.1")
    flags = ["--ssl-cert-reqs", demand]
    for name, pem in [
        ("certfile", own.cert_chain_pems[0]),
        ("keyfile", own.private_key_pem),
        ("ca-certs", authority.cert_pem),
    ]:
        pem.write_to_path(tmp_path / name)
        flags += [f"--ssl-{name}", tmp_path / name]
    server = serve(*flags)
    assert server.url.startswith("https://")

    def gets_in(issuer):
        context = ssl.create_default_context()
        authority.configure_trust(context)
        if issuer:
            issuer.issue_cert("client.test").configure_cert(context)
        try:
            return httpx.get(f"{server.url}/health", verify=context, trust_env=False).is_success
        except (httpx.TransportError, ssl.SSLError):
            return False

    issuers = {"none": None, "ours": authority, "other": trustme.CA()}
    assert {name for name, issuer in issuers.items() if gets_in(issuer)} == admitted


def test_request_ids(serve):
    server = serve("--enable-request-id-headers")
    named = server.post(COMPLETIONS, headers={"X-Request-Id": "header"}, request_id="body")
    assert (named.headers["x-request-id"], named.json()["id"]) == ("header", "cmpl-header")
    assert server.answer(request_id="body")["id"] == "cmpl-body"
    fresh = server.post(COMPLETIONS)
    assert re.fullmatch("[0-9a-f]{32} cmpl-[0-9a-f]{16}", f"{fresh.headers['x-request-id']} {fresh.json()['id']}")
    assert "x-request-id" not in serve().post(COMPLETIONS).headers


def test_a_body_that_no_route_reads_does_not_break_the_next_request(serve):
    connection = http.client.HTTPConnection("127.0.0.1", serve().port)
    for route, status in [("/ping", 200), ("/nowhere", 404), ("/ping", 200)]:
        connection.putrequest("POST", route)
        connection.putheader("Content-Length", "2")
        connection.endheaders()
        time.sleep(0.05)
        connection.send(b"{}")
        response = connection.getresponse()
        response.read()
        assert response.status == status
    connection.close()


def test_a_key_in_the_query_is_not_logged(serve):
    server = serve("--api-key", "s3cret")
    server.http.get("/v1/models?api_key=s3cret&a=b&key=s3cret")
    server.logged("GET /v1/models")
    assert "api_key=***&a=b&key=***" in server.log and "s3cret" not in server.log
    server = serve("--api-key", "s3cret+/ =")
    server.http.get("/v1/models", params={"key": "s3cret+/ ="})
    server.logged("GET /v1/models")
    assert "key=***" in server.log and "s3cret" not in server.log
