"""Inductor's freezing: keeps it from handing our convolutions to oneDNN, and mends a fault in it.

The fault: a oneDNN layer that has been fused with what follows it cannot say what its result is. If a later pass gives
it another input, as happens to an image that is copied into a padded batch, compiling fails with "FakeTensorUpdater
cannot recompute metadata". The result's layout does not depend on the input's, so it stays what it was.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import freezing
from torch._inductor.fx_passes import freezing_patterns, mkldnn_fusion
from torch._inductor.fx_utils import FakeTensorUpdater
from torch.fx import Node

from ..registry import Registry

_RESULT_OF = "_inductor_lowering_output_metadata_fn"


def install(registry: Registry, keep_unpacked: Callable[[Node], bool]) -> None:
    registry.set_attr(freezing, "freezing_passes", _sparing(keep_unpacked, freezing.freezing_passes))
    registry.set_attr(FakeTensorUpdater, "incremental_update", _knowing_results(FakeTensorUpdater.incremental_update))


def _sparing(is_spared: Callable[[Node], bool], stock: Callable[..., None]) -> Callable[..., None]:
    def unless_spared(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
        return lambda match: not is_spared(match.output_node()) and check(match)

    def passes(*args: Any) -> None:
        freezing_patterns.lazy_init()
        changes = Registry()
        for table in freezing_patterns.pass_patterns:
            for entry in table.patterns.get(("call_function", torch.ops.aten.convolution.default), ()):
                changes.set_attr(entry, "extra_check", unless_spared(entry.extra_check))
        try:
            stock(*args)
        finally:
            changes.undo()

    return passes


def _knowing_results(stock: Callable[[FakeTensorUpdater], int]) -> Callable[[FakeTensorUpdater], int]:
    def update(self: FakeTensorUpdater) -> int:
        for node in self.gm.graph.nodes:
            is_fused = getattr(node.target, "__module__", None) == mkldnn_fusion.__name__
            if is_fused and "val" in node.meta and not getattr(node.target, _RESULT_OF, None):
                setattr(node.target, _RESULT_OF, _always(node.meta["val"]))
        return stock(self)

    return update


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value
