"""Three faults that training meets once a graph has sizes that depend on data.

- The partitioner hands the backward graph only those unbacked symbols that came from ``item()``. If a saved tensor has
  ``u0 + u1`` rows, as the RoIs of two images do, the backward graph cannot recover either symbol and fails to compile.
- If a saved tensor's strides are unbacked, Inductor neither keeps them nor tells the backward graph which it chose.
- Under ``DistributedDataParallel`` Dynamo cuts a graph at the gradient buckets, and the pieces lack the symbols that
  earlier pieces define. Such a graph stays whole, so its gradients are exchanged after its backward, not during it.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._functorch import partitioners
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ..registry import Registry
from .shapes import without_max_one

log = logging.getLogger(__name__)


def install(registry: Registry) -> None:
    bindings = _with_tensor_sizes(partitioners.find_symbol_binding_fx_nodes)
    registry.set_attr(partitioners, "find_symbol_binding_fx_nodes", bindings)
    registry.set_attr(GraphLowering, "output", _keeping_unbacked_strides(GraphLowering.output))
    registry.set_attr(DDPOptimizer, "compile_fn", _whole_if_unbacked(DDPOptimizer.compile_fn))


def _with_tensor_sizes(stock: Callable[[torch.fx.Graph], dict[Any, torch.fx.Node]]) -> Callable[..., Any]:
    def find(graph: torch.fx.Graph) -> dict[Any, torch.fx.Node]:
        bindings = stock(graph)
        for node in list(graph.nodes):
            value = node.meta.get("val")
            if node.op != "call_function" or not isinstance(value, torch.Tensor):
                continue
            for dim, size in enumerate(value.shape):
                symbol = size.node.expr if isinstance(size, torch.SymInt) else None
                if (
                    symbol is not None
                    and symbol.is_Symbol
                    and symbol not in bindings
                    and has_free_unbacked_symbols(size)
                ):
                    with graph.inserting_after(node):
                        bindings[symbol] = graph.call_function(torch.ops.aten.sym_size.int, (node, dim))
                    bindings[symbol].meta["val"] = size
        return bindings

    return find


def _keeping_unbacked_strides(stock: Callable[..., Any]) -> Callable[..., Any]:
    def output(self: GraphLowering, target: str, args: Any, kwargs: Any) -> Any:
        traced = self.current_node.meta.get("original_output_strides")
        if traced and not (self.is_inference or self.is_backward) and isinstance(args[0], list | tuple):
            args = (tuple(_as_traced(*pair) for pair in zip(args[0], traced, strict=True)), *args[1:])
        return stock(self, target, args, kwargs)

    return output


def _as_traced(result: Any, traced: Any) -> Any:
    if not isinstance(result, ir.TensorBox) or not has_free_unbacked_symbols(traced or ()):
        return result
    strides = [without_max_one(stride) for stride in ir.convert_shape_to_inductor(traced)]
    stored = ir.ExternKernel.realize_input(result)
    if not isinstance(stored.get_layout(), ir.FlexibleLayout):
        triples = zip(stored.get_size(), stored.get_stride(), strides, strict=True)
        if all(size == 1 or without_max_one(have) == wanted for size, have, wanted in triples):
            return result
    stored = ir.ExternKernel.require_exact_strides(stored, strides)
    return stored if isinstance(stored, ir.TensorBox) else ir.TensorBox(stored)


def _whole_if_unbacked(stock: Callable[..., Any]) -> Callable[..., Any]:
    def compile_fn(self: DDPOptimizer, module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        values = (node.meta.get("example_value") for node in module.graph.nodes)
        if not any(isinstance(value, torch.Tensor) and has_free_unbacked_symbols(value) for value in values):
            return stock(self, module, *args, **kwargs)
        log.info("A graph with data-dependent sizes is not cut at DistributedDataParallel's buckets.")
        return self.backend_compile_fn(module, *args, **kwargs)

    return compile_fn
