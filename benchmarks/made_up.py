"""The tests' made-up models and their random tensors."""

import sys

from harness import ROOT

sys.path.append(str(ROOT / "tests"))

import tensors  # type: ignore[import-not-found]
import toy  # type: ignore[import-not-found]
import whispers  # type: ignore[import-not-found]

__all__ = ["tensors", "toy", "whispers"]
