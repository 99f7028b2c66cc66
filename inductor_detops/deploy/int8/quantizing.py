"""``quantize``: its checks, the calibration, and the order of its steps."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ..._compat.pytree import tree_leaves
from ..._compat.toolchain import multiplies_bytes
from ..._core.cpu_levels import level_of, state_level
from ...activation.switch import in_this_thread
from ...torch_fixes.assertion_messages import restore_messages
from ..calls import call_on, example_images, is_detectors
from ..exporting import export
from .fusing import fuse
from .graphs import to_module, to_program
from .layers import as_convolutions, is_within, layers_of, name_of

log = logging.getLogger(__name__)


def quantize(model: Any, images: Iterable[Tensor], *, keep_fp32: Iterable[str] = ()) -> ExportedProgram:
    """Returns a detector's program with its layers in int8, for a CPU. Boxes and scores stay in fp32.

    It works whether or not the package is enabled, and leaves that state and ``model`` as they were. A layer that has
    no int8 form stays in fp32, and is named in a warning.

    Args:
        model: A program from ``inductor_detops.export``, or a model, which is exported for one image of any size.
        images: ``[C, H, W]`` tensors like those that the program will get, on which the range of each layer's input is
            measured. They are read once, one at a time. The model must find something in at least one.
        keep_fp32: Names of submodules, as in ``model.named_modules()``, whose layers stay in fp32.

    Raises:
        ImportError: The ``int8`` extra is not installed.
    """
    if find_spec("torchao") is None:
        raise ImportError("quantize() needs torchao, which is missing. Run: pip install 'inductor-detops[int8]'")
    if isinstance(keep_fp32, str):
        raise TypeError(f"keep_fp32 is a string, but must be a list of names, as in [{keep_fp32!r}].")
    keep_fp32 = list(keep_fp32)
    first, images = _peek(images)
    program = model if isinstance(model, ExportedProgram) else export(model, [first])
    _check_program(program, keep_fp32)
    call_on(program, first)

    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from .quantizer import DetectorQuantizer

    with in_this_thread(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        module = to_module(program)
        layers, left = as_convolutions(module, keep_fp32)
        _report(layers, left, level_of(program.graph_module))
        observed = prepare_pt2e(module, DetectorQuantizer(layers))
        _calibrate(observed, layers, program, images)
        module = convert_pt2e(observed)
        fuse(module)
        quantized = to_program(module, program)
    restore_messages(quantized.graph_module)
    state_level(quantized.graph_module, level_of(program.graph_module))
    return quantized


def _peek(images: Any) -> tuple[Tensor, Iterator[Tensor]]:
    if isinstance(images, Tensor) or not isinstance(images, Iterable):
        raise TypeError(
            f"images is a {type(images).__name__}, but must be a list or another iterable of [C,H,W] tensors. "
            "Pass [image] for one image, or list(batch) for a batch."
        )
    rest = iter(images)
    for first in rest:
        return first, itertools.chain([first], rest)
    raise ValueError("images is empty, but quantize() measures each layer's range on them. Pass a few dozen.")


def _check_program(program: ExportedProgram, keep_fp32: Sequence[str]) -> None:
    if not is_detectors(program):
        raise TypeError("The program must take one list of images. Make it with inductor_detops.export(model, images).")
    if device := next((each.device for each in example_images(program) if not each.is_cpu), None):
        raise ValueError(f"The program is for {device}, but int8 runs on a CPU only. Move the model and images there.")
    layers = layers_of(program.graph_module)
    for name in keep_fp32:
        if not any(is_within(layer, name) for layer in layers):
            known = sorted({".".join(name_of(layer).split(".")[:2]) for layer in layers})
            raise ValueError(f"keep_fp32 names {name!r}, which holds no layer. The layers are in {', '.join(known)}.")


def _report(layers: list[Node], left: dict[str, list[str]], level: str | None) -> None:
    reasons = "".join(f"\n  {reason}: {', '.join(dict.fromkeys(names))}" for reason, names in left.items())
    if not layers:
        raise ValueError(f"The model has no layer left that can run in int8.{reasons}")
    if left:
        log.warning("%d layers run in int8, but %d stay in fp32.%s", len(layers), len(tree_leaves(left)), reasons)
    if level:
        log.warning("%s has no VNNI, so in a package for that level int8 will be no faster than fp32.", level)
    elif not multiplies_bytes():
        log.warning("This CPU has no VNNI, so int8 will be no faster on it than fp32. The program suits any CPU.")


def _calibrate(observed: GraphModule, layers: list[Node], program: ExportedProgram, images: Iterator[Tensor]) -> None:
    # An observer that saw nothing would give its layer a step of 1, and one that saw a NaN no step at all.
    inputs = {layer: observed.get_submodule(str(layer.all_input_nodes[0].target)) for layer in layers}
    seen = set()

    def watch(observer: nn.Module, args: tuple[Tensor]) -> None:
        if args[0].numel():
            seen.add(observer)
            if not all(bound.isfinite() for bound in args[0].aminmax()):
                raise ValueError("It holds a NaN or an infinity, or the model makes one of it.")

    called = (node.target for node in observed.graph.nodes if node.op == "call_module")
    hooks = [observer.register_forward_pre_hook(watch) for observer in set(map(observed.get_submodule, called))]
    for index, image in enumerate(images):
        try:
            observed(*call_on(program, image))
        except (RuntimeError, TypeError, ValueError) as error:
            raise type(error)(f"Calibration image {index} cannot be used. {error}") from error
    for hook in hooks:
        hook.remove()
    if unseen := [layer for layer, observer in inputs.items() if observer not in seen]:
        names = dict.fromkeys(map(name_of, unseen))
        raise ValueError(
            f"No calibration image reached {', '.join(names)}, since the model found nothing in them. "
            "Pass images in which it finds objects."
        )
