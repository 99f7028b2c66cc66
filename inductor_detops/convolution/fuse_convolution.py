"""Hands dense CPU convolutions to our kernel, each with the pointwise ops that follow it.

Any run of multiplications and additions by channel (a bias, a frozen or eval-mode batch norm) folds into one scale and
one shift. Those are computed in the graph from the live parameters, so nothing is frozen. A residual and a ReLU may
come next. The run ends at a value that something else reads, so a training graph keeps what its backward needs.
In a backward graph the gradients of such convolutions go to our kernels too.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._compat.inductor import custom_lowering, lowers_ops
from .._compat.shapes import is_known
from .._compat.toolchain import onednn_is_faster, vector_instructions
from .._core.precision import HALF
from .._core.settings import Settings
from ..passes.nodes import CAST, add_call, replace, value_of
from ..passes.pin_strides import pin_strides
from .ops import fused_convolution, weight_gradient

aten = torch.ops.aten
_DTYPES = (torch.float32, *HALF)
_VIEWS = (aten.permute.default, aten.unsqueeze.default)


def fuse_convolution(module: GraphModule, settings: Settings) -> None:
    graph = module.graph
    forward = graph.find_nodes(op="call_function", target=aten.convolution.default)
    backward = graph.find_nodes(op="call_function", target=aten.convolution_backward.default)
    forward = [node for node in forward if supports(settings, node)]
    backward = [node for node in backward if has_kernel(value_of(node.args[0]), settings)]
    if forward or backward:
        pin_strides(module)
    for node in forward:
        input, weight, bias, stride, padding, *_ = node.args
        _replace(node, input, weight, bias, False, stride, padding)
    for node in backward:
        _split_gradients(node, *node.args)


def has_kernel(like: torch.Tensor, settings: Settings) -> bool:
    """Whether our kernel supports convolutions of this device and dtype."""
    return (
        settings.fast_convolution
        and like.is_cpu
        and lowers_ops()
        and not custom_lowering(aten.convolution.default)
        and (like.dtype == torch.float32 or (like.dtype in HALF and not onednn_is_faster(like.dtype)))
        and vector_instructions() is not None
    )


def supports(settings: Settings, convolution: Node) -> bool:
    input, weight, _, *options = convolution.args
    return has_kernel(value_of(input), settings) and _is_supported(input, weight, *options)


def _is_supported(
    input: Any, weight: Any, stride: Any, padding: Any, dilation: Any, transposed: Any, _: Any, groups: Any
) -> bool:
    image, filters = value_of(input), value_of(weight)
    return (
        image.dim() == filters.dim() == 4
        and not transposed
        and groups == 1
        and all(step == 1 for step in dilation)
        and len(stride) == len(padding) == 2
        and all(isinstance(n, int) for n in (*stride, *padding, *filters.shape))
        and filters.numel() > 0
        and not _is_cheaper_elsewhere(image, filters)
    )


def _is_cheaper_elsewhere(image: torch.Tensor, filters: torch.Tensor) -> bool:
    """Packing the weight does not pay for a few pixels, nor gathering short windows for a few filters."""
    pixels = image.shape[0] * image.shape[2] * image.shape[3]
    few_pixels = is_known(pixels > 0) and is_known(pixels < 8)
    return few_pixels or (filters.shape[0] < 8 and filters[0].numel() < 64)


def _split_gradients(
    node: Node, grad: Any, input: Any, weight: Any, _: Any, stride: Any, padding: Any, *rest: Any
) -> None:
    """With stride 1, the gradient of the input is itself a convolution. Otherwise that one stays with oneDNN."""
    if not _is_supported(input, weight, stride, padding, *rest[:-1]):
        return
    window = list(value_of(weight).shape[2:])
    full = [size - 1 - pad for size, pad in zip(window, padding, strict=True)]
    for pick in list(node.users):
        with node.graph.inserting_before(pick):
            if pick.args[1] == 1:
                replace(add_call(pick, weight_gradient, grad, input, window, stride, padding), pick)
            elif pick.args[1] == 2:
                replace(add_call(pick, aten.sum.dim_IntList, grad, [0, 2, 3]), pick)
        if pick.users and list(stride) == [1, 1] and min(full) >= 0:
            _replace(pick, grad, weight, None, True, stride, full)
    node.update_arg(len(node.args) - 1, [rest[-1][0], False, False])
    node.meta["val"] = (node.meta["val"][0], None, None)
    if not node.users:
        node.graph.erase_node(node)


def _only_user(node: Node) -> Node | None:
    """The one node that reads this one, if it keeps the shape and is of a dtype that the kernel writes."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    value = user.meta.get("val")
    fits = isinstance(value, torch.Tensor) and value.dtype in _DTYPES and _same_shape(value, value_of(node).shape)
    return user if fits and not user.kwargs else None


def _same_shape(tensor: torch.Tensor, shape: Any) -> bool:
    return tensor.dim() == len(shape) and all(is_known(a == b) for a, b in zip(tensor.shape, shape, strict=True))


def _other_operand(user: Node, node: Node) -> Node | None:
    if user.target not in (aten.add.Tensor, aten.mul.Tensor, aten.sub.Tensor):
        return None
    first, second = user.args
    other = second if first is node else None if user.target is aten.sub.Tensor else first
    usable = isinstance(other, Node) and other is not node and isinstance(value_of(other), torch.Tensor)
    return other if usable and value_of(other).dtype in _DTYPES else None  # type: ignore[return-value]


def _replace(convolution: Node, input: Any, weight: Any, bias: Any, *options: Any) -> None:
    filters = value_of(convolution).shape[1]
    steps: list[tuple[Any, Node]] = [(aten.add.Tensor, bias)] if bias else []
    chain, residual, relu = [convolution], None, False
    while user := _only_user(chain[-1]):
        other = _other_operand(user, chain[-1])
        is_open = residual is None and not relu
        if user.target is aten.relu.default:
            relu = True
        elif other and is_open and any(_same_shape(value_of(other), s) for s in ((1, filters, 1, 1), (filters, 1, 1))):
            steps.append((user.target, other))
        elif (
            other and is_open and user.target is aten.add.Tensor and _same_shape(value_of(other), value_of(user).shape)
        ):
            residual = other
        elif user.target is not CAST:
            break
        chain.append(user)

    last, graph = chain[-1], convolution.graph
    with graph.inserting_before(last):
        scale, shift = _fold(convolution, steps, filters)
        dtypes = value_of(last).dtype, value_of(convolution).dtype
        operands = _wide_input(input), _wide_weight(weight) or weight
        fused = add_call(convolution, fused_convolution, *operands, *options, *dtypes, scale, shift, residual, relu)
    replace(fused, *reversed(chain))


def _narrows(node: Node) -> bool:
    return node.target is CAST and value_of(node.args[0]).dtype == torch.float32


def _wide_input(input: Any) -> Node:
    """Another convolution's result that is in memory as fp32 anyway is rounded as the kernel reads it."""
    return input.args[0] if _narrows(input) and input.args[0].target is fused_convolution else input


def _wide_weight(weight: Any) -> Node | None:
    """The fp32 weight that autocast narrows, if it does. The kernel rounds it while packing."""
    if weight.target in _VIEWS and (wide := _wide_weight(weight.args[0])):
        return add_call(weight, weight.target, wide, *weight.args[1:])
    return weight.args[0] if _narrows(weight) else None


def _fold(like: Node, steps: list[tuple[Any, Node]], filters: int) -> tuple[Node | None, Node | None]:
    """The scale and shift, in fp32, that do what the steps do one after another."""
    scale = shift = None
    for op, operand in steps:
        operand = add_call(like, aten.reshape.default, operand, [filters])
        if value_of(operand).dtype != torch.float32:
            operand = add_call(like, CAST, operand, torch.float32)
        if op is aten.mul.Tensor:
            scale = add_call(like, op, scale, operand) if scale else operand
            shift = shift and add_call(like, op, shift, operand)
        elif shift:
            shift = add_call(like, op, shift, operand)
        else:
            shift = operand if op is aten.add.Tensor else add_call(like, aten.neg.default, operand)
    return scale, shift
