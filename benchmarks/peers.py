"""ONNX Runtime and OpenVINO with torch's number of threads, and their NMS and ``roi_align`` on torch's own memory.

Each op's function returns the forms that are worth trying, by name. The fastest is the one that gets timed.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

Forms = dict[str, Callable[[], Any]]
Arrays = dict[str, np.ndarray]


def onnxruntime_session(model: bytes | os.PathLike[str]) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as the library starts
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # It warns of every mask that torchvision's export pastes.
    # Its threads would spin on into the next candidate's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def import_openvino() -> Any:
    # Importing its model converter sends a usage event, unless this cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def openvino_request(model: Any, precision: str = "f32") -> Any:
    """Left to itself, OpenVINO computes in bf16 wherever the CPU can."""
    options = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        # Otherwise it takes one thread a core, whatever the number above.
        "ENABLE_HYPER_THREADING": True,
    }
    return import_openvino().Core().compile_model(model, "CPU", options).create_infer_request()


def _onnxruntime(nodes: list[Any], inputs: Arrays, constants: Arrays, result_type: int) -> Callable[[], np.ndarray]:
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        nodes,
        "peer",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, value.shape) for name, value in inputs.items()],
        [helper.make_tensor_value_info("result", result_type, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8)
    session = onnxruntime_session(model.SerializeToString())
    return lambda: session.run(["result"], inputs)[0]


def onnxruntime_nms(boxes: Tensor, scores: Tensor, threshold: float) -> Forms:
    from onnx import TensorProto, helper

    # The op takes y before x, which makes no difference to an IoU.
    inputs = {"boxes": boxes[None].numpy(), "scores": scores[None, None].numpy()}
    constants = {"most": np.array([len(boxes)]), "threshold": np.float32([threshold])}
    node = helper.make_node("NonMaxSuppression", [*inputs, *constants], ["result"])
    run = _onnxruntime([node], inputs, constants, TensorProto.INT64)
    return {"NonMaxSuppression": lambda: run()[:, 2]}


def onnxruntime_roi_align(features: Tensor, rois: Tensor, size: int, scale: float, ratio: int) -> Forms:
    from onnx import TensorProto, helper

    # The op has one layout. A channels-last map is converted here, outside the timing.
    inputs = {"features": features.contiguous().numpy(), "boxes": rois[:, 1:].contiguous().numpy()}
    node = helper.make_node(
        "RoiAlign",
        [*inputs, "images"],
        ["result"],
        coordinate_transformation_mode="output_half_pixel",
        output_height=size,
        output_width=size,
        sampling_ratio=ratio,
        spatial_scale=scale,
    )
    return {"RoiAlign": _onnxruntime([node], inputs, {"images": rois[:, 0].long().numpy()}, TensorProto.FLOAT)}


def _openvino(build: Callable[..., Any], *inputs: np.ndarray, outputs: int = 1) -> Callable[[], Any]:
    openvino = import_openvino()
    from openvino import opset13

    parameters = [opset13.parameter(value.shape, np.float32) for value in inputs]
    model = openvino.Model(build(opset13, *parameters).outputs()[:outputs], parameters)
    request = openvino_request(model)
    for index, value in enumerate(inputs):
        request.set_input_tensor(index, openvino.Tensor(value, shared_memory=True))

    def run(_kept_alive: Any = inputs) -> Any:
        results = request.infer(share_outputs=True).to_tuple()
        return results if outputs > 1 else results[0]

    return run


def openvino_nms(boxes: Tensor, scores: Tensor, threshold: float) -> Forms:
    def build(op: Any, *parameters: Any) -> Any:
        limits = np.int64(len(boxes)), np.float32(threshold), np.finfo(np.float32).min
        # Sorting is across classes and images. There is one of each, which comes out in order anyway.
        return op.non_max_suppression(*parameters, *map(op.constant, limits), sort_result_descending=False)

    run = _openvino(build, boxes[None].numpy(), scores[None, None].numpy())
    return {"NonMaxSuppression": lambda: run()[:, 2]}


def openvino_nms_rotated(boxes: Tensor, scores: Tensor, threshold: float) -> Forms:
    def build(op: Any, *parameters: Any) -> Any:
        limits = np.int64(len(boxes)), np.float32(threshold), np.finfo(np.float32).min
        return op.nms_rotated(*parameters, *map(op.constant, limits), sort_result_descending=False, clockwise=False)

    in_radians = torch.cat([boxes[:, :4], boxes[:, 4:].deg2rad()], 1)
    run = _openvino(build, in_radians[None].numpy(), scores[None, None].numpy())
    return {"NMSRotated": lambda: run()[:, 2]}


def openvino_soft_nms(boxes: Tensor, scores: Tensor, sigma: float, min_score: float) -> Forms:
    def build(op: Any, *parameters: Any) -> Any:
        # Its decay is exp(-iou² / 2σ), and an IoU of 1 turns off its hard suppression.
        limits = np.int64(len(boxes)), np.float32(1), np.float32(min_score), np.float32(sigma / 2)
        return op.non_max_suppression(*parameters, *map(op.constant, limits), sort_result_descending=False)

    run = _openvino(build, boxes[None].numpy(), scores[None, None].numpy(), outputs=2)
    return {"NonMaxSuppression": lambda: [torch.from_numpy(each[:, 2]) for each in run()]}


def openvino_roi_align(features: Tensor, rois: Tensor, size: int, scale: float, ratio: int) -> Forms:
    """Its kernel is vectorised only in the layouts of its convolutions and pools, and takes the layout of the layer
    before it. So a layer that changes no value can make the whole several times faster."""
    channels_last = not features.is_contiguous()
    ones = np.ones((features.shape[1], 1, 1, 1, 1), np.float32)
    layers = {
        "ROIAlign": lambda op, x: x,
        "ROIAlign behind a 1×1 pool": lambda op, x: op.avg_pool(x, [1, 1], [0, 0], [0, 0], [1, 1], True),
        "ROIAlign behind an identity convolution": lambda op, x: op.group_convolution(
            x, ones, [1, 1], [0, 0], [0, 0], [1, 1]
        ),
    }

    def form(layer: Callable[..., Any]) -> Callable[[], Any]:
        def build(op: Any, x: Any, boxes: Any) -> Any:
            x = op.transpose(x, np.array([0, 3, 1, 2])) if channels_last else x
            return op.roi_align(layer(op, x), boxes, rois[:, 0].int().numpy(), size, size, ratio, scale, "avg")

        stored = features.permute(0, 2, 3, 1) if channels_last else features
        return _openvino(build, stored.numpy(), rois[:, 1:].contiguous().numpy())

    return {name: form(layer) for name, layer in layers.items()}
