"""Thresholds of libraries that suppress at an IoU equal to them. Ours suppress only above."""

import math
from typing import cast

from .._compat.dynamo import guard_scalar


def just_below(threshold: float) -> float:
    return math.nextafter(cast(float, guard_scalar(threshold)), -math.inf)
