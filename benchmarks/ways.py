"""The candidates: how each turns a case's work into a call that can be timed."""

import importlib.util
import itertools
import tempfile
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import inductor_detops

from . import checks, int8, runtimes, stages
from .work import Work

Call = Callable[[], Any]
Notes = dict[str, Any]
_TRIAL_CALLS = 4


@dataclass(frozen=True)
class Way:
    """
    Attributes:
        start: Gives the call. What it writes into the notes joins the candidate's figures.
        enabled: Whether its process has the package enabled.
        needs: The modules that it cannot do without.
        cache_of: The candidate whose compiler cache it uses, if not its own.
        timed: False if only its first call is of interest.
        check: In place of the case's.
    """

    title: str
    start: Callable[[Work, Notes], Call]
    enabled: bool = False
    needs: tuple[str, ...] = ()
    cache_of: str | None = None
    timed: bool = True
    check: Callable[[Any, Any], str] | None = None

    def lacking(self) -> list[str]:
        return missing_modules(self.needs)


def missing_modules(names: tuple[str, ...]) -> list[str]:
    """The first, if any. A package must be there before a module of it is looked for."""
    return list(itertools.islice((name for name in names if not _is_installed(name)), 1))


def has_bf16_instructions() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _is_installed(name: str) -> bool:
    found = importlib.util.find_spec(name)
    return found is not None and found.loader is not None  # `provide_mmcv_ops` makes a module with none.


class _Module(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def _eager(work: Work, _: Notes) -> Call:
    return partial(work.call, work.function)


def _compiled(work: Work, _: Notes) -> Call:
    return partial(work.call, torch.compile(work.function))


def _bf16(work: Work, notes: Notes) -> Call:
    return torch.autocast("cpu", torch.bfloat16)(_compiled(work, notes))


def _frozen(work: Work, notes: Notes) -> Call:
    # Not through `options=`, which Dynamo does not see. The process is this candidate's alone.
    torch._inductor.config.freezing = True
    return _compiled(work, notes)


def _exported(work: Work) -> torch.export.ExportedProgram:
    module = work.function if isinstance(work.function, nn.Module) else _Module(work.function)
    return torch.export.export(module, work.args)


def _package(work: Work, notes: Notes) -> Call:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = torch._inductor.aoti_compile_and_package(_exported(work), package_path=f"{folder}/model.pt2")
        start = time.perf_counter()
        loaded = torch._inductor.aoti_load_package(path)
        notes.update(load_seconds=time.perf_counter() - start, file_bytes=Path(path).stat().st_size)
    return partial(work.call, loaded)


def _portable(work: Work, _: Notes) -> Call:
    return partial(work.call, inductor_detops.decompose(_exported(work)).module())


def _rival(kind: str, work: Work, notes: Notes) -> Call:
    forms = work.rivals[kind]()
    notes["form"] = min(forms, key=lambda name: _best_seconds(forms[name])) if len(forms) > 1 else next(iter(forms))
    notes["other_forms"] = [name for name in forms if name != notes["form"]]
    return forms[notes["form"]]


def _runtime(kind: str, load: runtimes.Load, work: Work, notes: Notes) -> Call:
    if kind in work.rivals:
        return _rival(kind, work, notes)
    return runtimes.fastest(kind, load, checks.same_detections, work, notes)


def _openvino_bf16(work: Work, notes: Notes) -> Call:
    load = partial(runtimes.in_openvino, precision="bf16")
    return runtimes.fastest("openvino", load, checks.similar_detections, work, notes)


def _best_seconds(call: Call) -> float:
    return min(timeit.repeat(call, number=1, repeat=_TRIAL_CALLS))


WAYS = {
    "eager": Way("eager", _eager),
    "stock": Way("stock torch.compile", _compiled),
    "onnxruntime": Way(
        "ONNX Runtime", partial(_runtime, "onnxruntime", runtimes.in_onnxruntime), needs=("onnxruntime", "onnx")
    ),
    "openvino": Way("OpenVINO", partial(_runtime, "openvino", runtimes.in_openvino), needs=("openvino",)),
    "openvino_bf16": Way("OpenVINO, bf16", _openvino_bf16, needs=("openvino",), check=checks.similar_detections),
    "detectron2": Way("detectron2", partial(_rival, "detectron2"), needs=("detectron2",)),
    "mmcv": Way("mmcv", partial(_rival, "mmcv"), needs=("mmcv", "mmcv._ext")),
    "grid_sample": Way("grid_sample", partial(_rival, "grid_sample")),
    "fill": Way("writing the output alone", partial(_rival, "fill"), check=checks.same_form),
    "detops": Way("detops", _compiled, enabled=True),
    "warm": Way("detops, new process, warm cache", _compiled, enabled=True, cache_of="detops", timed=False),
    "stages": Way("detops, with a clock between stages", stages.start, enabled=True, cache_of="detops"),
    "bf16": Way("detops, bf16 autocast", _bf16, enabled=True, check=checks.similar_detections),
    "frozen": Way("detops, freezing", _frozen, enabled=True),
    "package": Way("detops, AOTInductor package", _package, enabled=True),
    "int8": Way("detops, int8 package", int8.start, enabled=True, needs=("torchao",), check=int8.check),
    "portable": Way("portable", _portable, enabled=True),
}
PEERS = ("eager", "stock", "onnxruntime", "openvino")
IN_BF16 = ("openvino_bf16", "bf16")
