"""A detector as an ``ExportedProgram`` for images of any height and width."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from .._compat.export import assert_dtype, size_conditions, without_partial_graph
from .._compat.shapes import DependsOnData
from .._core.cpu_levels import check_level, state_level
from ..activation.switch import checked_import, in_this_thread
from ..integrations.entries import LibraryDetector, as_detector
from ..torch_fixes.assertion_messages import restore_messages
from .absent import skip_absent
from .batches import CANNOT, example_batch, flattened, to_slots
from .calls import LARGEST_SIDE, SMALLEST_SIDE, DetectorProgram, check_images, check_list
from .padded import add_counts, pad_program
from .thresholds import Threshold, call_with, check_effect, example_thresholds, find_thresholds, restoring

_KEEP_THE_SIZE = "To keep the example's size, pass fixed_size=True, or --size to detops export."


def export(
    model: Any,
    images: Sequence[Tensor],
    *,
    fixed_size: bool = False,
    padded: bool = False,
    max_images: int | None = None,
    thresholds: bool = False,
    cpu: str | None = None,
) -> ExportedProgram:
    """Exports a detector for images of any height and width, from 3 to 32,768 pixels.

    It works whether or not the package is enabled, and leaves that state and the model as they were.

    Args:
        model: A detector in eval mode that is called as ``model(images)``. It may be compiled or data-parallel.
            A model of detectron2, Ultralytics or transformers is exported to be called so: see docs/libraries.md.
        images: A list of ``[C, H, W]`` tensors. The program takes lists of this length, with these dtypes and numbers
            of channels. A package that is built from it is tuned for these sizes. Images of uint8 are divided by 255
            in front of the model.
        fixed_size: The program takes images of just these sizes.
        padded: No shape depends on what is found. Each image's dict has as many rows as the model keeps at most, and
            an int64 ``count`` with no dimensions. The rows from ``count`` on are zeros.
        max_images: The program takes from 1 to this many images, as a padded batch ``[B, C, H, W]`` and their heights
            and widths, ``[B, 2]`` of int64. It returns one dict, whose ``image`` says which image each row belongs to.
        thresholds: The program takes three more tensors with no dimensions: the score threshold and the IoU threshold
            in float32, and the most detections for an image in int64. docs/batches.md says how they are found.
        cpu: ``"x86-64-v2"``, ``"x86-64-v3"`` or ``"x86-64-v4"``. A package that is built from the program runs on every
            CPU of that level. By default it is built for all that the building CPU has.
    """
    check_level(cpu)
    checked_import("changes", compiles=False)  # It registers the libraries.
    model = as_detector(_unwrapped(model))
    _check_model(model)
    check_list(images)
    if not images:
        raise ValueError("images is empty, but must hold as many images as the program is to take in a call.")
    check_images(images)
    if getattr(model, "needs_fixed_size", False) and not fixed_size:
        raise ValueError(f"This model can be exported for one size of image only. {_KEEP_THE_SIZE}")
    if padded and (max_images is not None or thresholds):
        raise ValueError(
            "padded=True gives results of a fixed size, but with max_images or thresholds=True the number of rows "
            "depends on the call. Export with one or the other."
        )
    found = find_thresholds(model) if thresholds else []
    args, sizes = _examples(images, max_images, fixed_size)
    args += example_thresholds(found, images[0].device) if found else []
    traced = model if max_images is None and not found else _Served(model, max_images, found).eval()
    strict = isinstance(model, LibraryDetector) and model.needs_strict_export
    counting = model.register_forward_hook(add_counts) if padded else contextlib.nullcontext()
    receiving = model.register_forward_pre_hook(functools.partial(_receive, _pixel_dtype(model)), prepend=True)
    with counting, receiving, in_this_thread(), torch.no_grad(), restoring(model, found):
        program = _trace(traced, tuple(args), sizes, strict)
    if conditions := size_conditions(program, of_a_batch=max_images is not None):
        raise RuntimeError(
            f"The model branches on an image's size, so its program would be right only while {conditions[0]}. "
            f"Write that branch with torch.cond. {_KEEP_THE_SIZE}"
        )
    if found:
        check_effect(program, found)
    if max_images and max_images > 1:
        with in_this_thread():
            program = skip_absent(program, max_images)
    if padded:
        with in_this_thread():
            program = pad_program(program, images[0].device)
    restore_messages(program.graph_module)
    state_level(program.graph_module, cpu)
    program.__class__ = DetectorProgram
    return program


class _Served(nn.Module):
    """The model with the inputs that ``max_images`` and ``thresholds`` give it. Export names them after these."""

    def __init__(self, model: nn.Module, most: int | None, found: list[Threshold]) -> None:
        super().__init__()
        self.model, self.most, self.found = model, most, found
        vars(self).update(forward=self.list_with if most is None else self.batch_with if found else self.batch)

    def batch(self, images: Tensor, sizes: Tensor) -> Any:
        return self._run(images, sizes, [])

    def batch_with(
        self, images: Tensor, sizes: Tensor, score_threshold: Tensor, iou_threshold: Tensor, max_detections: Tensor
    ) -> Any:
        return self._run(images, sizes, [score_threshold, iou_threshold, max_detections])

    def list_with(
        self, images: list[Tensor], score_threshold: Tensor, iou_threshold: Tensor, max_detections: Tensor
    ) -> Any:
        return call_with(self.model, images, self.found, [score_threshold, iou_threshold, max_detections])

    def _run(self, images: Tensor, sizes: Tensor, given: list[Tensor]) -> Any:
        assert self.most is not None
        slots, present = to_slots(images, sizes, self.most)
        results = call_with(self.model, slots, self.found, given) if given else self.model(slots)
        return flattened(results, slots, present, images)


def _examples(images: Sequence[Tensor], most: int | None, fixed_size: bool) -> tuple[list[Any], ShapesCollection]:
    def sides(first_axis: int, suffix: object) -> dict[int, Any]:
        names = {} if fixed_size else {first_axis: f"height{suffix}", first_axis + 1: f"width{suffix}"}
        return {axis: Dim(name, min=SMALLEST_SIDE, max=LARGEST_SIDE) for axis, name in names.items()}

    # Copies, since export would tie the sizes of a tensor that is listed twice, and record a view's strides.
    examples, free = [_dense(image.detach()) for image in images], ShapesCollection()
    if most is None:
        for index, image in enumerate(examples):
            free[image] = sides(1, index)
        return [examples], free
    batch, sizes = example_batch(examples, most, fixed_size)
    count = {0: Dim("batch", min=1, max=most)} if most > 1 else {}
    free[batch], free[sizes] = count | sides(2, ""), count
    return [batch, sizes], free


def _trace(model: nn.Module, args: tuple[Any, ...], sizes: ShapesCollection, strict: bool) -> ExportedProgram:
    needed_data: Exception | None = None
    for by_dynamo in [True] if strict else [False, True]:  # Only Dynamo can trace `len()` of rows that were filtered.
        try:
            with without_partial_graph():
                return torch.export.export(model, args, dynamic_shapes=sizes, strict=by_dynamo)
        except Exception as error:
            if "Constraints violated" in str(error):
                raise RuntimeError(f"The model does not take images of every size. {_KEEP_THE_SIZE}") from error
            if not (needed_data or isinstance(error, DependsOnData)):
                raise
            needed_data = needed_data or error
    assert needed_data
    if isinstance(model, _Served):
        raise RuntimeError(_needs_a_value(model)) from needed_data
    raise needed_data


def _needs_a_value(served: _Served) -> str:
    varying = ["an image's size"] * (served.most is not None) + ["a threshold"] * bool(served.found)
    start = CANNOT if served.most is not None else "The model cannot be exported with thresholds=True"
    return (
        f"{start}: its Python branches on {', on '.join(varying)} or on what it finds, or needs that as a plain "
        "number. The error above shows the line. Compute it with tensors, or write the branch with torch.cond."
    )


def _unwrapped(model: nn.Module) -> nn.Module:
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = model.get_submodule("module") if is_parallel else getattr(model, "_orig_mod", model)
    return model if inner is model else _unwrapped(inner)


def _dense(image: Tensor) -> Tensor:
    return image.clone(memory_format=torch.contiguous_format)


def _receive(dtype: torch.dtype, _: nn.Module, args: tuple[list[Tensor]]) -> tuple[list[Tensor]]:
    """The program's first steps. Another dtype would be promoted without a word, and its views suit one layout only."""
    for image in args[0]:
        assert_dtype(image)
    images = [_dense(image) for image in args[0]]
    return ([image.to(dtype) / 255 if image.dtype == torch.uint8 else image for image in images],)


def _pixel_dtype(model: nn.Module) -> torch.dtype:
    dtypes = {each.dtype for each in model.parameters() if each.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    for name, part in model.named_modules(prefix="model"):
        if part.training:
            raise ValueError(f"{name} is in training mode, but is exported for inference. Call model.eval() first.")
