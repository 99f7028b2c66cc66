import pytest
import skimage.data
import torch
from PIL import Image

from tests.compiling import graphs_at_most, no_eager_kernels, run_and_list_kernels
from tests.detectors import assert_same_detections

pytestmark = pytest.mark.examples


@torch.no_grad()
def test_trained_detr_finds_the_cup_and_the_spoon_in_one_graph(enabled, tmp_path):
    # Not at the top: the default suite collects this file without transformers installed.
    from examples import detr

    model, image = detr.DetectAndCrop().eval(), detr.to_tensor(skimage.data.coffee())
    expected = model(image)
    assert {"cup", "spoon"} <= set(model.names(expected["labels"]))

    compiled = torch.compile(model, fullgraph=True)
    with graphs_at_most(1):
        found, kernels = run_and_list_kernels(compiled, image)
    assert {"nms", "roi_align"} <= set(kernels)
    assert_same_detections([found], [expected])
    torch.testing.assert_close(found["crops"], expected["crops"], rtol=0, atol=1e-2)
    with no_eager_kernels():
        compiled(image)

    blank = torch.zeros_like(image)
    nothing = compiled(blank)
    assert len(nothing["boxes"]) == 0
    torch.testing.assert_close(nothing, model(blank))

    for result, height in [(found, 400 + model.crop_side), (nothing, 400)]:
        detr.draw(image, result, model.names(result["labels"]), tmp_path / "drawn.png")
        with Image.open(tmp_path / "drawn.png") as drawn:
            assert drawn.size == (600, height)
