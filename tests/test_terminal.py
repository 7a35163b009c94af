"""tokenmill chat, complete and completions."""

import os
import pty
import re
import select
import subprocess
import termios
from contextlib import closing

import pytest

import toy
from harness import BINARY, CHAT, MESSAGES, PATIENCE, PROMPT, SMOL, environment, run, until


def test_a_conversation_is_the_servers(smol):
    def reply(*texts):
        turns = [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(texts)]
        return smol.text(CHAT, messages=[{"role": "system", "content": "Be brief."}, *turns], max_tokens=8)

    words = ["chat", SMOL, "--system-prompt", "Be brief.", "--temperature", "0", "--max-tokens", "8"]
    script = "\ufeffMy name is Ada.\r\n\nWho am I?\n/clear\nWho am I?\n/exit\nUnheard\n"
    result = subprocess.run([BINARY, *words], input=script, capture_output=True, text=True, timeout=PATIENCE)
    first = reply("My name is Ada.")
    replies = [first, reply("My name is Ada.", first, "Who am I?"), reply("Who am I?")]
    assert len(set(replies)) == 3
    assert (result.returncode, result.stdout) == (0, "".join(f"{reply}\n" for reply in replies))
    assert run(*words, "--quick", "Who am I?").stdout == replies[2] + "\n"
    quick = [BINARY, *words, "--quick", "Who am I?"]
    piped = subprocess.run(quick, input="My name is Ada.\r\n".encode("utf-16"), capture_output=True, timeout=PATIENCE)
    assert piped.stdout.decode() == reply("My name is Ada.\n\nWho am I?") + "\n"


def test_an_aborted_reply_fails_a_script(serve, launch):
    server = serve(env={"VLLM_SERVER_DEV_MODE": "1"})
    server.answer("/pause?mode=keep")
    client = launch("complete", "--url", f"http://127.0.0.1:{server.port}/v1", "--quick", "Hi")
    until(lambda: server.answer("/abort_requests", request_ids=[])["aborted"])
    assert client.exit_status() == 1 and "aborted the reply" in client.log


def test_a_message_that_cannot_be_answered_fails_a_script(toy_folder):
    result = run("chat", toy_folder, "--load-format", "dummy", "--max-model-len", 32, "--quick", "long " * 20)
    assert (result.returncode, result.stdout) == (1, "")
    assert "maximum context length is 32" in result.stderr


def test_both_commands_can_be_a_servers_client(serve):
    server, asked = serve("--api-key", "a-long-key"), ["--temperature", 0, "--max-tokens", 12]
    client = ["--url", f"{server.url}/v1", "--api-key", "a-long-key", *asked]
    key = {"Authorization": "Bearer a-long-key"}

    def printed(*words):
        return subprocess.run(
            [BINARY, *map(str, words)], input=b"", capture_output=True, timeout=PATIENCE
        ).stdout.decode()

    assert printed("chat", *client, "-q", MESSAGES[0]["content"]) == server.text(CHAT, headers=key) + "\n"
    assert printed("complete", *client, "--quick", PROMPT) == server.text(headers=key) + "\n"
    assert "the first after" in run("complete", *client, "-q", PROMPT, "--stats").stderr
    for flags, cause in [
        (["--api-key", "wrong"], "401"),
        (["--model-name", "other"], "`other` does not exist"),
        (["--seed", 1], "--seed"),
    ]:
        ended = run("chat", *client, *flags, "-q", "Hello")
        assert ended.returncode == 1 and cause in ended.stderr


class Terminal:
    """Runs the binary at a terminal of its own."""

    def __init__(self, *words):
        self.ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 100))
        env = environment({"NO_COLOR": "1", "TERM": "xterm"})
        command = ["setsid", "--ctty", BINARY, *map(str, words)]
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        self.theirs, self.screen, self.seen = theirs, bytearray(), 0

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)
        os.close(self.theirs)

    def expect(self, text):
        def is_shown():
            while select.select([self.ours], [], [], 0)[0] and text not in self.screen[self.seen :]:
                self.screen.extend(os.read(self.ours, 4096))
            return text in self.screen[self.seen :]

        until(is_shown)
        self.seen = self.screen.index(text, self.seen) + len(text)

    def type(self, keys):
        """Once the editor has turned bracketed paste on, and so reads."""
        self.expect(b"\x1b[?2004h")
        os.write(self.ours, keys)


def test_at_a_terminal_ctrl_c_stops_only_the_reply(tmp_path):
    # With no end token, a reply goes on until it is stopped.
    model = toy.write(tmp_path, eos_token_id=[])
    (model / "tokenizer_config.json").write_text('{"chat_template": "{{ messages[-1].content }}"}')
    with closing(Terminal("chat", model, "--load-format", "dummy", "--threads", 1)) as chat:
        chat.type(b"Hello\r")
        chat.expect(b"\\u{1b}")
        os.write(chat.ours, b"\x03")
        chat.type(b"\xff")
        chat.expect(b"error: cannot read the message")
        chat.type(b"dropped\x03")
        chat.type(b"\x04")
        assert chat.process.wait(PATIENCE) == 0


def test_lines_are_edited_pasted_and_recalled(mock, tmp_path):
    server = mock(canned={"/v1/models": [(200, {"data": [{"id": "m"}]})]})
    words = ["chat", "--url", server.url, "--max-tokens", 2, "--history-file", tmp_path / "history"]
    up, left, paste = b"\x1b[A", b"\x1b[D", b"\x1b[200~one\ntwo\x1b[201~"
    for lines in [[paste, b"mll" + left * 2 + b"i", up + b"s"], [up + b"!"]]:
        with closing(Terminal(*words)) as chat:
            for keys in lines:
                chat.type(keys + b"\r")
            chat.type(b"\x04")
            assert chat.process.wait(PATIENCE) == 0
    assert server.prompts() == ["one\ntwo", "mill", "mills", "mills!"]
    assert (tmp_path / "history").stat().st_mode & 0o077 == 0


def test_a_long_prefill_shows_its_progress(toy_folder):
    words = [
        "chat",
        toy_folder,
        "--load-format",
        "dummy",
        "--threads",
        1,
        "--isa",
        "portable",
        "--quick",
        "x" * 120_000,
    ]
    with closing(Terminal(*words)) as chat:
        chat.expect(b"/120018 tokens")


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("run-b", ["run-batch"]),
        ("run-batch --out", ["--output-file"]),
        ("serve --swap", []),
        ("serve --log-format j", ["json"]),
    ],
)
def test_bash_completes(line, offered):
    words = ["tokenmill", *line.split()]
    press_tab = f"""
        COMP_WORDS=({" ".join(words)}) COMP_CWORD={len(words) - 1}
        _tokenmill tokenmill {words[-1]} {words[-2]}
        echo "${{COMPREPLY[@]}}"
    """
    script = run("completions", "bash").stdout + press_tab
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True).stdout.split() == offered


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_the_flags_with_their_help(shell):
    assert re.search("overwrite.*Start again", run("completions", shell).stdout)
