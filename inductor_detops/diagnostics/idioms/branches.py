"""Branches on whether anything was found, and on a tensor's value."""

import ast

from .site import GUESSED, Edit, Fix, Site, called, code, counted, subject, transform

_FAIL_ON_EMPTY = {"max", "min", "amax", "amin", "argmax", "argmin", "mean", "median", "topk"}


def empty_check(site: Site) -> Fix | None:
    """``if len(keep) == 0``, ``if x.numel()`` and their kin."""
    if not site.depends_on_data:
        return None
    edits: list[Edit] = []
    for branch in _branches(site):
        for test in branch.test.values if isinstance(branch.test, ast.BoolOp) else [branch.test]:
            empty = _means_empty(test, site)
            if empty is not None:
                text = f"{'not ' * empty}torch.compiler.is_compiling() {'and' if empty else 'or'} {site.source(test)}"
                edits.append((test, text if test is branch.test else f"({text})"))
    if not edits:
        return None
    advice = "Most ops accept empty tensors, so let the compiled code take the general path."
    below = [node for node in ast.walk(site.function) if getattr(node, "lineno", 0) >= site.statement.lineno]
    if risky := sorted({name for node in below if (name := called(node)) in _FAIL_ON_EMPTY}):
        advice += f" Mind that {', '.join(f'{name}()' for name in risky)} below has no answer for an empty tensor."
    else:
        advice += " Check that it gives what you want when nothing is found."
    return Fix("empty check", f"{advice} {GUESSED}", site.rewrite(edits), needs_enable=True)


def branch_on_value(site: Site) -> Fix | None:
    """``if loss > limit: loss = ...``"""
    for branch in _branches(site):
        reads_value = any(called(node) == "item" for node in ast.walk(branch.test))
        on_tensor = site.kind == "Data-dependent branching" and "TensorVariable" in site.context
        if site.depends_on_data and site.holds_break(branch.test) and (on_tensor or reads_value):
            edits = _as_where(branch, site)
            return Fix(
                "branch on a value",
                "Compute both sides and choose with torch.where. "
                "Where they differ in shape or one is costly, use torch.cond.",
                site.rewrite(edits) if edits else None,
            )
    return None


def _branches(site: Site) -> list[ast.If | ast.IfExp]:
    nodes = [site.statement, *site.expressions()]
    return [
        node for node in nodes if isinstance(node, ast.If) or (isinstance(node, ast.IfExp) and site.holds_break(node))
    ]


def _means_empty(test: ast.expr, site: Site) -> bool | None:
    """True if ``test`` holds just for an empty selection, False if just for any other, else None."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            empty = _means_empty(inner, site)
            return None if empty is None else not empty
        case ast.Compare(left=left, ops=[op], comparators=[ast.Constant(value=int(bound))]) if _is_count(left, site):
            if (type(op), bound) in ((ast.Eq, 0), (ast.LtE, 0), (ast.Lt, 1)):
                return True
            if (type(op), bound) in ((ast.NotEq, 0), (ast.Gt, 0), (ast.GtE, 1)):
                return False
            return None
    return False if _is_count(test, site) else None


def _is_count(node: ast.expr, site: Site) -> bool:
    if isinstance(node, ast.Name):
        return counted(site.value_of(node)) is not None
    if called(node) in ("any", "sum"):
        # Only a mask that goes on to select something: `if x.isnan().any()` guards no empty result.
        indices = [other.slice for other in ast.walk(site.function) if isinstance(other, ast.Subscript)]
        return code(subject(node)) in map(code, indices)
    return counted(node) is not None


def _as_where(branch: ast.If | ast.IfExp, site: Site) -> list[Edit]:
    test = transform(branch.test, lambda node: subject(node) if called(node) == "item" else None)
    if not isinstance(test, ast.Compare) and called(test) not in ("any", "all"):
        return []

    def where(yes: ast.expr | None, no: ast.expr | None) -> str | None:
        if yes is None or no is None or not (_may_be_tensor(yes) and _may_be_tensor(no)):
            return None
        return f"torch.where({code(test)}, {code(yes)}, {code(no)})"

    if isinstance(branch, ast.IfExp):
        chosen = where(branch.body, branch.orelse)
        return [(branch, chosen)] if chosen else []
    if site.source(branch).startswith("elif"):
        return []
    following = site.next_statement(branch)
    match branch.body, branch.orelse:
        case [ast.Return(value=yes)], [ast.Return(value=no)] if chosen := where(yes, no):
            return [(branch, f"return {chosen}")]
        case [ast.Return(value=yes)], [] if isinstance(following, ast.Return) and following.value:
            if chosen := where(yes, following.value):
                return [(branch, f"result = {chosen}"), (following, "return result")]
        case [first], [] | [_] if assigned := _assignment(first):
            other = _assignment(branch.orelse[0]) if branch.orelse else (assigned[0], ast.Name(assigned[0]))
            if other and other[0] == assigned[0] and (chosen := where(assigned[1], other[1])):
                return [(branch, f"{assigned[0]} = {chosen}")]
    return []


def _may_be_tensor(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) in (int, float)
    return not isinstance(node, ast.Tuple | ast.List | ast.Dict | ast.JoinedStr)


def _assignment(statement: ast.stmt) -> tuple[str, ast.expr] | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return name, value
        case ast.AugAssign(target=ast.Name(id=name), op=op, value=value):
            return name, ast.BinOp(ast.Name(name), op, value)
    return None
