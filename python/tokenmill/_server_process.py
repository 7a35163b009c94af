"""`tokenmill serve` as a child that listens on a private socket, and does not outlive its parent."""

import json
import os
import secrets
import shutil
import signal
import socket
import string
import subprocess
import sys
import tempfile
import threading
from collections import deque
from pathlib import Path
from typing import Any

from tokenmill.__main__ import main

_STATISTICS = "Avg prompt throughput: "


class ServerProcess:
    def __init__(self, model: str, flags: dict[str, Any]) -> None:
        """Returns once the server listens, or raises with its last words."""
        if taken := {"host", "port", "uds", "config", "ssl_certfile"} & flags.keys():
            raise ValueError(f"A replica takes no `{min(taken)}`: Ray Serve does the listening.")
        self._folder = Path(tempfile.mkdtemp(prefix="tokenmill-"))
        self.socket = str(self._folder / "socket")
        given = {name: value for name, value in flags.items() if value is not None}
        # Ray logs each request itself. A file keeps keys out of the list of processes.
        settings = {"disable_uvicorn_access_log": True} | given | {"model": model, "uds": self.socket}
        config = self._folder / "flags.yaml"
        config.write_text(json.dumps(settings, default=os.fspath, ensure_ascii=False), encoding="utf-8")
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, "serve", "--config", config],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # Ray extends a worker's path.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._last_lines: deque[str] = deque(maxlen=10)
        relay = threading.Thread(target=self._relay_log, daemon=True)
        relay.start()
        while relay.is_alive() and not self._answers():
            relay.join(0.01)
        config.unlink(missing_ok=True)
        self.require_alive()

    def require_alive(self) -> None:
        if (status := self._process.poll()) is not None:
            raise RuntimeError(f"tokenmill serve has ended with status {status}:\n{''.join(self._last_lines)}")

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _answers(self) -> bool:
        """The socket is there before the model is, and a request waits for that."""
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(self.socket)
                probe.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                return bool(probe.recv(1))
            except OSError:
                return False

    def _relay_log(self) -> None:
        # Ray folds lines of different workers that differ only in their digits, which would hide all engines but one.
        name = "".join(secrets.choice(string.ascii_lowercase) for _ in range(8))
        for line in self._process.stdout or ():
            self._last_lines.append(line)
            is_plain_statistics = _STATISTICS in line and line.endswith("%\n")
            print(f"{line[:-1]}, Replica: {name}\n" if is_plain_statistics else line, end="", flush=True)
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def _end_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    shutil.rmtree(Path(sys.argv[-1]).parent, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    main()
