"""The stages ``models``, ``training`` and ``deployment``: whole detectors, each way in a process of its own."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters

import inductor_detops
from tests.gpu_kernels.inputs import map_tensors

from .. import checks
from ..work import training
from .detectors import detector, picture
from .jobs import Job, Outcome
from .machine import Machine
from .names import EAGER, ELAPSED, GRAPHS, MASK_RCNN, OURS, PACKAGE, PADDED, RETINANET, STOCK, TRAINING
from .timing import take_turn
from .watching import count_waits, watching_cuda_graphs

DTYPES = {"fp16": torch.float16, "fp32": torch.float32, "bf16": torch.bfloat16}
_REPEATS = 15
# CUDA graphs take a call to warm up and one to record. Stock torch.compile compiles again as sizes change.
_FEWEST_CALLS, _MOST_CALLS = 3, 12
_BRIGHTNESSES = (1.0, 0.5, 0.1, 0.0)  # Of the later pictures, so that the counts in the detector vary.
# Each model, way and precision, but not each combination.
_REHEARSED = {
    *((MASK_RCNN, "fp16", way) for way in (OURS, STOCK, EAGER, GRAPHS)),
    *((MASK_RCNN, "fp32", way) for way in (OURS, PACKAGE, PADDED)),
    *((TRAINING, "fp16", way) for way in (OURS, STOCK, EAGER)),
    (RETINANET, "bf16", OURS),
}
_STAND_INS = {
    GRAPHS: "The mode ran on CPU tensors, for which Inductor records no CUDA graph.",
    PACKAGE: "A package for the CPU, with the C++ kernels, stood in.",
    PADDED: "A package for the CPU, with the C++ kernels, stood in.",
}


def _built(model: nn.Module, way: str, image: Tensor) -> Callable[..., Any]:
    # No trial, whose failure would leave the kernels unmeasured. Our convolution is for the CPU alone.
    settings = inductor_detops.Settings(gpu_kernels="triton", fast_convolution=False)
    if way in (EAGER, STOCK):
        return torch.compile(model) if way == STOCK else model
    if way in (OURS, GRAPHS):
        return inductor_detops.compile(model, settings=settings, mode="reduce-overhead" if way == GRAPHS else None)
    with inductor_detops.enable(settings), tempfile.TemporaryDirectory() as folder, torch.no_grad():
        program = inductor_detops.export(model, [image], **({"padded": True} if way == PADDED else {}))
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
        return torch._inductor.aoti_load_package(path)


def _on_cpu(result: Any) -> Any:
    """A copy, since a CUDA graph writes over its last results. Without the padding, if there is any."""
    result = map_tensors(lambda t: t.to("cpu", torch.float32 if t.is_floating_point() else t.dtype, copy=True), result)
    if isinstance(result, dict) or "count" not in result[0]:
        return result
    return [{key: rows[: found["count"]] for key, rows in found.items() if key != "count"} for found in result]


def _agreement(name: str, precision: str, actual: Any, expected: Any) -> tuple[bool, str]:
    detections = checks.same_detections if precision == "fp32" else checks.similar_detections
    try:
        return True, (checks.similar_losses if name == TRAINING else detections)(_on_cpu(actual), expected)
    except AssertionError as error:
        return False, " ".join(str(error).split())


def _warm_up(call: Callable[[], Any]) -> Any:
    for count in range(1, _MOST_CALLS + 1):
        graphs, result = counters["stats"]["unique_graphs"], call()
        if count >= _FEWEST_CALLS and counters["stats"]["unique_graphs"] == graphs:
            break
    return result


_for_the_process = contextlib.ExitStack()


def _run(machine: Machine, name: str, precision: str, way: str) -> Outcome:
    machine.set_up()
    torch.manual_seed(0)
    model, image = detector(machine, name), picture(machine)
    detect = torch.no_grad()(lambda run, image=image: run([image]))
    work = training(model, image).call if name == TRAINING else detect
    expected = _on_cpu(work(model))
    if way in (OURS, GRAPHS):
        _for_the_process.enter_context(machine.compiling_as_for_a_gpu())

    with watching_cuda_graphs() as seen:
        built = _built(model, way, image)

        def run(*args: Any) -> Any:
            with torch.autocast(machine.kind, DTYPES[precision]) if precision != "fp32" else contextlib.nullcontext():
                return built(*args)

        call = functools.partial(work, run)
        agreements = [_agreement(name, precision, _warm_up(call), expected)]
        recorded, replayed = seen.recorded, seen.replayed
        facts: dict[str, Any] = {"waits": count_waits(machine, call)}
        cuda_graphs = {"recorded": recorded, "replayed_in_a_call": seen.replayed - replayed, "remarks": seen.remarks}
        if way in _STAND_INS:  # These could replay the first picture's counts, or record again for each new one.
            later = [picture(machine, seed) * brightness for seed, brightness in enumerate(_BRIGHTNESSES, 1)]
            agreements.append(_agreement(name, precision, detect(run, later[0]), _on_cpu(detect(model, later[0]))))
            facts["later_counts"] = [len(_on_cpu(detect(run, each))[0]["boxes"]) for each in later * 2]
            cuda_graphs["recorded_later"] = seen.recorded - recorded

    facts |= {"model": name, "precision": precision, "way": way, "graphs": counters["stats"]["unique_graphs"]}
    facts["agreement"] = "; then ".join(dict.fromkeys(text for _, text in agreements))
    # How far eager and stock stray in low precision is a fact about them.
    problems = [text for agrees, text in agreements if not agrees and way not in (EAGER, STOCK)]
    if way == GRAPHS:
        facts["cuda_graphs"] = cuda_graphs
        problems += ["No CUDA graph is replayed."] * (
            not cuda_graphs["replayed_in_a_call"] and not machine.is_rehearsal
        )
        problems += ["Other pictures record more CUDA graphs."] * bool(cuda_graphs["recorded_later"])
    if machine.is_rehearsal and way in _STAND_INS:
        facts["stand_in"] = _STAND_INS[way]
    machine.module.empty_cache()
    measure = functools.partial(take_turn, machine, {"call": call}, (ELAPSED,), _REPEATS)
    return Outcome(facts, "\n".join(problems), measure)


def _jobs(stage: str, machine: Machine, cases: list[tuple[str, str, str]]) -> Iterator[Job]:
    for case in cases:
        if case in _REHEARSED or not machine.is_rehearsal:
            yield Job(stage, ", ".join(case), functools.partial(_run, machine, *case), alone=True)


def jobs(machine: Machine) -> Iterator[Job]:
    return _jobs("models", machine, list(itertools.product((MASK_RCNN, RETINANET), DTYPES, (OURS, STOCK, EAGER))))


def training_jobs(machine: Machine) -> Iterator[Job]:
    return _jobs("training", machine, list(itertools.product((TRAINING,), DTYPES, (OURS, STOCK, EAGER))))


def deployment_jobs(machine: Machine) -> Iterator[Job]:
    """Their rivals are in the stage ``models``."""
    graphs = [(MASK_RCNN, "fp16", GRAPHS), (MASK_RCNN, "fp32", GRAPHS), (RETINANET, "fp16", GRAPHS)]
    return _jobs("deployment", machine, [*graphs, (MASK_RCNN, "fp32", PACKAGE), (MASK_RCNN, "fp32", PADDED)])
