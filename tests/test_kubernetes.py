"""The example manifest, and the gauges that inference gateways read."""

import copy
import time
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

import toy
from harness import SMOL, until

DEPLOYMENT, SERVICE = yaml.safe_load_all((Path(__file__).parents[1] / "examples/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def test_the_manifest_fits_the_schema():
    for resource in DEPLOYMENT, SERVICE:
        kubernetes_validate.validate(resource, "1.34", strict=True)
    misspelt = copy.deepcopy(DEPLOYMENT)
    misspelt["spec"]["template"]["spec"]["containers"][0]["livenessProbe"]["timeout"] = 1
    with pytest.raises(kubernetes_validate.ValidationError, match="timeout"):
        kubernetes_validate.validate(misspelt, "1.34", strict=True)


def test_the_pod_answers_its_probes_and_drains_in_time(serve):
    model, *flags = CONTAINER["args"]
    assert model == SMOL
    server = serve(*flags)
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert server.http.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
    server.process.terminate()
    drain = int(server.logged(r"giving running ones (\d+)s")[1])
    assert CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"] + drain < POD["terminationGracePeriodSeconds"]
    assert server.exit_status() == 0


def test_a_gateway_finds_its_gauges(serve):
    server, began = serve("--max-num-seqs", 1, "--enable-lora", "--max-loras", 1), time.time()
    connections = [server.send(**toy.ENDLESS) for _ in range(3)]
    server.wait_for(running=1, waiting=2)
    for name in "gpu_cache_usage_perc", "kv_cache_usage_perc":
        assert 0 < until(lambda name=name: server.metric(name)) < 1
    (cache,) = [sample.labels for sample in server.samples() if sample.name == "vllm:cache_config_info"]
    assert int(cache["block_size"]) * int(cache["num_gpu_blocks"]) == int(cache["kv_cache_size_tokens"])
    adapters = {"max_lora": "1", "running_lora_adapters": "", "waiting_lora_adapters": ""}
    assert server.metric("lora_requests_info", **adapters) >= int(began)
    for connection in connections:
        connection.close()
