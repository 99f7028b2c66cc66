"""``predict`` as one graph, between the reading of the data samples and the writing of results into them."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..entries import Compile, compiles, for_one_model
from ..sizes import stride_of
from .heads import detect_in_any
from .known import DETECTOR, watch

_METHODS = ("predict", "extract_feat", "train")
_KEYS = ("img_shape", "ori_shape", "scale_factor")


def _features(model: Any, *args: Any, **kwargs: Any) -> Any:
    return model.extract_feat(*args, **kwargs)


class CompiledMethods:
    """Takes the place of some methods of ``model``, a shallow copy of ``source``. A copy of it compiles for itself."""

    def __init__(self, model: Any, source: Any, compile: Compile) -> None:
        self.model, self.source, self.compile, self._training = model, source, compile, source.training
        self.own = {name: vars(model)[name] for name in _METHODS if name in vars(model)}
        self._plain = copy.copy(model)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_graphs", "_configs")}

    @functools.cached_property
    def _graphs(self) -> list[Any]:
        return [self.compile(for_one_model(function)) for function in (_features, detect_in_any)]

    @functools.cached_property
    def _configs(self) -> Any:
        return watch(self._plain)

    def train(self, mode: bool = True) -> Any:
        """The two models share their parts, so they must be in one mode."""
        result = self._stock("train")(mode)
        self.source.training = self._training = self.model.training
        return result

    def plain(self) -> Any:
        """The model as it is now, without these methods. It is always the same object, for Dynamo's guards."""
        if self.source.training != self._training:
            self.model.training = self._training = self.source.training
        state = {name: value for name, value in vars(self.model).items() if getattr(value, "__self__", 0) is not self}
        state = self.own | state
        for name in vars(self._plain).keys() - state.keys():
            del vars(self._plain)[name]
        vars(self._plain).update(state)
        return self._plain

    @contextlib.contextmanager
    def _as_plain(self) -> Iterator[Any]:
        """What the user's code stores on the plain model is stored on the model."""
        before, after = vars(self.plain()).copy(), vars(self._plain)
        try:
            yield self._plain
        finally:
            for name in before.keys() - after.keys():
                vars(self.model).pop(name, None)
            changed = [name for name, value in after.items() if name not in before or value is not before[name]]
            vars(self.model).update({name: after[name] for name in changed})

    def extract_feat(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_plain() as model:
            if getattr(self.model.extract_feat, "__self__", None) is not self:  # The user's wrapper has called this.
                return self._stock("extract_feat")(*args, **kwargs)
            return self._graphs[0](model, *args, **kwargs)

    def _stock(self, name: str) -> Any:
        return self.own.get(name) or functools.partial(getattr(type(self.model), name), self.model)

    def predict(self, batch_inputs: Tensor, batch_data_samples: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        from mmengine.structures import InstanceData

        self.plain()  # The checks read it.
        samples = batch_data_samples
        if (configs := self._configs()) is None:
            return self._stock("predict")(batch_inputs, samples, *args, **kwargs)
        is_usual = [*args, *kwargs.items()] in ([], [True], [("rescale", True)])
        if not (is_usual and all("proposals" not in each and all(key in each for key in _KEYS) for each in samples)):
            needs = f"with rescale=True, for samples with {_KEYS} and no proposals"
            warnings.warn(f"inductor_detops compiles the heads only {needs}.", stacklevel=1)
            return self._stock("predict")(batch_inputs, samples, *args, **kwargs)
        numbers = [[number for key in _KEYS for number in sample.get(key)[:2]] for sample in samples]
        layout, stride = torch.tensor(numbers, dtype=torch.float64), stride_of(batch_inputs, 32)
        with self._as_plain() as model:
            results = self._graphs[1](model, batch_inputs, stride, layout, configs)
        return self.model.add_pred_to_datasample(samples, [InstanceData(**fields) for fields in results])


def uncompiled(model: Any) -> Any:
    methods = getattr(model.predict, "__self__", None)
    return methods.plain() if isinstance(methods, CompiledMethods) else model


@compiles(DETECTOR)
def compile_detector(model: Any, compile: Compile) -> Any:
    """In any other call, such as a training step, the backbone and the neck are compiled."""
    compiled = copy.copy(uncompiled(model))
    methods = CompiledMethods(compiled, model, compile)
    vars(compiled).update({name: getattr(methods, name) for name in _METHODS})
    return compiled
