"""A detector as an ``ExportedProgram`` for images of any height and width."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule

from .._compat.export import assert_dtype, size_conditions
from ..activation.switch import checked_import, in_this_thread
from ..integrations.entries import LibraryDetector, as_detector
from ..torch_fixes.assertion_messages import restore_messages
from .padded import add_counts, pad_program

# A program holds its inputs to no lower bound below 3, and so would let an empty image through.
SMALLEST_SIDE, LARGEST_SIDE = 3, 32768
_KEEP_THE_SIZE = "To keep the example's size, pass fixed_size=True, or --size to detops export."


class DetectorProgram(ExportedProgram):
    """Its module says in plain words what is wrong with a list of images. It is saved as any other program is."""

    def module(self, check_guards: bool = True) -> GraphModule:
        module = super().module(check_guards)
        examples = example_images(self)

        def check(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            # Traced again, the module must not learn the example's sizes from these checks.
            if len(args) != 1 or torch.compiler.is_compiling():
                return None
            check_call(examples, args[0])
            return (list(args[0]),)

        if check_guards:
            module.register_forward_pre_hook(check, prepend=True)
        return module


def example_images(program: ExportedProgram) -> list[Tensor]:
    inputs = program.graph.find_nodes(op="placeholder")
    return [node.meta["val"] for node in inputs if node.name in program.graph_signature.user_inputs]


def check_call(examples: list[Tensor], images: Any) -> None:
    count = len(examples)
    _check_list(images)
    if len(images) != count:
        raise ValueError(
            f"The program was exported for {count} image{'s' * (count != 1)} in a call, but got "
            f"{len(images)}. Call it with that many at a time, or export the model with a list of this length."
        )
    _check_images(images)
    for index, (image, example) in enumerate(zip(images, examples, strict=True)):
        if (image.shape[0], image.dtype) != (example.shape[0], example.dtype):
            raise RuntimeError(
                f"images[{index}] is [{image.shape[0]},H,W] of {image.dtype}, but the program was exported "
                f"for [{example.shape[0]},H,W] of {example.dtype}."
            )
        if all(isinstance(side, int) for side in example.shape) and image.shape != example.shape:
            raise RuntimeError(
                f"images[{index}] is {image.shape[1]}×{image.shape[2]} pixels, but the program was exported "
                f"for {example.shape[1]}×{example.shape[2]} alone. Resize it."
            )


def export(model: Any, images: Sequence[Tensor], *, fixed_size: bool = False, padded: bool = False) -> ExportedProgram:
    """Exports a detector for images of any height and width, from 3 to 32,768 pixels.

    It works whether or not the package is enabled, and leaves that state and the model as they were.

    Args:
        model: A detector in eval mode that is called as ``model(images)``. It may be compiled or data-parallel.
            A model of detectron2, Ultralytics or transformers is exported to be called so: see docs/libraries.md.
        images: A list of ``[C, H, W]`` tensors. The program takes lists of this length, with these dtypes and numbers
            of channels. A package that is built from it is tuned for these sizes.
        fixed_size: The program takes images of just these sizes.
        padded: No shape depends on what is found. Each image's dict has as many rows as the model keeps at most, and
            an int64 ``count`` with no dimensions. The rows from ``count`` on are zeros.
    """
    checked_import("changes", compiles=False)  # It registers the libraries.
    model = as_detector(_unwrapped(model))
    _check_model(model)
    _check_list(images)
    if not images:
        raise ValueError("images is empty, but must hold as many images as the program is to take in a call.")
    _check_images(images)
    if getattr(model, "needs_fixed_size", False) and not fixed_size:
        raise ValueError(f"This model can be exported for one size of image only. {_KEEP_THE_SIZE}")
    # Copies, since export would tie the sizes of a tensor that is listed twice, and record a view's strides.
    examples = [_dense(image.detach()) for image in images]
    sides = ShapesCollection()
    for i, image in enumerate(() if fixed_size else examples):
        names = {1: f"height{i}", 2: f"width{i}"}
        sides[image] = {axis: Dim(name, min=SMALLEST_SIDE, max=LARGEST_SIDE) for axis, name in names.items()}
    strict = isinstance(model, LibraryDetector) and model.needs_strict_export
    counting = model.register_forward_hook(add_counts) if padded else contextlib.nullcontext()
    with counting, in_this_thread(), torch.no_grad(), model.register_forward_pre_hook(_receive, prepend=True):
        try:
            program = torch.export.export(model, (examples,), dynamic_shapes=sides, strict=strict)
        except Exception as error:
            if "Constraints violated" not in str(error):
                raise
            raise RuntimeError(f"The model does not take images of every size. {_KEEP_THE_SIZE}") from error
    if conditions := size_conditions(program):
        raise RuntimeError(
            f"The model branches on an image's size, so its program would be right only while {conditions[0]}. "
            f"Write that branch with torch.cond. {_KEEP_THE_SIZE}"
        )
    if padded:
        with in_this_thread():
            program = pad_program(program, examples[0].device)
    restore_messages(program.graph_module)
    program.__class__ = DetectorProgram
    return program


def _unwrapped(model: nn.Module) -> nn.Module:
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = model.get_submodule("module") if is_parallel else getattr(model, "_orig_mod", model)
    return model if inner is model else _unwrapped(inner)


def _dense(image: Tensor) -> Tensor:
    return image.clone(memory_format=torch.contiguous_format)


def _receive(_: nn.Module, args: tuple[list[Tensor]]) -> tuple[list[Tensor]]:
    """The program's first steps. Bytes would be promoted without a word, and its views suit one layout only."""
    for image in args[0]:
        assert_dtype(image)
    return ([_dense(image) for image in args[0]],)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    for name, part in model.named_modules(prefix="model"):
        if part.training:
            raise ValueError(f"{name} is in training mode, but is exported for inference. Call model.eval() first.")


def _check_list(images: object) -> None:
    if not isinstance(images, list | tuple):
        raise TypeError(
            f"images is a {type(images).__name__}, but must be a list of [C,H,W] tensors. "
            "Pass [image] for one image, or list(batch) for a batch."
        )


def _check_images(images: Sequence[Tensor]) -> None:
    for index, image in enumerate(images):
        if not isinstance(image, Tensor):
            raise TypeError(f"images[{index}] is a {type(image).__name__}, but must be a tensor.")
        if not image.is_floating_point():
            raise TypeError(f"images[{index}] has dtype {image.dtype}, but must be floating, with values in [0, 1].")
        if image.dim() != 3:
            raise RuntimeError(f"images[{index}] has shape {list(image.shape)}, but [C,H,W] was expected.")
        if not all(SMALLEST_SIDE <= side <= LARGEST_SIDE for side in image.shape[1:]):
            raise RuntimeError(
                f"images[{index}] is {image.shape[1]}×{image.shape[2]} pixels, but each side must be from "
                f"{SMALLEST_SIDE} to {LARGEST_SIDE}. Resize or pad it."
            )
