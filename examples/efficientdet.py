"""effdet's EfficientDet, compiled as it is, with seeded weights.

    python examples/efficientdet.py

effdet pads its detections under a Python ``if`` on their count, which breaks the graph. ``OneGraphPredict`` is the same
post-processing without the branch.
"""

import skimage.data
import torch
from effdet import DetBenchPredict, create_model
from effdet.anchors import decode_box_outputs
from torch import Tensor, nn
from torchvision.ops import batched_nms
from torchvision.transforms.functional import resize, to_tensor

import inductor_detops
from inductor_detops.zoo.agreement import compare_detections

SIDE = 128


class OneGraphPredict(DetBenchPredict):
    """Returns what ``DetBenchPredict`` does: ``[images, max_det_per_image, 6]``, padded with rows of zeros."""

    def forward(self, images: Tensor) -> Tensor:
        logits, deltas = (
            torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in head], 1) for head in self.model(images)
        )
        return torch.stack([self.detect(*per_image) for per_image in zip(logits, deltas, strict=True)])

    def detect(self, logits: Tensor, deltas: Tensor) -> Tensor:
        logits, places = logits.topk(self.max_detection_points)
        anchors, classes, scores = places // self.num_classes, places % self.num_classes, logits.sigmoid()
        boxes = decode_box_outputs(deltas.view(-1, 4)[anchors], self.anchors.boxes[anchors], output_xyxy=True)
        keep = batched_nms(boxes, scores, classes, 0.5)[: self.max_det_per_image]
        rows = torch.cat([boxes, scores[:, None], classes[:, None] + 1.0], 1)[keep]
        return nn.functional.pad(rows, (0, 0, 0, self.max_det_per_image - len(rows)))


def photographs() -> Tensor:
    pictures = skimage.data.astronaut(), skimage.data.coffee()
    return torch.stack([resize(to_tensor(picture), [SIDE, SIDE]) for picture in pictures]) * 2 - 1


@torch.no_grad()
def seeded_network(images: Tensor) -> nn.Module:
    """With effdet's own initialisation all scores tie, so each convolution is rescaled to unit spread on ``images``."""
    torch.manual_seed(0)
    network = create_model("efficientdet_lite0", pretrained_backbone=False, image_size=(SIDE, SIDE)).eval()
    pending = {layer for layer in network.modules() if isinstance(layer, nn.Conv2d)}

    def rescale(layer: nn.Conv2d, inputs: tuple[Tensor]) -> None:
        if layer in pending:
            pending.remove(layer)
            layer.weight /= layer.forward(*inputs).std()

    hooks = [layer.register_forward_pre_hook(rescale) for layer in pending]
    network(images)
    for hook in hooks:
        hook.remove()
    # Box deltas of unit spread would throw the boxes far off the picture.
    network.box_net.predict.conv_pw.weight *= 0.25
    return network


def as_detections(rows: Tensor) -> dict[str, Tensor]:
    rows = rows[rows[:, 4] > 0]
    return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()}


@torch.no_grad()
def main() -> None:
    images = photographs()
    network = seeded_network(images)
    expected = DetBenchPredict(network)(images)

    inductor_detops.enable()
    for bench, fullgraph in [(DetBenchPredict, False), (OneGraphPredict, True)]:
        found = torch.compile(bench(network), fullgraph=fullgraph)(images)
        for wanted, rows in zip(expected, found, strict=True):
            print(f"{bench.__name__} {compare_detections(as_detections(wanted), as_detections(rows))}")


if __name__ == "__main__":
    main()
