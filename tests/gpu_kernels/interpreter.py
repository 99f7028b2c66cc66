"""Triton's interpreter inside this process, with a check of every memory access that it makes.

``TRITON_INTERPRET=1`` would need a process of its own, where nothing could be compiled. It also runs programs one after
another, which hides races, and lets a stray address pass. Here programs run in a shuffled order, and a launch fails if
it leaves its tensors, writes to one that it did not declare, or touches an address that it also stores to.
"""

import contextlib
import dataclasses
import functools
import random
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from inductor_detops.kernels.triton.host import EagerHost
from tests.gpu_kernels.inputs import KERNELS

BUILDER = interpreter.interpreter_builder
_READ, _ATOMIC, _STORED = 1, 2, 3


class MemoryFault(AssertionError):
    pass


class _Region:
    def __init__(self, name, tensor, writable):
        self.name, self.start, self.itemsize = name, tensor.data_ptr(), tensor.itemsize
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.end = self.start + span * self.itemsize
        self.uses = np.zeros(span, np.uint8) if writable else None

    def record(self, addresses, use):
        if self.uses is None:
            if use != _READ:
                raise MemoryFault(f"a write to {self.name}, which the launch does not declare")
            return
        index = (addresses - self.start) // self.itemsize
        earlier = self.uses[index]
        if use == _STORED:
            clash = earlier.any() or len(np.unique(index)) < len(index)
        else:
            clash = ((earlier != 0) & (earlier != use)).any()
        if clash:
            raise MemoryFault(f"a race on {self.name}: two accesses to one address, not both reads or both atomic")
        self.uses[index] = use


@contextlib.contextmanager
def _checked_memory(arguments, writes, is_alone):
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value) and value.numel()}
    regions = [_Region(name, tensor, name in writes) for name, tensor in tensors.items()]

    def check(pointers, mask, use):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            region = next((region for region in regions if region.start <= low and high < region.end), None)
            if region is None:
                raise MemoryFault("an access outside every tensor of the launch")
            region.record(addresses, use)

    def checked(name, pointers_at, mask_at, use):
        stock = getattr(BUILDER, name)

        def access(*args):
            # The interpreter lets a scalar comparison keep its operands' type, and Triton 3.9's then refuses the mask.
            mask = interpreter.TensorHandle(args[mask_at].data != 0, tl.int1)
            check(args[pointers_at], mask, use)
            return stock(*args[:mask_at], mask, *args[mask_at + 1 :])

        return mock.patch.object(BUILDER, name, access)

    def barrier():
        """It orders the accesses of one program, and so all of them if there is no other."""
        for region in regions if is_alone else ():
            if region.uses is not None:
                region.uses[:] = 0

    with (
        mock.patch.object(BUILDER, "create_barrier", barrier),
        checked("create_masked_load", 0, 1, _READ),
        checked("create_masked_store", 0, 2, _STORED),
        checked("create_atomic_rmw", 1, 3, _ATOMIC),
    ):
        yield


def _cast(source, target, stock=BUILDER.cast_impl):
    """The interpreter's own conversions truncate to bfloat16, and know it only beside fp32."""
    if source.dtype.scalar == tl.bfloat16:
        source = interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if target.scalar != tl.bfloat16:
        return stock(source, target)
    rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(first, second, *rest, stock=BUILDER.create_dot):
    """The interpreter would multiply the bits of bfloat16 as integers."""
    if first.dtype.scalar == tl.bfloat16:
        first, second = _cast(first, tl.float32), _cast(second, tl.float32)
    return stock(first, second, *rest)


def _remembering(stock, key_of):
    """A constructor that copies the attributes of an equal object. The interpreter spends half its time on types."""
    known = {}

    def initialise(self, *args):
        key = key_of(*args)
        if key not in known:
            stock(self, *args)
            known[key] = dict(vars(self))
        vars(self).update(known[key])

    return initialise


_init_block_type = _remembering(tl.block_type.__init__, lambda element, shape: (element.name, *map(int, shape)))
_init_typed = _remembering(tl.tensor.__init__, lambda _, kind: kind.name)


def _init_tensor(self, handle, type):
    _init_typed(self, None, type)
    self.handle = handle


def _numpy_dtype(kind, stock=interpreter._get_np_dtype, known={}):  # noqa: B006
    return known[kind.name] if kind.name in known else known.setdefault(kind.name, stock(kind))


@functools.cache
def as_python(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


@contextlib.contextmanager
def interpreting():
    """Within it, calling a ``triton.jit`` function runs one program of it."""
    with contextlib.ExitStack() as stack:
        for function in (_cast, tl.sum.fn):  # Between them they see both of the language's namespaces.
            stack.callback(interpreter._patch_lang(function).restore)
        for owner, name, value in [
            (triton.JITFunction, "__call__", lambda self, *args, **kwargs: as_python(self.fn)(*args, **kwargs)),
            (BUILDER, "options", dataclasses.replace(BUILDER.options, sanitize_overflow=False)),
            (BUILDER, "cast_impl", _cast),
            (BUILDER, "create_dot", _dot),
            (tl.block_type, "__init__", _init_block_type),
            (tl.tensor, "__init__", _init_tensor),
            (tl.tensor, "__index__", lambda self: self.handle.data.item()),  # Triton 3.6's fails on a new NumPy.
            (interpreter, "_get_np_dtype", _numpy_dtype),
            (BUILDER, "get_bf16", lambda value: _cast(BUILDER.get_fp32(value), tl.bfloat16)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.enter_context(np.errstate(all="ignore"))
        yield


def bound_arguments(kernel, arguments):
    constant = {parameter.name for parameter in kernel.params if parameter.is_constexpr}
    return {name: value if name in constant else interpreter._implicit_cvt(value) for name, value in arguments.items()}


def interpret(kernel, programs, arguments, writes, only=None):
    """Runs a grid of ``programs``, or those of them that the slice ``only`` picks."""
    order = list(range(programs)[only or slice(None)])
    random.Random(0).shuffle(order)
    with interpreting(), _checked_memory(arguments, writes, programs == 1):
        bound = bound_arguments(kernel, arguments)
        BUILDER.set_grid_dim(programs, 1, 1)
        for program in order:
            BUILDER.set_grid_idx(program, 0, 0)
            kernel(**bound)


def spoil(tensor):
    """Fills fresh memory with what ruins any result that reads it."""
    return tensor.fill_(torch.nan if tensor.is_floating_point() else True if tensor.dtype == torch.bool else 0x5A5A5A5A)


class InterpreterHost(EagerHost):
    def __init__(self):
        super().__init__("cpu")

    def empty(self, *args, **kwargs):
        return spoil(super().empty(*args, **kwargs))

    def run(self, launch):
        interpret(launch.kernel, launch.programs, launch.arguments, launch.writes)


def interpreted(name, *args):
    return KERNELS[name](InterpreterHost(), *args)
