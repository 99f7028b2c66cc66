"""A detector's program whose results have a fixed number of rows, and say in ``count`` how many are detections."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from .._compat.pytree import tree_leaves
from .._core.settings import Settings
from ..padding.builder import shape_of
from ..padding.rewriting import Rewriter
from ..passes.exit_early import exit_early
from ..passes.nodes import source_line, value_of

_CANNOT = "The model cannot be exported with padded=True"


def add_counts(_: nn.Module, args: Any, results: Any) -> list[dict[str, Any]]:
    """A forward hook."""
    is_list = isinstance(results, list | tuple)
    if not is_list or not all(isinstance(each, dict) and isinstance(each.get("boxes"), Tensor) for each in results):
        raise TypeError(f"{_CANNOT}: it must return a list with a dict for each image, which has 'boxes'.")
    if any("count" in each for each in results):
        raise ValueError(f"{_CANNOT}: its results have a 'count' already.")
    return [
        {**each, "count": each["boxes"].new_full((), each["boxes"].shape[0], dtype=torch.int64)} for each in results
    ]


def pad_program(program: ExportedProgram, device: torch.device) -> ExportedProgram:
    """The program was traced with ``add_counts``."""
    program = program.run_decompositions()  # The rules are written for core ATen, which has no mutation.
    exit_early(program.graph_module, Settings())
    rewriter = Rewriter(program.graph_module, device, _refuse, for_inductor=False)
    rewriter.run(functools.partial(_zero_the_padding, program, rewriter))
    for symbol in (*rewriter.counts.symbols, *rewriter.counts.aliases):
        program.range_constraints.pop(symbol, None)
    program.validate()
    return program


def _refuse(node: Node, reason: str) -> None:
    place = source_line(node)
    raise RuntimeError(f"{_CANNOT}. {node.target} needs the number of rows that are left, since {reason}.\n{place}")


def _check_one_count(rewriter: Rewriter, found: dict[str, Any]) -> None:
    counts = rewriter.counts
    rows = shape_of(found["boxes"])[0].xreplace(counts.aliases)
    for key, value in found.items():
        for each in filter(rewriter.twins.of.__contains__, tree_leaves(value)):
            axis = rewriter.twins.axis(each)
            if axis is not None and (axis, shape_of(each)[axis].xreplace(counts.aliases)) != (0, rows):
                raise RuntimeError(f"{_CANNOT}: {key!r} does not have one row for each box, so count would not fit it.")


def _zero_the_padding(program: ExportedProgram, rewriter: Rewriter, output: Any) -> None:
    twins, results = rewriter.twins, list(output.args[0])
    for found in program.call_spec.out_spec.unflatten(results[-program.call_spec.out_spec.num_leaves :]):
        _check_one_count(rewriter, found)
    for index, (result, spec) in enumerate(zip(results, program.graph_signature.output_specs, strict=True)):
        if result in twins.numbers or (result in twins.of and spec.kind is not OutputKind.USER_OUTPUT):
            _refuse(result, "it is kept, or returned as a number")
        if result in twins.of:
            results[index] = twins.filled(result, 0)
            spec.arg.name = results[index].name
        is_tensor = isinstance(result, Node) and isinstance(value_of(result), Tensor)
        axis = twins.axis(result) if is_tensor else None
        if (axis is not None and not shape_of(results[index])[axis].is_Integer) or (
            is_tensor and rewriter.is_open(results[index])
        ):
            raise RuntimeError(
                f"{_CANNOT}: nothing limits the number of its detections. Cut them off, as in keep[:100]."
            )
    output.args = (tuple(results),)
