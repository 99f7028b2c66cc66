"""Draw detections on their picture."""

import colorsys
from collections.abc import Mapping, Sequence

import torch
from PIL import Image, ImageDraw, ImageFont

_MASK_OPACITY = 0.45


def draw(
    image: torch.Tensor, detections: Mapping[str, torch.Tensor], categories: Sequence[str], notice: str | None
) -> Image.Image:
    """``image`` with each detection's mask, box, keypoints and label, and ``notice`` along its foot."""
    picture = Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy())
    unit = max(round(min(picture.size) / 300), 1)
    order = detections["scores"].argsort().tolist()  # the best is drawn last, on top
    masks, keypoints = detections.get("masks"), detections.get("keypoints")
    # A model of the user's own may give these names to other things, which are left out.
    if masks is not None and masks.shape[1:] in (image.shape[1:], (1, *image.shape[1:])):
        for index in order:
            inside = (masks[index].reshape(image.shape[1:]) > 0.5).byte() * round(255 * _MASK_OPACITY)
            picture.paste(_colour(index), mask=Image.fromarray(inside.numpy()))

    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(7 + 4 * unit)
    for index in order:
        x1, y1, x2, y2 = detections["boxes"][index].nan_to_num().tolist()
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=_colour(index), width=unit)
        has_points = keypoints is not None and keypoints.dim() == 3 and keypoints.shape[2] >= 2
        for x, y in detections["keypoints"][index, :, :2].nan_to_num().tolist() if has_points else ():
            pen.ellipse((x - 2 * unit, y - 2 * unit, x + 2 * unit, y + 2 * unit), _colour(index), "black")
        label = int(detections["labels"][index])
        name = categories[label] if 0 <= label < len(categories) else f"class {label}"
        text = f"{name}: {detections['scores'][index]:.2f}"
        _, _, width, height = font.getbbox(text)
        x, y = max(min(x1, picture.width - width - 4), 0), max(y1 - height - 2, 0)
        pen.rectangle((x, y, x + width + 4, y + height + 2), _colour(index))
        pen.text((x + 2, y), text, "black", font)

    if notice:
        size = max(min(picture.width / (0.55 * len(notice)), picture.height / 12), 6)
        pen.rectangle((0, picture.height - 1.8 * size, picture.width, picture.height), (170, 20, 20))
        middle = picture.width / 2, picture.height - 0.9 * size
        pen.text(middle, notice, "white", ImageFont.load_default(size), anchor="mm")
    return picture


def _colour(index: int) -> tuple[int, int, int]:
    # Steps of the golden ratio keep any run of hues far apart.
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.65, 1))
    return red, green, blue
