"""What a case is, and the work that it times."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from . import checks, peers

USUAL = ("eager", "stock", "detops")


@dataclass(frozen=True)
class Work:
    """``function`` is what gets compiled, and ``call(function)`` what gets timed.

    Attributes:
        args: What ``call`` passes, for the candidates that export.
        rivals: The same work without ``function``, by candidate.
        verify: Checks a result where eager would take too long to give one.
    """

    function: Callable[..., Any]
    call: Callable[[Callable[..., Any]], Any]
    args: tuple[Any, ...] = ()
    rivals: Mapping[str, Callable[[], peers.Forms]] = field(default_factory=dict)
    verify: Callable[[Any], str] | None = None


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        model: For a case that has one. It is made once and passed to ``build`` in each candidate's process.
        series: With ``count``, the case's place in a sweep.
    """

    suite: str
    name: str
    build: Callable[..., Work]
    candidates: tuple[str, ...] = USUAL
    check: Callable[[Any, Any], str] = checks.same_tensors
    model: Callable[[], nn.Module] | None = None
    series: str | None = None
    count: int | None = None

    def work(self, *model: nn.Module) -> Work:
        torch.manual_seed(0)
        return self.build(*model)


def inference(function: Callable[..., Any], *args: Any) -> Work:
    return Work(function, torch.no_grad()(lambda run: run(*args)), args)


def forward(make: Callable[..., tuple[Any, ...]], *options: Any) -> Work:
    return inference(*make(*options))


def backward(make: Callable[..., tuple[Any, ...]], *options: Any) -> Work:
    """The backward pass alone: the forward pass runs once, on the first call."""
    function, *inputs = make(*options)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    kept: list[Tensor] = []

    def call(run: Callable[..., Tensor]) -> Any:
        with torch._functorch.config.patch(donated_buffer=False):
            if not kept:
                output = run(*inputs)
                kept.extend([output, torch.randn(output.shape, generator=torch.Generator().manual_seed(0))])
            return torch.autograd.grad(kept[0], inputs, kept[1], retain_graph=True)

    return Work(function, call)
