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

// One row with each of `Count` others.
template <int Count, typename A, typename B>
C10_ALWAYS_INLINE void dots(const A* one, const B* others, int64_t stride, int64_t length, float* target) {
  Vec<float> sums[Count];
  DETOPS_UNROLL
  for (int i = 0; i < Count; i++) sums[i] = Vec<float>(0);
  const auto add = [&](int64_t c, auto... lanes) __attribute__((always_inline)) {
    const Vec<float> factor = load<float>(one + c, lanes...);
    DETOPS_UNROLL
    for (int i = 0; i < Count; i++)
      sums[i] = at::vec::fmadd(factor, load<float>(others + i * stride + c, lanes...), sums[i]);
  };
  int64_t c = 0;
  for (; c + kVector <= length; c += kVector) add(c);
  if (c < length) add(c, length - c);
  DETOPS_UNROLL
  for (int i = 0; i < Count; i++) target[i] = sum_lanes(sums[i]);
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
  const auto new_state = [&] { return std::pair(std::vector<int64_t>(3 * most), std::vector<float>(most * kVector)); };
  share_out(patches.count() * vectors, threads, new_state, [&](auto& state, int64_t task) {
    const Patch patch = patches[task / vectors];
    const int64_t first = task % vectors * kVector, count = std::min(kVector, layer.filters - first);
    int64_t* table = state.first.data();
    const Places places{table + most, table + 2 * most};
    Grid::of(input.batch, input.zoom, layer.windows.stride).list(patch, table);
    layer.epilogue.list(patch, places);
    for (int64_t i = 0; i < patch.pixels(); i++) {
      const auto* pixel = bytes_after(input.batch.data, table[i]);
      float* sums = state.second.data() + i * kVector;
      int64_t f = 0;
      for (; f + 4 <= count; f += 4) dots<4>(pixel, weight.at(first + f), weight.stride[0], channels, sums + f);
      for (; f < count; f++) dots<1>(pixel, weight.at(first + f), 0, channels, sums + f);
    }
    layer.epilogue.write(state.second.data(), kVector, places, patch.pixels(), first, count);
  });
}

}  // namespace detops
