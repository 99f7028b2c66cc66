import pytest
import torch

import inductor_detops
from inductor_detops.testing import assert_one_graph
from tests.compiling import graphs_at_most, no_eager_kernels, run_and_list_kernels
from tests.detectors import assert_same_detections

pytestmark = [pytest.mark.examples, pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")]


@pytest.fixture(scope="module")
def example():
    # Not at the top: the default suite collects this file without effdet installed.
    from examples import efficientdet

    return efficientdet


@torch.no_grad()
def test_the_unmodified_bench_agrees_with_eager_on_our_kernels(example, enabled):
    images = example.photographs()
    bench = example.DetBenchPredict(example.seeded_network(images))
    expected = [example.as_detections(rows) for rows in bench(images)]
    assert all(len(found["boxes"]) > 10 for found in expected)

    compiled = torch.compile(bench)
    found, kernels = run_and_list_kernels(compiled, images)
    assert "nms" in kernels
    assert_same_detections([example.as_detections(rows) for rows in found], expected)
    compiled(images)
    with no_eager_kernels():
        compiled(images)


@torch.no_grad()
def test_the_rewritten_bench_is_one_graph_and_pads_as_effdet_does(example, enabled):
    images = example.photographs()
    network = example.seeded_network(images)
    original, rewritten = example.DetBenchPredict(network), example.OneGraphPredict(network)
    assert_one_graph(rewritten, images)

    original.max_det_per_image = rewritten.max_det_per_image = original.max_detection_points
    expected = original(images)
    assert (expected[:, 0, 4] > 0).all() and not expected[:, -1].any()
    rewritten.detect = torch.compile(rewritten.detect, fullgraph=True)
    found, kernels = run_and_list_kernels(rewritten, images)
    assert kernels == ["nms"] and found.shape == expected.shape
    # Scores that tie may come in either order.
    torch.testing.assert_close(found.sort(1).values, expected.sort(1).values, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_the_unmodified_bench_is_one_graph_with_a_guess(example, caplog):
    images = example.photographs()
    bench = example.DetBenchPredict(example.seeded_network(images))
    compiled = inductor_detops.compile(bench, fullgraph=True)
    with graphs_at_most(1):
        found = compiled(images)
    assert_same_detections(*([example.as_detections(rows) for rows in each] for each in (found, bench(images))))
    with no_eager_kernels():
        compiled(images)
    assert "ran again in eager" not in caplog.text
