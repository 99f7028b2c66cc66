"""torch_xla's loops and lazy tensors, as far as it has no public name for what is needed."""

from collections.abc import Callable, Sequence
from importlib import import_module

import torch
from torch import Tensor


def evaluate(tensors: Sequence[Tensor]) -> None:
    """Runs the pending graph of these tensors alone. ``torch_xla.sync()`` would end the caller's step too."""
    import_module("torch_xla")._XLAC._xla_sync_multi(list(tensors), devices=[], wait=True, sync_xla_data=False)


def repeat(
    step: Callable[..., tuple[Tensor, Tensor]], state: Tensor, constants: Sequence[Tensor], count: int
) -> tuple[Tensor, Tensor]:
    """``count`` steps as one XLA loop. Unrolled, two dozen steps of NMS take XLA minutes to compile.

    The public ``scan`` first traces for a gradient. The constants are carried along, since the whole pending graph of
    a tensor that the step closed over would be copied into the loop.
    """

    def body(carried: Sequence[Tensor], _: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        after, result = step(*carried)
        return [after, *carried[1:]], [result]

    scan = import_module("torch_xla.experimental.scan")._scan_impl_flat
    carried, results = scan(body, [state, *constants], [torch.zeros(count, device=state.device)])
    return carried[0], results[0]
