"""Inductor's IR, its table of lowerings and its hooks for graph passes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import compile_fx, config, ir, lowering
from torch._inductor.codegen.common import custom_backend_passes, init_backend_registration
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import resolve_unbacked_bindings

from ..registry import Registry

__all__ = [
    "DTYPE_TO_CPP",
    "V",
    "add_post_grad_passes",
    "add_pre_grad_passes",
    "current_result",
    "first_rows",
    "force_stride_order",
    "ir",
    "is_higher_order",
    "lowering",
    "lowers_ops",
    "returns_to_a_subgraph_caller",
    "set_lowering",
]

GraphPass = Callable[[torch.fx.GraphModule], None]


def set_lowering(registry: Registry, op: Any, function: Callable[..., Any]) -> None:
    # An entry in `user_lowerings` is not enough: Inductor would first register a fallback for the op, which outlives
    # us and has every input copied into the strides that it has in eager.
    registry.set_item(lowering.lowerings, op, function)
    registry.set_item(lowering._maybe_layout_constraints, op, None)


def lowers_ops() -> bool:
    """False if the options ask for every op's eager kernel."""
    return not config.fallback_by_default


def is_higher_order(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def returns_to_a_subgraph_caller(node: torch.fx.Node) -> bool:
    """Inductor itself restores the strides of the outermost graph's outputs, and of no others."""
    return node.op == "output" and "original_output_strides" not in node.meta


def current_result() -> tuple[list[Any], torch.dtype]:
    """The size and dtype that the node being lowered was traced with."""
    value = V.graph.current_node.meta["val"]
    return list(convert_shape_to_inductor(value.shape)), value.dtype


def first_rows(rows: Any, count: Any) -> Any:
    """Binds the current node's unbacked size to the one element of ``count``, and returns that many of ``rows``."""
    node = V.graph.current_node
    for symbol in resolve_unbacked_bindings(V.graph.sizevars.shape_env, node.meta.get("unbacked_bindings")) or ():
        scalar = ir.DynamicScalar(symbol, (), count)
        scalar.name = V.graph.register_buffer(scalar)
        V.graph.register_operation(scalar)
    (size,), _ = current_result()
    # `lowering.slice_` would take the node's unbacked symbol for one of its own.
    return ir.TensorBox(ir.SliceView.create(rows.data, 0, 0, size, clamp=False))


def add_pre_grad_passes(registry: Registry, run: GraphPass) -> None:
    # Not through `config.pre_grad_custom_pass`: that slot is per thread, and a user's `options=` replace it.
    stock = compile_fx.pre_grad_passes

    @functools.wraps(stock)
    def pre_grad_passes(module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> torch.fx.GraphModule:
        run(module)
        return stock(module, *args, **kwargs)

    registry.set_attr(compile_fx, "pre_grad_passes", pre_grad_passes)


class _BackendPass(CustomGraphModulePass):
    def __init__(self, run: GraphPass, key: Callable[[], str], earlier: CustomGraphModulePass | None) -> None:
        self.run, self.key, self.earlier = run, key, earlier

    def __call__(self, gm: torch.fx.GraphModule) -> None:
        if self.earlier:
            self.earlier(gm)
        self.run(gm)

    def uuid(self) -> str | None:
        earlier = self.earlier.uuid() if self.earlier else ""
        return None if earlier is None else f"{self.key()} {earlier!r}"


def add_post_grad_passes(registry: Registry, devices: Sequence[str], run: GraphPass, key: Callable[[], str]) -> None:
    """``key()`` enters the cache key of every graph, on any device. Lowerings have no other way in."""
    init_backend_registration()  # It resets the table when it first runs.
    for device in devices:
        registry.set_item(custom_backend_passes, device, _BackendPass(run, key, custom_backend_passes.get(device)))
