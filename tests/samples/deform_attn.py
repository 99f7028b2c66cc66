"""Rows for ms_deform_attn and its backward op. The reference is ``grid_sample``."""

import torch

from .draw import geometry_dtypes, laid_out, other_dtype
from .table import OpInfo, wrong_dtype, wrong_shape


def _samples(draw, dtype):
    geometry = geometry_dtypes(dtype)
    for images, queries, heads, channels, shapes, points, layout, location_dtype in [
        (3, 4, 2, 3, [(3, 4), (2, 2)], 2, "contiguous", next(geometry)),
        (1, draw.integer(130, 140), 2, 32, [(9, 11), (5, 6), (1, 3)], 2, "offset", next(geometry)),
        (2, 3, 3, draw.integer(9, 15), [(6, 1)], 3, "strided", next(geometry)),
        (1, 1, 2, draw.integer(100, 125), [(4, 5), (1, 1)], 1, "contiguous", other_dtype(dtype)),
        (2, 0, 2, 4, [(2, 2)], 2, "contiguous", next(geometry)),
        (0, 3, 2, 4, [(2, 2)], 2, "contiguous", next(geometry)),
    ]:
        value = draw.normal(images, sum(height * width for height, width in shapes), heads, channels)
        locations = draw.uniform(images, queries, heads, len(shapes), points, 2) * 1.6 - 0.3
        yield (
            laid_out(value, dtype, layout),
            laid_out(torch.tensor(shapes), torch.int64, layout),
            laid_out(locations, location_dtype, layout),
            laid_out(draw.uniform(*locations.shape[:5]), dtype, layout),
        )


def _backward_samples(draw, dtype):
    for value, shapes, locations, weights in _samples(draw, dtype):
        grad = draw.normal(*locations.shape[:2], value.shape[2:].numel())
        yield (
            laid_out(grad, dtype, "contiguous" if value.is_contiguous() else "strided"),
            value,
            shapes,
            locations,
            weights,
        )


def by_grid_sample(value, shapes, locations, weights):
    """In the dtype of its arguments, a head and a level at a time."""
    shapes, heads = torch.as_tensor(shapes).tolist(), []
    for head in range(value.shape[2]):
        levels = value[:, :, head].mT.split([height * width for height, width in shapes], 2)
        heads.append(0)
        for level, (cells, shape) in enumerate(zip(levels, shapes, strict=True)):
            grid = 2 * locations[:, :, head, level] - 1
            read = torch.nn.functional.grid_sample(cells.unflatten(2, shape), grid, align_corners=False)
            heads[-1] = heads[-1] + torch.einsum("bcqp,bqp->bqc", read, weights[:, :, head, level])
    return torch.cat(heads, 2)


def _reference(value, shapes, locations, weights):
    return by_grid_sample(value.double(), shapes, locations.double(), weights.double()).to(value.dtype)


def _backward_reference(grad, value, shapes, *rest):
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.detach().clone().requires_grad_() for tensor in (value, *rest)]
        wide = [leaf.double() for leaf in leaves]
        return torch.autograd.grad(by_grid_sample(wide[0], shapes, *wide[1:]), leaves, grad.double())


def _faults(value, shapes, locations, weights):
    yield wrong_shape(0, "value", value[0], "B,cells,heads,channels")
    yield wrong_dtype(0, "value", value.long())
    yield wrong_shape(1, "spatial_shapes", shapes[0], "levels,2")
    yield wrong_dtype(1, "spatial_shapes", shapes.float(), torch.int64)
    yield wrong_shape(2, "sampling_locations", locations[:, :, :, :1], "3,Q,2,2,points,2")
    yield wrong_shape(3, "attention_weights", weights[:, 1:], "3,4,2,2,2")


def _backward_faults(grad, *inputs):
    yield wrong_shape(0, "grad", grad[1:], "3,4,6")
    for changes, message in _faults(*inputs):
        yield {index + 1: value for index, value in changes.items()}, message


OPS = (
    OpInfo("detops::ms_deform_attn", _samples, _reference, _faults, (0, 2, 3)),
    OpInfo("detops::ms_deform_attn_backward", _backward_samples, _backward_reference, _backward_faults, (0, 1, 3, 4)),
)
