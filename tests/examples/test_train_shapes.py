import pytest
from PIL import Image

from tests.compiling import graphs_at_most, run_and_list_kernels

pytestmark = pytest.mark.examples


def test_both_trainings_learn_and_compiled_inference_keeps_the_map(tmp_path):
    # Not at the top: the default suite collects this file without faster-coco-eval installed.
    from examples import train_shapes

    # One graph for the training step, and one for inference in each precision.
    with graphs_at_most(4):
        scores, kernels = run_and_list_kernels(
            train_shapes.compare, train_shapes.STEPS, train_shapes.VALIDATION_IMAGES, tmp_path / "losses.png"
        )
    train_shapes.show(scores)
    assert {"nms", "roi_align", "roi_align_backward", "paste_masks"} <= set(kernels)
    assert {"int8_convolution", "int8_roi_align"} <= set(kernels)

    eager = scores["compiled", "eager"]
    assert scores["eager", "eager"].box_ap50 > 0.8 and eager.box_ap50 > 0.8
    assert eager.mask_map > 0.5
    for name, tolerance in [("compiled fp32", 0.002), ("compiled bf16", 0.01)]:
        assert scores["compiled", name].box_map == pytest.approx(eager.box_map, abs=tolerance)
        assert scores["compiled", name].mask_map == pytest.approx(eager.mask_map, abs=tolerance)
    fp32, int8 = scores["eager", "eager"], scores["eager", "compiled int8"]
    assert int8.box_map > fp32.box_map - 0.01 and int8.mask_map > fp32.mask_map - 0.01
    with Image.open(tmp_path / "losses.png") as plot:
        assert len(plot.getcolors(1 << 24)) > 100
