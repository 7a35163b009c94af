"""The dashboard and the alerts in `examples/monitoring`, in a real Prometheus that scrapes a real server."""

import json
import re
import shutil
import socket
from contextlib import ExitStack

import httpx
import pytest

import tensors
from harness import COMPLETIONS, ROOT, Server, at_once, until

pytestmark = pytest.mark.prometheus

EXAMPLES = ROOT / "examples/monitoring"
PROGRAM = shutil.which("prometheus") or ROOT / "target/prometheus/bin/prometheus"


@pytest.fixture
def watch(tmp_path):
    """Starts Prometheus on the example's files, with their minutes made seconds. Gives a function that queries it."""

    def start(server):
        config = (EXAMPLES / "prometheus.yml").read_text().replace(":8000", f":{server.port}").replace("15s", "200ms")
        (tmp_path / "prometheus.yml").write_text(config)
        rules = re.sub(r"for: \d+m", "for: 400ms", (EXAMPLES / "alerts.yml").read_text())
        # No first token is that slow here, or faster than this.
        (tmp_path / "alerts.yml").write_text(re.sub(r"\[(\d+)m]", r"[\1s]", rules).replace(") > 20", ") > 0.000001"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
        prometheus = stack.enter_context(Server(*flags, f"--web.listen-address={address}", command=[PROGRAM]))
        prometheus.logged("ready to receive web requests")
        http = stack.enter_context(httpx.Client(base_url=f"http://{address}", trust_env=False))
        return lambda query: http.get("/api/v1/query", params={"query": query}).json()["data"]["result"]

    with ExitStack() as stack:
        yield start


def test_every_panel_has_figures_and_a_sound_server_no_alert(serve, watch):
    server = serve()
    query = watch(server)
    panels = json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]

    def are_drawn():
        server.text()
        results = [query(text.replace("$model", "toy").replace("$__rate_interval", "5s")) for text in queries]
        return all(found and all(series["value"][1] != "NaN" for series in found) for found in results)

    until(are_drawn)
    assert query('ALERTS{alertname!="TokenmillSlowFirstToken"}') == []


def test_every_alert_fires_on_its_fault(launch, toy_folder, watch, tmp_path):
    flags = "--load-format dummy --threads 1 --port 0 --num-gpu-blocks-override 20 --max-model-len 300"
    overflowing = tensors.adapter(tmp_path / "adapter", 1, lora_alpha=1e38)
    models = ["--with-model", toy_folder, "--served-model-name", "toy", "--lora-modules", f"bad={overflowing}"]
    models += ["--max-num-queued-reqs", 4, "--with-model", tmp_path, "--served-model-name", "missing"]
    server = launch("serve", *flags.split(), *models, env={"VLLM_SERVER_DEV_MODE": "1"}).ready()
    server.text(model="toy")
    query = watch(server)
    fired = set()

    def fires(name, provoke=lambda: None):
        until(lambda: (provoke(), query(f'ALERTS{{alertname="Tokenmill{name}",alertstate="firing"}}'))[1])
        fired.add(f"Tokenmill{name}")

    def crowd():
        at_once(
            [lambda: server.post(COMPLETIONS, model="toy", max_tokens=200, ignore_eos=True, temperature=1, n=2)] * 12
        )

    fires("ModelFailed")
    fires("RequestsFail", lambda: server.post(COMPLETIONS, model="bad"))
    for name in ["Overloaded", "CacheTooSmall", "SlowFirstToken"]:
        fires(name, crowd)
    server.answer("/pause?model=toy")
    with server.send(model="toy").sock:
        fires("Stalled")
    server.process.kill()
    fires("Down")
    assert fired == set(re.findall(r"alert: (\w+)", (EXAMPLES / "alerts.yml").read_text()))
