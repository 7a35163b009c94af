"""The stages that check single instructions, kernels, and the tiny checkpoints."""

import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np

from support import ROOT

from .stage import PROGRAMS, Run

# Of a probe's largest sum. Hopper keeps about 13 fraction bits in FP8 sums.
TOLERANCES = {"probe_mma": 1e-5, "probe_wgmma_f16": 1e-5, "probe_wgmma_transposed": 1e-5, "probe_wgmma_fp8": 2e-3}


def probes(run: Run) -> bool:
    """Each primitive against its twin. The card's own words are kept, as fixtures for the stand-in."""
    found = json.loads(subprocess.check_output([PROGRAMS / "measure", "probes"]))
    twins = json.loads((ROOT / "twin-probes.json").read_text())["probes"]
    words = {name: np.array(threads, np.uint32) for name, threads in found["probes"].items()}
    verdicts = run.report["agrees_with_twin"] = {}
    for name, own in words.items():
        twin = np.array(twins[name], np.uint32)
        if tolerance := TOLERANCES.get(name.rstrip("0123456789").rstrip("_")):
            sums, expected = own.view(np.float32), twin.view(np.float32)
            verdicts[name] = bool(np.abs(sums - expected).max() <= tolerance * np.abs(expected).max())
        else:
            verdicts[name] = np.array_equal(own, twin)
    # The same bits in any batch depend on this.
    widths = run.report["same_bits_as_the_narrowest_wgmma"] = {
        name: np.array_equal(own[:, :4], words[f"{name.rpartition('_')[0]}_8"])
        for name, own in words.items()
        if "wgmma" in name
    }
    run.report["words"] = {name: own.astype(">u4").tobytes().hex() for name, own in words.items()}
    run.report["device"] = found["device"]
    return all(verdicts.values()) and all(widths.values())


def kernels(run: Run) -> bool:
    """Against the CPU and float64, and a row's bits in batches of 1 to 2,048. Each test has its own process."""
    program = PROGRAMS / "kernel-tests"
    tests = re.findall(r"(?m)^(\S+): test$", subprocess.check_output([program, "--list"], text=True))
    return bool(tests) and all([run.command(test, program, "--exact", test, "--nocapture") for test in tests])


def sanitizer(run: Run) -> bool:
    """The self-test launches every kind of kernel, on small cases."""
    tests = [PROGRAMS / "kernel-tests", "tests::kernels::the_self_test_"]
    if run.is_rehearsal:
        run.report["left_out"] = "compute-sanitizer, which needs a card"
        return run.command("plain", *tests)
    tools = {tool: ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"] for tool in ("memcheck", "racecheck")}
    return all([run.command(tool, *words, *tests) for tool, words in tools.items()])


def fixtures(run: Run) -> bool:
    """Every family, format and adapter through the server, and its tests of the same bits."""
    os.environ["TOKENMILL_TEST_FLAGS"] = shlex.join(run.server_flags)
    return run.command("pytest", sys.executable, "-m", "pytest", "-rP", "--quiet", "-m", "cuda", "tests/test_gpu.py")
