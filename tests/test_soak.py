"""A short run of `benchmarks/soak.py`."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness import BINARY, environment

pytestmark = pytest.mark.soak

SOAK = Path(__file__).parents[1] / "benchmarks/soak.py"


def soak(binary, requests, model="tiny"):
    command = [sys.executable, SOAK, model, "--requests", str(requests)]
    env = environment({"TOKENMILL_BINARY": str(binary)})
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("model", ["tiny", "recurrent", "images"])
def test_every_answer_under_mixed_traffic_equals_its_quiet_twin(model):
    ended = soak(BINARY, 1500, model)
    assert ended.returncode == 0 and "equal to its twin" in ended.stdout, ended.stdout + ended.stderr


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [("--dtype=float32", "differs from its twin"), ("--max-num-queued-reqs=23", "only 23 of its 24 places")],
)
def test_a_server_that_is_slightly_off_fails(tmp_path, flag, complaint):
    wrapper = tmp_path / "tokenmill"
    wrapper.write_text(f'#!/bin/sh\ncase "$*" in *--spec-method*) set -- "$@" {flag};; esac\nexec "{BINARY}" "$@"\n')
    wrapper.chmod(0o755)
    ended = soak(wrapper, 1)
    assert ended.returncode == 1 and complaint in ended.stderr, ended.stderr
