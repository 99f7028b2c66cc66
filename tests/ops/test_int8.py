"""The two ops of a quantised program, against references in integers and in torchvision's RoIAlign."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
import torchvision

import inductor_detops.ops  # noqa: F401
from inductor_detops.decompositions import int8
from tests.compiling import run_python

detops = torch.ops.detops
# The input's shape, then filters, window, stride, padding and dilation.
LAYERS = [
    ((1, 3, 23, 18), 64, (7, 7), (2, 2), (3, 3), (1, 1)),
    ((2, 16, 9, 11), 70, (3, 3), (1, 1), (1, 1), (1, 1)),
    ((3, 5, 8, 7), 3, (1, 1), (1, 1), (0, 0), (1, 1)),
    ((1, 8, 9, 9), 33, (1, 1), (2, 2), (0, 0), (1, 1)),
    ((1, 6, 12, 10), 17, (3, 2), (1, 2), (4, 1), (2, 3)),
    ((1, 4, 1, 1), 48, (3, 3), (1, 1), (1, 1), (1, 1)),
    ((13, 128, 7, 7), 130, (7, 7), (1, 1), (0, 0), (1, 1)),
    ((1, 1024, 20, 20), 390, (1, 1), (1, 1), (0, 0), (1, 1)),  # Groups of four panels and of three.
    ((0, 8, 5, 5), 16, (3, 3), (1, 1), (1, 1), (1, 1)),
]


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)


def layer(shape, filters, window, stride, padding, dilation, dtype=torch.uint8, adds=True):
    """The op's arguments, and the result that they must give."""
    torch.manual_seed(0)
    input, weight = random_bytes(*shape), torch.randint(-128, 128, (filters, shape[1], *window), dtype=torch.int8)
    padded = F.pad(input.long(), (padding[1], padding[1], padding[0], padding[0]), value=77)
    sums = F.conv2d(padded, weight.long(), None, stride, 0, dilation)
    scale, shift = torch.rand(filters) / 100 / weight[0].numel() ** 0.5, torch.rand(filters) * 100
    residual = random_bytes(*sums.shape) if adds else None
    result = (sums * scale[:, None, None] + shift[:, None, None] + (residual * 0.25 if adds else 0)).clamp(9, 200)
    options = window, stride, padding, dilation, 77, 9.0, 200.0, dtype
    expected = result.round().to(dtype) if dtype == torch.uint8 else result
    return [input, int8.pack_weight(weight), scale, shift, residual, 0.25, *options], expected


def check_layers(*kind):
    for each in LAYERS:
        arguments, expected = layer(*each, *kind)
        for function in (detops.int8_convolution, int8.int8_convolution):
            torch.testing.assert_close(function(*arguments), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [(torch.uint8, True), (torch.float32, False)], ids=str)
def test_a_convolution_is_exact(kind):
    check_layers(*kind)


def test_any_layout_is_read():
    arguments, expected = layer(*LAYERS[1])
    arguments[0], arguments[4] = arguments[0].contiguous(), arguments[4].contiguous()
    assert torch.equal(detops.int8_convolution(*arguments), expected)


def test_a_weight_may_start_inside_a_cache_line_as_a_packages_does():
    for each in LAYERS:
        arguments, expected = layer(*each)
        weight = arguments[1]
        arguments[1] = F.pad(weight.flatten(), (16, 0))[16:].view(weight.shape)
        assert arguments[1].data_ptr() % 64 == 16
        assert torch.equal(detops.int8_convolution(*arguments), expected)


def check_extremes():
    weight = int8.pack_weight(torch.tensor([-128, 127], dtype=torch.int8).view(2, 1, 1, 1).expand(2, 65536, 1, 1))
    input, options = torch.full((1, 65536, 1, 1), 255, dtype=torch.uint8), ([1, 1], [1, 1], [0, 0], [1, 1], 0)
    scale, shift = torch.full((2,), 2.0**-16), torch.zeros(2)
    result = detops.int8_convolution(input, weight, scale, shift, None, 0.0, *options, -1e9, 1e9, torch.float32)
    assert result.flatten().tolist() == [-128 * 255, 127 * 255]


def test_the_largest_products_neither_saturate_nor_overflow():
    check_extremes()


@pytest.mark.parametrize(
    "index, change, message",
    [
        (0, lambda input: input.float(), "input has dtype torch.float32"),
        (0, lambda input: input[:, :8], r"weight has shape \[2,3,12,64,4\], but \[2,3,6,64,4\]"),
        (0, lambda input: input[:, :, :0], "the result's height is 0"),
        (3, lambda shift: shift[:5], "shift has shape"),
        (3, lambda shift: shift[:1].expand(70), "shift has strides"),
        (4, lambda residual: residual[:1], "residual has shape"),
        (7, lambda _: [0, 1], "stride is 0"),
        (12, lambda _: 256.0, "high is 256.0"),
    ],
)
def test_bad_arguments_are_refused(index, change, message):
    arguments, _ = layer(*LAYERS[1])
    arguments[index] = change(arguments[index])
    with pytest.raises(RuntimeError, match=message):
        detops.int8_convolution(*arguments)


def check_pooling(ratio=2, aligned=False):
    torch.manual_seed(0)
    maps, scales = [random_bytes(2, 147, 20, 24), random_bytes(2, 147, 10, 12).contiguous()], [0.25, 0.125]
    factors, zero_points = [1.3, 0.7], [120, 31]
    corners = torch.rand(40, 2) * 120 - 20  # Some reach beyond the map.
    rois = torch.cat([torch.randint(2, (40, 1)), corners, corners + torch.rand(40, 2) * 60], 1)
    levels = torch.randint(2, (40,))
    pooled = [
        torchvision.ops.roi_align((q.float() - zero) * factor, rois, (3, 5), scale, ratio, aligned)
        for q, zero, factor, scale in zip(maps, zero_points, factors, scales, strict=True)
    ]
    expected = (torch.stack(pooled)[levels, torch.arange(40)] + 100).clamp(0, 255)
    rois[0, 1], levels[1], expected[:2] = math.nan, 2, 100
    options = scales, 3, 5, ratio, aligned, factors, zero_points, 100
    for function in (detops.int8_roi_align, int8.int8_roi_align):
        torch.testing.assert_close(function(maps, rois, levels, *options).float(), expected, rtol=0, atol=0.501)
    assert detops.int8_roi_align(maps, rois[:0], levels[:0], *options).shape == (0, 147, 3, 5)
    rois[2, 0] = 2
    with pytest.raises(RuntimeError, match=r"rois\[2\] has batch index 2"):
        detops.int8_roi_align(maps, rois, levels, *options)


@pytest.mark.parametrize("options", [(2, False), (0, True)], ids=str)
def test_pooling_is_the_rounded_result_of_roi_align(options):
    check_pooling(*options)


@pytest.mark.slow
@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="these are x86's")
@pytest.mark.parametrize("capability, vnni", [("avx512", False), ("avx2", True), ("avx2", False), ("default", False)])
def test_other_instruction_sets(capability, vnni):
    if capability == "avx512" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this CPU has no AVX-512")
    script = f"""
        from inductor_detops.kernels.cpu import signature
        from {__name__} import *

        if not {vnni}:
            whole = signature.standalone_source
            signature.standalone_source = lambda header: "#undef __AVX512VNNI__\\n#undef __AVXVNNI__\\n" + whole(header)
        check_layers(torch.uint8, True), check_extremes(), check_pooling()
    """
    run_python(script, env={**os.environ, "ATEN_CPU_CAPABILITY": capability})
