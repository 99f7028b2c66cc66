import inspect
import pickle

import pytest
import torch

import inductor_detops
from benchmarks.libraries import ULTRALYTICS, ultralytics_model
from inductor_detops.integrations.entries import as_detector
from tests.compiling import graphs_at_most, no_eager_kernels, run_python
from tests.deploy.batches import as_batch, as_tensors, assert_flat_as_eager
from tests.libraries.scenes import assert_agree, check_one_graph, check_package, pictures, with_every_stand_in

pytestmark = pytest.mark.integrations
# Letterboxed to 160, these need no padding. On its flat grey the scores would tie.
IMAGES = pictures([(192, 320), (240, 144), (128, 320), (100, 100), (256, 320)])
SEEDED_ON = pictures([(160, 160)])[0]


def small(name):
    return ultralytics_model(ULTRALYTICS[name], SEEDED_ON)


def predict(model, image, **options):
    picture = image if image.dim() == 4 else (image.flip(0).permute(1, 2, 0) * 255).byte().contiguous().numpy()
    (result,) = model.predict(picture, imgsz=160, verbose=False, **options)
    rows = result.boxes if result.obb is None else result.obb
    found = {"boxes": rows.data[:, :4], "scores": rows.conf, "labels": rows.cls}
    if result.obb is not None:
        found["angles"] = rows.data[:, 4]
    if result.masks is not None:
        found["masks"] = result.masks.data
    if result.keypoints is not None:
        found["keypoints"] = result.keypoints.data
    return found


def class_biases(*models):
    heads = [model.predictor.model.model.model[-1] for model in models]
    return [
        layer.bias
        for head in heads
        for layer in getattr(head, "dec_score_head", None) or [level[-1] for level in head.cv3]
    ]


@pytest.mark.parametrize("name", ULTRALYTICS)
def test_one_graph(name):
    model = small(name)
    compiled = inductor_detops.compile(model, fullgraph=True, dynamic=name != "RT-DETR-l")
    eager, fast = (lambda image, each=each: predict(each, image) for each in (model, compiled))
    check_one_graph(eager, fast, IMAGES, lambda: class_biases(model, compiled), crops_masks=True)
    with no_eager_kernels():
        fast(IMAGES[0])


def test_the_options_of_predict():
    model = small("YOLO11n-seg")
    compiled = inductor_detops.compile(model, fullgraph=True, backend="eager")
    labels = predict(model, IMAGES[0])["labels"].int().tolist()
    for options in {"classes": labels[:1], "max_det": 3}, {"agnostic_nms": True, "iou": 0.3, "retina_masks": True}:
        with with_every_stand_in(), graphs_at_most(1):
            count = assert_agree(predict(model, IMAGES[0], **options), predict(compiled, IMAGES[0], **options))
        assert 0 < count < len(labels)


@pytest.mark.parametrize("name", ["YOLO11n", "YOLO11n-obb"])
def test_a_threshold_that_varies(name):
    model = small(name)
    compiled = inductor_detops.compile(model, fullgraph=True, backend="aot_eager")
    with graphs_at_most(2):
        counts = [
            assert_agree(predict(model, IMAGES[0], iou=iou), predict(compiled, IMAGES[0], iou=iou))
            for iou in (0.05, 0.2, 0.4, 0.9)
        ]
    assert counts[1] < counts[-1]


@pytest.mark.parametrize("how", ["load", "replace"])
def test_new_weights_of_the_model_reach_the_compiled_one(how):
    model, other = small("YOLO11n"), small("YOLO11n")
    with torch.no_grad():
        for level in other.model.model[-1].cv3:
            level[-1].bias -= 0.5
    compiled = inductor_detops.compile(model, fullgraph=True, backend="eager")
    before = len(predict(compiled, IMAGES[0])["boxes"])
    if how == "load":
        model.load(other.model)
    else:
        model.model = other.model  # As `train` does.
    assert 0 < assert_agree(predict(other, IMAGES[0]), predict(compiled, IMAGES[0])) < before


@pytest.mark.parametrize("options", [{"multi_label": True}, {"max_nms": 7}, {"nc": 3}, {"return_idxs": True}], ids=str)
def test_the_options_of_its_nms(options):
    from ultralytics.utils.nms import non_max_suppression

    def suppress(predictions):
        return non_max_suppression(predictions, 0.5, 0.3, **options)

    predictions = torch.rand(2, 9, 60, generator=torch.Generator().manual_seed(0))
    predictions[:, :4] *= 50
    with with_every_stand_in():
        found = inductor_detops.compile(suppress, backend="eager")(predictions)
    torch.testing.assert_close(found, suppress(predictions))


def test_its_own_compile_option_under_enable(enabled, caplog):
    model = small("YOLO11n")
    expected = predict(model, IMAGES[0])
    with with_every_stand_in(), graphs_at_most(1):
        for _ in range(2):
            assert assert_agree(expected, predict(model, IMAGES[0], compile=True))
    assert "data-dependent" not in caplog.text


def test_a_users_predictor_keeps_its_effect():
    from ultralytics.models.yolo.detect import DetectionPredictor

    class BestOnly(DetectionPredictor):
        def postprocess(self, *args):
            return [result[:1] for result in super().postprocess(*args)]

    model = small("YOLO11n")
    with pytest.warns(UserWarning, match="BestOnly overrides postprocess"):
        found = predict(inductor_detops.compile(model, backend="eager"), IMAGES[0], predictor=BestOnly)
    assert assert_agree(predict(model, IMAGES[0], predictor=BestOnly), found) == 1


def test_a_predictor_with_state_and_a_wrapped_step():
    from ultralytics.models.yolo.detect import DetectionPredictor

    class Counting(DetectionPredictor):
        calls = 0

        def inference(self, batch):
            self.calls += 1
            return super().inference(batch)

    model = small("YOLO11n")
    compiled = pickle.loads(pickle.dumps(inductor_detops.compile(model, backend="eager")))
    with pytest.warns(UserWarning, match="Ultralytics' own inference step"):
        predict(compiled, IMAGES[0], predictor=Counting)
    assert compiled.predictor.calls == 1

    predict(compiled, IMAGES[0], predictor=DetectionPredictor)
    ours = compiled.predictor.postprocess
    compiled.predictor.postprocess = lambda *args: ours(*args, iou=0.1)  # As a tracker does.
    with pytest.warns(UserWarning, match="a tracker or a patch"):
        assert assert_agree(predict(model, IMAGES[0], iou=0.1), predict(compiled, IMAGES[0]))


def test_a_release_that_is_not_known(monkeypatch):
    getsource = inspect.getsource

    def of_another_release(function):
        return getsource(function).replace("max_det", "most_detections")

    model = small("YOLO11n")
    monkeypatch.setattr(inspect, "getsource", of_another_release)
    with pytest.warns(UserWarning, match="not what its stand-in was written for"):
        found = predict(inductor_detops.compile(model, backend="eager"), IMAGES[0])
    assert assert_agree(predict(model, IMAGES[0]), found)


def test_a_users_patch_keeps_its_effect(monkeypatch):
    from ultralytics.utils import nms

    model = small("YOLO11n-obb")
    before = len(predict(model, IMAGES[0], iou=0.2)["boxes"])
    monkeypatch.setattr(nms.TorchNMS, "fast_nms", lambda boxes, scores, *_, **__: scores.argsort(descending=True))
    with pytest.warns(UserWarning, match="fast_nms has been replaced"):
        found = predict(inductor_detops.compile(model, backend="eager"), IMAGES[0], iou=0.2)
    assert assert_agree(predict(model, IMAGES[0], iou=0.2), found) > before


@pytest.mark.parametrize("file", [*ULTRALYTICS.values(), "yolo26n.yaml"])
def test_the_exported_detector_finds_what_predict_does(file):
    model = ultralytics_model(file, SEEDED_ON)
    expected, (found,) = predict(model, SEEDED_ON[None]), as_detector(model)([SEEDED_ON])
    found["labels"] = found["labels"].float()
    if "rotated_boxes" in found:
        rotated = found.pop("rotated_boxes")
        found |= {"boxes": rotated[:, :4], "angles": rotated[:, 4]}
    if "masks" in found:
        found["masks"] = found["masks"][:, 0].byte()
    if "keypoints" in found:
        found["keypoints"][..., :2].clamp_(0, 160)
    assert assert_agree(expected, found)


@pytest.mark.parametrize("name", ["YOLO11n", "YOLO11n-obb"])
def test_the_detector_as_a_package(name, tmp_path):
    check_package(small(name), SEEDED_ON, pictures([(96, 160), (192, 128)]), tmp_path)


@pytest.mark.parametrize("name", ["YOLO11n", "YOLO11n-seg"])
def test_the_padded_form(name):
    model = small(name)
    (found,) = inductor_detops.export(model, [SEEDED_ON], padded=True, fixed_size=True).module()([SEEDED_ON])
    count = found.pop("count")
    assert {len(value) for value in found.values()} == {300}
    cut = {key: value[:count] for key, value in found.items()}
    assert 0 < assert_agree(as_detector(model)([SEEDED_ON])[0], cut, crops_masks=True) < 300


def test_a_batch_with_thresholds(caplog):
    model = small("YOLO11n")
    detect = inductor_detops.export(model, [SEEDED_ON], max_images=2, thresholds=True).module()
    assert "however few are given" not in caplog.text
    detector, counts = as_detector(model), set()
    for images, values in ([SEEDED_ON], (0.25, 0.7, 300)), ([SEEDED_ON.flip(2), SEEDED_ON], (0.3, 0.4, 7)):
        detector.conf, detector.iou, detector.max_det = values
        expected = detector(images)
        assert_flat_as_eager(detect(*as_batch(images), *as_tensors(values)), images, expected)
        counts.add(len(expected[-1]["boxes"]))
    assert len(counts) == 2 and all(counts)


def test_a_detector_that_a_new_process_unpickles_is_one_graph(tmp_path):
    torch.save(as_detector(small("YOLO11n")), tmp_path / "detector.pt")
    script = """
        import torch, inductor_detops
        detector = torch.load("detector.pt", weights_only=False)
        (found,) = inductor_detops.compile(detector, fullgraph=True, backend="eager")([torch.rand(3, 64, 64)])
        print(found["boxes"].shape[1])
    """
    assert run_python(script, cwd=tmp_path).split()[-1] == "4"
