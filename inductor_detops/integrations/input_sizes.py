"""Tells Dynamo, while it traces a detector, which sizes of the detector's inputs vary.

Left alone, Dynamo finds out one size at a time, and compiles again for each: the width of the first image, the height
of the second, and for each image every count of ground-truth boxes among zero, one and more. It wraps an input only
when it is first used, so up to then its own lists of dynamic and unbacked sources can still decide how. An input that
the caller's code has already used, and any input under ``dynamic=False`` or export, is left as it is.
"""

import inspect
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.comptime import comptime
from torch._dynamo.variables.builder import is_dynamic_source, record_automatic_dynamic
from torch._dynamo.variables.lazy import LazyVariableTracker
from torchvision.tv_tensors import TVTensor

from .._compat.dynamo import is_exporting
from .._core.registry import Registry

# Before torch 2.13 an entry in those lists stands for all sizes of a tensor, and one that names a size is ignored.
_SOURCES_NAME_SIZES = "dim" in inspect.signature(is_dynamic_source).parameters


def declare_varying_sizes(images: Any, targets: Any, free_counts: bool) -> None:
    """Once one image has changed its size, all heights and widths are dynamic.

    With ``free_counts`` the number of objects in each target is unbacked from the start.
    """
    if torch.compiler.is_dynamo_compiling() and not is_exporting():
        comptime(_declare)


def declare_varying_records(records: Any) -> None:
    """The same for a dict for each image. Its ``image`` varies, and with that its ``height`` and ``width``."""
    if torch.compiler.is_dynamo_compiling() and not is_exporting():
        comptime(_declare_records)


def _unused(variables: Iterable[Any], kind: type = torch.Tensor) -> list[Any]:
    unused = (v for v in variables if issubclass(type(v), LazyVariableTracker) and not v.is_realized())
    return [variable for variable in unused if isinstance(variable.peek_value(), kind)]


def _wrap(variable: Any, *, dynamic: Iterable[int] = (), unbacked: Iterable[int] = ()) -> None:
    def sources(dims: Iterable[int]) -> str:
        return ",".join(f"(?!.*_base$).*:{dim}" for dim in dims)

    attributes, registry = vars(variable.peek_value()), Registry()
    with ExitStack() as undo:
        undo.callback(registry.undo)  # The tensor is the caller's, so it bears the marks only while it is wrapped.
        if isinstance(variable.peek_value(), TVTensor):
            # Each is a view of the tensor that it was made from, whose sizes Dynamo would guard as well.
            registry.set(attributes, "_is_view", lambda: False)
        elif not (dynamic or unbacked):
            return
        if not _SOURCES_NAME_SIZES:
            for name, dims in ("_dynamo_weak_dynamic_indices", dynamic), ("_dynamo_unbacked_indices", unbacked):
                registry.set(attributes, name, {*attributes.get(name, ()), *dims})
        elif dynamic or unbacked:
            lists = {"dynamic_sources": sources(dynamic), "unbacked_sources": sources(unbacked)}
            undo.enter_context(torch.compiler.config.patch(lists))  # type: ignore[attr-defined]
        variable.realize()


def _local(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def _items(variable: Any) -> Any:
    return vars(variable.realize()).get("items", ())


def _entries(variable: Any) -> dict[Any, Any]:
    return {key.vt.as_python_constant(): value for key, value in dict(_items(variable)).items()}


def _may_vary() -> bool:
    return not config.assume_static_by_default or config.automatic_dynamic_shapes


def _wrap_images(context: Any, variables: Iterable[Any], numbers: Iterable[Any] = ()) -> tuple[int, ...]:
    """Each is ``[C,H,W]``, or a batch. Returns the axes that vary in a ``[N,H,W]`` that goes with them."""
    root = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.root_tx
    images = [image for image in _unused(variables) if image.peek_value().dim() in (3, 4)]
    seen = [record_automatic_dynamic(root, image.original_source().name, image.peek_value()) for image in images]
    sides = [range(image.peek_value().dim())[-2:] for image in images]
    changed = (sizes.is_size_dynamic(axis) for sizes, axes in zip(seen, sides, strict=True) for axis in axes)
    resized = not config.assume_static_by_default or any(changed)
    for image, axes in zip(images, sides, strict=True):
        _wrap(image, dynamic=axes if resized else ())
    with torch.compiler.config.patch(dynamic_sources=".*"):  # type: ignore[attr-defined]
        for number in _unused(numbers, int) if resized else ():
            number.realize()
    return (1, 2) if resized else ()


def _declare(context: Any) -> None:
    if not _may_vary():
        return
    pixels = _wrap_images(context, _items(_local(context, "images")))
    counts = (0,) if _local(context, "free_counts").as_python_constant() else ()
    for target in _items(_local(context, "targets")):
        for name, value in _entries(target).items():
            if name in ("boxes", "labels", "masks", "keypoints") and _unused([value]):
                _wrap(value, dynamic=pixels if name == "masks" else (), unbacked=counts)


def _declare_records(context: Any) -> None:
    if _may_vary():
        records = [_entries(record) for record in _items(_local(context, "records"))]
        sides = [record.get(side) for record in records for side in ("height", "width")]
        _wrap_images(context, [record.get("image") for record in records], sides)
