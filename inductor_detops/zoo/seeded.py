"""Weights that make a detector worth comparing and timing where no trained ones can be had.

With default initialisation the signal dies or explodes on its way through the network, so scores tie or saturate.
Here each layer is drawn from a seed and then rescaled on a real picture.
"""

import re
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torchvision.models.detection.fcos import FCOSRegressionHead
from torchvision.models.detection.retinanet import RetinaNetRegressionHead
from torchvision.models.detection.rpn import RPNHead

Model = TypeVar("Model", bound=nn.Module)
Layer = nn.Conv2d | nn.ConvTranspose2d | nn.Linear

# These heads' outputs move a box by whole anchors and scale it by their exponential. At unit spread many boxes would
# leave the picture and be clipped to nothing.
_ANCHOR_DELTA_SPREAD = 0.25
_ANCHOR_DELTA_LAYERS = (".anchor_deltas", ".head.bbox_pred", ".rpn_reg", ".retina_reg")  # As other libraries name them.
# A transformer samples its maps where the last layer left each box, so large steps amplify rounding.
_REFINEMENT_SPREAD, _REFINEMENT_LAYERS = 0.05, r"\.(bbox_embed|dec_bbox_head)\.\d+\.layers\.2$"
# FCOS predicts the distance to each side through a ReLU, so without an offset half of the distances would be zero.
_FCOS_DISTANCE = 4.0
# Other libraries' layers, by name: priors under which some scores pass their threshold, and RTMDet's distances.
_BIASES = {
    r"\.cv3\.\d\.2$": -4.2,
    r"\.dec_score_head\.\d$": -3.6,
    r"\.(retina_cls|rtm_cls\.\d)$": -5.4,
    r"\.rtm_reg\.\d$": 2.0,
}
_FEW_CLASSES = 45  # Layers with no more outputs than this need a higher prior for as many detections.
# Ultralytics counts the bins of a distance with the first. D-FINE adds the second to every score.
_LEFT_ALONE = (".dfl.conv", ".reg_conf.layers.1")


def seed_weights(model: Model, image: torch.Tensor, seed: int = 0) -> Model:
    """Redraw the convolutions and linear layers of ``model`` in place, scaled to unit spread on ``image``.

    ``image`` is ``[3, H, W]``, and the model is called once, as ``model([image])``. A layer that runs several times is
    scaled on its first input. The global random state and the model's training mode are left as they were.
    """
    generator = torch.Generator().manual_seed(seed)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Layer)}
    spreads = {layer: 1.0 for name, layer in layers.items() if not name.endswith(_LEFT_ALONE)}
    modes = {module: module.training for module in model.modules()}
    with torch.no_grad():
        for layer in spreads:
            _draw(layer, generator)
        for name, layer in layers.items():
            if isinstance(layer, nn.Conv2d) and name.endswith(_ANCHOR_DELTA_LAYERS):
                spreads[layer] = _ANCHOR_DELTA_SPREAD
            if re.search(_REFINEMENT_LAYERS, name):
                spreads[layer] = _REFINEMENT_SPREAD
            for pattern, bias in _BIASES.items():
                if layer.bias is not None and re.search(pattern, name):
                    layer.bias.fill_(bias if bias > 0 or len(layer.bias) > _FEW_CLASSES else bias + 1.2)
        for head in model.modules():
            if isinstance(head, RPNHead):
                spreads[head.bbox_pred] = _ANCHOR_DELTA_SPREAD
            elif isinstance(head, RetinaNetRegressionHead):
                spreads[head.bbox_reg] = _ANCHOR_DELTA_SPREAD
            elif isinstance(head, FCOSRegressionHead):
                head.bbox_reg.bias.fill_(_FCOS_DISTANCE)

        hooks = [layer.register_forward_hook(partial(_rescale_once, spreads)) for layer in spreads]
        try:
            model.eval()([image])
        finally:
            for hook in hooks:
                hook.remove()
            for module, training in modes.items():
                module.training = training
    return model


def _draw(layer: Layer, generator: torch.Generator) -> None:
    weight = torch.randn(layer.weight.shape, generator=generator)
    layer.weight.copy_(weight / weight[0].numel() ** 0.5)
    # A bias that is one value throughout is a prior of the architecture: it keeps RetinaNet's scores off 1.
    if layer.bias is not None and (layer.bias.numel() == 1 or (layer.bias != layer.bias[0]).any()):
        layer.bias.zero_()


def _rescale_once(pending: dict[Any, float], layer: Layer, _inputs: Any, output: torch.Tensor) -> torch.Tensor | None:
    if layer not in pending or output.numel() < 2:
        return None
    offset = 0.0 if layer.bias is None else float(layer.bias[0])
    spread = float(output.std())
    if not spread > 0:
        return None
    gain = pending.pop(layer) / spread
    layer.weight.mul_(gain)
    return (output - offset) * gain + offset
