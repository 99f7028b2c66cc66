"""Other libraries' models, from the names that their users give them."""

import importlib.util
import os
import re
from pathlib import Path
from typing import Any

import torch

from ..integrations.detectron2.detector import Detectron2Detector
from ..integrations.entries import LibraryDetector
from ..integrations.mmcv.extension import provide_mmcv_ops
from ..integrations.mmdet.detector import MMDetector
from ..integrations.transformers.detector import TransformersDetector
from ..integrations.ultralytics.detector import UltralyticsDetector
from .checkpoints import DetectorError, load_state, read_state

_ULTRALYTICS_NAME = re.compile(r"(yolo|rtdetr)[\w-]*\.(pt|yaml)")
_FILES = (".pt", ".pth", ".pt2", ".onnx", ".py", ".yaml", ".yml")


def library_of(spec: str) -> str | None:
    """The library whose model ``spec`` names, if it names one. No code in a file is run to find out."""
    path = Path(spec)
    if not os.path.exists(path):
        if _ULTRALYTICS_NAME.fullmatch(spec):
            return "ultralytics"
        is_remote = re.fullmatch(r"[\w-]+/[\w.-]+", spec) and not os.path.exists(path.parent)
        if is_remote and path.suffix == ".yaml":
            return "detectron2"
        return "transformers" if is_remote and path.suffix not in _FILES else None
    if path.is_dir():
        return "transformers" if (path / "config.json").is_file() else None
    if path.suffix in (".yaml", ".yml"):
        return "ultralytics" if re.search(rb"(?m)^head:", path.read_bytes()) else "detectron2"
    if path.suffix == ".py":
        return "mmdet" if re.search(rb"(?m)^(_base_ *=|model *= *dict\(|with read_base)", path.read_bytes()) else None
    return "ultralytics" if path.suffix == ".pt" and _pickles_ultralytics(path) else None


def _pickles_ultralytics(path: Path) -> bool:
    try:
        return any(
            name.startswith("ultralytics.") for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
        )
    except (ValueError, RuntimeError):  # It is no checkpoint at all.
        return False


def load_library_model(library: str, spec: str, weights: Path | None) -> tuple[LibraryDetector, bool]:
    """The detector, on the CPU, and whether its weights are trained. The library's own loader reads its own files."""
    if importlib.util.find_spec(library) is None:
        raise DetectorError(f"{spec} names a model of {library}, which is not installed")
    if weights is not None and not weights.is_file():
        raise DetectorError(f"cannot read {weights}: no such file")
    return _LOADERS[library](spec, weights)


def _detectron2(spec: str, weights: Path | None) -> tuple[LibraryDetector, bool]:
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.config import get_cfg
    from detectron2.modeling import build_model

    config = get_cfg()
    config.merge_from_file(spec if os.path.exists(spec) else _in_model_zoo(spec))
    config.MODEL.DEVICE = "cpu"
    model = build_model(config).eval()
    if weights is not None:
        before = [parameter.detach().clone() for parameter in model.parameters()]
        DetectionCheckpointer(model).load(str(weights))
        _check_all_loaded(model, before, weights, spec)
    return Detectron2Detector(model, config), weights is not None


def _in_model_zoo(name: str) -> str:
    from detectron2 import model_zoo

    return model_zoo.get_config_file(name)


def _check_all_loaded(model: Any, before: list[torch.Tensor], weights: Path, spec: str) -> None:
    """These libraries only log a layer that the checkpoint lacks or has in another shape, and leave it as drawn."""
    for (name, parameter), drawn in zip(model.named_parameters(), before, strict=True):
        if parameter.dim() > 1 and torch.equal(parameter, drawn):
            raise DetectorError(f"{weights} does not fit {spec}: it has nothing of the shape of {name}")


def _mmdet(spec: str, weights: Path | None) -> tuple[LibraryDetector, bool]:
    provide_mmcv_ops()
    from mmdet.apis import init_detector
    from mmengine.runner.checkpoint import load_state_dict

    model = init_detector(spec, palette="random", device="cpu")
    if weights is not None:
        # mmengine's own loader fails on torch's `weights_only`, and its checkpoints hold objects of its own.
        stored = torch.load(weights, map_location="cpu", weights_only=False)
        before = [parameter.detach().clone() for parameter in model.parameters()]
        load_state_dict(model, stored.get("state_dict", stored))
        _check_all_loaded(model, before, weights, spec)
        model.dataset_meta = stored.get("meta", {}).get("dataset_meta", model.dataset_meta)
    return MMDetector(model), weights is not None


def _ultralytics(spec: str, weights: Path | None) -> tuple[LibraryDetector, bool]:
    from ultralytics import RTDETR, YOLO

    model = (RTDETR if "rtdetr" in Path(spec).name else YOLO)(spec)
    if weights is not None:
        load_state(model.model, read_state(weights), str(weights), spec)
    return UltralyticsDetector(model), weights is not None or spec.endswith(".pt")


def _transformers(spec: str, weights: Path | None) -> tuple[LibraryDetector, bool]:
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    if weights is not None:
        raise DetectorError(f"{spec} holds its own weights, so --weights does not apply")
    has_processor = not os.path.isdir(spec) or os.path.exists(os.path.join(spec, "preprocessor_config.json"))
    processor = AutoImageProcessor.from_pretrained(spec) if has_processor else None
    return TransformersDetector(AutoModelForObjectDetection.from_pretrained(spec), processor), True


_LOADERS = {"detectron2": _detectron2, "mmdet": _mmdet, "ultralytics": _ultralytics, "transformers": _transformers}
