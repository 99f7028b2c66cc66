"""Our convolution kernel, and the fix for ATen's when a size depends on data."""

import copy
import re

import pytest
import torch
from torch import nn
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d

import inductor_detops
from inductor_detops.convolution import choice
from tests.compiling import run_and_list_kernels
from tests.threads import on_threads


def assert_at_rounding_level(actual, exact, bound=1e-5):
    assert (actual.double() - exact).abs().max() <= bound * exact.abs().max()


# images, channels, filters, height, width, window, stride, padding
SHAPES = [
    (1, 64, 64, 23, 30, (3, 3), (1, 1), (1, 1)),  # Winograd, with partial tiles
    (3, 80, 37, 14, 13, (3, 3), (1, 1), (0, 2)),
    (1, 304, 100, 40, 36, (3, 3), (1, 1), (1, 1)),
    (2, 64, 33, 37, 35, (3, 3), (1, 1), (1, 1)),  # more tiles than a round of the weight's gradient
    (40, 64, 48, 14, 13, (3, 3), (1, 1), (1, 1)),  # in bf16, large tiles
    (30, 48, 64, 14, 14, (3, 3), (1, 1), (1, 1)),  # tiles that are halved down, across and both ways
    (60, 64, 64, 2, 17, (3, 3), (1, 1), (1, 1)),  # and none that is whole
    (2, 64, 64, 3, 5, (3, 3), (1, 1), (1, 1)),  # too small for it
    (1, 3, 20, 33, 41, (7, 7), (2, 2), (3, 3)),
    (2, 300, 3, 9, 11, (1, 1), (1, 1), (0, 0)),
    (1, 17, 70, 12, 7, (1, 1), (2, 2), (0, 0)),
    (1, 33, 90, 5, 7, (1, 1), (1, 1), (0, 0)),  # in bf16, an odd last pair
    (3, 270, 203, 5, 5, (1, 1), (1, 1), (0, 0)),  # so few pixels that each task packs its own weight
    (1, 1100, 140, 5, 9, (1, 1), (1, 1), (0, 0)),  # and in chunks
    (2, 250, 39, 2, 5, (1, 1), (1, 1), (0, 0)),  # dot products, with pixels, filters and channels left over
    (1, 150, 300, 49, 47, (3, 3), (2, 2), (1, 1)),  # chunks of a weight that is packed first
    (1, 16, 8, 30, 33, (3, 3), (1, 1), (1, 1)),  # few channels
    (2, 40, 9, 1, 1, (3, 3), (1, 1), (1, 1)),  # one pixel
    (1, 5, 9, 6, 8, (2, 5), (3, 1), (4, 6)),  # windows that lie wholly in the padding
    (0, 8, 8, 5, 5, (3, 3), (1, 1), (1, 1)),
]


def _convolve_all(cases):
    return [torch.conv2d(*case) for case in cases]


def _cases(dtype):
    torch.manual_seed(0)
    return [
        (torch.randn(n, c, h, w).to(dtype), torch.randn(o, c, *window).to(dtype), torch.randn(o).to(dtype), stride, pad)
        for n, c, o, h, w, window, stride, pad in SHAPES
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernel_is_right_to_rounding(enabled, monkeypatch, dtype):
    monkeypatch.setitem(vars(choice), "onednn_is_faster", lambda _: False)
    cases = _cases(dtype)
    results, kernels = run_and_list_kernels(torch.compile(_convolve_all, fullgraph=True), cases)
    assert kernels.count("convolution") == len(SHAPES) - (torch.__version__ < "2.12")  # It drops the empty batch's.
    for result, (image, weight, bias, *options) in zip(results, cases, strict=True):
        exact = torch.conv2d(image.double(), weight.double(), bias.double(), *options)
        assert (result.shape, result.dtype) == (exact.shape, dtype)
        if exact.numel():
            assert_at_rounding_level(result, exact, max(1e-5, torch.finfo(dtype).eps))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradients_are_right_to_rounding_on_any_number_of_threads(enabled, monkeypatch, dtype):
    monkeypatch.setitem(vars(choice), "onednn_is_faster", lambda _: False)

    def gradients(function, precision):
        cases = [(*(t.to(precision).requires_grad_() for t in case[:3]), *case[3:]) for case in _cases(dtype)]
        results = function(cases)
        given = [torch.randn(result.shape).to(dtype).to(precision) for result in results]
        return torch.autograd.grad(results, [tensor for case in cases for tensor in case[:3]], given)

    compiled = torch.compile(_convolve_all, fullgraph=True)
    results, kernels = run_and_list_kernels(gradients, compiled, dtype)
    assert kernels.count("weight_gradient") == len(SHAPES)
    for result, exact in zip(results, gradients(_convolve_all, torch.float64), strict=True):
        assert (result.shape, result.dtype) == (exact.shape, dtype)
        if exact.numel():
            assert_at_rounding_level(result, exact, max(1e-5, 2 * torch.finfo(dtype).eps))
    with on_threads(torch.get_num_threads() + 2):
        again = gradients(compiled, dtype)
    torch.testing.assert_close(again[1::3], results[1::3], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_window_of_zeros_gives_exactly_zero(enabled, monkeypatch, dtype):
    monkeypatch.setitem(vars(choice), "onednn_is_faster", lambda _: False)
    torch.manual_seed(0)
    image, weight = torch.randn(40, 64, 14, 13).to(dtype), torch.randn(32, 64, 3, 3).to(dtype)
    image *= torch.rand(40, 1, 14, 13) < 0.1
    image[:20, :-1] = 0
    (result,), kernels = run_and_list_kernels(torch.compile(_convolve_all), [(image, weight, None, 1, 1)])
    exact = torch.conv2d(image.double(), weight.double(), None, 1, 1)
    assert kernels == ["convolution"] and 0.2 < (exact == 0).float().mean() < 0.8
    assert not result[exact == 0].any()
    assert_at_rounding_level(result, exact, max(1e-5, torch.finfo(dtype).eps))


def test_winograd_spreads_an_outlier_over_its_tile_and_the_setting_avoids_that():
    torch.manual_seed(0)
    image, weight = torch.randn(1, 64, 24, 24), torch.randn(64, 64, 3, 3) / 24
    image[0, 0, 13, 13] = 1e6
    exact, errors = torch.conv2d(image.double(), weight.double(), None, 1, 1), {}
    for fast in (True, False):
        compiled = inductor_detops.compile(_convolve_all, settings=inductor_detops.Settings(fast_convolution=fast))
        errors[fast] = (compiled([(image, weight, None, 1, 1)])[0] - exact).abs().amax((0, 1))
        errors[fast][12:15, 12:15] = 0  # The windows that hold it.
    assert errors[False].max() < 1e-5 < errors[True].max() < 1e-6 * 1e6
    errors[True][12:16, 12:16] = 0
    assert errors[True].max() < 1e-4


def _block(norm):
    torch.manual_seed(0)
    block = Bottleneck(256, 64, norm_layer=norm).eval()
    for name, tensor in block.state_dict().items():
        if name.startswith("bn") and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return block, torch.randn(2, 256, 18, 17)


@pytest.mark.parametrize("norm", [FrozenBatchNorm2d, nn.BatchNorm2d])
@torch.no_grad()
def test_a_residual_block_is_three_calls_and_follows_its_weights(enabled, norm):
    block, image = _block(norm)
    compiled = torch.compile(block, fullgraph=True)
    _, (source,) = torch._inductor.utils.run_and_get_code(compiled, image)
    calls = source[source.index("def call") :]
    assert calls.count("  cpp_detops_convolution_") == 3
    assert calls.count("  cpp_fused") == 2  # They change the layout of the input and of the result.
    for _ in range(2):
        assert_at_rounding_level(compiled(image), copy.deepcopy(block).double()(image.double()))
        block.conv2.weight.mul_(-2), block.bn3.running_mean.add_(1)
        block.conv1.weight.data.neg_(), block.bn2.running_var.data.mul_(2)  # No version counter sees these.
    image[0, 0, 0, 0] = torch.nan
    assert compiled(image)[0, :, 0, 0].isnan().all()


@torch.no_grad()
@pytest.mark.slow
def test_under_autocast_the_kernel_reads_fp32_weights_and_residuals(enabled, monkeypatch):
    monkeypatch.setitem(vars(choice), "onednn_is_faster", lambda _: False)
    block, image = _block(FrozenBatchNorm2d)
    blocks = nn.Sequential(block, block)
    exact = copy.deepcopy(blocks).double()(image.double())
    with torch.autocast("cpu"):
        result, (source,) = torch._inductor.utils.run_and_get_code(torch.compile(blocks, fullgraph=True), image)
        expected = blocks(image)
    assert result.dtype == expected.dtype
    assert (result - exact).norm() <= (expected - exact).norm()
    # The image, and the results of the first two layers of each block. No weight, and not the first block's result.
    assert set(re.findall(r"\(([1-9]\d*, \d+, \d+), .*bfloat16", source)) == {"2, 256, 18", "2, 64, 18"}
    assert len(re.findall(r"\(2, 256, 18, 17\).*bfloat16", source)) == 1


def _spent(x, w):
    first = torch.conv2d(x, w)
    for _ in range(3):
        first = torch.conv2d(torch.conv2d(torch.conv2d(first, w), w), w) + first
    return (first,)


def _returned(x, w):
    first = torch.conv2d(x, w)
    return torch.conv2d(x, -2 * w) + first, first[:, 1:]


def _read_later(x, w):
    first = torch.conv2d(x, w)
    return torch.conv2d(x, -2 * w) + first, torch.conv2d(first, w)


def _also_the_input(x, w):
    first = torch.conv2d(x, w)
    return (torch.conv2d(first, w.repeat(1, 1, 3, 3) / 9, padding=1) + first,)


@pytest.mark.parametrize("function", [_spent, _returned, _read_later, _also_the_input])
def test_a_result_overwrites_its_residual_only_if_that_is_spent(enabled, function):
    torch.manual_seed(0)
    inputs = torch.rand(1, 8, 40, 40), torch.randn(8, 8, 1, 1) / 4
    results, (source,) = torch._inductor.utils.run_and_get_code(torch.compile(function, fullgraph=True), *inputs)
    torch.testing.assert_close(results, function(*inputs))
    in_place = re.findall(r"cpp_detops_convolution_\d+\(.*\b(buf\d+), \1, \d", source)
    assert len(in_place) == (3 if function is _spent else 0)


def test_gradients_of_a_residual_block(enabled):
    block, image = _block(FrozenBatchNorm2d)
    block.relu = nn.Softplus()  # A ReLU's gradient jumps where rounding changes a sign.

    def gradients(module, image):
        image = image.requires_grad_()
        return torch.autograd.grad(module(image).square().sum(), [image, *module.parameters()])

    results, kernels = run_and_list_kernels(gradients, torch.compile(block, fullgraph=True), image)
    assert sorted(kernels) == ["convolution"] * 6 + ["weight_gradient"] * 3
    for result, exact in zip(results, gradients(copy.deepcopy(block).double(), image.detach().double()), strict=True):
        assert_at_rounding_level(result, exact)


def _read_by_stride(image, weight):
    result = torch.conv2d(image, weight, padding=1)
    return result.as_strided((2, 8, 3, 3), (288, 36, 12, 2)) + 1, result.sigmoid().flatten(2).as_strided((9,), (5,)) * 2


def _reinterpreted(image, weight):
    first, second = (torch.conv2d(image, weight * sign, padding=1) for sign in (1, -1))
    return torch.view_as_complex(first.view(2, 8, 6, 3, 2)), second.view(torch.int16)[..., 1::2] < 0


def _in_a_branch(image, weight):
    operands = torch.conv2d(image, weight, padding=1), weight
    return torch.cond(image.sum() > 0, lambda x, w: torch.conv2d(x, w, padding=1).relu(), lambda x, w: x * 2, operands)


@pytest.mark.parametrize(
    ("function", "options"),
    [(_read_by_stride, {}), (_reinterpreted, {}), (_in_a_branch, {}), (_read_by_stride, {"fallback_by_default": True})],
)
def test_code_that_depends_on_eagers_strides(enabled, function, options):
    torch.manual_seed(0)
    inputs = torch.rand(2, 8, 6, 6), torch.randn(8, 8, 3, 3) / 8
    torch.testing.assert_close(torch.compile(function, fullgraph=True, options=options)(*inputs), function(*inputs))


class MaskHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(16, 32, 3, padding=1)
        self.head = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(32, 32, 2, 2), nn.Conv2d(32, 5, 1)
        )

    def forward(self, images, chosen):
        return self.head(self.stem(images)[chosen])


def _mask_head():
    torch.manual_seed(0)
    return MaskHead().eval(), torch.randn(6, 16, 14, 14)


@pytest.mark.slow
def test_gradients_through_a_data_dependent_selection(enabled):
    head, images = _mask_head()

    def gradients(function):
        return torch.autograd.grad(function(images, torch.arange(6) < 3).square().mean(), list(head.parameters()))

    torch.testing.assert_close(gradients(torch.compile(head, fullgraph=True)), gradients(head))


@pytest.mark.parametrize(
    ("form", "fast"),
    [
        ("compiled", True),
        ("compiled", False),
        ("frozen", True),
        pytest.param("packaged", False, marks=pytest.mark.slow),
        pytest.param("packaged", True, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_after_a_data_dependent_selection(form, fast, tmp_path):
    head, images = _mask_head()
    with (
        inductor_detops.enable(inductor_detops.Settings(fast_convolution=fast)),
        torch._inductor.config.patch(freezing=form == "frozen"),
    ):
        if form == "packaged":
            program = torch.export.export(head, (images, torch.arange(6) < 3))
            path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "head.pt2"))
            run = torch._inductor.aoti_load_package(path)
        else:
            run = torch.compile(head, fullgraph=True)
        for count in (3, 1, 0, 6):
            chosen = torch.arange(6) < count
            torch.testing.assert_close(run(images, chosen), head(images, chosen))
