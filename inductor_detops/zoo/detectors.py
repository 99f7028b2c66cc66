"""torchvision's detectors by name: bare, with COCO weights, or from a checkpoint."""

import contextlib
import difflib
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torchvision
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from .checkpoints import HEADS, DetectorError, State, counts_in, load_state, part_with_heads, read_state, rows

_SSDLITE_TAIL, _WHOLE_TAIL_CHANNELS = "backbone.features.1.3.0.weight", 960
# The COCO weights of these were trained with no epsilon in their frozen batch norms.
_COCO_WITHOUT_EPSILON = {f"{family}_resnet50_fpn" for family in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")}


class DownloadError(OSError):
    """The COCO weights are not in torch's cache and could not be fetched."""


def detector_names() -> list[str]:
    return torchvision.models.list_models(module=torchvision.models.detection)


def check_name(name: str) -> None:
    names = detector_names()
    if name not in names:
        close = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
        advice = f"did you mean {close[0]}?" if close else f"torchvision's detectors are {', '.join(names)}"
        raise DetectorError(f"unknown model {name!r}: {advice}")


def build_detector(name: str, **kwargs: Any) -> nn.Module:
    """The architecture of the COCO model ``name`` in eval mode, untrained. Nothing is downloaded.

    ``kwargs`` go to torchvision's builder: ``num_classes``, ``min_size``, ``box_score_thresh`` and so on.
    """
    check_name(name)
    model = torchvision.models.get_model(name, weights=None, weights_backbone=None, **kwargs)
    if not name.endswith("_v2") and not name.startswith("ssd"):
        _freeze_batch_norms(model.backbone)
    return model.eval()


def coco_categories(name: str) -> list[str]:
    """The class names of the COCO model, indexed by label."""
    return list(_coco_weights(name).meta["categories"])


def is_coco_file(name: str, path: str | os.PathLike[str]) -> bool:
    """Whether ``path`` bears the name under which torchvision publishes the COCO weights of ``name``."""
    return Path(path).name == _coco_weights(name).url.rpartition("/")[2]


def load_coco(name: str, *, progress: bool = False, **kwargs: Any) -> nn.Module:
    """The detector with torchvision's COCO weights, from torch's cache or the network."""
    weights = _coco_weights(name)
    try:
        state = weights.get_state_dict(progress=progress, check_hash=True, weights_only=True)
    except Exception as error:  # no network, a proxy's error page, a damaged cache: each raises a type of its own
        raise DownloadError(_first_line(getattr(error, "reason", None) or error)) from error
    return _with_state(name, state, "the COCO weights", coco=True, **kwargs)


def load_checkpoint(name: str, path: str | os.PathLike[str], **kwargs: Any) -> nn.Module:
    """The detector with the weights in ``path``, and as many classes and keypoints as those have.

    The file holds a state dict, bare or under one of the usual keys. No code in it is run.
    """
    coco = is_coco_file(name, path)
    return _with_state(name, read_state(path), str(path), coco=coco, **kwargs)


def _coco_weights(name: str) -> Any:
    check_name(name)
    return torchvision.models.get_model_weights(name).DEFAULT


def _whole_mobilenet() -> contextlib.AbstractContextManager[object]:
    """torchvision halves SSDlite's last channels unless it downloads ImageNet weights, as it does by default."""

    def build(**options: Any) -> nn.Module:
        return torchvision.models.mobilenet_v3_large(**{**options, "reduced_tail": False})

    return mock.patch.object(torchvision.models.detection.ssdlite, "mobilenet_v3_large", build)


def _freeze_batch_norms(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(module, name, FrozenBatchNorm2d(child.num_features, child.eps))
        else:
            _freeze_batch_norms(child)


def _with_state(name: str, state: State, source: str, *, coco: bool, **kwargs: Any) -> nn.Module:
    state = part_with_heads(state, source)
    classifier, _ = next(layers for family, layers in HEADS.items() if name.startswith(family))
    if not rows(state, classifier):
        raise DetectorError(f"{source} does not fit {name}: it lacks {classifier}")
    counts = counts_in(state)
    if not name.startswith("keypoint"):
        counts.pop("num_keypoints", None)
    has_whole_tail = name.startswith("ssdlite") and rows(state, _SSDLITE_TAIL) == _WHOLE_TAIL_CHANNELS
    with _whole_mobilenet() if has_whole_tail else contextlib.nullcontext():
        model = build_detector(name, **{**counts, **kwargs})
    load_state(model, state, source, name)
    if coco and name in _COCO_WITHOUT_EPSILON:
        for module in model.modules():
            if isinstance(module, FrozenBatchNorm2d):
                module.eps = 0.0
    return model


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
