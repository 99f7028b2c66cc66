"""The C++ kernels built by themselves: under the sanitizers, and for instruction sets that this CPU may lack."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch._inductor.cpu_vec_isa import pick_vec_isa

from inductor_detops.environment import check_compiler
from inductor_detops.kernels import cpu

pytestmark = pytest.mark.sanitize

DRIVER = Path(__file__).with_name("fuzz.cpp")
INCLUDES = ["-I", Path(cpu.__file__).parent, "-isystem", Path(torch.__file__).parent / "include"]
FLAGS = ["-std=c++20", "-fopenmp", "-ffp-contract=off", "-DSTANDALONE_TORCH_HEADER", *INCLUDES, DRIVER]
ROUNDS = 300


@pytest.mark.parametrize("element", ["float", "double", "c10::BFloat16"])
def test_clean_under_the_sanitizers(element, tmp_path):
    isa = pick_vec_isa()
    vectors = [*isa.build_arch_flags().split(), *(f"-D{macro}" for macro in isa.build_macro())]
    sanitizers = ["-O0", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    program = tmp_path / "fuzz"
    subprocess.run([check_compiler(), *FLAGS, *vectors, *sanitizers, f"-DELEMENT={element}", "-o", program], check=True)
    done = subprocess.run([program, str(ROUNDS)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    returned = {kernel: int(calls) for kernel, calls, _ in map(str.split, done.stdout.splitlines())}
    assert len(returned) == 15 - (element == "double")
    assert min(returned.values()) > ROUNDS / 4


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("x86_64-linux-gnu-g++", "-march=skylake-avx512 -DCPU_CAPABILITY_AVX512"),
        ("aarch64-linux-gnu-g++", "-DCPU_CAPABILITY_NEON -DAT_BUILD_ARM_VEC256_WITH_SLEEF"),
    ],
    ids=["avx512", "neon"],
)
@pytest.mark.parametrize("element", ["double", "c10::Half"])
def test_builds_for(compiler, flags, element):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed on this {platform.machine()}")
    done = subprocess.run(
        [compiler, *FLAGS, *flags.split(), f"-DELEMENT={element}", "-fsyntax-only"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
