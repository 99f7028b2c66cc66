"""One package, called by many threads: from Python, whose calls take turns, and through its C interface."""

import ctypes
import gc
import itertools

import pytest
import torch

import inductor_detops
from tests.deploy.alone import assert_as_eager, build_package, kernels_in, pictures_for
from tests.deploy.container import Container, in_threads
from tests.detectors import photograph, small_mask_rcnn
from tests.paths import Call
from tests.threads import on_threads

pytestmark = pytest.mark.slow
THREADS, REQUESTS = 8, 1000


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]  # noqa: SIM905


def bytes_in_use():
    """Unlike the resident size, it leaves out what malloc keeps for later."""
    gc.collect()
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return info.used + info.mapped


def test_the_measure_sees_a_tensor():
    before, kept = bytes_in_use(), [torch.empty(1000) for _ in range(250)]
    assert bytes_in_use() - before >= sum(tensor.nbytes for tensor in kept)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A package, and pairs of a picture and the answer that it gave a lone caller, which is eager's."""
    model = small_mask_rcnn(box_score_thresh=0.25)
    with inductor_detops.enable(), on_threads(2):
        program = inductor_detops.export(model, [photograph("coffee", (200, 300))])
        package = build_package(program, tmp_path_factory.mktemp("served") / "model.pt2")
    assert kernels_in(package) >= {"convolution", "nms", "paste_masks", "roi_align"}
    calls, alone = pictures_for(model, (100, 150), (166, 111)), torch._inductor.aoti_load_package(str(package))
    with on_threads(2):
        answers = {name: alone(*args) for name, args in calls.items()}
    assert_as_eager(model, calls, answers)
    return package, [(calls[name][0][0], list(found.values())) for name, (found,) in answers.items()]


def through_python(package, runners):
    loaded = torch._inductor.package.load_package(str(package), num_runners=runners)
    return lambda images: list(loaded(images)[0].values())


@pytest.mark.parametrize(("load", "runners"), [(through_python, 1), (Container, 1), (Container, 3), (Container, 8)])
def test_eight_threads_send_a_thousand_requests(served, load, runners):
    package, pairs = served
    run, answered, refused, marks = load(package, runners), itertools.count(), itertools.count(), []
    too_thin = torch.rand(3, 3, 2000)
    run([pairs[0][0]])  # An older torch can hang if its first calls overlap.

    def send(thread, count):
        torch.set_num_threads(2)
        for turn in range(thread, thread + count):
            image, answer = pairs[turn % len(pairs)]
            torch.testing.assert_close(run([image.clone()]), answer, atol=0, rtol=0)
            next(answered)
            if turn % 10 == 0:  # There are more of these than runners.
                with pytest.raises(RuntimeError):
                    run([too_thin.clone()])
                next(refused)

    with on_threads(2):
        for count in (10, REQUESTS // THREADS):
            in_threads(THREADS, lambda thread, count=count: send(thread, count))
            marks.append(bytes_in_use())
    assert next(answered) == REQUESTS + 10 * THREADS and next(refused) > 100
    print(f"grew by {marks[1] - marks[0]} bytes")
    assert marks[1] - marks[0] < 100 * REQUESTS  # The smallest tensor takes more than 100 bytes.


def test_a_package_built_on_two_threads_is_right_on_any_number(enabled, tmp_path):
    def reduce(values):
        return values.sum(), values.var(), values.argmax(), values[1:, 1:].amax()

    values = torch.rand(601, 603)
    with on_threads(2):
        package = build_package(torch.export.export(Call(reduce), (values,)), tmp_path / "reduce.pt2")
    run = torch._inductor.aoti_load_package(str(package))
    for count in (1, 2, 3, 32):
        with on_threads(count):
            torch.testing.assert_close(run(values), reduce(values))
