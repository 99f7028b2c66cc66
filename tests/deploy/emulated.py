"""Other x86-64 CPUs, under ``qemu-user``."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from inductor_detops.torch_fixes.package_cpu import packages_check_the_cpu

on_x86 = pytest.mark.skipif(not packages_check_the_cpu(), reason="needs x86-64 Linux")
needs_qemu = pytest.mark.skipif(
    not (packages_check_the_cpu() and shutil.which("qemu-x86_64")), reason="needs x86-64 Linux and qemu-user"
)


def run_on(cpu, *command, **options):
    return subprocess.run(["qemu-x86_64", "-cpu", cpu, *map(str, command)], capture_output=True, text=True, **options)


def cpu_flags():
    """What Linux says that this CPU has, in the compiler's spelling but for underscores."""
    flags = re.search(r"(?m)^flags\s*:(.*)", Path("/proc/cpuinfo").read_text())[1].upper().replace("_", "").split()
    other_names = {"PNI": "SSE3", "LAHFLM": "LAHFSAHF", "CX16": "CMPXCHG16B", "ABM": "LZCNT", "BMI1": "BMI"}
    return {other_names.get(flag, flag) for flag in flags}


def missing_in(message):
    return re.search(r"this CPU lacks ([\w, ]+)", message)[1].split(", ")
