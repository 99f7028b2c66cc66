"""The trained DETR of ``transformers``, followed by ``batched_nms`` and ``roi_align``, as one graph.

    python examples/detr.py [PICTURE] [--out out/detr.png]

The weights (160 MB) come from the Hugging Face Hub on first use.
"""

import argparse
from pathlib import Path

import skimage.data
import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_convert, roi_align
from torchvision.transforms.functional import resize, to_pil_image, to_tensor
from torchvision.utils import draw_bounding_boxes, make_grid
from transformers import DetrForObjectDetection

import inductor_detops
from inductor_detops.zoo.pictures import PictureError, load_picture

CHECKPOINT = "facebook/detr-resnet-50"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class DetectAndCrop(nn.Module):
    """Finds the objects in one ``[3, H, W]`` picture in ``[0, 1]``, and cuts a square thumbnail of each."""

    def __init__(self, min_score: float = 0.7, crop_side: int = 96) -> None:
        super().__init__()
        self.detr = DetrForObjectDetection.from_pretrained(CHECKPOINT)
        self.min_score, self.crop_side = min_score, crop_side
        self.register_buffer("mean", torch.tensor(MEAN)[:, None, None])
        self.register_buffer("std", torch.tensor(STD)[:, None, None])

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        outputs = self.detr(pixel_values=((image - self.mean) / self.std)[None])
        # The last class is "no object".
        scores, labels = outputs.logits[0].softmax(1)[:, :-1].max(1)
        height, width = image.shape[1:]
        boxes = box_convert(outputs.pred_boxes[0], "cxcywh", "xyxy") * image.new_tensor([width, height] * 2)

        confident = scores > self.min_score
        boxes, scores, labels = boxes[confident], scores[confident], labels[confident]
        keep = batched_nms(boxes, scores, labels, 0.5)
        crops = roi_align(image[None], [boxes[keep]], self.crop_side, aligned=True)
        return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep], "crops": crops}

    def names(self, labels: Tensor) -> list[str]:
        return [self.detr.config.id2label[label] for label in labels.tolist()]


def draw(image: Tensor, found: dict[str, Tensor], names: list[str], path: Path) -> None:
    """Writes the picture with its boxes, and the thumbnails below it."""
    if names:
        captions = [f"{name} {score:.2f}" for name, score in zip(names, found["scores"].tolist(), strict=True)]
        image = draw_bounding_boxes(image, found["boxes"], captions, colors="yellow", width=2)
        strip = make_grid(found["crops"], nrow=max(1, image.shape[2] // found["crops"].shape[3]), padding=0)
        image = torch.cat([image, nn.functional.pad(strip, (0, image.shape[2] - strip.shape[2]))], 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    to_pil_image(image.clamp(0, 1)).save(path)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", type=Path, help="by default scikit-image's cup of coffee")
    parser.add_argument("--out", type=Path, default=Path("out/detr.png"))
    args = parser.parse_args()
    if args.out.suffix not in (".png", ".jpg"):
        parser.error(f"--out must end in .png or .jpg, but is {args.out}")
    try:
        image = (
            resize(load_picture(args.picture), 800, max_size=1333) if args.picture else to_tensor(skimage.data.coffee())
        )
    except PictureError as error:
        parser.error(str(error))

    inductor_detops.enable()
    model = DetectAndCrop().eval()
    found = torch.compile(model, fullgraph=True)(image)
    names = model.names(found["labels"])
    for name, score in zip(names, found["scores"].tolist(), strict=True):
        print(f"{score:.3f} {name}")
    draw(image, found, names, args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
