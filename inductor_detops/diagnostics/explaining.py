"""Run a model in eager and compiled, and gather the report."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from .._compat.diagnostics import copy_containers, uncompiled
from .._compat.pytree import tree_leaves
from .._core.errors import UnsupportedEnvironmentError
from ..activation.compiling import settings_of
from ..activation.switch import enable, is_enabled
from . import cost
from .causes import Cause, describe, find_causes
from .failures import describe_failure, try_export
from .findings import Failure, Forecast, Note, Place, Recompilation, Timing
from .guards import in_words
from .kernels import KernelLog
from .places import own_frame, place_of
from .recording import RecompileEvent, Recorder
from .report import Report
from .state import State
from .watching import Backend, Observer, Run

Located = TypeVar("Located", bound=Place)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compile ``fn(*args, **kwargs)`` and report each graph break with its cause, its cost and its fix.

    The report is about the present state, enabled or not. ``fn`` is called several times; weights, buffers, inputs
    and random generators are put back afterwards. Dynamo's in-memory caches are cleared, so functions compiled earlier
    compile again on their next call. If ``fn`` raises, the report's ``error`` describes that exception.
    """
    return explain_inputs(fn, [args], kwargs=kwargs)


def explain_inputs(
    fn: Callable[..., Any],
    inputs: Iterable[tuple[Any, ...]],
    *,
    kwargs: Mapping[str, Any] | None = None,
    measure: bool = True,
    backward: bool = False,
    export: bool = False,
) -> Report:
    """Like :func:`explain`, for several calls in a row, so that recompilations show.

    Args:
        inputs: a tuple of positional arguments for each call. Times are those of the first.
        kwargs: keyword arguments for every call.
        measure: compile with Inductor and time the result. Without it only Dynamo runs, which is several times
            quicker and finds the breaks, but gives no times and no kernel paths.
        backward: also run a backward pass from the outputs, untimed, so that its kernels are compiled and listed.
        export: also try ``torch.export`` on the first input, and report what stops it.
    """
    inputs = list(inputs)
    if not callable(fn):
        raise TypeError(f"explain: fn must be a function or a module, but it is a {type(fn).__name__}.")
    if not inputs or not all(isinstance(args, tuple) for args in inputs):
        raise TypeError("explain_inputs: inputs must hold a tuple of arguments for each call, as in [(x,), (y,)].")
    subject = Subject(uncompiled(fn), inputs, dict(kwargs or {}))
    try:
        subject.run_eagerly()
    except Exception as error:
        return Report(subject.name, is_enabled(), error=describe_failure("eager", error))
    with state_of(fn):
        return report_on(subject, measure=measure, backward=backward, export=export)


def state_of(fn: Callable[..., Any]) -> AbstractContextManager[object]:
    """A result of ``inductor_detops.compile`` is explained with the package enabled, anything else as things are."""
    return enable(settings) if (settings := settings_of(fn)) else nullcontext()


class Subject:
    """A function, its inputs, and the state to go back to."""

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[tuple[Any, ...]], kwargs: dict[str, Any]) -> None:
        self.fn, self.inputs, self.kwargs = fn, inputs, kwargs
        self.name: str = getattr(fn, "__name__", type(fn).__name__)
        self.state = State()
        self.state.add([inputs, kwargs, fn, getattr(fn, "__dict__", None)])

    def call(self, fn: Callable[..., Any], index: int = 0) -> Any:
        args, kwargs = copy_containers((self.inputs[index], self.kwargs))
        return fn(*args, **kwargs)

    def run_eagerly(self) -> None:
        """Let the model raise its own errors, with no compiler in the traceback."""
        try:
            with self.state.adding_called_modules():
                for index in range(len(self.inputs)):
                    self.call(self.fn, index)
        finally:
            self.state.restore()


@dataclass
class _Trace:
    backend: Backend
    causes: list[Cause] = field(default_factory=list)
    recompilations: list[Recompilation] = field(default_factory=list)
    observer: Observer | None = None
    runs: tuple[Run, Run, Run] | None = None  # the first call, then a typical compiled and a typical eager one
    error: Failure | None = None


def report_on(subject: Subject, *, measure: bool, backward: bool = False, export: bool = False) -> Report:
    log = KernelLog()
    with log.listening():
        trace = _trace(subject, measure=measure, backward=backward)
    enabled = _trace_enabled(subject) if trace.causes and not is_enabled() else None
    enabled_causes = enabled.causes if enabled and not enabled.error else None

    timing: Timing | None = None
    if trace.runs and trace.observer:
        timing = cost.summarise(trace.backend.graphs, *trace.runs, trace.observer.shares)
    breaks = [describe(cause, enabled_causes, cost.eager_seconds(timing, cause)) for cause in trace.causes]
    forecast = None
    if enabled:
        known = {cause.key for cause in trace.causes}
        uncovered = tuple(describe(cause, None, None) for cause in enabled.causes if cause.key not in known)
        forecast = Forecast(len(enabled.backend.graphs), uncovered, enabled.error)

    exported = None
    if export:
        try:
            exported = try_export(subject.fn, *copy_containers((subject.inputs[0], subject.kwargs)))
        finally:
            subject.state.restore()

    calls = trace.observer.calls if trace.observer else {}
    narrow = trace.backend.low_precision + (trace.observer.low_precision if trace.observer else [])
    return Report(
        name=subject.name,
        enabled=is_enabled(),
        graphs=len(trace.backend.graphs),
        breaks=sorted(breaks, key=lambda entry: -(entry.eager_seconds or 0.0)),
        if_enabled=forecast,
        timing=timing,
        recompilations=trace.recompilations,
        ops=list(log.paths(calls)) if measure else [],
        data_dependent_sizes=_each_once([*trace.backend.sizes, *_sizes_at_breaks(trace.causes)]),
        low_precision=_each_once(narrow),
        export=exported,
        error=trace.error,
    )


def _trace(subject: Subject, *, measure: bool, backward: bool = False) -> _Trace:
    trace = _Trace(Backend(inductor=measure))
    recorder = Recorder()
    try:
        with recorder.recording():
            compiled = torch.compile(subject.fn, backend=trace.backend)
            for index in range(len(subject.inputs)):
                seen = len(recorder.recompiles)
                run = trace.backend.clock(functools.partial(subject.call, compiled, index))
                for event in recorder.recompiles[seen:]:
                    trace.recompilations.append(_recompilation(event, index + 1))
                # Later inputs may replace these graphs with more general ones, so the first is studied now.
                if index == 0:
                    _study(subject, trace, compiled, run if measure else None, find_causes(recorder.breaks))
                    if backward:
                        _backward(subject, compiled)
    except Exception as error:
        trace.error = describe_failure("compile", error)
    finally:
        subject.state.restore()
    trace.causes = find_causes(recorder.breaks)
    return trace


def _recompilation(event: RecompileEvent, number: int) -> Recompilation:
    frame, reason = own_frame(event.stack), in_words(event.guard, event.values)
    if frame is not event.stack[-1]:
        reason = f"in {event.stack[-1].function}, {reason}"
    return Recompilation(**vars(place_of(frame)), input=number, reason=reason, guard=event.guard)


def _study(subject: Subject, trace: _Trace, compiled: Any, first: Run | None, causes: list[Cause]) -> None:
    """Repeat the first call. Each starts from the same state, so each takes the same path and nothing recompiles."""
    backend, restore = trace.backend, subject.state.restore
    call = functools.partial(subject.call, compiled)
    # State that cannot be put back, such as a global counter, must not add graphs for every repeat.
    with torch.compiler.set_stance("eager_on_recompile"):
        if first:
            eager = backend.typical(functools.partial(subject.call, subject.fn), restore)
            trace.runs = first, backend.typical(call, restore), eager
        restore()
        trace.observer = Observer(backend, causes)
        with trace.observer.observing():
            backend.clock(call)


def _backward(subject: Subject, compiled: Any) -> None:
    subject.state.restore()
    outputs = [leaf for leaf in tree_leaves(subject.call(compiled)) if torch.is_tensor(leaf) and leaf.requires_grad]
    if outputs:
        torch.autograd.backward([output.sum() for output in outputs])


def _trace_enabled(subject: Subject) -> _Trace | None:
    try:
        with enable():
            return _trace(subject, measure=False)
    except UnsupportedEnvironmentError:
        return None


def _sizes_at_breaks(causes: Sequence[Cause]) -> list[Note]:
    return [
        Note(
            **vars(place_of(cause.frame)),
            reason=f"the size of the result of {cause.first.context.removesuffix('.default')}",
        )
        for cause in causes
        if cause.first.kind == "Dynamic shape operator"
    ]


def _each_once(notes: Iterable[Located]) -> list[Located]:
    return list(dict.fromkeys(notes))
