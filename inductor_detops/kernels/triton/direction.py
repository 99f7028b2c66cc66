"""The cosine and sine of an angle in degrees, exact at right angles."""

import triton
import triton.language as tl

from .common import divide, truncate


@triton.jit
def direction(degrees):
    # Within an eighth of a turn a short series is exact. The device's own functions need a stack for large angles.
    degrees -= 360 * truncate(divide(degrees, 360))
    quarters = tl.floor(divide(degrees, 90) + 0.5)
    rest = tl.minimum(tl.maximum(degrees - 90 * quarters, -46.0), 46.0) * tl.full(
        (), 0.017453292519943295, degrees.dtype
    )
    cos, sin = tl.zeros_like(rest) + 1, tl.zeros_like(rest) + 1
    for term in tl.static_range(16 if degrees.dtype == tl.float64 else 10, 0, -2):
        cos = 1 - cos * rest * rest * tl.full((), 1 / (term * (term - 1)), rest.dtype)
        sin = 1 - sin * rest * rest * tl.full((), 1 / (term * (term + 1)), rest.dtype)
    quarters -= 4 * tl.floor(quarters * 0.25)
    cos, sin = tl.where(quarters >= 2, -cos, cos), tl.where(quarters >= 2, -sin, sin) * rest
    is_odd = (quarters == 1) | (quarters == 3)
    return tl.where(is_odd, -sin, cos), tl.where(is_odd, cos, sin)
