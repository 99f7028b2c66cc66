"""C++ kernels as header files, and the means to join them into one translation unit."""

import functools
import re
from importlib.resources import files

_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_COMMENT_LINE = re.compile(r"^\s*//.*\n", re.MULTILINE)


@functools.cache
def standalone_source(header: str) -> str:
    """The header with the project's own includes written out.

    Generated code must hold its kernels whole: it is hashed for the compiler's cache, and built into packages that
    run where this one is not installed.
    """
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = _COMMENT_LINE.sub("", files(__name__).joinpath(name).read_text(encoding="utf-8"))
        return _LOCAL_INCLUDE.sub(lambda include: expand(include[1]), text)

    return expand(header)
