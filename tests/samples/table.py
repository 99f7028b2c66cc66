"""A row of the table, and how a result is held to its reference."""

import importlib
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .draw import Draw

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

# The error of a sum, relative to the largest value, and one unit in the last place for a result that is then narrowed.
_SUM_ERROR = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 1e-5, torch.float16: 1e-5}


@dataclass(frozen=True, repr=False)
class OpInfo:
    name: str
    make_samples: Callable
    #: The op's result, from torchvision's CPU kernels and Python on upcast inputs. Takes the arguments of the schema.
    reference: Callable
    #: Given the first fp32 sample, yields ({argument's index: wrong value}, message regex).
    make_faults: Callable
    #: The indices of the arguments that have a gradient. One may be a list of tensors.
    differentiable: tuple[int, ...] = ()

    def __repr__(self):
        return self.name

    @property
    def op(self):
        namespace, name = self.name.split("::")
        importlib.import_module("torchvision" if namespace == "torchvision" else "inductor_detops.ops")
        return getattr(getattr(torch.ops, namespace), name).default

    def samples(self, dtype=torch.float32):
        """Argument tuples in the schema's order, the same on every call. The first is small and all in ``dtype``."""
        yield from self.make_samples(Draw(zlib.crc32(self.name.encode())), dtype)

    def as_function(self, arguments, call):
        """``call`` on these arguments as a function of the differentiable ones, and leaves to evaluate it at."""
        variables = tree_leaves([arguments[index] for index in self.differentiable])

        def function(*values):
            given = dict(zip(map(id, variables), values, strict=True))
            results = call(*tree_map_only(torch.Tensor, lambda t: given.get(id(t), t), arguments))
            # One output, because gradcheck's fast mode loses count when some do not depend on the inputs.
            return torch.cat([result.flatten() for result in tree_leaves(results) if result.is_floating_point()])

        return function, [variable.clone().requires_grad_() for variable in variables]

    def bad_samples(self):
        """Pairs of arguments with a wrong shape or dtype and a regex for the RuntimeError that they get."""
        good = next(self.samples())
        for changes, message in self.make_faults(*good):
            yield tuple(changes.get(index, argument) for index, argument in enumerate(good)), message


def assert_matches(actual, expected, note=""):
    """Same structure, shapes and dtypes. Integers are equal; floats differ by rounding and are NaN together."""
    if isinstance(expected, (tuple, list)):
        assert isinstance(actual, (tuple, list)) and len(actual) == len(expected), note
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_matches(*pair, f"{note} result {index}")
        return
    rtol = atol = 0
    if expected.is_floating_point():
        largest = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
        rtol, atol = torch.finfo(expected.dtype).eps, _SUM_ERROR[expected.dtype] * largest
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m: f"{note}\n{m}")


def wrong_shape(index, name, tensor, expected):
    """A fault: ``tensor`` as the argument at ``index``, where the shape ``expected`` is due, spelled as in "K,5"."""
    given = ",".join(map(str, tensor.shape))
    return {index: tensor}, re.escape(f"{name} has shape [{given}], but [{expected}] was expected")


def wrong_dtype(index, name, tensor, expected="float16, bfloat16, float32 or float64"):
    return {index: tensor}, re.escape(f"{name} has dtype {tensor.dtype}, but {expected} was expected")


def torchvision_op(name):
    importlib.import_module("torchvision")
    return getattr(torch.ops.torchvision, name).default


def upcast(*tensors):
    """Contiguous, and all in fp32, or in fp64 if any is."""
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return [tensor.to(dtype).contiguous() for tensor in tensors]
