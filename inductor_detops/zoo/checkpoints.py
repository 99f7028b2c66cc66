"""Reading a checkpoint without running any code in it, and loading it into a model."""

import os
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

import torch
from torch import nn

State = Mapping[str, torch.Tensor]

# The layer whose outputs count the classes, by the start of the model's name. A one-stage head has that many for each
# anchor, and its second layer has four for each anchor.
HEADS = {
    "retinanet": ("head.classification_head.cls_logits.weight", "head.regression_head.bbox_reg.weight"),
    "fcos": ("head.classification_head.cls_logits.weight", "head.regression_head.bbox_reg.weight"),
    "ssdlite": ("head.classification_head.module_list.0.1.weight", "head.regression_head.module_list.0.1.weight"),
    "ssd": ("head.classification_head.module_list.0.weight", "head.regression_head.module_list.0.weight"),
    "": ("roi_heads.box_predictor.cls_score.weight", None),
}
_KEYPOINT_BIAS = "roi_heads.keypoint_predictor.kps_score_lowres.bias"
_WRAPPER_PREFIXES = re.compile(r"^(?:(?:module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_KEYS = ("model", "state_dict", "model_state_dict")
_NEEDED = r"GLOBAL (\S+)"


class DetectorError(ValueError):
    """An unknown detector or an unusable checkpoint. The message is one line."""


class _NoAttributes(dict[str, object]):
    def update(self, *_: object, **__: object) -> None:
        pass


class _Ignored:
    """Stands for any class or function that a checkpoint names beside its tensors, so that none of their code runs."""

    def __new__(cls, *args: object) -> Any:
        # The unpickler fills only real dicts. A subclass of dict is made with no arguments, or with a factory.
        if len(args) > 1 or not all(map(callable, args)):
            return super().__new__(cls)
        made: Any = OrderedDict()
        made.__dict__ = _NoAttributes()  # It may be no dict after all, such as a partial, whose state is a tuple.
        return made

    def __setstate__(self, _: object) -> None:
        pass


def read_state(path: str | os.PathLike[str]) -> State:
    """The state dict in the file, bare, under a usual key or the only one there, without the prefixes of wrappers."""
    foreign = []
    try:
        # Training scripts store their settings beside the weights. Only torch's zip format lists what those need.
        if zipfile.is_zipfile(path):
            foreign = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(os.fspath(path)))
        stand_ins: dict[str, Any] = dict.fromkeys([*foreign, "argparse.Namespace"], _Ignored)
        stand_ins["collections.deque"] = lambda *_: []  # The unpickler appends only to real lists.
        with torch.serialization.safe_globals([(each, name) for name, each in stand_ins.items()]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises whatever a foreign file leads it to
        raise DetectorError(
            f"cannot read {path}: {_cause(path, foreign or re.findall(_NEEDED, str(error)))}"
        ) from error
    if isinstance(stored, Mapping):
        others = {} if stored.keys() & _KEYS else {key: each for key, each in stored.items() if _is_state(each)}
        if len(others) > 1:
            raise DetectorError(f"{path} holds tensors under {' and '.join(map(repr, others))}; save one of them alone")
        for state in filter(_is_state, (*map(stored.get, _KEYS), stored, *others.values())):
            return {_WRAPPER_PREFIXES.sub("", str(key)): value for key, value in state.items()}
    if foreign:
        raise DetectorError(f"cannot read {path}: {_cause(path, foreign)}")
    raise DetectorError(f"{path} holds no state dict, bare or under {' or '.join(map(repr, _KEYS))}")


def _is_state(value: Any) -> TypeGuard[State]:
    return isinstance(value, Mapping) and bool(value) and all(map(torch.is_tensor, value.values()))


def _cause(path: str | os.PathLike[str], needed: list[str]) -> str:
    try:
        with open(path, "rb") as file:
            is_archive = file.read(4) == b"PK\x03\x04"
    except OSError as unreadable:
        return unreadable.strerror or str(unreadable)
    if is_archive and not zipfile.is_zipfile(path):
        return "it is damaged or cut short"
    detail = f" (it needs {needed[0]}, which is not loaded for safety)" if needed else ""
    return f"it is not a checkpoint of plain tensors{detail}; write one with torch.save(model.state_dict(), FILE)"


def part_with(keys: Collection[str | None], state: State, source: str) -> State:
    """The part of the state that has most of these keys. Lightning saves a model as an attribute of a larger one."""
    starts = ((key, dot.end()) for key in state for dot in re.finditer(r"^|\.", key))
    counts = Counter(key[:start] for key, start in starts if key[start:] in keys)
    best = sorted(prefix for prefix, count in counts.items() if count == max(counts.values()))
    best = [usual for usual in ("", "model.") if usual in best] or best or [""]
    if len(best) > 1 and best[0]:
        raise DetectorError(f"{source} holds several such models, under {' and '.join(best)}; save one of them alone")
    return {key.removeprefix(best[0]): value for key, value in state.items() if key.startswith(best[0])}


def part_with_heads(state: State, source: str) -> State:
    return part_with({key for layers in HEADS.values() for key in layers}, state, source)


def rows(state: State, key: str | None) -> int:
    """The length of that tensor, or 0 if there is none."""
    return len(state[key]) if key is not None and key in state and state[key].dim() else 0


def counts_in(state: State) -> dict[str, int]:
    """``num_classes`` and ``num_keypoints``, where the state has one of torchvision's heads for them."""
    classes = [rows(state, scores) // max(rows(state, boxes) // 4, 1) for scores, boxes in HEADS.values()]
    counts = {"num_classes": max(classes), "num_keypoints": rows(state, _KEYPOINT_BIAS)}
    return {name: count for name, count in counts.items() if count}


def load_state(model: nn.Module, state: State, source: str, name: str) -> None:
    """``source`` and ``name`` are what an error calls the state and the model."""
    # The model may have wrappers of its own.
    own = {_WRAPPER_PREFIXES.sub("", key): key for key in model.state_dict()}
    state = {own.get(key, key): value for key, value in part_with(own, state, source).items()}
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
