"""A whole detector in ONNX Runtime or OpenVINO, in the fastest of the forms that give eager's detections."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import peers
from .exports import Exports
from .networks import Graph, is_torchvisions, with_networks_converted
from .work import Work

Call = Callable[[], Any]
Load = Callable[[Path], Graph]
_ROUNDS, _TURN_SECONDS, _PAUSE_SECONDS = 3, 0.15, 0.03
# A form that takes this many times as long as the best has no further turn.
_HOPELESS = 1.5


class Form(NamedTuple):
    call: Call
    torch_threads: int


def in_onnxruntime(path: Path) -> Graph:
    session = peers.onnxruntime_session(path)
    name = session.get_inputs()[0].name
    return lambda input: [torch.from_numpy(each) for each in session.run(None, {name: input.contiguous().numpy()})]


def in_openvino(path: Path, precision: str = "f32") -> Graph:
    request = peers.openvino_request(path, precision)

    def run(input: Tensor) -> list[Tensor]:
        results = request.infer([input.contiguous().numpy()], share_inputs=True, share_outputs=True)
        return [torch.from_numpy(each) for each in results.to_tuple()]

    return run


def _builders(runtime: str, load: Load, exports: Exports, work: Work) -> Iterator[tuple[str, Callable[[], Call], bool]]:
    """Each form's name, what makes its call, and whether torch runs a part of it."""
    model, ((image,),), keys = work.function, work.args, list(exports.eager_result()[0])

    def whole(export: Callable[[], Path]) -> Call:
        graph = load(export())
        return lambda: [dict(zip(keys, graph(image), strict=True))]

    def networks(export: Callable[[str, nn.Module, Tensor], Path]) -> Call:
        return partial(work.call, with_networks_converted(model, image, lambda *given: load(export(*given))))

    yield "our ONNX export", partial(whole, exports.ours), False
    if is_torchvisions(model):
        yield "torchvision's ONNX export", partial(whole, exports.torchvisions), False
    yield "the network through ONNX", partial(networks, exports.network_in_onnx), True
    if runtime == "openvino":
        yield "the network through convert_model", partial(networks, exports.network_in_openvino), True


def _turn(form: Form) -> float:
    """The time of the quickest call."""
    torch.set_num_threads(form.torch_threads)
    time.sleep(_PAUSE_SECONDS)
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        form.call()
        times.append(time.perf_counter() - start)
    return min(times)


def race(forms: dict[str, Form]) -> dict[str, float]:
    """Each form's best time, of turns that alternate."""
    best, running = dict.fromkeys(forms, math.inf), list(forms)
    for _ in range(_ROUNDS):
        best |= {name: min(best[name], _turn(forms[name])) for name in running}
        running = [name for name in running if best[name] < _HOPELESS * min(best.values())]
        if len(running) == 1:
            break
    return best


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


@torch.no_grad()
def fastest(runtime: str, load: Load, check: Callable[[Any, Any], str], work: Work, notes: dict[str, Any]) -> Call:
    """If no form is right, the fastest wrong one is timed, and the benchmark's own check marks it."""
    assert work.exports
    exports, threads = Exports(work.exports, work.function, work.args[0][0]), torch.get_num_threads()
    expected, right, wrong, rejected = exports.eager_result(), {}, {}, {}
    for name, build, uses_torch in _builders(runtime, load, exports, work):
        try:
            call = build()
            result = call()
        except Exception as error:  # Neither runtime takes every graph.
            rejected[name] = f"fails: {_gist(error)}"
            continue
        forms = {name: Form(call, threads)}
        if uses_torch and threads > 1:
            # torch's threads spin for milliseconds after an op, on the cores that the runtime needs next.
            forms[f"{name}, with torch on one thread"] = Form(call, 1)
        try:
            check(result, expected)
            right |= forms
        except AssertionError as error:
            wrong |= forms
            rejected[name] = f"is wrong: {_gist(error)}"
    if not (forms := right or wrong):
        raise RuntimeError(f"No form runs. {'; '.join(f'{name} {why}' for name, why in rejected.items())}")
    seconds = race(forms)
    chosen = min(seconds, key=seconds.__getitem__)
    others = [name for name in forms if name != chosen]
    notes.update(form=chosen, other_forms=others, form_seconds=seconds, rejected_forms=rejected)
    torch.set_num_threads(forms[chosen].torch_threads)  # The process is this candidate's alone.
    return forms[chosen].call
