"""Suppression written as a Python loop: over boxes, or over classes."""

import ast
import re
from typing import Any

from .site import Edit, Fix, Site, called, code, inline, names, operand, parse, subject, transform

_OVERLAP = re.compile(r"(\b|_)(iou|ious|ovr|overlaps?|inter|intersection)(\b|_)", re.IGNORECASE)
_REDUCTIONS = {"sum": "sum", "mean": "mean", "prod": "prod", "max": "amax", "min": "amin"}


def hand_written_nms(site: Site) -> Fix | None:
    """A loop that walks sorted scores, keeps a box, and drops those that overlap it."""
    for loop in site.loops():
        before: list[Any] = [
            node for node in ast.walk(site.function) if isinstance(node, ast.Assign) and node.lineno < loop.lineno
        ]
        sorts = [
            call
            for assignment in before
            for call in ast.walk(assignment.value)
            if called(call) in ("argsort", "sort") and names(assignment.targets[0]) & names(loop)
        ]
        tests = [
            node
            for node in ast.walk(loop)
            if isinstance(node, ast.Compare) and _OVERLAP.search(code(node.left)) and _is_order(node.ops[0])
        ]
        if sorts and tests:
            edits = _nms_edits(site, loop, subject(sorts[-1]), tests[-1].comparators[0])
            advice = "This loop is non-maximum suppression, which torchvision.ops.nms does as one op."
            if isinstance(tests[-1].ops[0], ast.Lt | ast.GtE):
                advice += " Unlike the loop, it keeps a box whose IoU equals the threshold."
            return Fix("hand-written NMS", advice, site.rewrite(edits) if edits else None, needs_enable=True)
    return None


def _is_order(op: ast.cmpop) -> bool:
    return isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE)


def _nms_edits(site: Site, loop: ast.For | ast.While, scores: ast.expr, threshold: ast.expr) -> list[Edit]:
    lists = {code(subject(node)) for node in ast.walk(loop) if called(node) == "append"}
    boxes = _boxes(site, loop)
    if len(lists) != 1 or boxes is None or any(called(node) == "numpy" for node in ast.walk(site.function)):
        return []
    if isinstance(scores, ast.UnaryOp):
        scores = scores.operand
    if re.search(r"\w\]? - \w+(\[[^]]*\])? \+ 1\b", code(site.function)):
        # Sides measured as x2 - x1 + 1 are those of a box one pixel larger.
        boxes = f"{boxes} + {boxes}.new_tensor([0, 0, 1, 1])"
    (keep,) = lists
    edits: list[Edit] = [(loop, f"{keep} = torchvision.ops.nms({boxes}, {code(scores)}, {code(threshold)})")]
    for node in site.after(loop):
        if called(node) in ("tensor", "as_tensor", "LongTensor", "stack") and [*map(code, node.args[:1])] == [keep]:
            edits.append((node, keep))
    return edits


def _boxes(site: Site, loop: ast.For | ast.While) -> str | None:
    """The tensor that the loop hands to an IoU function, or whose first column it takes."""
    for node in [*ast.walk(loop), *ast.walk(site.function)]:
        match node:
            case ast.Call(args=[_, ast.Subscript(value=ast.Name(id=name))]) if "iou" in (called(node) or "").lower():
                return name
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Tuple(elts=[_, ast.Constant(value=0)])):
                return f"{name}[:, :4]"
            case ast.Assign(targets=[ast.Tuple(elts=[_, _, _, _])], value=value) if called(value) == "unbind":
                return operand(subject(value))
    return None


def loop_over_classes(site: Site) -> Fix | None:
    """``for label in labels.unique()``"""
    if not site.depends_on_data:
        return None
    for loop in site.loops():
        if not isinstance(loop, ast.For) or (labels := _unique_of(site, loop.iter)) is None:
            continue
        body, _ = inline([statement for statement in loop.body if not _skips(statement)])
        label = code(loop.target)
        suppresses = any(called(node) == "nms" for node in ast.walk(loop))
        lines = (_as_batched_nms if suppresses else _as_scatter)(body, label, operand(labels))
        advice = "The number of classes depends on data. " + (
            "torchvision.ops.batched_nms suppresses within every class at once; the stable sort restores class order."
            if suppresses
            else "Treat all classes at once, with scatter_reduce or index_add, or loop over range(num_classes)."
        )
        rewrite = site.rewrite([(loop, "\n".join(lines))]) if lines else None
        return Fix("loop over classes", advice, rewrite, needs_enable=True)
    return None


def _unique_of(site: Site, node: ast.expr) -> ast.expr | None:
    if isinstance(node, ast.Name):
        assignments = [other for other in ast.walk(site.function) if isinstance(other, ast.Assign)]
        node = next((other.value for other in assignments if code(other.targets[0]) == node.id), node)
    while called(node) in ("tolist", "cpu"):
        node = subject(node)
    return subject(node) if called(node) == "unique" else None


def _skips(statement: ast.stmt) -> bool:
    """``if len(members) == 0: continue``, which cannot hold for a class that is present."""
    match statement:
        case ast.If(test=ast.Compare(ops=[ast.Eq()], comparators=[ast.Constant(value=0)]), body=[ast.Continue()]):
            return True
    return False


def _selects(node: ast.AST, label: str, labels: str) -> bool:
    """Whether ``node`` is the mask or the indices of one class."""
    mask = rf"\(?({re.escape(labels)} == {label}|{label} == {re.escape(labels)})\)?"
    indices = rf"(torch\.(where|nonzero)\({mask}\)|{mask}\.nonzero\((as_tuple=True)?\))"
    flat = r"(\[0\]|\[:, 0\]|\.squeeze\(-?1\)|\.flatten\(\)|\.view\(-1\))"
    return re.fullmatch(f"{mask}|{indices}{flat}", code(node)) is not None


def _as_batched_nms(body: list[ast.stmt], label: str, labels: str) -> list[str]:
    calls: set[str] = set()

    def gather(node: ast.AST) -> ast.AST | None:
        match node:
            case ast.Subscript(
                value=rows,
                slice=ast.Call(args=[ast.Subscript() as boxes, ast.Subscript() as scores, *rest]) as call,
            ) if called(call) == "nms" and all(_selects(part.slice, label, labels) for part in (boxes, scores)):
                arguments = [code(boxes.value), code(scores.value), labels, *map(code, [*rest, *call.keywords])]
                calls.add(f"torchvision.ops.batched_nms({', '.join(arguments)})")
                if _selects(rows, label, labels):
                    return parse("survivors")
                if isinstance(rows, ast.Subscript) and _selects(rows.slice, label, labels):
                    return parse(f"{code(rows.value)}[survivors]")
        return None

    body = [transform(statement, gather) for statement in body]
    if len(calls) != 1 or not all(_collects(statement) and label not in names(statement) for statement in body):
        return []
    (call,) = calls
    if label in names(parse(call)):
        return []
    order = f"survivors = survivors[{labels}[survivors].argsort(stable=True)]"
    return [f"survivors = {call}", order, *map(code, body)]


def _collects(statement: ast.stmt) -> bool:
    """Whether it stores the survivors whole, so that one pass does what a pass for each class did."""
    match statement:
        case (
            ast.Expr(ast.Call(func=ast.Attribute(attr="append"), args=[stored]))
            | ast.Assign(targets=[ast.Subscript() as stored], value=ast.Constant())
        ):
            return code(stored.slice if isinstance(stored, ast.Subscript) else stored) == "survivors"
    return False


def _as_scatter(body: list[ast.stmt], label: str, labels: str) -> list[str]:
    lines = []
    for statement in body:
        match statement:
            case ast.Assign(
                targets=[ast.Subscript(value=table, slice=ast.Name(id=index))],
                value=ast.Call(func=ast.Attribute(value=ast.Subscript() as members, attr=name), args=[], keywords=[]),
            ) if index == label and name in _REDUCTIONS and _selects(members.slice, label, labels):
                arguments = f'0, {labels}, {code(members.value)}, "{_REDUCTIONS[name]}", include_self=False'
                lines.append(f"{code(table)}.scatter_reduce_({arguments})")
            case _:
                return []
    return lines
