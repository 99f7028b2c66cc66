"""What a case is, and the work that it times."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from inductor_detops.ops.inputs import FULL, Scene

from . import checks, peers

USUAL = ("eager", "stock", "detops")


@dataclass(frozen=True)
class Work:
    """``function`` is what gets compiled, and ``call(function)`` what gets timed.

    Attributes:
        args: What ``call`` passes, for the candidates that export.
        rivals: The same work without ``function``, by candidate.
        verify: Checks a result where eager would take too long to give one.
        exports: For a model, the folder in which the candidates share what they export.
    """

    function: Callable[..., Any]
    call: Callable[[Callable[..., Any]], Any]
    args: tuple[Any, ...] = ()
    rivals: Mapping[str, Callable[[], peers.Forms]] = field(default_factory=dict)
    verify: Callable[[Any], str] | None = None
    exports: Path | None = None


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        model: For a case that has one. It is made once and passed to ``build`` in each candidate's process.
        series: With ``count``, the case's place in a sweep.
        needs: The modules without which it is left out.
    """

    suite: str
    name: str
    build: Callable[..., Work]
    candidates: tuple[str, ...] = USUAL
    check: Callable[[Any, Any], str] = checks.same_tensors
    model: Callable[[], nn.Module] | None = None
    series: str | None = None
    count: int | None = None
    needs: tuple[str, ...] = ()

    def work(self, *model: nn.Module) -> Work:
        torch.manual_seed(0)
        return self.build(*model)


def inference(function: Callable[..., Any], *args: Any) -> Work:
    return Work(function, torch.no_grad()(lambda run: run(*args)), args)


def forward(make: Callable[..., tuple[Any, ...]], *options: Any) -> Work:
    return inference(*make(*options))


def backward(make: Callable[..., tuple[Any, ...]], *options: Any) -> Work:
    """The backward pass alone: the forward pass runs once, on the first call."""
    function, *inputs = make(*options)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    kept: list[Tensor] = []

    def call(run: Callable[..., Tensor]) -> Any:
        with torch._functorch.config.patch(donated_buffer=False):
            if not kept:
                output = run(*inputs)
                kept.extend([output, torch.randn(output.shape, generator=torch.Generator().manual_seed(0))])
            return torch.autograd.grad(kept[0], inputs, kept[1], retain_graph=True)

    return Work(function, call)


def fine_tuned(model: nn.Module) -> nn.Module:
    """As when fine-tuning torchvision's COCO model: the stem and the first stage stay fixed."""
    for name, parameter in model.backbone.body.named_parameters():
        parameter.requires_grad_(name.startswith(("layer2", "layer3", "layer4")))
    return model


def training(model: nn.Module, image: Tensor) -> Work:
    """Mask R-CNN's forward and backward passes on eight objects. The result is the losses and the gradient's norm."""
    height, width = image.shape[1:]
    boxes = Scene().scattered_boxes(8) * (0.95 * width / FULL.image[1])
    y, x = torch.arange(height)[:, None], torch.arange(width)
    masks = torch.stack([(x >= x1) & (y >= y1) & (x < x2) & (y < y2) for x1, y1, x2, y2 in boxes]).byte()
    labels = torch.randint(1, model.roi_heads.box_predictor.cls_score.out_features, (8,))
    target = {"boxes": boxes.to(image.device), "labels": labels.to(image.device), "masks": masks.to(image.device)}

    def step(run: Callable[..., dict[str, Tensor]]) -> dict[str, Tensor]:
        model.zero_grad()
        losses = run([image], [target])
        torch.stack(list(losses.values())).sum().backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
        return {"gradient": norm, **{name: loss.detach() for name, loss in losses.items()}}

    return Work(model, step)
