"""The real Codex CLI and Claude Code, each with the settings of its guide."""

import json
import subprocess
import sys

import pytest

from agents import ANSWER
from harness import ROOT
from isolated import ISOLATED


@pytest.mark.agents
@pytest.mark.parametrize("agent", ["codex", "claude"])
def test_a_task_of_several_turns_is_done_from_the_cache(agent, tmp_path):
    command = [*ISOLATED, sys.executable, ROOT / "tests/agents.py", agent, tmp_path]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=400).stdout)
    assert (result["status"], result["output"].strip(), result["refusals"]) == (0, ANSWER, [])
    assert result["notes_seen"] == [True, True]
    first, second, _ = result["prompt_lengths"]
    # Neither turn can hit more than the prompt before it and a short reply.
    assert result["cached_tokens"] > 0.99 * (first + second)
