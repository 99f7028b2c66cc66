"""A number that Dynamo's ``VariableBuilder`` is about to wrap, and that is an attribute of something."""

from typing import Any

from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.pgo import FrameStateSizeEntry, auto_dynamic, process_automatic_dynamic
from torch.fx.experimental.symbolic_shapes import DimDynamic


def owner_of(builder: Any) -> Any:
    frame = builder.tx.output.root_tx
    return builder.source.base.get_value({"G": frame.f_globals, "L": frame.f_locals}, dict(_get_closure_vars()), {})


def has_changed(builder: Any, state: int) -> bool:
    """Whether an earlier compilation of this frame saw the owner in another state."""
    name = f"{builder.source.base.name}.detops_state"
    return process_automatic_dynamic(builder.tx, name, FrameStateSizeEntry.make_scalar(state)).scalar is auto_dynamic


def as_symbol(builder: Any, value: int) -> Any:
    return builder.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
