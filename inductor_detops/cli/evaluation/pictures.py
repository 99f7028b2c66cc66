"""The annotated pictures, each in the frame in which its objects were drawn."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import ExifTags, Image
from torch import Tensor

from ...zoo.pictures import PictureError, load_picture
from ..console import InputError, as_input_error
from .annotations import Entry

# From the upright picture back to the stored one, for each EXIF orientation.
_AS_STORED: dict[object, Callable[[Tensor], Tensor]] = {
    2: lambda image: image.flip(2),
    3: lambda image: image.flip(1, 2),
    4: lambda image: image.flip(1),
    5: lambda image: image.mT,
    6: lambda image: image.mT.flip(1),
    7: lambda image: image.mT.flip(1, 2),
    8: lambda image: image.mT.flip(2),
}
_MOST_NAMED = 5


def locate(entries: Sequence[Entry], folder: Path) -> list[Path]:
    """Some tools write the folders of the machine that they ran on. Those are dropped if no path leads anywhere."""
    paths = [folder / entry.name.replace("\\", "/") for entry in entries]
    if not any(map(os.path.isfile, paths)):
        bare = [folder / path.name for path in paths]
        if len(set(bare)) == len(set(paths)) and any(map(os.path.isfile, bare)):
            paths = bare
    if missing := [str(path) for path in paths if not os.path.isfile(path)]:
        more = f" and {len(missing) - _MOST_NAMED:,} more" * (len(missing) > _MOST_NAMED)
        advice = "; pass their folder as --images" * (len(missing) == len(paths))
        named = ", ".join(missing[:_MOST_NAMED])
        raise InputError(f"{len(missing):,} of {len(paths):,} pictures cannot be found: {named}{more}{advice}")
    return paths


def load_annotated(path: Path, entry: Entry, exif: str | None) -> Tensor:
    """Tools differ on whether they show a picture upright. Unless told, this takes only what the size proves."""
    with as_input_error(PictureError):
        image = load_picture(path)
    with Image.open(path) as stored:
        orientation = stored.getexif().get(ExifTags.Base.Orientation)
    frames = {"apply": image, "ignore": _AS_STORED.get(orientation, lambda image: image)(image)}
    fitting = [name for name, frame in frames.items() if frame.shape[1:] == (entry.height, entry.width)]
    if exif in fitting or (fitting and orientation not in _AS_STORED) or (exif is None and fitting == ["apply"]):
        return frames[exif or "apply"].contiguous()
    if exif is None and fitting:
        raise InputError(
            f"{path} has EXIF orientation {orientation}; pass --exif apply if its objects were drawn on the upright "
            "picture, or --exif ignore if on the pixels as they are stored"
        )
    height, width = frames[exif or "apply"].shape[1:]
    how = f" with --exif {exif}" * bool(fitting)
    raise InputError(f"{path} is {width}x{height} pixels{how}, but its annotation says {entry.width}x{entry.height}")
