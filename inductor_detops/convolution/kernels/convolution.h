// Dense 2-D convolution on channels-last tensors, with the scale, shift, residual and ReLU that follow it.
//
// 3×3 layers with stride 1 take Winograd's algorithm where it pays (winograd.h). The others are a matrix product: a
// task gathers the windows of a block of output pixels, multiplies them with the packed weight while the residual and
// the output are fetched, and finishes the result while it is in cache. The weight is read anew on every call, so a
// change to it always takes effect.
#pragma once

#include "winograd.h"

namespace detops {

// The whole weight as the right operand of a product, with `depth` floats for each filter.
template <typename Form, typename Conv>
Scratch<float> pack_weight(const Conv& conv, int64_t depth) {
  constexpr int64_t kPanel = kPanelWidth<float>;
  const int64_t taps = conv.windows.taps();
  Scratch<float> weight(packed_size<float>(depth, conv.filters));
  parallel_for(ceil_div(conv.filters, kPanel), [&](int64_t panel) {
    float* packed = weight.get() + panel * depth * kPanel;
    if (depth) std::fill_n(packed + (depth - 1) * kPanel, kPanel, 0.f);  // The other half of an odd last pair.
    conv.for_each_channel(panel * kPanel, [&](int64_t channel, const float* rows) {
      for (int64_t tap = 0; tap < taps; tap++)
        Form::set_row(packed, tap * conv.channels + channel, rows + tap * kPanel);
    });
  });
  return weight;
}

template <typename Form, typename T, typename... Others>
void convolve_directly(const Convolution<T, Others...>& conv) {
  using Element = typename Form::Element;
  constexpr int64_t kFewestPixels = 18, kMostPixels = 144, kBlockBytes = 256 << 10;
  const int64_t elements = conv.windows.taps() * conv.channels, depth = ceil_div(elements, Form::kPerFloat);
  const Scratch<float> weight = pack_weight<Form>(conv, depth);

  // A block's windows, sums, residual and output share the second-level cache. A deep product needs more rows than
  // that allows, or it waits for its weight.
  const int64_t row_bytes = sizeof(float) * (std::min(depth, kCachedDepth) + 3 * conv.filters);
  const int64_t cached_rows = std::clamp(std::max(kBlockBytes / row_bytes, depth / 16), kFewestPixels, kMostPixels);
  const Blocks blocks(conv.input.images * conv.windows.per_image(), conv.filters, cached_rows);
  // The windows of a pointwise layer are the input as it is.
  const bool in_place = std::is_same_v<T, Element> && conv.windows.is_pointwise() && elements % Form::kPerFloat == 0;
  const int64_t in_row = in_place ? 0 : round_up(depth, 16) + 16;
  const int64_t out_row = blocks.filters_each + 16;
  parallel_for(
      blocks.count, [&] { return Scratch<float>(blocks.rows_each * (in_row + out_row)); },
      [&](const Scratch<float>& memory, int64_t task) {
        const Blocks::Block block = blocks[task];
        float *gathered = memory.get(), *sums = gathered + blocks.rows_each * in_row;
        Matrix<const float> windows{gathered, in_row, 1};
        std::array wanted{conv.epilogue.output_of(block.row, block.rows),
                          conv.epilogue.residual_of(block.row, block.rows), Ahead()};
        if (in_place) {
          windows = {reinterpret_cast<const float*>(conv.input.data) + block.row * depth, depth, 1};
          wanted[2] = Ahead(windows.data, block.rows * depth, block.rows * depth);
        } else {
          for (int64_t i = 0; i < block.rows; i++) {
            Element* window = reinterpret_cast<Element*>(gathered + i * in_row);
            window[elements] = Element(0);
            conv.windows.gather(conv.input, block.row + i, window);
          }
        }
        gemm<float, Form>(windows, weight.get() + block.filter * depth, sums, out_row, block.rows,
                          round_up(block.filters, kLanes<float>), depth, false, wanted);
        for (int64_t i = 0; i < block.rows; i++) {
          conv.epilogue.write(sums + i * out_row, block.row + i, block.filter, block.filters);
        }
      });
}

// Whether packing the weight would cost far more than packing the input. Beyond 512 pixels, neither matters.
template <typename Conv>
bool has_few_pixels(const Conv& conv) {
  const int64_t pixels = conv.input.images * conv.windows.per_image();
  return conv.windows.is_pointwise() && conv.weight.stride[1] == 1 &&
         pixels <= std::min<int64_t>(conv.filters / 2, 512);
}

// A pointwise layer with the operands exchanged: the pixels are packed, and the weight is read where it lies.
// The sums are those of `convolve_directly`, to the bit.
template <typename... Others>
void convolve_few_pixels(const Convolution<float, float, Others...>& conv) {
  constexpr int64_t kPanel = kPanelWidth<float>, kMostFilters = 48;
  const int64_t pixels = conv.input.images * conv.windows.per_image(), depth = conv.channels;
  const Scratch<float> packed(packed_size<float>(depth, pixels));
  parallel_for(ceil_div(pixels, kPanel), [&](int64_t panel) {
    const int64_t first = panel * kPanel;
    pack_panels(Matrix{conv.input.data + first * depth, 1, depth}, depth, std::min(kPanel, pixels - first),
                packed.get() + first * depth);
  });

  const int64_t by_filter_row = round_up(pixels, kLanes<float>);
  parallel_for(
      ceil_div(conv.filters, kMostFilters), [&] { return Scratch<float>(2 * kMostFilters * by_filter_row); },
      [&](const Scratch<float>& memory, int64_t task) {
        const int64_t first = task * kMostFilters, filters = std::min(kMostFilters, conv.filters - first);
        float *by_filter = memory.get(), *by_pixel = by_filter + kMostFilters * by_filter_row;
        const Matrix<const float> weight{conv.weight.at(first), conv.weight.stride[0], conv.weight.stride[1]};
        gemm<float>(weight, packed.get(), by_filter, by_filter_row, filters, by_filter_row, depth, false);
        copy_matrix(Matrix{by_filter, by_filter_row, 1}, Matrix{by_pixel, 1, kMostFilters}, filters, pixels);
        for (int64_t i = 0; i < pixels; i++) conv.epilogue.write(by_pixel + i * kMostFilters, i, first, filters);
      });
}

// With `flip` the weight is turned by 180 degrees, as the gradient of a convolution's input needs.
// The operands may be rounded to the type `Precision`, which is the one that the layer asked for.
template <typename Precision, typename T, typename W, typename R, typename O>
void convolution(Precision, View<const T, 4> input, View<const W, 4> weight, bool flip, Pair stride, Pair pad,
                 View<const float, 1> scale, View<const float, 1> shift, View<const R, 4> residual, bool relu,
                 View<O, 4> output) {
  if (output.numel() == 0) return;
  for (int dim = 2; dim < 4 && flip; dim++) {
    weight.data += (weight.size[dim] - 1) * weight.stride[dim];
    weight.stride[dim] *= -1;
  }
  prefer_huge_pages(output);
  const Windows windows{{weight.size[2], weight.size[3]}, stride, pad, {output.size[2], output.size[3]}};
  const Convolution<T, W, R, O> conv{Pixels<T>(input), weight, windows, {scale, shift, residual, relu, output}};
  if constexpr (std::is_same_v<Precision, float> && std::is_same_v<T, float> && std::is_same_v<W, float>) {
    if (has_few_pixels(conv)) return convolve_few_pixels(conv);
  }
  if (!winograd::pays_off(conv.input, windows, conv.filters)) return convolve_directly<Operands<Precision>>(conv);
  if constexpr (std::is_same_v<Precision, c10::BFloat16>) {
    if (winograd::large_tiles_pay_off(conv.input.images, windows)) return winograd::convolve<7>(conv);
  }
  winograd::convolve<4>(conv);
}

}  // namespace detops
