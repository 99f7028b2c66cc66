"""Turn the clocked runs into a time line, and charge each gap to the breaks behind it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from .causes import Cause
from .findings import GraphCost, Span, Timing
from .places import place_of
from .watching import Graph, Run


def summarise(
    graphs: Sequence[Graph], first: Run, compiled: Run, eager: Run, shares: Mapping[int, Counter[Cause]]
) -> Timing:
    """``first`` is the call that compiled, and ``shares`` weighs the causes of each gap of ``compiled``."""
    timeline = []
    for index, gap in enumerate(compiled.gaps()):
        weights = shares.get(index, Counter())
        if total := sum(weights.values()):
            timeline += [Span(gap * weight / total, None, place_of(cause.frame)) for cause, weight in weights.items()]
        else:
            timeline.append(Span(gap, None, None))
        for number, start, end in compiled.graphs[index : index + 1]:
            timeline.append(Span(end - start, number, None))

    costs = []
    for number, graph in enumerate(graphs, start=1):
        runs = [span.seconds for span in timeline if span.graph == number]
        costs.append(
            GraphCost(
                **vars(graph.place),
                number=number,
                operations=graph.operations,
                compile_seconds=graph.compile_seconds,
                runs=len(runs),
                seconds=sum(runs),
            )
        )
    compile_seconds = max(first.seconds - compiled.seconds, 0.0)
    return Timing(eager.seconds, compiled.seconds, compile_seconds, tuple(costs), tuple(timeline))


def eager_seconds(timing: Timing | None, cause: Cause) -> float | None:
    if timing is None:
        return None
    return sum(
        span.seconds for span in timing.timeline if span.cause and (span.cause.file, span.cause.line) == cause.key
    )
