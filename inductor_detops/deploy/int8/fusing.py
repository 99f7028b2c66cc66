"""Turns torchao's graph, in which float ops stand between a dequantisation and a quantisation, into ops on bytes.

Inductor has patterns that do this for oneDNN, but only under freezing, and a layer that they miss runs in fp32 without
a word. Here the program itself names the int8 ops, and holds their weights packed.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._compat.pytree import tree_leaves
from ...decompositions.int8 import pack_weight
from ...passes.nodes import arguments_of, only_user, value_of
from .graphs import add_call, add_constant, evaluate, in_layout_of, readers

aten, detops = torch.ops.aten, torch.ops.detops
CLAMPS = (aten.relu.default, aten.hardtanh.default)
POOLS = (detops.multiscale_roi_align.default, torch.ops.torchvision.roi_align.default)
# Each element of their result is one of their input's, so they work on bytes as they are.
MOVES = (
    aten.clone.default,
    aten.flatten.using_ints,
    aten.max_pool2d.default,
    aten.permute.default,
    aten.unflatten.int,
    aten.upsample_nearest2d.vec,
)
_LARGEST = torch.finfo(torch.float32).max


class _Format(NamedTuple):
    step: float
    zero_point: int


def _is(node: Any, name: str) -> bool:
    return isinstance(node, Node) and str(node.target) == f"quantized_decomposed.{name}.default"


def _format_of(conversion: Any) -> _Format:
    return _Format(*conversion.args[1:3])


def _stored_format(node: Node) -> _Format | None:
    """The format in which everything reads the node, if there is one."""
    formats = {_format_of(user) if _is(user, "quantize_per_tensor") else None for user in readers(node)}
    return formats.pop() if len(formats) == 1 else None


def _replace_with_bytes(node: Node, new: Node) -> None:
    for conversion in readers(node):
        conversion.replace_all_uses_with(new)
        node.graph.erase_node(conversion)
    node.replace_all_uses_with(new)


def fuse(module: GraphModule) -> None:
    fuser = _Fuser(module)
    for node in module.graph.nodes:
        with module.graph.inserting_before(node):
            if _is(node, "quantize_per_tensor"):
                node.replace_all_uses_with(_quantize(node.args[0], _format_of(node)))
            elif node.target is aten.conv2d.default and _is(node.args[1], "dequantize_per_channel"):
                fuser.begin(node)
            elif node.target in MOVES and _is(node.args[0], "dequantize_per_tensor"):
                _move(node)
            elif node.target in POOLS and _is(tree_leaves(node.args[0])[0], "dequantize_per_tensor"):
                _pool(node)
            if node in fuser.chains:
                fuser.finish(node)
    for node in module.graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if _is(node.args[0], "dequantize_per_tensor"):
            node.update_arg(0, node.args[0].args[0])
    module.graph.eliminate_dead_code()
    if left := [node.name for node in module.graph.nodes if str(node.target).startswith("quantized_decomposed")]:
        raise RuntimeError(f"quantize() has no int8 form of what reads {', '.join(left)}. Please report this.")


def _quantize(node: Any, format: _Format) -> Node:
    call = partial(add_call, node)
    rounded = call(aten.round.default, call(aten.mul.Tensor, node, 1 / format.step))
    clamped = call(aten.clamp.default, call(aten.add.Tensor, rounded, format.zero_point), 0, 255)
    return call(aten.to.dtype, clamped, torch.uint8)


def _move(node: Any) -> None:
    source, *options = node.args
    moved = source.args[0]
    if node.target is aten.max_pool2d.default:
        # Eager's kernel for channels-last bytes takes no map of over 127 pixels. Inductor makes no copy for this.
        moved = add_call(node, aten.contiguous.default, moved)
    if node.target is not aten.clone.default:
        moved = add_call(node, node.target, moved, *options)
    _replace_with_bytes(node, moved)


def _pool(node: Any) -> None:
    given = arguments_of(node)
    maps, result = tree_leaves(node.args[0]), _format_of(readers(node)[0])
    placed = given["rois"], given.get("levels"), given.get("scales") or [given["spatial_scale"]]
    options = (given[name] for name in ("pooled_height", "pooled_width", "sampling_ratio", "aligned"))
    steps, zero_points = zip(*map(_format_of, maps), strict=True)
    formats = [step / result.step for step in steps], list(zero_points), result.zero_point
    pooled = add_call(node, detops.int8_roi_align.default, [each.args[0] for each in maps], *placed, *options, *formats)
    _replace_with_bytes(node, pooled)


class _Chain(NamedTuple):
    layer: Any
    residual: Any
    low: float
    high: float


class _Fuser:
    """A layer is written where its chain ends, since its residual may be computed after it."""

    def __init__(self, module: GraphModule) -> None:
        self.graph = module.graph
        self.chains: dict[Node, _Chain] = {}
        self.packed: dict[Node, Node] = {}

    def begin(self, layer: Node) -> None:
        last, residual, bounds = layer, None, (-_LARGEST, _LARGEST)
        if add := only_user(layer, aten.add.Tensor):
            residual = next((each for each in add.args if _is(each, "dequantize_per_tensor")), None)
            last = add if residual else layer
        if clamp := only_user(last, *CLAMPS):
            given = arguments_of(clamp)
            last, bounds = clamp, (given.get("min_val", 0.0), given.get("max_val", _LARGEST))
        self.chains[last] = _Chain(layer, residual, *bounds)

    def finish(self, last: Node) -> None:
        layer, residual, *bounds = self.chains.pop(last)
        input, weight, bias, *geometry = layer.args
        stored, given = _stored_format(last), _format_of(input)
        step, zero_point = stored or _Format(1.0, 0)
        filters: Tensor = evaluate(weight.args[0])
        scale = evaluate(weight.args[1]).double() * given.step
        shift = evaluate(bias) - scale * given.zero_point * filters.sum((1, 2, 3))
        added = _format_of(residual) if residual else _Format(0.0, 0)
        shift = (shift - added.step * added.zero_point) / step + zero_point
        bounds = [float(bound / step + zero_point) for bound in bounds]
        if weight.args[0] not in self.packed:
            self.packed[weight.args[0]] = add_constant(layer, pack_weight(filters))
        result = add_call(
            layer,
            detops.int8_convolution.default,
            input.args[0],
            self.packed[weight.args[0]],
            add_constant(layer, (scale / step).float()),
            add_constant(layer, shift.float()),
            residual and residual.args[0],
            added.step / step,
            list(filters.shape[2:]),
            *geometry,
            given.zero_point,
            *(min(max(bound, 0.0), 255.0) if stored else bound for bound in bounds),
            torch.uint8 if stored else value_of(last).dtype,
        )
        if stored:
            _replace_with_bytes(last, result)
        else:
            last.replace_all_uses_with(in_layout_of(last, result))
