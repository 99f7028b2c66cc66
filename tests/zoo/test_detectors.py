import argparse
import urllib.error
from unittest import mock

import pytest
import torch
import torchvision
from torchvision.models import WeightsEnum

from inductor_detops.zoo import checkpoints, detectors
from inductor_detops.zoo.detectors import DetectorError, DownloadError
from tests.zoo.tiny import tiny_mask_rcnn

NAME = "maskrcnn_resnet50_fpn"


@pytest.fixture
def tiny():
    with mock.patch.object(detectors, "build_detector", lambda _, **options: tiny_mask_rcnn(**options)):
        yield


def _layers(model):
    return [(name, type(module), getattr(module, "eps", None)) for name, module in model.named_modules()]


@pytest.mark.parametrize(
    "name",
    [name if "320" in name else pytest.param(name, marks=pytest.mark.zoo) for name in detectors.detector_names()],
)
def test_the_architecture_is_that_of_the_coco_model(name):
    state = detectors.build_detector(name).state_dict()
    with mock.patch.object(WeightsEnum, "get_state_dict", return_value=state):
        ours, theirs = detectors.load_coco(name), torchvision.models.get_model(name, weights="DEFAULT")
    assert _layers(ours) == _layers(theirs)
    assert not ours.training
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(DetectorError, match=r"unknown model 'maskrcnn_resnet50': did you mean maskrcnn_resnet50_fpn\?"):
        detectors.build_detector("maskrcnn_resnet50")
    with pytest.raises(DetectorError, match="ssd300_vgg16"):
        detectors.build_detector("yolo")


def test_a_failed_download_gives_its_cause():
    failing = mock.patch.object(WeightsEnum, "get_state_dict", side_effect=urllib.error.URLError("no route"))
    with failing, pytest.raises(DownloadError, match=r"^no route$"):
        detectors.load_coco(NAME)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."])
@pytest.mark.parametrize("key", [None, "model", "state_dict"])
def test_checkpoints_load_with_their_own_class_count(tiny, tmp_path, key, prefix):
    expected = tiny_mask_rcnn(num_classes=7).state_dict()
    state = {prefix + name: value for name, value in expected.items()}
    torch.save({key: state, "epoch": 3, "args": argparse.Namespace(lr=0.1)} if key else state, tmp_path / "w.pth")
    torch.testing.assert_close(detectors.load_checkpoint(NAME, tmp_path / "w.pth").state_dict(), expected)


@pytest.mark.parametrize(
    "name",
    [name if "lite" in name else pytest.param(name, marks=pytest.mark.zoo) for name in detectors.detector_names()],
)
def test_every_detector_reads_its_counts_from_a_checkpoint(tmp_path, name):
    """The checkpoint is of torchvision's model as it is built for fine-tuning, on a backbone with ImageNet weights."""
    counts = {"num_classes": 7, **({"num_keypoints": 5} if "keypoint" in name else {})}
    with mock.patch.object(WeightsEnum, "get_state_dict"), mock.patch.object(torch.nn.Module, "load_state_dict"):
        theirs = torchvision.models.get_model(name, **counts)
    torch.save(theirs.state_dict(), tmp_path / "w.pth")
    ours = detectors.load_checkpoint(name, tmp_path / "w.pth")
    assert _layers(ours) == _layers(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_a_model_may_have_a_wrapper_of_its_own(tmp_path):
    saved, model = (torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)}) for _ in range(2))
    torch.save(saved.state_dict(), tmp_path / "w.pth")
    checkpoints.load_state(model, checkpoints.read_state(tmp_path / "w.pth"), "w.pth", "model")
    torch.testing.assert_close(model.state_dict(), saved.state_dict())


def test_bad_checkpoints_get_one_line(tiny, tmp_path):
    state = tiny_mask_rcnn().state_dict()
    cases = {
        "not a checkpoint of plain tensors": torch.nn.Linear(1, 1),
        "holds no state dict": [torch.ones(1)],
        "lacks roi_heads.box_predictor.cls_score.weight": torch.nn.Linear(1, 1).state_dict(),
        "lacks backbone.0.bias": {name: value for name, value in state.items() if name != "backbone.0.bias"},
        "the model has no extra": {**state, "extra": torch.ones(1)},
        "size mismatch for backbone.0.bias": {**state, "backbone.0.bias": torch.ones(1)},
    }
    for cause, stored in cases.items():
        torch.save(stored, tmp_path / "w.pth")
        with pytest.raises(DetectorError, match=cause) as caught:
            detectors.load_checkpoint(NAME, tmp_path / "w.pth")
        assert "w.pth" in str(caught.value) and "\n" not in str(caught.value)
    with pytest.raises(DetectorError, match="No such file"):
        detectors.load_checkpoint(NAME, tmp_path / "gone.pth")
