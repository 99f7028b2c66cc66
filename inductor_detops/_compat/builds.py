"""How Inductor probes the C++ compiler, and builds and caches the kernels of a Python wrapper."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch._inductor import codecache, cpp_builder, cpu_vec_isa
from torch._inductor.async_compile import AsyncCompile, get_compile_threads, kernel_code_log
from torch._inductor.codecache import CppPythonBindingsCodeCache, LambdaFuture, write_atomic
from torch._inductor.cpp_builder import CppBuilder

load_later = CppPythonBindingsCodeCache.load_pybinding_async


@dataclass(frozen=True)
class Build:
    """A kernel that the cache lacks. ``alone`` is what Inductor would submit to its pool."""

    alone: Any

    @property
    def _builder(self) -> Any:
        return self.alone.args[1][0]

    @property
    def library(self) -> Path:
        return Path(self._builder.get_target_file_path())

    @property
    def key(self) -> str:
        """The name of its module starts with this."""
        return self.library.name.partition(".")[0]

    @functools.cached_property
    def source(self) -> str:
        """With its Python binding."""
        return self.library.with_suffix(".cpp").read_text(encoding="utf-8")

    def with_its_flags(self, source: Path) -> Path:
        """Builds another file, and returns the library."""
        builder = CppBuilder(source.stem, str(source), self._builder._build_option, str(source.parent))
        builder.build()
        return Path(builder.get_target_file_path())


def forget_threads() -> None:
    """A forked process has none of its parent's, and Inductor's pool would leave each job to them."""
    AsyncCompile.pool.cache_clear()


def resolve_kernels(compiler: Any, scope: dict[str, Any]) -> None:
    """With one compile thread, ``wait`` expects no futures."""
    compiler._wait_futures(scope)
