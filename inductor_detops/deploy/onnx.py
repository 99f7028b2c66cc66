"""ONNX through ``torch.onnx.export(dynamo=True)``: the table of translations, and a whole detector by it."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NoReturn

import torch
from torch.export import ExportedProgram

from .. import ops  # noqa: F401 (it defines the ops that the table names)
from .._compat.dispatcher import find_op
from .._compat.pytree import tree_leaves
from ..activation import enable
from ..decompositions import DECOMPOSITIONS

# onnxscript has a translation of its own for this one, onto DeformConv.
_LEFT_TO_ONNXSCRIPT = {"torchvision::deform_conv2d"}


def onnx_translation_table() -> dict[Callable[..., Any], Callable[..., Any]]:
    """The ``custom_translation_table`` for ``torch.onnx.export(..., dynamo=True)``. It is the caller's to change.

    Every translation is to standard ONNX operators. A detection op that has none raises when it is met.

    Raises:
        ImportError: The ``onnx`` extra is not installed.
    """
    if find_spec("onnxscript") is None:
        raise ImportError("ONNX export needs onnxscript, which is missing. Run: pip install 'inductor-detops[onnx]'")
    from . import onnx_heatmap_peaks, onnx_mends, onnx_nms, onnx_paste_masks, onnx_roi_align

    by_name: dict[str, Callable[..., Any]] = {
        **{name: _refusal(name) for name in DECOMPOSITIONS.keys() - _LEFT_TO_ONNXSCRIPT},
        "torchvision::nms": onnx_nms.nms,
        "detops::batched_nms": onnx_nms.batched_nms,
        "detops::nms_padded": onnx_nms.nms_padded,
        "torchvision::roi_align": onnx_roi_align.roi_align,
        "detops::multiscale_roi_align": onnx_roi_align.multiscale_roi_align,
        "detops::paste_masks": onnx_paste_masks.paste_masks,
        "detops::heatmap_peaks": onnx_heatmap_peaks.heatmap_peaks,
    }
    return {find_op(name): translation for name, translation in by_name.items()} | onnx_mends.MENDS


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
    """
    table = onnx_translation_table()
    inputs = len(program.graph_signature.user_inputs)
    spec = program.call_spec.out_spec
    results = spec.unflatten(range(spec.num_leaves))
    per_image = results if isinstance(results, list) and all(isinstance(found, dict) for found in results) else []
    names = [f"{key}_{index}" if inputs > 1 else key for index, found in enumerate(per_image) for key in found]
    with enable():
        exported = torch.onnx.export(
            program,
            dynamo=True,
            custom_translation_table=table,
            input_names=[f"image_{index}" if inputs > 1 else "image" for index in range(inputs)],
            output_names=names if len(names) == len(tree_leaves(results)) else None,
            verbose=False,
        )
    assert exported is not None
    return exported
