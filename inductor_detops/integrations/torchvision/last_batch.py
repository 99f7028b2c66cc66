"""A shorter list of images runs in the graph of a longer one, filled up with its last image.

Nobody may notice the repeats. So a list is filled only if the longer one ran as a single graph with no side effects, in
which all that is not torch's or torchvision's own code treats each image alone.
"""

import contextlib
import functools
import logging
import re
import sysconfig
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from ..._compat import tracer
from ..._compat.dynamo import eval_frame
from ..._core.registry import Registry
from ...compile_time.fixed_floats import holds_a_detector

log = logging.getLogger(__name__)
MOST_IN_A_ROW = 3  # A length that goes on coming is worth a graph of its own.
_FAMILIES = (GeneralizedRCNN, RetinaNet, FCOS, SSD)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LIBRARIES = tuple(
    f"{Path(file).parent}/" for file in (torch.__file__, torchvision.__file__, Path(__file__).parents[1])
)
# None of these moves the batch from the first axis.
_ALONE = re.compile(
    r"i?(add|sub|mul|truediv)|div|neg|clamp|clone|contiguous|float|to|size|sym_\w+|floordiv|mod|item|interpolate|pad"
    r"|relu6?|leaky_relu|silu|gelu|mish|sigmoid|tanh|hard(swish|sigmoid)|conv2d|(adaptive_)?(max|avg)_pool2d"
)
_COUNTING = {"len", "shape", "size", "numel", "nelement"}  # What these read of a fixed size leaves no node.


class _Noticed(Exception):
    """A graph that must not see repeats was about to run on them."""


@dataclass
class _Call:
    is_filled: bool
    objections: list[str | None] = field(default_factory=list)  # For each graph that it came to.


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


def last_batch(registry: Registry) -> None:
    """A torchvision detector runs [a last, smaller batch](batches.md#compiled) in the graph that it has."""
    registry.wrap(eval_frame.OptimizedModule, "_initialize", _with_filling)
    registry.wrap(tracer.OutputGraph, "call_user_compiler", _reporting)


def _with_filling(stock: Callable[[Any], None], compiled: Any) -> None:
    stock(compiled)
    model, forward = compiled._orig_mod, compiled.forward
    if not isinstance(model, _FAMILIES):
        return
    lengths = _Lengths(model)

    @functools.wraps(forward)
    def filling(*args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == 1 and not kwargs and isinstance(args[0], list | tuple | Tensor)
        if torch.compiler.is_compiling() or model.training or not is_plain:
            return forward(*args, **kwargs)
        return lengths.call(forward, args[0])

    compiled.forward = filling


class _Lengths:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.in_a_row = model, 0
        self.objections: dict[int, str | None] = {}  # For each length that has a graph.

    def call(self, forward: Callable[..., Any], images: Any) -> Any:
        count = len(images)
        length = self._length_for(count) if count and count not in self.objections else count
        self.in_a_row = self.in_a_row + 1 if length > count else 0
        if length > count:
            results = self._run(forward, _filled(images, length), _Call(is_filled=True))
            if not self.objections[length]:  # The model may have changed since that length last ran.
                return results[:count]
        return self._run(forward, images, _Call(is_filled=False))

    def _run(self, forward: Callable[..., Any], images: Any, call: _Call) -> Any:
        results, token = None, _call.set(call)
        try:
            with contextlib.suppress(_Noticed):
                results = forward(images)
        finally:
            _call.reset(token)
        objection = call.objections[0] if len(call.objections) == 1 else "the model is not one graph"
        if not objection and not (type(results) is list and len(results) == len(images)):
            objection = "the model does not return a list with an entry for each image"
        self.objections = self.objections | {len(images): objection}
        return results

    def _length_for(self, count: int) -> int:
        longer = min((length for length in self.objections if length > count), default=count)
        if longer == count or self.in_a_row >= MOST_IN_A_ROW:
            return count
        if objection := self.objections[longer] or _would_notice(self.model):
            log.info("%d images get a graph of their own beside that for %d, since %s.", count, longer, objection)
            return count
        return longer


def _filled(images: Any, length: int) -> Any:
    last, more = images[-1], length - len(images)
    if isinstance(images, Tensor):
        return torch.cat([images, *[images[-1:]] * more])
    if not isinstance(last, Tensor):
        return images
    # Dynamo's guards tell a view from a tensor of its own, and either from one that is listed twice.
    is_view = type(last) is Tensor and tracer.is_view(last)
    return type(images)([*images, *(last.view_as(last) if is_view else last.clone() for _ in range(more))])


def _would_notice(model: nn.Module) -> str | None:
    code = getattr(model.forward, "__code__", None)
    if not code or not code.co_filename.startswith(_LIBRARIES):
        return "the model has a forward of its own"
    for name, part in model.named_modules(prefix="model"):
        if tracer.has_forward_hooks(part):
            return f"{name} has a hook"
        if part.training or (isinstance(part, _BATCH_NORMS) and part.running_mean is None):
            return f"{name} is in training mode, or normalises by the batch"
    return None


def _reporting(stock: Callable[..., Any], output: Any, module: GraphModule, inputs: list[Any]) -> Any:
    if _call.get() is None or not holds_a_detector(output):
        return stock(output, module, inputs)
    doubts = (*map(_may_mix, module.graph.nodes), *map(_may_count, output.tracing_context.traced_code))
    objection = tracer.python_effect(output) or next(filter(None, doubts), None)
    compiled = stock(output, module, inputs)

    def reported(*args: Any) -> Any:
        if call := _call.get():
            call.objections.append(objection)
            if call.is_filled and objection:
                raise _Noticed
        return compiled(*args)

    return reported


def _may_count(code: CodeType) -> str | None:
    if code.co_filename.startswith(_LIBRARIES) or _COUNTING.isdisjoint(code.co_names):
        return None
    is_pythons = (
        Path(code.co_filename).is_relative_to(sysconfig.get_path("stdlib")) and "-packages" not in code.co_filename
    )
    return None if is_pythons else f"{code.co_name} in {code.co_filename} might count the images"


def _may_mix(node: Node) -> str | None:
    files = re.findall(r'File "(.+)", line \d+', node.meta.get("stack_trace") or "")
    if not node.op.startswith("call_") or not files or files[-1].startswith(_LIBRARIES):
        return None
    name = getattr(node.target, "__name__", str(node.target))
    if name in ("cat", "concat", "chunk", "split"):
        dim = node.kwargs.get("dim", node.args[-1] if len(node.args) == 2 + (name in ("chunk", "split")) else 0)
        is_alone = dim in (1, 2, 3, -1, -2)
    elif name == "getitem":
        is_alone = not isinstance(node.all_input_nodes[0].meta.get("example_value"), Tensor)
    else:
        writes_to_state = name.startswith("i") and getattr(node.args[0], "op", None) in ("placeholder", "get_attr")
        is_alone = bool(_ALONE.fullmatch(name)) and not writes_to_state
    return None if is_alone else f"{name} in {files[-1]} might mix the images"
