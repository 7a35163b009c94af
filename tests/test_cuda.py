"""What only the stand-in driver can show: that it catches planted faults, and how the server meets other cards."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import FULL_BINARY, ROOT, Server, failure

pytestmark = pytest.mark.cuda

CRATE = ROOT / "crates/cuda"
MODEL = ROOT / "crates/engine/tests/fixtures/fp8-native-tensor"
CHECKS = ROOT / ".venv/cuda-checks/nvidia/cu13/bin"
FLAGS = ["--device", "cuda", "--skip-tokenizer-init", "--num-gpu-blocks-override", 64, "--threads", 1]


@pytest.fixture
def built():
    """The folder of `make checks`."""
    return Path(os.environ["TOKENMILL_CUDA_KERNELS"]).parent


@pytest.fixture
def plant(built, tmp_path):
    """Builds a stand-in whose kernels have one change, and returns the environment that loads it."""

    def plant(file, right, wrong):
        kernels = shutil.copytree(CRATE / "kernels", tmp_path / "kernels")
        source = (kernels / file).read_text()
        assert source.count(right) == 1
        (kernels / file).write_text(source.replace(right, wrong))
        for unchanged in built.glob("*.o"):
            shutil.copy2(unchanged, tmp_path)
        subprocess.run(["make", "--silent", f"OUT={tmp_path}", f"KERNELS={kernels}"], cwd=CRATE / "shim", check=True)
        return {"LD_LIBRARY_PATH": str(tmp_path)}

    return plant


def served(*flags, env=None):
    """A seeded answer, and the log."""
    with Server("serve", MODEL, "--port", 0, *FLAGS, *flags, env=env, command=[FULL_BINARY]) as server:
        fields = {"temperature": 1, "seed": 1, "logprobs": 1, "ignore_eos": True, "return_token_ids": True}
        return server.ready().choice(prompt=list(range(3, 80)), **fields), server.log


@pytest.mark.parametrize(
    ("file", "right", "wrong", "cause"),
    [
        ("product.cu", "__syncthreads();", "", "fails its self-test: in ProductCase"),
        ("product.cu", "<S::COUNT - 2>", "<S::COUNT - 1>", "fails its self-test: in ProductCase"),
        (
            "prepare.cu",
            "at + stride, args.width)",
            "at + stride, args.width + stride)",
            "kernel `prepare` failed: it accesses memory out of bounds",
        ),
    ],
    ids=["missing barrier", "short wait", "read out of bounds"],
)
def test_a_planted_fault_stops_the_start(plant, file, right, wrong, cause):
    assert cause in failure(MODEL, *FLAGS, "--no-hopper-kernels", env=plant(file, right, wrong))


def test_the_portable_kernels_serve_if_hoppers_are_wrong(plant):
    answer, log = served(env=plant("product_narrow.cu", "chunk * INPUT_BYTES,", "chunk * CORE_BYTES,"))
    assert re.search("WARNING.*The portable kernels serve on cuda:0 .*Hopper's fail their self-test in Product", log)
    assert "with tensor cores and the portable kernels" in log
    assert answer == served("--no-hopper-kernels")[0]


def test_a_graph_gives_the_bits_of_plain_launches():
    (replayed, log), (launched, eager_log) = served(), served("--enforce-eager")
    assert "Hopper's kernels" in log and "Captured a CUDA graph" in log and "CUDA graph" not in eager_log
    refused, refused_log = served(env={"TOKENMILL_SHIM_REFUSES_GRAPHS": "1"})
    assert refused_log.count("a CUDA graph cannot be captured") == 1
    assert replayed == launched == refused


def test_a_card_with_the_least_shared_memory_takes_the_portable_kernels():
    answer, log = served(env={"TOKENMILL_SHIM_ARCH": "120"})
    assert "with tensor cores and the portable kernels" in log and "WARNING" not in log
    assert answer == served("--no-hopper-kernels")[0]


def test_fp8_activations_change_the_result():
    (rounded, log), (plain, _) = served("--fp8-activations"), served()
    assert "FP8 activations" in log and rounded != plain


@pytest.mark.parametrize(
    ("env", "flags", "cause"),
    [
        ({"TOKENMILL_SHIM_VERSION": "12080"}, [], "driver is for CUDA 12.8; install driver 580 or later"),
        ({"TOKENMILL_SHIM_ARCH": "75"}, [], "is sm_75, and the kernels need sm_80"),
        ({"TOKENMILL_SHIM_ARCH": "89"}, ["--fp8-activations"], "--fp8-activations needs Hopper's kernels"),
        ({"TOKENMILL_SHIM_MIB": "1"}, [], "out of memory"),
        ({"TOKENMILL_SHIM_DEVICES": "1"}, ["--device", "cuda:1"], "there is no device 1: NVIDIA's driver sees 1"),
        ({"CUDA_VISIBLE_DEVICES": ""}, [], 'sees 0 with CUDA_VISIBLE_DEVICES=""'),
        ({"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""}, [], "NVIDIA's driver"),
        ({"TOKENMILL_CUDA_KERNELS": "/none"}, [], "cannot read TOKENMILL_CUDA_KERNELS"),
    ],
    ids=str,
)
def test_a_card_that_cannot_serve_says_why(env, flags, cause):
    assert cause in failure(MODEL, *FLAGS, *flags, env=env)


def test_the_fragment_layouts_are_cutes(built):
    assert subprocess.check_output([built / "cute_check"], text=True).count(": 0 mismatches") == 12


def test_every_card_has_an_image_and_hopper_multiplies_fp8_natively(built):
    def dump(*flags):
        words = [CHECKS / "cuobjdump", *flags, built / "kernels.fatbin"]
        return subprocess.check_output(words, text=True, env={"PATH": str(CHECKS)})

    assert re.findall(r"sm_(\w+)\.cubin", dump("--list-elf")) == ["80", "89", "90a", "100", "120"]
    assert "QGMMA" in dump("--dump-sass", "--gpu-architecture=sm_90a", "--function=wgmma_fp8native_128x256")
