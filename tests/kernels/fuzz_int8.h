// The kernels of a quantised program. Some of the convolution's results are also held to a plain sum.
#pragma once

#include <cstdio>

#include "fuzzing.h"
#include "int8_convolution.h"
#include "int8_roi_align.h"

template <typename O>
static void fuzz_int8_convolution(const char* name) {
  // On one or two threads, a deep layer's tasks have several panels each, and its last has fewer.
  const bool is_deep = between(0, 39) == 0;
  const int64_t n = is_deep ? 1 : between(0, 2), c = is_deep ? 1024 : between(1, 9);
  const int64_t filters = is_deep ? 390 : between(1, between(0, 3) ? 70 : 330);
  int8::Pair window{1, 1}, stride{1, 1}, padding{}, dilation{1, 1}, size{20, 20}, outputs = size;
  for (int axis = 0; axis < 2 && !is_deep; axis++) {
    window[axis] = between(1, 3), stride[axis] = between(1, 2), padding[axis] = between(0, 3);
    dilation[axis] = between(1, 2);
    const int64_t least = dilation[axis] * (window[axis] - 1) + 1 - 2 * padding[axis];
    size[axis] = std::max<int64_t>(least, 0) + between(0, 5), outputs[axis] = (size[axis] - least) / stride[axis] + 1;
  }

  const Tensor<uint8_t, 4> input({n, c, size[0], size[1]}, any_layout(), 0, 255);
  const Tensor<uint8_t, 4> residual({n, filters, outputs[0], outputs[1]}, any_layout(), 0, 255);
  const Tensor<O, 4> result(residual.out.size, Layout::channels_last);
  const Tensor<float, 1> scale({filters}, Layout::contiguous, 0, 1e-3), shift({filters}, Layout::contiguous, 0, 200);

  // The weight ends with its block, and starts on a cache line or within one.
  const int64_t panels = ceil_div(filters, 64), quads = ceil_div(window[1] * c, 4), offset = 16 * between(0, 2);
  const int64_t bytes = panels * window[0] * quads * 256;
  int8_t* block = new (std::align_val_t(kCacheLine)) int8_t[offset + bytes]();
  const auto weight_at = [&](int64_t f, int64_t row, int64_t k) -> int8_t& {
    return block[offset + (((f / 64 * window[0] + row) * quads + k / 4) * 64 + f % 64) * 4 + k % 4];
  };
  for (int64_t i = 0, run = window[1] * c; i < filters * window[0] * run; i++) {
    weight_at(i / run / window[0], i / run % window[0], i % run) = between(-128, 127);
  }
  const View<const int8_t, 5> weight{block + offset, {panels, window[0], quads, 64, 4}, {}};
  const float low = between(0, 60), high = between(0, 4) ? 255 : 30;
  attempt(name, result, [&] {
    int8_convolution(input.in(), weight, scale.in(), shift.in(), residual.in(), 0.25, window, stride, padding, dilation,
                     77, low, high, O{}, result.out);
  });

  for (int probe = 0; probe < 40 && n && !hostile; probe++) {
    const int64_t i = between(0, n - 1), f = between(0, filters - 1), y = between(0, outputs[0] - 1),
                  x = between(0, outputs[1] - 1);
    int32_t sum = 0;
    for (int64_t k = 0; k < window[0] * window[1] * c; k++) {
      const int64_t down = k / c / window[1], across = k / c % window[1];
      const int64_t row = y * stride[0] + down * dilation[0] - padding[0];
      const int64_t column = x * stride[1] + across * dilation[1] - padding[1];
      const bool is_inside = row >= 0 && row < size[0] && column >= 0 && column < size[1];
      sum += weight_at(f, down, across * c + k % c) * (is_inside ? *input.in().at(i, k % c, row, column) : 77);
    }
    float expected = sum * *scale.in().at(f) + *shift.in().at(f) + *residual.in().at(i, f, y, x) * 0.25f;
    expected = std::min(std::max(expected, low), high);
    if (std::is_integral_v<O>) expected = std::nearbyint(expected);
    const float actual = *result.in().at(i, f, y, x);
    if (actual != expected) std::fprintf(stderr, "%s: %g, not %g\n", name, actual, expected);
  }
  operator delete[](block, std::align_val_t(kCacheLine));
}

static void fuzz_int8_pooling() {
  const int64_t n = between(0, 2), c = between(0, 150), h = between(0, 9), w = between(0, 9), k = between(0, 6);
  const int64_t ph = between(1, 3), pw = between(1, 3), ratio = between(-1, 3);
  Tensor<float, 2> rois({k, 5}, any_layout(), -5, 25);
  for (int64_t i = 0; i < k; i++) *rois.out.at(i, 0) = between(0, 49) && n ? between(0, n - 1) : number(-2, 5);
  const Tensor<int64_t, 1> levels({k}, any_layout(), -1, 2);
  const Tensor<uint8_t, 4> fine({n, c, h, w}, any_layout(), 0, 255), coarse({n, c, h / 2, w / 2}, any_layout(), 0, 255);
  const Tensor<uint8_t, 4> pooled({k, c, ph, pw}, Layout::channels_last);
  const std::array scales{number(0, 1), 0.25}, factors{number(0, 2), 0.7};
  attempt("int8_roi_align", pooled, [&] {
    int8_roi_align(std::array{fine.in(), coarse.in()}, rois.in(), levels.in(), scales, ph, pw, ratio, k % 2, factors,
                   std::array<int64_t, 2>{120, 31}, 100, pooled.out);
  });
}

static void fuzz_int8() {
  fuzz_int8_convolution<uint8_t>("int8_to_bytes");
  fuzz_int8_convolution<float>("int8_to_floats");
  fuzz_int8_pooling();
}
