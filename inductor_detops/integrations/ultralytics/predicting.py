"""``predict`` with one graph from the normalised batch to the detections and masks in that batch's pixels.

Reading and letterboxing pictures, mapping the boxes back to them and making ``Results`` stay Ultralytics' own steps.
"""

import copy
import types
import warnings
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..entries import Compile, compiles, for_one_model
from ..known_code import KnownCode
from ..patches import is_overridden
from ..sizes import stride_of, with_free_sides
from .library import MODEL

_DETECT = KnownCode(
    "ultralytics.models.yolo.detect.predict:DetectionPredictor.postprocess",
    ("94524917e797",),
    keeps=("nms.non_max_suppression", "self.construct_results", "self.get_obj_feats"),
)
_SEGMENT = KnownCode(
    "ultralytics.models.yolo.segment.predict:SegmentationPredictor.postprocess",
    ("d47721d16b4b",),
    helpers=("SegmentationPredictor.construct_results", "SegmentationPredictor.construct_result"),
    keeps=("ops.process_mask", "ops.process_mask_native", "ops.scale_boxes"),
)


class Found(NamedTuple):
    """For each image its rows: a box, a score, a label and the task's own numbers."""

    rows: list[Tensor]
    extras: dict[str, Any]  # What the predictor hands from its NMS to the making of results.
    masks: list[Tensor] | None = None


def _as_found(rows: list[Tensor], batch: Tensor, pictures: Any, **extras: Any) -> Found:
    return Found(rows, extras)


def with_masks(rows: list[Tensor], prototypes: Tensor, size: Any) -> Found:
    """A detection whose mask is empty is dropped."""
    from ultralytics.utils import ops

    kept, masks = [], []
    for each, planes in zip(rows, prototypes.unbind(), strict=True):
        made = ops.process_mask(planes, each[:, 6:], each[:, :4], size, upsample=True)
        visible = (made.flatten(1).amax(1) > 0).nonzero()[:, 0]
        kept.append(each[visible])
        masks.append(made[visible])
    return Found(kept, {"counts": [each.shape[0] for each in rows]}, masks)


def _network(predictor: Any, batch: Tensor, stride: int) -> Any:
    return predictor.inference(with_free_sides(batch, stride))


def _detect(predictor: Any, batch: Tensor, stride: int, masks: bool) -> Found:
    found = predictor.postprocess(_network(predictor, batch, stride), batch, [])
    return with_masks(found.rows, found.extras["protos"], batch.shape[2:]) if masks else found


class CompiledSteps:
    """Takes the place of one predictor's ``inference`` and ``postprocess``."""

    def __init__(self, predictor: Any, compile: Compile, weights: "_Weights") -> None:
        self.predictor, self.own, self.weights = predictor, vars(predictor).copy(), weights
        self.network, self.detect = (compile(for_one_model(function)) for function in (_network, _detect))
        self.knows_boxes, self.knows_masks = _DETECT.watch(), _SEGMENT.watch()

    def _stock(self) -> Any:
        """The predictor as it would be without these steps."""
        stock = copy.copy(self.predictor)
        for name in ("inference", "postprocess"):
            delattr(stock, name)
            if name in self.own:
                setattr(stock, name, self.own[name])
        return stock

    def _own(self, name: str) -> Any:
        return self.own.get(name) or types.MethodType(getattr(type(self.predictor), name), self.predictor)

    def inference(self, batch: Tensor, *args: Any, **kwargs: Any) -> Any:
        from ultralytics.engine.predictor import BasePredictor
        from ultralytics.models.yolo.detect import DetectionPredictor

        stock, options = self._stock(), self.predictor.args
        is_special = args or kwargs or options.visualize or options.augment
        if is_special or is_overridden(stock, BasePredictor, "inference") or stock.model.format != "pt":
            plain = "PyTorch weights, Ultralytics' own inference step, and neither augment nor visualize"
            warnings.warn(f"inductor_detops compiles a prediction only with {plain}.", stacklevel=1)
            return self._own("inference")(batch, *args, **kwargs)
        stride = stride_of(batch, int(stock.model.stride))
        if not isinstance(stock, DetectionPredictor) or options.embed:
            return self.network(stock, batch, stride)
        # A tracker may wrap the second step, or read features with a hook on the head between the two.
        if self.predictor.postprocess != self.postprocess or hasattr(stock, "_feats"):
            _DETECT.step_aside("a tracker or a patch needs the network's own output")
            return self.network(stock, batch, stride)
        segments = options.task == "segment"
        if not (self.knows_masks(stock) and self.knows_boxes() if segments else self.knows_boxes(stock)):
            return self.network(stock, batch, stride)
        stock.construct_results = _as_found
        return self.detect(stock, batch, stride, segments and not options.retina_masks)

    def postprocess(self, found: Any, batch: Tensor, pictures: Any, *args: Any, **kwargs: Any) -> Any:
        from ultralytics.models.yolo.detect import DetectionPredictor
        from ultralytics.utils.ops import convert_torch2numpy_batch

        if not isinstance(found, Found):
            return self._own("postprocess")(found, batch, pictures, *args, **kwargs)
        if isinstance(pictures, Tensor):
            pictures = convert_torch2numpy_batch(pictures)[..., ::-1]
        if found.masks is None:
            return self.predictor.construct_results(found.rows, batch, pictures, **found.extras)
        results = []
        for index, (picture, path) in enumerate(zip(pictures, self.predictor.batch[0], strict=False)):
            results.append(DetectionPredictor.construct_result(self.predictor, found.rows[index], batch, picture, path))
            results[-1].update(masks=found.masks[index] if found.extras["counts"][index] else None)
        return results


class _Weights:
    """Tells whether a network is still what it was."""

    def __init__(self, network: Any) -> None:
        self.network = network
        self.tensors = [*network.parameters(), *network.buffers()] if isinstance(network, nn.Module) else []
        self.marks = self._marks()

    def _marks(self) -> list[tuple[int, int]]:
        return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in self.tensors]

    def are_of(self, network: Any) -> bool:
        return network is self.network and self._marks() == self.marks


class _Install:
    """A callback for the start of each prediction. Ultralytics makes a new predictor when some options change.

    A predictor has its own copy of the network. ``load`` and ``train`` drop the predictor of the model that they are
    called on, which may be the one that ``model`` was copied from.
    """

    def __init__(self, model: Any, compile: Compile) -> None:
        self.model, self.compile = model, compile

    def __call__(self, predictor: Any) -> None:
        network, steps = self.model.model, getattr(predictor.inference, "__self__", None)
        if not isinstance(steps, CompiledSteps):
            steps = CompiledSteps(predictor, self.compile, _Weights(network))
            predictor.inference, predictor.postprocess = steps.inference, steps.postprocess
        elif not steps.weights.are_of(network):
            predictor.setup_model(network, verbose=False)
            steps.weights = _Weights(network)


@compiles(MODEL)
def compile_model(model: Any, compile: Compile) -> Any:
    compiled = copy.copy(model)
    compiled.predictor, compiled.overrides = None, dict(model.overrides)
    compiled.callbacks = copy.copy(model.callbacks)
    for event, callbacks in model.callbacks.items():
        compiled.callbacks[event] = [callback for callback in callbacks if not isinstance(callback, _Install)]
    compiled.add_callback("on_predict_start", _Install(compiled, compile))
    return compiled
