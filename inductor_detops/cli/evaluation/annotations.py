"""A COCO annotation file, checked and completed. The scorer trusts its input, and takes some gaps for zeros."""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from faster_coco_eval.core import mask

from ..console import InputError

Record = dict[str, Any]
_FARTHEST = 1e6  # A polygon is drawn point by point, wherever it leads.


class Entry(NamedTuple):
    """What the file says of a picture."""

    name: str
    height: int
    width: int


@dataclass(frozen=True)
class Annotations:
    """An object's ``image_id`` is its place in ``pictures``, and its ``segmentation``, if any, is run lengths."""

    pictures: list[Entry]
    categories: dict[int, str]
    objects: list[Record]

    def first(self, count: int | None) -> "Annotations":
        pictures = self.pictures[:count]
        return Annotations(pictures, self.categories, [o for o in self.objects if o["image_id"] < len(pictures)])


def read_annotations(path: Path) -> Annotations:
    try:
        return _checked(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {path}: byte {error.start} is not {error.encoding}; save it as UTF-8") from error
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"cannot read {path}: it is not JSON ({error})") from error
    except ValueError as error:
        raise InputError(f"cannot use {path}: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    record: Record = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise ValueError(f"{key!r} has two values in one object")
    return record


def _checked(stored: Any) -> Annotations:
    for key in ("images", "categories", "annotations"):
        if not isinstance(stored, dict) or not isinstance(stored.get(key), list):
            raise ValueError(f"it has no list {key!r}; COCO annotations have images, categories and annotations")
    entries: dict[int | str, Entry] = {}
    for index, record in enumerate(stored["images"]):
        with _at("images", index, record):
            height, width = (_whole(record[key], key, least=1) for key in ("height", "width"))
            if not isinstance(record["file_name"], str):
                raise ValueError(f"file_name is {_shown(record['file_name'])}, but must be text")
            _add(entries, _image_id(record["id"]), Entry(record["file_name"], height, width))
    categories: dict[int, str] = {}
    for index, record in enumerate(stored["categories"]):
        with _at("categories", index, record):
            _add(categories, _whole(record["id"], "id"), str(record.get("name") or record["id"]))
    # In the order of their ids, which decides between equal scores.
    places = {key: place for place, key in enumerate(sorted(entries, key=lambda key: (isinstance(key, str), key)))}
    objects = []
    for index, record in enumerate(stored["annotations"]):
        with _at("annotations", index, record):
            image, category = _image_id(record["image_id"]), _whole(record["category_id"], "category_id")
            if image not in entries:
                raise ValueError(f"image_id is {_shown(image)}, which no image has")
            if category not in categories:
                raise ValueError(f"category_id is {category}, which no category has")
            # Not the file's id: the scorer takes 0 for no match, and some tools count anew in each picture.
            ids = {"id": index + 1, "image_id": places[image], "category_id": category}
            objects.append(ids | _geometry(record, entries[image]))
    return Annotations([entries[key] for key in places], dict(sorted(categories.items())), objects)


@contextlib.contextmanager
def _at(section: str, index: int, record: Any) -> Iterator[None]:
    if not isinstance(record, dict):
        raise ValueError(f"{section}[{index}] is {_shown(record)}, but must be an object")
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{section}[{index}] lacks {error}") from error
    except ValueError as error:
        raise ValueError(f"in {section}[{index}], {error}") from error


def _add(table: dict[Any, Any], key: int | str, value: Any) -> None:
    if table.setdefault(key, value) != value:
        raise ValueError(f"id is {_shown(key)}, which an earlier one has too")


def _geometry(record: Record, picture: Entry) -> Record:
    runs = _run_lengths(record.get("segmentation"), picture)
    box = _numbers(mask.toBbox(runs).tolist() if runs and not record.get("bbox") else record["bbox"], "bbox")
    if len(box) != 4 or min(box[2:]) < 0:
        raise ValueError(f"bbox is {_shown(record['bbox'])}, but must be x, y, width and height, with no negative side")
    area = _number(record.get("area") or 0, "area")
    found = {
        "bbox": box,
        "area": area if area > 0 else float(mask.area(runs)) if runs else box[2] * box[3],
        "iscrowd": int(_whole(record.get("iscrowd") or 0, "iscrowd") != 0),
    }
    if record.get("keypoints"):
        points = _keypoints(record["keypoints"])
        found |= {"keypoints": points, "num_keypoints": sum(visibility > 0 for visibility in points[2::3])}
    return found | {"segmentation": runs} if runs else found


def _keypoints(stored: Any) -> list[float]:
    """Where a point is not labelled, some tools write NaN or null for its place."""
    if not isinstance(stored, list) or len(stored) % 3:
        raise ValueError(f"keypoints is {_shown(stored)}, but must be one list with x, y and a visibility for each")
    return _numbers([0 if stored[at - at % 3 + 2] == 0 else value for at, value in enumerate(stored)], "keypoints")


def _run_lengths(stored: Any, picture: Entry) -> Record | None:
    size = [picture.height, picture.width]
    if not stored:
        return None
    if isinstance(stored, dict):
        if _numbers(stored["size"], "the segmentation's size") != size:
            raise ValueError(
                f"the segmentation's size is {stored['size']}, but its image's height and width are {size}"
            )
        if isinstance(counts := stored["counts"], str):
            counts = _decompressed(counts)
        if (counts := _numbers(counts, "counts")) and min(counts) >= 0 and sum(map(int, counts)) == math.prod(size):
            return mask.frPyObjects({"size": size, "counts": list(map(int, counts))}, *size)
        raise ValueError(f"the segmentation's counts do not add up to the {math.prod(size)} pixels of its image")
    is_nested = isinstance(stored, list) and isinstance(stored[0], list)
    polygons = [_numbers(polygon, "segmentation") for polygon in (stored if is_nested else [stored])]
    if any(len(polygon) % 2 or max(map(abs, polygon), default=0) > _FARTHEST for polygon in polygons):
        raise ValueError(f"segmentation is {_shown(stored)}, but each polygon must be pairs of x and y in pixels")
    # Fewer than three corners enclose nothing, and the library would read two as a box.
    polygons = [polygon for polygon in polygons if len(polygon) >= 6]
    return mask.merge(mask.frPyObjects(polygons, *size)) if polygons else None


def _decompressed(text: str) -> list[int]:
    """Signed numbers, five bits to a character; from the fourth on, differences. The library reads them unchecked."""
    counts: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            counts.append(value - ((code & 16) << shift - 4) + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _image_id(value: Any) -> int | str:
    """Some tools write a name, and some a number as text in one place only."""
    return value if isinstance(value, str) and not value.isdecimal() else _whole(value, "an image's id")


def _numbers(values: Any, name: str) -> list[float]:
    if not isinstance(values, list):
        raise ValueError(f"{name} is {_shown(values)}, but must be a list of numbers")
    return [_number(value, f"a value of {name}") for value in values]


def _number(value: Any, name: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{name} is {_shown(value)}, but must be a number")


def _whole(value: Any, name: str, least: float = -math.inf) -> int:
    if not (number := _number(value, name)).is_integer() or number < least:
        raise ValueError(f"{name} is {_shown(value)}, but must be a whole number{f' from {least}' * (least > 0)}")
    return int(value) if isinstance(value, int) or str(value).isdecimal() else int(number)


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
