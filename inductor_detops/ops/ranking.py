"""What the public NMS functions share. Each ranks its boxes with ATen, around an op whose shapes are all known."""

import torch
from torch import Tensor

from .checks import check_floating, check_per_row, check_shape


def check_ranked(op: str, boxes: Tensor, classes: Tensor | None, width: int) -> None:
    check_shape(op, "boxes", boxes, ("N", width))
    check_floating(op, boxes=boxes)
    check_per_row(op, "boxes", boxes, classes=classes)


def by_score(op: str, name: str, rows: Tensor, scores: Tensor, classes: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The indices by decreasing score, NaNs first and ties by lower index, and the classes in that order."""
    check_per_row(op, name, rows, scores=scores, classes=classes)
    check_floating(op, scores=scores)
    order = scores.detach().argsort(descending=True, stable=True)
    return order, None if classes is None else classes.detach()[order]


def best_first(scores: Tensor, min_score: float) -> tuple[Tensor, Tensor]:
    """The indices of those that reach ``min_score``, and their scores."""
    rows = (scores >= min_score).nonzero()[:, 0]
    rows = rows[scores[rows].detach().argsort(descending=True, stable=True)]
    return rows, scores[rows]


def is_gaussian(op: str, method: str) -> bool:
    if method not in ("linear", "gaussian"):
        raise ValueError(f"{op}: method is {method!r}, but must be 'linear' or 'gaussian'.")
    return method == "gaussian"


def check_sigma(op: str, sigma: float) -> None:
    if not sigma > 0:
        raise RuntimeError(f"{op}: sigma is {sigma}, but must be above 0.")


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def as_scalar(threshold: float, device: torch.device) -> Tensor:
    """A float that varies from call to call becomes an input of the graph."""
    # PyTorch keeps a float symbolic through a product. `torch.full` would fix its value. torch 2.11 gives the
    # product the shape of the tensor whose `item()` the float is, which the sum takes away.
    return (torch.ones((), dtype=widest_float(device), device=device) * threshold).sum()
