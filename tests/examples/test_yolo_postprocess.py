import torch

from examples.yolo_postprocess import postprocess, simulate_head
from tests.compiling import graphs_at_most, no_eager_kernels, run_and_list_kernels


def test_one_graph_follows_eager_from_many_detections_to_none(enabled):
    compiled = torch.compile(postprocess, fullgraph=True)
    with graphs_at_most(1):
        _, kernels = run_and_list_kernels(compiled, simulate_head(5))
        assert kernels == ["nms"]
        # 300 objects overflow both the top-k and the final slice.
        for objects, kept in [(300, 100), (12, 12), (1, 1), (0, 0)]:
            predictions = simulate_head(objects)
            expected = postprocess(predictions)
            assert len(expected[0]["boxes"]) == kept
            with no_eager_kernels():
                found = compiled(predictions)
            torch.testing.assert_close(found, expected)
