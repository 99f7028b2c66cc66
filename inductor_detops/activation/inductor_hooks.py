"""The order of the graph passes, and their way into Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from .._compat.inductor import CustomGraphModulePass, codegen, compile_fx
from .._core import scope
from .._core.registry import Registry
from .._core.settings import Settings
from ..convolution.as_convolution import as_convolution
from ..convolution.dense_heads import dense_heads
from ..convolution.fuse_convolution import fuse_convolution
from ..gpu.results import one_round
from ..ops.selection import GPU_TYPES
from ..padding.on_gpu import pad_on_gpu
from ..passes.exit_early import exit_early
from ..passes.expand_on_gpu import expand_on_gpu
from ..passes.fuse_attention import fuse_attention
from ..passes.insert_casts import insert_casts
from ..passes.own_rotated_iou import own_rotated_iou
from ..passes.remove_casts import remove_casts
from ..passes.select_channel import select_channel
from ..passes.store_masks import store_masks
from ..passes.try_kernels import try_kernels
from .cache_key import cache_key
from .foreseen_builds import foresee_builds

# On Dynamo's or export's graph, before autograd: what these add is differentiated too.
PRE_GRAD = (foresee_builds, fuse_attention, insert_casts)
# On each forward and backward graph of ATen ops, just before it is lowered.
POST_GRAD = (
    own_rotated_iou,
    remove_casts,
    expand_on_gpu,
    exit_early,
    select_channel,
    pad_on_gpu,
    store_masks,
    dense_heads,
    as_convolution,
    fuse_convolution,
    try_kernels,
)


def run_passes(passes: Sequence[Callable[..., None]], settings: Settings, module: GraphModule) -> None:
    """Includes the subgraphs that control flow and export's autocast regions are kept in."""
    with one_round():
        for part in module.modules():
            if isinstance(part, GraphModule):
                for run in passes:
                    run(part, settings)
                part.recompile()


def graph_passes(registry: Registry) -> None:
    """Inductor runs our graph passes beside the user's own, and its cache key covers our sources and settings."""
    # Not through the config's slots for passes: those are per thread, and a user's `options=` replace them.
    registry.wrap(compile_fx, "pre_grad_passes", _pre_grad_passes)
    codegen.init_backend_registration()  # It resets the table when it first runs.
    for device in ("cpu", *GPU_TYPES):
        registry.set(codegen.custom_backend_passes, device, _BackendPass(codegen.custom_backend_passes.get(device)))


def _pre_grad_passes(stock: Any, module: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
    run_passes(PRE_GRAD, scope.current(), module)
    return stock(module, *args, **kwargs)


class _BackendPass(CustomGraphModulePass):
    """Its ``uuid`` enters the cache key of every graph, on any device. Lowerings have no other way in."""

    def __init__(self, earlier: CustomGraphModulePass | None) -> None:
        self.earlier = earlier

    def __call__(self, gm: GraphModule) -> None:
        if self.earlier:
            self.earlier(gm)
        if settings := scope.current():
            run_passes(POST_GRAD, settings, gm)

    def uuid(self) -> Any:
        earlier, settings = self.earlier and self.earlier.uuid(), scope.current()
        return f"{cache_key(settings)} {earlier!r}" if settings else earlier
