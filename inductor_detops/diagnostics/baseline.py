"""Compare a report's breaks with those of a stored one."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from .findings import Break
from .report import SCHEMA

Key = tuple[str, str, str]


class BaselineError(ValueError):
    """A file that is not a stored report. The message is one line."""


def read_baseline(path: str | os.PathLike[str]) -> Counter[Key]:
    def bad(cause: str) -> BaselineError:
        return BaselineError(f"cannot use {path} as a baseline: {cause}")

    try:
        # Given bytes, json accepts the byte order marks and the UTF-16 that Windows shells write.
        stored = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise bad(f"{error.strerror}; write one with --json") from error
    except (ValueError, RecursionError) as error:
        raise bad(f"it is not JSON ({error})") from error
    if not isinstance(stored, dict) or "schema" not in stored or not isinstance(stored.get("breaks"), list):
        raise bad("it is not a report written by --json, which has 'schema' and a list 'breaks'")
    if stored["schema"] != SCHEMA:
        raise bad(f"its schema is {stored['schema']!r}, and this version reads schema {SCHEMA}")
    if stored.get("error"):
        raise bad("it records a run that failed; write it again with --json")
    keys: Counter[Key] = Counter()
    for index, entry in enumerate(stored["breaks"]):
        for name in ("file", "function", "source"):
            if not isinstance(entry, dict) or not isinstance(entry.get(name), str):
                raise bad(f"breaks[{index}] has no text under {name!r}")
        keys[_key(entry["file"], entry["function"], entry["source"])] += 1
    return keys


def new_breaks(breaks: Sequence[Break], baseline: Counter[Key]) -> list[Break]:
    """The breaks that ``baseline`` does not have. A second copy of a known line is new."""
    left = baseline.copy()
    new = []
    for entry in sorted(breaks, key=lambda entry: (entry.file, entry.line)):
        key = _key(entry.file, entry.function, entry.source)
        left[key] -= 1
        if left[key] < 0:
            new.append(entry)
    return new


def _key(file: str, function: str, source: str) -> Key:
    """What stays the same when lines move, the checkout moves, or a formatter or a comment changes the line."""
    strings_or_comment = r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|#.*"""
    code = re.sub(strings_or_comment, lambda found: found[1] or "", source)
    return PureWindowsPath(file).name, function, "".join(code.split()).replace("'", '"')
