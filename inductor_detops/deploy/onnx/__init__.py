"""ONNX through ``torch.onnx.export(dynamo=True)``: the table of translations, and a whole detector by it."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NoReturn

import torch
from torch.export import ExportedProgram

from ..._compat.dispatcher import find_op
from ..._compat.export import keeping_traceable
from ..._compat.pytree import tree_leaves
from ...activation.switch import in_this_thread
from ...ops.definition import DEFINITIONS
from ..calls import example_images, most_images, parameter_names


def onnx_translation_table() -> dict[Callable[..., Any], Callable[..., Any]]:
    """The ``custom_translation_table`` for ``torch.onnx.export(..., dynamo=True)``. It is the caller's to change.

    Every translation is to standard ONNX operators. A detection op that has none raises when it is met.

    Raises:
        ImportError: The ``onnx`` extra is not installed.
    """
    if find_spec("onnxscript") is None:
        raise ImportError("ONNX export needs onnxscript, which is missing. Run: pip install 'inductor-detops[onnx]'")
    from .fixes import FIXES

    ops = (
        op for op in DEFINITIONS.values() if op.decomposition and not (op.onnxscript_translates or op.onnx_decomposes)
    )
    return {find_op(op.name): op.load("onnx") or _refusal(op.name) for op in ops} | FIXES


def _refusal(name: str) -> Callable[..., Any]:
    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(
            f"{name} has no ONNX translation, as no standard operator gives its results. Put your own in the table, "
            "or deploy this model as an AOTInductor package or a portable program."
        )

    return refuse


def to_onnx(program: ExportedProgram) -> torch.onnx.ONNXProgram:
    """A program from ``inductor_detops.export`` in ONNX, with outputs named after the keys of the detections.

    The input is ``image``. With several images, each name ends in its image's index: ``image_0``, ``boxes_1``.
    With ``max_images`` the inputs are ``images`` and ``sizes``. Thresholds come last, by the names in ``THRESHOLDS``.
    """
    table = onnx_translation_table()
    inputs, input_names = len(example_images(program)), parameter_names(program)
    if not most_images(program):
        input_names[:1] = [f"image_{index}" if inputs > 1 else "image" for index in range(inputs)]
    spec = program.call_spec.out_spec
    results = spec.unflatten(range(spec.num_leaves))
    results = [results] if most_images(program) else results
    per_image = results if isinstance(results, list) and all(isinstance(found, dict) for found in results) else []
    names = [f"{key}_{index}" if inputs > 1 else key for index, found in enumerate(per_image) for key in found]
    with in_this_thread(), keeping_traceable(program):
        exported = torch.onnx.export(
            program,
            dynamo=True,
            custom_translation_table=table,
            input_names=input_names,
            output_names=names if len(names) == len(tree_leaves(results)) else None,
            verbose=False,
        )
    assert exported is not None
    return exported
