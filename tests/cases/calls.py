"""Each RoI op as a user calls it, as a function of features and RoIs, beside its reference."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision

from tests.samples import OPS_BY_NAME

BINS = 2


class RoiCall(NamedTuple):
    name: str
    function: Callable
    #: The same call as the arguments of the op's schema.
    arguments: Callable

    def reference(self, features, rois):
        entry = next(entry for name, entry in OPS_BY_NAME.items() if name.endswith(f"::{self.name}"))
        results = entry.reference(*self.arguments(features, rois))
        return results[0] if isinstance(results, tuple) else results

    def reference_gradient(self, features, rois, grad):
        if self.name == "ps_roi_pool":
            backward = OPS_BY_NAME["torchvision::_ps_roi_pool_backward"].reference
            return backward(grad, rois, None, 1.0, BINS, BINS, *features.shape)
        features = features.detach().requires_grad_()
        return torch.autograd.grad(self.reference(features, rois), features, grad)[0]


def roi_align(features, rois):
    return torchvision.ops.roi_align(features, rois, BINS, aligned=True)


def roi_pool(features, rois):
    return torchvision.ops.roi_pool(features, rois, BINS)


def ps_roi_align(features, rois):
    return torchvision.ops.ps_roi_align(features, rois, BINS)


def ps_roi_pool(features, rois):
    return torchvision.ops.ps_roi_pool(features, rois, BINS)


def _pyramid(features, rois):
    levels = torch.arange(rois.shape[0]) % 2
    return [features, features[:, :, ::2, ::2]], rois, levels, [1.0, 0.5], BINS, BINS, 2, False


def multiscale_roi_align(features, rois):
    return torch.ops.detops.multiscale_roi_align(*_pyramid(features, rois))


ROI_CALLS = {
    call.name: call
    for call in [
        RoiCall("roi_align", roi_align, lambda *tensors: (*tensors, 1.0, BINS, BINS, -1, True)),
        RoiCall("roi_pool", roi_pool, lambda *tensors: (*tensors, 1.0, BINS, BINS)),
        RoiCall("ps_roi_align", ps_roi_align, lambda *tensors: (*tensors, 1.0, BINS, BINS, -1)),
        RoiCall("ps_roi_pool", ps_roi_pool, lambda *tensors: (*tensors, 1.0, BINS, BINS)),
        RoiCall("multiscale_roi_align", multiscale_roi_align, _pyramid),
    ]
}


def deform_conv2d(input, offset, weight, bias, mask):
    return torchvision.ops.deform_conv2d(input, offset, weight, bias, padding=1, mask=mask)


def deform_conv2d_inputs(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 2, 4, 5), (1, 18, 4, 5), (3, 2, 3, 3), (3,), (1, 9, 4, 5)]
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def roi_inputs(dtype=torch.float32):
    """One 8×8 map and four RoIs. Tests change the values and keep the shapes, so that they share their graphs."""
    features = torch.randn(1, 2 * BINS**2, 8, 8, generator=torch.Generator().manual_seed(0))
    rois = torch.tensor([[0, 0.6, 1.2, 5.3, 6.1], [0, 2.2, 0.4, 6.6, 4.7], [0, -2, 3, 4.2, 9], [0, 1, 1, 3.4, 2.9]])
    return features.to(dtype), rois.to(dtype)
