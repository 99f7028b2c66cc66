"""torch_xla's loops and lazy tensors, as far as it has no public name for what is needed."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .pytree import tree_map_only

_FUNCTIONALIZE = torch._C.DispatchKey.Functionalize


def call_with_views(function: Callable[..., Any], *args: Any) -> Any:
    """Calls ``function`` from inside a kernel for XLA tensors.

    torch_xla leaves views to functionalization, which has been taken off by the time that a kernel runs. Views of the
    bare tensors get wrong shapes, so it is put back on.
    """
    if not torch._C._dispatch_tls_is_dispatch_key_excluded(_FUNCTIONALIZE):
        return function(*args)
    wrapped = tree_map_only(Tensor, torch._to_functional_tensor, args)
    with torch._C._SetExcludeDispatchKeyGuard(_FUNCTIONALIZE, False):
        return tree_map_only(Tensor, _unwrapped, function(*wrapped))


def _unwrapped(tensor: Tensor) -> Tensor:
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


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
