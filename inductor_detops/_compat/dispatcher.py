"""The dispatcher, as far as ``torch.library`` has no public name for it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._library.fake_impl import FakeImplHolder
from torch._library.utils import Kernel
from torch._ops import OpOverload, OpOverloadPacket

check = torch._check  # Raises at trace time what is known then, and asserts the rest at run time.


def find_op(qualified_name: str) -> OpOverload:
    namespace, name = qualified_name.split("::")
    return getattr(getattr(torch.ops, namespace), name).default


def has_op(qualified_name: str) -> bool:
    return bool(torch._C._jit_get_schemas_for_operator(qualified_name))


def as_overload(target: object) -> OpOverload | None:
    """The op that an FX node calls. Dynamo's graphs name an op's packet where export's name its overload."""
    if isinstance(target, OpOverloadPacket):
        target = getattr(target, "default", None)
    return target if isinstance(target, OpOverload) else None


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def bind_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Arguments by name, in the schema's order, with the defaults of those that were left out."""
    declared = enumerate(op._schema.arguments)
    return {each.name: args[i] if i < len(args) else kwargs.get(each.name, each.default_value) for i, each in declared}


def dispatch_key(device_type: str) -> str:
    return torch._C._dispatch_key_for_device(device_type)


def has_kernel(qualified_name: str, device: torch.device) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, dispatch_key(device.type))


@contextlib.contextmanager
def overriding_kernels() -> Iterator[None]:
    """Silences the dispatcher's warning, for kernels that are meant to replace others."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def intercept_real_calls(library: torch.library.Library, op: OpOverload, handler: Callable[..., Any]) -> None:
    """Has ``handler(device_kernel, *args)`` run in front of the kernel of whichever device the tensors are on.

    BackendSelect is the one dispatch key for that: it is on in every grad mode, below autograd, and below the modes
    that trace, so a graph still records the op whole.
    """
    key = torch._C.DispatchKey.BackendSelect

    @torch.compiler.disable
    def kernel(keys: Any, *args: Any) -> Any:
        return handler(lambda *final: op.redispatch(keys.remove(key), *final), *args)

    library.impl(op, kernel, "BackendSelect", with_keyset=True)
