"""The three NMS ops return exactly the reference's indices, whatever the boxes."""

import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from tests.samples import assert_matches
from tests.samples import nms as reference
from tests.samples.draw import Draw
from tests.threads import on_threads

# Boxes on an integer grid meet 1/5, 1/3 and 1/2 exactly. Only the last of these is an fp32 number.
THRESHOLDS = (-0.1, 0.0, 1e-3, 0.2, 1 / 3, 0.5, 0.7, 0.999, 1.0, 1.5)
PADDED = ((0.5, 1, None), (0.2, 40, 0.3), (0.7, 700, None), (-0.1, 5, -math.inf), (1 / 3, 5000, 0.5))
NOT_FINITE = torch.tensor([math.nan, math.inf, -math.inf], dtype=torch.float64)


def scattered(draw, count):
    corner, sides = draw.uniform(count, 2) * 1000, 4 * 100 ** draw.uniform(count, 2)
    return torch.cat([corner, corner + sides], 1)


def clustered(draw, count):
    centres = scattered(draw, count // 20 + 1)
    return centres[draw.integers(0, len(centres), count)] + 4 * draw.normal(count, 4)


def on_a_grid(draw, count):
    corner, sides = draw.uniform(count, 2) * (2 + math.isqrt(count)), draw.uniform(count, 2) * 4 + 1
    return torch.cat([corner.floor(), corner.floor() + sides.floor()], 1)


def chained(draw, count):
    """Each overlaps its neighbours alone, so that one decision hangs on the one before."""
    return torch.arange(count)[:, None] * torch.tensor([1.0, 0, 1, 0]) + torch.tensor([0.0, 0, 3, 1]).double()


def of_all_sizes(draw, count):
    centre, half = draw.normal(count, 2) * 100, 10 ** (draw.uniform(count, 2) * 8 - 4)
    return torch.cat([centre - half, centre + half], 1)


# What can be wrong with some of the boxes.
FLAWS = {
    "flat": lambda draw, boxes: boxes[:, [0, 1, 0, 3]],
    "point": lambda draw, boxes: boxes[:, [0, 1, 0, 1]],
    "inverted in x": lambda draw, boxes: boxes[:, [2, 1, 0, 3]],
    "inverted": lambda draw, boxes: boxes[:, [2, 3, 0, 1]],
    "repeated": lambda draw, boxes: boxes.roll(1, 0)[:1].expand_as(boxes),
    "tiny": lambda draw, boxes: boxes * 1e-23,
    "huge": lambda draw, boxes: boxes * 1e17,
    "far": lambda draw, boxes: boxes + 1e7,
    "not finite": lambda draw, boxes: boxes.scatter(
        1, draw.integers(0, 4, len(boxes))[:, None], NOT_FINITE[draw.integers(0, 3, len(boxes))][:, None]
    ),
}

SCORES = {
    "distinct": lambda draw, count: draw.uniform(count),
    "tied": lambda draw, count: (draw.uniform(count) * 10).floor() / 10,
    "equal": lambda draw, count: torch.ones(count),
    "decreasing": lambda draw, count: torch.linspace(1, 0, count),
    "odd": lambda draw, count: torch.cat([NOT_FINITE, torch.tensor([0.0, -0.0, -1, 1])])[draw.integers(0, 7, count)],
}


def scene(seed, count, layout, scale, flaws, share, scores, class_count):
    draw = Draw(seed)
    boxes = layout(draw, count) * scale
    for flaw in flaws:
        boxes = torch.where(draw.uniform(count, 1) < share, FLAWS[flaw](draw, boxes), boxes)
    # Neighbouring classes that fp32 and int32 could not tell apart.
    classes = (draw.integers(0, class_count, count) << 32) - 2**60
    return boxes.float(), SCORES[scores](draw, count).float(), classes


def recipes(largest):
    """The arguments of ``scene``. Seeds stand for the tensors, which are too large for hypothesis to draw."""
    return st.tuples(
        st.integers(0, 2**31),
        st.integers(2, 150) | st.integers(150, largest),
        st.sampled_from([scattered, clustered, on_a_grid, chained, of_all_sizes]),
        st.sampled_from([1, 1, 2**-10, -1, 1e-22, 1e16]),
        st.lists(st.sampled_from(sorted(FLAWS)), max_size=3, unique=True),
        st.sampled_from([0.01, 0.3]),
        st.sampled_from(sorted(SCORES)),
        st.sampled_from([1, 3, 90]),
    )


def nms(op, boxes, scores, _):
    return [op(boxes, scores, threshold) for threshold in THRESHOLDS]


def batched_nms(op, boxes, scores, classes):
    return [op(boxes, scores, classes, threshold) for threshold in THRESHOLDS[::2]]


def nms_padded(op, boxes, scores, classes):
    return [op(boxes, scores, *options, classes if index % 2 else None) for index, options in enumerate(PADDED)]


@pytest.mark.parametrize("calls", [nms, batched_nms, nms_padded])
def test_returns_the_indices_of_the_reference(path, calls):
    (entry,) = (entry for entry in reference.OPS if entry.name.endswith(f"::{calls.__name__}"))
    # The decomposition takes quadratic time, and has no spatial index that only many boxes would reach.
    examples, largest = (80, 4000) if path.name == "lowering" else (25, 600)

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate, Phase.shrink],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(recipes(largest))
    @example((0, largest, scattered, 1, ["not finite", "huge", "tiny"], 0.01, "tied", 3))
    @example((0, largest, on_a_grid, 1, [], 0, "tied", 1))
    @example((0, largest, chained, 1, [], 0, "decreasing", 1))
    def check(recipe):
        tensors = scene(*recipe)
        assert_matches(path.run(calls, entry.op, *tensors, dynamic=True), calls(entry.reference, *tensors))

    check()


def in_one_spot(draw, count):
    """Too many for the search in one cell of the grid, of which few suppress each other."""
    half = 10 ** (draw.uniform(count, 2) * 3)
    return torch.cat([-half, half], 1)


def small_then_large(draw, count):
    """For decreasing scores. The grid fits the first boxes, and many others cover too many cells to be filed."""
    centre, half = draw.uniform(count, 2) * 1000, 2 + draw.uniform(count, 2)
    half[count // 7 :] *= 10 ** (2.3 * draw.uniform(count - count // 7, 1))
    half[:: count // 50] *= 60
    return torch.cat([centre - half, centre + half], 1)[torch.arange(count) // 2 * 2]


def at_two_thresholds(op, boxes, scores, classes):
    return [op(boxes, scores, threshold, 20_000, None, by) for threshold in (0.3, 0.9) for by in (None, classes)]


@pytest.mark.parametrize("layout", [scattered, clustered, on_a_grid, chained, in_one_spot])
def test_boxes_enough_for_several_threads(lowering, layout):
    (entry,) = (entry for entry in reference.OPS if entry.name == "detops::nms_padded")
    tensors = scene(0, 11_000, layout, 1, ["not finite", "huge", "repeated"], 0.01, "tied", 3)
    with on_threads(3):
        actual = lowering.run(at_two_thresholds, entry.op, *tensors, dynamic=True)
    assert_matches(actual, at_two_thresholds(entry.reference, *tensors))


def test_boxes_far_larger_than_the_best(lowering):
    (entry,) = (entry for entry in reference.OPS if entry.name == "detops::nms_padded")
    tensors = scene(0, 20_000, small_then_large, 1, [], 0, "decreasing", 3)
    actual = lowering.run(at_two_thresholds, entry.op, *tensors, dynamic=True)
    assert_matches(actual, at_two_thresholds(entry.reference, *tensors))
