"""The lowering of every op that has a ``header``: its arguments, then the results that it was traced with."""

from typing import Any

from .._compat.dispatcher import find_op
from .._compat.inductor import V, convert_shape_to_inductor
from .._compat.pytree import tree_leaves, tree_map_only
from ..ops.definition import OpDefinition
from .buffers import channels_last_if_free, new_buffer
from .cpp_call import Out, call_cpp


def _prepared(value: Any, kind: str) -> Any:
    if "float" in kind:  # A graph keeps an integer that was passed for a float.
        return tree_map_only(int, float, value)
    return [channels_last_if_free(maps) for maps in value] if kind == "List[Tensor]" else value


def lower_onto_header(op: OpDefinition, *args: Any) -> Any:
    assert op.header
    like, traced = tree_leaves(args)[0], V.graph.current_node.meta["val"]
    results = [new_buffer(like, convert_shape_to_inductor(t.shape), dtype=t.dtype) for t in tree_leaves(traced)]
    kinds = (str(argument.type) for argument in find_op(op.name)._schema.arguments)
    call_cpp(op.header, op.short_name, *map(_prepared, args, kinds), *op.as_outputs(list(map(Out, results))))
    return results if isinstance(traced, list | tuple) else results[0]
