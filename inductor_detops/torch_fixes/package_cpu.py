"""On a CPU that lacks an instruction it was built for, an AOTInductor package loads, and then ends the process.

With the fix, loading it raises an error that names what is missing. That holds on x86-64 Linux, from Python and C++.
"""

import logging
import platform
import re
import sys
from pathlib import Path
from typing import Any

from torch._inductor import config
from torch._inductor.codecache import AotCodeCompiler

from .._compat.toolchain import stated_level
from .fix import Registry, fix

log = logging.getLogger(__name__)

REFUSAL = "Cannot load AOTInductor package for device cpu: "  # How the header's message starts.
# Each function of the package's C interface that makes a model. Every other one needs what these return.
# In torch 2.16 a body is the argument of a macro.
_CREATE = re.compile(
    r"^AOTIRuntimeError (AOTInductorModel(?:Container)?Create\w*)\(([^)]*)\)(?= ?\{| \w+\(\{)", re.MULTILINE
)


def packages_check_the_cpu() -> bool:
    return (sys.platform, platform.machine()) == ("linux", "x86_64")


@fix(probe=packages_check_the_cpu)
def apply(registry: Registry) -> None:
    registry.wrap(AotCodeCompiler, "compile", _with_check)


def _with_check(stock: Any, graph: Any, code: str, *args: Any, **kwargs: Any) -> Any:
    # Otherwise there is no C interface, or no ELF file.
    if config.aot_inductor.dynamic_linkage and not config.aot_inductor.cross_target_platform:
        if first := _CREATE.search(code):
            # Sources alone may end up in a program of the user's, whose initialisers are not ours to skip.
            header = "" if config.aot_inductor.package_cpp_only else "#define DETOPS_IS_A_LIBRARY\n"
            header += Path(__file__).with_suffix(".h").read_text()
            before, rest = code[: first.start()], _CREATE.sub(_behind_check, code[first.start() :])
            code = f'{before}extern "C++" {{\n{header}}}\n{rest}'
        else:
            log.warning("This package will not check the CPU that loads it: this torch writes it in an unknown form.")
    return stock(graph, code, *args, **kwargs)


def _behind_check(found: re.Match[str]) -> str:
    """The error passes through the C interface as an exception, since an older torch drops a failure's message."""
    name, parameters = found.groups()
    arguments = ", ".join(re.findall(r"(\w+)\s*(?:,|$)", parameters))
    unchecked = f"static __attribute__((noinline)) AOTIRuntimeError detops_{name}({parameters})"
    return f"""{unchecked};
DETOPS_ON_ANY_CPU AOTIRuntimeError {name}({parameters}) {{
  detops_cpu::check("{stated_level.get() or "another machine's CPU"}");
  return detops_{name}({arguments});
}}
{unchecked}"""
