// Dense 2-D convolution on channels-last tensors, with the scale, shift, residual and ReLU that follow it.
//
// 3×3 layers with stride 1 take Winograd's algorithm where it pays (winograd.h). The others are a matrix product: a
// task gathers the windows of a block of output pixels, multiplies them with the packed weight, and finishes the result
// while it is in cache. The weight is packed on every call, so a change to it always takes effect.
#ifndef DETOPS_CONVOLUTION_H
#define DETOPS_CONVOLUTION_H

#include "winograd.h"

namespace detops {

template <typename T, typename... Others>
void convolve_directly(const Convolution<T, Others...>& conv, std::array<int64_t, 2> stride,
                       std::array<int64_t, 2> pad) {
  constexpr int64_t kPanel = kPanelWidth<float>, kMostPixels = 144;
  const int64_t channels = conv.channels, window_width = conv.weight.size[3], taps = conv.weight.size[2] * window_width;
  const int64_t depth = taps * channels, pixels = conv.out_height * conv.out_width;
  const Scratch<float> weight(packed_size<float>(depth, conv.filters));
  parallel_for(ceil_div(conv.filters, kPanel), [&](int64_t panel) {
    for (int64_t tap = 0; tap < taps; tap++) {
      conv.pack_tap(panel * kPanel, tap / window_width, tap % window_width,
                    weight.get() + (panel * depth + tap * channels) * kPanel);
    }
  });

  const Blocks blocks(conv.input.size[0] * pixels, conv.filters, kMostPixels);
  const int64_t in_row = round_up(depth, 16) + 16, out_row = blocks.filters_each + 16;
  const auto gather_window = [&](int64_t out_pixel, float* window) {
    const int64_t n = out_pixel / pixels, top = out_pixel % pixels / conv.out_width * stride[0] - pad[0];
    const int64_t left = out_pixel % conv.out_width * stride[1] - pad[1];
    const int64_t begin = std::clamp<int64_t>(-left, 0, window_width),
                  end = std::clamp(conv.width - left, begin, window_width);
    for (int64_t y = top; y < top + conv.weight.size[2]; y++, window += window_width * channels) {
      const T* source = end > begin ? conv.pixel(n, y, left + begin) : nullptr;
      if (!source || end - begin < window_width) std::fill_n(window, window_width * channels, 0.f);
      if (source) std::copy_n(source, (end - begin) * channels, window + begin * channels);
    }
  };
  parallel_for(
      blocks.count, [&] { return Scratch<float>(blocks.rows_each * (in_row + out_row)); },
      [&](const Scratch<float>& memory, int64_t task) {
        const Blocks::Block block = blocks[task];
        float *windows = memory.get(), *sums = windows + blocks.rows_each * in_row;
        for (int64_t i = 0; i < block.rows; i++) gather_window(block.row + i, windows + i * in_row);
        gemm<float>({windows, in_row, 1}, weight.get() + block.filter * depth, sums, out_row, block.rows,
                    round_up(block.filters, kPanel), depth, false);
        const auto local = conv;  // A copy that no store can alias stays in registers.
        for (int64_t i = 0; i < block.rows; i++) {
          for (int64_t f = 0; f < block.filters; f += kLanes<float>) {
            local.write(load<float>(sums + i * out_row + f), block.row + i, block.filter + f);
          }
        }
      });
}

// With `flip` the weight is turned by 180 degrees, as the gradient of a convolution's input needs.
template <typename T, typename W, typename R, typename O>
void convolution(View<const T, 4> input, View<const W, 4> weight, bool flip, std::array<int64_t, 2> stride,
                 std::array<int64_t, 2> pad, View<const float, 1> scale, View<const float, 1> shift,
                 View<const R, 4> residual, bool relu, View<O, 4> output) {
  if (output.numel() == 0) return;
  for (int dim = 2; dim < 4 && flip; dim++) {
    weight.data += (weight.size[dim] - 1) * weight.stride[dim];
    weight.stride[dim] *= -1;
  }
  prefer_huge_pages(output);
  const Convolution<T, W, R, O> conv{input, weight, scale, shift, residual, relu, output};
  if (weight.size[2] == 3 && weight.size[3] == 3 && stride[0] == 1 && stride[1] == 1 && winograd::pays_off(conv)) {
    return winograd::convolve(conv, pad[0], pad[1]);
  }
  convolve_directly(conv, stride, pad);
}

}  // namespace detops

#endif  // DETOPS_CONVOLUTION_H
