"""Read a captured graph for data-dependent sizes and for geometry in low precision."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from .._compat.dispatcher import argument_names, as_overload, find_op
from .._compat.pytree import tree_leaves
from ..ops.definition import DEFINITIONS, OpDefinition
from .findings import Note, Place
from .places import is_library, own_frame, place_of
from .recording import Frame, node_stack

_SUMS = {"add", "sub", "iadd", "isub", "add_", "sub_"}
_LEARNED = ("conv", "linear", "matmul", "mm", "bmm", "addmm", "einsum")
_GRID = {torch.bfloat16: "4 px apart above 512", torch.float16: "1 px apart above 1024"}


def detection_op(target: Any) -> OpDefinition | None:
    op = as_overload(target)
    return DEFINITIONS.get(op.name()) if op else None


def geometry_of(op: OpDefinition, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The boxes and RoIs among the arguments of a detection op."""
    given = {**dict(zip(argument_names(find_op(op.name)), args, strict=False)), **kwargs}
    return [given[name] for name in op.boxes if name in given]


def precision_note(place: Place, what: str, dtype: Any) -> Note | None:
    if dtype not in _GRID:
        return None
    name = str(dtype).removeprefix("torch.")
    return Note(**vars(place), reason=f"{what} in {name}, whose values lie {_GRID[dtype]}")


class GraphReader:
    """``running`` is the stack above the frame that the graph came from."""

    def __init__(self, graph: torch.fx.GraphModule, running: Sequence[Frame]) -> None:
        modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
        self.nodes = [node for module in modules for node in module.graph.nodes if node.op.startswith("call_")]
        self._running = list(running)

    def place(self, node: Node | None) -> Place:
        stack = self._running + (node_stack(node) if node else [])
        return place_of(own_frame(stack)) if stack else Place("<unknown>", 0, "", "")

    def start(self) -> Place:
        """Where the first operation that the model itself asks for is."""
        own = (node for node in self.nodes if not all(is_library(frame.file) for frame in node_stack(node)))
        return self.place(next(own, self.nodes[0] if self.nodes else None))

    def sizes(self) -> Iterator[Note]:
        for node in self.nodes:
            if node.meta.get("unbacked_bindings"):
                is_tensor = any(map(torch.is_tensor, tree_leaves(node.meta.get("example_value"))))
                name = "indexing" if _name(node) == "getitem" else _name(node) + "()" * ("::" not in _name(node))
                reason = f"the size of the result of {name}" if is_tensor else f"the number that {name} gives"
                yield Note(**vars(self.place(node)), reason=reason)

    def low_precision(self) -> Iterator[Note]:
        for node in self.nodes:
            suspects = []
            if op := detection_op(node.target):
                for boxes in geometry_of(op, node.args, dict(node.kwargs)):
                    suspects += [(source, "coordinates are computed") for source in _narrow_sums(boxes)]
                    if not suspects:
                        suspects.append((boxes, f"{op.name} is given coordinates"))
            elif _joins_corners(node):
                suspects.append((node, "coordinates are computed"))
            for suspect, what in suspects:
                place = self.place(suspect if what == "coordinates are computed" else node)
                if note := precision_note(place, what, _dtype(suspect)):
                    yield note


def _name(node: Node) -> str:
    op = as_overload(node.target)
    return op.name().partition(".")[0] if op else getattr(node.target, "__name__", str(node.target))


def _dtype(node: Any) -> Any:
    return getattr(node.meta.get("example_value"), "dtype", None) if isinstance(node, Node) else None


def _joins_corners(node: Node) -> bool:
    """Whether it stacks four sums, as every box decoder does."""
    parts = node.args[0] if _name(node) in ("stack", "cat") and node.args else None
    if not isinstance(parts, list | tuple) or not all(isinstance(p, Node) and _name(p) in _SUMS for p in parts):
        return False
    return len(parts) == 4 or (len(parts) == 2 and str(node.meta["example_value"].shape[-1]) == "4")


def _narrow_sums(start: Node) -> Iterator[Node]:
    """The nearest half-precision sums that feed ``start``. A cast up afterwards does not bring their digits back."""
    pending, seen = [start], {start}
    while pending:
        node = pending.pop()
        dtype = _dtype(node)
        if dtype in _GRID and (_name(node) in _SUMS or _joins_corners(node)):
            yield node
        elif not _name(node).startswith(_LEARNED) and (dtype is None or dtype.is_floating_point):
            fresh = [source for source in node.all_input_nodes if source not in seen]
            seen.update(fresh)
            pending += fresh
