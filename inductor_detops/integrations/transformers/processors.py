"""``post_process_object_detection`` with target sizes that are inputs of the graph, also when they come as a list."""

from collections.abc import Callable
from typing import Any

import torch

from ..integration import register_integration
from ..sizes import on_host

TRANSFORMERS = register_integration("transformers", versions="5.27")
MODELS = "transformers.models"


def _with_sizes_in(dtype: torch.dtype) -> Callable[..., Any]:
    def with_sizes_in_a_tensor(
        original: Callable[..., Any], self: Any, outputs: Any, threshold: float, sizes: Any, *options: Any
    ) -> Any:
        are_pairs = isinstance(sizes, list) and sizes and all([isinstance(size, list | tuple) for size in sizes])  # noqa: C419
        if are_pairs and all([len(size) == 2 and isinstance(n, int | torch.SymInt) for size in sizes for n in size]):  # noqa: C419
            sizes = torch.stack([on_host(list(size), dtype) for size in sizes])
        return original(self, outputs, threshold, sizes, *options)

    return with_sizes_in_a_tensor


# Each with the dtype that it gives a list of sizes, which decides that of its boxes.
_FAMILIES = {
    "detr": ("Detr", torch.float32),
    "deformable_detr": ("DeformableDetr", torch.float32),
    "rt_detr": ("RTDetr", torch.int64),
}
for _family, (_class, _dtype) in _FAMILIES.items():
    for _prefix, _suffix in ("", ""), ("pil_", "Pil"):
        _processor = f"{MODELS}.{_family}.image_processing_{_prefix}{_family}:{_class}ImageProcessor{_suffix}"
        TRANSFORMERS.stand_in(f"{_processor}.post_process_object_detection")(_with_sizes_in(_dtype))
