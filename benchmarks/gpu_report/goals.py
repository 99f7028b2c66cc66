"""The project's goals for an H100, beside what a GPU reached."""

from collections.abc import Iterator

from .jobs import PASSED, Result
from .names import A_CALL, CLOCKS, EAGER, GRAPHS, MANY_BOXES, MASK_RCNN, OURS, STOCK, TORCHVISION, TRAINING
from .report import Report, milliseconds, speed_up

# The work, the ways of ours that count, the rival and the factor.
_OF_MODELS = [
    (f"{MASK_RCNN}, fp16", (OURS, GRAPHS), EAGER, 3),
    (f"{MASK_RCNN}, fp16", (OURS, GRAPHS), STOCK, 2),
    *((f"{TRAINING}, {precision}", (OURS,), EAGER, 1.5) for precision in ("fp16", "fp32", "bf16")),
]


def _line(work: str, rival: str, factor: float, figure: float | None, ours: Result | None) -> list[str]:
    goal = f"at least {factor:g}× {rival}"
    if figure is None or ours is None:
        return [work, goal, "–", "not measured"]
    return [work, goal, f"{figure:.2f}×", "DID NOT PASS" if ours["status"] != PASSED else _verdict(figure, factor)]


def _verdict(figure: float, factor: float) -> str:
    return "met" if figure >= factor else "MISSED"


def _against_rival(result: Result | None, clock: str) -> float | None:
    return speed_up(milliseconds(result, f"rival, {clock}"), milliseconds(result, f"ours, {clock}"))


def _of_kernels(results: dict[str, Result]) -> Iterator[list[str]]:
    # A job that did not get far does not say whose its rival is.
    rivalled = {name: each for name, each in results.items() if each.get("rival", TORCHVISION) == TORCHVISION}
    many = rivalled.pop(MANY_BOXES, None)
    for clock in CLOCKS:
        yield _line(f"{MANY_BOXES}, {clock}", TORCHVISION, 10, _against_rival(many, clock), many)
    for clock in CLOCKS:
        figures = {name: _against_rival(each, clock) for name, each in rivalled.items() if each["status"] == PASSED}
        measured = {name: figure for name, figure in figures.items() if figure}
        met = sum(figure >= 2 for figure in measured.values())
        verdict = "MISSED" if met < len(measured) else "met" if met == len(rivalled) > 0 else "not measured"
        slowest = min(measured, key=measured.__getitem__, default=None)
        figure = (
            f"{met} of {len(rivalled)} reach it; the least is {measured[slowest]:.2f}× ({slowest})" if slowest else "–"
        )
        yield [f"each kernel, {clock}", "at least 2× torchvision", figure, verdict]


def goals(report: Report) -> Iterator[list[str]]:
    """The work, the goal, the figure and a verdict. A rehearsal has none."""
    if report.machine["rehearsal"]:
        return
    if "speed" in report.stages:
        yield from _of_kernels(report.stages["speed"])
    results = {name: result for stage in report.stages.values() for name, result in stage.items()}
    for work, ways, rival, factor in _OF_MODELS:
        for name in (f"{work}, {way}" for way in ways):
            if name in results:
                theirs, ours = (milliseconds(results.get(each), A_CALL) for each in (f"{work}, {rival}", name))
                yield _line(name, rival, factor, speed_up(theirs, ours), results[name])
