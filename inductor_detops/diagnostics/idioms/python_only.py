"""Lines that have nothing to do with tensors, and that Dynamo cannot trace."""

import ast
import re

from .site import Fix, Site, called, code

_CLOCK = re.compile(r"(time\.)?(time|perf_counter|monotonic|process_time)(_ns)?\(\)")


def _reads_the_clock(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and _CLOCK.fullmatch(code(node)) is not None


def clock(site: Site) -> Fix | None:
    """The rewrite covers each reading in the function, since they are subtracted from each other."""
    if site.depends_on_data or not any(map(_reads_the_clock, site.expressions())):
        return None
    readings = [node for node in ast.walk(site.function) if isinstance(node, ast.expr) and _reads_the_clock(node)]
    return Fix(
        "clock",
        "A graph cannot read the clock. Let it stand still while compiling, so that no time limit applies there, "
        "and time the compiled call from outside.",
        site.rewrite([(node, f"(0 if torch.compiler.is_compiling() else {code(node)})") for node in readings]),
    )


def union_test(site: Site) -> Fix | None:
    """``isinstance(item, SomeUnion.__args__)``"""
    for node in () if site.depends_on_data else site.expressions():
        if called(node) == "isinstance" and code(node).endswith(".__args__)"):
            union = code(node.args[1]).removesuffix(".__args__")  # type: ignore[attr-defined]
            return Fix(
                "type test",
                f"Dynamo cannot trace this test against the members of {union}. Test for the types that can come here "
                "by name, as in isinstance(item, (int, slice, torch.Tensor)), and for a tensor's kind by its dtype.",
            )
    return None
