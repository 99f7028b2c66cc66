"""The stages ``speed`` and ``tuning``: each kernel against its rival, and over its tunable parameters."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from inductor_detops.gpu.records import DETERMINISTIC
from inductor_detops.gpu.results import kernel_names
from inductor_detops.gpu.trial import difference
from inductor_detops.kernels.triton.host import Tunable
from inductor_detops.ops.inputs import Scene, Size
from tests.gpu_kernels.inputs import channels_last, map_tensors, moved

from . import calls
from .jobs import Job, Outcome
from .machine import Machine
from .names import CHANNELS_LAST, CLOCKS, MANY_BOXES, ON_GPU, TORCHVISION
from .timing import take_turn

_SECONDS = 240
_TUNING_REPEATS = 7


def _sample(kernel: str, size: Size, is_channels_last: bool) -> tuple[Any, ...]:
    first, *rest = calls.definition_of(kernel).sample(Scene(size))
    return channels_last(first) if is_channels_last else first, *rest


def _compare(machine: Machine, kernel: str, size: Size, is_channels_last: bool, repeats: int) -> Outcome:
    machine.set_up()
    op, on_cpu = calls.definition_of(kernel), _sample(kernel, size, is_channels_last)
    args = moved(on_cpu, machine.device)
    timed = {"ours": functools.partial(calls.ours(kernel, machine.host()), *args)}
    problem = difference(timed["ours"](), calls.reference(op)(*on_cpu))
    kind, rival = calls.rival(op)
    fallback = calls.fallback(op, "cuda" if machine.is_rehearsal else machine.kind)
    facts = {"rival": kind, "fallback_is_rival": fallback is rival, "channels_last": is_channels_last}
    with_numbers = map_tensors(lambda tensor: tensor if tensor.dim() else tensor.item(), args)  # As thresholds.
    for name, function in {"rival": rival, **({} if fallback is rival else {"fallback": fallback})}.items():
        call = functools.partial(function, *(with_numbers if name == "rival" and kind == TORCHVISION else args))
        try:
            call()
            timed[name] = call
        except (NotImplementedError, torch.OutOfMemoryError) as error:
            facts["remark"] = f"The {name} was not measured: {type(error).__name__}."
    machine.module.empty_cache()
    return Outcome(facts, problem or "", functools.partial(take_turn, machine, timed, CLOCKS, repeats))


def _tuned_host(machine: Machine, choice: dict[str, int], asked: dict[str, Tunable]) -> Any:
    def tuned(parameter: Tunable) -> int:
        asked[parameter.name] = parameter
        return choice.get(parameter.name, parameter.values[0])

    host = machine.host()
    host.tuned = tuned
    return host


def _sweep(machine: Machine, kernel: str, is_channels_last: bool) -> Outcome:
    """One parameter at a time. A value that does not build, or changes the result, is not timed."""
    machine.set_up()
    args, asked = moved(_sample(kernel, machine.size_to_time, is_channels_last), machine.device), {}
    timed = {"ours": functools.partial(calls.ours(kernel, _tuned_host(machine, {}, asked)), *args)}
    expected, refused, problems = map_tensors(torch.Tensor.cpu, timed["ours"]()), {}, []
    for parameter in list(asked.values())[: 1 if machine.is_rehearsal else None]:
        for value in parameter.values[1 : 2 if machine.is_rehearsal else None]:
            name, host = f"{parameter.name}={value}", _tuned_host(machine, {parameter.name: value}, {})
            call = functools.partial(calls.ours(kernel, host), *args)
            try:
                found = difference(call(), expected)
            except Exception as error:
                machine.module.synchronize()  # If the device has faulted, this ends the job.
                refused[name] = f"{type(error).__name__}: {str(error).strip()[-200:]}"
                continue
            if found:
                problems.append(f"{name}: {found}")
            else:
                timed[name] = call
    machine.module.empty_cache()
    facts = {"parameters": {name: list(parameter.values) for name, parameter in asked.items()}, "refused": refused}
    measure = functools.partial(take_turn, machine, timed, (ON_GPU,), _TUNING_REPEATS) if asked else None
    return Outcome(facts, "\n".join(problems), measure)


def _layouts(kernel: str) -> list[tuple[str, bool]]:
    """Each job's name, and whether its first input is channels-last, as a compiled detector's features are."""
    has_maps = "roi" in kernel or "deform_conv2d" in kernel
    return [(kernel, False), *[(kernel + CHANNELS_LAST, True)] * has_maps]


def jobs(machine: Machine, repeats: int = 11, is_channels_last: bool | None = None) -> Iterator[Job]:
    """In both layouts, unless one is given."""

    def job(name: str, kernel: str, size: Size, layout: bool) -> Job:
        prepare = functools.partial(_compare, machine, kernel, size, layout, repeats)
        return Job("speed", name, prepare, machine.patience(_SECONDS))

    many = dataclasses.replace(machine.size_to_time, boxes=200 if machine.is_rehearsal else 100_000)
    yield job(MANY_BOXES, "detops::batched_nms", many, False)
    for kernel in kernel_names():
        layouts = _layouts(kernel) if is_channels_last is None else [(kernel, is_channels_last)]
        if not kernel.endswith(DETERMINISTIC):
            yield from (job(name, kernel, machine.size_to_time, layout) for name, layout in layouts)


def tuning_jobs(machine: Machine) -> Iterator[Job]:
    """Where there are two layouts, in the one that a compiled detector has."""
    for kernel in kernel_names():
        name, layout = _layouts(kernel)[-1]
        yield Job("tuning", name, functools.partial(_sweep, machine, kernel, layout), machine.patience(_SECONDS))
