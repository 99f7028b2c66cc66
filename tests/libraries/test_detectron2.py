import pytest
import torch

import inductor_detops
from benchmarks.checks import share_found_again
from benchmarks.libraries import DETECTRON2, detectron2_config, detectron2_model
from inductor_detops.integrations.detectron2.detector import detections_of
from inductor_detops.integrations.entries import as_detector
from tests.compiling import graphs_at_most, no_eager_kernels
from tests.libraries.scenes import assert_agree, check_one_graph, check_package, pictures, with_every_stand_in

pytestmark = pytest.mark.integrations
IMAGES = pictures()


@pytest.fixture(autouse=True)
def installed():
    pytest.importorskip("detectron2")


def small(name):
    return detectron2_model(name, IMAGES[0], small=True)


def record(image):
    return {"image": image.flip(0) * 255, "height": image.shape[1] * 3 // 2, "width": image.shape[2] * 3 // 2 + 1}


def detect(model, image):
    return detections_of(model([record(image)])[0]["instances"])


def class_biases(model):
    layers = [layer for name, layer in model.named_modules() if name.endswith("cls_score")]
    return [layer.bias[:-1] if isinstance(layer, torch.nn.Linear) else layer.bias for layer in layers]


@pytest.mark.parametrize("name", DETECTRON2)
def test_one_graph(name):
    model = small(name)
    compiled = inductor_detops.compile(model, fullgraph=True, dynamic=True)
    check_one_graph(lambda x: detect(model, x), lambda x: detect(compiled, x), IMAGES, lambda: class_biases(model))
    with no_eager_kernels():
        (found,) = compiled([record(IMAGES[1])])
    (expected,) = model([record(IMAGES[1])])
    assert found.keys() == expected.keys()
    assert found["instances"].image_size == expected["instances"].image_size
    assert found["instances"].get_fields().keys() == expected["instances"].get_fields().keys()
    if name == "Panoptic FPN":
        torch.testing.assert_close(found["sem_seg"], expected["sem_seg"], atol=1e-3, rtol=0)
        (ids, segments), (expected_ids, expected_segments) = found["panoptic_seg"], expected["panoptic_seg"]
        assert [each["category_id"] for each in segments] == [each["category_id"] for each in expected_segments] != []
        assert (ids != expected_ids).float().mean() < 1e-3


def test_default_predictor_compiles_once_more_for_all_other_sizes():
    from detectron2.engine import DefaultPredictor

    predictor = DefaultPredictor(detectron2_config("Faster R-CNN", small=True))
    predictor.model.load_state_dict(small("Faster R-CNN").state_dict())
    compiled = inductor_detops.compile(predictor, fullgraph=True, backend="eager")
    with with_every_stand_in(), graphs_at_most(2):
        for image in IMAGES:
            picture = (image.permute(1, 2, 0) * 255).byte().numpy()
            assert assert_agree(*(detections_of(each(picture)["instances"]) for each in (predictor, compiled)))


def test_a_checkpoint_loads_into_a_compiled_predictor(tmp_path):
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.engine import DefaultPredictor

    weights = small("Faster R-CNN").state_dict()
    torch.save({"model": weights}, tmp_path / "weights.pth")
    predictor = DefaultPredictor(detectron2_config("Faster R-CNN", small=True))
    DetectionCheckpointer(inductor_detops.compile(predictor).model).load(str(tmp_path / "weights.pth"))
    torch.testing.assert_close(predictor.model.state_dict(), weights)


def test_a_batch_of_two_sizes():
    model = small("Mask R-CNN")
    records = [record(image) for image in IMAGES[1:3]]
    with with_every_stand_in():
        found = inductor_detops.compile(model, fullgraph=True, backend="eager")(records)
    for expected, actual in zip(model(records), found, strict=True):
        assert assert_agree(detections_of(expected["instances"]), detections_of(actual["instances"]))


def test_bf16_autocast_keeps_geometry_in_fp32():
    model = small("Mask R-CNN")
    with with_every_stand_in(), graphs_at_most(1), torch.autocast("cpu", torch.bfloat16):
        found = detect(inductor_detops.compile(model, fullgraph=True), IMAGES[0])
    assert found["boxes"].dtype == torch.float32
    assert share_found_again(detect(model, IMAGES[0]), found) > 0.5


def test_rows_that_are_not_finite_are_left_out():
    from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
    from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference_single_image

    def select(boxes, scores, training=False):
        found, rows = fast_rcnn_inference_single_image(boxes, scores, (50, 50), 0.1, 0.5, 10)
        (proposals,) = find_top_rpn_proposals([boxes[None]], [scores[None, :, 0]], [(50, 50)], 0.5, 9, 9, 0.0, training)
        return found.pred_boxes.tensor, rows, proposals.proposal_boxes.tensor

    boxes = torch.tensor([[0, 0, torch.inf, 9], [0, 0, 9, 9], [20, 20, 30, 70], [9, 9, 20, 20]])
    scores = torch.tensor([[0.9, 0.1], [torch.nan, 0.2], [0.7, 0.3], [0.8, 0.2]])
    with with_every_stand_in():
        found = inductor_detops.compile(select, fullgraph=True)(boxes, scores)
    torch.testing.assert_close(found, select(boxes, scores))
    assert found[1].tolist() == [1, 0]
    with pytest.raises(FloatingPointError, match="diverged"):
        inductor_detops.compile(select, backend="eager")(boxes, scores, True)


def test_a_training_step():
    from detectron2.structures import BitMasks, Boxes, Instances
    from detectron2.utils.events import EventStorage

    model = small("Mask R-CNN").train()
    # With room for every anchor and proposal, the losses do not depend on what is drawn.
    model.proposal_generator.batch_size_per_image = model.roi_heads.batch_size_per_image = 100_000
    model.proposal_generator.post_nms_topk[True] = 30
    boxes = torch.tensor([[10.0, 10, 60, 70], [50, 30, 120, 90]])
    masks = torch.stack([IMAGES[0][0] > 0.5, IMAGES[0][1] > 0.5])
    truth = Instances((96, 128), gt_boxes=Boxes(boxes), gt_classes=torch.tensor([1, 3]), gt_masks=BitMasks(masks))

    def step(run):
        model.zero_grad()
        with torch.enable_grad(), EventStorage() as storage:
            losses = run([{"image": IMAGES[0] * 255, "instances": truth}])
            sum(losses.values()).backward()
        gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        return losses, gradients, {name: float(value) for name, (value, _) in storage.latest().items()}

    expected = step(model)
    torch.testing.assert_close(step(inductor_detops.compile(model)), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["Mask R-CNN", "Rotated Faster R-CNN"])
def test_as_a_package(name, tmp_path):
    check_package(small(name), IMAGES[0], IMAGES[1:4], tmp_path)


def test_the_exported_detector_is_detectron2s_model():
    model = small("Mask R-CNN")
    expected = detections_of(model([{"image": IMAGES[0].flip(0) * 255}])[0]["instances"])
    assert assert_agree(expected, as_detector(model)([IMAGES[0]])[0])


@pytest.mark.parametrize("where", ["layers.roi_align.roi_align", "layers.mask_ops._do_paste_mask"])
def test_a_users_patch_keeps_its_effect(monkeypatch, where):
    import importlib

    model = small("Mask R-CNN")
    stock_result = detect(model, IMAGES[0])
    module, _, name = f"detectron2.{where}".rpartition(".")
    stock = getattr(importlib.import_module(module), name)
    monkeypatch.setattr(importlib.import_module(module), name, lambda x, *a, **k: stock(x * 0.8, *a, **k))
    expected = detect(model, IMAGES[0])
    assert not torch.equal(expected["masks"], stock_result["masks"])
    with pytest.warns(UserWarning, match=f"{name} has been replaced"):
        assert assert_agree(expected, detect(inductor_detops.compile(model, backend="eager"), IMAGES[0]))
