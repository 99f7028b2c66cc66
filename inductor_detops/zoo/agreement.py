"""Compare two runs of a detector on one image.

Detections are matched as sets, because scores that nearly tie change places with the order of a sum.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F

BOX_TOLERANCE = 0.1
SCORE_TOLERANCE = 1e-3
MASK_TOLERANCE = 1e-3
KEYPOINT_TOLERANCE = 0.1
# For an output of the model's own, as a share of its largest value if that is above 1.
OTHER_TOLERANCE = 1e-3
_KNOWN = {"boxes", "scores", "labels", "masks", "keypoints", "keypoints_scores"}

Detections = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Agreement:
    """How far two sets of detections differ. Errors are the largest among matched pairs, or None without that output.

    ``unmatched`` counts the detections of either set that have no partner of the same label, box and score.
    ``score_error`` covers keypoint scores too. ``mismatches`` names the keys, shapes and dtypes that differ, and
    any other output whose values do.
    """

    expected: int
    actual: int
    unmatched: int
    box_error: float
    score_error: float
    mask_error: float | None = None
    keypoint_error: float | None = None
    mismatches: tuple[str, ...] = ()

    @property
    def agrees(self) -> bool:
        return (
            not self.mismatches
            and self.unmatched == 0
            and self.box_error <= BOX_TOLERANCE
            and self.score_error <= SCORE_TOLERANCE
            and (self.mask_error is None or self.mask_error <= MASK_TOLERANCE)
            and (self.keypoint_error is None or self.keypoint_error <= KEYPOINT_TOLERANCE)
        )

    def __str__(self) -> str:
        matched = (self.expected + self.actual - self.unmatched) // 2
        parts = [f"{matched} of {self.expected} detections match"]
        if self.actual != matched:
            parts.append(f"{self.actual - matched} of the {self.actual} found have no partner")
        if matched:
            parts += [f"boxes within {self.box_error:.1e} px", f"scores within {self.score_error:.1e}"]
            if self.mask_error is not None:
                parts.append(f"masks within {self.mask_error:.1e}")
            if self.keypoint_error is not None:
                parts.append(f"keypoints within {self.keypoint_error:.1e} px")
        return f"{'agrees' if self.agrees else 'DIFFERS'}: {', '.join([*parts, *self.mismatches])}"


def compare_detections(
    expected: Detections, actual: Detections, *, mask_size: int = 28, crops_masks: bool = False
) -> Agreement:
    """Match one image's ``boxes``, ``scores`` and ``labels``, then compare the masks and keypoints of each pair.

    ``mask_size`` is the side of the masks that the model predicts, before it pastes them into the image.
    ``crops_masks`` says that the model cuts its binary masks off at their boxes' edges, which rounding can move.
    """
    mismatches, comparable = _check_forms(expected, actual)
    counts = len(expected["boxes"]), len(actual.get("boxes", ()))
    if not {"boxes", "scores", "labels"} <= comparable:
        return Agreement(*counts, sum(counts), 0.0, 0.0, mismatches=mismatches)
    left, right = ({key: found[key].detach().cpu() for key in comparable} for found in (expected, actual))
    pairs = _match(left, right)

    def error(*keys: str) -> float:
        return _largest([_gap(left[key][i], right[key][j]) for key in keys if key in comparable for i, j in pairs])

    def mask_gap(i: int, j: int) -> torch.Tensor:
        if not left["masks"].is_floating_point():
            a, b = left["masks"][i] != 0, right["masks"][j] != 0
            differs = _between_edges_cleared(a ^ b, left["boxes"][i], right["boxes"][j]) if crops_masks else a ^ b
            # Rounding can tip a pixel at the threshold, so two are not counted.
            return (differs.sum() - 2).clamp(min=0).double() / (a | b).sum().clamp(min=1)
        return _mask_gap(left["masks"][i], right["masks"][j], left["boxes"][i], right["boxes"][j], mask_size)

    for key in sorted(comparable - _KNOWN) if pairs else ():
        if not error(key) <= OTHER_TOLERANCE * max(float(left[key].double().abs().max()), 1):
            mismatches += (f"{key} differs by {error(key):.1e}",)

    return Agreement(
        *counts,
        unmatched=sum(counts) - 2 * len(pairs),
        box_error=error("boxes"),
        score_error=error("scores", "keypoints_scores"),
        mask_error=_largest([mask_gap(i, j) for i, j in pairs]) if "masks" in comparable else None,
        keypoint_error=error("keypoints") if "keypoints" in comparable else None,
        mismatches=mismatches,
    )


def _check_forms(expected: Detections, actual: Detections) -> tuple[tuple[str, ...], set[str]]:
    """What differs in keys, shapes and dtypes, and the keys whose values can be compared all the same."""
    mismatches = [f"{key} is missing" for key in expected if key not in actual]
    mismatches += [f"{key} is unexpected" for key in actual if key not in expected]
    comparable = set()
    for key in filter(actual.__contains__, expected):
        want, got = expected[key], actual[key]
        shape = [len(actual.get("boxes", got)), *want.shape[1:]]
        if list(got.shape) == shape:
            comparable.add(key)
        else:
            mismatches.append(f"{key} has shape {list(got.shape)}, not {shape}")
        if got.dtype != want.dtype:
            mismatches.append(f"{key} is {got.dtype}, not {want.dtype}")
    return tuple(mismatches), comparable


def _match(left: Detections, right: Detections) -> list[tuple[int, int]]:
    """Pairs within the tolerances, the closest first, each detection in at most one."""
    boxes = (left["boxes"].double()[:, None] - right["boxes"].double()).abs().amax(dim=2)
    scores = (left["scores"].double()[:, None] - right["scores"].double()).abs()
    distance = torch.maximum(boxes / BOX_TOLERANCE, scores / SCORE_TOLERANCE)
    close = (distance <= 1) & (left["labels"][:, None] == right["labels"])
    partners: dict[int, int] = {}
    for i, j in close.nonzero()[distance[close].argsort(stable=True)].tolist():
        if i not in partners and j not in partners.values():
            partners[i] = j
    return list(partners.items())


def _gap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.double() - b.double()).abs().max()


def _largest(gaps: list[torch.Tensor]) -> float:
    # torch's maximum keeps a NaN, which Python's would drop.
    return float(torch.stack(gaps).max()) if gaps else 0.0


def _between_edges_cleared(differs: torch.Tensor, box_a: torch.Tensor, box_b: torch.Tensor) -> torch.Tensor:
    """Without the rows and columns that only one of the two boxes holds."""
    for edge, ends in enumerate(zip(box_a.ceil().long().tolist(), box_b.ceil().long().tolist(), strict=True)):
        differs.movedim(-1 - edge % 2, 0)[max(min(ends), 0) : max(*ends, 0)] = False
    return differs


def _mask_gap(a: torch.Tensor, b: torch.Tensor, box_a: torch.Tensor, box_b: torch.Tensor, size: int) -> torch.Tensor:
    """The largest difference between two pasted masks, apart from the one that truncating their boxes explains.

    Pasting stretches the predicted mask over its box truncated to whole pixels, so boxes that differ by rounding can
    give frames a pixel apart. Only then, the question becomes whether one predicted mask pastes to both: pasting is
    linear, so least squares finds the best candidate, and the gap is what that leaves unexplained.
    """
    frames = _frame(box_a, size), _frame(box_b, size)
    gap = _gap(a, b)
    if frames[0] == frames[1] or not gap > MASK_TOLERANCE:
        return gap
    height, width = a.shape[-2:]
    views = [
        (_stretch(y1, y2, height, size), _stretch(x1, x2, width, size), mask.double().reshape(height, width))
        for (x1, y1, x2, y2), mask in zip(frames, (a, b), strict=True)
    ]
    # The ridge settles the cells that neither frame samples.
    normal = 1e-9 * torch.eye(size * size, dtype=torch.float64)
    moments = torch.zeros(size, size, dtype=torch.float64)
    for rows, columns, mask in views:
        normal += torch.kron(rows.T @ rows, columns.T @ columns)
        moments += rows.T @ mask @ columns
    predicted = torch.linalg.solve(normal, moments.flatten()).reshape(size, size)
    return torch.stack([_gap(rows @ predicted @ columns.T, mask) for rows, columns, mask in views]).sum()


def _frame(box: torch.Tensor, size: int) -> list[int]:
    """The pixels that a mask is stretched over: its box, grown by the mask's one cell of padding, and truncated."""
    centre = (box[2:] + box[:2]) * 0.5
    reach = (box[2:] - box[:2]) * 0.5 * ((size + 2) / size)
    return torch.cat([centre - reach, centre + reach]).long().tolist()


def _stretch(first: int, last: int, extent: int, size: int) -> torch.Tensor:
    """The ``[extent, size]`` matrix that pastes one axis of a mask onto the pixels ``first`` to ``last``."""
    length = max(last - first + 1, 1)
    cells = F.pad(torch.eye(size, dtype=torch.float64), (1, 1))
    weights = F.interpolate(cells[None], size=length, mode="linear")[0].T
    position = torch.arange(extent) - first
    inside = (position >= 0) & (position < length)
    return weights[position.clamp(0, length - 1)] * inside[:, None]
