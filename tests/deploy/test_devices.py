"""``register_decompositions`` and the NMS of fixed steps, with the CPU for a device. tests/xla has the real one."""

import gc

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torchvision.ops import batched_nms, nms

import inductor_detops
from inductor_detops.decompositions import nms_fixed_steps
from inductor_detops.deploy import register_decompositions
from tests.cases import test_nms as cases
from tests.compiling import HAS_TORCHSCRIPT, profiled
from tests.samples import DTYPES, OPS_BY_NAME, assert_matches

globals().update(
    (name, test) for name, test in vars(cases).items() if name.startswith("test_") and name != "test_equal_scores"
)


class Registered:
    """Registers for one call, since the references need torchvision's own kernels."""

    def run(self, function, *args, dynamic=False):
        with register_decompositions("cpu"):
            return function(*args)


@pytest.fixture
def path():
    return Registered()


def takes_steps():
    with profiled() as names:
        assert nms(*cases.ranked([cases.BOX] * 2), 0.5).tolist() == [0]
    return "aten::amin" in names


def test_equal_scores(path):
    boxes = [(20 * i, 0, 20 * i + 10, 10) for i in range(256)] * 2
    assert cases.kept(path, boxes, scores=[0.5] * len(boxes)) == list(range(256))
    assert cases.kept(path, [cases.BOX] * 2, scores=[-0.0, 0.0]) == [0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["torchvision::nms", "detops::batched_nms", "detops::nms_padded"])
def test_samples(path, name, dtype):
    entry = OPS_BY_NAME[name]
    for arguments in entry.samples(dtype):
        assert_matches(path.run(entry.op, *arguments), entry.reference(*arguments))


def test_nms_padded_is_one_graph_for_any_values():
    def best(boxes, scores):
        return nms_fixed_steps.nms_padded(boxes, scores, 0.5, 3, 0.2, None)

    graph = make_fx(best, tracing_mode="fake")(*cases.crowd(6))
    indices, count = graph(*cases.ranked([cases.BOX] * 3 + [cases.FAR_BOX] * 2 + [(50, 50, 60, 60)]))
    assert (indices.tolist(), int(count)) == ([0, 3, -1], 2)


def test_it_lasts_until_the_first_call_is_undone():
    inputs = (*cases.ranked([cases.BOX, (-11, -11, -1, -1)]), torch.tensor([0, 1]), 0.5)
    with register_decompositions(torch.device("cpu")):
        with register_decompositions("cpu"):
            pass
        gc.collect()
        assert takes_steps()
        assert batched_nms(*inputs).tolist() == [0, 1]
    assert not takes_steps()
    assert batched_nms(*inputs).tolist() == [0]


def test_other_devices_and_torchscript_are_left_alone():
    inputs = (*cases.ranked([cases.BOX, (-11, -11, -1, -1)]), torch.tensor([0, 1]), 0.5)
    with register_decompositions("mps"):
        assert not takes_steps()
        assert batched_nms(*inputs).tolist() == [0]
        assert not HAS_TORCHSCRIPT or torch.jit.script(batched_nms)(*inputs).tolist() == [0]


def test_it_is_independent_of_enable():
    with register_decompositions("cpu"):
        with inductor_detops.enable():
            assert takes_steps()
        assert takes_steps()


def test_a_device_with_no_values_is_refused():
    with pytest.raises(ValueError, match="needs a device that holds values"):
        register_decompositions("meta")
