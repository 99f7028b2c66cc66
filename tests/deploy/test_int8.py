"""``quantize``: what becomes int8, how near its results stay, and what it refuses."""

import copy
import logging
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch._inductor.utils import run_and_get_code, run_and_get_cpp_code
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d, box_iou

import inductor_detops
from inductor_detops._core.cpu_levels import level_of
from inductor_detops.deploy import quantize
from tests.compiling import no_eager_kernels, run_python
from tests.detectors import assert_same_detections, photograph, small_mask_rcnn

pytest.importorskip("torchao")


class Network(nn.Module):
    """One of each thing that a two-stage detector's layers do. It finds nothing in a black image."""

    def __init__(self):
        super().__init__()
        self.stem = Conv2dNormActivation(3, 8, 5, stride=2, norm_layer=FrozenBatchNorm2d)
        self.body = Conv2dNormActivation(8, 8, dilation=2, activation_layer=None)
        self.down = Conv2dNormActivation(8, 8, stride=2, activation_layer=nn.ReLU6)
        self.lateral, self.shared = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, 3, padding=1)
        self.box = nn.Sequential(nn.Flatten(), nn.Linear(8 * 6, 16), nn.ReLU(), nn.Linear(16, 4))
        self.mask = nn.Sequential(nn.ConvTranspose2d(8, 6, (2, 3), (2, 3)), nn.ReLU(), nn.Conv2d(6, 2, 1))
        self.register_buffer("rois", torch.tensor([[0.0, 1, 2, 20, 25], [0, 9, 3, 30, 17], [0, 0, 0, 40, 32]]))
        for norm in (self.stem[1], self.body[1], self.down[1]):
            for value in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                value.data += 0.4 * torch.rand_like(value)

    def forward(self, images):
        fine = F.max_pool2d(self.stem(images[0][None] - 0.4), 3, 2, 1)
        block = self.body(fine)
        block += fine
        coarse = self.down(fine := block.relu_())
        fine = self.lateral(fine) + F.interpolate(coarse, fine.shape[2:])
        rois = self.rois[images[0][0, 0, :3] > 0]
        pooled = torchvision.ops.roi_align(fine, rois, (2, 3), 0.25, 2)
        maps = torch.cat([self.shared(level).view(-1) for level in (fine, coarse)])
        return [{"maps": maps, "deltas": self.box(pooled), "masks": self.mask(pooled), "boxes": rois[:, 1:] * 1.37}]


def pictures():
    return [photograph(name, (32, 40)) for name in ("astronaut", "coffee", "chelsea")]


def exported(model):
    return inductor_detops.export(model.eval(), pictures()[:1], fixed_size=True)


def calls(program):
    return Counter(str(node.target).split(".")[1] for node in program.graph.nodes if hasattr(node.target, "tags"))


def assert_near(actual, expected):
    """A step of a byte is 0.4% of a tensor's range, and up to seven layers add theirs."""
    for key, wanted in expected.items():
        torch.testing.assert_close(actual[key], wanted, rtol=0, atol=0.02 * float(wanted.detach().abs().max()))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return Network().eval()


@pytest.fixture(scope="module")
def program(network):
    return exported(network)


@pytest.fixture(scope="module")
def quantized(program):
    return quantize(program, iter(pictures()))


def test_every_layer_runs_on_bytes_with_what_follows_it(quantized):
    found = calls(quantized)
    assert (found["int8_convolution"], found["int8_roi_align"]) == (10, 1)
    assert found["round"] == 1  # Only the image is converted by an op of its own.
    assert not {"conv2d", "linear", "conv_transpose2d", "roi_align", "relu", "hardtanh", "rsqrt"} & set(found)
    weights = [value for value in quantized.state_dict.values() if value.dim() > 3]
    assert [weight.dtype for weight in weights] == [torch.int8] * 9


def test_a_stated_cpu_is_kept_and_warned_of(network, caplog):
    program = inductor_detops.export(network, pictures()[:1], fixed_size=True, cpu="x86-64-v3")
    assert level_of(quantize(program, pictures()[:1]).module()) == "x86-64-v3"
    assert "x86-64-v3 has no VNNI" in caplog.text


def test_results_stay_near_and_geometry_stays_exact(network, quantized):
    for image in pictures():
        (actual,), (expected,) = quantized.module()([image]), network([image])
        assert_near(actual, expected)
        assert torch.equal(actual["boxes"], expected["boxes"])
    assert quantized.module()([0 * image])[0]["masks"].shape == (0, 2, 4, 9)
    with pytest.raises(RuntimeError, match="exported for 32×40 alone"):
        quantized.module()([photograph()])


def test_the_model_and_its_program_stay_as_they_were(network, program, quantized):
    torch.manual_seed(0)
    expected = Network().eval()(pictures()[:1])
    for each in (network, program.module()):
        torch.testing.assert_close(each(pictures()[:1]), expected)


@pytest.mark.slow
@torch.no_grad()
def test_compiled_it_runs_our_kernels_alone(quantized):
    compiled, image = inductor_detops.compile(quantized.module(), fullgraph=True), pictures()[0]
    result, (source,) = run_and_get_code(compiled, [image])
    called = source.partition("def call(")[2]
    assert (called.count("cpp_detops_int8_convolution"), called.count("cpp_detops_int8_roi_align")) == (10, 1)
    assert "extern_kernels" not in called and "cpp_detops_convolution" not in called
    torch.testing.assert_close(result, quantized.module()([image]))
    with no_eager_kernels():
        nothing = compiled([0 * image])
    torch.testing.assert_close(nothing, quantized.module()([0 * image]))


@pytest.mark.slow
def test_it_is_saved_and_made_portable(quantized, tmp_path):
    images = pictures()[:1]
    expected = quantized.module()(images)
    torch.export.save(quantized, tmp_path / "int8.pt2")
    loaded = torch.export.load(tmp_path / "int8.pt2")
    torch.testing.assert_close(loaded.module()(images), expected, rtol=0, atol=0)
    assert_near(inductor_detops.decompose(loaded).module()(images)[0], expected[0])


@pytest.mark.slow
def test_a_layer_that_stays_in_fp32_is_named_unless_that_was_asked_for(network, caplog):
    model = copy.deepcopy(network)
    model.lateral = nn.Conv2d(8, 8, 1, groups=2)
    with caplog.at_level(logging.WARNING):
        quantized = quantize(exported(model), pictures(), keep_fp32=iter(["box.3", "mask"]))
    assert "6 layers run in int8, but 1 stay in fp32.\n  grouped or depthwise: lateral\n" in caplog.text
    found = calls(quantized)
    assert [found[name] for name in ("int8_convolution", "conv2d", "linear", "conv_transpose2d")] == [6, 2, 1, 1]
    assert_near(quantized.module()(pictures()[:1])[0], model(pictures()[:1])[0])


class Decoder(nn.Module):
    """A side of a box is the mean of a distribution over 16 cells."""

    def __init__(self, counts_calls=False):
        super().__init__()
        self.logits, self.mean = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 1, 1, bias=False)
        self.mean.weight.data = torch.arange(16.0).view(1, 16, 1, 1)
        self.register_buffer("calls", torch.zeros(()) if counts_calls else None)

    def forward(self, images):
        if self.calls is not None:
            self.calls += 1
        logits = self.logits(images[0][None])
        return [{"logits": logits, "sides": self.mean(logits.softmax(1))}]


def test_a_layer_that_decodes_boxes_stays_exact(caplog):
    model = Decoder()
    (found,) = quantize(exported(model), pictures()).module()(pictures()[:1])
    assert "1 layers run in int8, but 1 stay in fp32.\n  it decodes a distribution: mean\n" in caplog.text
    torch.testing.assert_close(found["sides"], model.mean(found["logits"].softmax(1)))


def test_a_model_that_changes_as_it_runs_is_refused_before_it_does():
    model = Decoder(counts_calls=True)
    with pytest.raises(ValueError, match="writes to calls as it runs"):
        quantize(exported(model), pictures())
    assert model.calls == 0


@pytest.mark.parametrize(
    "images, options, error, message",
    [
        (lambda image: [], {}, ValueError, "images is empty"),
        (lambda image: image, {}, TypeError, "images is a Tensor"),
        (lambda image: [image.byte()], {}, TypeError, "has dtype torch.uint8"),
        (lambda image: [image, image[:1]], {}, RuntimeError, r"Calibration image 1 cannot be used.*\[1,H,W\]"),
        (lambda image: [image, image / 0], {}, ValueError, "Calibration image 1 cannot be used. It holds a NaN"),
        (lambda image: [0 * image], {}, ValueError, "No calibration image reached box.1, box.3, mask.0, mask.2"),
        (lambda image: [image], {"keep_fp32": "box"}, TypeError, "keep_fp32 is a string"),
        (lambda image: [image], {"keep_fp32": ["bo"]}, ValueError, "names 'bo', which holds no layer"),
    ],
)
def test_bad_input_is_refused(program, images, options, error, message):
    with pytest.raises(error, match=message):
        quantize(program, images(pictures()[0]), **options)


def test_other_programs_and_models_are_refused(quantized):
    with pytest.raises(TypeError, match="must take one list of images"):
        quantize(torch.export.export(nn.Conv2d(3, 3, 1), (pictures()[0],)), pictures())
    with pytest.raises(ValueError, match="no layer left that can run in int8"):
        quantize(quantized, pictures())
    with pytest.raises(ValueError, match="is in training mode"):
        quantize(Network(), pictures())


def test_without_torchao_it_says_what_to_install(monkeypatch, program):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(ImportError, match=r"pip install 'inductor-detops\[int8\]'"):
        quantize(program, pictures())


@pytest.mark.slow
def test_inductor_is_left_as_it_was():
    run_python("""
        import sys, torch
        from torch._inductor import config
        before = config.get_config_copy()
        from tests.deploy.test_int8 import Network, exported, inductor_detops, pictures, quantize
        quantize(exported(Network()), pictures())
        assert config.get_config_copy() == before and not inductor_detops.is_enabled()
        assert not [name for name in sys.modules if name.startswith("torchao.quantization.pt2e.inductor_passes")]
    """)


@pytest.mark.slow
@torch.no_grad()
def test_a_mask_rcnn_is_packaged_for_images_of_any_size(tmp_path):
    model, images = small_mask_rcnn(), [photograph(), photograph("coffee"), photograph("chelsea", (300, 200))]
    program, path = quantize(model, images), str(tmp_path / "int8.pt2")
    assert calls(program)["round"] == 1
    with inductor_detops.enable():
        _, source = run_and_get_cpp_code(torch._inductor.aoti_compile_and_package, program, package_path=path)
    for kernel in ("int8_convolution", "int8_roi_align", "nms", "paste_masks"):
        assert f"cpp_detops_{kernel}" in source
    assert "cpp_detops_convolution" not in source and "aoti_torch_cpu_convolution" not in source

    package = torch._inductor.aoti_load_package(path)
    for image in images:
        (found,), (expected,) = package([image]), model([image])
        assert len(expected["boxes"]) > 10
        assert (box_iou(expected["boxes"], found["boxes"]).amax(1) > 0.9).float().mean() > 0.6
    # This one needs no resizing, whose rounding could tip a byte.
    image = photograph(size=(224, 288))
    assert_same_detections(package([image]), program.module()([image]))
