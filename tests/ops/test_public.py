"""The public functions of ``inductor_detops.ops``: their errors, their kernels in eager, and whole graphs of them."""

import pytest
import torch

import inductor_detops
from inductor_detops import ops
from tests.compiling import graphs_at_most, no_eager_kernels, profiled, run_and_list_kernels, run_python
from tests.deploy.onnx_runtime import translate
from tests.paths import Call
from tests.samples import OPS_BY_NAME, assert_matches
from tests.samples.draw import Draw

BOXES, TURNED, SCORES, MAP = torch.ones(3, 4), torch.ones(3, 5), torch.ones(3), torch.ones(1, 1, 2, 2)


def scene(count):
    draw = Draw(count)
    boxes = draw.boxes(count, 60, 60)
    floats = boxes, draw.turned(boxes), draw.scores(count), draw.normal(1, 8, 15, 15)
    return *(each.float() for each in floats), draw.integers(0, 2, count), draw.uniform(count, 6, 7) > 0.5


def every_op(boxes, turned, scores, maps, classes, masks):
    """After a filter, so that no number of rows is known."""
    rows = (scores > 0.3).nonzero()[:, 0]
    boxes, turned, scores, classes, masks = boxes[rows], turned[rows], scores[rows], classes[rows], masks[rows]
    places = (boxes / 60).view(1, -1, 1, 1, 2, 2)
    return (
        ops.box_iou_rotated(turned, turned + 1),
        keep := ops.nms_rotated(turned, scores, 0.2, classes),
        *ops.nms_rotated_padded(turned, scores, 0.2, output_size=5),
        ops.roi_align_rotated(maps, torch.nn.functional.pad(turned[keep], (1, 0)), 2, 0.25),
        *ops.soft_nms(boxes, scores, classes=classes, min_score=0.3),
        *ops.matrix_nms(boxes, scores, min_score=0.3),
        *ops.matrix_nms(masks, scores, classes=classes),
        ops.fast_nms(boxes, scores, 0.2),
        ops.fast_nms(turned, scores, 0.3, probabilistic=True),
        ops.ms_deform_attn(maps.flatten(2).mT[:, :, None], [maps.shape[2:]], places, places[..., 0]),
    )


def assert_right_for_many_one_and_none(run):
    boxes, turned, scores, *rest = scene(40)
    for given in scores, (scores == scores.max()).float(), 0 * scores:
        assert_matches(run(boxes, turned, given, *rest), every_op(boxes, turned, given, *rest))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_graph_on_our_kernels(dynamic):
    compiled = inductor_detops.compile(every_op, fullgraph=True, dynamic=dynamic)
    _, kernels = run_and_list_kernels(compiled, *scene(40))
    assert len(kernels) == 10 and len(set(kernels)) == 8
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_right_for_many_one_and_none(compiled)
        with no_eager_kernels():
            compiled(*scene(55 if dynamic else 40))


@pytest.mark.slow
def test_as_a_package_and_a_portable_program(enabled, tmp_path):
    program = torch.export.export(Call(every_op), scene(40))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "ops.pt2"))
    package = torch._inductor.aoti_load_package(path)
    with profiled() as names:
        package(*scene(40))
    assert not any(name.startswith("detops::") for name in names)
    assert_right_for_many_one_and_none(package)
    assert_right_for_many_one_and_none(inductor_detops.decompose(program).module())


@pytest.mark.onnx
def test_in_onnx(enabled):
    assert_right_for_many_one_and_none(translate(Call(every_op).eval(), scene(40)))


@pytest.mark.slow
def test_stock_torch_compile_keeps_them_in_one_graph():
    assert_right_for_many_one_and_none(torch.compile(every_op, fullgraph=True))


def test_eager_runs_the_kernel_with_the_package_off():
    entry = OPS_BY_NAME["detops::ms_deform_attn"]
    arguments = next(entry.samples())
    entry.op(*arguments)
    with profiled() as names:
        entry.op(*arguments)
    assert not inductor_detops.is_enabled() and names == {entry.name, "aten::new_empty", "aten::empty"}


@pytest.mark.slow
@pytest.mark.parametrize("lack", ["config.cpp.cxx = ('no-such-compiler',)", "sysconfig.get_path = lambda _: 'absent'"])
def test_with_no_toolchain_the_decomposition_runs_and_says_so(lack):
    script = f"""
        import logging, sys, sysconfig, torch
        from torch._inductor import config
        from inductor_detops.ops import box_iou_rotated, native
        {lack}
        logging.basicConfig(stream=sys.stdout)
        print(float(box_iou_rotated(torch.tensor([[0.0, 0, 4, 2, 0]]), torch.tensor([[0.0, 0, 2, 2, 0]]))))
    """
    printed = run_python(script)
    assert "runs as its decomposition: no C++ compiler was found" in printed and printed.endswith("0.5\n")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.nms_rotated(BOXES, SCORES, 0.5), r"nms_rotated: boxes has shape \[3,4\], but \[N,5\]"),
        (lambda: ops.nms_rotated(TURNED, SCORES[1:], 0.5), r"scores has shape \[2\], but \[3\]"),
        (lambda: ops.nms_rotated(TURNED, SCORES.long(), 0.5), "scores has dtype torch.int64"),
        (lambda: ops.nms_rotated_padded(TURNED, SCORES, 0.5, output_size=-1), "output_size is -1"),
        (lambda: ops.fast_nms(TURNED, SCORES, 0.5), r"fast_nms: boxes has shape \[3,5\], but \[N,4\]"),
        (lambda: ops.fast_nms(BOXES, SCORES, 0.5, SCORES[1:]), r"classes has shape \[2\], but \[3\]"),
        (lambda: ops.soft_nms(BOXES, SCORES, method="hard"), "method is 'hard', but must be 'linear' or 'gaussian'"),
        (lambda: ops.matrix_nms(TURNED, SCORES), r"matrix_nms: boxes has shape \[3,5\]"),
        (lambda: ops.matrix_nms(torch.ones(3, 2, 2), SCORES), "matrix_nms: masks has dtype torch.float32, but torch.b"),
        (lambda: ops.matrix_nms(torch.ones(3, 1, 2, 2).bool(), SCORES), r"masks has shape \[3,1,2,2\], but \[N,H,W\]"),
        (lambda: ops.box_iou_rotated(TURNED.long(), TURNED, radians=True), "boxes1 has dtype torch.int64"),
        (lambda: ops.roi_align_rotated(MAP, torch.ones(1, 6).long(), 2, radians=True), "rois has dtype torch.int64"),
        (lambda: ops.roi_align_rotated(MAP, [TURNED], 2), r"rois must be one \[K,6\] tensor"),
        (lambda: ops.roi_align_rotated([MAP] * 2, torch.ones(3, 6), 2, levels=SCORES.long()), "spatial_scale has 1"),
        (lambda: ops.ms_deform_attn(MAP, (2, 2), MAP, MAP), "spatial_shapes must hold a pair of integers"),
        (lambda: ops.ms_deform_attn(MAP, [], MAP, MAP), "spatial_shapes must hold a pair of integers"),
        (lambda: ops.ms_deform_attn(MAP, [(1.5, 2)], MAP, MAP), "spatial_shapes must hold a pair of integers"),
        (lambda: ops.matrix_nms(torch.ones(3, 2, 2).bool(), SCORES, sigma=0), "sigma is 0"),
        (lambda: ops.roi_align_rotated(MAP, TURNED, 2), r"rois has shape \[3,5\], but \[K,6\]"),
        (lambda: ops.roi_align_rotated([MAP] * 2, torch.zeros(1, 6), 2), "levels must name one"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_wrong_shape_is_named_while_compiling(dynamic):
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="nms_rotated: boxes has"):
        torch.compile(ops.nms_rotated, backend="eager", dynamic=dynamic)(BOXES, SCORES, 0.5)


def test_the_threshold_of_fast_nms_varies_in_one_graph():
    chain = torch.tensor([[0.0, 0, 10, 10], [3, 0, 13, 10], [8, 0, 18, 10]])  # Neighbours' IoUs are 7/13 and 1/3.
    compiled = inductor_detops.compile(ops.fast_nms, fullgraph=True)
    with graphs_at_most(2):
        found = [compiled(chain, torch.tensor([0.9, 0.8, 0.7]), limit).tolist() for limit in (0.1, 0.3, 0.4, 0.6)]
    assert found == [[0], [0], [0, 2], [0, 1, 2]]
