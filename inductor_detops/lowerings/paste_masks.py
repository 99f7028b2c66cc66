"""Mask pasting on its C++ kernel."""

from typing import Any

from .buffers import new_buffer
from .cpp_call import Out, call_cpp


def paste_masks(masks: Any, boxes: Any, height: Any, width: Any, padding: int) -> Any:
    output = new_buffer(masks, [masks.get_size()[0], 1, height, width])
    call_cpp("paste_masks.h", "paste_masks", masks, boxes, padding, Out(output))
    return output
