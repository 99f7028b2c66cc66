"""Rotated RoIAlign and deformable attention through their public functions."""

import math

import pytest
import torch
import torchvision
from torchvision.ops import box_convert

from inductor_detops.ops import ms_deform_attn, roi_align_rotated
from tests.cases.eager_paths import in_cpp, on_a_cpu
from tests.cases.memory import with_peak_memory
from tests.samples import OPS_BY_NAME, assert_matches
from tests.samples.deform_attn import by_grid_sample
from tests.samples.draw import Draw
from tests.samples.implementations import workload
from tests.threads import on_threads

pytestmark = pytest.mark.usefixtures("implementation")
MAPS, ROI = Draw(0).normal(2, 3, 9, 11).float(), torch.tensor([[1, 5.2, 4.1, 6, 3, 25]])


def with_gradient(function, first, *args):
    first = first.clone().requires_grad_()
    result = function(first, *args)
    return result.detach(), torch.autograd.grad(result, first, torch.ones_like(result))[0]


@pytest.mark.parametrize(("ratio", "aligned"), [(2, True), (0, False)])
def test_at_angle_0_it_is_the_upright_op(ratio, aligned):
    rois = Draw(0).rois(8, 2, 18, 22).float()
    rois[:, 3:] += 2  # The two grow a RoI of under one pixel about different points.
    turned = torch.cat([rois[:, :1], box_convert(rois[:, 1:], "xyxy", "cxcywh"), torch.zeros(8, 1)], 1)
    assert_matches(
        with_gradient(lambda maps: roi_align_rotated(maps, turned, (2, 3), 0.5, ratio, aligned=aligned), MAPS),
        with_gradient(lambda maps: torchvision.ops.roi_align(maps, rois, (2, 3), 0.5, ratio, aligned), MAPS),
    )


def test_turning_a_roi_turns_what_it_pools():
    def pooled(roi, size, **options):
        return roi_align_rotated(MAPS, roi, size, **options)

    expected, turn = pooled(ROI, (2, 3)), torch.eye(6)[5]
    assert_matches(pooled(ROI + 360 * turn, (2, 3)), expected)
    assert_matches(pooled(ROI + 180 * turn, (2, 3)), expected.flip(2, 3))
    assert_matches(pooled(ROI[:, [0, 1, 2, 4, 3, 5]] + 90 * turn, (3, 2)), expected.rot90(-1, (2, 3)))
    assert_matches(pooled(ROI * (1 - turn) - math.radians(25) * turn, (2, 3), radians=True, clockwise=True), expected)


@pytest.mark.parametrize("flaw", [math.nan, math.inf])
def test_a_roi_that_is_not_finite_is_nan_and_adds_no_gradient(flaw):
    rois = ROI.repeat(6, 1)
    rois[:5, 1:].diagonal().fill_(flaw)
    (pooled, grad), expected = (with_gradient(roi_align_rotated, MAPS, each, 2) for each in (rois, ROI))
    assert pooled[:5].isnan().all()
    assert_matches((pooled[5:], grad), expected)


@pytest.mark.parametrize("side", [300.0, 1e9, 3e38])
def test_a_huge_roi_takes_bounded_time(side):
    pooled, grad = with_gradient(
        roi_align_rotated, torch.ones(1, 1, 4, 4), torch.tensor([[0, 2, 2, side, side, 30]]), 1
    )
    for total in (pooled, grad.sum()):  # The share of the RoI that is on the map.
        assert float(total) == pytest.approx(25 / side**2, rel=0.15, abs=1e-15)


def test_rois_and_maps_with_nothing_in_them():
    empty = ROI * torch.tensor([[1, 1, 1, 0, 1, 1], [1, 1, 1, 1, -1, 1]])
    assert not any(each.any() for each in with_gradient(roi_align_rotated, MAPS, empty, 2))
    for maps in MAPS[:, :0], MAPS[:, :, :0], MAPS[..., :0]:
        assert_matches(with_gradient(roi_align_rotated, maps, ROI, 2), (torch.zeros(1, maps.shape[1], 2, 2), 0 * maps))


def test_half_precision_features_are_read_at_fp32_places():
    cells = (torch.arange(1000) % 2).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        pooled = roi_align_rotated(cells.view(1, 1, 1, -1), torch.tensor([[0, 900.75, 0.5, 1, 1, 0]]), 1)
        places, weights = torch.tensor([0.90075, 0.5]).view(1, 1, 1, 1, 1, 2), cells[1].view(1, 1, 1, 1, 1)
        attended = ms_deform_attn(cells.view(1, -1, 1, 1), [(1, 1000)], places, weights)
    assert [(each.dtype, float(each)) for each in (pooled, attended)] == [(torch.bfloat16, 0.25)] * 2


@pytest.mark.parametrize("images", [1, 3, 65])
def test_attention_reads_zeros_outside_the_map(images):
    across = torch.tensor([-3e38, -0.2, 0, 0.5, 1, 1.2, 3e38])
    places = torch.stack([across, torch.full_like(across, 0.5)], 1).view(1, -1, 1, 1, 1, 2).expand(images, *[-1] * 5)
    found = ms_deform_attn(
        torch.ones(images, 8, 1, 1), torch.tensor([[2, 4]]).int(), places, torch.ones(places.shape[:5])
    )
    assert found.flatten(1).tolist() == [[0, 0, 0.5, 1, 0.5, 0, 0]] * images


@pytest.mark.parametrize("flaw", [math.nan, math.inf])
def test_a_point_that_is_not_finite_spoils_only_its_own_head(flaw):
    value, shapes, places, weights = next(OPS_BY_NAME["detops::ms_deform_attn"].samples())
    weights[0, 1, 1, 0, 0] = weights[2, 0, 0, 1, 1] = 0
    expected, expected_grad = with_gradient(by_grid_sample, value, shapes, places, weights)
    places[0, 1, 1, 0, 0, 1] = weights[2, 0, 0, 1, 1] = flaw
    expected[0, 1, 3:] = expected[2, 0, :3] = math.nan
    assert_matches(with_gradient(ms_deform_attn, value, shapes, places, weights), (expected, expected_grad))


@pytest.mark.parametrize("shapes", [[(3, 4), (2, 3)], [(3, 4), (-2, -2)], [(4, 4), (0, 2)], [(4, 4), (2**32, 2**32)]])
def test_shapes_that_do_not_fit_the_values(implementation, shapes):
    value, _, *rest = next(OPS_BY_NAME["detops::ms_deform_attn"].samples())
    if implementation == "Triton":
        assert ms_deform_attn(value, shapes, *rest).isnan().all()
    else:
        with pytest.raises(RuntimeError, match="spatial_shapes must be positive, and add up to the cells of value"):
            ms_deform_attn(value, shapes, *rest)


@on_a_cpu
def test_ten_thousand_queries_against_grid_sample():
    draw, shapes = Draw(0), [(20, 27), (10, 14), (5, 7)]
    inputs = [draw.normal(2, 715, 2, 8), draw.uniform(2, 5000, 2, 3, 2, 2) * 1.2 - 0.1, draw.uniform(2, 5000, 2, 3, 2)]
    inputs, results = [each.requires_grad_() for each in inputs], []
    for attend in ms_deform_attn, by_grid_sample:
        found = attend(inputs[0], shapes, *inputs[1:])
        results.append([found, *torch.autograd.grad(found.square().sum(), inputs)])
    assert_matches(*results)


@in_cpp
def test_the_encoders_attention_stores_nothing_larger_than_its_result():
    inputs = workload("detops::ms_deform_attn", Draw(0).size)
    with on_threads(2):
        ms_deform_attn(*inputs)
        result, peak = with_peak_memory(lambda: ms_deform_attn(*inputs))
    assert result.shape == (1, 20_197, 256) and peak < 1.5 * result.nbytes
