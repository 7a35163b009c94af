"""Usage: agents.py codex|claude FOLDER [SECONDS]

Has a real coding agent do a task against a scripted model, and prints what came of it as JSON. Run it in a network of
its own. With SECONDS, the engine stands still for that long after the first request, as if its prompt were long.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import scripted
from harness import ROOT, Server, until

PROGRAMS = ROOT / ".venv/agents/node_modules/.bin"
MODEL, ANSWER = "scripted", "Both notes are read."
NOTES = {"first.txt": "The heron is grey.", "second.txt": "The kettle is on."}


def codex(url, home):
    """Its settings are those of the guide."""
    (home / ".codex").mkdir()
    settings = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/guide/codex.md").read_text())[0]
    settings = settings.replace("http://127.0.0.1:8000", url).replace("Qwen/Qwen3.5-35B-A3B", MODEL)
    (home / ".codex/config.toml").write_text(
        f"check_for_update_on_startup = false\n{settings}\n[analytics]\nenabled = false\n"
    )
    return ["exec", "--skip-git-repo-check"], {}


def claude(url, _home):
    """Its settings are those of the guide."""
    settings = dict(re.findall(r"(?m)^export (\w+)=(\S+)", (ROOT / "docs/guide/claude-code.md").read_text()))
    settings = {name: MODEL if name.endswith("MODEL") else value for name, value in settings.items()}
    return ["-p"], settings | {"ANTHROPIC_BASE_URL": url, "DISABLE_TELEMETRY": "1", "DISABLE_AUTOUPDATER": "1"}


def replies(agent, work):
    if agent == "codex":
        return [scripted.call("exec_command", cmd=f"cat {name}") for name in NOTES]
    return [scripted.call("Read", file_path=str(work / "first.txt")), scripted.call("Bash", command="cat second.txt")]


def main(agent, folder, silence="0"):
    home, work = Path(folder, "home"), Path(folder, "work")
    home.mkdir()
    work.mkdir()
    for name, text in NOTES.items():
        (work / name).write_text(text)
    model = scripted.write(Path(folder, "model"), [*replies(agent, work), ANSWER])
    flags = ["--served-model-name", MODEL, "--port", 0, "--enable-log-requests", "--enable-log-timings"]
    with Server(
        "serve", model, *flags, env={"VLLM_SERVER_DEV_MODE": "1", "VLLM_LOGGING_LEVEL": "DEBUG"}
    ).ready() as server:
        words, settings = {"codex": codex, "claude": claude}[agent](server.url, home)
        server.answer("/pause?mode=keep")
        client = subprocess.Popen(
            [PROGRAMS / agent, *words, "Read both notes."],
            cwd=work,
            env={"HOME": str(home), "PATH": os.environ["PATH"], "SHELL": "/bin/sh"} | settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )
        until(lambda: "Received request" in server.log or client.poll() is not None)
        time.sleep(float(silence))
        server.answer("/resume")
        output = client.communicate(timeout=300)[0]
        result = {
            "status": client.returncode,
            "output": output,
            "prompt_lengths": [int(length) for length in re.findall(r"prompt_len=(\d+)", server.log)],
            "cached_tokens": server.metric("prefix_cache_hits_total"),
            "notes_seen": [text in server.log for text in NOTES.values()],
            "refusals": re.findall(r'POST (\S+) \S+" [45]\d\d', server.log),
            "warnings": re.findall(r"(?m)^.*WARNING.*", server.log),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
