"""A Python loop over detections."""

import ast
from typing import Any

from .site import Edit, Fix, Site, called, code, counted, inline, names, operand, parse, subject, transform

_ADVICE = "The number of detections depends on data, so the loop cannot be unrolled. Compute all rows at once"


def loop_over_detections(site: Site) -> Fix | None:
    if not site.depends_on_data:
        return None
    for loop in [site.statement, *site.expressions()]:
        if isinstance(loop, ast.For) and _breaks_on_header(site, loop, loop.iter):
            edits = _statement_edits(site, loop)
        elif isinstance(loop, ast.ListComp) and _breaks_on_header(site, loop, loop.generators[0].iter):
            edits = _comprehension_edits(site, loop)
        else:
            continue
        if edits:
            return Fix("loop over detections", f"{_ADVICE}.", site.rewrite(edits), needs_enable=True)
        return Fix("loop over detections", f"{_ADVICE}, with indexing such as boxes[:, 2] or with torch.vmap.")
    return None


def _breaks_on_header(site: Site, loop: ast.For | ast.ListComp, rows: ast.expr) -> bool:
    if isinstance(rows, ast.Call) and called(rows) == "range" and counted(rows.args[-1]) is None:
        return False
    return site.starts_break(loop) or site.holds_break(rows)


def _statement_edits(site: Site, loop: ast.For) -> list[Edit]:
    body, temporaries = inline(loop.body)
    later = site.after(loop)
    loads = {node.id for node in later if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    if loop.orelse or loads & (temporaries | names(loop.target)):
        return []
    match body:
        case [ast.Expr(ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="append"), args=[row]))]:
            uses = [node for node in later if isinstance(node, ast.Name) and node.id == name]
            stacks = [site.parents[use] for use in uses if isinstance(use.ctx, ast.Load)]
            mapped = _vmap(loop.target, loop.iter, row)
            if mapped and name not in names(row) and len(stacks) == 1 and _is_stack(stacks[0]):
                return [(loop, f"{name} = {mapped}"), (stacks[0], name)]
        case [
            ast.AugAssign(target=ast.Name(id=name), op=ast.Add(), value=row)
            | ast.Assign(targets=[ast.Name(id=name)], value=ast.BinOp(op=ast.Add(), right=row)) as statement
        ] if isinstance(statement, ast.AugAssign) or code(statement).startswith(f"{name} = {name} + "):
            mapped = _vmap(loop.target, loop.iter, row)
            if mapped and name not in names(row):
                return [(loop, f"{name} = {name} + {mapped}.sum(0)")]
    return []


def _comprehension_edits(site: Site, loop: ast.ListComp) -> list[Edit]:
    clause, stack = loop.generators[0], site.parents[loop]
    if len(loop.generators) > 1 or clause.ifs or not _is_stack(stack):
        return []
    mapped = _vmap(clause.target, clause.iter, loop.elt)
    return [(stack, mapped)] if mapped else []


def _is_stack(node: Any) -> bool:
    if called(node) not in ("stack", "tensor"):
        return False
    return all(code(extra) in ("0", "dim=0") for extra in [*node.args[1:], *node.keywords])


def _vmap(target: ast.expr, rows: ast.expr, row: ast.expr) -> str | None:
    """``row``, for each ``target`` in ``rows``, as one call of ``torch.vmap``."""
    row = transform(row, lambda node: subject(node) if called(node) == "item" else None)
    if any(isinstance(node, ast.IfExp | ast.BoolOp) or called(node) in ("int", "float") for node in ast.walk(row)):
        return None
    rows = subject(rows) if called(rows) == "tolist" else rows
    inputs: dict[str, str] = {}
    match target, rows:
        case ast.Tuple(elts=parts), ast.Call(func=ast.Name(id="zip"), args=tensors) if len(parts) == len(tensors):
            inputs = {code(part): code(tensor) for part, tensor in zip(parts, tensors, strict=True)}
        case ast.Name(id=index), _:
            by_position = isinstance(rows, ast.Call) and called(rows) == "range"

            def lift(node: ast.AST) -> ast.AST | None:
                """Turn ``boxes[i]`` into a parameter of its own."""
                if not (isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)):
                    return None
                first, *rest = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
                if code(first) != index:
                    return None
                name = f"{node.value.id}_{index}"
                inputs[name] = node.value.id if by_position else f"{node.value.id}[{code(rows)}]"
                return parse(f"{name}[{', '.join(map(code, rest))}]" if rest else name)

            row = transform(row, lift)
            if isinstance(rows, ast.Call) and by_position and (index in names(row) or len(rows.args) > 1):
                return None
            if index in names(row):
                inputs[index] = operand(rows)
    if not inputs or not all(name.isidentifier() for name in inputs):
        return None
    return f"torch.vmap(lambda {', '.join(inputs)}: {code(row)})({', '.join(inputs.values())})"
