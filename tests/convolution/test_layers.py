"""The kinds of layer in modern detectors, and what the kernel does before and after the product."""

import copy
import itertools
import re

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F

import inductor_detops
from inductor_detops.convolution import choice
from tests.threads import on_threads

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def _on_our_kernel(monkeypatch):
    monkeypatch.setitem(vars(choice), "onednn_is_faster", lambda _: False)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def conv(channels, filters, window=1, stride=1, **options):
    return nn.Conv2d(channels, filters, window, stride, **{"padding": window // 2, **options})


class Model(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        # In the kernel's own layout, so that any other call in the wrapper is an op that was not fused.
        return [result.contiguous(memory_format=torch.channels_last) for result in self.function(self.layers, *inputs)]


def each_on_its_input(layers, *inputs):
    return [layer(input) for layer, input in zip(layers, inputs, strict=True)]


def check(model, *inputs, dtype=torch.float32, **options):
    """Holds the results to fp64's. Returns the compiled model, its calls of our kernel and its other calls."""
    model, inputs = model.eval().to(dtype), [input.to(dtype) for input in inputs]
    compiled = inductor_detops.compile(model, fullgraph=True, **options)
    results, (source,) = run_and_get_code(compiled, *inputs)
    for result, exact in zip(results, copy.deepcopy(model).double()(*[x.double() for x in inputs]), strict=True):
        assert (result.shape, result.dtype) == (exact.shape, dtype)
        assert (result - exact).abs().max() <= max(1e-5, torch.finfo(dtype).eps) * exact.abs().max()
    calls = re.findall(r"^ +(?:\w+ = )?((?:cpp_|extern_kernels|torch\.ops)[\w.]+)\(", source.split("def call")[1], re.M)
    others = [call for call in calls if not call.startswith("cpp_detops_convolution")]
    return compiled, len(calls) - len(others), others


@DTYPES
def test_depthwise_grouped_and_dilated_layers_on_any_number_of_threads(dtype):
    cases = [
        (conv(72, 72, 5, groups=72), image(2, 72, 19, 23)),
        (conv(128, 128, 3, 2, groups=128), image(1, 128, 61, 60)),
        (conv(3, 3, 3, groups=3, dilation=2), torch.randn(1, 3, 9, 8)),
        (conv(20, 20, 7, groups=20), image(5, 20, 1, 2)),
        (conv(64, 96, 3, groups=4), image(1, 64, 30, 27)),
        (conv(18, 27, 3, 2, groups=3), image(2, 18, 12, 11)),
        (conv(32, 160, groups=2), image(1, 32, 7, 7)),
        (conv(4, 16, 3, groups=2), image(1, 4, 8, 9)),
        (conv(144, 200, 3), image(1, 144, 19, 22)),  # so few of Winograd's tiles that they are transformed first
        (conv(64, 64, 3, dilation=(2, 3), padding=(2, 3)), image(1, 64, 25, 31)),
        (conv(64, 130, 3), image(1, 64, 20, 20)),
        (conv(32, 32, 5, groups=32, dilation=(1, 2)), image(2, 32, 30, 70)),  # read in place, but for its border
        (conv(170, 37), image(3, 170, 1, 1)),
        (conv(21, 1, 1, 2), image(1, 21, 40, 33)),
        (conv(600, 200), image(1, 600, 10, 10)),
        (conv(3, 16, 3, 2), torch.randn(2, 3, 64, 70)),
    ]
    layers, inputs = zip(*cases, strict=True)
    compiled, ours, others = check(Model(each_on_its_input, *layers), *inputs, dtype=dtype)
    assert ours == len(cases) and all("convolution" not in call or "cpp_fused" in call for call in others)
    inputs = [input.to(dtype) for input in inputs]
    with torch.compiler.set_stance("fail_on_recompile"):
        expected = compiled(*inputs)
    with on_threads(32):
        torch.testing.assert_close(compiled(*inputs), expected, rtol=0, atol=0)


ACTIVATIONS = [
    nn.ReLU(),
    nn.ReLU6(),
    nn.Hardtanh(-0.5, 2),
    nn.LeakyReLU(0.1),
    nn.Hardsigmoid(),
    nn.Hardswish(),
    nn.Sigmoid(),
    nn.SiLU(),
    nn.GELU(),
    nn.GELU("tanh"),
]


def test_each_activation_is_fused_and_is_eagers_for_any_number():
    layers = [nn.Sequential(conv(19, 19, groups=19, bias=False), activation) for activation in ACTIVATIONS]
    for layer in layers:
        layer[0].weight.fill_(1)
    model = Model(lambda layers, x: [layer(x) for layer in layers], *layers)
    compiled, ours, others = check(model, 4 * image(1, 19, 20, 20))
    assert (ours, others) == (len(layers), [])

    values = 4 * image(1, 19, 20, 20)
    values[0, 0, 0, :12] = torch.tensor([0, 1e-30, 3, -3, 30, -30, 100, -100, 1e10, -1e10, 3e38, torch.nan])
    for result, activation in zip(compiled(values), ACTIVATIONS, strict=True):
        exact = activation(values.double()).float()
        torch.testing.assert_close(result, exact, rtol=1e-6, atol=5e-7, equal_nan=True)


def _read_twice(layers, x):
    y = layers[0](x)
    return [F.silu(y) + y]


def _gate_is_returned(layers, x):
    y = layers[0](x)
    gate = y.sigmoid()
    return [y * gate, gate]


@pytest.mark.parametrize(
    "function",
    [
        _read_twice,
        _gate_is_returned,
        lambda layers, x: [layers[0](x) * x.sigmoid(), layers[1](x).clamp(1, -1), (layers[2](x) + 3).clamp(0, 5) / 6],
        lambda layers, x: [F.silu(layers[0](x).relu()), torch.add(F.silu(layers[1](x)), x, alpha=2)],
    ],
    ids=["read twice", "gate returned", "other numbers", "two in a row"],
)
def test_what_only_resembles_an_epilogue(function):
    assert check(Model(function, conv(8, 8), conv(8, 8), conv(8, 8)), image(1, 8, 6, 6))[2]


def _cross_stage(layers, x, coarse):
    first, second = F.silu(layers[0](x)).chunk(2, 1)
    third = second + F.silu(layers[2](F.silu(layers[1](second))))
    joined = torch.cat([F.interpolate(coarse, scale_factor=2), torch.cat([first, second, third], 1)], 1)
    lateral = layers[6](x) + F.interpolate(coarse, x.shape[2:])
    return [layers[3](joined), layers[4](joined), layers[5](joined), lateral, layers[7](F.pad(first, (0, 1, 2, 1)))]


def cross_stage():
    readers = conv(80, 40), conv(80, 48, 3), conv(80, 24, 3, 2)
    return Model(_cross_stage, conv(24, 32), conv(16, 8, 3), conv(8, 16, 3), *readers, conv(24, 32), conv(16, 5, 2, 2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_joining_splitting_upsampling_and_padding_copy_nothing(dynamic):
    compiled, ours, others = check(cross_stage(), image(2, 24, 22, 18), image(2, 32, 11, 9), dynamic=dynamic)
    # Of two inputs with sizes of their own, nothing says that one is twice the other.
    assert ours == 8 and (dynamic or others == [])
    inputs = image(3, 24, 6, 28), image(3, 32, 3, 14)
    torch.testing.assert_close(compiled(*inputs), compiled._orig_mod(*inputs))


@pytest.mark.slow
def test_under_autocast_they_copy_nothing_either():
    model, inputs = cross_stage(), (image(2, 24, 22, 18).bfloat16(), image(2, 32, 11, 9).bfloat16())
    exact = copy.deepcopy(model).double()(*[input.double() for input in inputs])
    with torch.autocast("cpu"):
        results, (source,) = run_and_get_code(inductor_detops.compile(model, fullgraph=True), *inputs)
        for result, expected, truth in zip(results, model(*inputs), exact, strict=True):
            assert result.dtype == expected.dtype and (result - truth).norm() <= 1.05 * (expected - truth).norm()
    assert "cpp_fused" not in source


def _not_for_the_kernel(layers, x, coarse):
    joined = torch.cat([x, x * 2], 1)
    rows, columns = [(torch.arange(2 * side).float() * 0.4).long() for side in coarse.shape[2:]]  # Twice the size.
    return [
        layers[0](joined),
        joined,
        layers[1](torch.cat([x[:, i : i + 1] * i for i in range(8)] * 2, 1)),
        layers[2](torch.cat([x, -x], 2)),
        layers[3](F.interpolate(coarse, scale_factor=3)),
        layers[3](torch.ops.aten._unsafe_index(coarse, [None, None, rows[:, None], columns])),
        layers[3](F.interpolate(coarse, scale_factor=(2, 4))),
        layers[3](F.interpolate(coarse, scale_factor=2, mode="bilinear")),
        layers[3](F.interpolate(coarse, scale_factor=4, mode="nearest-exact")),
        layers[3](F.pad(x, (1, 1, 1, 1), value=1)),
        layers[3](F.pad(x, (-1, 2))),
        layers[3](x[:, :, ::2, 1:].transpose(2, 3)),
        layers[3](x[:1, :, :1].expand(2, 8, 5, 7)),
        layers[2](x) + x[:, :1],
    ]


def test_sources_that_the_kernel_must_not_look_through():
    model = Model(_not_for_the_kernel, conv(16, 8), conv(16, 8), conv(8, 8), conv(8, 8, 3))
    assert check(model, image(2, 8, 6, 7), image(2, 8, 5, 6))[1] == 13


def test_norms_go_to_the_kernel_as_they_are():
    norms = nn.BatchNorm2d(20, eps=0.1), nn.BatchNorm2d(20, affine=False)
    for tensor in itertools.chain(*(norm.state_dict().values() for norm in norms)):
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    layers = [nn.Sequential(conv(8, 20, bias=bias), norm, nn.Hardswish()) for norm in norms for bias in (True, False)]
    model = Model(lambda layers, x: [layer(x) for layer in layers], *layers)
    assert check(model, image(1, 8, 5, 5))[1:] == (4, [])


def _transposed(layers, x, coarse, fine):
    return [
        layers[0](x),
        layers[1](torch.cat([x, F.interpolate(coarse, scale_factor=2)], 1)),
        layers[2](F.pad(coarse, (1, 0, 0, 2))),
        layers[3](coarse[:1, :, :1, :1]),
        layers[4](fine) + layers[5](x),
        layers[6](x) + fine,
    ]


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)])
def test_transposed_layers_with_the_ops_around_them(dtype, dynamic):
    def up(channels, filters, window, **options):
        return nn.ConvTranspose2d(channels, filters, window, window, **options)

    norm = nn.BatchNorm2d(21)
    for tensor in norm.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    layers = nn.Sequential(up(24, 21, 2), norm, nn.SiLU()), up(56, 1, (3, 2), bias=False), up(32, 40, (1, 4))
    model = Model(_transposed, *layers, up(32, 5, 2), conv(8, 8), up(24, 8, 2), up(24, 8, 2))
    inputs = image(2, 24, 10, 14), image(2, 32, 5, 7), image(2, 8, 20, 28)
    compiled, ours, _ = check(model, *inputs, dtype=dtype, dynamic=dynamic)
    assert ours == 2 + 3 + 1 + 2 + 1 + 2 + 2  # A call for each row of a window.
    if dynamic:
        inputs = image(3, 24, 4, 6), image(3, 32, 2, 3), image(3, 8, 8, 12)
        torch.testing.assert_close(compiled(*inputs), model(*inputs))


def test_transposed_layers_whose_weight_needs_no_rearranging():
    def spread(layers, x, by_place):
        return [layers[0](x[:, :1]), F.conv_transpose2d(x, by_place.permute(3, 2, 0, 1), stride=2)]

    model = Model(spread, nn.ConvTranspose2d(1, 1, 2, 2))
    assert check(model, image(2, 16, 6, 7), torch.randn(2, 2, 8, 16))[1] == 4


def _blocks_on_chosen_images(layers, x):
    x = layers[0](x[x[:, 0, 0, 0] > 0]).relu()
    aside = layers[1](x)  # It must come before the layer that overwrites its input, which does not need it.
    for first, second in (2, 3), (4, 5):
        x = (layers[second](layers[first](x).relu()) + x).relu()
    return [x, aside]


@pytest.mark.parametrize("cpp_wrapper", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_transposed_layer_and_blocks_that_overwrite_it_on_any_number_of_images(cpp_wrapper):
    model = Model(_blocks_on_chosen_images, nn.ConvTranspose2d(16, 16, 2, 2), *(conv(16, 16, 3) for _ in range(5)))
    compiled = inductor_detops.compile(model, fullgraph=True, options={"cpp_wrapper": cpp_wrapper})
    x = image(6, 16, 7, 9)
    _, (source,) = run_and_get_code(compiled, x)
    assert "cpp_detops_convolution" in source and "aten.convolution.default(" not in source
    for images in x, x.abs(), -x.abs():
        torch.testing.assert_close(compiled(images), model(images))


def test_a_transposed_layer_takes_no_memory_but_its_results():
    layer = nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2), nn.BatchNorm2d(8), nn.ReLU())
    compiled, _, _ = check(Model(each_on_its_input, layer), features := image(4, 8, 30, 30))
    with torch.profiler.profile(profile_memory=True) as profile:
        (result,) = compiled(features)
    changes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert result.nbytes <= sum(change for change in changes if change > 0) < 1.1 * result.nbytes


def _encoder(layers, x):
    tokens = layers[0](x).flatten(2).transpose(1, 2)
    return [layers[2](F.gelu(layers[1](tokens))).view(1, 9, 10, 12).permute(0, 3, 1, 2)]


@pytest.mark.parametrize("is_tuned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_linear_layers_behind_convolutions(is_tuned):
    model = Model(_encoder, conv(8, 16), nn.Linear(16, 40), nn.Linear(40, 12))
    _, ours, others = check(model, image(1, 8, 9, 10), options={"max_autotune_gemm": is_tuned})
    assert ours == 1 if is_tuned else (ours, others) == (3, [])


def test_scores_that_are_widened_before_their_sigmoid_stay_wide():
    def scores(x, weight):
        return torch.conv2d(x, weight).permute(0, 2, 3, 1).reshape(-1, 8).float().sigmoid()

    inputs = torch.randint(-3, 4, (1, 8, 6, 6)).bfloat16(), torch.randint(-1, 2, (8, 8, 1, 1)).bfloat16()  # Exact sums.
    result, (source,) = run_and_get_code(inductor_detops.compile(scores, fullgraph=True), *inputs)
    assert "cpp_detops_convolution" in source
    torch.testing.assert_close(result, scores(*inputs))


def test_a_factor_that_was_rounded_to_fp8_stays_rounded():
    def scaled(x, weight, factor):
        return torch.conv2d(x, weight) * factor.to(torch.float8_e4m3fn).float().view(1, 8, 1, 1)

    inputs = image(1, 8, 6, 6), torch.randn(8, 8, 1, 1), torch.randn(8)
    torch.testing.assert_close(inductor_detops.compile(scaled, fullgraph=True)(*inputs), scaled(*inputs))
