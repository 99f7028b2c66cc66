"""Batch norm fails on a batch whose size depends on data, as the heads of the v2 R-CNNs give it.

``aten.batch_norm`` first asks whether its input is empty, which an unbacked size cannot answer. With running
statistics it is a pointwise op that is right for an empty input too, so the question is skipped. In training it
is written out, such that an empty batch leaves the running statistics alone and has zero gradients, as in eager.
"""

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .._core import scope
from .._core.precision import widen
from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap_traced(torch.ops.aten.batch_norm.default, torch._C.DispatchKey.CompositeImplicitAutograd, _batch_norm)
    stock = torch.nn.functional._verify_batch_size  # type: ignore[attr-defined]

    def verify_batch_size(size: list[int]) -> None:
        """A single value for each channel is refused when the graph runs, if tracing cannot tell."""
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips the block only for this bare test.
            if scope.is_active() and has_free_unbacked_symbols(size):
                torch._check(math.prod([size[0], *size[2:]]) != 1)
        stock(size)

    registry.set(torch.nn.functional, "_verify_batch_size", verify_batch_size)


def _batch_norm(stock: Any, *args: Any) -> torch.Tensor:
    input, weight, bias, mean, variance, training, momentum, eps, _ = args
    if not has_free_unbacked_symbols(input.shape) or (mean is None and not training):
        return stock(*args)
    if training:
        return _by_the_batch(input, weight, bias, mean, variance, momentum, eps)
    return torch.ops.aten._native_batch_norm_legit_no_training(input, weight, bias, mean, variance, momentum, eps)[0]


def _by_the_batch(
    input: torch.Tensor, weight: Any, bias: Any, running_mean: Any, running_variance: Any, momentum: float, eps: float
) -> torch.Tensor:
    values = widen(input)
    others, by_channel = [0, *range(2, input.dim())], [-1] + [1] * (input.dim() - 2)
    count = values.new_full((), math.prod(input.shape[dim] for dim in others))
    mean = values.sum(others) / count.clamp(min=1)
    centred = values - mean.view(by_channel)
    squares = centred.square().sum(others)
    for running, seen in (running_mean, mean), (running_variance, squares / (count - 1).clamp(min=1)):
        if running is not None:
            running.copy_(running + (count > 0) * momentum * (seen.detach() - running))
    gain = (squares / count.clamp(min=1) + eps).rsqrt()
    result = centred * (gain if weight is None else gain * weight).view(by_channel)
    return (result if bias is None else result + bias.view(by_channel)).to(input.dtype)
