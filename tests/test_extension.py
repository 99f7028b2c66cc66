"""A new op, and stand-ins for a made-up library, from outside the package: compiled, exported and benchmarked.

The tests run in a process of their own, since an op stays registered. The library is this module's first half.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import inductor_detops
from inductor_detops.extension import OpDefinition, Policy, fingerprint, register_integration, register_op
from tests.compiling import graphs_at_most, run_and_list_kernels, run_python

# The library. Each of its functions loops over data, so none can be traced.


def area_of(box):
    x1, y1, x2, y2 = box.tolist()
    return max(x2 - x1, 0) * max(y2 - y1, 0)


def _measuring(unit):
    def measure(boxes):
        return torch.tensor([area_of(box) * unit for box in boxes])

    return measure


square_metres = _measuring(0.25)


class Base(torch.nn.Module):
    def forward(self, boxes):
        return boxes * 2


class Ranker(Base):
    @torch.no_grad()
    def forward(self, boxes, *, offset=1.0):
        return torch.tensor([area_of(box) for box in super().forward(boxes)]) + square_metres(boxes) + offset


# The extension.

KERNEL = """
#include "common.h"
namespace detops {
template <typename Boxes, typename Areas>
void box_area(Boxes boxes, Areas areas) {
  for (int64_t n = 0; n < boxes.size[0]; ++n) {
    const auto at = [&](int64_t corner) { return boxes.data[n * boxes.stride[0] + corner * boxes.stride[1]]; };
    areas.data[n] = std::max(at(2) - at(0), 0.0f) * std::max(at(3) - at(1), 0.0f);
  }
}
}
"""


def lower_area(boxes):
    from inductor_detops.lowerings.buffers import new_buffer
    from inductor_detops.lowerings.cpp_call import Out, call_cpp

    areas = new_buffer(boxes, boxes.get_size()[:1])
    with tempfile.TemporaryDirectory() as folder:
        (header := Path(folder, "box_area.h")).write_text(KERNEL)
        call_cpp(header, "box_area", boxes, Out(areas))
    return areas


AREA = OpDefinition(
    name="madeup::box_area",
    schema="(Tensor boxes) -> Tensor",
    fake=lambda boxes: boxes.new_empty(boxes.shape[0]),
    policy=Policy(geometry=("boxes",), results=("boxes",)),
    sample=lambda scene: (scene.scattered_boxes(1000),),
    decomposition=lambda boxes: (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(1),
    cpp=lower_area,
)


def register():
    register_op(AREA)
    library, closure = register_integration(__name__, versions="1"), f"{__name__}:square_metres"

    @library.stand_in(closure, "of an older version", fingerprint(closure))
    def measure(boxes):
        return torch.ops.madeup.box_area(boxes) * 0.25

    @library.stand_in(f"{__name__}:Ranker.forward", keeps=("square_metres",))
    def forward(self, boxes, *, offset):
        return torch.ops.madeup.box_area(Base.forward(self, boxes)) + square_metres(boxes) + offset


def check_compiling():
    model, boxes = Ranker(), torch.tensor([[0.0, 0, 4, 2], [3, 3, 1, 5], [1, 1, 2, 9]], requires_grad=True)
    expected = model(boxes)
    assert expected.tolist() == [35, 1, 35]
    compiled = inductor_detops.compile(model)
    with graphs_at_most(1):
        result, kernels = run_and_list_kernels(compiled, boxes)
    assert kernels == ["box_area"] * 2 and torch.equal(result, expected) and not result.requires_grad
    # The kernel is for fp32 alone, so this is the precision policy's doing.
    assert compiled(boxes.bfloat16()).tolist() == [35, 1, 35]

    with inductor_detops.enable():
        program = torch.export.export(model, (boxes.detach(),))
    portable = inductor_detops.decompose(program)
    for each, names_it in (program, True), (portable, False):
        assert any("madeup.box_area" in str(part.graph) for part in each.graph_module.modules()) == names_it
    assert torch.equal(program.module()(boxes), expected) and torch.equal(portable.module()(boxes), expected)

    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="area_of has been replaced"):
        patch.setattr(sys.modules[__name__], "area_of", torch.numel)
        assert compiled(boxes).tolist() == model(boxes).tolist() == [6, 6, 6]
    with pytest.raises(ValueError, match="already registered"):
        register_op(AREA)


def check_benchmark(folder):
    from benchmarks.__main__ import main

    Path(folder, "madeup.py").write_text(f"import {__name__}; {__name__}.register()")
    sys.path.append(folder)
    flags = ["--suite", "samples", "--import", "madeup", "--only", "madeup", "--turns", "1"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*flags, "--json", f"{folder}/run.json"]) == 0
    (row,) = json.loads(Path(folder, "run.json").read_text())["rows"]
    assert row["detops"]["checked"] and row["detops"]["graphs"] == 1 and row["eager"]["seconds"]
    assert "| madeup::box_area |" in printed.getvalue()


@pytest.mark.slow
def test_it_is_benchmarked_compiled_and_exported(tmp_path):
    run_python(f"from {__name__} import *; check_benchmark({str(tmp_path)!r}); check_compiling()")


def test_an_op_needs_a_decomposition():
    with pytest.raises(ValueError, match="needs a schema and a decomposition"):
        register_op(OpDefinition(name="madeup::nothing", schema="(Tensor x) -> Tensor", fake=torch.clone))
