"""Everything in ``torchvision.ops`` on the rows that pass a filter, whose number depends on data."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision import ops

import inductor_detops
from tests.compiling import graphs_at_most

slow = pytest.mark.slow
ROWS = 20
QUICK = ("masks_to_boxes", "generalized_box_iou_loss")
BRANCHING = (*QUICK, "distance_box_iou_loss", "complete_box_iou_loss")
UPRIGHT, ROTATED = ("xyxy", "xywh", "cxcywh"), ("xywhr", "cxcywhr", "xyxyxyxy")
REDUCTIONS = ("none", "sum", "mean")


def scene():
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.rand(shape, generator=generator)

    def boxes():
        corners = 8 * draw(ROWS, 2)
        return torch.cat([corners, corners + 1 + 7 * draw(ROWS, 2)], 1)

    masks = draw(ROWS, 6, 7) > 0.9
    masks[2] = False
    return {
        "boxes": boxes().requires_grad_(),
        "others": boxes(),
        "scores": draw(ROWS),
        "masks": masks,
        "maps": draw(ROWS, 4, 5, 5).requires_grad_(),
        "volumes": draw(ROWS, 4, 3, 3, 3),
        "offsets": draw(ROWS, 18, 3, 3),
    }


def on_rows(function, *names, **options):
    return lambda rows: function(*[rows[name] for name in names], **options)


def on_pairs(function):
    return lambda rows: [function(rows["boxes"], others) for others in (rows["others"], FIXED["others"])]


def reduced(loss):
    return lambda rows: [loss(rows["boxes"], rows["others"], reduction=reduction) for reduction in REDUCTIONS]


def pooling(pool, *options):
    return lambda rows: pool(FIXED["maps"][:1], [rows["others"] / 4], *options)


FIXED = {name: tensor.detach() for name, tensor in scene().items()}
WEIGHT, PYRAMID = FIXED["volumes"][:2, :, 0].clone(), ops.FeaturePyramidNetwork([4, 4], 4)
POOLER = ops.MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=8, canonical_level=1)
LEVELS = {"fine": FIXED["maps"][:1, :, :4, :4].clone(), "coarse": FIXED["maps"][:1, :, :2, :2].clone()}
CALLS = {
    "masks_to_boxes": on_rows(ops.masks_to_boxes, "masks"),
    "nms": on_rows(ops.nms, "others", "scores", iou_threshold=0.3),
    "batched_nms": lambda rows: ops.batched_nms(rows["others"], rows["scores"], rows["masks"][:, 0, 0].long(), 0.3),
    "remove_small_boxes": on_rows(ops.remove_small_boxes, "boxes", min_size=3),
    "clip_boxes_to_image": on_rows(ops.clip_boxes_to_image, "boxes", size=(9, 10)),
    "box_convert": lambda rows: [
        *[ops.box_convert(rows["boxes"], a, b) for a in UPRIGHT for b in UPRIGHT],
        *[ops.box_convert(rotated(rows, a), a, b) for a in ROTATED for b in ROTATED],
    ],
    "box_area": on_rows(ops.box_area, "boxes"),
    **{name: on_pairs(getattr(ops, name)) for name in ops.__all__ if name.endswith("box_iou")},
    **{name: reduced(getattr(ops, name)) for name in ops.__all__ if name.endswith("_loss")},
    **{name: pooling(getattr(ops, name), 2) for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")},
    "RoIAlign": pooling(ops.RoIAlign(2, 1.0, 2)),
    "RoIPool": pooling(ops.RoIPool(2, 1.0)),
    "PSRoIAlign": pooling(ops.PSRoIAlign(2, 1.0, 2)),
    "PSRoIPool": pooling(ops.PSRoIPool(2, 1.0)),
    "MultiScaleRoIAlign": lambda rows: POOLER(LEVELS, [rows["others"]], [(16, 16)]),
    "deform_conv2d": on_rows(ops.deform_conv2d, "maps", "offsets", weight=WEIGHT),
    "DeformConv2d": on_rows(ops.DeformConv2d(4, 2, 3), "maps", "offsets"),
    "FeaturePyramidNetwork": lambda rows: PYRAMID({"fine": rows["maps"], "coarse": rows["maps"][..., ::2, ::2]}),
    "FrozenBatchNorm2d": on_rows(ops.FrozenBatchNorm2d(4), "maps"),
    "Conv2dNormActivation": on_rows(ops.Conv2dNormActivation(4, 2), "maps"),
    "Conv3dNormActivation": on_rows(ops.Conv3dNormActivation(4, 2), "volumes"),
    "SqueezeExcitation": on_rows(ops.SqueezeExcitation(4, 2), "maps"),
    "MLP": on_rows(ops.MLP(4, [3, 2]), "boxes"),
    "Permute": on_rows(ops.Permute([1, 0, 3, 2]), "maps"),
    "stochastic_depth": lambda rows: [ops.stochastic_depth(rows["maps"], 0.5, mode) for mode in ("row", "batch")],
    "StochasticDepth": on_rows(ops.StochasticDepth(0.5, "row"), "maps"),
    "drop_block2d": on_rows(ops.drop_block2d, "maps", p=0.3, block_size=3),
    "DropBlock2d": on_rows(ops.DropBlock2d(0.3, 3), "maps"),
    "drop_block3d": on_rows(ops.drop_block3d, "volumes", p=0.3, block_size=3),
    "DropBlock3d": on_rows(ops.DropBlock3d(0.3, 3), "volumes"),
}


def rotated(rows, form):
    return torch.cat([rows["others"], rows["others"] * 2 if form == "xyxyxyxy" else rows["scores"][:, None] * 90], 1)


class Filtered(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.call = CALLS[name]

    def forward(self, tensors, passes):
        return self.call({name: tensor[passes] for name, tensor in tensors.items()})


def outcome(run, tensors, count):
    """The results, and the gradients of their sum."""
    torch.manual_seed(0)
    results = tree_leaves(run(tensors, torch.arange(ROWS).flip(0) < count))
    total = sum(result.square().sum() + result.sum() for result in results)
    variables = [tensor for tensor in tensors.values() if tensor.requires_grad]
    gradients = torch.autograd.grad(total, variables, materialize_grads=True) if total.requires_grad else ()
    return results, [gradient for gradient in gradients if gradient.any()]


def check_counts(run, module, tensors):
    for count in (ROWS, 1, 0):
        torch.testing.assert_close(outcome(run, tensors, count), outcome(module, tensors, count), equal_nan=True)


def test_every_name_is_called():
    assert set(CALLS) == set(ops.__all__)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=slow)])
@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name not in QUICK)) for name in CALLS])
def test_eagers_values_from_one_graph(name, backend):
    torch.compiler.reset()
    module = Filtered(name)
    with graphs_at_most(1), torch._inductor.config.patch(fallback_random=True):
        check_counts(inductor_detops.compile(module, fullgraph=True, backend=backend), module, scene())


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name not in QUICK)) for name in BRANCHING])
def test_those_that_branch_on_the_number_of_rows_export(enabled, name):
    module, tensors = Filtered(name), scene()
    program = torch.export.export(module, (tensors, torch.arange(ROWS) < 5))
    check_counts(program.module(), module, tensors)
