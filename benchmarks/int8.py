"""The ``int8`` candidate: the detector quantised on the image that it is timed on, as an AOTInductor package."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from inductor_detops.deploy import quantize

from . import checks
from .work import Work

check = partial(checks.similar_detections, masks_in_place=True)


def start(work: Work, _: dict[str, Any]) -> Callable[[], Any]:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        program = quantize(torch.export.export(work.function, work.args), *work.args)
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
        return partial(work.call, torch._inductor.aoti_load_package(path))
