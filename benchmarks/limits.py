"""The stages of Mask R-CNN, the work that each cannot avoid, and how fast this machine does such work."""

import contextlib
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from .work import Work

_TRIES = 8
_CONVOLUTION = (1, 256, 96, 128), (256, 256, 3, 3)


@dataclass(frozen=True)
class Stage:
    """
    Attributes:
        modules: Those whose code it is. A module inside one of them can belong to another stage.
        moves: The modules whose results it reads or writes. The model itself is ``""``.
    """

    name: str
    modules: tuple[str, ...]
    moves: tuple[str, ...]


STAGES = (
    Stage("transform", ("transform",), ("transform",)),
    Stage("backbone", ("backbone.body",), ("transform", "backbone.body")),
    Stage("FPN", ("backbone.fpn",), ("backbone.body", "backbone.fpn")),
    Stage("RPN head", ("rpn.head",), ("backbone.fpn", "rpn.head")),
    Stage("proposals", ("rpn",), ("rpn.head", "rpn")),
    Stage("RoIAlign for boxes", ("roi_heads.box_roi_pool",), ("backbone.fpn", "roi_heads.box_roi_pool")),
    Stage(
        "box head",
        ("roi_heads.box_head", "roi_heads.box_predictor"),
        ("roi_heads.box_roi_pool", "roi_heads.box_predictor"),
    ),
    Stage("detections", ("roi_heads",), ("roi_heads.box_predictor",)),
    Stage("RoIAlign for masks", ("roi_heads.mask_roi_pool",), ("roi_heads.mask_roi_pool",)),
    Stage("mask head", ("roi_heads.mask_head", "roi_heads.mask_predictor"), ("roi_heads.mask_roi_pool", "roi_heads")),
    Stage("pasting", (), ("",)),
)


def _stage_of(module: str) -> str:
    inside = [(len(m), stage.name) for stage in STAGES for m in stage.modules if f"{module}.".startswith(f"{m}.")]
    return max(inside)[1]


def _bytes(value: Any) -> int:
    leaves = [getattr(leaf, "tensors", leaf) for leaf in tree_leaves(value)]  # an ImageList holds its batch
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))


def stage_loads(work: Work) -> dict[str, dict[str, float]]:
    """From one eager call: the FLOPs of direct convolutions and products, and each input, weight and result once."""
    model: Any = work.function
    results: dict[str, int] = {}
    with contextlib.ExitStack() as hooks, FlopCounterMode(display=False) as counter:
        for name in {name for stage in STAGES for name in stage.moves}:
            record = partial(lambda name, _, __, result: results.update({name: _bytes(result)}), name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(record))
        work.call(model)
    loads = {stage.name: {"flops": 0.0, "bytes": sum(results[name] for name in stage.moves)} for stage in STAGES}
    flops = counter.get_flop_counts()
    for name, layer in model.named_modules():
        if weights := _bytes(list(layer.parameters(recurse=False))):
            loads[_stage_of(name)]["bytes"] += weights
            loads[_stage_of(name)]["flops"] += sum(flops.get(f"{type(model).__name__}.{name}", {}).values())
    return loads


def _best_rate(amount: int, call: Callable[[], Any]) -> float:
    return amount / min(timeit.repeat(call, number=1, repeat=_TRIES))


def machine_rates() -> dict[str, float]:
    """The better of torch's matrix product and oneDNN's direct convolution, and a copy that no cache holds."""
    matrix = torch.randn(1536, 1536)
    product = torch.empty_like(matrix)
    image, weight = (torch.randn(shape).to(memory_format=torch.channels_last) for shape in _CONVOLUTION)
    source, target = torch.ones(2, 2**26)
    return {
        "flops_per_second": max(
            _best_rate(2 * len(matrix) ** 3, lambda: torch.mm(matrix, matrix, out=product)),
            _best_rate(2 * image[0, 0].numel() * weight.numel(), lambda: torch.conv2d(image, weight, padding=1)),
        ),
        "bytes_per_second": _best_rate(2 * source.nbytes, lambda: target.copy_(source)),
    }
