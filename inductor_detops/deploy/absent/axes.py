"""Along which axes an op can be cut short: the first rows of its result need only the first rows of its inputs."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from ..._compat.pytree import tree_leaves
from ..._compat.shapes import expression
from ...passes.nodes import arguments_of, value_of

Links = dict[Node, int] | None  # The inputs that are cut along with the result, each with its axis. None if it cannot.
_RULES: dict[str, Callable[[Any, int], Links]] = {}
ROI_OPS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "multiscale_roi_align", "roi_align_rotated")


def name_of(node: Any) -> str:
    """Of an op of PyTorch's, torchvision's or ours, without its overload."""
    namespace, _, name = getattr(getattr(node.target, "_schema", None), "name", "").partition("::")
    return name if namespace in ("aten", "torchvision", "detops") else ""


def shape(node: Node) -> list[sympy.Expr]:
    """Of several results, the first one's."""
    return [expression(size) for size in tree_leaves(value_of(node))[0].shape]


def holds_tensors(node: Any) -> bool:
    return isinstance(node, Node) and any(isinstance(each, Tensor) for each in tree_leaves(node.meta.get("val"))[:1])


def tensors_of(node: Node) -> list[Node]:
    return list(filter(holds_tensors, node.all_input_nodes))


def are_equal(first: Any, second: Any) -> bool:
    return first == second or sympy.expand(first - second) == 0


def is_pointwise(node: Any) -> bool:
    tags = node.target.tags if name_of(node) else ()
    return _RULES.get(name_of(node)) is _aligned or (torch.Tag.pointwise in tags and not node.is_impure())


def links(node: Any, axis: int) -> Links:
    if node.target is operator.getitem:
        return {node.args[0]: axis} if len(shape(node)) == len(shape(node.args[0])) else None
    rule = _aligned if is_pointwise(node) else _RULES.get(name_of(node))
    return rule(node, axis) if rule else None


def is_reshape(node: Any) -> bool:
    name = name_of(node)
    if name in ("slice", "select"):
        before = shape(node.args[0])
        return before[arguments_of(node)["dim"]] == 1 if name == "select" else before == shape(node)
    return name in ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze") and "dtype" not in arguments_of(node)


def axis_after_reshape(node: Any, axis: int, slots: int) -> int | None:
    """The axis of the result that starts where the input's does, and still holds whole slots."""
    outer, after = math.prod(shape(node.args[0])[:axis]), shape(node)
    starts = (index for index in range(len(after)) if are_equal(math.prod(after[:index]), outer))
    return next((index for index in starts if share_of(after[index], slots) is not None), None)


def share_of(size: sympy.Expr, slots: int) -> Any:
    """Each slot's, or None if they cannot have the same."""
    shares = (size / slots, sympy.expand(size / slots))
    return next((each for each in shares if all(part.is_Integer for part in each.atoms(sympy.Rational))), None)


def dims_of(node: Any) -> set[int]:
    """Those that an op with a ``dim`` works along."""
    given, first = arguments_of(node), tensors_of(node)[0]
    rank = max(len(shape(node)), len(shape(first)), 1)
    dims = given.get("dim", given.get("dims"))
    return {dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}


def _rule(names: str) -> Callable[[Callable[[Any, int], Links]], Any]:
    def register(function: Callable[[Any, int], Links]) -> Any:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _broadcast(node: Node, axis: int, inputs: list[Node]) -> dict[Node, int]:
    result = shape(node)
    axes = {each: axis - len(result) + len(shape(each)) for each in inputs}
    return {each: own for each, own in axes.items() if own >= 0 and (shape(each)[own] != 1 or result[axis] == 1)}


@_rule("_to_copy alias clone contiguous copy detach fill masked_fill type_as where __and__ __or__ __xor__ floor_divide")
@_rule("empty_like full_like ones_like zeros_like celu elu gelu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid")
@_rule("mish relu6 rsub selu silu softplus")
def _aligned(node: Node, axis: int) -> Links:
    is_filter = name_of(node) == "where" and len(node.args) == 1
    return None if is_filter else _broadcast(node, axis, tensors_of(node))


@_rule("expand")
def _expand(node: Node, axis: int) -> Links:
    return _broadcast(node, axis, tensors_of(node))


# What these give for one image changes if another is repeated, should they work along the batch.
MIXING = "argmax argmin argsort cumsum flip linalg_vector_norm log_softmax logsumexp mean median prod roll softmax sort"
MIXING += " _log_softmax _softmax std sum topk var var_mean count_nonzero cumprod logcumsumexp nansum"


@_rule(f"{MIXING} all amax amin any max min glu")
@_rule("cat gather select select_scatter slice slice_scatter split split_with_sizes stack unbind")
def _along_other_axes(node: Node, axis: int) -> Links:
    if "other" in arguments_of(node):  # `max` and `min` of two tensors
        return _aligned(node, axis)
    dims, result, found = dims_of(node), shape(node), {}
    for each in tensors_of(node):
        before = shape(each)
        if len(before) > len(result):
            found[each] = [index for index in range(len(before)) if index not in dims][axis]
        elif axis in dims:
            return None
        else:
            found[each] = axis - (len(before) < len(result) and axis > min(dims))
        if found[each] >= len(before) or not are_equal(before[found[each]], result[axis]):
            return None
    return found


@_rule("index_select")
def _index_select(node: Any, axis: int) -> Links:
    source, _, rows = node.args
    return {source: axis} if axis not in dims_of(node) else {rows: 0} if shape(rows) else None


@_rule("index")
def _index(node: Any, axis: int) -> Links:
    source, indices = node.args
    given = [place for place, each in enumerate(indices) if each is not None]
    if axis < given[0] and given[-1] - given[0] < len(given):
        return {source: axis}
    if axis or None in indices or any(value_of(each).dtype in (torch.bool, torch.uint8) for each in indices):
        return None
    rank = len(shape(node)) - len(shape(source)) + len(indices)
    rows = {each: 0 for each in indices if len(shape(each)) == rank > 0 and shape(each)[0] == shape(node)[0]}
    # `x[arange(n)[:, None], best]`
    return rows | {source: 0} if indices[0] in rows and _counts_rows(indices[0], shape(source)[0]) else None


def _counts_rows(node: Any, rows: sympy.Expr) -> bool:
    while (is_reshape(node) or name_of(node) == "expand") and shape(node)[:1] == shape(node.args[0])[:1]:
        if name_of(node) == "expand" and len(shape(node)) != len(shape(node.args[0])):
            return False
        node = node.args[0]
    given = arguments_of(node) if name_of(node) == "arange" else {"start": None}
    return (given.get("start", 0), given.get("step", 1)) == (0, 1) and shape(node) == [rows]


@_rule("permute t transpose")
def _permute(node: Any, axis: int) -> Links:
    order = list(range(len(shape(node))))
    if name_of(node) == "permute":
        order = [order[dim] for dim in node.args[1]]
    else:
        first, second = node.args[1:] or (0, -1)
        order[first], order[second] = order[second], order[first]
    return {node.args[0]: order[axis]}


@_rule("repeat")
def _repeat(node: Any, axis: int) -> Links:
    source, times = node.args
    return {source: axis} if len(times) == len(shape(source)) and times[axis] == 1 else None


@_rule("constant_pad_nd pad")
def _pad(node: Any, axis: int) -> Links:
    if arguments_of(node).get("mode", "constant") != "constant":
        return _layer(node, axis)
    return {node.args[0]: axis} if axis < len(shape(node)) - len(node.args[1]) // 2 else None


def uses_batch_statistics(node: Any) -> bool:
    return "batch_norm" in name_of(node) and bool(arguments_of(node).get("training"))


@_rule("conv2d conv_transpose2d convolution deform_conv2d grid_sampler grid_sampler_2d pixel_shuffle pixel_unshuffle")
@_rule("adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d max_pool2d max_pool2d_with_indices")
@_rule("upsample_bicubic2d upsample_bilinear2d _upsample_bilinear2d_aa upsample_nearest2d _upsample_nearest_exact2d")
@_rule("im2col reflection_pad2d replication_pad2d")
def _layer(node: Any, axis: int) -> Links:
    given = arguments_of(node)
    more = [given[name] for name in ("grid", "offset", *["mask"] * bool(given.get("use_mask"))) if name in given]
    return dict.fromkeys([node.args[0], *more], 0) if axis == 0 and len(shape(node.args[0])) == 4 else None


@_rule("_native_batch_norm_legit_no_training batch_norm group_norm instance_norm prelu")
def _by_channel(node: Any, axis: int) -> Links:
    return {node.args[0]: 0} if axis == 0 and not uses_batch_statistics(node) else None


@_rule("conv1d")
def _conv1d(node: Any, axis: int) -> Links:
    return {node.args[0]: 0} if axis == 0 and len(shape(node)) == 3 else None


@_rule("layer_norm linear native_layer_norm rms_norm")
def _on_the_last_axes(node: Any, axis: int) -> Links:
    last = len(arguments_of(node).get("normalized_shape", [None]))
    return {node.args[0]: axis} if axis < len(shape(node)) - last else None


@_rule("baddbmm bmm matmul mm scaled_dot_product_attention")
def _product(node: Any, axis: int) -> Links:
    inputs, rank = tensors_of(node), len(shape(node))
    if any(len(shape(each)) < 2 for each in inputs):
        return None
    if axis < rank - 2:
        return _broadcast(node, axis, inputs)
    has_rows = axis == rank - 2 and name_of(node) in ("matmul", "mm") and len(inputs) == 2
    return {inputs[0]: len(shape(inputs[0])) - 2} if has_rows else None


@_rule(" ".join(ROI_OPS))
def _roi_op(node: Any, axis: int) -> Links:
    given = arguments_of(node)
    return {given[name]: 0 for name in ("rois", "levels") if name in given} if axis == 0 else None
