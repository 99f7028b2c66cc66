"""Finds a model's score threshold, IoU threshold and most detections by their names, and feeds them from tensors."""

import contextlib
import inspect
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from .._compat.export import assert_dtype
from .._compat.shapes import set_typical_value
from ..decompositions.tracing import assert_all
from ..integrations.thresholds import NAMES, is_number, thresholds_of
from ..ops.ranking import widest_float
from .calls import THRESHOLDS

_CANNOT = "The model cannot be exported with thresholds=True"
_PROPOSES = re.compile(r"(^|[._ ])rpn|proposal", re.IGNORECASE)


@dataclass(frozen=True)
class Threshold:
    """An attribute of the submodule at ``path``, or with no path a parameter of the model's ``forward``."""

    path: str | None
    name: str
    value: Any

    def __str__(self) -> str:
        if self.path is None:
            return f"the parameter {self.name} of forward"
        return ".".join(filter(None, ["model", self.path, self.name]))


def find_thresholds(model: nn.Module) -> list[Threshold]:
    """Of several with such a name, the one that is nearest to the caller. Those for proposals are not meant."""
    parameters = list(inspect.signature(model.forward).parameters.values())[1:]
    levels = {0: [Threshold(None, each.name, each.default) for each in parameters]}
    for path, part in model.named_modules():
        if not path or not _PROPOSES.search(f"{path} {type(part).__name__}"):
            level = levels.setdefault(path.count(".") + 2 if path else 1, [])
            level += [Threshold(path, name, value) for name, value in thresholds_of(part).items()]
    return [_nearest(role, [levels[depth] for depth in sorted(levels)]) for role in THRESHOLDS]


def _nearest(role: str, levels: list[list[Threshold]]) -> Threshold:
    for level in levels:
        found = [each for each in level if each.name in NAMES[role]]
        if len(found) > 1:
            raise ValueError(
                f"{_CANNOT}: its {role} could be {' or '.join(map(str, found))}. "
                f"Give forward a parameter {role}, and pass it on to where it is meant."
            )
        if found:
            return found[0]
    raise ValueError(
        f"{_CANNOT}: its {role} was not found. It must be a parameter of forward, or a number that the model or a "
        f"submodule has as an attribute, with one of these names: {', '.join(NAMES[role])}."
    )


def example_thresholds(found: list[Threshold], device: torch.device) -> list[Tensor]:
    values = [
        each.value if is_number(each.value) else usual for each, usual in zip(found, (0.5, 0.5, 100), strict=True)
    ]
    values[2] = max(0, min(values[2], 2**31))
    return [torch.tensor(v, dtype=dtype, device=device) for v, dtype in zip(values, THRESHOLDS.values(), strict=True)]


def call_with(model: nn.Module, images: list[Tensor], found: list[Threshold], given: list[Tensor]) -> Any:
    for tensor in given:
        assert_dtype(tensor)
    assert_all(given[2] >= 0, "max_detections is negative, but must be at least 0.")
    most = given[2].clamp(min=0).item()
    torch._check(most >= 0)
    set_typical_value(most, 100)
    return call_at(model, images, found, [_as_written(given[0]), _as_written(given[1]), most])


def call_at(model: nn.Module, images: list[Tensor], found: list[Threshold], values: Sequence[Any]) -> Any:
    """For use within ``restoring``: Dynamo could not put the attributes back after an error."""
    options = {}
    for threshold, value in zip(found, values, strict=True):
        if threshold.path is None:
            options[threshold.name] = value
        else:
            setattr(model.get_submodule(threshold.path), threshold.name, value)
    return model(images, **options)


@contextlib.contextmanager
def restoring(model: nn.Module, found: list[Threshold]) -> Iterator[None]:
    held = [(vars(model.get_submodule(each.path)), each.name) for each in found if each.path is not None]
    before = [{name: own[name]} if name in own else {} for own, name in held]
    try:
        with warnings.catch_warnings() if held else contextlib.nullcontext():
            for _, name in held:
                warnings.filterwarnings("ignore", f"(?s).*({name}.*assigned during export|side effects happened)")
            yield
    finally:
        for (own, name), value in zip(held, before, strict=True):
            own.pop(name, None)
            own.update(value)


def _as_written(threshold: Tensor) -> Tensor:
    """The float64 of up to six decimals that was rounded to this float32, if there is one.

    NMS compares an fp32 IoU with a float64 threshold. So an IoU of 3/10 is above 0.3, but not above ``tensor(0.3)``.
    """
    wide = threshold.to(widest_float(threshold.device))
    decimal = (wide * 1e6).round() / torch.full_like(wide, 1e6)
    return torch.where(decimal.to(threshold.dtype) == threshold, decimal, wide)


def check_effect(program: ExportedProgram, found: list[Threshold]) -> None:
    inputs = program.graph.find_nodes(op="placeholder")[-len(THRESHOLDS) :]
    read: set[Node] = {program.graph.output_node()}
    for node in reversed(program.graph.nodes):
        schema = getattr(node.target, "_schema", None)
        if node in read or (schema and schema.is_mutable):
            read.update(node.all_input_nodes)
    for role, node, threshold in zip(THRESHOLDS, inputs, found, strict=True):
        if node not in read:
            raise ValueError(
                f"{_CANNOT}: {threshold} was taken for its {role}, but has no effect on the results. "
                f"The model must read it in each call, and not use a copy that it made earlier."
            )
