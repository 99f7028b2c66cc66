"""The C++ kernels built by themselves: under the sanitizers, and for instruction sets that this CPU may lack."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch._inductor.cpu_vec_isa import pick_vec_isa

from inductor_detops.activation.environment import check_compiler
from inductor_detops.kernels import cpu

pytestmark = pytest.mark.sanitize

DRIVER = Path(__file__).with_name("fuzz.cpp")
HEADERS = Path(cpu.__file__).parent
INCLUDES = [
    "-I",
    HEADERS,
    "-I",
    HEADERS.parents[1] / "convolution/kernels",
    "-isystem",
    Path(torch.__file__).parent / "include",
]
FLAGS = ["-std=c++17", "-fopenmp", "-ffp-contract=off", "-DSTANDALONE_TORCH_HEADER", *INCLUDES, DRIVER]
ROUNDS = 300


def _need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def _build_and_run(folder, compiler, flags, rounds, emulator=()):
    """For each kernel, how many calls returned and the checksum of their results."""
    subprocess.run([compiler, *FLAGS, *flags, "-O0", "-o", folder / "fuzz"], check=True)
    done = subprocess.run([*emulator, folder / "fuzz", str(rounds)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return {kernel: (int(calls), float(total)) for kernel, calls, total in map(str.split, done.stdout.splitlines())}


def _native_flags(element):
    isa = pick_vec_isa()
    return [*isa.build_arch_flags().split(), *(f"-D{macro}" for macro in isa.build_macro()), f"-DELEMENT={element}"]


@pytest.mark.parametrize("element", ["float", "double", "c10::BFloat16"])
def test_clean_under_the_sanitizers(element, tmp_path):
    sanitizers = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    seen = _build_and_run(tmp_path, check_compiler(), _native_flags(element) + sanitizers, ROUNDS)
    assert len(seen) == {"float": 37, "double": 26, "c10::BFloat16": 35}[element]
    assert min(calls for calls, _ in seen.values()) > ROUNDS / 4


@pytest.mark.parametrize(
    ("compiler", "flags", "emulator"),
    [
        ("aarch64-linux-gnu-g++", ["-DCPU_CAPABILITY_NEON", "-static"], ["qemu-aarch64"]),
        ("x86_64-linux-gnu-g++", ["-DCPU_CAPABILITY_AVX2", "-march=haswell"], []),
    ],
    ids=["NEON", "AVX2"],
)
def test_another_instruction_set_gives_this_cpus_results(compiler, flags, emulator, tmp_path):
    _need(compiler, *emulator)
    other = _build_and_run(tmp_path, compiler, [*flags, "-DELEMENT=float"], 40, emulator)
    native = _build_and_run(tmp_path, check_compiler(), _native_flags("float"), 40)
    assert other == {kernel: pytest.approx(seen, rel=1e-4) for kernel, seen in native.items()}


@pytest.mark.parametrize("element", ["float", "double", "c10::Half"])
def test_builds_for_avx512(element):
    _need("x86_64-linux-gnu-g++")
    flags = ["-march=cooperlake", "-DCPU_CAPABILITY_AVX512", f"-DELEMENT={element}", "-fsyntax-only"]
    done = subprocess.run(["x86_64-linux-gnu-g++", *FLAGS, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
