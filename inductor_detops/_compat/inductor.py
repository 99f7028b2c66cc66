"""Inductor's IR, its table of lowerings and its hooks for graph passes."""

import inspect
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx, config, freezing, ir, lowering
from torch._inductor.codegen import common as codegen
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.fx_passes import freezing_patterns, mkldnn_fusion
from torch._inductor.graph import GraphLowering
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.pattern_matcher import CallFunction, CallFunctionVarArgs, KeywordArg
from torch._inductor.scheduler import Scheduler
from torch._inductor.scheduler import get_scheduler_node_symbol_uses as symbols_used_by
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import resolve_unbacked_bindings

VIEWS_BYTES_AS_BOOL = torch.__version__ >= "2.14"  # In 2.11 that lowering raises.


def custom_lowering(op: Any) -> Any:
    """The lowering that someone other than Inductor has registered for the op, if any."""
    found = getattr(lowering, "user_lowerings", {}).get(op) or lowering.lowerings.get(op)
    return None if found is None or inspect.unwrap(found).__module__.startswith("torch.") else found


def lowers_ops() -> bool:
    """False if the options ask for every op's eager kernel."""
    return not config.fallback_by_default


def arranges_products() -> bool:
    """Whether the user has Inductor tune matrix products, or lowers them in a way of their own."""
    return bool(config.max_autotune or config.max_autotune_gemm or custom_lowering(torch.ops.aten.addmm.default))


def is_higher_order(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def returns_to_a_subgraph_caller(node: torch.fx.Node) -> bool:
    """Inductor itself restores the strides of the outermost graph's outputs, and of no others."""
    return node.op == "output" and "original_output_strides" not in node.meta


def is_training_graph() -> bool:
    """Whether the graph being compiled is a forward graph that has a backward, or that backward."""
    names = getattr(torch._guards.TracingContext.try_get(), "aot_graph_name", None) or ()
    return any(name.endswith(("forward", "backward")) for name in names)


def current_result() -> tuple[list[Any], torch.dtype]:
    """The size and dtype that the node being lowered was traced with."""
    value = V.graph.current_node.meta["val"]
    return list(convert_shape_to_inductor(value.shape)), value.dtype


def lower_step(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Lowers an ATen call inside the current node, whose unbacked size a fallback would seek in its own result."""
    meta = V.current_node.meta
    with mock.patch.dict(meta):
        meta.pop("unbacked_bindings", None)
        return lowering.lowerings[op](*args, **kwargs)


def boxed(tensor: Any) -> Any:
    """As Inductor's own lowerings take it."""
    return tensor if isinstance(tensor, ir.TensorBox) else ir.TensorBox(tensor)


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


def replace_by_tracing(node: torch.fx.Node, function: Any) -> None:
    """Puts what ``function`` does with the node's arguments in its place, decomposed as Inductor needs."""
    inputs = node.all_input_nodes

    def traced(*values: Any) -> Any:
        return function(*torch.fx.node.map_arg(node.args, dict(zip(inputs, values, strict=True)).__getitem__))

    match: Any = CallFunctionVarArgs(node.target).match(node)
    match.replace_by_example(traced, inputs)
