"""The results so far, which are on disk as soon as they come."""

import json
import statistics
from pathlib import Path
from typing import Any

from .jobs import LEFT_OUT, PASSED, Job, Result

_SCHEMA = 1


class ReportError(ValueError):
    """The folder holds something that this run cannot add to."""


def is_complete(result: Result) -> bool:
    """It passed, and was timed if it is to be."""
    return result["status"] == PASSED and result.get("turns") != []


def milliseconds(result: Result | None, key: str) -> float | None:
    """The median of the turns."""
    turns = [turn[key] for turn in (result or {}).get("turns", ()) if key in turn]
    return statistics.median(turns) if turns else None


def speed_up(theirs: float | None, ours: float | None) -> float | None:
    return theirs / ours if theirs and ours else None


def replace_file(path: Path, text: str) -> None:
    """A run that is killed leaves the old file or the new one."""
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


class Report:
    """``sources`` identifies the package's code. Each result is marked with it, since a report can outlast an edit."""

    def __init__(self, path: Path, machine: dict[str, Any], sources: str) -> None:
        self.path, self.machine, self.sources = path, machine, sources
        self.stages: dict[str, dict[str, Result]] = {}
        self.seconds: dict[str, float] = {}
        if path.exists():
            try:
                saved = json.loads(path.read_text(encoding="utf-8"))
                is_same = (saved["schema"], saved["machine"]) == (_SCHEMA, machine)
                self.stages, self.seconds = saved["stages"], saved["seconds"]
            except (ValueError, LookupError, TypeError) as error:
                raise ReportError(f"{path} is not a report. Delete it, or give another --out.") from error
            if not is_same:
                raise ReportError(f"{path} is from another card or other versions. Delete it, or give another --out.")

    def has(self, job: Job) -> bool:
        result = self.stages.get(job.stage, {}).get(job.name)
        return bool(result and is_complete(result))

    def add(self, job: Job, result: Result) -> None:
        """That a job was left out does not erase what an earlier run found."""
        results = self.stages.setdefault(job.stage, {})
        if result["status"] != LEFT_OUT or results.get(job.name, result)["status"] == LEFT_OUT:
            results[job.name] = {**result, "sources": self.sources}

    def save(self) -> None:
        saved = {"schema": _SCHEMA, "machine": self.machine, "seconds": self.seconds, "stages": self.stages}
        replace_file(self.path, json.dumps(saved, indent=1, ensure_ascii=False))
