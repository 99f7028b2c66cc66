"""Graph passes, one a file, and the order in which they run."""

from collections.abc import Callable, Sequence
from functools import partial

from torch.fx import GraphModule

from .._compat import freezing
from .._compat.inductor import add_post_grad_passes, add_pre_grad_passes
from ..cache_key import cache_key
from ..registry import Registry
from ..settings import Settings
from .as_convolution import as_convolution
from .exit_early import exit_early
from .expand_pyramid import expand_pyramid
from .fuse_convolution import fuse_convolution, takes
from .insert_casts import insert_casts
from .remove_casts import remove_casts
from .select_channel import select_channel

Pass = Callable[[GraphModule, Settings], None]

# On Dynamo's or export's graph, before autograd: what these add is differentiated too.
PRE_GRAD: Sequence[Pass] = (insert_casts,)
# On each forward and backward graph of ATen ops, just before it is lowered.
POST_GRAD: Sequence[Pass] = (remove_casts, expand_pyramid, exit_early, select_channel, as_convolution, fuse_convolution)


def run_passes(passes: Sequence[Pass], settings: Settings, module: GraphModule) -> None:
    """Includes the subgraphs that control flow and export's autocast regions are kept in."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            for run in passes:
                run(part, settings)
            part.recompile()


def install(registry: Registry, settings: Settings) -> None:
    add_pre_grad_passes(registry, partial(run_passes, PRE_GRAD, settings))
    freezing.install(registry, keep_unpacked=partial(takes, settings))
    add_post_grad_passes(
        registry, ("cpu", "cuda", "xpu"), partial(run_passes, POST_GRAD, settings), partial(cache_key, settings)
    )
