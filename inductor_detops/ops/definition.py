"""What the package knows about one op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class OpDefinition:
    """Each function takes the arguments of the op's schema.

    Attributes:
        check: Raises on wrong shapes, dtypes or options. It runs before ``fake`` and before every eager call.
        fake: Makes the results' shapes and dtypes.
        schema: For an op of our own. Saved programs name these, so a schema can never change.
        eager: For an op of our own: its result from the kernels of the torchvision op ``built_on``, given inputs of one
            dtype. Without it the decomposition runs.
        stock_kernel_is_wrong: The decomposition runs in eager although torchvision has a kernel.
    """

    name: str
    check: Callable[..., None]
    fake: Callable[..., Any]
    schema: str | None = None
    eager: Callable[..., Any] | None = None
    built_on: str | None = None
    stock_kernel_is_wrong: bool = False
    setup_context: Callable[..., None] | None = None
    backward: Callable[..., Any] | None = None
