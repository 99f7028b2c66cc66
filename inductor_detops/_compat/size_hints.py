"""Typical values of unbacked sizes, for a torch that cannot set them (before 2.13) or read them (before 2.12).

Its ``ShapeEnv`` has the table of hints all the same, and Inductor consults it. Dynamo has no rule for the functions
here, so under Dynamo they do their work through ``comptime``.
"""

from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable
from torch._inductor import config


def override_optimization_hint(size: Any, typical: int) -> None:
    if torch.compiler.is_dynamo_compiling():
        comptime(_override_in_dynamo)
    else:
        _override(size, typical)


def optimization_hint(size: Any, fallback: int | None = None) -> int:
    if not torch.compiler.is_dynamo_compiling():
        return _hint(size, fallback)
    result: list[int] = []
    comptime(_hint_in_dynamo)
    return result[0]


def _override(size: Any, typical: int) -> None:
    if isinstance(size, torch.SymInt):
        node: Any = size.node
        node.shape_env.var_to_hint_override[node.expr] = typical


def _hint(size: Any, fallback: int | None) -> int:
    if not isinstance(size, torch.SymInt):
        return size
    node: Any = size.node
    if node.has_hint():
        return node.hint
    env = node.shape_env
    known = node.expr.xreplace({**env.backed_var_to_val, **env.var_to_hint_override})
    guess = config.unbacked_symint_fallback if fallback is None else fallback
    ranges = {symbol: env.var_to_range[symbol] for symbol in getattr(known, "free_symbols", ())}
    return int(known.subs({s: min(max(guess, r.lower), r.upper) for s, r in ranges.items()}) if ranges else known)


def _override_in_dynamo(context: Any) -> None:
    _override(_number(context, "size"), _number(context, "typical"))


def _hint_in_dynamo(context: Any) -> None:
    hint = _hint(_number(context, "size"), _number(context, "fallback"))
    _local(context, "result").items.append(ConstantVariable.create(hint))


def _local(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def _number(context: Any, name: str) -> Any:
    variable = _local(context, name)
    return variable.as_python_constant() if variable.is_python_constant() else variable.sym_num
