"""Loading an exported detector. Its format is told from its content, and it is looked over before any of it runs."""

import contextlib
import importlib.util
import json
import os
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import ops  # noqa: F401 (a program that was not decomposed names them)
from .._compat.export import call_spec_of
from .._compat.pytree import tree_leaves
from ..deploy.calls import THRESHOLDS, example_images, most_images
from ..integrations.entries import Resize
from .calling import ExportedModel, as_numbers, in_words
from .console import InputError, describe
from .label import KEY, Label, this_cpu
from .weights import Detector

OUTPUTS = {"boxes", "scores", "labels"}
_USUAL_THRESHOLDS = (0.05, 0.5, 100)  # For a file that takes them, and does not know its model's.
_FORMAT_NAMES = {"pt2": "an AOTInductor package", "portable": "an exported program", "onnx": "an ONNX model"}


def require_onnx(purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise InputError(f"{purpose} needs {', '.join(missing)}. Run: pip install 'inductor-detops[onnx]'")


def load_exported(path: Path) -> Detector:
    """Its model is an ``ExportedModel``, which takes a list of any number of images."""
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
    model = replace(
        model, max_images=label.max_images or model.max_images, thresholds=label.thresholds or model.thresholds
    )
    if model.thresholds:
        title += f", with {in_words(model.thresholds)}"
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
    return InputError(
        f"{path} is not a detector that takes one image, or a padded batch, and gives boxes, scores and labels"
    )


def _model(path: Path, run: Any, arguments: Any, results: Any, takes_bytes: bool) -> ExportedModel:
    """``arguments`` and ``results`` are arranged as in a call, with a 0 for each tensor."""
    match arguments, results:
        case [[0], *rest], [dict() as found] if found.keys() >= OUTPUTS:
            max_images = 0
        case [0, 0, *rest], dict() as found if found.keys() >= {*OUTPUTS, "image"}:
            max_images = 1  # Every such file takes one, and only some say how many more.
        case _:
            raise _not_a_detector(path)
    if rest not in ([], [0] * len(THRESHOLDS)):
        raise _not_a_detector(path)
    return ExportedModel(run, max_images, _USUAL_THRESHOLDS if rest else (), takes_bytes)


def _arranged(path: Path, *specs: Any) -> tuple[Any, Any]:
    (arguments, keywords), results = (spec.unflatten([0] * spec.num_leaves) for spec in specs)
    if keywords:
        raise _not_a_detector(path)
    return arguments, results


def _package(path: Path) -> ExportedModel:
    from ..torch_fixes.package_cpu import REFUSAL  # These import Inductor.
    from ..torch_fixes.package_inputs import first_dtype

    try:
        package = torch._inductor.aoti_load_package(str(path))
    except RuntimeError as error:
        if not str(error).startswith(REFUSAL):
            raise
        cause = str(error).removeprefix(REFUSAL).partition(". ")[0]
        raise InputError(f"cannot run {path}: {cause}; export it here, or with a --cpu that this one has") from error
    with zipfile.ZipFile(path) as archive:
        source = "".join(archive.read(name).decode() for name in archive.namelist() if name.endswith("wrapper.cpp"))
    arguments, results = _arranged(path, *call_spec_of(package))
    return _model(path, package, arguments, results, first_dtype(source) == str(torch.uint8))


def _program(path: Path) -> ExportedModel:
    with path.open("rb") as file:  # given a path, torch wants it to end in .pt2
        program = torch.export.load(file)
    arguments, results = _arranged(path, *program.call_spec)
    model = _model(path, program.module(), arguments, results, False)
    if model.thresholds and program.example_inputs:
        model = replace(model, thresholds=as_numbers(program.example_inputs[0][-len(THRESHOLDS) :]))
    takes_bytes = example_images(program)[0].dtype == torch.uint8
    return replace(model, max_images=most_images(program) or 0, takes_bytes=takes_bytes)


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


def _onnx_model(session: Any, path: Path) -> ExportedModel:
    inputs, outputs = ([value.name for value in values] for values in (session.get_inputs(), session.get_outputs()))
    is_batch = inputs[1:2] == ["sizes"]
    rest = inputs[1 + is_batch :]
    if not inputs or rest not in ([], [*THRESHOLDS]):
        raise _not_a_detector(path)

    def arranged(values: Any) -> Any:
        found = dict(zip(outputs, values, strict=True))
        return found if is_batch else [found]

    def run(*arguments: Tensor | list[Tensor]) -> Any:
        feed = {name: tensor.numpy() for name, tensor in zip(inputs, tree_leaves(arguments), strict=True)}
        return arranged(map(torch.from_numpy, session.run(outputs, feed)))

    arguments = [0 if is_batch else [0], *(0 for _ in inputs[1:])]
    return _model(path, run, arguments, arranged(outputs), session.get_inputs()[0].type == "tensor(uint8)")
