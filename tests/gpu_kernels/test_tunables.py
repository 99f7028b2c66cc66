"""Every listed value of every tunable parameter, one at a time. The NMS kernels have tests of their own."""

import dataclasses

import pytest

from tests.gpu_kernels.inputs import ENTRIES, KERNELS, ORDERED, channels_last, deterministic
from tests.gpu_kernels.interpreter import InterpreterHost
from tests.gpu_kernels.targets import TARGETS, RecordingHost, compile_for
from tests.samples import OPS_BY_NAME, assert_matches
from tests.samples.implementations import TINY, workload

# Sizes that are larger than a tile, so that a value is not cut down to fit them.
SIZE = dataclasses.replace(TINY, image=(96, 176), channels=136, rois=2, bins=7)
# The single-level ops stand for the pyramids, whose parameters they share.
NAMES = [entry.name for entry in ENTRIES if "nms" not in entry.name and "multiscale" not in entry.name]
CALLS = [
    *((name, "NCHW", False) for name in NAMES),
    *((name, "channels-last", False) for name in ("torchvision::roi_align", "detops::roi_align_rotated")),
    *((entry.name, "NCHW", True) for entry in ORDERED if entry.name in NAMES),
]


def run(host, name, args, changed=None, value=None):
    """The result with one parameter changed, and the parameters that the op read."""
    read = {}

    def tuned(parameter):
        read[parameter.name] = parameter
        return value if parameter == changed else parameter.values[0]

    host.tuned = tuned
    return KERNELS[name](host, *args), list(read.values())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout", "ordered"), CALLS)
def test_every_value_compiles_and_gives_the_right_result(name, layout, ordered):
    args = workload(name, dataclasses.replace(SIZE, channels=40) if ordered else SIZE)
    args = channels_last(args) if layout == "channels-last" else args
    expected = OPS_BY_NAME[name].reference(*args)
    with deterministic(ordered):
        _, parameters = run(RecordingHost(), name, args)
        assert parameters
        for parameter in parameters:
            for value in parameter.values[1:]:
                note, host = f"{parameter.name} = {value}", RecordingHost()
                run(host, name, args, parameter, value)
                for launch in host.launches:
                    assert compile_for(launch, TARGETS["sm_90"]).metadata.shared <= 227 * 1024, note
                if not parameter.name.endswith(".warps"):  # The interpreter has none.
                    assert_matches(run(InterpreterHost(), name, args, parameter, value)[0], expected, note)
