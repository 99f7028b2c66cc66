"""What a detector's program is called with, and the checks that say in plain words what is wrong with a call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from .._compat.shapes import expression

# A program holds its inputs to no lower bound below 3, and so would let an empty image through.
SMALLEST_SIDE, LARGEST_SIDE = 3, 32768
THRESHOLDS = {"score_threshold": torch.float32, "iou_threshold": torch.float32, "max_detections": torch.int64}


class DetectorProgram(ExportedProgram):
    """Its module says in plain words what is wrong with a call. It is saved as any other program is."""

    def module(self, check_guards: bool = True) -> GraphModule:
        module = super().module(check_guards)
        examples, most, names = example_images(self), most_images(self), parameter_names(self)

        def check(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # Traced again, the module must not learn the example's sizes from these checks.
            if kwargs or torch.compiler.is_compiling():
                return None
            if len(args) != len(names):
                raise TypeError(f"The program takes ({', '.join(names)}), but got {len(args)} arguments.")
            for name, value in zip(names, args, strict=True):
                if name in THRESHOLDS:
                    _check_threshold(name, value)
            if most:
                _check_batch(examples[0], most, *args[:2])
                return None
            check_call(examples, args[0])
            return (list(args[0]), *args[1:]), kwargs

        if check_guards:
            module.register_forward_pre_hook(check, prepend=True, with_kwargs=True)
        return module


def example_arguments(program: ExportedProgram) -> tuple[Any, ...]:
    """Fake tensors, arranged as in a call."""
    inputs = program.graph.find_nodes(op="placeholder")
    values = [node.meta["val"] for node in inputs if node.name in program.graph_signature.user_inputs]
    return program.call_spec.in_spec.unflatten(values)[0]


def example_images(program: ExportedProgram) -> list[Tensor]:
    """Of a program that takes a batch, that batch alone."""
    images = example_arguments(program)[0]
    return images if isinstance(images, list) else [images]


def most_images(program: ExportedProgram) -> int | None:
    """The ``max_images`` that it was exported with."""
    images = example_arguments(program)[0]
    if isinstance(images, list):
        return None
    count = expression(images.shape[0])
    return int(count if count.is_Integer else program.range_constraints[count].upper)


def parameter_names(program: ExportedProgram) -> list[str]:
    names = ["images", "sizes"] if most_images(program) else ["images"]
    return [*names, *THRESHOLDS][: len(example_arguments(program))]


def is_detectors(program: ExportedProgram) -> bool:
    """Whether it is called as those from ``export`` are."""
    spec = program.call_spec.in_spec
    args, kwargs = spec.unflatten(range(spec.num_leaves))
    if kwargs or not args:
        return False
    if isinstance(args[0], list):
        return bool(args[0]) and args[0] == list(range(len(args[0]))) and len(args) in (1, 4)
    return program.graph_signature.user_inputs[:2] == ("images", "sizes")


def call_on(program: ExportedProgram, image: Tensor) -> tuple[Any, ...]:
    """Checked arguments for this one image, with the thresholds that the model had when it was exported."""
    examples, is_batch = example_images(program), most_images(program) is not None
    images = [image] * len(examples)
    check_call(examples, images)
    args = (image[None], torch.tensor([image.shape[1:]], device=image.device)) if is_batch else (images,)
    has_thresholds = len(parameter_names(program)) > len(args)
    return (*args, *program.example_inputs[0][len(args) :]) if has_thresholds else args


def check_call(examples: list[Tensor], images: Any) -> None:
    count = len(examples)
    check_list(images)
    if len(images) != count:
        raise ValueError(
            f"The program was exported for {count} image{'s' * (count != 1)} in a call, but got {len(images)}. "
            "Call it with that many at a time, or export the model with a list of this length or with max_images."
        )
    check_images(images)
    for index, (image, example) in enumerate(zip(images, examples, strict=True)):
        _check_like(f"images[{index}]", image, example)


def check_list(images: object) -> None:
    if not isinstance(images, list | tuple):
        raise TypeError(
            f"images is a {type(images).__name__}, but must be a list of [C,H,W] tensors. "
            "Pass [image] for one image, or list(batch) for a batch."
        )


def check_images(images: Sequence[Tensor]) -> None:
    for index, image in enumerate(images):
        _check_pixels(f"images[{index}]", image, "CHW")


def _check_pixels(name: str, pixels: Any, axes: str) -> None:
    if not isinstance(pixels, Tensor):
        raise TypeError(f"{name} is a {type(pixels).__name__}, but must be a tensor.")
    if not pixels.is_floating_point() and pixels.dtype != torch.uint8:
        raise TypeError(f"{name} has dtype {pixels.dtype}, but must be floating, with values in [0, 1], or uint8.")
    if pixels.dim() != len(axes):
        raise RuntimeError(f"{name} has shape {list(pixels.shape)}, but [{','.join(axes)}] was expected.")
    if not all(SMALLEST_SIDE <= side <= LARGEST_SIDE for side in pixels.shape[-2:]):
        raise RuntimeError(
            f"{name} is {pixels.shape[-2]}×{pixels.shape[-1]} pixels, but each side must be from "
            f"{SMALLEST_SIDE} to {LARGEST_SIDE}. Resize or pad it."
        )


def _check_like(name: str, pixels: Tensor, example: Tensor) -> None:
    if pixels.dtype == torch.uint8 != example.dtype:
        raise TypeError(
            f"{name} has dtype torch.uint8, but must be floating, with values in [0, 1]. "
            "For a program that takes bytes, export the model with an example of uint8."
        )
    if (pixels.shape[-3], pixels.dtype) != (example.shape[-3], example.dtype):
        batch = "B," * (pixels.dim() == 4)
        raise RuntimeError(
            f"{name} is [{batch}{pixels.shape[-3]},H,W] of {pixels.dtype}, but the program was exported "
            f"for [{batch}{example.shape[-3]},H,W] of {example.dtype}."
        )
    if all(isinstance(side, int) for side in example.shape[-2:]) and pixels.shape[-2:] != example.shape[-2:]:
        raise RuntimeError(
            f"{name} is {pixels.shape[-2]}×{pixels.shape[-1]} pixels, but the program was exported "
            f"for {example.shape[-2]}×{example.shape[-1]} alone. Resize it."
        )


def _check_batch(example: Tensor, most: int, images: Any, sizes: Any) -> None:
    """The graph itself checks the values in ``sizes``."""
    _check_pixels("images", images, "BCHW")
    _check_like("images", images, example)
    if not 1 <= len(images) <= most:
        raise ValueError(f"images holds {len(images)} images, but the program was exported for 1 to {most} in a call.")
    if not isinstance(sizes, Tensor) or sizes.dtype != torch.int64:
        raise TypeError(f"sizes is {_kind(sizes)}, but must be a tensor of torch.int64.")
    if sizes.shape != (len(images), 2):
        raise RuntimeError(
            f"sizes has shape {list(sizes.shape)}, but must be [{len(images)}, 2]: each image's height and width."
        )


def _check_threshold(name: str, value: Any) -> None:
    dtype = THRESHOLDS[name]
    if not isinstance(value, Tensor) or value.dtype != dtype:
        example = 0.5 if dtype.is_floating_point else 100
        raise TypeError(f"{name} is {_kind(value)}, but must be a tensor of {dtype}, as torch.tensor({example}) is.")
    if value.dim():
        raise RuntimeError(f"{name} has shape {list(value.shape)}, but must have no dimensions.")


def _kind(value: Any) -> str:
    return f"a tensor of {value.dtype}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
