"""Each Triton kernel against torchvision on this machine's GPU: ``python -m benchmarks.gpu``.

It needs only torch and triton. Without torchvision, and for the ops that it lacks, the rivals are our decompositions.
"""

import argparse
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from inductor_detops.gpu.timing import device_milliseconds
from inductor_detops.ops.definition import DEFINITIONS
from inductor_detops.ops.inputs import FULL, Scene
from inductor_detops.ops.selection import GPU_TYPES

# The speed-ups, in elapsed time, that these ops are meant to reach.
GOALS = dict.fromkeys(["detops::batched_nms", "detops::multiscale_roi_align", "detops::paste_masks"], 2.0)


def _padded(boxes: Tensor, scores: Tensor, iou: float, size: int, floor: float, classes: Tensor) -> Tensor:
    from torchvision.ops import batched_nms

    (rows,) = torch.where(scores > floor)
    return rows[batched_nms(boxes[rows], scores[rows], classes[rows], iou)[:size]]


def _paste(masks: Tensor, boxes: Tensor, height: int, width: int, padding: int) -> Tensor:
    from torchvision.models.detection.roi_heads import paste_masks_in_image

    return paste_masks_in_image(masks, boxes, (height, width), padding)


def rival(name: str) -> Callable[..., Any]:
    """What torchvision's models run for this op. An op that torchvision lacks has its decomposition."""
    if DEFINITIONS[name].header or importlib.util.find_spec("torchvision") is None:
        return DEFINITIONS[name].load("decomposition")
    import torchvision

    if "multiscale" in name:
        # One search and one call of torchvision's kernel a level, as in MultiScaleRoIAlign.
        return DEFINITIONS[name].eager
    written_in_python = {"batched_nms": torchvision.ops.batched_nms, "nms_padded": _padded, "paste_masks": _paste}
    op = name.split("::")[1]
    return written_in_python.get(op) or getattr(torch.ops.torchvision, op)


def elapsed_milliseconds(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median time from the call until the GPU is idle, Python included."""
    synchronize, times = torch.get_device_module(device).synchronize, []
    call()
    for _ in range(repeats):
        synchronize(device)
        start = time.perf_counter()
        call()
        synchronize(device)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def _channels_last(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_channels_last, value))
    return value.contiguous(memory_format=torch.channels_last) if value.dim() == 4 else value


def row(name: str, device: torch.device, repeats: int, channels_last: bool) -> str:
    from inductor_detops.kernels.triton.host import EagerHost

    first, *rest = tree_map_only(Tensor, lambda tensor: tensor.to(device), DEFINITIONS[name].sample(Scene()))
    first = _channels_last(first) if channels_last else first
    calls = [
        functools.partial(call, first, *rest)
        for call in (functools.partial(DEFINITIONS[name].load("triton"), EagerHost(device)), rival(name))
    ]
    try:
        ours, theirs = (elapsed_milliseconds(call, device, repeats) for call in calls)
        ours_busy, theirs_busy = (device_milliseconds(call, device, repeats) for call in calls)
    except (NotImplementedError, torch.OutOfMemoryError) as error:
        return f"| {name} | not measured: {type(error).__name__} | | | | | | |"
    goal = f"{GOALS[name]:g}×: {'met' if theirs >= GOALS[name] * ours else 'MISSED'}" if name in GOALS else ""
    cells = (f"{a:.3f} | {b:.3f} | {b / a:.2f}×" for a, b in ((ours, theirs), (ours_busy, theirs_busy)))
    return f"| {name} | {' | '.join(cells)} | {goal} |"


def find_gpu() -> torch.device | None:
    kinds = (kind for kind in GPU_TYPES if torch.get_device_module(kind).is_available())
    return next((torch.device(kind, 0) for kind in kinds), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels-last", action="store_true", help="for each op's first input; the default is NCHW")
    parser.add_argument("--repeats", type=int, default=21, choices=range(1, 1001), metavar="1..1000")
    options, device = parser.parse_args(), find_gpu()
    if device is None:
        print("Skipped: there is no GPU on this machine.")
        return
    import triton

    other = "torchvision" if importlib.util.find_spec("torchvision") else "decomposition"
    model = torch.get_device_module(device).get_device_name(device)
    print(f"{model}, torch {torch.__version__}, triton {triton.__version__}, fp32, {FULL}.")
    print(f"{'Channels-last' if options.channels_last else 'NCHW'}. Medians of {options.repeats} runs, in ms.\n")
    print(f"| op | elapsed | {other} | speed-up | on the GPU | {other} | speed-up | goal |\n{'|---' * 8}|")
    for name in (op.name for op in DEFINITIONS.values() if op.triton):
        print(row(name, device, options.repeats, options.channels_last), flush=True)


if __name__ == "__main__":
    main()
