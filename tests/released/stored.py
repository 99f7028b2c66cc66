"""Reading the files in ``data``, and comparing detections with the recorded ones."""

import lzma
from pathlib import Path

import numpy as np
import torch
from PIL import Image

DATA = Path(__file__).with_name("data")
PICTURES = ("wide", "tall")
# Those of docs/models.md as released. They are not the package's constants, which a later release could widen.
TOLERANCES = {"labels": 0, "boxes": 0.1, "keypoints": 0.1, "scores": 1e-3, "keypoints_scores": 1e-3, "masks": 1e-3}


def unpacked(name):
    return lzma.decompress((DATA / f"{name}.xz").read_bytes())


def picture(name):
    with Image.open(DATA / f"{name}.png") as image:
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


def recorded(name, picture_name):
    prefix = f"{name}/{picture_name}/"
    with np.load(DATA / "detections.npz") as arrays:
        return {key.removeprefix(prefix): torch.from_numpy(arrays[key]) for key in arrays if key.startswith(prefix)}


def assert_same(found, expected):
    """As sets: each expected detection is paired with the nearest box of its label."""
    assert found.keys() == expected.keys()
    assert len(found["boxes"]) == len(expected["boxes"]) > 0
    distances = (expected["boxes"][:, None] - found["boxes"]).abs().amax(2)
    partners = distances.masked_fill(expected["labels"][:, None] != found["labels"], torch.inf).argmin(1)
    assert len(partners.unique()) == len(partners)
    for key, values in expected.items():
        torch.testing.assert_close({key: found[key][partners]}, {key: values}, rtol=0, atol=TOLERANCES[key])
