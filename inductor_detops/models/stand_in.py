"""Stand-ins: functions that take the place of a torchvision function while, and only while, it is being traced.

A stand-in is installed by swapping the *code* of torchvision's function for a switch between the stand-in and a copy
of the original. The function object stays the same, so every alias of it is covered, even one imported before
``enable()``, and a method that a subclass overrides stays the subclass's. ``__wrapped__`` points at the copy, which is
where TorchScript and ``inspect`` then read the source.
"""

import ast
import hashlib
import inspect
import re
import textwrap
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from .._compat.dynamo import is_same_function, is_tracing_here
from ..registry import Registry


@dataclass(frozen=True)
class StandIn:
    """
    Attributes:
        target: The function to stand in for, as ``module:qualified.name`` below ``torchvision``.
        function: Takes the target's arguments, after the original function if its first parameter is ``original``.
            It must be right in eager too: Dynamo may give up on a frame.
        fingerprint: Of the torchvision code whose logic ``function`` repeats or relies on. None for a stand-in that
            only adapts arguments, and so suits any version.
        helpers: The names, in the target's module, of the functions that this code includes besides the target.
    """

    target: str
    function: Callable[..., Any]
    fingerprint: str | None = None
    helpers: tuple[str, ...] = ()


def resolve(name: str) -> Any:
    return resolve_name(f"torchvision.{name}")


def installed_fingerprint(stand_in: StandIn) -> str:
    """A hash of the source that ignores docstrings, comments and layout, and is the same on every Python."""
    module = stand_in.target.partition(":")[0]
    names = [stand_in.target, *(f"{module}:{helper}" for helper in stand_in.helpers)]
    tree = ast.parse("".join(textwrap.dedent(inspect.getsource(resolve(name))) for name in names))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:]
    text = re.sub(r"""[()'"]""", "", ast.unparse(tree))  # Pythons print quotes and brackets differently.
    operators = [type(node).__name__ for node in ast.walk(tree) if isinstance(node, ast.operator | ast.boolop)]
    return hashlib.sha256(f"{text}{operators}".encode()).hexdigest()[:12]


def _fits(stand_in: StandIn) -> bool:
    try:
        target = resolve(stand_in.target)
        # A function that someone else has put in the target's place is theirs, and stays as it is.
        is_stock = isinstance(target, types.FunctionType) and not target.__closure__
        is_stock = is_stock and target.__globals__["__name__"].startswith("torchvision.")
        return is_stock and stand_in.fingerprint in (None, stand_in.fingerprint and installed_fingerprint(stand_in))
    except (AttributeError, ImportError, OSError, TypeError, SyntaxError):
        return False


def _switch_code(target: types.FunctionType, switch_name: str) -> types.CodeType:
    """Code with the target's name, place and parameters that passes them all on to the global ``switch_name``."""
    parameters = [p.replace(default=p.empty, annotation=p.empty) for p in inspect.signature(target).parameters.values()]
    passed = ", ".join(f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else str(p) for p in parameters)
    source = f"def {target.__name__}{inspect.Signature(parameters)}: return {switch_name}({passed})"
    code = next(c for c in compile(source, target.__code__.co_filename, "exec").co_consts if inspect.iscode(c))
    return code.replace(co_firstlineno=target.__code__.co_firstlineno)


def _copy(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    for name in ("__kwdefaults__", "__annotations__", "__qualname__", "__module__", "__doc__"):
        setattr(copy, name, getattr(function, name))
    return copy


def install_stand_in(registry: Registry, stand_in: StandIn) -> None:
    if not _fits(stand_in):
        warnings.warn(
            f"inductor_detops leaves torchvision.{stand_in.target} alone: the installed code is not what its stand-in "
            "was written for. Results stay right, but the graph may break there.",
            stacklevel=2,
        )
        return
    target = resolve(stand_in.target)
    original, function = _copy(target), stand_in.function
    adapts = function.__code__.co_varnames[0] == "original"

    module = target.__globals__["__name__"].removeprefix("torchvision.")
    places = [name.rpartition(".") for name in stand_in.helpers]
    helpers = [(resolve(f"{module}:{owner}"), name) for owner, _, name in places]
    expected = [(owner, name, getattr(owner, name)) for owner, name in helpers]

    def switch(*args: Any, **kwargs: Any) -> Any:
        # A helper that the user has replaced since has to keep its effect.
        if not is_tracing_here() or not all([is_same_function(getattr(o, name), stock) for o, name, stock in expected]):  # noqa: C419
            return original(*args, **kwargs)
        return function(original, *args, **kwargs) if adapts else function(*args, **kwargs)

    # Dynamo counts recompilations by code object, so the switches must not share one.
    switch.__code__ = switch.__code__.replace(co_name=f"switch_{target.__name__}")
    switch_name = "_detops_" + re.sub(r"\W", "_", target.__qualname__)
    registry.set_item(target.__globals__, switch_name, switch)
    registry.set_attr(target, "__code__", _switch_code(target, switch_name))
    registry.set_item(target.__dict__, "__wrapped__", original)
