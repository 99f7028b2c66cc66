"""When a call of an AOTInductor package raises, the threads that wait for its runner are not woken.

They hang until another thread's call succeeds, and for ever if there is none. Python's callers never wait there, since
they hold the GIL, but those of a C++ server do.
"""

import logging
import re
from pathlib import Path
from typing import Any

from torch._inductor import config
from torch._inductor.codecache import AotCodeCompiler

from .fix import Registry, fix

log = logging.getLogger(__name__)

_EDITS = {
    r"container->run\([^)]*\);": r"detops_runners::run([&] { \g<0> });",
    r"void AOTInductorModel::run_impl\([^)]*\)": r"\g<0> try",
    r"(?m)\}( // AOTInductorModel::run_impl)$": r"} catch (...) { detops_runners::keep_error(); }\1",
}


@fix(until="2.14")
def apply(registry: Registry) -> None:
    registry.wrap(AotCodeCompiler, "compile", _handing_runners_on)


def _handing_runners_on(stock: Any, graph: Any, code: str, *args: Any, **kwargs: Any) -> Any:
    if config.aot_inductor.dynamic_linkage and graph.device_type == "cpu":
        if all(len(re.findall(pattern, code)) == 1 for pattern in _EDITS):
            for pattern, replacement in _EDITS.items():
                code = re.sub(pattern, replacement, code)
            code = Path(__file__).with_suffix(".h").read_text() + code
        else:
            log.warning("A failed call may leave this package's other callers waiting: it is in an unknown form.")
    return stock(graph, code, *args, **kwargs)
