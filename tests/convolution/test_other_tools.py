"""What another tool, or the user, has arranged for a convolution is still what runs."""

import copy

import pytest
import torch
import torchvision
from torch import nn
from torch._inductor import lowering
from torch._inductor.utils import run_and_get_code

import inductor_detops
from tests.compiling import run_python


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 1)]
    return nn.Sequential(*layers).eval(), torch.randn(1, 8, 12, 12)


@torch.no_grad()
def check_int8():
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    model, image = network()
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = prepare_pt2e(torch.export.export(model, (image,), strict=True).module(), quantizer)
    observed(image)
    quantized = convert_pt2e(observed)

    def run(compile):
        with torch._inductor.config.patch(freezing=True):
            result, (source,) = run_and_get_code(compile(copy.deepcopy(quantized)), image)
        assert source.count("= torch.ops.onednn.qconv") == 3 and "cpp_detops" not in source
        return result

    stock = run(torch.compile)
    assert torch.equal(run(inductor_detops.compile), stock)
    with inductor_detops.enable():
        assert torch.equal(run(torch.compile), stock)


@pytest.mark.slow
@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="torchao's flow is for x86")
def test_torchaos_int8_convolutions_stay_int8():
    # In a process of its own, since importing torchao's quantizer changes Inductor's config for good.
    run_python(f"from {__name__} import check_int8; check_int8()")


@torch.no_grad()
@torch._inductor.config.patch(fx_graph_cache=False)
@pytest.mark.parametrize("op", [torch.ops.aten.convolution.default, "nms"], ids=str)
def test_a_lowering_of_the_users_own_stays(monkeypatch, op):
    torch.compiler.reset()
    op, calls = torch.ops.torchvision.nms.default if op == "nms" else op, []

    def own(*args):
        calls.append(op)
        return lowering.fallback_handler(op, add_to_fallback_set=False)(*args)

    layer, image, boxes = nn.Conv2d(8, 8, 1), torch.randn(1, 8, 4, 4), torch.tensor([[0.0, 0, 2, 2]] * 2)
    compiled = inductor_detops.compile(lambda: (layer(image), torchvision.ops.nms(boxes, boxes[:, 0], 0.5)))
    monkeypatch.setitem(lowering.lowerings, op, own)
    torch.testing.assert_close(compiled(), (layer(image), torch.tensor([0])))
    assert calls == [op]
