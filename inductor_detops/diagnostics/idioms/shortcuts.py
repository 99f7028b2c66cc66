"""Branches that only save work: the step that they guard changes nothing when it is not needed."""

import ast

from .site import GUESSED, Fix, Site, called, code, counted, subject


def needless_filter(site: Site) -> Fix | None:
    """``if not valid.all(): boxes = boxes[valid]``"""
    match site.statement:
        case ast.If(test=ast.UnaryOp(op=ast.Not(), operand=test)) if called(test) == "all" and site.depends_on_data:
            mask = code(subject(test))
            advice = "Selecting with a mask that is all true changes nothing, so let the compiled code always select."
            if not all(index is not None and code(index) == mask for index in _indices(site.statement)):
                advice = (
                    "If this only drops rows, select with the mask unconditionally. If it raises, state it with "
                    f"torch._check((~{mask}).sum().item() == 0)."
                )
                return Fix("filter check", f"{advice} {GUESSED}", needs_enable=True)
            return _always(site, site.statement, "filter check", advice)
    return None


def count_limit(site: Site) -> Fix | None:
    """``if len(keep) > top_k: keep = keep[:top_k]``"""
    match site.statement:
        case ast.If(test=ast.Compare(left=left, ops=[op], comparators=[right])) if site.depends_on_data:
            count, limit = (left, right) if isinstance(op, ast.Gt | ast.GtE) else (right, left)
            rows = counted(site.value_of(count))
            if rows is None or not isinstance(op, ast.Gt | ast.GtE | ast.Lt | ast.LtE):
                return None
            only_slices = all(index and code(index) == f":{code(limit)}" for index in _indices(site.statement))
            if only_slices and f"{code(rows)}[:{code(limit)}]" in map(code, ast.walk(site.statement)):
                advice = "A slice beyond the end changes nothing, so let the compiled code always slice."
                return _always(site, site.statement, "count limit", advice)
            advice = (
                "Let the compiled code always take this step, with slices or torch.sym_min(count, limit) in place of "
                "the limit. Mind that a sort then reorders short results too."
            )
            return Fix("count limit", f"{advice} {GUESSED}", needs_enable=True)
    return None


def _indices(branch: ast.If) -> list[ast.expr | None]:
    """The index of each ``x = x[index]`` that the branch holds, and None for anything else in it."""
    found: list[ast.expr | None] = [None] * len(branch.orelse)
    for statement in branch.body:
        if not isinstance(statement, ast.Assign):
            return [None]
        sides = (
            side.elts if isinstance(side, ast.Tuple) else [side] for side in (statement.targets[0], statement.value)
        )
        for target, value in zip(*sides, strict=False):
            found.append(
                value.slice if isinstance(value, ast.Subscript) and code(value.value) == code(target) else None
            )
    return found


def _always(site: Site, branch: ast.If, idiom: str, advice: str) -> Fix:
    edit = branch.test, f"torch.compiler.is_compiling() or {site.source(branch.test)}"
    return Fix(idiom, f"{advice} {GUESSED}", site.rewrite([edit]), needs_enable=True)
