"""Puts the Python package together as a wheel has it, from its source and the extension that lies beside the binary.

Both come from `cargo build --release --features tokenmill-python/extension`.
"""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import BINARY, PATIENCE, environment

SITE = Path(tempfile.mkdtemp(prefix="tokenmill-site-"))
TOY = {"load_format": "dummy", "threads": 1}


def install():
    atexit.register(shutil.rmtree, SITE)
    shutil.copytree(Path(__file__).parents[1] / "python/tokenmill", SITE / "tokenmill")
    (SITE / "tokenmill/_native.abi3.so").symlink_to(BINARY.resolve().with_name("libtokenmill_python.so"))
    sys.path.insert(0, str(SITE))


def start_python(*words):
    """An interpreter of its own, in which warnings about resources are errors."""
    return subprocess.Popen(
        [sys.executable, "-X", "dev", *map(os.fspath, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment({"PYTHONPATH": str(SITE), "VLLM_LOGGING_LEVEL": "warning"}),
    )


def finish(process):
    """Its status, output and errors."""
    with process:
        try:
            output, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    return process.returncode, output, errors
