import pytest
import torch

from inductor_detops.zoo.libraries import library_of


@pytest.mark.parametrize(
    ("spec", "content", "library"),
    [
        ("yolo11n-seg.pt", None, "ultralytics"),
        ("rtdetr-l.yaml", None, "ultralytics"),
        ("mine.yaml", "backbone: []\nhead: []", "ultralytics"),
        ("mine.yaml", "MODEL:\n  MASK_ON: true", "detectron2"),
        ("COCO-Detection/retinanet_R_50_FPN_3x.yaml", None, "detectron2"),
        ("mine.py", "_base_ = 'other.py'", "mmdet"),
        ("mine.py", "model = build()", None),
        ("facebook/detr-resnet-50", None, "transformers"),
        ("gone/detector.pt2", None, None),
        ("mine.pt", "not a checkpoint", None),
        ("maskrcnn_resnet50_fpn", None, None),
        ("folder/mine.py:build", None, None),
    ],
)
def test_whose_model_a_name_is(monkeypatch, tmp_path, spec, content, library):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / spec).write_text(content)
    assert library_of(spec) == library


def test_a_plain_checkpoint_is_no_librarys(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights.pt")
    assert library_of(str(tmp_path / "weights.pt")) is None
