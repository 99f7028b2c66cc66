"""Second derivatives, in eager while enabled and in exported programs. torch.compile itself has none."""

import pytest
import torch

from inductor_detops.deploy import decomposition_table
from tests.cases.calls import ROI_CALLS, deform_conv2d, deform_conv2d_inputs, roi_inputs
from tests.paths import Call


@pytest.mark.parametrize("form", ["eager", "exported", "decomposed"])
@pytest.mark.parametrize("name", [*ROI_CALLS, "deform_conv2d"])
def test_second_derivative(enabled, name, form):
    if name == "deform_conv2d":
        function, inputs = deform_conv2d, [tensor.requires_grad_() for tensor in deform_conv2d_inputs(torch.float64)]
    else:
        function, inputs = ROI_CALLS[name].function, roi_inputs(torch.float64)
        inputs[0].requires_grad_()
    if form != "eager":
        program = torch.export.export(Call(function), tuple(inputs))
        if form == "decomposed":
            program = program.run_decompositions(decomposition_table())
        assert (f".{name}.default" in program.graph_module.code) == (form == "exported")
        function = program.module()

    def squared(*inputs):
        # A linear op has no second derivative to get wrong.
        return function(*inputs) ** 2

    torch.manual_seed(0)
    assert torch.autograd.gradcheck(squared, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(squared, inputs, fast_mode=True)
