"""In a subclass of ``Tensor``, ``super().shape`` is traced as the descriptor and not as its value.

That is how torchvision's ``Image``, ``BoundingBoxes`` and ``Mask`` read their shape, rank, dtype and device.
"""

import inspect
from typing import Any

from torch._dynamo.variables import SuperVariable, TensorVariable
from torch._dynamo.variables.torch_function import can_dispatch_torch_function

from .fix import Registry, fix

_GETATTR = "tp_getattro_impl" if "tp_getattro_impl" in vars(SuperVariable) else "var_getattr"


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(SuperVariable, _GETATTR, _reading_the_tensor)


def _reading_the_tensor(stock: Any, parent: Any, tx: Any, name: str) -> Any:
    tensor = parent.objvar and parent.objvar.realize()
    is_plain = isinstance(tensor, TensorVariable) and not can_dispatch_torch_function(tx, [tensor], {})
    if is_plain and inspect.isgetsetdescriptor(parent._resolved_getattr_and_source(tx, name)[0]):
        return getattr(TensorVariable, _GETATTR)(tensor, tx, name)
    return stock(parent, tx, name)
