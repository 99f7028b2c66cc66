"""Programs of standard PyTorch ops, for a process that has torch alone and for other people's back ends."""

from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from .._compat.dispatcher import OpOverload, find_op
from ..activation.switch import in_this_thread
from ..ops.definition import DEFINITIONS
from ..torch_fixes.assertion_messages import restore_messages
from .sizes import shorten_sizes

_STANDARD = ("aten", "prims")


def decomposition_table() -> dict[OpOverload, Callable[..., Any]]:
    """Each detection op, torchvision's and ours, with its form in plain ATen. The table is the caller's to change."""
    return {find_op(op.name): op.load("decomposition") for op in DEFINITIONS.values() if op.decomposition}


def decompose(program: ExportedProgram) -> ExportedProgram:
    """Returns the same program in standard PyTorch ops only, which loads and runs with torch alone.

    It works whether or not the package is enabled, and leaves that state and ``program`` as they were.

    Raises:
        RuntimeError: The program calls an op that is not PyTorch's and has no decomposition.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"decompose() takes an ExportedProgram, but got a {type(program).__name__}. "
            "Make one with inductor_detops.export(model, images)."
        )
    with in_this_thread():
        portable = program.run_decompositions(decomposition_table())
    if foreign := _foreign_ops(portable):
        raise RuntimeError(
            f"The program cannot be made portable: there is no decomposition of {', '.join(foreign)}. Pass yours to "
            "program.run_decompositions(), together with inductor_detops.deploy.decomposition_table()."
        )
    restore_messages(portable.graph_module)
    shorten_sizes(portable)
    portable.__class__ = type(program)
    return portable


def _foreign_ops(program: ExportedProgram) -> list[str]:
    nodes = (
        node for part in program.graph_module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes
    )
    # A higher-order op, such as the one that wraps a mutating op, has the op that it calls among its arguments.
    named = (op for node in nodes for op in (node.target, *node.args) if isinstance(op, OpOverload))
    return sorted({op.name() for op in named if op.namespace not in _STANDARD})
