"""The backend of ``inductor_detops.compile``, and the hook that puts its frames in the package's scope."""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .._compat.dynamo import as_backend, config, convert_frame, eval_frame, is_inductor, set_config, types
from .._core import scope
from .._core.settings import Settings
from ..speculation.history import History
from ..speculation.hooks import guessing
from .changes import CAPTURE, hold_hooks

_WEAK = "invalidate_compile_context_weakrefs"  # Dynamo does that by itself only for the backends that it knows.
_claimed: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclasses.dataclass
class ScopedBackend:
    """Dynamo serves cached code only to a backend that equals the one that compiled it."""

    settings: Settings
    inner: Any
    __name__ = "inductor_detops"

    @classmethod
    def of(cls, settings: Settings, backend: Any, given: dict[str, Any]) -> "ScopedBackend":
        """``given`` holds the other arguments of ``torch.compile``, which keeps one of the options for itself."""
        options = {key: value for key, value in (given.get("options") or {}).items() if key != "guard_filter_fn"}
        backend = "inductor" if backend in (None, "detops") else backend
        return cls(settings, as_backend(backend, given.get("mode"), options, given.get("dynamic")))

    def __post_init__(self) -> None:
        with convert_frame.compile_lock:
            hold_hooks().pop_all()  # For good: the model can be compiled again at any call.
            _watch_frames()

    def __reduce__(self) -> tuple[Any, ...]:
        return ScopedBackend, (self.settings, self.inner)

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any], **_: Any) -> Callable[..., Any]:
        scope.extend_to_backward()
        return self.inner(graph, inputs)

    @property
    def guesses(self) -> bool:
        """Another backend would neither order the checks nor leave the thread's state as it was when one fails."""
        return self.settings.guess_branches and is_inductor(self.inner)

    def reset(self) -> None:
        self.inner.reset()


def claim(model: Any) -> None:
    """Dynamo marks the code of a frame that it gives up, and from then on shows it to no backend. Stock PyTorch may
    give up what we compile, so for the model's own ``forward`` that mark is kept for each scope instead."""
    function = getattr(model, "forward", model)
    for code in (each.__code__ for each in (function, inspect.unwrap(function)) if hasattr(each, "__code__")):
        _claimed.add(code)
        if code in convert_frame.input_codes:
            eval_frame.set_code_exec_strategy(code, types.FrameExecStrategy(*[types.FrameAction.DEFAULT] * 2))


@functools.cache
def _watch_frames() -> None:
    """A backend is called too late for tracing, so the scope is entered where Dynamo is handed a frame."""
    stock = convert_frame.CatchErrorsWrapper.__call__

    def on_frame(converter: Any, frame: Any, cache_entry: Any, state: dict[Any, Any]) -> Any:
        backend = getattr(eval_frame.innermost_backend(converter), "compiler_fn", None)
        settings = backend.settings if isinstance(backend, ScopedBackend) else None
        if given_up := state.get((__name__, settings)):
            return given_up
        with ExitStack() as undo:
            guesses = isinstance(backend, ScopedBackend) and backend.guesses
            undo.enter_context(guessing(state.setdefault((History, settings), History()) if guesses else None))
            if settings:
                undo.enter_context(convert_frame.compile_lock)
                undo.enter_context(scope.entered(settings))
                for name in (*CAPTURE, *[_WEAK] * (getattr(config, _WEAK, False) is None)):
                    undo.callback(set_config(name, True))
            result = stock(converter, frame, cache_entry, state)
        if "_id" in state and frame.f_code in _claimed and result.guarded_code is None and result.apply_to_code:
            result = state[__name__, settings] = dataclasses.replace(result, apply_to_code=False)
        return result

    # Dynamo looks for the caller of a frame beyond those of its own file.
    on_frame.__code__ = on_frame.__code__.replace(co_filename=convert_frame.__file__)
    convert_frame.CatchErrorsWrapper.__call__ = on_frame  # type: ignore[method-assign, assignment]
