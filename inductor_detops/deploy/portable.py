"""Programs of standard PyTorch ops, for a process that has torch alone and for other people's back ends."""

from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from .. import ops  # noqa: F401 (it defines the ops that the table names)
from .._compat.dispatcher import OpOverload, find_op
from ..activation import enable
from ..decompositions import DECOMPOSITIONS


def decomposition_table() -> dict[OpOverload, Callable[..., Any]]:
    """Each detection op, torchvision's and ours, with its form in plain ATen. The table is the caller's to change."""
    return {find_op(name): function for name, function in DECOMPOSITIONS.items()}


def decompose(program: ExportedProgram) -> ExportedProgram:
    """The same program in standard PyTorch ops only."""
    with enable():
        return program.run_decompositions(decomposition_table())
