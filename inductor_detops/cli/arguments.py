"""Arguments that several commands have."""

import argparse
import re

MODEL_HELP = "a torchvision detector's name, another library's model, module:callable or file.py:callable"
_LARGEST_SIDE = 16384


def picture_size(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*(?:[xX×,]\s*(\d+)\s*)?", text)
    if not found or not all(0 < int(side) <= _LARGEST_SIDE for side in found.groups() if side):
        raise argparse.ArgumentTypeError(f"expected 480x640 or 512, with sides from 1 to {_LARGEST_SIDE}, not {text!r}")
    return int(found[1]), int(found[2] or found[1])
