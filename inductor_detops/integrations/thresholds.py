"""The names that the field gives a detector's thresholds, and one more compilation for all their later values."""

import inspect
import numbers
from typing import Any

from .._compat import scalars
from .._compat.dynamo import VariableBuilder, config, configured, is_exporting
from .._core.registry import Registry


def _spellings(*stems: str) -> list[str]:
    return [f"{stem}_{ending}" for stem in stems for ending in ("threshold", "thresh", "thres", "thr")]


NAMES = {
    "score_threshold": [*_spellings("score", "conf", "confidence", "test_score"), "min_score", "conf"],
    "iou_threshold": [*_spellings("iou", "nms", "nms_iou", "test_nms"), "iou"],
    "max_detections": [
        *("max_detections", "max_det", "max_dets", "detections_per_img", "max_per_img"),
        *("max_detections_per_image", "test_topk_per_image"),
    ],
}
_ALL = [name for names in NAMES.values() for name in names]


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def thresholds_of(owner: object) -> dict[str, Any]:
    """A property is not among them: what it reads could not be set."""
    return {name: value for name in _ALL if is_number(value := inspect.getattr_static(owner, name, None))}


def varying_thresholds(registry: Registry) -> None:
    """Once one of a module's [thresholds](batches.md#thresholds) has changed, all of them are inputs of the graph."""
    # Not `wrap_literal`, which an earlier compilation has put in a table.
    registry.wrap(VariableBuilder, "_wrap", _varying_count)
    registry.wrap(VariableBuilder, "wrap_symfloat", _varying_float)


def _one_has_changed(builder: Any) -> bool:
    """Dynamo would find out one float at a time, and keep a module's int a constant for good."""
    if (
        getattr(builder.source, "member", None) not in _ALL
        or not builder.source.guard_source.is_unspecialized_nn_module()
    ):
        return False
    if is_exporting() or not config.automatic_dynamic_shapes:
        return False
    return scalars.has_changed(builder, hash(tuple(thresholds_of(scalars.owner_of(builder)).values())))


def _varying_count(stock: Any, builder: Any, value: Any) -> Any:
    varies = type(value) is int and not config.specialize_int and _one_has_changed(builder)
    return scalars.as_symbol(builder, value) if varies else stock(builder, value)


def _varying_float(stock: Any, builder: Any, value: float) -> Any:
    if not _one_has_changed(builder):
        return stock(builder, value)
    with configured("assume_static_by_default", False):
        return stock(builder, value)
