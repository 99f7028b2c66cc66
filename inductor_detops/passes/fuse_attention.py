"""Recognises deformable attention in its usual spelling, and gives it to ``ms_deform_attn``.

The spelling is a ``grid_sample`` for each level, joined along the points, times the weights and summed over the points.
Libraries differ in how they cut up the values and the locations beforehand, so that part is left alone: each row of
``grid_sample``'s batch becomes an image with one head. Inductor fuses the copies that this makes with those before it.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._compat.dispatcher import find_op
from .._compat.shapes import has_example_value, is_known
from .._core.precision import widen
from .._core.settings import Settings
from ..lowerings import choose
from ..ops.definition import DEFINITIONS
from ..ops.deform_attn import shapes_as_tensor
from .nodes import add_call, has_value, replace, value_of

aten = torch.ops.aten
_OP = "detops::ms_deform_attn"
_OFF_THE_MAP = -5.0
_BILINEAR_WITH_ZEROS = {"mode": ("bilinear", 0), "padding_mode": ("zeros", 0), "align_corners": (False, None)}
_MUTATING = {getattr(operator, name) for name in vars(operator) if name.startswith("__i") and name.endswith("__")}
_PURE = torch.nn.functional.grid_sample, torch.nn.functional.softmax, getattr
_TRANSFORMS = "_increment_nesting", "_enter_dual_level"  # vmap, torch.func and forward mode: our op has no rules there.


def fuse_attention(module: GraphModule, settings: Settings) -> None:
    if any(_target_name(node).endswith(_TRANSFORMS) for node in module.graph.nodes):
        return
    for node in list(module.graph.nodes):
        found = _match(node)
        if found and choose(DEFINITIONS[_OP], value_of(node).device, settings).is_ours:
            samples, weights, steps = found
            maps, grids = ([_argument(each, *place) for each in samples] for place in ((0, "input"), (1, "grid")))
            with module.graph.inserting_before(node):
                joined = add_call(node, _as_arguments, maps, grids, weights, value_of(node).dtype)
                sums = add_call(node, find_op(_OP), *(add_call(node, operator.getitem, joined, i) for i in range(4)))
                result = add_call(node, aten.contiguous.default, add_call(node, aten.transpose.int, sums, 1, 2))
            replace(result, node, *steps, *samples)


def _target_name(node: Node) -> str:
    """The same for a method, a function and an overload."""
    return (node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")).partition(".")[0]


def _is_pure(node: Node) -> bool:
    """A call of PyTorch's own that changes no tensor and no mode."""
    name, target = _target_name(node), node.target
    if name.endswith("_") or name.startswith("set") or "out" in node.kwargs or target in _MUTATING:
        return False
    is_aten = getattr(target, "overloadpacket", target) is getattr(aten, name, None)
    is_function = target in (*_PURE, getattr(torch, name, None), getattr(operator, name, None))
    return node.op in ("call_method", "get_attr") or is_aten or is_function


def _name(node: Any) -> str:
    return _target_name(node) if isinstance(node, Node) and has_value(node) and _is_pure(node) else ""


def _argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def _is_step(node: Any, *names: str) -> bool:
    return _name(node) in names and len(node.users) == 1 and isinstance(value_of(node), torch.Tensor)


def _match(total: Node) -> tuple[list[Node], Node, list[Node]] | None:
    """The calls of ``grid_sample``, the weights, and the nodes between those and the sum, last one first."""
    if _name(total) != "sum" or len(total.args) + len(total.kwargs) != 2:
        return None
    product = _argument(total, 0, "input")
    if _argument(total, 1, "dim") not in (-1, 3, [-1], [3]) or not _is_step(product, "mul") or len(product.args) != 2:
        return None
    for joined, weights in product.args, product.args[::-1]:
        steps = _joining(joined)
        samples = list(_argument(steps[-1], 0, "tensors")) if steps else []
        if samples and all(map(_is_plain_sampling, samples)) and _fits(weights, value_of(joined)):
            is_safe = len(set(samples)) == len(samples) and weights is not joined and _can_wait(min(samples), total)
            return (samples, weights, [product, *steps]) if is_safe else None
    return None


def _joining(node: Any) -> list[Node]:
    if _is_step(node, "cat", "concat", "concatenate") and _argument(node, 1, "dim") in (-1, 3):
        return [node] if isinstance(_argument(node, 0, "tensors"), list | tuple) else []
    if _is_step(node, "flatten") and _argument(node, 1, "start_dim") in (-2, 3) and value_of(node).dim() == 4:
        stack = _argument(node, 0, "input")
        if _is_step(stack, "stack") and _argument(stack, 1, "dim") in (-2, 3):
            return [node, stack] if isinstance(_argument(stack, 0, "tensors"), list | tuple) else []
    return []


def _is_plain_sampling(node: Any) -> bool:
    if not (_is_step(node, "grid_sample", "grid_sampler", "grid_sampler_2d") and value_of(node).dim() == 4):
        return False
    options = enumerate(_BILINEAR_WITH_ZEROS.items(), 2)
    is_plain = all(_argument(node, index, name, allowed[0]) in allowed for index, (name, allowed) in options)
    points = value_of(node).shape[3]
    has_points = (isinstance(points, int) or has_example_value(points)) and is_known(points > 0)
    return is_plain and has_points and "interpolation_mode" not in node.kwargs


def _fits(weights: Any, joined: torch.Tensor) -> bool:
    """One weight for all channels of each point."""
    given = value_of(weights) if isinstance(weights, Node) and has_value(weights) else None
    if not (isinstance(given, torch.Tensor) and given.dim() == 4 and given.is_floating_point()):
        return False
    wanted = joined.shape[0], 1, *joined.shape[2:]
    return all(is_known(size == other) for size, other in zip(given.shape, wanted, strict=True))


def _can_wait(node: Node, last: Node) -> bool:
    """The new op reads the maps and the grids later than ``grid_sample`` did."""
    while node is not last and _is_pure(node):
        node = node.next
    return node is last


def _as_arguments(maps: list[Any], grids: list[Any], weights: Any, dtype: torch.dtype) -> tuple[Any, ...]:
    """AOTAutograd traces into this. A level with fewer points than another gets spare ones, of no weight."""
    counts, pad = [int(grid.shape[2]) for grid in grids], torch.nn.functional.pad
    value = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1)[:, :, None]
    weights = weights.transpose(1, 2)
    if min(counts) < (most := max(counts)):
        grids = [pad(grid, (0, 0, 0, most - grid.shape[2]), value=_OFF_THE_MAP) for grid in grids]
        weights = torch.cat([pad(part, (0, most - part.shape[3])) for part in weights.split(counts, 3)], 3)
    locations = (widen(torch.stack(grids, 2))[:, :, None] + 1) / 2
    shapes = shapes_as_tensor([level.shape[2:] for level in maps], value)
    return value.to(dtype), shapes, locations, weights.unflatten(3, (len(maps), most))
