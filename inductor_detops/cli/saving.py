"""Writing an exported program in each of the three formats."""

from dataclasses import replace
from pathlib import Path

import torch
from torch.export import ExportedProgram

from .._core.cpu_levels import LEVELS, level_of
from ..activation.switch import enable
from ..deploy.onnx import to_onnx
from ..deploy.portable import decompose
from ..torch_fixes.package_cpu import packages_check_the_cpu
from .console import InputError, progress
from .label import KEY, Label, this_cpu


def _package(program: ExportedProgram, label: Label, path: Path) -> None:
    *machine, vectors = this_cpu()
    cpu = [*machine, LEVELS[level] if (level := level_of(program.graph_module)) else vectors]
    options = {"aot_inductor.metadata": {KEY: replace(label, cpu=cpu, checks_cpu=packages_check_the_cpu()).dumps()}}
    with progress("Compiling the package"), enable():
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def _portable(program: ExportedProgram, label: Label, path: Path) -> None:
    with progress("Decomposing it"):
        torch.export.save(decompose(program), path, extra_files={KEY: label.dumps()})


def _onnx(program: ExportedProgram, label: Label, path: Path) -> None:
    with progress("Translating it to ONNX"):
        translated = to_onnx(program)
        translated.model.metadata_props[KEY] = label.dumps()
        translated.save(path, external_data=False)
    if any(other != path for other in path.parent.iterdir()):
        raise InputError("the weights are too large for one ONNX file; export the model from Python")


WRITERS = {"pt2": _package, "portable": _portable, "onnx": _onnx}
