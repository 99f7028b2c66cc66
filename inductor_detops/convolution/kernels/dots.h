// A 1×1 layer with hardly any pixels or filters, as dot products with vectors along the channels. Nothing is packed.
#pragma once

#include "division.h"
#include "layer.h"

namespace detops {

// With more of both, packing the weight costs less than summing each product's lanes.
template <typename L>
bool suits_dots(const L& layer) {
  return layer.is_pointwise() && layer.input.size() == 1 && layer.input.comes_in(1) && layer.weight.stride[1] == 1 &&
         (layer.pixels * 32 <= std::clamp<int64_t>(layer.channels, 64, 320) || layer.filters == 1);
}

// One row with each of four others, which `other(i)` gives. The results lie `pitch` apart.
template <typename A, typename Other>
C10_ALWAYS_INLINE void four_dots(const A* one, const Other& other, int64_t length, float* target, int64_t pitch) {
  Vec<float> sums[4];
  DETOPS_UNROLL
  for (int i = 0; i < 4; i++) sums[i] = Vec<float>(0);
  const auto add = [&](int64_t c, auto... lanes) __attribute__((always_inline)) {
    const Vec<float> factor = load<float>(one + c, lanes...);
    DETOPS_UNROLL
    for (int i = 0; i < 4; i++) sums[i] = at::vec::fmadd(factor, load<float>(other(i) + c, lanes...), sums[i]);
  };
  int64_t c = 0;
  for (; c + kVector <= length; c += kVector) add(c);
  if (c < length) add(c, length - c);
  DETOPS_UNROLL
  for (int i = 0; i < 4; i++) target[i * pitch] = sum_lanes(sums[i]);
}

template <typename L>
void convolve_by_dots(const L& layer) {
  constexpr int64_t kMostPixels = 128;
  const auto& weight = layer.weight;
  const auto& input = *layer.input.begin();
  const int64_t vectors = ceil_div(layer.filters, kVector), channels = layer.channels;
  const Patches patches(layer.images, layer.windows.outputs[0], layer.windows.outputs[1],
                        ceil_div(layer.pixels, kMostPixels), 1);
  const int64_t most = patches.largest().pixels();
  const int64_t threads = threads_for(2. * layer.pixels * layer.filters * (channels / kVector + 8));
  const auto new_state = [&] { return std::pair(Brief<int64_t>(3 * most), Brief<float>((most + 3) * kVector)); };
  share_out(patches.count() * vectors, threads, new_state, [&](auto& state, int64_t task) {
    const Patch patch = patches[task / vectors];
    const int64_t first = task % vectors * kVector, count = std::min(kVector, layer.filters - first);
    int64_t* table = state.first.get();
    const Places places{table + most, table + 2 * most};
    Grid::of(input.batch, input.zoom, layer.windows.stride).list(patch, table);
    layer.epilogue.list(patch, places);
    // Four sums at a time: of filters, or for the filters that are left over of pixels.
    const int64_t pixels = patch.pixels(), whole = count / 4 * 4;
    const auto pixel = [=, data = input.batch.data](int64_t i) {
      return bytes_after(data, table[std::min(i, pixels - 1)]);
    };
    float* sums = state.second.get();
    std::fill_n(sums, pixels * kVector, 0.f);
    for (int64_t i = 0; i < pixels; i++) {
      for (int64_t f = 0; f < whole; f += 4) {
        four_dots(pixel(i), [&](int j) { return weight.at(first + f + j); }, channels, sums + i * kVector + f, 1);
      }
    }
    for (int64_t f = whole; f < count; f++) {
      for (int64_t i = 0; i < pixels; i += 4) {
        four_dots(weight.at(first + f), [&](int j) { return pixel(i + j); }, channels, sums + i * kVector + f, kVector);
      }
    }
    layer.epilogue.write(sums, kVector, places, pixels, first, count);
  });
}

}  // namespace detops
