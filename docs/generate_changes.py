"""Writes changes.md from the package's own records: ``python docs/generate_changes.py``."""

import inspect
from collections.abc import Iterable
from pathlib import Path

from inductor_detops.activation.changes import CHANGES
from inductor_detops.integrations.integration import INTEGRATIONS
from inductor_detops.ops.definition import DEFINITIONS
from inductor_detops.torch_fixes.fix import Fix

PAGE = Path(__file__).with_name("changes.md")
_OPENING = """\
<!-- Written by generate_changes.py. -->
# What the package changes

`enable()` makes every change on this page for the whole process, and `disable()` undoes them all.
`inductor_detops.compile` makes those marked *both*, and they act only while its model is traced and compiled. Its hooks
then stay in place for the life of the process, with no effect elsewhere, and so does one more: on Dynamo's entry for a
frame, where it tells that model from others and captures `.item()` and data-dependent sizes for it. Running our CPU
convolution also has [a lasting effect on glibc's malloc](convolution.md#memory).

An *unbacked* size or number is one that comes from data, so that the compiler has no example value for it.
"""


def _summary(owner: object) -> str:
    return " ".join((inspect.getdoc(owner) or "").partition("\n\n")[0].split()).replace("``", "`")


def _table(title: str, header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _fix(fix: Fix) -> list[str]:
    module = inspect.getmodule(fix.apply)
    name = fix.apply.__module__.rpartition(".")[2]
    versions = " ".join(f"{word} {version}" for word, version in [("from", fix.since), ("to", fix.until)] if version)
    report = f" [Report]({fix.report})" if fix.report else ""
    link = f"[{name}](../inductor_detops/torch_fixes/{name}.py)"
    return [link, _summary(module) + report, versions or ("probed" if fix.probe else "all"), _made_by(fix.scoped)]


def _made_by(scoped: bool) -> str:
    return "both" if scoped else "`enable()`"


def render() -> str:
    features = ([_summary(each.apply), _made_by(each.scoped)] for each in CHANGES if not isinstance(each, Fix))
    ops = ", ".join(f"`{op.short_name}`" for op in DEFINITIONS.values() if not op.schema and not op.is_backward)
    modules: dict[str, list[str]] = {}
    own = (each for known in INTEGRATIONS for each in known.stand_ins)
    for stand_in in (each for each in own if each.function.__module__.startswith("inductor_detops.")):
        module, _, name = stand_in.target.partition(":")
        modules.setdefault(module, []).append(f"`{name}`")
    return "\n".join(
        [
            _OPENING,
            _table("Features", ["change", "made by"], features),
            f"torchvision's ops here are {ops}, and the backward ops among them.\n",
            _table(
                "Fixes to PyTorch",
                ["file", "fault", "torch", "made by"],
                (_fix(c) for c in CHANGES if isinstance(c, Fix)),
            ),
            _table("Stand-ins", ["module", "functions"], ([f"`{m}`", ", ".join(modules[m])] for m in sorted(modules))),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
