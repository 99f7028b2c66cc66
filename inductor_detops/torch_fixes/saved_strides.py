"""If a saved tensor's strides are unbacked, Inductor neither keeps them nor tells the backward graph which it chose."""

from typing import Any

from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .._compat.inductor import GraphLowering, boxed, ir
from .._compat.shapes import without_max_one
from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(GraphLowering, "output", _keeping_unbacked_strides)


def _keeping_unbacked_strides(stock: Any, graph: GraphLowering, target: str, args: Any, kwargs: Any) -> Any:
    traced = graph.current_node.meta.get("original_output_strides")
    if traced and not (graph.is_inference or graph.is_backward) and isinstance(args[0], list | tuple):
        args = (tuple(_as_traced(*pair) for pair in zip(args[0], traced, strict=True)), *args[1:])
    return stock(graph, target, args, kwargs)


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
    return boxed(stored)
