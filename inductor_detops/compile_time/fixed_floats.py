"""Under ``dynamic=True`` every float that a model holds becomes a symbol. If one then reaches an op that needs its
value, as a detector's mean pixel does, PyTorch finds that out only after AOTAutograd, and traces everything again.
It does so in every process, since the first attempt is in no cache.
"""

from typing import Any

import torch

from .._compat.dynamo import VariableBuilder, comptime, configured, is_exporting, output_graph_of
from .._core.registry import Registry

_MARK = "detops_fixes_floats"


def fixed_floats(registry: Registry) -> None:
    """Under `dynamic=True`, a float in a torchvision detector is a constant until it changes, but for thresholds."""
    registry.wrap(VariableBuilder, "wrap_symfloat", _constant_at_first)


def declare_fixed_floats() -> None:
    """For those of a module or of our own code that the frame being traced reads from here on."""
    if torch.compiler.is_dynamo_compiling() and not is_exporting():
        comptime(_mark)


def holds_a_detector(output: Any) -> bool:
    """Whether the graph that Dynamo builds has been in a torchvision detector's ``forward``."""
    return hasattr(output, _MARK)


def _mark(context: Any) -> None:
    setattr(output_graph_of(context), _MARK, True)


def _constant_at_first(stock: Any, builder: Any, value: float) -> Any:
    is_held = builder.source.guard_source.is_unspecialized_nn_module() or "inductor_detops" in builder.name
    if not (is_held and holds_a_detector(builder.tx.output)) or "thresh" in builder.name:
        return stock(builder, value)
    with configured("assume_static_by_default", True):
        return stock(builder, value)
