"""``.item()``, ``.tolist()``, ``float(x)`` and ``int(x)``."""

import ast
from typing import Any

from .site import Edit, Fix, Site, called, code, names, operand, subject

_NEED_NUMBERS = {
    *("range", "split", "chunk", "view", "reshape", "expand", "repeat", "narrow", "topk", "interpolate", "pad"),
    *("zeros", "ones", "empty", "full", "arange", "new_zeros", "new_ones", "new_empty", "new_full"),
    *("int", "float", "str", "round", "format", "len", "sorted", "set", "tuple", "list", "extend"),
}
_CARRIERS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp, ast.Tuple, ast.List, ast.keyword, ast.Starred)


def python_number(site: Site) -> Fix | None:
    reads: list[Any] = [node for node in site.expressions() if _is_read(node, site)]
    if not reads or not site.depends_on_data or site.kind == "Dynamic shape operator":
        return None
    idiom = "tolist" if any(called(read) == "tolist" for read in reads) else "item"
    if any(_needs_number(read, site) for read in reads):
        advice = "Python needs this number further on. Compute it from shapes, or let tensor ops do that work."
        return Fix(idiom, advice)
    outermost = [read for read in reads if not any(parent in reads for parent in site.ancestors(read))]
    edits: list[Edit] = [(read, _as_tensor(read, site)) for read in outermost]
    advice = "Keep the value in a tensor, and convert it outside the compiled function if Python needs it."
    return Fix(idiom, advice, site.rewrite(edits))


def _is_read(node: ast.AST, site: Site) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr="item" | "tolist"), args=[]):
            return True
        case ast.Call(func=ast.Name(id="float" | "int"), args=[argument]) if not isinstance(argument, ast.Constant):
            # Only the break itself shows that the argument is a tensor.
            return site.starts_break(node) or called(argument) == "item"
    return False


def _as_tensor(read: ast.Call, site: Site) -> str:
    value = subject(read)
    tensor = operand(subject(value) if called(value) in ("item", "cpu") else value)
    parent = site.parents[read]
    if called(read) == "tolist" and isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Tuple):
        return f"{tensor}.unbind()"
    return tensor + {"float": ".float()", "int": ".long()"}.get(called(read) or "", "")


def _needs_number(node: ast.AST, site: Site, seen: frozenset[str] = frozenset()) -> bool:
    """Whether the value of ``node`` reaches a place where a tensor would not do."""
    while isinstance(site.parents[node], _CARRIERS):
        node = site.parents[node]
    parent = site.parents[node]
    match parent:
        case ast.Call(func=function) if not _is_read(parent, site):
            return called(parent) in _NEED_NUMBERS or code(function).startswith("math.")
        case ast.Assign(targets=[target]) if isinstance(target, ast.Name | ast.Tuple):
            fresh = names(target) - seen
            uses = [use for use in site.after(parent) if isinstance(use, ast.Name) and use.id in fresh]
            return any(_needs_number(use, site, seen | fresh) for use in uses if isinstance(use.ctx, ast.Load))
        case ast.IfExp(test=test):
            return node is test
    return isinstance(parent, ast.Slice | ast.If | ast.While | ast.FormattedValue | ast.For | ast.comprehension)
