"""C++ kernels as header files, and the means to join them into one translation unit."""

import functools
import re
from pathlib import Path

_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_COMMENT_LINE = re.compile(r"^\s*//.*\n", re.MULTILINE)


@functools.cache
def standalone_source(header: str | Path) -> str:
    """The header with its own includes written out. Each is looked for beside it, and then in this folder.

    Generated code must hold its kernels whole: it is hashed for the compiler's cache, and built into packages that
    run where this one is not installed.
    """
    here, seen = Path(__file__).parent, set()
    home = (here / header).parent

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        path = home / name if (home / name).exists() else here / name
        text = _COMMENT_LINE.sub("", path.read_text(encoding="utf-8"))
        text = _LOCAL_INCLUDE.sub(lambda include: expand(include[1]), text.replace("#pragma once\n", ""))
        # Under the C++ wrapper all kernels of a graph share one file.
        guard = f"DETOPS_{path.stem.upper()}_H"
        return f"#ifndef {guard}\n#define {guard}\n{text}#endif\n"

    return expand(Path(header).name)
