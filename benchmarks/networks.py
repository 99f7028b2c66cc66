"""A detector as it is usually deployed: networks of fixed shapes in a runtime, with the library's code around them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

Graph = Callable[[Tensor], Sequence[Tensor]]
# From a name, a network and its input, to the same network in a runtime.
Convert = Callable[[str, nn.Module, Tensor], Graph]


class _Network(nn.Module):
    """One tensor in and a tuple out, which every exporter takes."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        self.eval()

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(input, *self.parts))


class _Call(nn.Module):
    """A function where a module is expected."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _converted(convert: Convert, name: str, network: nn.Module) -> Graph:
    """Each shape of input gets a graph of its own, at its first call."""
    graphs: dict[torch.Size, Graph] = {}

    def run(input: Tensor) -> Sequence[Tensor]:
        if input.shape not in graphs:
            graphs[input.shape] = convert(f"{name}-{'x'.join(map(str, input.shape))}", network, input)
        return graphs[input.shape](input)

    return run


def _ultralytics(model: Any, convert: Convert) -> None:
    for part in model.network.modules():
        if hasattr(part, "forward_split"):  # As Ultralytics' exporter does, for a simpler graph.
            part.forward = part.forward_split
    network = _Network(lambda batch, network: network(batch)[:1], model.network)
    model.network = _Call(_converted(convert, "network", network))


def _one_stage(model: Any, convert: Convert, example: Tensor) -> None:
    def network(batch: Tensor, backbone: nn.Module, head: nn.Module) -> list[Tensor]:
        outputs = head(list(backbone(batch).values()))
        return [outputs["cls_logits"], outputs["bbox_regression"]]

    # The maps stay in the runtime. The anchors need only their shapes.
    maps = model.backbone(model.transform([example])[0].tensors)
    run, outputs = _converted(convert, "network", _Network(network, model.backbone, model.head)), {}

    def backbone(batch: Tensor) -> dict[str, Tensor]:
        outputs["cls_logits"], outputs["bbox_regression"] = run(batch)
        return maps

    model.backbone, model.head = _Call(backbone), _Call(lambda _: outputs)


def _two_stages(model: Any, convert: Convert, example: Tensor) -> None:
    def network(batch: Tensor, backbone: nn.Module, head: nn.Module) -> list[Tensor]:
        maps = list(backbone(batch).values())
        scores, deltas = head(maps)
        return [*maps, *scores, *deltas]

    names, heads, outputs = list(model.backbone(example[None, :, :64, :64])), model.roi_heads, []
    run, levels = _converted(convert, "network", _Network(network, model.backbone, model.rpn.head)), len(names)

    def backbone(batch: Tensor) -> dict[str, Tensor]:
        outputs[:] = run(batch)
        return dict(zip(names, outputs, strict=False))

    model.backbone = _Call(backbone)
    model.rpn.head = _Call(lambda _: (outputs[levels : 2 * levels], outputs[2 * levels :]))
    boxes = _Network(lambda pooled, head, last: last(head(pooled)), heads.box_head, heads.box_predictor)
    heads.box_head, heads.box_predictor = nn.Identity(), _Call(_converted(convert, "boxes", boxes))
    if heads.has_mask():
        masks = _Network(lambda pooled, head, last: [last(head(pooled))], heads.mask_head, heads.mask_predictor)
        run_masks = _converted(convert, "masks", masks)
        heads.mask_head, heads.mask_predictor = nn.Identity(), _Call(lambda pooled: run_masks(pooled)[0])


def is_torchvisions(model: nn.Module) -> bool:
    return type(model).__module__.startswith("torchvision.")


def with_networks_converted(model: nn.Module, example: Tensor, convert: Convert) -> nn.Module:
    """A copy of a detector of torchvision or Ultralytics, for images of the size of ``example``."""
    model = copy.deepcopy(model)
    if not is_torchvisions(model):
        _ultralytics(model, convert)
    elif isinstance(model, GeneralizedRCNN):
        _two_stages(model, convert, example)
    else:
        _one_stage(model, convert, example)
    return model
