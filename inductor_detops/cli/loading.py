"""Loading an exported detector. Its format is told from its content, and it is looked over before any of it runs."""

import contextlib
import importlib.util
import json
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import ops  # noqa: F401 (a program that was not decomposed names them)
from .._compat.export import call_spec_of
from ..integrations.entries import Resize
from .console import InputError, describe
from .label import KEY, Label, this_cpu
from .weights import Detector

Model = Callable[[list[Tensor]], list[dict[str, Tensor]]]
OUTPUTS = {"boxes", "scores", "labels"}
_FORMAT_NAMES = {"pt2": "an AOTInductor package", "portable": "an exported program", "onnx": "an ONNX model"}


def require_onnx(purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise InputError(f"{purpose} needs {', '.join(missing)}. Run: pip install 'inductor-detops[onnx]'")


def load_exported(path: Path) -> Detector:
    with _reading(path):
        kind = _format_of(path)
        if kind == "onnx":
            session = _session(path)
            label, model = _onnx_label(session), _onnx_model(session, path)
        else:
            label = _archive_label(path)
            if not label.suits_this_cpu():
                raise InputError(
                    f"{path} was built for {' '.join(label.cpu)}, but this is {' '.join(this_cpu())}; "
                    "export it again here, or as --format portable"
                )
            model = _package(path) if kind == "pt2" else _program(path)
    title = f"{path}, {_FORMAT_NAMES[kind]}{label.title and f' of {label.title}'}"
    resize = Resize(label.resize[0], label.resize[1], bool(label.resize[2])) if label.resize else None
    return Detector(model, title, label.categories, label.trained, resize=resize)


def is_untrained(path: Path) -> bool:
    """Whether the file is an export of seeded weights. None of its code is loaded."""
    with contextlib.suppress(InputError), _reading(path):
        return not (_onnx_label(_session(path)) if _format_of(path) == "onnx" else _archive_label(path)).trained
    return False


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a parser raises whatever a damaged file leads it to
        cause = getattr(error, "strerror", None) or f"it is damaged, or was made for other versions ({describe(error)})"
        raise InputError(f"cannot read {path}: {cause}") from error


def _format_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(2)
    if start[:1] == b"\x08":  # the tag of an ONNX model's first field
        return "onnx"
    if start == b"PK":
        with zipfile.ZipFile(path) as archive:
            # A package's loader checks nothing, and damaged machine code would end the process.
            if damaged := archive.testzip():
                raise InputError(f"cannot read {path}: it is damaged ({damaged} fails its checksum)")
            names = [name.partition("/")[2] for name in archive.namelist()]
        if any(name.startswith("data/aotinductor/") for name in names):
            return "pt2"
        if "models/model.json" in names:
            return "portable"
    raise InputError(f"cannot read {path}: it is not an exported model; a checkpoint goes after --weights")


def _archive_label(path: Path) -> Label:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith(f"/extra/{KEY}"):
                return Label.loads(archive.read(name).decode())
            if name.endswith("_metadata.json"):
                return Label.loads(json.loads(archive.read(name)).get(KEY))
    return Label()


def _not_a_detector(path: Path) -> InputError:
    return InputError(f"{path} is not a detector that takes one image and gives boxes, scores and labels")


def _check_signature(path: Path, *specs: Any) -> None:
    match [spec.unflatten([0] * spec.num_leaves) for spec in specs]:
        case [[[[0]], dict() as keywords], [dict() as found]] if not keywords and found.keys() >= OUTPUTS:
            return
    raise _not_a_detector(path)


def _package(path: Path) -> Model:
    from ..torch_fixes.package_cpu import REFUSAL  # It imports Inductor.

    try:
        package = torch._inductor.aoti_load_package(str(path))
    except RuntimeError as error:
        if not str(error).startswith(REFUSAL):
            raise
        cause = str(error).removeprefix(REFUSAL).partition(". ")[0]
        raise InputError(f"cannot run {path}: {cause}; export it here, or with a --cpu that this one has") from error
    _check_signature(path, *call_spec_of(package))
    return package


def _program(path: Path) -> Model:
    with path.open("rb") as file:  # given a path, torch wants it to end in .pt2
        program = torch.export.load(file)
    _check_signature(path, *program.call_spec)
    return program.module()


def _session(path: Path) -> Any:
    require_onnx(f"running {path}", "onnxruntime")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, as the library starts
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors come as exceptions too
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def _onnx_label(session: Any) -> Label:
    return Label.loads(session.get_modelmeta().custom_metadata_map.get(KEY))


def _onnx_model(session: Any, path: Path) -> Model:
    inputs, outputs = ([value.name for value in values] for values in (session.get_inputs(), session.get_outputs()))
    if len(inputs) != 1 or not set(outputs) >= OUTPUTS:
        raise _not_a_detector(path)

    def run(images: list[Tensor]) -> list[dict[str, Tensor]]:
        results = session.run(outputs, {inputs[0]: images[0].numpy()})
        return [dict(zip(outputs, map(torch.from_numpy, results), strict=True))]

    return run
