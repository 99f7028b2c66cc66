"""The parts of a report. Their fields are the keys of its JSON, so a rename needs a new schema number."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Place:
    """A line of source. ``source`` is its text, or empty where Python has none."""

    file: str
    line: int
    function: str
    source: str


@dataclass(frozen=True)
class Rewrite:
    """Code to put in place of the lines ``first_line`` to ``last_line``, both included."""

    first_line: int
    last_line: int
    text: str


@dataclass(frozen=True)
class Break(Place):
    """One place that breaks the graph, with all that follows from it."""

    reason: str
    fix: str  # the advice, then the rewritten code if there is any
    advice: str
    idiom: str | None
    rewrite: Rewrite | None
    link: str | None
    removed_by_enable: bool | None  # None when already enabled, or when tracing with enable() did not get this far
    frames_split: int
    left_in_eager: tuple[str, ...]  # the functions that Dynamo gave up because of it
    stack: tuple[Place, ...]  # outermost first, libraries included
    eager_seconds: float | None


@dataclass(frozen=True)
class Span:
    """A stretch of the timed call: in graph number ``graph``, or in eager because of ``cause``."""

    seconds: float
    graph: int | None
    cause: Place | None


@dataclass(frozen=True)
class GraphCost(Place):
    """A graph, placed at its first operation. ``seconds`` sums its runs in the timed call."""

    number: int
    operations: int
    compile_seconds: float
    runs: int
    seconds: float


@dataclass(frozen=True)
class Timing:
    """The cost of one call on the first input."""

    eager_seconds: float
    compiled_seconds: float
    compile_seconds: float
    graphs: tuple[GraphCost, ...]
    timeline: tuple[Span, ...]


@dataclass(frozen=True)
class Recompilation(Place):
    """A function compiled again while running input number ``input``, counted from 1."""

    input: int
    reason: str
    guard: str


@dataclass(frozen=True)
class OpPath:
    """How a detection op ran. ``path`` is C++, Triton, decomposition, torchvision or eager."""

    op: str
    device: str
    path: str
    in_graph: bool
    casts: tuple[str, ...]


@dataclass(frozen=True)
class Note(Place):
    """Something worth knowing about a line."""

    reason: str


@dataclass(frozen=True)
class Failure:
    """An exception. ``stage`` is eager, compile or export."""

    stage: str
    type: str
    message: str
    place: Place | None
    fix: str | None = None


@dataclass(frozen=True)
class Forecast:
    """What tracing the same inputs under ``enable()`` gave. ``uncovered`` are its breaks at other places."""

    graphs: int
    uncovered: tuple[Break, ...]
    error: Failure | None


@dataclass(frozen=True)
class Export:
    """The outcome of ``torch.export``, which stops at its first obstacle."""

    blocker: Failure | None


@dataclass(frozen=True, repr=False)
class Findings:
    """A report's fields, without the forms that it can be shown in."""

    name: str
    enabled: bool
    graphs: int = 0
    breaks: list[Break] = field(default_factory=list)
    if_enabled: Forecast | None = None
    timing: Timing | None = None
    recompilations: list[Recompilation] = field(default_factory=list)
    ops: list[OpPath] = field(default_factory=list)
    data_dependent_sizes: list[Note] = field(default_factory=list)
    low_precision: list[Note] = field(default_factory=list)
    export: Export | None = None
    error: Failure | None = None
