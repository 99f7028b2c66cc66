"""``torch.linspace`` fixes its number of steps, so a grid over a map is compiled anew for every size of image."""

from typing import Any

import torch
from torch._dynamo.variables import SymNodeVariable, TorchInGraphFunctionVariable, VariableTracker

from .fix import Registry, fix


@fix()
def apply(registry: Registry) -> None:
    registry.wrap(TorchInGraphFunctionVariable, "call_function", _with_symbolic_steps)


def _linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, device: Any = None) -> torch.Tensor:
    one = torch.ones(
        1,
        dtype=torch.float64 if (dtype or torch.get_default_dtype()) == torch.float64 else torch.float32,
        device=device,
    )
    step, index = one * (end - start) / (one * (steps - 1)).clamp(min=1), torch.arange(steps, device=device)
    # Each half counts from its own end, as in ATen, so both ends are exact.
    values = torch.where(2 * index < steps, start + step * index, end - step * (steps - 1 - index))
    return values.to(dtype or torch.get_default_dtype())


def _with_symbolic_steps(stock: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.value is torch.linspace and len(args) >= 2 and kwargs.keys() <= {"steps", "dtype", "device"}:
        dtype = kwargs["dtype"].as_python_constant() if "dtype" in kwargs else None
        are_real = all(end.python_type() in (int, float) for end in args[:2])
        steps = args[2] if len(args) > 2 else kwargs.get("steps")
        if isinstance(steps, SymNodeVariable) and are_real and (dtype is None or dtype.is_floating_point):
            return VariableTracker.build(tx, _linspace).call_function(tx, args, kwargs)
    return stock(function, tx, args, kwargs)
