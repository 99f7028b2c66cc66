"""Every change that the package makes to torch and torchvision, in the order in which it makes them."""

from contextlib import ExitStack

import torch

from .._compat.dynamo import UNSET, config, convert_frame, set_config, unload_backend
from .._core import scope
from .._core.errors import UnsupportedEnvironmentError
from .._core.registry import Change, Registry
from .._core.settings import Settings
from ..compile_time.early_builds import early_toolchain
from ..compile_time.fixed_floats import fixed_floats
from ..compile_time.garbage import rare_collections
from ..compile_time.joined_builds import joined_builds
from ..compile_time.probes import lazy_probes
from ..compile_time.progress import progress
from ..compile_time.scalar_loops import scalar_loops
from ..compile_time.strides import quick_strides
from ..convolution.hooks import fast_convolution
from ..integrations import libraries  # noqa: F401 (they register themselves)
from ..integrations.integration import install_pending, stand_ins
from ..integrations.thresholds import varying_thresholds
from ..integrations.torchvision.last_batch import last_batch
from ..lowerings import lower_ops
from ..lowerings.cuda_graphs import cuda_graphs
from ..ops.overriding import deterministic_roi_align, eager_ops, traced_ops
from ..speculation.hooks import speculation
from ..torch_fixes import FIXES
from .cache_key import uncached_fallbacks
from .inductor_hooks import graph_passes
from .onnx_hook import onnx_decompositions
from .stated_cpu import stated_cpu

# Without these, plain torch.compile breaks the graph at every op whose result's size depends on data.
CAPTURE = ("capture_dynamic_output_shape_ops", "capture_scalar_outputs")


def capture_everywhere(registry: Registry) -> None:
    """Dynamo keeps `.item()` and data-dependent sizes in the graph by default, in every model and thread."""
    for name in CAPTURE:
        registry.on_undo(set_config(name, UNSET))  # A value would be this thread's alone, and hide the default.
        registry.set(config._config[name], "default", True)  # type: ignore[attr-defined]
    registry.on_undo(lambda: unload_backend("detops"))  # Naming it enables the package only if Dynamo has to load it.


CHANGES: tuple[Change, ...] = (
    Change(speculation),  # A frame that fails is tried without guesses before it is tried without `CAPTURE`.
    *FIXES,
    *map(Change, (traced_ops, deterministic_roi_align, stand_ins, graph_passes, lower_ops, fast_convolution)),
    Change(uncached_fallbacks),
    *map(Change, (cuda_graphs, onnx_decompositions)),
    *map(Change, (lazy_probes, early_toolchain, joined_builds)),
    Change(stated_cpu),  # It answers before `lazy_probes` does.
    *map(Change, (fixed_floats, scalar_loops, quick_strides, rare_collections, progress)),
    *map(Change, (varying_thresholds, last_batch)),
    Change(eager_ops, scoped=False),
    Change(capture_everywhere, scoped=False),
)
_holders: list[Registry] = []  # The scoped changes, once for each holder.
_enabled = ExitStack()


def _make(*, scoped: bool) -> Registry:
    """Makes all that this torch needs, or none."""
    registry = Registry()
    for change in CHANGES:
        try:
            if change.scoped == scoped and change.needed():
                change.apply(registry)
        except BaseException as error:
            registry.undo()
            if not isinstance(error, AttributeError | LookupError | ImportError):
                raise
            raise UnsupportedEnvironmentError(
                f"inductor_detops needs the change in {change.apply.__module__}, but cannot make it to this build of "
                f"torch ({error!r}). Install a release of torch in the supported range."
            ) from error
    return registry


def hold_hooks() -> ExitStack:
    """Makes the scoped changes, if nobody has yet. They stay until every result of this has been closed."""
    with convert_frame.compile_lock, ExitStack() as held:  # No hook comes or goes while another thread compiles.
        _holders.append(_holders[0] if _holders else _make(scoped=True))
        held.callback(_let_go)
        install_pending()
        return held.pop_all()


def _let_go() -> None:
    with convert_frame.compile_lock:
        registry = _holders.pop()
        if not _holders:
            registry.undo()


def set_for_the_process(settings: Settings | None) -> None:
    with convert_frame.compile_lock:
        _enabled.close()
        torch.compiler.reset()
        if settings:
            with hold_hooks() as held:
                held.callback((registry := _make(scoped=False)).undo)
                registry.set(scope.process, "settings", settings)
                _enabled.enter_context(held.pop_all())
