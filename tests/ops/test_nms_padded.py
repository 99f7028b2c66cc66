"""The public ``nms_padded``. The op behind it walks the table of samples like any other."""

import math

import pytest
import torch

import inductor_detops
from inductor_detops.ops import nms_padded
from tests.cases.test_nms import BOX, FAR_BOX, crowd, ranked
from tests.compiling import profiled, run_and_list_kernels
from tests.samples import assert_matches
from tests.samples import nms as reference


class Best(torch.nn.Module):
    def forward(self, boxes, scores, classes):
        return nms_padded(boxes, scores, 0.5, output_size=40, score_threshold=0.3, classes=classes)


def scene(count):
    boxes, scores = crowd(count)
    return boxes, scores.half(), torch.arange(count) % 3


def check(function):
    """With enough survivors, and with too few."""
    for count, full in [(300, True), (20, False)]:
        boxes, scores, classes = scene(count)
        expected = reference.nms_padded(boxes, scores, 0.5, 40, 0.3, classes)
        assert expected[1] > 0 and (expected[1] == 40) == full
        assert_matches(function(boxes, scores, classes), expected)


def test_eager_enabled_or_not():
    assert not inductor_detops.is_enabled()
    check(Best())
    with inductor_detops.enable():
        check(Best())


def test_padding_and_the_score_threshold():
    boxes, scores = ranked([BOX, BOX, FAR_BOX, (50, 50, 60, 60)])[0], torch.tensor([0.75, 0.75, 0.5, math.nan])

    def run(**options):
        return [result.tolist() for result in nms_padded(boxes, scores, 0.5, **options)]

    assert run(output_size=5) == [[3, 0, 2, -1, -1], 3]
    assert run(output_size=2, score_threshold=0.5) == [[0, -1], 1]
    assert run(output_size=3, classes=torch.arange(4)) == [[3, 0, 1], 3]
    assert run(output_size=0) == [[], 0]


def test_eager_stops_early():
    boxes, scores = crowd(5000)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        result = nms_padded(boxes, scores, 0.5, output_size=10)
    seen = [event.input_shapes[0][0] for event in profile.function_events if event.name == "torchvision::nms"]
    assert 10 <= sum(seen) < 500
    assert_matches(result, reference.nms_padded(boxes, scores, 0.5, 10, None, None))


def test_a_survivor_behind_many_duplicates_is_found():
    indices, count = nms_padded(*ranked([BOX] * 999 + [FAR_BOX]), 0.5, output_size=3)
    assert (indices.tolist(), int(count)) == ([0, 999, -1], 2)


def test_compiled_onto_the_kernel(enabled):
    compiled = torch.compile(Best(), fullgraph=True, dynamic=True)
    assert run_and_list_kernels(compiled, *scene(300))[1] == ["nms"]
    check(compiled)


def test_one_graph_when_not_enabled():
    with profiled() as names:
        check(torch.compile(Best(), fullgraph=True, dynamic=True, backend="aot_eager"))
    assert "detops::nms_padded" in names


@pytest.mark.parametrize("strict", [False, True])
def test_exported_with_static_results(strict):
    sizes = ({0: torch.export.Dim("boxes")},) * 3
    program = torch.export.export(Best(), scene(50), dynamic_shapes=sizes, strict=strict)
    assert [node.meta["val"].shape for node in program.graph.output_node().args[0]] == [(40,), ()]
    check(program.module())


def test_bad_arguments():
    boxes, scores = crowd(3)
    with pytest.raises(RuntimeError, match="nms_padded: output_size is -1, but must be at least 0"):
        nms_padded(boxes, scores, 0.5, output_size=-1)
    with pytest.raises(RuntimeError, match=r"'int' for argument 'output_size'.*'float'"):
        nms_padded(boxes, scores, 0.5, output_size=2.5)
    with pytest.raises(RuntimeError, match=r"nms_padded: classes has shape \[2\], but \[3\] was expected"):
        nms_padded(boxes, scores, 0.5, output_size=2, classes=torch.zeros(2))
