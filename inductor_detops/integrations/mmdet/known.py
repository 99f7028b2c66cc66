"""The code of MMDetection whose work `heads.py` takes over, and the options that it has."""

import functools
from collections.abc import Callable
from typing import Any

from ..known_code import KnownCode
from ..mmcv.ops import MMCV, is_plain_nms
from .heads import Config

_MODELS = "mmdet.models"
DETECTOR = f"{_MODELS}.detectors.base:BaseDetector"
_OWN = ("self.extract_feat", "self.add_pred_to_datasample")
_DENSE = ("predict_by_feat", "_predict_by_feat_single", "_bbox_post_process")


def _methods(module: str, owner: str, names: tuple[str, ...], fingerprint: str, *others: str, keeps: Any = ()) -> Any:
    helpers = (*(f"{owner}.{name}" for name in names[1:]), *others)
    return KnownCode(f"{_MODELS}.{module}:{owner}.{names[0]}", (fingerprint,), helpers, keeps)


# By the path of each part in the model: the code whose work `heads.py` takes over.
_ONE_STAGE = {
    "": _methods("detectors.single_stage", "SingleStageDetector", ("predict",), "4865d4f36c52", keeps=_OWN),
    "bbox_head": _methods(
        "dense_heads.base_dense_head",
        "BaseDenseHead",
        ("predict", *_DENSE),
        "b91b119a875b",
        keeps=("filter_scores_and_topk",),
    ),
}
_TWO_STAGE = {
    "": _methods("detectors.two_stage", "TwoStageDetector", ("predict",), "049242d29576", keeps=_OWN),
    "rpn_head": _methods("dense_heads.rpn_head", "RPNHead", ("predict", *_DENSE), "7787003dfd31"),
    "roi_head": _methods(
        "roi_heads.standard_roi_head",
        "StandardRoIHead",
        ("predict", "predict_bbox", "predict_mask"),
        "b805b32eabe6",
        keeps=("self._bbox_forward", "self._mask_forward"),
    ),
    "roi_head.bbox_head": _methods(
        "roi_heads.bbox_heads.bbox_head",
        "BBoxHead",
        _DENSE[:2],
        "a0ff11245956",
        f"{_MODELS}.layers.bbox_nms:multiclass_nms",
    ),
}
_MASKS = {
    "roi_head.mask_head": _methods(
        "roi_heads.mask_heads.fcn_mask_head", "FCNMaskHead", _DENSE[:2], "3b09449f8d67", "_do_paste_mask"
    )
}


def _unusual_option(model: Any, configs: dict[str, Config]) -> str | None:
    """One that `heads.py` does not have."""
    for name, part in model.named_modules():
        coder, loss = getattr(part, "bbox_coder", None), getattr(part, "loss_cls", None)
        if coder is not None and (coder.encode_size != 4 or coder.use_box_type or not getattr(part, "with_reg", True)):
            return f"{name} has no boxes, or none of four plain numbers"
        priors = getattr(part, "prior_generator", None)
        if getattr(loss, "custom_cls_channels", False) or getattr(priors, "use_box_type", False):
            return f"{name} has scores or priors of a kind of its own"
    if not all(is_plain_nms(config.get("nms")) for config in configs.values()):
        return "a test_cfg has no nms, or more than plain NMS or soft-NMS"
    return "mask_thr_binary is not positive" if configs.get("roi_head", {}).get("mask_thr_binary", 1) <= 0 else None


def watch(model: Any) -> Callable[[], dict[str, Config] | None]:
    """Its result gives the heads' ``test_cfg``, or None and a warning if `heads.py` would not do as the model does."""
    check_of = functools.cache(KnownCode.watch)
    knows_nms = next(each for each in MMCV.stand_ins if each.target.endswith(":batched_nms")).watch()

    def configs() -> dict[str, Config] | None:
        has_rois = getattr(model, "roi_head", None) is not None and getattr(model, "rpn_head", None) is not None
        known = {**_TWO_STAGE, **(_MASKS if model.with_mask else {})} if has_rois else _ONE_STAGE
        if not all(check_of(code)(model.get_submodule(path)) for path, code in known.items()) or not knows_nms():
            return None
        heads = {path: model.get_submodule(path).test_cfg for path in known if path and "." not in path}
        found = {
            path: config.to_dict() if hasattr(config, "to_dict") else config or {} for path, config in heads.items()
        }
        if reason := _unusual_option(model, found):
            known[""].step_aside(reason)
        return None if reason else found

    return configs
