"""A short run of `benchmarks/soak.py`."""

import subprocess
import sys
from pathlib import Path

from harness import BINARY, environment

SOAK = Path(__file__).parents[1] / "benchmarks/soak.py"


def test_every_answer_under_mixed_traffic_equals_its_quiet_twin():
    command, env = [sys.executable, SOAK, "tiny", "--requests", "1500"], environment({"TOKENMILL_BINARY": str(BINARY)})
    ended = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert ended.returncode == 0 and "equal to its twin" in ended.stdout, ended.stdout + ended.stderr
