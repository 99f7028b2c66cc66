"""The loops that Inductor generates for a CPU."""

from typing import Any

import sympy
from torch._inductor import config
from torch._inductor.codegen import cpp
from torch._inductor.codegen.cpp import CppKernelProxy
from torch._inductor.codegen.cpp_utils import _get_loop_body as bodies_of
from torch._inductor.cpu_vec_isa import invalid_vec_isa as NO_VECTORS
from torch._inductor.loop_body import MemoryUsageType
from torch._inductor.virtualized import V


def typical_size(size: sympy.Expr) -> int:
    sizes: Any = V.graph.sizevars
    hint = getattr(sizes, "optimization_hint", None) or sizes.size_hint
    return hint(size, fallback=config.unbacked_symint_fallback)


def largest_size(size: sympy.Expr) -> Any:
    return V.graph.sizevars.shape_env.bound_sympy(size).upper


def is_unbacked(symbol: sympy.Symbol) -> bool:
    return V.graph.sizevars.shape_env.is_unbacked_symint(symbol)


def assigns_by_index(body: Any) -> bool:
    """Whether a loop overwrites places that it reads from a tensor."""
    stores = (each for each in body.memory_usage[MemoryUsageType.STORE] if each.mode is None)
    return any(body.indexing_exprs[each.index_name].free_symbols & set(body.indirect_vars) for each in stores)
