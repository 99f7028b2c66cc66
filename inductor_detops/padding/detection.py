"""The detection ops. Each is told which rows are padding, and skips them."""

from typing import Any

import torch
from torch.fx import Node

from .._compat.dispatcher import find_op, has_op
from ..lowerings.nms import MOST_READ
from ..ops.definition import DEFINITIONS
from ..ops.nms import fake_keep
from ..passes.nodes import arguments_of, value_of
from .builder import NotPadded, aten, shape_of
from .counts import Count
from .twins import Twins, rule

SUPPRESSIONS = [find_op(op.name) for op in DEFINITIONS.values() if op.fake is fake_keep and has_op(op.name)]
_ROI_OPS = [
    *(f"torchvision::{name}" for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")),
    *(f"detops::{name}" for name in ("multiscale_roi_align", "roi_align_rotated")),
]


def _masked_nms(twins: Twins, node: Any, size: Any, candidates: Node | None = None) -> list[Node]:
    build, given, (boxes, scores) = twins.build, arguments_of(node), node.args[:2]
    threshold, own = given["iou_threshold"], twins.own_rows(shape_of(boxes)[0])
    if not (isinstance(threshold, Node) and isinstance(value_of(threshold), torch.Tensor)):
        threshold = build.scalar(threshold, torch.float64, twins.counts.device)
    candidates = build(aten.logical_and.default, own, candidates) if candidates else own
    inputs = twins[boxes], twins[scores], twins[given.get("classes")], twins[threshold], candidates
    return build.parts(build(torch.ops.detops.masked_nms.default, *inputs, size))


@rule(*SUPPRESSIONS)
def _suppress(twins: Twins, node: Any) -> Any:
    symbol, among, cap = twins.new_symbol(node, shape_of(node)[0]), shape_of(node.args[0])[0], node.meta.get(MOST_READ)
    keep, count = _masked_nms(twins, node, twins.counts.room(among, cap))
    twins.counts.symbols[symbol] = Count(count, among, cap)
    return keep


@rule(find_op("detops::nms_padded"))
def _suppress_padded(twins: Twins, node: Any) -> Any:
    _, scores, _, size, floor, _ = arguments_of(node).values()
    if size in twins.numbers:
        raise NotPadded("its output_size is a count")
    wide = twins.build.cast(twins[scores], torch.promote_types(value_of(scores).dtype, torch.float32))
    return _masked_nms(twins, node, size, None if floor is None else twins.build(aten.gt.Scalar, wide, floor))


@rule(*map(find_op, _ROI_OPS), costly=True)
def _pool(twins: Twins, node: Any) -> Any:
    given = arguments_of(node)
    if any(each in twins.of and each not in (given["rois"], given.get("levels")) for each in node.all_input_nodes):
        raise NotPadded("the size of its maps depends on data")
    no_level = {"levels": twins.filled(given["levels"], -1)} if "levels" in given else {}
    return twins.again(node, rois=twins.filled(given["rois"], 0), **no_level)


@rule(find_op("detops::heatmap_peaks"))
def _peaks(twins: Twins, node: Any) -> Any:
    if twins.axis(node.args[0]) != 0:
        raise NotPadded("the size of its maps depends on data")
    return twins.again(node, sizes=twins.filled(node.args[1], 1))


@rule(find_op("detops::paste_masks"))
def _paste(twins: Twins, node: Any) -> Any:
    if twins.build.for_inductor:
        raise NotPadded("each row of padding would be a whole image")
    twin: Any = twins.again(node, masks=twins.filled(node.args[0], 0), boxes=twins.filled(node.args[1], 0))
    twins.zeroed.add(twin)
    return twin


@rule(*(find_op(f"detops::{name}") for name in ("nms_rotated_mask", "fast_nms_mask")), costly=True)
def _suppress_ranked(twins: Twins, node: Any) -> Any:
    """The padding ranks last, so it suppresses nothing else."""
    return twins.again(node, boxes=twins.filled(node.args[0], 0))
