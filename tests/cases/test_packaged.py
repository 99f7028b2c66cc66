"""The cases of NMS and of the RoI ops once more, in an AOTInductor package."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import inductor_detops
from tests.cases import test_nms, test_roi_ops
from tests.cases.calls import ROI_CALLS, roi_inputs
from tests.cases.test_nms import HALF
from tests.paths import Package
from tests.samples import OPS_BY_NAME

pytestmark = pytest.mark.slow

# A package has no backward pass.
for module in (test_nms, test_roi_ops):
    globals().update({name: test for name, test in vars(module).items() if name.startswith("test_")})
del globals()["test_deterministic_backward"]


def calls():
    """One of each kind that the cases make. A package for each would take ten times as long to build."""
    boxes, scores = test_nms.crowd(7)
    yield test_nms.best_hundred, (boxes, scores)
    yield test_nms.batched_nms, (boxes, scores, torch.zeros(7))
    yield test_nms.nms, (boxes.double(), scores.double(), 0.2)
    for threshold in (0.5, 0.2, 0.0, -0.1):
        yield test_nms.nms, (boxes, scores, threshold)
    for dtype in (torch.float32, *HALF):
        yield test_nms.batched_nms, (boxes.to(dtype), scores.to(dtype), torch.arange(7))
    for half in HALF:
        for first, second in [(half, half), (half, torch.float32), (torch.float32, half)]:
            yield test_nms.nms, (boxes.to(first), scores.to(second), 0.5)

    features, rois = roi_inputs()
    for call in ROI_CALLS.values():
        yield call.function, (features, rois)
        yield call.function, (torch.zeros(1, 4, 4, 1016).bfloat16(), rois)
    for name, entry in OPS_BY_NAME.items():
        if name.partition("::")[2] in (*ROI_CALLS, "deform_conv2d"):
            first, *rest = next(entry.samples())
            yield test_roi_ops.apply, (entry.op, tree_map_only(torch.Tensor, torch.Tensor.bfloat16, first), *rest)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with inductor_detops.enable():
        yield Package(calls(), tmp_path_factory.mktemp("cases") / "cases.pt2")
