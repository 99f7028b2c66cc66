"""A detector's input: a picture read from a file, or a drawn one."""

import os

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, UnidentifiedImageError

_SHAPES = 16


class PictureError(ValueError):
    """A file that cannot be read as a picture. The message is one line and names the file."""


def load_picture(path: str | os.PathLike[str]) -> torch.Tensor:
    """Return the picture as a viewer shows it: upright RGB, float32 ``[3, H, W]`` in ``[0, 1]``.

    Transparent pixels are laid over white, and a file of several frames gives its first.
    """
    try:
        with Image.open(path) as stored:
            pixels = _rgb(ImageOps.exif_transpose(stored))
    except UnidentifiedImageError as error:
        raise PictureError(f"cannot read {path}: it is not a picture in a format that Pillow knows") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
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


def _rgb(picture: Image.Image) -> np.ndarray:
    if picture.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep samples at 255, which turns most of a 16-bit picture white.
        grey = np.nan_to_num(np.asarray(picture).astype(np.float32), posinf=0.0, neginf=0.0).clip(min=0)
        white = max(1.0 if picture.mode == "F" else 65535.0, float(grey.max()))
        return np.repeat(grey[:, :, None] / np.float32(white), 3, axis=2)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.asarray(picture.convert("RGB"), dtype=np.float32) / np.float32(255)
