"""A round trip through NumPy."""

import ast
from typing import Any

from .site import Edit, Fix, Site, called, code, names, operand, parse, subject, transform

# torch takes the same arguments as NumPy for these, `axis=` included.
_SAME = {
    *("abs", "all", "amax", "amin", "any", "argmax", "argmin", "argsort", "ceil", "clip", "concatenate", "cumsum"),
    *("exp", "floor", "hstack", "hypot", "isfinite", "isin", "isnan", "log", "maximum", "mean", "minimum"),
    *("nan_to_num", "nanmean", "nansum", "quantile", "searchsorted", "sqrt", "stack", "sum", "unique", "vstack"),
    *("where", "zeros_like", "ones_like", "float32", "float64", "int32", "int64", "inf", "pi"),
}
# The rest, by name and number of arguments.
_TEMPLATES = {
    ("max", 1): "{0}.max()",
    ("min", 1): "{0}.min()",
    ("cumsum", 1): "{0}.flatten().cumsum(0)",
    ("sort", 1): "{0}.sort().values",
    ("median", 1): "torch.quantile({0}, 0.5)",
    ("percentile", 2): "torch.quantile({0}, {1} / 100)",
    ("nanmax", 1): "{0}.masked_fill({0}.isnan(), -torch.inf).max()",
    ("nanmin", 1): "{0}.masked_fill({0}.isnan(), torch.inf).min()",
    ("nonzero", 1): "torch.where({0})",
    ("flatnonzero", 1): "torch.where({0}.flatten())[0]",
    ("maximum.accumulate", 1): "{0}.cummax(0).values",
    ("minimum.accumulate", 1): "{0}.cummin(0).values",
    ("array", 1): "torch.as_tensor({0})",
    ("asarray", 1): "torch.as_tensor({0})",
    ("ascontiguousarray", 1): "{0}.contiguous()",
}
_METHODS = {"astype": "to", "copy": "clone"}


def numpy_round_trip(site: Site) -> Fix | None:
    numpy = site.aliases("numpy")
    arrays = set(numpy)

    def is_numpy(node: ast.AST) -> bool:
        return bool(names(node) & arrays) or any(called(child) == "numpy" for child in ast.walk(node))

    values: list[ast.expr] = []
    simple = (ast.Assign, ast.AugAssign, ast.Return, ast.Expr)
    statements: list[Any] = [node for node in ast.walk(site.function) if isinstance(node, simple)]
    for statement in sorted(statements, key=lambda node: node.lineno):
        if statement.value is not None and is_numpy(statement.value):
            values.append(statement.value)
            if isinstance(statement, ast.Assign) and not code(statement.value).startswith("torch."):
                arrays |= names(statement.targets[0])
    leaves_torch = any(called(node) == "numpy" for node in ast.walk(site.function))
    only_tests_a_type = called(getattr(site.statement, "test", site.statement)) == "isinstance"
    if not leaves_torch or only_tests_a_type or not any(map(is_numpy, site.expressions())):
        return None

    def is_foreign(node: ast.AST) -> bool:
        """Whether an array is handed to some other library, which would not take a tensor."""
        if not isinstance(node, ast.Call) or not any(map(is_numpy, node.args)) or is_numpy(node.func):
            return False
        return not code(node.func).startswith("torch.") and called(node) != "len"

    translated = [_to_torch(value, numpy, arrays) for value in values]
    edits: list[Edit] = [
        (old, code(new)) for old, new in zip(values, translated, strict=True) if code(old) != code(new)
    ]
    if (
        edits
        and not any(names(new) & numpy for new in translated)
        and not any(map(is_foreign, ast.walk(site.function)))
    ):
        advice = "Stay in torch, which has the same functions."
        return Fix("NumPy round trip", advice, site.rewrite(edits), needs_enable=site.depends_on_data)
    advice = "Use torch's functions here. If it has none for this, wrap the NumPy code with torch.library.custom_op."
    return Fix("NumPy round trip", advice)


def _to_torch(value: ast.expr, numpy: set[str], arrays: set[str]) -> ast.expr:
    def conversions(node: Any) -> ast.AST | None:
        name = called(node)
        if name == "numpy":
            return subject(subject(node)) if called(subject(node)) == "cpu" else subject(node)
        if name == "from_numpy":
            return node.args[0]
        if name in ("tensor", "as_tensor") and len(node.args) == 1 and code(node.args[0]) in arrays:
            return parse(f"{code(node.args[0])}.to({', '.join(map(code, node.keywords))})".removesuffix(".to()"))
        if name in _METHODS and isinstance(node.func, ast.Attribute):
            node.func.attr = _METHODS[name]
        if isinstance(node, ast.Subscript) and code(node.slice) == "::-1":
            return parse(f"{operand(node.value)}.flip(0)")
        return None

    def functions(node: ast.AST) -> ast.AST | None:
        if not isinstance(node, ast.Call) or node.keywords:
            return None
        root, _, name = code(node.func).partition(".")
        if root not in numpy:
            return None
        numbers = [argument for argument in node.args if isinstance(argument, ast.Constant)]
        if name in ("maximum", "minimum") and len(numbers) == 1:
            tensor = next(argument for argument in node.args if argument not in numbers)
            return parse(f"{operand(tensor)}.clamp({'min' if name == 'maximum' else 'max'}={code(numbers[0])})")
        template = _TEMPLATES.get((name, len(node.args)))
        arguments = [code(argument) if argument in numbers else operand(argument) for argument in node.args]
        return parse(template.format(*arguments)) if template else None

    def namesakes(node: ast.AST) -> ast.AST | None:
        same = isinstance(node, ast.Attribute) and code(node.value) in numpy and node.attr in _SAME
        return parse(f"torch.{node.attr}") if isinstance(node, ast.Attribute) and same else None

    return transform(transform(transform(value, conversions), functions), namesakes)
