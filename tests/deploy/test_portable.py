"""``decompose``: programs of standard ops, run where only torch can be imported."""

import logging
import re
import zipfile

import pytest
import torch
import torchvision
from torch.export import Dim

import inductor_detops
from inductor_detops.deploy import decomposition_table
from inductor_detops.zoo.detectors import build_detector
from inductor_detops.zoo.seeded import seed_weights
from tests import detectors
from tests.cases.memory import with_peak_memory
from tests.deploy.alone import assert_as_eager, build_package, kernels_in, pictures_for, run_package, run_saved
from tests.deploy.test_package import ACCEPTED, BAD_ROIS, FEATURES, SCORES, PoolSurvivors, pool_program
from tests.detectors import photograph
from tests.paths import Call
from tests.samples import assert_matches
from tests.samples.draw import Draw
from tests.samples.implementations import DECOMPOSITIONS

slow = pytest.mark.slow


def saved(program, path):
    torch.export.save(inductor_detops.decompose(program), path)
    return path


def check_pooling(run, path):
    outcomes = run(path, {"bad": (FEATURES, BAD_ROIS, SCORES), **ACCEPTED})
    assert "roi_align: rois holds a batch index that names no image" in outcomes["bad"]
    for name, args in ACCEPTED.items():
        assert_matches(outcomes[name], PoolSurvivors()(*args), f"{name}: {outcomes[name]}")


@slow
def test_a_bad_roi_raises_and_later_calls_are_right(tmp_path):
    with inductor_detops.enable():
        program = pool_program()
    code = program.graph_module.code
    check_pooling(run_saved, saved(program, tmp_path / "pool.pt2"))
    assert not inductor_detops.is_enabled()
    assert program.graph_module.code == code and "detops.batched_nms" in code


def test_stock_export_still_hides_the_message_of_an_assertion(enabled):
    module = pool_program().run_decompositions(decomposition_table()).module()
    with pytest.raises(RuntimeError, match=r"Runtime assertion failed for expression u\d+ <= 0"):
        module(FEATURES, BAD_ROIS, SCORES)


@slow
def test_a_portable_program_can_be_packaged(enabled, tmp_path):
    check_pooling(run_package, build_package(inductor_detops.decompose(pool_program()), tmp_path / "pool.pt2"))


@slow
def test_mask_rcnn_from_stock_export(enabled, tmp_path):
    model, size = detectors.small_mask_rcnn(box_score_thresh=0.25), (200, 300)
    program, calls = torch.export.export(model, ([photograph("coffee", size)],)), pictures_for(model, size)
    assert_as_eager(model, calls, run_saved(saved(program, tmp_path / "model.pt2"), calls))


@slow
@pytest.mark.parametrize("family", ["keypoint_rcnn", "retinanet", "fcos", "ssd"])
def test_the_other_families_for_any_size(family, tmp_path):
    model = getattr(detectors, f"small_{family}")()
    program = inductor_detops.export(model, [photograph("coffee", (200, 300))])
    calls = pictures_for(model, (200, 300), (333, 222))
    del calls["none"]
    assert_as_eager(model, calls, run_saved(saved(program, tmp_path / "model.pt2"), calls))


@slow
def test_full_size_mask_rcnn_as_a_package_and_as_a_portable_program(enabled, tmp_path):
    example = photograph("coffee", (480, 640))
    model = seed_weights(build_detector("maskrcnn_resnet50_fpn"), example)
    program, calls = inductor_detops.export(model, [example]), pictures_for(model, (480, 640), (500, 420))
    calls["many"] = calls.pop("decoded")  # This model finds only a few in the cat.
    package = build_package(program, tmp_path / "package.pt2")
    assert kernels_in(package) >= {"convolution", "nms", "paste_masks", "roi_align"}
    portable = saved(program, tmp_path / "portable.pt2")
    assert_as_eager(model, calls, run_package(package, calls), run_saved(portable, calls))


def portable(function, example, dynamic_shapes):
    with inductor_detops.enable():
        program = torch.export.export(Call(function), example, dynamic_shapes=(dynamic_shapes,))
        return inductor_detops.decompose(program).module()


def best_five(boxes, scores):
    best = boxes[torchvision.ops.nms(boxes, scores, 0.5)[:5]]
    for _ in range(20):
        best = best.flatten().view(-1, 4) + 1
    return best.sum(0)


def test_a_saved_program_spells_out_few_sizes_and_can_be_traced_again(enabled, tmp_path, caplog):
    draw, free = Draw(0), {0: Dim("count")}
    boxes, scores = draw.boxes(40, 90, 90).float(), draw.uniform(40).float()
    program = torch.export.export(Call(best_five), (boxes, scores), dynamic_shapes=((free, free),))
    torch.export.save(program, tmp_path / "plain.pt2")

    def compound_sizes(path):
        with zipfile.ZipFile(path) as archive:
            (text,) = (archive.read(name) for name in archive.namelist() if name.endswith("models/model.json"))
        return len(re.findall(rb'"expr_str": "(?!Symbol)', text))

    assert compound_sizes(saved(program, tmp_path / "short.pt2")) < 20 < compound_sizes(tmp_path / "plain.pt2")
    logging.getLogger("torch._export.serde.serialize").addHandler(caplog.handler)
    try:
        loaded = torch.export.load(tmp_path / "short.pt2")
    finally:
        logging.getLogger("torch._export.serde.serialize").removeHandler(caplog.handler)
    assert "did not appear" not in caplog.text
    for module in (loaded.module(), loaded.run_decompositions().module()):
        for count in (40, 3):
            assert_matches(module(boxes[:count], scores[:count]), best_five(boxes[:count], scores[:count]))


def test_nms_of_30000_boxes_is_exact_in_little_memory():
    count, draw, free = 30_000, Draw(0), {0: Dim("count")}
    boxes, scores = draw.boxes(count, 400, 600).float(), draw.uniform(count).float()
    example = boxes[:9].clone(), scores[:9].clone()
    nms = portable(lambda boxes, scores: torchvision.ops.nms(boxes, scores, 0.3), example, (free, free))
    nms(*example)
    keep, peak = with_peak_memory(lambda: nms(boxes, scores))
    assert_matches(keep, torchvision.ops.nms(boxes, scores, 0.3))
    assert 100 < len(keep) < count
    assert peak < 3000 * count  # one bit for each pair would be 3,750 bytes a box


@pytest.mark.parametrize("sampling_ratio", [2, -1])
def test_roi_align_never_holds_all_samples(sampling_ratio):
    def align(features, rois):
        return torchvision.ops.roi_align(features, rois, 7, 0.25, sampling_ratio)

    draw = Draw(0)
    features, rois = draw.normal(1, 128, 38, 50).float(), draw.rois(512, 1, 152, 200).float()
    module = portable(align, (features, rois[:9].clone()), (None, {0: Dim("count")}))
    output, peak = with_peak_memory(lambda: module(features, rois))
    assert_matches(output, align(features, rois))
    # The four pixels of each sample would be 16 times the output at a ratio of 2, and far more with adaptive sampling.
    assert peak < 8 * (output.nbytes + features.nbytes)


def test_an_op_with_no_decomposition_is_named(enabled):
    program = torch.export.export(Call(torch.ops.detops._checked_boxes), (torch.rand(2, 4), 0))
    with pytest.raises(RuntimeError, match="no decomposition of detops::_checked_boxes"):
        inductor_detops.decompose(program)
    with pytest.raises(TypeError, match="takes an ExportedProgram, but got a Linear"):
        inductor_detops.decompose(torch.nn.Linear(1, 1))


def test_the_table_has_every_op_and_is_the_callers_own():
    decomposition_table().clear()
    assert {op.name(): function for op, function in decomposition_table().items()} == DECOMPOSITIONS
