"""Each convolution of a model on its own, compiled by us and by stock Inductor, and timed in turn in one process.

Stock builds a C++ kernel for whatever follows each convolution, which would take many minutes for all. So a layer first
meets the call to oneDNN that stock generates, alone: a lower bound. Stock compiles it only if that does not settle it.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

import inductor_detops

from . import checks
from .reports import slowdown

Call = Callable[[], Any]
Pair = tuple[int, int]
_NORMS = {kind.__name__: kind for kind in (nn.BatchNorm2d, FrozenBatchNorm2d)}
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish, nn.Hardsigmoid)
_TURN_SECONDS = 0.005
_MORE_TURNS = 9  # For a layer that is close. A few turns last no longer than one hiccup of a shared machine.


class Layer(NamedTuple):
    input: tuple[int, ...]
    filters: int
    window: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    transposed: bool
    bias: bool
    norm: str | None = None
    residual: bool = False
    activation: str | None = None

    def __str__(self) -> str:
        def sides(pair: Pair) -> str:
            return "×".join(map(str, dict.fromkeys(pair)))

        parts = [
            f"{'×'.join(map(str, self.input))} to {self.filters}",
            "×".join(map(str, self.window)) + " transposed" * self.transposed,
            max(self.stride) > 1 and f"stride {sides(self.stride)}",
            self.padding != tuple(side // 2 for side in self.window) and f"padding {sides(self.padding)}",
            max(self.dilation) > 1 and f"dilation {sides(self.dilation)}",
            self.groups > 1 and f"{self.groups} groups",
            self.bias and "bias",
            self.norm,
            self.residual and "residual",
            self.activation,
        ]
        return ", ".join(part for part in parts if part)


def layers_of(model: nn.Module, run: Call) -> list[Layer]:
    """The distinct ones that ``run`` calls, each with the norm and the activation that take its result."""
    layers: list[Layer] = []
    # By a result's id: its layer's place, its version, and the result itself, so that the id is not used again.
    results: dict[int, tuple[int, int, Tensor]] = {}

    def convolved(part: Any, args: tuple[Tensor, ...], result: Tensor) -> None:
        results[id(result)] = len(layers), result._version, result
        options = part.kernel_size, part.stride, part.padding, part.dilation, part.groups, part.transposed
        layers.append(Layer(tuple(args[0].shape), part.out_channels, *options, part.bias is not None))

    def normalised(part: nn.Module, args: tuple[Tensor, ...], result: Tensor) -> None:
        if found := results.pop(id(args[0]), None):
            layers[found[0]] = layers[found[0]]._replace(norm=type(part).__name__)
            results[id(result)] = found[0], result._version, result

    def activating(part: nn.Module, args: tuple[Tensor, ...]) -> None:
        if found := results.pop(id(args[0]), None):
            is_added_to = args[0]._version != found[1]  # A ResNet adds its shortcut in place.
            layers[found[0]] = layers[found[0]]._replace(residual=is_added_to, activation=type(part).__name__)

    hooks = []
    for part in model.modules():
        if isinstance(part, nn.Conv2d | nn.ConvTranspose2d):
            hooks.append(part.register_forward_hook(convolved))
        elif type(part) in _NORMS.values():
            hooks.append(part.register_forward_hook(normalised))
        elif type(part) in _ACTIVATIONS:
            hooks.append(part.register_forward_pre_hook(activating))
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return list(dict.fromkeys(layers))


class _Alone(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        kind = nn.ConvTranspose2d if layer.transposed else nn.Conv2d
        options = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups", "bias")}
        self.convolution = kind(layer.input[1], layer.filters, layer.window, **options)
        self.norm = _NORMS[layer.norm](layer.filters) if layer.norm else nn.Identity()
        self.activation = getattr(nn, layer.activation or "Identity")()
        for values in self.norm.state_dict().values():
            if values.is_floating_point():
                values.uniform_(0.5, 1.5)
        self.eval()

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        result = self.norm(self.convolution(input))
        return self.activation(result if residual is None else result + residual)


def _generated(compiled: Callable[..., Tensor], *args: Tensor) -> tuple[Tensor, Call, str]:
    """The result, a call of the generated code alone, and that code. A model pays for its guards only once."""
    from torch._inductor.output_code import CompiledFxGraph

    calls, original = [], CompiledFxGraph.__call__

    def record(graph: Any, inputs: list[Any]) -> Any:
        calls.append((graph, list(inputs)))
        return original(graph, inputs)

    compiled(*args)
    with mock.patch.object(CompiledFxGraph, "__call__", record):
        result = compiled(*args)
    ((graph, inputs),) = calls
    return result, lambda: graph.current_callable(list(inputs)), graph.source_code


def _bound(layer: Layer, convolution: Any, input: Tensor) -> Call:
    weight = convolution.weight.to(memory_format=torch.channels_last)
    options = layer.stride, layer.padding, layer.dilation, layer.transposed, (0, 0), layer.groups
    return partial(torch.convolution, input, weight, convolution.bias, *options)


def _mean_seconds(call: Call) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _TURN_SECONDS or not calls:
        call()
        calls += 1
    return elapsed / calls


def _in_turn(turns: int, **calls: Call) -> dict[str, Any]:
    times = [{kind: _mean_seconds(call) for kind, call in calls.items()} for _ in range(turns)]
    return {kind: {"seconds": [turn[kind] for turn in times]} for kind in calls}


@torch.no_grad()
def measure(layer: Layer, turns: int) -> dict[str, Any]:
    """In a process that does not have the package enabled. A wrong result raises."""
    torch.compiler.reset()
    torch.manual_seed(0)
    module, args = _Alone(layer), [torch.randn(layer.input).to(memory_format=torch.channels_last)]
    bound = _bound(layer, module.convolution, args[0])
    shaped = bound()
    args += [torch.randn_like(shaped)] if layer.residual else []
    result, ours, code = _generated(inductor_detops.compile(module, fullgraph=True, dynamic=False), *args)
    checks.same_tensors(result, module(*args))
    figures = _in_turn(turns, stock=bound, detops=ours)
    is_settled = slowdown(figures) <= 1
    if not is_settled:
        _, stock, _ = _generated(torch.compile(module, fullgraph=True, dynamic=False), *args)
        figures = _in_turn(turns * _MORE_TURNS, stock=stock, detops=ours)
    return {"name": str(layer), "our_kernel": "cpp_detops_" in code, "stock_is_bound": is_settled, **figures}
