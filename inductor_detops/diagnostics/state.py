"""Save and restore what running a model can change."""

import copy
import functools
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from .._compat.pytree import tree_leaves

_REGISTRIES = ("_parameters", "_buffers", "_modules")


class State:
    """The random generators, and the tensors, modules and optimizers reachable from whatever is added."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._undo: list[Callable[[], Any]] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
            functools.partial(torch.set_rng_state, torch.get_rng_state()),
            functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()),
        ]
        if torch.cuda.is_initialized():
            self._undo.append(functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))

    def add(self, value: Any) -> None:
        for leaf in tree_leaves(value):
            if id(leaf) not in self._seen:
                self._seen[id(leaf)] = leaf
                self._add_one(leaf)

    @contextmanager
    def adding_called_modules(self) -> Iterator[None]:
        """Catch the modules that no reference led to, just before they first run."""
        with nn.modules.module.register_module_forward_pre_hook(lambda module, _: self.add(module)):
            yield

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _add_one(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            if not nn.parameter.is_lazy(value):
                self._undo.append(_tensor_restorer(value))
        elif isinstance(value, nn.Module):
            self._add_module(value)
        elif isinstance(value, torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, torch.optim.Optimizer):
            saved = copy.deepcopy(value.state_dict())
            self._undo.append(lambda: value.load_state_dict(copy.deepcopy(saved)))
            self.add(value.param_groups)
        elif isinstance(value, functools.partial):
            self.add([value.func, value.args, value.keywords])
        elif inspect.ismethod(value):
            self.add([value.__func__, value.__self__, getattr(value.__self__, "__dict__", None)])
        elif inspect.isfunction(value):
            self.add(_references(value))

    def _add_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        # A lazy module changes its class on its first call, after which its old attributes no longer fit.
        if not isinstance(module, nn.modules.lazy.LazyModuleMixin):
            for mapping in (attributes, *(attributes[name] for name in _REGISTRIES)):
                if isinstance(mapping, dict):
                    self._undo.append(functools.partial(_restore_mapping, mapping, dict(mapping)))
        self.add([list(module.parameters(recurse=False)), list(module.buffers(recurse=False)), list(module.children())])
        self.add([value for name, value in attributes.items() if not name.endswith(("_hooks", *_REGISTRIES))])


def _references(function: Any) -> list[Any]:
    """What a function closes over, and the globals that it names, other than functions of other modules."""
    found = [function.__globals__.get(name) for name in function.__code__.co_names]
    found = [value for value in found if not inspect.isfunction(value) or value.__module__ == function.__module__]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # a variable that is not assigned yet
            continue
    return [*found, function.__defaults__]


def _tensor_restorer(tensor: torch.Tensor) -> Callable[[], None]:
    values = tensor.detach().clone()
    has_grad = tensor.is_leaf and tensor.requires_grad
    grad = tensor.grad if has_grad else None
    grad_values = None if grad is None else grad.clone()

    def restore() -> None:
        _put_back(tensor, values)
        if has_grad:
            tensor.grad = grad
        if grad is not None and grad_values is not None:
            _put_back(grad, grad_values)

    return restore


def _put_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_meta:
        return
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.shape != values.shape:
            tensor.data = values.clone()
        elif not torch.equal(tensor, values) and not ((tensor == values) | (tensor.isnan() & values.isnan())).all():
            tensor.data.copy_(values)


def _restore_mapping(mapping: dict[str, Any], saved: dict[str, Any]) -> None:
    # An untouched dictionary keeps its version, which lets Dynamo's guards take their fast path.
    for name in mapping.keys() - saved.keys():
        del mapping[name]
    for name, value in saved.items():
        if name not in mapping or mapping[name] is not value:
            mapping[name] = value
