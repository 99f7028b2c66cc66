import pytest
import skimage.data
import torch

import inductor_detops
from benchmarks.libraries import TRANSFORMERS, transformers_model
from inductor_detops.integrations.entries import as_detector
from tests.compiling import graphs_at_most, run_and_list_kernels
from tests.deploy.batches import as_batch, assert_flat_as_eager
from tests.libraries.scenes import assert_agree, check_one_graph, check_package, pictures
from tests.samples import assert_matches

pytestmark = pytest.mark.integrations
ANY_SIZE = pictures([(200, 260), (200, 301), (280, 200), (222, 222), (333, 240)])
SHAPES = [(5, 7), (3, 1)]
ONE_SIZE = pictures([(128, 128)] * 5)


def pipeline(model, processor, threshold):
    def detect(pixel_values, sizes):
        return processor.post_process_object_detection(model(pixel_values), threshold, sizes)[0]

    return detect


def class_biases(model):
    layers = {layer for name, layer in model.named_modules() if "class_embed." in f"{name}." or "classifier" in name}
    biases = [layer.bias for layer in layers if isinstance(layer, torch.nn.Linear)]
    return [bias[:-1] for bias in biases] if model.config.model_type == "detr" else biases


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_one_graph(name):
    any_size = name in ("DETR", "Deformable DETR")  # The processors of the others resize every picture to one size.
    images = ANY_SIZE if any_size else ONE_SIZE
    model = transformers_model(name, images[0], small=True)
    detect = pipeline(model, as_detector(model).processor, 0.2)
    compiled = inductor_detops.compile(detect, fullgraph=True, dynamic=any_size)
    eager, fast = (lambda x, run=run: run(x[None], [(x.shape[1] * 2, x.shape[2] * 3)]) for run in (detect, compiled))
    check_one_graph(eager, fast, images, lambda: class_biases(model))


def test_trained_detr():
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    model = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    processor = AutoImageProcessor.from_pretrained("facebook/detr-resnet-50", size=320)
    inputs, detect = processor(skimage.data.coffee(), return_tensors="pt"), pipeline(model, processor, 0.7)
    with graphs_at_most(1):
        found = inductor_detops.compile(detect, fullgraph=True)(inputs["pixel_values"], [(400, 600)])
    assert assert_agree(detect(inputs["pixel_values"], [(400, 600)]), found)
    assert "cup" in [model.config.id2label[label] for label in found["labels"].tolist()]


@pytest.mark.parametrize("name", ["RT-DETR", "Deformable DETR"])
def test_as_a_package(name, tmp_path):
    model = transformers_model(name, ONE_SIZE[0], small=True)
    with pytest.raises(ValueError, match=r"one size of image only.*fixed_size=True"):
        inductor_detops.export(model, ONE_SIZE[:1])
    check_package(model, ONE_SIZE[0], ONE_SIZE[:3], tmp_path, fixed_size=True)


def test_detr_exports_for_a_batch_of_two_fixed_sizes():
    detector = as_detector(transformers_model("DETR", ANY_SIZE[0], small=True))
    detector.min_score = 0.2
    exported = inductor_detops.export(detector, ANY_SIZE[:2], fixed_size=True).module()
    images = [image.flip(2) for image in ANY_SIZE[:2]]
    assert sum(map(assert_agree, detector(images), exported(images)))


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_one_or_two_images(name, caplog):
    detector = as_detector(transformers_model(name, ONE_SIZE[0], small=True))
    detector.min_score = 0.2
    with pytest.raises(ValueError, match=r"one size of image only.*fixed_size=True"):
        inductor_detops.export(detector, ONE_SIZE[:1], max_images=2)
    with pytest.raises(ValueError, match="its iou_threshold was not found"):
        inductor_detops.export(detector, ONE_SIZE[:1], fixed_size=True, thresholds=True)
    detect = inductor_detops.export(detector, ONE_SIZE[:1], fixed_size=True, max_images=2).module()
    assert "run on 2 images however few are given" in caplog.text
    for images in ONE_SIZE[1:2], ONE_SIZE[1:3]:
        expected = detector(images)
        assert all(len(found["boxes"]) > 10 for found in expected)
        assert_flat_as_eager(detect(*as_batch(images)), images, expected)


def test_a_subclass_that_takes_a_list_of_images_is_exported_as_it_is():
    model = transformers_model("DETR", ONE_SIZE[0], small=True)

    class Mine(type(model)):
        def forward(self, images):
            return [{"logits": super().forward(images[0][None]).logits}]

    model.__class__ = Mine
    exported = inductor_detops.export(model, ONE_SIZE[:1], fixed_size=True).module()
    torch.testing.assert_close(exported(ONE_SIZE[1:2]), model(ONE_SIZE[1:2]))


def test_a_users_patch_keeps_its_effect(monkeypatch):
    model = transformers_model("DETR", ONE_SIZE[0], small=True)
    processor = as_detector(model).processor
    original = type(processor).post_process_object_detection

    def best_only(self, outputs, threshold, sizes):
        assert isinstance(sizes, list)
        found = original(self, outputs, threshold, sizes)
        return [{key: value[each["scores"].topk(1).indices] for key, value in each.items()} for each in found]

    detect = pipeline(model, processor, 0.2)
    compiled, args = inductor_detops.compile(detect, backend="eager"), (ONE_SIZE[0][None], [(256, 384)])
    assert assert_agree(detect(*args), compiled(*args)) > 1
    monkeypatch.setattr(type(processor), "post_process_object_detection", best_only)
    assert assert_agree(detect(*args), compiled(*args)) == 1


@pytest.mark.parametrize("family", ["Detr", "DeformableDetr", "RTDetr"])
def test_boxes_keep_their_dtype_with_sizes_in_a_list(family):
    import transformers
    from transformers.models.detr.modeling_detr import DetrObjectDetectionOutput

    processor = getattr(transformers, f"{family}ImageProcessor")()

    def boxes(logits, relative):
        outputs = DetrObjectDetectionOutput(logits=logits, pred_boxes=relative)
        return processor.post_process_object_detection(outputs, 0.0, [(481, 643)])[0]["boxes"]

    args = torch.randn(1, 9, 4), torch.rand(1, 9, 4).bfloat16()
    torch.testing.assert_close(inductor_detops.compile(boxes, fullgraph=True, backend="eager")(*args), boxes(*args))


def _spelling(library):
    """Its attention, as a function of the values, the locations and the weights."""
    if library == "Deformable DETR":
        from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

        attention = MultiScaleDeformableAttention()
        return lambda value, *rest: attention(value, None, SHAPES, None, *rest, 64)
    if library == "D-FINE":
        from transformers.models.d_fine.modeling_d_fine import multi_scale_deformable_attention_v2 as attend

        return lambda value, places, weights: attend(value, SHAPES, places.flatten(3, 4), weights.flatten(3), [3, 5])
    if library == "Ultralytics":
        from ultralytics.nn.modules.utils import multi_scale_deformable_attn_pytorch as attend

        return lambda value, places, weights: attend(value, SHAPES, places.flatten(3, 4), weights.flatten(3))
    inductor_detops.provide_mmcv_ops()
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch as attend

    return lambda value, *rest: attend(value, SHAPES, *rest)


@pytest.mark.parametrize("library", ["Deformable DETR", "D-FINE", "Ultralytics", "mmcv"])
def test_each_librarys_deformable_attention_gets_the_kernel_with_gradients(library):
    torch.manual_seed(0)
    attend, inputs = _spelling(library), [torch.randn(2, 38, 3, 8), torch.randn(2, 9, 3, 2, 4, 2)]
    inputs = [each.requires_grad_() for each in (*inputs, torch.rand(2, 9, 3, 2, 4))]

    def with_gradients(run):
        return [found := run(*inputs), *torch.autograd.grad(found.square().sum(), inputs)]

    with torch.enable_grad():
        found, kernels = run_and_list_kernels(with_gradients, inductor_detops.compile(attend, fullgraph=True))
        assert_matches(found, with_gradients(attend))
    assert kernels == ["ms_deform_attn", "ms_deform_attn_backward"]
