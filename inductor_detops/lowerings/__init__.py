"""From op to Inductor IR. A file here lowers ops onto their C++ kernels, and ``triton_host`` any op onto Triton."""

import functools
import logging
from typing import Any

from .._compat.dispatcher import OpOverload, bind_arguments, find_op
from .._compat.inductor import GraphLowering, custom_lowering, lowering
from .._compat.pytree import tree_leaves
from .._core import scope
from .._core.registry import Registry
from ..gpu.results import objection
from ..ops.definition import DEFINITIONS, OpDefinition
from ..ops.overriding import torchvision_ops
from ..ops.registration import define
from ..ops.selection import select
from .cuda_graphs import mark_as_waiting
from .header import lower_onto_header

log = logging.getLogger(__name__)

choose = functools.partial(select, trial=objection)


def lower_ops(registry: Registry) -> None:
    """Inductor lowers the detection ops onto our kernels. A lowering of the user's own stays."""
    for op in torchvision_ops():
        _decomposed(op.name)  # A graph that comes from the cache may call it.
    registry.wrap(GraphLowering, "call_function", _call_function)


@functools.cache
def _decomposed(name: str) -> OpOverload:
    """An op that runs the decomposition. Without ``enable()``, one of torchvision's would run its own kernel."""
    op, twin = DEFINITIONS[name], f"detops::_decomposed_{DEFINITIONS[name].short_name}"
    if op.schema or not op.decomposition:
        return find_op(name)
    define(twin, str(find_op(name)._schema).removeprefix(name), op, op.load("decomposition"))
    return find_op(twin)


def _call_function(stock: Any, graph: GraphLowering, target: Any, args: Any, kwargs: Any) -> Any:
    op = DEFINITIONS.get(target.name()) if isinstance(target, OpOverload) else None
    if op is None or custom_lowering(target):
        return stock(graph, target, args, kwargs)
    return _lower(op, *bind_arguments(target, args, kwargs).values())


def _lower(op: OpDefinition, *args: Any) -> Any:
    first = next(leaf for leaf in tree_leaves(args) if hasattr(leaf, "get_device"))
    device = first.get_device()
    choice = choose(op, device, scope.current())
    fields = {"detops_op": op.name, "detops_device": device.type, "detops_path": choice.path}
    if choice.is_ours:
        log.info("%s on %s runs its %s kernel.", op.name, device.type, choice.path, extra=fields)
    else:
        log.warning("%s on %s falls back to %s: %s.", op.name, device.type, *choice, extra=fields)

    if choice.path == "C++":
        return op.load("cpp")(*args) if op.cpp else lower_onto_header(op, *args)
    if choice.path == "Triton":
        from .triton_host import InductorHost  # Triton is imported only once a GPU's tensors come by.

        return op.load("triton")(InductorHost(first), *args)
    if device.type != "cpu" and (choice.path == "decomposition" or op.schema):
        mark_as_waiting()
    target = _decomposed(op.name) if choice.path == "decomposition" else find_op(op.name)
    return lowering.fallback_handler(target, add_to_fallback_set=False)(*args)
