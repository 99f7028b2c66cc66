"""Each translation against the table of samples, and what happens where there is none."""

import io
import math
import sys
from importlib.metadata import version

import pytest
import torch
import torchvision
from packaging.version import Version
from torch.utils._pytree import tree_leaves

from inductor_detops.deploy import onnx_translation_table
from inductor_detops.ops.definition import DEFINITIONS
from tests.cases.calls import deform_conv2d, deform_conv2d_inputs, roi_align, roi_inputs
from tests.cases.test_nms import BOX, batched_nms, nms, ranked
from tests.deploy.onnx_runtime import Call, assert_only_listed_operators, operators, translate
from tests.samples import OPS_BY_NAME, assert_matches

pytestmark = pytest.mark.usefixtures("enabled")

STANDARD_OPERATOR = {
    "torchvision::nms": "NonMaxSuppression",
    "detops::batched_nms": "NonMaxSuppression",
    "detops::tunable_nms": "NonMaxSuppression",
    "detops::nms_padded": "NonMaxSuppression",
    "detops::masked_nms": "NonMaxSuppression",
    "torchvision::roi_align": "RoiAlign",
    "detops::multiscale_roi_align": "RoiAlign",
    "detops::paste_masks": "MatMul",
    "detops::heatmap_peaks": "ArgMax",
}
OTHER_DTYPES = [pytest.param(dtype, marks=pytest.mark.onnx) for dtype in (torch.float16, torch.float64)]


def apart_by_class():
    """Boxes that torchvision's offset for the class moves onto each other."""
    return *ranked([BOX, (-11, -11, -1, -1)]), torch.tensor([0, 1])


@pytest.mark.filterwarnings("ignore:.*has no float64")
@pytest.mark.parametrize("dtype", [torch.float32, *OTHER_DTYPES], ids=str)
@pytest.mark.parametrize("name", STANDARD_OPERATOR)
def test_samples(name, dtype):
    entry = OPS_BY_NAME[name]
    samples = list(entry.samples(dtype))
    call = Call(lambda *each: [entry.op(*arguments) for arguments in each], *samples)
    program = translate(call, call.tensors)
    assert STANDARD_OPERATOR[name] in operators(program)
    assert_only_listed_operators(program)
    if name == "detops::tunable_nms":  # Its samples are at the threshold, and ONNX has IoU in fp32 alone.
        samples = [(boxes.float(), scores.float(), *rest) for boxes, scores, *rest in samples]
    assert_matches(program(*call.tensors), tree_leaves([entry.reference(*arguments) for arguments in samples]))


@pytest.mark.onnx
@pytest.mark.parametrize("name", [name for name, op in DEFINITIONS.items() if op.onnx_decomposes])
def test_samples_of_the_ops_that_are_decomposed(name):
    entry = OPS_BY_NAME[name]
    samples = list(entry.samples())
    call = Call(lambda *each: [entry.op(*arguments) for arguments in each], *samples)
    assert_matches(translate(call, call.tensors)(*call.tensors), [entry.reference(*arguments) for arguments in samples])


def test_odd_rois():
    features, rois = roi_inputs()
    program = translate(Call(roi_align, features, rois), (features, rois))
    reference = OPS_BY_NAME["torchvision::roi_align"].reference
    for box in [(1, math.nan, 3, 4), (1, 2, math.inf, 4), (3, 1, 3, 5), (6, 1, 1, 6), (6, 6, 1, 1), (2, 2, 2.3, 2.4)]:
        rois[1, 1:] = torch.tensor(box)
        assert_matches(program(features, rois)[0], reference(features, rois, 1.0, 2, 2, -1, True), str(box))
    # That check is the runtime's, and the last one for Python 3.10 lacks it.
    for index in (-1, 1, math.nan) if Version(version("onnxruntime")) >= Version("1.24") else ():
        rois[1, 0] = index
        with pytest.raises(Exception, match=r"batch_indices.*out of range"):
            program(features, rois)


def test_a_model_takes_the_stand_ins_only_with_the_table():
    inputs = apart_by_class()
    call = Call(batched_nms, *inputs)
    assert translate(call, inputs)(*inputs)[0].tolist() == [0, 1]
    stock = torch.onnx.export(call, inputs, dynamo=True, verbose=False)
    assert stock(*inputs)[0].tolist() == batched_nms(*inputs).tolist() == [0]


@pytest.mark.filterwarnings("ignore")
def test_the_legacy_exporter_still_works():
    import onnxruntime

    inputs, file = (*ranked([BOX] * 3), torch.tensor([0, 1, 0])), io.BytesIO()
    torch.onnx.export(Call(batched_nms, *inputs), inputs, file, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    feed = {given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), inputs, strict=True)}
    assert session.run(None, feed)[0].tolist() == [0, 1]


@pytest.mark.onnx
@pytest.mark.parametrize("name", ["roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_an_op_with_no_translation_says_so(name):
    call = Call(getattr(torchvision.ops, name), *roi_inputs(), 2)
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"torchvision::{name} has no ONNX translation"):
        translate(call, call.tensors)


@pytest.mark.onnx
def test_deform_conv2d_is_left_to_onnxscript():
    inputs = deform_conv2d_inputs()
    assert_matches(translate(Call(deform_conv2d, *inputs), tuple(inputs))(*inputs)[0], deform_conv2d(*inputs))


@pytest.mark.onnx
def test_a_negative_threshold_is_refused():
    call = Call(nms, *ranked([BOX] * 2), -0.1)
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"iou_threshold is -0.1, but .* needs at least 0"):
        translate(call, call.tensors)


@pytest.mark.onnx
def test_float64_boxes_get_a_warning():
    call = Call(nms, *ranked([BOX] * 2, torch.float64), 0.5)
    with pytest.warns(UserWarning, match="IoU is computed in float32"):
        assert translate(call, call.tensors)(*call.tensors)[0].tolist() == [0]


@pytest.mark.onnx
@pytest.mark.parametrize("reduce", [torch.amin, torch.amax])
def test_a_reduction_of_all_axes_needs_the_mend(reduce):
    values = torch.tensor([[2.0, 7.0], [-1.0, 3.0]])
    call = Call(lambda x: (reduce(x), reduce(x, 1), reduce(x, [0], True)), values)
    assert_matches(translate(call, (values,))(values), call(values))
    with pytest.raises(torch.onnx.OnnxExporterError, match="'dim' is not provided"):
        torch.onnx.export(call, (values,), dynamo=True, verbose=False)


@pytest.mark.onnx
def test_a_stable_sort_orders_ties_and_nans_as_eager_does():
    def sorts(x):
        ways = [(each, dim, down) for each in (x, x > 1, x[:0], x[0, 0]) for dim in (0, -1) for down in (False, True)]
        return [part for each, dim, down in ways for part in each.sort(stable=True, dim=dim, descending=down)]

    values = torch.tensor([[2, math.nan, math.inf, 2, -math.inf, math.nan, 0], [2, 1, math.nan, -1, 1, math.nan, 0]])
    call = Call(sorts, values)
    torch.testing.assert_close(list(translate(call, (values,))(values)), call(values), equal_nan=True)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"pip install 'inductor-detops\[onnx\]'"):
        onnx_translation_table()
