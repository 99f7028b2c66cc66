"""A function of torchvision's that the user has replaced keeps its effect, whenever it was replaced."""

import contextlib
import functools
import inspect
import sys
import types

import pytest
import torch
import torchvision
from torchvision.models.detection import roi_heads
from torchvision.ops import boxes as box_ops

import inductor_detops
from inductor_detops.integrations.patches import is_overridden
from inductor_detops.integrations.torchvision.library import TORCHVISION
from tests import detectors
from tests.compiling import graphs_at_most
from tests.detectors import assert_same_detections, photograph
from tests.integrations.test_training import COUNTS, batch, trainable

pytestmark = pytest.mark.filterwarnings("ignore:inductor_detops leaves")
CROWD = torch.tensor([[0.0, 0, 10, 10]]).repeat(200, 1), torch.linspace(1, 0, 200), torch.arange(200) % 12


def keep_all(boxes, scores, *_):
    return scores.argsort(descending=True, stable=True)


@pytest.fixture(params=["compile", "enable"])
def compiling(request):
    """Gives a compiler, once entered. The patch comes before or after that."""

    @contextlib.contextmanager
    def entered():
        torch.compiler.reset()
        with inductor_detops.enable() if request.param == "enable" else contextlib.nullcontext():
            yield functools.partial(
                torch.compile if request.param == "enable" else inductor_detops.compile, backend="eager"
            )

    return entered


@pytest.mark.parametrize("patched_first", [True, False])
def test_nms_behind_batched_nms(compiling, patched_first):
    def suppress():
        return len(box_ops.batched_nms(*CROWD, 0.5))

    with pytest.MonkeyPatch.context() as patch:
        if patched_first:
            patch.setattr(box_ops, "nms", keep_all)
        with compiling() as compile:
            compiled = compile(suppress)
            if not patched_first:
                assert compiled() == 12
                patch.setattr(box_ops, "nms", keep_all)
            with pytest.warns(UserWarning, match=r"batched_nms alone: torchvision.ops.boxes.nms has been replaced"):
                assert compiled() == suppress() == 200
            patch.undo()
            assert compiled() == 12


def _wrapped(stock):
    return functools.wraps(stock)(lambda *args: keep_all(*args))


@pytest.mark.parametrize("make", [_wrapped, lambda stock: functools.partial(keep_all)], ids=["wraps", "partial"])
def test_a_patch_that_passes_for_the_original(monkeypatch, make):
    monkeypatch.setattr(box_ops, "nms", make(box_ops.nms))
    assert len(inductor_detops.compile(box_ops.batched_nms, backend="eager")(*CROWD, 0.5)) == 200


@torch.no_grad()
def test_batched_nms_in_ssd(compiling, monkeypatch):
    model, images = detectors.small_ssd(detections_per_img=500), [photograph()]
    usual = model(images)
    monkeypatch.setattr(
        box_ops, "batched_nms", lambda boxes, scores, labels, _: keep_all(boxes, scores * (labels != 1))
    )
    expected = model(images)
    assert len(expected[0]["boxes"]) > len(usual[0]["boxes"]) > 0
    with compiling() as compile, graphs_at_most(1):
        assert_same_detections(compile(model)(images), expected)


@pytest.mark.parametrize("family", ["retinanet", "ssd", pytest.param("faster_rcnn", marks=pytest.mark.slow)])
def test_box_iou_in_the_losses(monkeypatch, family):
    model, inputs, stock = trainable(family), batch(COUNTS[2]), box_ops.box_iou
    usual = model(*inputs)
    monkeypatch.setattr(box_ops, "box_iou", lambda first, second: stock(first, second).sqrt() + 0.01 * len(first))
    expected = model(*inputs)
    assert abs(sum(expected.values()) - sum(usual.values())) > 0.01
    torch.testing.assert_close(inductor_detops.compile(model, backend="eager")(*inputs), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_patched_matcher_is_shown_the_real_objects_alone(monkeypatch, where):
    model, inputs, seen = trainable("faster_rcnn"), batch((3, 2)), []
    rpn = model.rpn
    owner, name = (
        (type(rpn.proposal_matcher), "set_low_quality_matches_") if where == "class" else (rpn, "box_similarity")
    )
    stock = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *args: seen.append(len(args[-1 if where == "class" else 0])) or stock(*args)
    )
    inductor_detops.compile(model, backend="eager")(*inputs)
    assert seen == [3, 2]


def test_a_loss_that_is_patched_on_an_instance_is_shown_the_real_objects_alone():
    model, seen = trainable("fcos"), []
    model.head.compute_loss = lambda targets, *_: seen.extend(len(each["boxes"]) for each in targets) or {}
    inductor_detops.compile(model, backend="eager")(*batch((3, 2)))
    assert seen == [3, 2]


@torch.no_grad()
def test_a_modules_alias_that_is_rebound(monkeypatch):
    model, images = detectors.small_ssd(detections_per_img=500), [photograph()]
    compiled = inductor_detops.compile(model, backend="eager")
    usual = compiled(images)
    own = types.ModuleType("own_ops")
    own.batched_nms, own.clip_boxes_to_image = keep_all, box_ops.clip_boxes_to_image
    monkeypatch.setattr(torchvision.models.detection.ssd, "box_ops", own)
    assert len(compiled(images)[0]["boxes"]) == len(model(images)[0]["boxes"]) > len(usual[0]["boxes"])


def test_a_decorator_of_torchs_around_a_helper(monkeypatch):
    inputs = torch.ones(1, 1, 4, 4, requires_grad=True), torch.tensor([[2.0, 2, 6, 6]]), (10, 10)
    monkeypatch.setattr(roi_heads, "expand_masks", torch.no_grad()(roi_heads.expand_masks))
    assert not inductor_detops.compile(roi_heads.paste_masks_in_image, backend="eager")(*inputs).requires_grad


def test_a_helper_in_the_targets_own_module(compiling, monkeypatch):
    inputs = torch.ones(1, 1, 4, 4), torch.tensor([[2.0, 2, 6, 6]]), (10, 10)
    with compiling() as compile:
        monkeypatch.setattr(roi_heads, "paste_mask_in_image", lambda mask, box, *size: torch.full(size, 7.0))
        assert (compile(roi_heads.paste_masks_in_image)(*inputs) == 7).all()


@pytest.mark.parametrize("where", ["subclass", "instance"])
def test_a_method_that_a_stand_in_skips(where):
    def wide(*_):
        return [3, 96, 128]

    transform = torchvision.models.detection.transform.GeneralizedRCNNTransform(16, 32, [0.0] * 3, [1.0] * 3).eval()
    if where == "subclass":
        transform.__class__ = type("Wide", (type(transform),), {"max_by_axis": wide})
    else:
        transform.max_by_axis = wide
    compiled = inductor_detops.compile(transform, backend="eager", dynamic=True)
    assert compiled([torch.rand(3, 20, 30)])[0].tensors.shape == (1, 3, 96, 128)


def _calls_below(run):
    """For the code of each of torchvision's functions that runs, that of all which run below it."""
    stack, below = [], {}

    def watch(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torchvision") and not module.endswith("_registrations"):  # Those are inside the ops.
            if event == "call":
                for depth, caller in enumerate(stack):
                    below.setdefault(caller, set()).add((*stack[depth + 1 :], frame.f_code))
                stack.append(frame.f_code)
            elif event == "return":
                stack.pop()

    sys.setprofile(watch)
    try:
        run()
    finally:
        sys.setprofile(None)
    return below


def test_the_derived_lists_hold_every_function_that_eager_is_seen_to_call_by_name():
    def run():
        for family in ("mask_rcnn", "keypoint_rcnn", "retinanet", "fcos", "ssd"):
            model = trainable(family)
            model(*batch(COUNTS[2])), model.eval()([photograph(size=(64, 64))])

    def place(code):  # A stand-in's switch and the original beneath it share theirs.
        return code.co_filename, code.co_name

    below, checked = _calls_below(run), 0
    for stand_in in filter(lambda stand_in: stand_in.fingerprints, TORCHVISION.stand_ins):
        functions = [inspect.unwrap(getattr(*slot)) for slot in stand_in.survey()[0]]
        watched = {place(function.__code__) for function in filter(inspect.isfunction, functions)}
        kept = {name.rpartition(".")[2] for name in stand_in.keeps}
        if "RegionProposalNetwork" in stand_in.target:
            kept.add("box_iou")  # It is the instance's box_similarity, which has a test of its own.
        for path in below.get(functions[0].__code__, ()):
            # A method of another object is found through that object, by the stand-in as by the original.
            named = [code for code in path if not code.co_name.startswith("<")]
            if named and named[0].co_name not in kept and all(code.co_varnames[:1] != ("self",) for code in named):
                assert place(named[-1]) in watched, (stand_in.target, [code.co_name for code in path])
                checked += 1
    assert checked > 40


def test_an_override_is_told_from_the_original_under_the_same_decorator():
    class Library(torch.nn.Module):
        @torch.no_grad()
        def label(self):
            return 0

    class Own(Library):
        @torch.no_grad()
        def label(self):
            return 1

    for part, overridden in (Library(), 0), (Own(), 1):
        count = torch.compile(
            lambda x, part: x + is_overridden(part, Library, "label"), fullgraph=True, backend="eager"
        )
        assert count(torch.zeros(()), part) == is_overridden(part, Library, "label") == overridden


def test_a_method_with_a_stand_in_that_is_replaced_after_compiling(monkeypatch):
    from torchvision.models.detection._utils import Matcher

    def match(qualities):
        return matcher.__call__(qualities * 1)

    matcher, qualities = Matcher(0.7, 0.3), torch.tensor([[0.9, 0.1]])
    compiled = inductor_detops.compile(match, backend="eager")
    assert compiled(qualities).tolist() == [0, -1]
    monkeypatch.setattr(Matcher, "__call__", lambda self, qualities: qualities.argmin(1))
    assert compiled(qualities).tolist() == [1]
