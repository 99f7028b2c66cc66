"""What a running ``torch.onnx.export`` can translate. It tells the code that it traces nothing of that."""

import inspect
from importlib import import_module
from typing import Any

import torch

_EXPORTER = ("torch.onnx._internal.exporter._core", "export")


def exporter_lacks_our_ops() -> bool:
    """Whether this thread is inside an ONNX export that was given no translations for the ``detops::`` ops."""
    if not torch.onnx.is_in_onnx_export():
        return False
    frame = inspect.currentframe()
    while frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _EXPORTER:
        frame = frame.f_back
    if frame is None:
        return False
    registry = frame.f_locals.get("registry")
    return registry is None or not registry.is_registered(torch.ops.detops.batched_nms.default)


def exporters_decompositions() -> tuple[Any, str]:
    """Where the function is that makes the exporter's table of decompositions, given the ops that it can translate."""
    return import_module("torch.onnx._internal.exporter._decomp"), "create_onnx_friendly_decomposition_table"
