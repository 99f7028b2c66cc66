"""How evenly the kernel divides a layer among more cores than the tests have."""

from pathlib import Path

import pytest
import torch

from inductor_detops import convolution
from inductor_detops._compat import toolchain
from inductor_detops.kernels.cpu import standalone_source

pytestmark = pytest.mark.slow

# Writes each task's pixels or tiles times its vectors of filters, and returns the number of threads in front.
SOURCE = """
extern "C" void kernel(int64_t* out, const int64_t threads, const int64_t images, const int64_t side,
                       const int64_t channels, const int64_t filters, const int64_t window, const int64_t stride) {
  using namespace detops;
  const Windows windows{{window, window}, {stride, stride}, {0, 0}, {side, side}};
  const int64_t vectors = ceil_div(filters, kVector), tiles = winograd::count_tiles(images, windows, 4);
  const auto list = [&](int64_t pieces, int64_t slices, auto size_of) {
    for (int64_t task = 0; task < pieces * slices; task++) {
      *out++ = size_of(task / slices) * piece_of(vectors, slices, task % slices).count;
    }
  };
  if (winograd::fits(windows)) {
    const Division division = tiles <= 72 ? winograd::divide_filters(threads, tiles, filters)
                                          : winograd::divide(threads, tiles, channels, filters);
    *out++ = threads;
    return list(division.pieces, division.slices, [&](int64_t i) { return piece_of(tiles, division.pieces, i).count; });
  }
  const int64_t depth = channels * window * window;
  const DirectPlan plan(windows, images, 1, filters, depth, 4 * channels * stride * stride, threads);
  *out++ = plan.threads;
  list(plan.patches.count(), plan.division.slices, [&](int64_t i) { return plan.patches[i].pixels(); });
}
"""

# images, the output's side, channels, filters, window, stride: from YOLO11, ResNet-50 and the RoI heads
LAYERS = [
    (1, 320, 3, 16, 3, 2),
    (1, 160, 48, 64, 1, 1),
    (1, 80, 64, 64, 3, 1),
    (1, 40, 128, 128, 3, 2),
    (1, 40, 192, 128, 1, 1),
    (1, 40, 128, 128, 3, 1),
    (1, 20, 512, 256, 1, 1),
    (1, 20, 256, 256, 3, 1),
    (1, 20, 256, 512, 3, 2),
    (1, 230, 256, 256, 3, 1),
    (1, 58, 1024, 256, 1, 1),
    (1, 29, 512, 512, 3, 1),
    (1, 29, 512, 2048, 1, 1),
    (1000, 1, 12544, 1024, 1, 1),
    (100, 14, 256, 256, 3, 1),
    (7, 14, 256, 1024, 1, 1),
]


@pytest.mark.parametrize("threads", [2, 3, 8, 32])
def test_no_thread_has_much_more_than_its_share(threads):
    header = standalone_source(Path(convolution.__file__).with_name("kernels") / "convolution.h")
    source = f"#include <torch/csrc/inductor/cpp_prefix.h>\n{header}{SOURCE}"
    divide = toolchain.build_kernel(["int64_t*", *["const int64_t"] * 7], source)
    shares = {}
    for layer in LAYERS:
        out = torch.zeros(10_000, dtype=torch.int64)
        divide(out, threads, *layer)
        assert out[0] == threads
        loads = [0] * threads
        for task in out[1:][out[1:] > 0].tolist():  # A thread that is free takes the next one.
            loads[loads.index(min(loads))] += task
        shares[layer] = sum(loads) / threads / max(loads)
    assert not {layer: share for layer, share in shares.items() if share < 0.85}
