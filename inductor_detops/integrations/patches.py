"""Whether a library's code is as it was released: neither patched by the user nor changed by another version."""

import ast
import functools
import hashlib
import inspect
import linecache
import re
import sys
import textwrap
from collections.abc import Collection, Iterator
from pkgutil import resolve_name
from types import CodeType, ModuleType
from typing import Any

from torch.autograd import Function

Slot = tuple[Any, str]  # A module or a class, and a name in it.
_TRUSTED = {"torch", "inductor_detops", *sys.stdlib_module_names}


def fingerprint(*names: str) -> str:
    """A hash of the source of the functions ``module:qualified.name``, apart from docstrings, comments and layout."""
    tree = ast.parse("".join(textwrap.dedent(inspect.getsource(resolve_name(name))) for name in names))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:]
    text = re.sub(r"""[()'"]""", "", ast.unparse(tree))  # Pythons print quotes and brackets differently.
    operators = [type(node).__name__ for node in ast.walk(tree) if isinstance(node, ast.operator | ast.boolop)]
    return hashlib.sha256(f"{text}{operators}".encode()).hexdigest()[:12]


def slot_of(name: str) -> Slot:
    module, _, path = name.partition(":")
    owner, _, last = path.rpartition(".")
    return resolve_name(f"{module}:{owner}"), last


def unwrapped(value: Any) -> Any:
    return inspect.unwrap(getattr(value, "__func__", value))


def _package(value: Any) -> str:
    """Where it was written. ``functools.wraps`` copies ``__module__``, so a function's globals are asked."""
    if inspect.isfunction(value):
        return value.__globals__.get("__name__", "").partition(".")[0]
    return (value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or "").partition(".")[0]


@functools.cache
def _imported(module: ModuleType) -> set[str]:
    """Every word of its import statements, and each ``name as alias`` among them."""
    file = vars(module).get("__file__") or ""
    tree = ast.parse("".join(linecache.getlines(file, vars(module))) if file.endswith(".py") else "")
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    text = " ".join(map(ast.unparse, nodes))
    return {*re.findall(r"\w+", text), *re.findall(r"\w+ as \w+", text)}


def is_stock(slot: Slot, library: str) -> bool:
    """Whether the name still holds what the library put there, under the decorators that its source has."""
    owner, name = slot
    held: Any = getattr(owner, name, None)
    value, is_decorated = getattr(held, "__func__", held), False
    if inspect.ismodule(value):
        return value.__name__.rpartition(".")[2] in _imported(owner)
    bound_to = getattr(held, "__self__", None)
    is_autograd = inspect.isclass(bound_to) and issubclass(bound_to, Function) and _package(bound_to) == library
    if is_autograd and value.__name__ == "apply" and (inspect.isbuiltin(value) or _package(value) == "torch"):
        return True
    imported = _imported(owner) if inspect.ismodule(owner) else set()
    if callable(value) and (home := _package(unwrapped(value))) not in _TRUSTED and {home, name} <= imported:
        library = home  # It may be another library's, which this one has imported.
    while (inspect.isroutine(value) or inspect.isclass(value)) and _may_have_made(value, library):
        if not hasattr(value, "__wrapped__"):
            has_its_name = (
                value.__name__ == name
                or "<locals>" in value.__qualname__
                or value.__module__ == "builtins"
                or f"{value.__name__} as {name}" in imported
            )
            if not (inspect.isfunction(value) and _package(value) == library):
                return has_its_name
            has_its_code = value.__code__.co_filename == value.__globals__.get("__file__")
            return has_its_name and has_its_code and (not is_decorated or inspect.getsource(value).lstrip()[0] == "@")
        is_decorated |= _package(value) not in (library, "inductor_detops", *sys.stdlib_module_names)
        value = inspect.getattr_static(value, "__wrapped__")
    return False


def _may_have_made(value: Any, library: str) -> bool:
    """A decorator may also be from a package that the decorated function's module imports."""
    if _package(value) in (library, *_TRUSTED):
        return True
    inner = unwrapped(value)
    is_the_librarys = inner is not value and inspect.isfunction(inner) and _package(inner) == library
    return is_the_librarys and _package(value) in _imported(sys.modules[inner.__globals__["__name__"]])


def is_overridden(instance: Any, owner: type, name: str) -> bool:
    """By a subclass, or on the instance. Dynamo can trace this."""
    method, own = getattr(instance, name), getattr(owner, name)
    while hasattr(method, "__wrapped__") and hasattr(own, "__wrapped__") and method.__code__ is own.__code__:
        method, own = method.__wrapped__, own.__wrapped__  # Two functions under one decorator share its code.
    # Dynamo in torch 2.16 finds no `__func__` on a module's method.
    return getattr(method, "__code__", method) is not getattr(own, "__code__", own)


def has_hooks(module: Any) -> bool:
    """Whether a call of this ``nn.Module`` does more than its ``forward``. Dynamo can trace this."""
    return bool(module._forward_pre_hooks or module._forward_hooks or module._backward_hooks)


@functools.cache
def _dotted_names(code: CodeType) -> list[str]:
    """Each name that the function's body reads, with the attributes behind it."""
    function: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    nodes = [node for statement in getattr(function, "body", [function]) for node in ast.walk(statement)]
    hints = {part for node in nodes if isinstance(node, ast.AnnAssign) for part in ast.walk(node.annotation)}
    names = (ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute) and node not in hints)
    return [name for name in dict.fromkeys(names) if re.fullmatch(r"[\w.]+", name)]


def reachable(slot: Slot, library: str, keeps: Collection[str], seen: set[Slot]) -> Iterator[Slot]:
    """This slot, and each through which its function calls into the library, directly or not.

    The search stops at what is not stock, and leaves out the names in ``keeps``.
    """
    if slot in seen:
        return
    seen.add(slot)
    yield slot
    function = unwrapped(getattr(*slot, None))
    if not (is_stock(slot, library) and inspect.isfunction(function) and _package(function) == library):
        return
    for dotted in _dotted_names(function.__code__):
        first, *rest = dotted.split(".")
        is_method = first == "self" and inspect.isclass(slot[0])
        if first in function.__code__.co_varnames and not is_method:
            continue
        *path, name = rest if is_method and rest else [first, *rest]
        start = slot[0] if is_method else sys.modules[function.__globals__["__name__"]]
        if path and not is_method and first in _imported(start) and first not in keeps:
            yield from reachable((start, first), library, keeps, seen)  # The module's alias can be rebound too.
        owner = functools.reduce(lambda owner, step: getattr(owner, step, None), path, start)
        is_namespace = inspect.ismodule(owner) or inspect.isclass(owner)
        if dotted not in keeps and is_namespace and _package(owner) == library and callable(getattr(owner, name, None)):
            yield from reachable((owner, name), library, keeps, seen)
