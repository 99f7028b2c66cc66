"""NMS against the reference, in the interpreter, and how much work it does."""

import concurrent.futures
import math
import threading

import pytest
import torch

from inductor_detops.kernels.triton import nms
from tests.cases import test_nms_properties as hard
from tests.gpu_kernels import interpreter
from tests.gpu_kernels.inputs import KERNELS, chain
from tests.gpu_kernels.interpreter import InterpreterHost, interpreted
from tests.samples import OPS_BY_NAME, assert_matches
from tests.samples import nms as reference

BOUNDARIES = sorted({nms.RANK_BLOCK, nms.RANK_SCAN, nms.SUPPRESS_BLOCK, 3 * nms.SUPPRESS_BLOCK})


@pytest.mark.parametrize("count", [boundary + side for boundary in BOUNDARIES for side in (-1, 0, 1)])
def test_nms_on_both_sides_of_a_block(count):
    assert interpreted("torchvision::nms", *chain(count), 0.4).tolist() == list(range(0, count, 2))
    boxes, scores, classes = hard.scene(count, count, hard.on_a_grid, 1, [], 0, "tied", 3)
    for name, args in [
        ("detops::batched_nms", (boxes, scores, classes, 0.2)),
        ("detops::nms_padded", (boxes, scores, 1 / 3, count - 9, 0.1, classes)),
    ]:
        assert_matches(interpreted(name, *args), OPS_BY_NAME[name].reference(*args))


@pytest.mark.parametrize("count", [nms.COMPACT_BLOCK + side for side in (-1, 0, 1)])
@pytest.mark.parametrize("room", [-1, 0, 1, 2 * nms.COMPACT_BLOCK])
def test_listing_survivors_on_both_sides_of_a_block(count, room):
    ranked = torch.where(torch.arange(count) % 7 == 3, -1, torch.arange(count).flip(0)).int()
    survivors = ranked[ranked >= 0].tolist()
    capacity, host = len(survivors) + room, InterpreterHost()
    keep, found = nms.list_survivors(host, ranked, capacity)
    assert keep.tolist() == (survivors + [-1] * room)[:capacity]
    assert found.item() == min(capacity, len(survivors))


@pytest.mark.parametrize("flaw", hard.FLAWS)
def test_nms_is_exact_on_flawed_boxes(flaw):
    seed = list(hard.FLAWS).index(flaw)
    boxes, scores, classes = hard.scene(seed, 45, hard.on_a_grid, 1, [flaw], 0.3, "odd", 2)
    for threshold in (-0.1, 0.0, 1 / 3):
        args = (boxes, scores, classes, threshold)
        assert_matches(interpreted("detops::batched_nms", *args), reference.batched_nms(*args))


@pytest.mark.parametrize("threshold", [math.nan, math.inf, -math.inf, 1e300, -1e300, 1e-60, -1e-60])
def test_nms_takes_any_threshold(threshold):
    boxes, scores = chain(6)
    assert_matches(interpreted("torchvision::nms", boxes, scores, threshold), reference.nms(boxes, scores, threshold))


@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's error state is per thread.
@pytest.mark.parametrize("resident", [2, 7])
def test_nms_programs_may_run_at_once(resident):
    """Threads stand in for a GPU that holds this many programs, and some of them must really wait."""
    waits = []

    class Concurrent(InterpreterHost):
        def run(self, launch):
            if launch.kernel is not nms.detops_nms_suppress:
                return super().run(launch)
            atomic, second_is_waiting = interpreter.BUILDER.create_atomic_rmw, threading.Event()
            words = launch.arguments["words"].data_ptr()

            def watched(operation, pointer, value, *rest):
                word = (int(pointer.data[0]) - words) // 8
                if word == 1 and value.data[0]:
                    assert second_is_waiting.wait(30)  # The first block publishes late.
                result = atomic(operation, pointer, value, *rest)
                if word and not value.data[0] and not result.data[0]:
                    waits.append(word)
                    second_is_waiting.set()
                return result

            with interpreter.interpreting(), pytest.MonkeyPatch.context() as patch:
                patch.setattr(interpreter.BUILDER, "create_atomic_rmw", watched)
                interpreter.BUILDER.set_grid_dim(launch.programs, 1, 1)
                bound = interpreter.bound_arguments(launch.kernel, launch.arguments)
                with concurrent.futures.ThreadPoolExecutor(resident) as pool:
                    list(pool.map(lambda _: launch.kernel(**bound), range(launch.programs)))

    # Box 0 is left out, so that the last box of each block survives and suppresses the first of the next.
    boxes, scores = chain(200)
    boxes[0] -= 100
    interpreted(
        "torchvision::nms", boxes[:40], scores[:40], 0.4
    )  # The interpreter prepares its functions on one thread.
    assert KERNELS["torchvision::nms"](Concurrent(), boxes, scores, 0.4).tolist() == [0, *range(1, 200, 2)]
    assert waits
