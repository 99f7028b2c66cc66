"""One run of the C++ compiler for many of Inductor's kernels.

Most of a small kernel's build goes into templates of PyTorch's headers, which are the same for all. The joined library
is linked into the cache under the name of each kernel in it, so later graphs and processes find them as usual.
"""

import logging
import os
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from .._compat import builds
from .._compat.builds import AsyncCompile, Build
from .._core.registry import Registry
from .progress import stage

log = logging.getLogger(__name__)

_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>\n"
_DIRECTIVE = re.compile(r"^\s*#(?!\s*pragma (omp|GCC ivdep|GCC unroll|unroll))", re.MULTILINE)
_HEADER = re.compile(r"^#(?:include .*|define PY_SSIZE_T_CLEAN)\n", re.MULTILINE)
_ENTRY = Path(__file__).with_name("joined_entry.h")


def joined_builds(registry: Registry) -> None:
    """Inductor's own C++ kernels of a graph are built in one run of the compiler for each compile thread."""
    registry.wrap(AsyncCompile, "cpp_pybinding", _put_off)
    registry.wrap(AsyncCompile, "wait", _build_first)


def _put_off(stock: Any, compiler: Any, types: list[str], source: str) -> Any:
    if _DIRECTIVE.search(source.replace(_PREFIX, "")):  # Its macros and headers would reach its neighbours.
        with stage("building C++ kernels"):
            return stock(compiler, types, source)
    builds.kernel_code_log.info("CPP+Bindings Kernel:\n%s", source)
    missing = vars(compiler).setdefault("detops_missing", [])
    return builds.LambdaFuture(builds.load_later(types, source, submit_fn=lambda work: missing.append(Build(work))))


def _build_first(stock: Any, compiler: Any, scope: dict[str, Any]) -> None:
    missing = vars(compiler).pop("detops_missing", [])
    if not any(isinstance(value, builds.LambdaFuture) for value in scope.values()):
        return stock(compiler, scope)
    with stage("building C++ kernels"):
        threads = builds.get_compile_threads()
        jobs = [compiler.submit(partial(_build, share)) for share in _shares(missing, threads)]
        if threads > 1:
            for job in jobs:
                job.result()
        else:
            builds.resolve_kernels(compiler, scope)
        return stock(compiler, scope)


def _shares(kernels: list[Build], threads: int) -> list[list[Build]]:
    shares: list[list[Build]] = [[] for _ in range(min(max(threads, 1), len(kernels)))]
    for kernel in sorted(kernels, key=lambda kernel: -len(kernel.source)):
        min(shares, key=lambda share: sum(len(each.source) for each in share)).append(kernel)
    return shares


def _build(kernels: list[Build]) -> None:
    if len(kernels) == 1:
        return kernels[0].alone()
    try:
        with tempfile.TemporaryDirectory(dir=kernels[0].library.parent) as folder:
            source = Path(folder, "joined.cpp")
            source.write_text(_joined(kernels), encoding="utf-8")
            library = kernels[0].with_its_flags(source)
            for kernel in kernels:
                _publish(library, kernel.library)
    except (RuntimeError, OSError) as error:  # Inductor builds what is missing, and reports a kernel that is at fault.
        log.warning("%d C++ kernels are built one by one, since together they fail: %s", len(kernels), error)


def _joined(kernels: list[Build]) -> str:
    headers = dict.fromkeys(line for kernel in kernels for line in _HEADER.findall(kernel.source))
    parts = [*headers]
    for kernel in kernels:
        body = _HEADER.sub("", kernel.source).replace('extern "C"', "").replace("PyMODINIT_FUNC", "PyObject*")
        parts.append(f"namespace {kernel.key} {{\n{body}\n}}\n")
    table = ", ".join(f'{{"{kernel.key}.kernel", {kernel.key}::PyInit_kernel}}' for kernel in kernels)
    return "".join([*parts, f"#define DETOPS_MODULES {table}\n", _ENTRY.read_text(encoding="utf-8")])


def _publish(library: Path, name: Path) -> None:
    try:
        os.link(library, name)
    except FileExistsError:  # Another process has built it meanwhile.
        pass
    except OSError:  # The file system has no hard links.
        builds.write_atomic(str(name), library.read_bytes())
