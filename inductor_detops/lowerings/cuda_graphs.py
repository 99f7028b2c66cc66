"""Keeps out of a CUDA graph what cannot be replayed: a fallback that waits, and all that is sized by a count."""

from typing import Any

from .._compat.inductor import Scheduler, V, config, ir, symbols_used_by
from .._compat.pytree import tree_leaves
from .._core.registry import Registry
from ..ops.selection import GPU_TYPES

_WAITS = "detops_waits"


def mark_as_waiting() -> None:
    """The node that is being lowered. A tag on its op would exclude our Triton kernels of that op as well."""
    V.graph.current_node.meta[_WAITS] = True
    if not config.graph_partition:
        V.graph.disable_cudagraphs_reason = f"{V.graph.current_node.target} falls back to code that waits for the GPU"


def cuda_graphs(registry: Registry) -> None:
    """A fallback that waits for the GPU, and a kernel whose size was read from it, stay outside CUDA graphs."""
    registry.wrap(Scheduler, "should_partition", _should_partition)


def _reads_a_gpu(kernel: Any) -> bool:
    devices = (each.get_device() for each in tree_leaves(kernel.inputs) if isinstance(each, ir.IRNode))
    return any(device and device.type in GPU_TYPES for device in devices)


def _counts(scheduler: Any) -> set[Any]:
    """The sizes that come from a GPU's data. Those of resized images come from the host, and repeat."""
    if "detops_counts" not in vars(scheduler):
        sources = [each for each in V.graph.operations if isinstance(each, ir.ExternKernel) and _reads_a_gpu(each)]
        scheduler.detops_counts = {symbol for each in sources for symbol in each.get_unbacked_symbol_defs()}
    return scheduler.detops_counts


def _should_partition(stock: Any, scheduler: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
    if reason := stock(scheduler, node, *args, **kwargs):
        return reason
    if getattr(getattr(node.node, "fx_node", None), "meta", {}).get(_WAITS):
        return "a fallback that waits for the GPU"
    read = filter(None, (V.graph.try_get_buffer(dependency.name) for dependency in node.read_writes.reads))
    layouts = [each.get_layout() for each in read if each.has_tensor_output()]
    if _counts(scheduler) & set(symbols_used_by(node)).union(*(each.get_free_symbol_uses() for each in layouts)):
        return "its size is a count, and each count would record another graph"
    return None
