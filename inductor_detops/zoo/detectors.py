"""torchvision's detectors by name: bare, with COCO weights, or from a checkpoint."""

import argparse
import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

# The layer whose outputs count the classes, and how many it has for each class, by the start of the model's name.
_CLASSIFIERS = {
    "retinanet": ("head.classification_head.cls_logits.weight", 9),
    "fcos": ("head.classification_head.cls_logits.weight", 1),
    "ssdlite": ("head.classification_head.module_list.0.1.weight", 6),
    "ssd": ("head.classification_head.module_list.0.weight", 4),
    "": ("roi_heads.box_predictor.cls_score.weight", 1),
}
_KEYPOINT_BIAS = "roi_heads.keypoint_predictor.kps_score_lowres.bias"
_WRAPPER_PREFIXES = re.compile(r"^(?:(?:module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
# The COCO weights of these were trained with no epsilon in their frozen batch norms.
_COCO_WITHOUT_EPSILON = {f"{family}_resnet50_fpn" for family in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")}


class DetectorError(ValueError):
    """An unknown detector or an unusable checkpoint. The message is one line."""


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

    The file holds a state dict, bare or under ``model`` or ``state_dict``. No code in it is run.
    """
    coco = is_coco_file(name, path)
    return _with_state(name, _read_state(path), str(path), coco=coco, **kwargs)


def _coco_weights(name: str) -> Any:
    check_name(name)
    return torchvision.models.get_model_weights(name).DEFAULT


def _freeze_batch_norms(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(module, name, FrozenBatchNorm2d(child.num_features, child.eps))
        else:
            _freeze_batch_norms(child)


def _read_state(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    try:
        # torchvision's training scripts store their command line beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises whatever a foreign file leads it to
        cause = getattr(error, "strerror", None) or (
            "it is not a checkpoint of plain tensors; write one with torch.save(model.state_dict(), FILE)"
        )
        raise DetectorError(f"cannot read {path}: {cause}") from error
    if isinstance(stored, Mapping):
        for state in (stored.get("model"), stored.get("state_dict"), stored):
            if isinstance(state, Mapping) and state and all(map(torch.is_tensor, state.values())):
                return {_WRAPPER_PREFIXES.sub("", str(key)): value for key, value in state.items()}
    raise DetectorError(f"{path} holds no state dict, bare or under 'model' or 'state_dict'")


def _with_state(name: str, state: Mapping[str, torch.Tensor], source: str, *, coco: bool, **kwargs: Any) -> nn.Module:
    classifier, per_class = next(entry for family, entry in _CLASSIFIERS.items() if name.startswith(family))
    if classifier not in state:
        raise DetectorError(f"{source} does not fit {name}: it lacks {classifier}")
    sizes = {"num_classes": max(len(state[classifier]) // per_class, 1)}
    if name.startswith("keypoint") and _KEYPOINT_BIAS in state:
        sizes["num_keypoints"] = len(state[_KEYPOINT_BIAS])
    model = build_detector(name, **{**sizes, **kwargs})

    try:
        # Loading comes first because torchvision's modules rename the keys of older checkpoints as they load.
        missing, unexpected = model.load_state_dict(state, strict=False)
        misfits = [f"it lacks {key}" for key in missing if not key.endswith("num_batches_tracked")]
        misfits += [f"the model has no {key}" for key in unexpected]
    except RuntimeError as error:
        misfits = [line.strip().rstrip(".") for line in str(error).splitlines()[1:]] or [str(error)]
    if misfits:
        more = f" (and {len(misfits) - 1} more)" if len(misfits) > 1 else ""
        raise DetectorError(f"{source} does not fit {name}: {misfits[0]}{more}")
    if coco and name in _COCO_WITHOUT_EPSILON:
        for module in model.modules():
            if isinstance(module, FrozenBatchNorm2d):
                module.eps = 0.0
    return model


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
