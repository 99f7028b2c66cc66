"""The syntax tree around a break, and edits to its source."""

import ast
import copy
import linecache
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..findings import Rewrite
from ..recording import Frame

Edit = tuple[ast.stmt | ast.expr, str]

GUESSED = "inductor_detops.compile needs no edit here: it guesses the usual side."
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DATA_DEPENDENT = ("Data-dependent", "Data dependent", "Dynamic shape", "Unsupported Tensor.item", "Tensor.tolist")


@dataclass(frozen=True)
class Fix:
    idiom: str | None
    advice: str
    rewrite: Rewrite | None = None
    needs_enable: bool = False  # whether the rewritten code still has data-dependent sizes


class Site:
    """The statement that holds a break, within its file."""

    def __init__(self, frame: Frame, kind: str, context: str, lines: list[str], tree: ast.Module, statement: ast.stmt):
        self.frame, self.kind, self.context = frame, kind, context
        self.lines, self.tree, self.statement = lines, tree, statement
        self.parents: dict[ast.AST, Any] = {
            child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)
        }
        self.function = next((node for node in self.ancestors(statement) if isinstance(node, _FUNCTIONS)), statement)

    @classmethod
    def find(cls, frame: Frame, kind: str, context: str) -> "Site | None":
        lines = linecache.getlines(frame.file)
        try:
            tree = ast.parse("".join(lines))
        except (SyntaxError, ValueError):
            return None
        around = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and _covers(node, frame)]
        return cls(frame, kind, context, lines, tree, around[-1]) if around else None

    def moved_to(self, statement: ast.stmt, kind: str) -> "Site":
        """The site of a break of that kind at another statement of the function."""
        moved = copy.copy(self)
        moved.frame = Frame(self.frame.file, statement.lineno, self.frame.function)
        moved.kind, moved.statement = kind, statement
        return moved

    @property
    def depends_on_data(self) -> bool:
        return self.kind.startswith(_DATA_DEPENDENT)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def loops(self) -> list[ast.For | ast.While]:
        """The loops of this function that the break is in or heads, innermost first."""
        inside = set(ast.walk(self.function))
        around = [self.statement, *self.ancestors(self.statement)]
        return [node for node in around if isinstance(node, ast.For | ast.While) and node in inside]

    def expressions(self) -> list[ast.AST]:
        """The nodes of the statement, without those of the statements nested in it."""
        heads = [child for child in ast.iter_child_nodes(self.statement) if not isinstance(child, ast.stmt)]
        return [node for head in heads for node in ast.walk(head)]

    def holds_break(self, node: ast.expr) -> bool:
        return _covers(node, self.frame)

    def starts_break(self, node: ast.stmt | ast.expr) -> bool:
        return node.lineno == self.frame.line and self.frame.columns[0] in (None, node.col_offset)

    def after(self, node: ast.stmt) -> list[Any]:
        """The function's nodes below ``node``."""
        return [other for other in ast.walk(self.function) if getattr(other, "lineno", 0) > (node.end_lineno or 0)]

    def value_of(self, node: ast.expr) -> ast.expr:
        """What a name stands for, if the function assigns it just once. Otherwise the node itself."""
        assignments = (other for other in ast.walk(self.function) if isinstance(other, ast.Assign))
        values = [other.value for other in assignments if code(other.targets[0]) == code(node)]
        return values[0] if isinstance(node, ast.Name) and len(values) == 1 else node

    def next_statement(self, node: ast.stmt) -> ast.stmt | None:
        for _, block in ast.iter_fields(self.parents[node]):
            if isinstance(block, list) and node in block[:-1]:
                return block[block.index(node) + 1]
        return None

    def aliases(self, module: str) -> set[str]:
        """The names under which the file or the function has ``module``."""
        return {
            alias.asname or module
            for node in [*self.tree.body, *ast.walk(self.function)]
            if isinstance(node, ast.Import)
            for alias in node.names
            if alias.name == module or (alias.name.startswith(f"{module}.") and not alias.asname)
        }

    def source(self, node: ast.AST) -> str:
        return ast.get_source_segment("".join(self.lines), node) or ast.unparse(node)

    def rewrite(self, edits: Sequence[Edit]) -> Rewrite:
        """The whole statements that ``edits`` touch, edited, after any import that the new code needs."""
        holders = [next(n for n in (node, *self.ancestors(node)) if isinstance(n, ast.stmt)) for node, _ in edits]
        first, last = min(node.lineno for node in holders), max(node.end_lineno or 0 for node, _ in edits)
        # The parser counts columns in bytes.
        lines = [line.encode() for line in self.lines]
        text = b"".join(lines[first - 1 : last])
        for node, new in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
            start = sum(map(len, lines[first - 1 : node.lineno - 1])) + node.col_offset
            end = sum(map(len, lines[first - 1 : (node.end_lineno or 0) - 1])) + (node.end_col_offset or 0)
            text = text[:start] + new.replace("\n", "\n" + self._indent(node.lineno)).encode() + text[end:]
        imports = [
            f"{self._indent(first)}import {module}\n"
            for module in ("torch", "torchvision")
            if any(f"{module}." in new for _, new in edits) and module not in self.aliases(module)
        ]
        if imports and self.lines[first - 1].lstrip().startswith("elif"):
            imports = []
        return Rewrite(first, last, "".join(imports) + text.decode().rstrip())

    def _indent(self, line: int) -> str:
        text = self.lines[line - 1]
        return text[: len(text) - len(text.lstrip())]


def _covers(node: ast.stmt | ast.expr, frame: Frame) -> bool:
    column = frame.columns[0]
    if column is None:
        return node.lineno <= frame.line <= (node.end_lineno or 0)
    return (node.lineno, node.col_offset) <= (frame.line, column) < (node.end_lineno or 0, node.end_col_offset or 0)


def code(node: ast.AST) -> str:
    return ast.unparse(node)


def operand(node: ast.AST) -> str:
    """The code of ``node``, in brackets unless ``.attribute`` or an operator can follow it as it is."""
    return code(node) if isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript) else f"({code(node)})"


def parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def called(node: ast.AST) -> str | None:
    """The last name of what ``node`` calls: ``item`` for ``x.item()``, ``len`` for ``len(x)``."""
    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name
    return None


def subject(call: Any) -> ast.expr:
    """The tensor that a call acts on: ``x`` in both ``x.unique()`` and ``torch.unique(x)``."""
    is_method = isinstance(call.func, ast.Attribute) and code(call.func.value) not in ("torch", "np", "numpy")
    return call.func.value if is_method else call.args[0] if call.args else call


def names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def counted(node: ast.AST) -> ast.expr | None:
    """``x``, if ``node`` is its length in any of the usual spellings."""
    match node:
        case (
            ast.Call(func=ast.Name(id="len"), args=[tensor])
            | ast.Call(func=ast.Attribute(value=tensor, attr="numel" | "nelement"), args=[])
            | ast.Call(func=ast.Attribute(value=tensor, attr="size"), args=[ast.Constant(value=0)])
            | ast.Subscript(value=ast.Attribute(value=tensor, attr="shape"), slice=ast.Constant(value=0))
            | ast.Subscript(value=ast.Call(func=ast.Attribute(value=tensor, attr="size")), slice=ast.Constant(value=0))
        ):
            return tensor
    return None


def transform(node: Any, rule: Callable[[ast.AST], ast.AST | None]) -> Any:
    """A copy of ``node`` with ``rule`` applied from the leaves up. The rule returns None to keep a node."""

    class Transformer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            node = self.generic_visit(node)
            return rule(node) or node

    return Transformer().visit(copy.deepcopy(node))


def inline(body: Sequence[ast.stmt]) -> tuple[list[ast.stmt], set[str]]:
    """A loop's body with each temporary replaced by its value, and the names of those temporaries."""
    values: dict[str, ast.expr] = {}
    rest = []

    def substitute(node: ast.AST) -> ast.AST | None:
        return values.get(node.id) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) else None

    for statement in body:
        match transform(statement, substitute):
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name in values or name not in names(value):
                values[name] = value
            case ast.Assign(targets=[ast.Tuple(elts=parts)], value=value) if all(
                isinstance(part, ast.Name) for part in parts
            ):
                value = subject(value) if called(value) in ("tolist", "unbind") else value
                values.update({code(part): parse(f"{operand(value)}[{i}]") for i, part in enumerate(parts)})
            case other:
                rest.append(other)
    return rest, set(values)
