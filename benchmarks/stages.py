"""Where the time of one compiled R-CNN goes, by stage.

The model is still one graph, with the same kernels in the same order. Wherever Inductor's schedule passes from one
stage to another, the generated wrapper reads a clock. Loops that would have shared a C++ function are split there.
"""

import contextlib
import itertools
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph, Node

from .limits import STAGES, machine_rates, stage_loads
from .work import Work

OUTSIDE = "outside the graph"
_PASTING = len(STAGES) - 1
_readings: list[tuple[int | None, float]] = []


def clock(stage: int | None) -> None:
    """Called by the generated code as a stage begins, and with None at the end."""
    _readings.append((stage, time.perf_counter()))


def _named_stage(node: Node) -> int | None:
    # `postprocess` is a method that the model calls directly, so no module's name leads to it.
    if "postprocess(" in (node.meta.get("stack_trace") or "").replace("postprocess_detections", ""):
        return _PASTING
    # Dynamo's paths are source code, such as L['self'].rpn._modules['head'].
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    names = {".".join(re.findall(r"\w+", re.sub(r"^L\['\w+'\]|\b_modules\b", "", path))) for path in paths}
    found = [(len(m), index) for index, stage in enumerate(STAGES) for m in stage.modules if m in names]
    return max(found)[1] if found else None


def _stages_of(graph: Graph) -> dict[Node, int]:
    """A node belongs to the stage of its module, or to that of an input if this is later. Some have neither."""
    stages: dict[Node, int] = {}
    for node in graph.nodes:
        known = [stages[given] for given in node.all_input_nodes if given in stages]
        if node.op == "call_function" and (named := _named_stage(node)) is not None:
            known.append(named)
        if known:
            stages[node] = max(known)
    return stages


@contextlib.contextmanager
def _writing_clocks() -> Iterator[None]:
    from torch._inductor.graph import SubgraphLowering
    from torch._inductor.scheduler import Scheduler
    from torch._inductor.virtualized import V

    generate, enter = Scheduler._codegen, Scheduler.enter_context
    stages: dict[Node, int] = {}
    written: list[int | None] = [None]

    def write(scheduler: Any, stage: int | None) -> None:
        if stage != written[-1]:
            scheduler.flush()
            V.graph.wrapper_code.writeline(f"detops_clock({stage})")
            written.append(stage)

    def _codegen(scheduler: Any, nodes: Any) -> None:
        if isinstance(V.graph, SubgraphLowering):
            return generate(scheduler, nodes)
        V.graph.wrapper_code.header.writeline(f"from {__name__} import clock as detops_clock")
        stages.update(_stages_of(V.graph.graph))
        generate(scheduler, nodes)
        return write(scheduler, None)

    def enter_context(scheduler: Any, node: Any) -> None:
        origins = (origin for part in node.get_nodes() if part.node for origin in part.node.get_origins())
        if known := [stages[origin] for origin in origins if origin in stages]:
            write(scheduler, max(known))
        enter(scheduler, node)

    with (
        mock.patch.multiple(Scheduler, _codegen=_codegen, enter_context=enter_context),
        # Code with clocks must neither come from the graph caches nor enter them. Built kernels are still shared.
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def start(work: Work, notes: dict[str, Any]) -> Callable[[], Any]:
    """Each call brings ``notes["stages"]`` up to date: a stage's seconds are its median over the calls."""
    compiled = torch.compile(work.function, fullgraph=True)
    with _writing_clocks():
        work.call(compiled)
    notes.update(machine_rates())
    loads = {**stage_loads(work), OUTSIDE: {"flops": 0, "bytes": 0}}
    for load in loads.values():
        limits = load["flops"] / notes["flops_per_second"], load["bytes"] / notes["bytes_per_second"]
        load["limit_seconds"] = max(limits)
    calls: list[Counter[str]] = []

    def call() -> Any:
        _readings.clear()
        clock(None)
        result = work.call(compiled)
        clock(None)
        seconds: Counter[str] = Counter()
        for (stage, begin), (_, end) in itertools.pairwise(_readings):
            seconds[OUTSIDE if stage is None else STAGES[stage].name] += end - begin
        if len(seconds) == 1:
            raise RuntimeError("No node of the graph belongs to a stage of an R-CNN.")
        calls.append(seconds)
        notes["stages"] = [
            {"name": name, "seconds": statistics.median(each[name] for each in calls), **load}
            for name, load in loads.items()
        ]
        return result

    return call
