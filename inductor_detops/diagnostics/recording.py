"""What Dynamo knows while it compiles, as plain data.

Dynamo has no hook for graph breaks. Its logs are text, and ``graph_break_reasons`` misses every frame that is skipped,
so the exceptions behind the breaks are read where Dynamo reports them.
"""

import inspect
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
from torch._dynamo import convert_frame, eval_frame, exc, graph_break_hints, resume_execution, symbolic_convert
from torch._guards import TracingContext

from ..torch_fixes import retry

_RESUME_NAME = re.compile(rf"{resume_execution.TORCH_DYNAMO_RESUME_IN_PREFIX}_(.*)_at_\d+")
_TRACEBACK_LINE = re.compile(r'^\s*File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_FOLLOW_ON_KINDS = ("Attempt to trace generator", "Dynamo recompile limit exceeded")


@dataclass(frozen=True)
class Frame:
    """One level of a stack. ``columns`` tells two calls on a line apart, from Python 3.11."""

    file: str
    line: int
    function: str
    columns: tuple[int | None, int | None] = (None, None)


@dataclass
class BreakEvent:
    """One frame that Dynamo split or gave up. A single cause makes one of these for every frame above it."""

    kind: str
    explanation: str
    context: str
    hints: list[str]
    link: str | None
    stack: list[Frame]  # outermost first: the running frames, then those being traced
    root: Frame  # the function that Dynamo was compiling
    gives_up: bool  # whether the rest of that function runs in eager
    follow_on: bool  # whether Dynamo takes it for the result of an earlier break
    code: CodeType | None = None  # what runs in that function's place
    retry: str | None = None  # what PyTorch failed on, if this is the second try, with data-dependent numbers left out


@dataclass(frozen=True)
class RecompileEvent:
    stack: list[Frame]
    guard: str
    values: dict[str, str] = field(default_factory=dict)  # the function's plain arguments at the time


class Recorder:
    """Collects the breaks and recompilations of everything compiled inside ``recording()``."""

    def __init__(self) -> None:
        self.breaks: list[BreakEvent] = []
        self.recompiles: list[RecompileEvent] = []
        self._messages: dict[str, tuple[str, str, str, list[str]]] = {}
        self._compiling: list[CodeType] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Start from empty caches, and leave none of the watched compilations behind."""
        hooks = (
            (exc, "format_graph_break_message", self._on_message),
            (symbolic_convert.InstructionTranslatorBase, "log_graph_break", self._on_break),
            (convert_frame.ConvertFrameAssert, "__call__", self._on_frame),
            (convert_frame, "get_and_maybe_log_recompilation_reasons", self._on_recompile),
        )
        with ExitStack() as undo:
            torch.compiler.reset()
            undo.callback(torch.compiler.reset)
            for owner, name, hook in hooks:
                undo.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), hook)))
            with quietly():
                yield

    def _on_message(self, original: Callable[..., str], kind: str, context: str, why: str, hints: list[str]) -> str:
        message = original(kind, context, why, hints)
        self._messages[message] = (kind, str(context), why, list(hints))
        return message

    def _on_break(self, original: Callable[..., None], tx: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not exc.logged and self._compiling:
            # Dynamo cannot resume when the exception has passed the instruction that raised it.
            self._record(exc, gives_up=sys._getframe(2).f_code.co_name in ("step", "run"))
        original(tx, code_options, reason, exc)

    def _on_frame(self, original: Callable[..., Any], converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        first, code = len(self.breaks), frame.f_code
        self._compiling.append(code)
        try:
            result = original(converter, frame, *args, **kwargs)
            if result.guarded_code is not None:
                code = result.guarded_code.code
            return result
        except (exc.Unsupported, exc.UserError) as error:
            if not getattr(error, "logged", False):
                self._record(error, gives_up=True)
            raise
        finally:
            self._compiling.pop()
            for event in self.breaks[first:]:
                event.code = event.code or code

    def _on_recompile(self, original: Callable[..., list[str]], entries: Any, frame: Any, *args: Any) -> list[str]:
        reasons = original(entries, frame, *args)
        # Each reason opens with the number of the compilation that it rejects; the latest is the one to explain.
        numbered = [found for reason in reasons if (found := re.match(r"[\d/!]*?(\d+): (.*)", reason))]
        if numbered:
            guard = max(numbered, key=lambda found: int(found[1]))[2]
            plain = {name: repr(v) for name, v in frame.f_locals.items() if isinstance(v, int | float | str | None)}
            self.recompiles.append(RecompileEvent(_with_root(frame.f_code, []), guard, plain))
        return reasons

    def _record(self, error: Any, *, gives_up: bool) -> None:
        traced = getattr(error, "real_stack", None) or TracingContext.extract_stack()
        # A break inside a loop or a context manager is raised again as another, which hides the cause.
        while isinstance(error.__context__, exc.UserError | exc.Unsupported) and _is_wrapper(error):
            error = error.__context__
        message = getattr(error, "msg", str(error))
        known = next((parts for text, parts in self._messages.items() if message.startswith(text)), None)
        kind, context, explanation, hints = known or _from_text(error)
        code = self._compiling[-1]
        frames = [
            Frame(
                f.filename, f.lineno or 0, _function(f.name), (getattr(f, "colno", None), getattr(f, "end_colno", None))
            )
            for f in traced
        ]
        self.breaks.append(
            BreakEvent(
                kind=kind,
                explanation=explanation,
                context=context,
                hints=hints,
                link=exc.get_gbid_documentation_link(kind),
                stack=_with_root(code, frames),
                root=Frame(code.co_filename, code.co_firstlineno, _function(code.co_name)),
                gives_up=gives_up,
                follow_on=_is_follow_on(kind, explanation, hints),
                retry=_failure_in_words(failed) if (failed := retry.failure.get()) else None,
            )
        )


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back the compiler's warnings, which repeat what the report says. A level that the user chose stays."""
    with warnings.catch_warnings(), ExitStack() as undo:
        warnings.filterwarnings("ignore", "`create_unbacked_symint` is deprecated")  # torchvision's, at every nms
        for logger in map(logging.getLogger, ("torch._dynamo", "torch.fx.experimental.symbolic_shapes")):
            if logger.getEffectiveLevel() == logging.WARNING:
                undo.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        yield


def _around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: hook(original, *args, **kwargs)


def _failure_in_words(error: Exception) -> str:
    traced = getattr(error, "real_stack", None) or ()
    lines = [f"line {frame.lineno} of {_function(frame.name)}" for frame in traced] or re.findall(
        r"line \d+, in \w+", str(error).partition("from user code")[2]
    )
    return lines[-1].replace(", in ", " of ") if lines else "a line that it does not name"


def _is_wrapper(error: Any) -> bool:
    return getattr(error, "gb_type", "") in ("graph break in loop", "Graph break under GenericContextWrappingVariable")


def _is_follow_on(kind: str, explanation: str, hints: list[str]) -> bool:
    # An iterator that was made in eager is opaque to the comprehension or continuation that receives it.
    opaque_iterator = kind.startswith("C-implemented special method") and "__next__" in explanation
    return opaque_iterator or kind in _FOLLOW_ON_KINDS or graph_break_hints.CAUSED_BY_EARLIER_GRAPH_BREAK[0] in hints


def _from_text(error: Exception) -> tuple[str, str, str, list[str]]:
    """A ``UserError`` has no parts, only a message."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    guard = next((line for line in lines if "data-dependent expression" in line or "specialized integer" in line), None)
    if guard:
        return "Data-dependent guard", "", guard, []
    return lines[0], "", lines[0], []


def _function(name: str) -> str:
    while resumed := _RESUME_NAME.fullmatch(name):
        name = resumed[1]
    return name


def _with_root(code: CodeType, traced: list[Frame]) -> list[Frame]:
    """The running stack, then ``traced``, or the start of ``code`` when tracing has not begun."""
    running = live_stack()
    if _RESUME_NAME.fullmatch(code.co_name):
        del running[-1:]
    return running + (traced or [Frame(code.co_filename, code.co_firstlineno, _function(code.co_name))])


def live_stack(frame: FrameType | None = None) -> list[Frame]:
    """The frames of the model that are running, outermost first, as they would be without Dynamo."""
    frame = frame or inspect.currentframe()
    stack: list[Frame] = []
    resumed = False
    while frame is not None:
        code = frame.f_code
        if code.co_filename == eval_frame.__file__ and code.co_name == "compile_wrapper":
            break
        if code is convert_frame.CatchErrorsWrapper.__call__.__code__:
            stack.clear()  # everything inside this call is the compiler
        elif not resumed:
            stack.append(Frame(code.co_filename, frame.f_lineno or 0, _function(code.co_name), _columns(frame)))
        # The frame that calls a continuation is the same function, left waiting at its break.
        resumed = _RESUME_NAME.fullmatch(code.co_name) is not None
        frame = frame.f_back
    return stack[::-1]


def _columns(frame: FrameType) -> tuple[int | None, int | None]:
    if sys.version_info < (3, 11):
        return None, None
    return next(islice(frame.f_code.co_positions(), max(frame.f_lasti, 0) // 2, None))[2:]


def node_stack(node: torch.fx.Node) -> list[Frame]:
    """The frames that made a node of the graph being compiled. Dynamo keeps these only as text."""
    found = _TRACEBACK_LINE.findall(node.stack_trace or "")
    return [Frame(file, int(line), _function(name)) for file, line, name in found]
