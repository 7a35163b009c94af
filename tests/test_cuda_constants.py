"""The CUDA kernels and their host are compiled apart, so a constant that both need stands in each."""

import re
from collections import defaultdict

from harness import ROOT

CRATE = ROOT / "crates/cuda"


def constants(folder, declaration):
    """The values of each name that is a plain number."""
    found = defaultdict(set)
    for path in (CRATE / folder).glob("*.*"):
        for name, value in re.findall(declaration + r" = (\d+);", path.read_text()):
            found[name].add(int(value))
    return found


def test_a_constant_has_one_value_in_the_kernels_and_on_the_host():
    kernels = constants("kernels", r"(?m)^constexpr int ([A-Z_]+)")
    host = constants("src", r"const ([A-Z_]+): usize")
    shared = kernels.keys() & host.keys()
    assert shared >= {"MAX_EXPERTS", "MAX_NARROW_JOBS", "MAX_PARTS", "MAX_TAPS", "PANEL", "SEGMENT", "SLICE", "SPLIT"}
    assert {name: host[name] for name in shared} == {name: kernels[name] for name in shared}
