"""Stand-ins: functions that take the place of a library's function while, and only while, it is being traced.

A stand-in is installed by swapping the *code* of the library's function for a switch between the stand-in and a copy
of the original. The function object stays the same, so every alias of it is covered, even one imported earlier, its
decorators still apply, and a method that a subclass overrides stays the subclass's. ``__wrapped__`` points at the copy,
which is where TorchScript and ``inspect`` then read the source.
"""

import functools
import inspect
import re
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._compat.dynamo import is_tracing_here
from .._core import scope
from .._core.registry import Registry
from .known_code import KnownCode
from .patches import Slot, is_overridden, is_stock, slot_of, unwrapped


@dataclass(frozen=True, kw_only=True)
class StandIn(KnownCode):
    """It steps aside, with a warning, if the user has replaced a function of the library that the target reaches."""

    function: Callable[..., Any]  # It must be right in eager too: Dynamo may give up on a frame.

    @property
    def adapts(self) -> bool:
        return next(iter(inspect.signature(self.function).parameters), None) == "original"

    def survey(self) -> tuple[list[Slot], str | None]:
        return super().survey() if self.fingerprints or not self.adapts else ([], None)


def _switch_code(target: types.FunctionType, switch_name: str) -> types.CodeType:
    """Code with the target's name, place and parameters that passes them all on to the global ``switch_name``."""
    parameters = [p.replace(default=p.empty, annotation=p.empty) for p in inspect.signature(target).parameters.values()]
    passed = ", ".join(f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else str(p) for p in parameters)
    # A function's code must have as many free variables as its closure has cells.
    free = ", ".join(target.__code__.co_freevars)
    body = f"def inner{inspect.Signature(parameters)}:\n  if 0: [{free}]\n  return {switch_name}({passed})"
    code = compile(f"def outer({free}):\n {body}", target.__code__.co_filename, "exec")
    for _ in ("outer", "inner"):
        code = next(constant for constant in code.co_consts if inspect.iscode(constant))
    names = {name: getattr(target.__code__, name) for name in ("co_name", "co_qualname") if hasattr(code, name)}
    return code.replace(co_firstlineno=target.__code__.co_firstlineno, **names)


def _copy(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__"):
        setattr(copy, name, getattr(function, name))
    return copy


def install_stand_in(registry: Registry, stand_in: StandIn) -> bool:
    """False if the target is missing or is the user's own function, which stays as it is."""
    try:
        home = slot_of(stand_in.target)
    except (AttributeError, ImportError):
        home = None, ""
    if not is_stock(home, stand_in.library):
        stand_in.step_aside("it is missing, or has been replaced")
        return False
    target = unwrapped(getattr(*home))
    original, function, adapts = _copy(target), stand_in.function, stand_in.adapts
    watched: list[Slot] = []

    @torch.compiler.assume_constant_result
    def applies() -> bool:
        slots, objection = stand_in.survey()
        # Dynamo cannot look into an autograd function, so a patch of one is noticed at the next compilation.
        watched.extend(s for s in slots[1:] if s not in watched and type(s[0]) is not type(torch.autograd.Function))
        if objection:
            stand_in.step_aside(objection)
        return not objection

    def switch(*args: Any, **kwargs: Any) -> Any:
        if is_tracing_here() and scope.is_active():
            # Dynamo itself does not notice a method that is replaced on its class after compiling.
            usable = getattr(home[0], home[1], None) is not None and applies()
            for owner, name in watched:
                usable = getattr(owner, name, None) is not None and usable  # This guards against a later patch.
                if isinstance(owner, type) and args and isinstance(args[0], owner):
                    usable = usable and not is_overridden(args[0], owner, name)
            if usable:
                return function(original, *args, **kwargs) if adapts else function(*args, **kwargs)
        return original(*args, **kwargs)

    # Dynamo counts recompilations by code object, so the switches must not share one.
    switch.__code__ = switch.__code__.replace(co_name=f"switch_{target.__name__}")
    switch_name = "_detops_" + re.sub(r"\W", "_", stand_in.target)
    registry.set(target.__globals__, switch_name, switch)
    registry.set(target, "__code__", _switch_code(target, switch_name))
    registry.set(target.__dict__, "__wrapped__", original)
    return True
