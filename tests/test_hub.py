"""What the environment says about reaching the Hub."""

import http.server
import socket
import threading

import pytest

import toy
from harness import PATIENCE


@pytest.fixture
def hub(tmp_path):
    """Has no models. Gives its environment, and the credentials of each request."""
    seen = []

    class Empty(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_error(404)

        do_HEAD = do_GET

    unset = dict.fromkeys(["http_proxy", "all_proxy", "no_proxy", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY"], "")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        yield unset | own | {"HF_HUB_OFFLINE": "0"}, seen
        server.shutdown()


@pytest.mark.parametrize(("disabled", "sent"), [("0", "Bearer saved"), ("1", None)])
def test_a_token_that_was_not_given_can_be_held_back(launch, hub, disabled, sent):
    env, seen = hub
    pull = launch("pull", "a/b", env=env | {"HF_TOKEN": "saved", "HF_HUB_DISABLE_IMPLICIT_TOKEN": disabled})
    assert pull.exit_status() == 1 and set(seen) == {sent}


def test_a_socks_proxy_is_not_bypassed(launch, hub):
    env, seen = hub
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.settimeout(PATIENCE)
        launch("pull", "a/b", env=env | {"ALL_PROXY": f"socks5://127.0.0.1:{proxy.getsockname()[1]}"})
        with proxy.accept()[0] as connection:
            assert (connection.recv(1), seen) == (b"\x05", [])


def test_an_endpoints_password_is_sent_and_never_shown(launch, hub):
    env, seen = hub
    endpoint = env["HF_ENDPOINT"].replace("://", "://ada:secret%40@")
    pull = launch("pull", "a/b", env=env | {"HF_ENDPOINT": endpoint, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert pull.exit_status() == 1 and set(seen) == {"Basic YWRhOnNlY3JldEA="}
    assert "is refused" in pull.log and "secret" not in pull.log


def test_pull_asks_for_adapters_too(launch, hub, toy_folder, tmp_path):
    flags = ["--load-format", "dummy", "--weight-cache-dir", tmp_path / "packed", "--lora-modules", "x=a/lora"]
    pull = launch("pull", toy_folder, *flags, env=hub[0])
    assert pull.exit_status() == 1 and "`a/lora`" in pull.log


def test_the_model_as_its_own_tokenizer_keeps_its_revision(launch, tmp_path):
    commit, snapshots = "c" * 40, tmp_path / "models--a--b/snapshots"
    snapshots.mkdir(parents=True)
    (toy.write(snapshots / commit) / "generation_config.json").write_text("{}")
    flags = ["--load-format", "dummy", "--port", 0, "--revision", commit, "--tokenizer", "a/b"]
    server = launch("serve", "a/b", *flags, env={"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    assert server.ready().tokenize("a") == [97]
