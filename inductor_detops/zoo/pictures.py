"""A detector's input: a picture read from a file, or a drawn one."""

import io
import os

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

_SHAPES = 16
_MIN_IS_WHITE = 0


class PictureError(ValueError):
    """A file that cannot be read as a picture. The message is one line and names the file."""


def load_picture(path: str | os.PathLike[str] | io.BytesIO) -> torch.Tensor:
    """Return the picture as a viewer shows it: upright RGB, float32 ``[3, H, W]`` in ``[0, 1]``.

    Transparent pixels are laid over white, and a file of several frames gives its first.
    """
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and with the wrong width if it is turned.
        with path if isinstance(path, io.BytesIO) else open(path, "rb") as file, Image.open(file) as stored:
            levels = _black_and_white(stored)
            # Pillow keeps the tags once it has read them. It would write them back to `info`, and a bad one fails that.
            stored.getexif()
            stored.info = {key: value for key, value in stored.info.items() if key == "transparency"}
            pixels = _rgb(ImageOps.exif_transpose(stored), levels)
    except UnidentifiedImageError as error:
        raise PictureError(f"cannot read {path}: it is not a picture in a format that Pillow knows") from error
    except Exception as error:  # each of Pillow's decoders raises whatever a damaged file leads it to
        raise PictureError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous()


def drawn_picture(height: int, width: int, seed: int = 0) -> torch.Tensor:
    """Shaded discs and slabs on clouds. No patch is flat, since there a detector's scores would tie."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator)

    def clouds(cells: int) -> torch.Tensor:
        return F.interpolate(uniform(1, 3, cells, cells), (height, width), mode="bilinear")[0]

    picture = clouds(3)
    y, x = torch.linspace(0, 1, height)[:, None], torch.linspace(0, 1, width)
    for index, (row, column, tall, wide) in enumerate(uniform(_SHAPES, 4).tolist()):
        largest, power = 0.3 / (1 + index / 4), 8 if index % 2 else 2
        depth = ((y - row) / (0.02 + largest * tall)) ** power + ((x - column) / (0.02 + largest * wide)) ** power
        picture = torch.where(depth < 1, uniform(3, 1, 1) * (1 - 0.4 * depth), picture)
    return 0.85 * picture + 0.1 * clouds(48) + 0.05 * uniform(3, height, width)


def _black_and_white(picture: Image.Image) -> tuple[float, float] | None:
    """Their values in a grey picture of more than eight bits. Pillow converts one by clipping at 255."""
    if not picture.mode.startswith(("I", "F")):
        return None
    tags = getattr(picture, "tag_v2", {})
    if tags and picture.mode == "I":
        raise ValueError("its samples are signed or 32-bit integers, which have no agreed white; save it with 8 or 16")
    white = 1 if picture.mode == "F" else 2 ** tags.get(BITSPERSAMPLE, [16])[0] - 1
    return (white, 0) if tags.get(PHOTOMETRIC_INTERPRETATION) == _MIN_IS_WHITE else (0, white)


def _rgb(picture: Image.Image, levels: tuple[float, float] | None) -> np.ndarray:
    if levels:
        grey, (black, white) = np.asarray(picture).astype(np.float32), levels
        if not 0 <= grey.min() <= grey.max() <= max(levels):
            raise ValueError(f"its samples run from {grey.min():g} to {grey.max():g}, but must be 0 to {max(levels)}")
        return np.repeat((grey[:, :, None] - black) / np.float32(white - black), 3, axis=2)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.asarray(picture.convert("RGB"), dtype=np.float32) / np.float32(255)
