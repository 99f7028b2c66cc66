"""Ops that treat each row alone. They run on the twins as they are."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ..passes.nodes import arguments_of, value_of
from .builder import NotPadded, aten, prims, shape_of
from .twins import Twins, rule, size_given

_MIXES = "it mixes the rows"


def _overloads(names: str) -> list[Any]:
    return [
        getattr(getattr(aten, packet), name or "default")
        for packet, _, name in (n.partition(".") for n in names.split())
    ]


@rule(prims.convert_element_type.default, prims.fma.default, prims.iota.default)
@rule(*_overloads("alias copy detach expand permute unsqueeze squeeze.dim squeeze.dims t transpose.int"))
@rule(*_overloads("empty.memory_format empty_permuted full_like fill.Scalar"))
def elementwise(twins: Twins, node: Node) -> Any:
    return twins.again(node)


@rule(aten.arange.start_step)
def _arange(twins: Twins, node: Node) -> Any:
    given = arguments_of(node)
    if not (isinstance(given["step"], int) and given["step"] > 0):
        raise NotPadded("it may count downwards")
    return twins.again(node, end=twins.counts.bound(size_given(given["end"])))


@rule(aten._to_copy.default)
def _cast(twins: Twins, node: Node) -> Any:
    if value_of(node).device != twins.counts.device:
        raise NotPadded("it leaves the device")
    return twins.again(node)


@rule(aten.full.default, aten.scalar_tensor.default)
def _full(twins: Twins, node: Node) -> Any:
    if node.args[-1] in twins.numbers and isinstance(value_of(node.args[-1]), torch.SymInt) and not shape_of(node):
        return twins.build.cast(twins.counts.tensor(size_given(node.args[-1])), value_of(node).dtype)
    return twins.again(node)


@rule(*_overloads("div.Tensor_mode floor_divide remainder.Tensor remainder.Scalar_Tensor fmod.Tensor"))
def _divide(twins: Twins, node: Any) -> Any:
    """An integer that is divided by padding could be divided by zero."""
    divisor = node.args[1]
    return twins.again(node, **({"other": twins.filled(divisor, 1)} if divisor in twins.of else {}))


@rule(operator.getitem)
def _pick(twins: Twins, node: Any) -> Any:
    return twins[node.args[0]][node.args[1]]


@rule(*_overloads("select.int unbind.int split.Tensor select_scatter slice_scatter flip cumsum _softmax _log_softmax"))
@rule(*_overloads("amax amin argmax argmin max.dim min.dim sum.dim_IntList mean.dim prod.dim_int any.dim any.dims"))
@rule(prims.rev.default, prims.prepare_softmax_online.default, *_overloads("var.correction var_mean.correction"))
def along_other_axes(twins: Twins, node: Any) -> Any:
    given = arguments_of(node)
    dims = given["dim" if "dim" in given else "dims"]
    dims = [dims] if isinstance(dims, int) else dims or range(value_of(node.args[0]).dim())
    if any(twins.is_padded_along(node.args[0], dim) for dim in dims):
        raise NotPadded(_MIXES)
    return twins.again(node)


@rule(aten.constant_pad_nd.default)
def _pad(twins: Twins, node: Any) -> Any:
    tensor, widths = node.args[:2]
    if any(width != 0 and twins.is_padded_along(tensor, -1 - place // 2) for place, width in enumerate(widths)):
        raise NotPadded(_MIXES)
    return twins.again(node)


@rule(aten.repeat.default)
def _repeat(twins: Twins, node: Any) -> Any:
    tensor, repeats = node.args
    if any(
        times != 1 and twins.is_padded_along(tensor, -1 - place)
        for place, times in enumerate(repeats[::-1][: len(shape_of(tensor))])
    ):
        raise NotPadded(_MIXES)
    return twins.again(node)


@rule(aten.mm.default, aten.addmm.default, aten.bmm.default, costly=True)
def _product(twins: Twins, node: Any) -> Any:
    if twins.is_padded_along(node.args[-1], -2):
        raise NotPadded(_MIXES)
    return twins.again(node)


@rule(aten.convolution.default, costly=True)
@rule(prims._low_memory_max_pool_with_offsets.default)
@rule(*_overloads("_native_batch_norm_legit_no_training native_group_norm native_layer_norm grid_sampler_2d"))
@rule(
    *_overloads(
        "max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d upsample_bilinear2d.vec upsample_nearest2d.vec"
    )
)
def _on_a_batch(twins: Twins, node: Any) -> Any:
    batched = node.args[: 2 if node.target is aten.grid_sampler_2d.default else 1]
    if any(each not in batched or twins.axis(each) != 0 for each in node.all_input_nodes if each in twins.of):
        raise NotPadded(_MIXES)
    return twins.again(node)
