"""NMS against the reference, in the interpreter, and how much work it does."""

import concurrent.futures
import math
import threading
from collections import Counter
from unittest import mock

import pytest
import torch
import triton.language as tl

from inductor_detops.kernels.triton import box_grid, nms, survivors
from tests.cases import test_nms_properties as hard
from tests.gpu_kernels import interpreter
from tests.gpu_kernels.inputs import KERNELS, chain
from tests.gpu_kernels.interpreter import InterpreterHost, interpreted
from tests.samples import OPS_BY_NAME, assert_matches
from tests.samples import nms as reference
from tests.samples.draw import Draw

TUNABLES = [nms.ROW_BLOCK, nms.BOXES, nms.LANES, nms.WARPS, nms.PROGRAMS, box_grid.FILE_BLOCK, box_grid.CELLS]

# The interpreter's time goes by the number of tiles, whatever their size.
WIDE = {nms.BOXES: 256}


class TunedHost(InterpreterHost):
    def __init__(self, chosen):
        super().__init__()
        self.chosen, self.asked = chosen, set()

    def tuned(self, parameter):
        self.asked.add(parameter)
        return self.chosen.get(parameter, parameter.values[0])


def assert_exact(chosen, name, *args):
    result = KERNELS[name](TunedHost(chosen), *args)
    assert_matches(result, OPS_BY_NAME[name].reference(*args))
    return result


@pytest.mark.parametrize("count", [size + side for size in (nms.BOXES.values[0], 64) for side in (-1, 0, 1)])
def test_on_both_sides_of_a_tile_and_of_the_first_tier(count):
    assert interpreted("torchvision::nms", *chain(count), 0.4).tolist() == list(range(0, count, 2))
    boxes, scores, classes = hard.scene(count, count, hard.on_a_grid, 1, [], 0, "tied", 3)
    assert_exact({}, "detops::batched_nms", boxes, scores, classes, 0.2)
    assert_exact({}, "detops::nms_padded", boxes, scores, 1 / 3, count - 9, 0.1, classes)


@pytest.mark.parametrize(("count", "room"), [(255, -1), (256, 300), (257, 0)])
def test_on_both_sides_of_a_block_of_rows(count, room):
    """With blocks of 16 rows, a span of more than one block starts at 256 rows."""
    boxes, scores, _ = hard.scene(count, count, hard.on_a_grid, 1, [], 0, "distinct", 1)
    size = len(reference.nms(boxes, scores, 0.5)) + room
    assert_exact({nms.ROW_BLOCK: 16}, "detops::nms_padded", boxes, scores, 0.5, size, None, None)


@pytest.mark.parametrize(
    ("parameter", "value"),
    [(parameter, value) for parameter in TUNABLES for value in parameter.values[1:]],
    ids=lambda given: str(getattr(given, "name", given)),
)
def test_every_tuned_value_is_exact(parameter, value):
    boxes, scores, classes = hard.scene(0, 70, hard.clustered, 1, [], 0, "tied", 2)
    host = TunedHost({parameter: value})
    args = (boxes, scores, classes, 0.6)
    assert_matches(KERNELS["detops::batched_nms"](host, *args), reference.batched_nms(*args))
    assert host.asked == set(TUNABLES)


@pytest.mark.parametrize("flaw", hard.FLAWS)
def test_is_exact_on_flawed_boxes(flaw):
    seed = list(hard.FLAWS).index(flaw)
    boxes, scores, classes = hard.scene(seed, 250, hard.on_a_grid, 1, [flaw], 0.3, "odd", 2)
    for threshold in (-0.1, 0.0, 1 / 3):
        assert_exact(WIDE, "detops::batched_nms", boxes, scores, classes, threshold)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, -1, 1e-22, 1e16])
@pytest.mark.parametrize(
    "layout", [hard.scattered, hard.clustered, hard.on_a_grid, hard.of_all_sizes, hard.in_one_spot]
)
def test_is_exact_on_many_boxes(layout, scale):
    boxes, scores, classes = hard.scene(1, 1000, layout, scale, list(hard.FLAWS), 0.01, "tied", 2)
    for threshold in hard.THRESHOLDS:
        assert_exact({nms.BOXES: 1024}, "detops::batched_nms", boxes, scores, classes, threshold)


def barely_suppressed(threshold, count):
    """Pairs whose IoU is just above the threshold, and whose centres or sizes differ by as much as it allows."""
    draw, iou = Draw(0), threshold + 1e-4
    side, zero = 1 + draw.uniform(count), torch.zeros(count)
    ratio = iou ** torch.tensor([0, 1, 0.5]).repeat(count)[:count]
    shift = side * (1 - (1 + ratio) * iou / (1 + iou))
    height = side * iou * draw.uniform(count).clamp(min=0.1)
    large, small = (torch.stack([x, zero, x + w, height], 1) for x, w in [(zero, side), (shift, side * ratio)])
    pairs = torch.stack([large, small], 1) + (draw.uniform(count, 1, 2) * 64 - 32).repeat(1, 1, 2)
    pairs = torch.where(draw.uniform(count, 1, 1) < 0.5, pairs, -pairs[..., [2, 3, 0, 1]])
    pairs = torch.where(draw.uniform(count, 1, 1) < 0.5, pairs, pairs[..., [1, 0, 3, 2]])
    return pairs.flatten(0, 1), draw.uniform(2 * count), torch.arange(2 * count) // 2


@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.5, 0.7, 0.95])
def test_the_grid_misses_no_pair_at_the_threshold(threshold):
    keep = KERNELS["detops::batched_nms"](TunedHost({nms.BOXES: 1024}), *barely_suppressed(threshold, 512), threshold)
    assert sorted((keep // 2).tolist()) == list(range(512))


@pytest.mark.parametrize(
    ("dtype", "scale", "shift"),
    [
        (torch.float32, (2e-23, 2e-23), 0),
        (torch.float32, (1, 1), 1.6e7),
        (torch.float32, (1e36, 1e-30), 0),
        (torch.float64, (1, 1), 9e15),
        (torch.float64, (1e-162, 1e-162), 0),
        (torch.float64, (1e150, 1e150), 0),
    ],
    ids=str,
)
def test_is_exact_at_the_ends_of_a_dtype(dtype, scale, shift):
    draw = Draw(0)
    boxes = (hard.on_a_grid(draw, 500) * torch.tensor(2 * scale, dtype=torch.float64) + shift).to(dtype)
    for threshold in (0.45, 0.85):
        keep = assert_exact({nms.BOXES: 512}, "torchvision::nms", boxes, draw.uniform(500).to(dtype), threshold)
        assert len(keep) < 500


def test_centres_that_round_apart_still_meet():
    """So far out every coordinate is whole, and centres that are 1 apart round to 0 or 2 apart."""
    boxes = chain(300)[0] + torch.tensor([2**23, 0, 2**23, 0])
    assert_exact({nms.BOXES: 512}, "torchvision::nms", boxes, Draw(0).uniform(300).float(), 0.49)


@pytest.mark.parametrize("threshold", [math.nan, math.inf, -math.inf, 1e300, -1e300, 1e-60, -1e-60])
def test_takes_any_threshold(threshold):
    assert_exact({}, "torchvision::nms", *chain(6), threshold)


def test_a_box_with_more_open_threats_than_lanes_searches_again():
    """The last box overlaps all but the first, which suppresses every one of those but the worst."""
    boxes = torch.tensor([[0.0, 0, 6, 1], *[[2, 0, 8, 1]] * 70, [6, 0, 12, 1], [4, 0, 10, 1]])
    keep = assert_exact(WIDE, "torchvision::nms", boxes, -torch.arange(73.0), 0.4)
    assert keep.tolist() == [0, 71]


def test_rows_that_take_no_part_may_hold_anything():
    boxes, scores, classes = hard.scene(0, 200, hard.on_a_grid, 1, ["not finite"], 0.2, "odd", 2)
    args = (boxes, scores, classes, torch.tensor(0.2), torch.arange(200) % 3 == 0, 200)
    assert_exact(WIDE, "detops::masked_nms", *args)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")  # NumPy's error state is per thread.
@pytest.mark.parametrize(("resident", "size"), [(2, 60), (5, 60), (5, 12)])
def test_programs_may_run_at_once(resident, size):
    """Threads stand in for a GPU that holds this many programs, and some of them must really wait."""
    tile, second_is_waiting = nms.BOXES.values[0], threading.Event()

    class Concurrent(InterpreterHost):
        def run(self, launch):
            if launch.kernel is not survivors.detops_nms_suppress:
                return super().run(launch)
            atomic, states = interpreter.BUILDER.create_atomic_rmw, launch.arguments["states"].data_ptr()
            own = threading.local()

            def watched(operation, pointer, value, mask, *rest):
                mask = interpreter.interpreter.TensorHandle(mask.data != 0, tl.int1)
                of_first_tile = mask.data & (pointer.data == states + 4 * (tile - 1))
                if (of_first_tile & (value.data != 0)).any():
                    assert second_is_waiting.wait(30)  # The first tile settles its last box late.
                result = atomic(operation, pointer, value, mask, *rest)
                own.waits = getattr(own, "waits", 0) + (of_first_tile & (value.data == 0) & (result.data == 0)).any()
                if own.waits > 2:
                    second_is_waiting.set()
                return result

            with interpreter.interpreting(), mock.patch.object(interpreter.BUILDER, "create_atomic_rmw", watched):
                interpreter.BUILDER.set_grid_dim(launch.programs, 1, 1)
                bound = interpreter.bound_arguments(launch.kernel, launch.arguments)
                with concurrent.futures.ThreadPoolExecutor(resident) as pool:
                    list(pool.map(lambda _: launch.kernel(**bound), range(launch.programs)))

    # Box 0 is left out, so that the last box of each tile survives and suppresses the first of the next.
    boxes, scores = chain(100)
    boxes[0] -= 100
    args = (boxes, scores, 0.4, size, None, None)
    # The interpreter prepares its functions on one thread.
    interpreted("detops::nms_padded", boxes[:3], scores[:3], *args[2:])
    assert_matches(KERNELS["detops::nms_padded"](Concurrent(), *args), reference.nms_padded(*args))
    assert second_is_waiting.is_set()


def work_of(chosen, name, *args):
    """The IoUs computed, idle lanes included; those of two real boxes; and the accesses of all launches to memory."""
    work, iou, record = Counter(), survivors.upright_iou, interpreter._Region.record

    def counted_iou(*boxes):
        result = iou(*boxes)
        work["lanes"] += result.handle.data.size
        return result

    def counted_record(region, addresses, use):
        work["accesses"] += addresses.size
        work["pairs"] += addresses.size * (region.name == "slot_ranks" and region.uses is None)
        work["corners"] += addresses.size * (region.name == "boxes")
        record(region, addresses, use)

    with (
        mock.patch.object(survivors, "upright_iou", counted_iou),
        mock.patch.object(interpreter._Region, "record", counted_record),
    ):
        assert_exact(chosen, name, *args)
    assert work["lanes"] >= work["pairs"] > 0
    return work


def at_constant_density(count, each, class_count):
    """Sides are log-uniform from 16 to 400, with 100 boxes to 1216 by 800. They come in clusters of ``each``."""
    draw, leaders = Draw(0), count // each
    centre = draw.uniform(leaders, 2) * torch.tensor([1216, 800]) * math.sqrt(count / 100)
    sides = 16 * 25 ** draw.uniform(leaders, 2)
    boxes = torch.cat([centre - sides / 2, centre + sides / 2], 1).repeat_interleave(each, 0)
    boxes += 0.05 * draw.normal(count, 4) * sides.repeat(1, 2).repeat_interleave(each, 0)
    classes = draw.integers(0, class_count, leaders).repeat_interleave(each) if class_count else None
    return boxes.float(), draw.uniform(count).float(), classes


@pytest.mark.parametrize("class_count", [0, 5], ids=["no classes", "classes"])
@pytest.mark.parametrize("each", [1, 16], ids=["scattered", "clustered"])
@pytest.mark.parametrize(
    ("count", "chosen", "threshold"),
    [
        pytest.param(256, WIDE, 0.5, id="wide tiles"),
        pytest.param(1024, {}, 0.5, id="as shipped", marks=pytest.mark.slow),
        pytest.param(512, WIDE, 0.3, id="low threshold", marks=pytest.mark.slow),
    ],
)
def test_ten_times_the_boxes_cost_at_most_fifteen_times_the_work(count, chosen, threshold, each, class_count):
    few, many = (
        work_of(chosen, "detops::tunable_nms", *at_constant_density(boxes, each, class_count), torch.tensor(threshold))
        for boxes in (count, 10 * count)
    )
    print({kind: (few[kind], many[kind], round(many[kind] / few[kind], 1)) for kind in few})
    assert all(many[kind] <= 15 * few[kind] for kind in few)


def test_stopping_early_and_leaving_rows_out_cut_the_work():
    boxes, scores, classes = at_constant_density(2048, 4, 3)
    whole, early, above = (
        work_of({nms.BOXES: 128}, "detops::nms_padded", boxes, scores, 0.5, size, floor, classes)
        for size, floor in [(2048, None), (50, None), (2048, 0.95)]
    )
    masked = work_of(
        {nms.BOXES: 128}, "detops::masked_nms", boxes, scores, classes, torch.tensor(0.5), scores < 0.05, 2048
    )
    for part in (early, above, masked):
        assert 10 * part["lanes"] < whole["lanes"] and 20 * part["pairs"] < whole["pairs"]
    assert 10 * max(above["corners"], masked["corners"]) < whole["corners"]
