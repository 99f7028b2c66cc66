"""``if x.numel():`` on a data-dependent size raises the guard's error, where ``if x.numel() > 0:`` is a graph break."""

from typing import Any

from torch._dynamo import exc, symbolic_convert
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(symbolic_convert, "guard_bool", _or_graph_break)


def _or_graph_break(stock: Any, condition: Any) -> bool:
    try:
        return stock(condition)
    except GuardOnDataDependentSymNode as error:
        raise exc.UserError(exc.UserErrorType.ANTI_PATTERN, str(error)) from None
