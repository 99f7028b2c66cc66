import copy
import pickle

import pytest
import torch
import torchvision

import inductor_detops
from benchmarks.libraries import MMDET, mmdet_model
from inductor_detops.integrations.entries import as_detector
from inductor_detops.integrations.mmdet.detector import detections_of
from tests.compiling import no_eager_kernels
from tests.libraries.scenes import assert_agree, check_one_graph, pictures, with_every_stand_in

pytestmark = pytest.mark.integrations
IMAGES = pictures([(120, 160), (100, 150), (140, 96), (64, 64), (131, 77)])


def small(name):
    return mmdet_model(name, IMAGES[0], small=True)


def detect(model, image):
    from mmdet.apis import inference_detector

    sample = inference_detector(model, (image.flip(0).permute(1, 2, 0) * 255).byte().contiguous().numpy())
    return detections_of(dict(sample.pred_instances.items()))


def class_biases(model):
    if hasattr(model, "roi_head"):
        return [model.roi_head.bbox_head.fc_cls.bias[:-1]]
    return [layer.bias for layer in getattr(model.bbox_head, "rtm_cls", None) or [model.bbox_head.retina_cls]]


@pytest.mark.parametrize("name", MMDET)
def test_one_graph(name):
    model = small(name)
    compiled = inductor_detops.compile(model, fullgraph=True, dynamic=name != "RTMDet")
    # RTMDet pads other shapes with flat grey, on which the scores would tie.
    images = pictures([(side, side) for side in (160, 200, 99, 130, 77)]) if name == "RTMDet" else IMAGES
    check_one_graph(lambda x: detect(model, x), lambda x: detect(compiled, x), images, lambda: class_biases(model))
    with no_eager_kernels():
        detect(compiled, images[0])


def test_a_change_to_the_config_keeps_its_effect():
    model = small("Faster R-CNN")
    compiled = inductor_detops.compile(model, fullgraph=True, backend="eager")
    model.roi_head.test_cfg.max_per_img = 3
    with with_every_stand_in():
        assert assert_agree(detect(model, IMAGES[0]), detect(compiled, IMAGES[0])) == 3


def test_a_mask_head_can_be_taken_away():
    model = small("Mask R-CNN")
    compiled = inductor_detops.compile(model, fullgraph=True, backend="eager")
    assert "masks" in detect(compiled, IMAGES[0])
    model.roi_head.mask_head = None
    found = detect(compiled, IMAGES[0])
    assert assert_agree(detect(model, IMAGES[0]), found) and "masks" not in found


def test_what_a_users_code_stores_on_the_model_is_kept():
    model = small("RetinaNet")

    class Video(type(model)):
        last = None

        def extract_feat(self, batch):
            maps = super().extract_feat(batch)
            self.last, last = maps, self.last or maps
            return [(now + before) / 2 for now, before in zip(maps, last, strict=True)]

    model.__class__ = Video
    compiled = inductor_detops.compile(model, fullgraph=True, backend="eager")
    for frame in IMAGES[0], IMAGES[0].flip(2):
        assert assert_agree(detect(model, frame), detect(compiled, frame))
    torch.testing.assert_close(compiled.last, model.last)


def test_the_model_and_the_compiled_one_are_in_one_mode():
    model = small("RetinaNet").train()
    compiled = inductor_detops.compile(model, backend="eager")
    model.eval()
    assert len(detect(compiled, IMAGES[0])["boxes"]) and not compiled.training
    assert compiled.train() is compiled and model.training


def test_the_results_of_a_dense_head_are_detached():
    from mmdet.structures import DetDataSample

    model = small("RetinaNet").requires_grad_()
    sample = DetDataSample(metainfo={"img_shape": (64, 64), "ori_shape": (64, 64), "scale_factor": (1.0, 1.0)})
    with torch.enable_grad():
        for each in model, inductor_detops.compile(model, fullgraph=True, backend="eager"):
            found = each.predict(IMAGES[3][None], [sample.clone()])[0].pred_instances
            assert not (found.bboxes.requires_grad or found.scores.requires_grad)


def test_a_users_override_keeps_its_effect():
    model = small("RetinaNet")
    stock = model.bbox_head._bbox_post_process
    model.bbox_head._bbox_post_process = lambda **given: stock(**given)[:2]
    with pytest.warns(UserWarning, match="RetinaHead overrides _bbox_post_process"):
        found = detect(inductor_detops.compile(model, backend="eager"), IMAGES[0])
    assert assert_agree(detect(model, IMAGES[0]), found) == 2


def test_a_later_patch_of_predict_keeps_its_effect(monkeypatch):
    model = small("RetinaNet")
    compiled, stock = inductor_detops.compile(model, backend="eager"), type(model).predict
    monkeypatch.setattr(type(model), "predict", lambda self, batch, samples: stock(self, batch, samples, False))
    with pytest.warns(UserWarning, match="overrides predict"):
        assert assert_agree(detect(model, IMAGES[0]), detect(compiled, IMAGES[0]))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_weights_of_its_own(copied):
    compiled = inductor_detops.compile(small("RetinaNet"), backend="eager")
    other = copied(compiled)
    other.bbox_head.retina_cls.bias.fill_(-40)
    with with_every_stand_in():
        assert [len(detect(each, IMAGES[0])["boxes"]) for each in (compiled, other)] == [20, 0]


def test_nothing_found_with_other_options_of_nms():
    model = small("RetinaNet")
    model.bbox_head.test_cfg.update(score_thr=0.999, nms={"iou_threshold": 0.5, "max_num": 5})
    with pytest.warns(UserWarning, match="more than plain NMS"):
        assert not len(detect(inductor_detops.compile(model, backend="eager"), IMAGES[0])["boxes"])


@pytest.mark.parametrize("name", ["Mask R-CNN", "Faster R-CNN, soft-NMS"])
def test_exports(name):
    model = small(name)
    with with_every_stand_in():
        exported = inductor_detops.export(model, IMAGES[:1]).module()
    assert assert_agree(as_detector(model)(IMAGES[2:3])[0], exported(IMAGES[2:3])[0])


def test_mmcvs_ops_with_no_extension():
    inductor_detops.provide_mmcv_ops()
    from mmcv import ops

    boxes, scores = torch.tensor([[0.0, 0, 1, 1], [1, 0, 2, 1]]), torch.tensor([0.8, 0.9])
    assert [ops.nms(boxes, scores, 0.3, offset)[1].tolist() for offset in (0, 1)] == [[1, 0], [1]]
    maps, rois = torch.rand(2, 3, 8, 8, requires_grad=True), torch.tensor([[1, 0.5, 1, 9, 12]])
    with torch.enable_grad():
        pooled = ops.roi_align(maps, rois, (2, 3), 0.5), torchvision.ops.roi_align(maps, rois, (2, 3), 0.5, 0, True)
        torch.testing.assert_close(*((each, torch.autograd.grad(each.square().sum(), maps)) for each in pooled))
    with pytest.raises(NotImplementedError, match="no stand-in for mmcv's nms_match"):
        ops.nms_match(torch.rand(2, 5), 0.5)


def test_mmcvs_soft_nms_decays_at_the_threshold_and_always_picks_the_best():
    inductor_detops.provide_mmcv_ops()
    from mmcv.ops import soft_nms

    boxes, scores = torch.tensor([[0.0, 0, 3, 1], [2, 0, 5, 1]]), torch.tensor([0.5, 0.9])
    found, keep = soft_nms(boxes, scores, 0.2)
    torch.testing.assert_close(found, torch.tensor([[2, 0, 5, 1, 0.9], [0, 0, 3, 1, 0.4]]))
    assert keep.tolist() == [1, 0]
    torch.testing.assert_close(soft_nms(boxes, scores, min_score=0.95), (found[:1], keep[:1]))


@pytest.mark.parametrize("split_from", [3, 10_000])
@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("options", [{}, {"type": "soft_nms"}, {"type": "soft_nms", "min_score": 0.85}], ids=str)
def test_mmcvs_batched_nms(split_from, agnostic, options):
    inductor_detops.provide_mmcv_ops()
    from mmcv.ops import batched_nms

    def suppress(boxes, scores, labels):
        return batched_nms(boxes, scores, labels, {"iou_threshold": 0.5, "split_thr": split_from, **options}, agnostic)

    boxes = torch.tensor([[0.0, 0, 10, 10], [-11, -11, -1, -1], [0, 0, 10, 9]])
    arguments = boxes, torch.tensor([0.9, 0.8, 0.7]), torch.tensor([0, 1, 2])
    with with_every_stand_in():
        found = inductor_detops.compile(suppress, fullgraph=True, backend="eager")(*arguments)
    torch.testing.assert_close(found, suppress(*arguments))
