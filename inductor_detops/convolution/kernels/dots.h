// A 1×1 layer with hardly any pixels or filters, as dot products with vectors along the channels. Nothing is packed.
#pragma once

#include "division.h"
#include "layer.h"

namespace detops {

// With more of both, packing the weight costs less than summing each product's lanes, or than reading pixels again
// that are not in cache.
template <typename L>
bool suits_dots(const L& layer) {
  const int64_t in_cache = std::max<int64_t>(kCachedBytes / (layer.channels * sizeof(float)), 10);
  const int64_t most_pixels = std::min(std::clamp<int64_t>(layer.channels / 12, 4, 32), in_cache);
  return layer.is_pointwise() && layer.input.size() == 1 && layer.input.comes_in(1) && layer.weight.stride[1] == 1 &&
         (layer.pixels <= most_pixels || layer.filters == 1);
}

// Each of some pixels with each of some filters, which `pixel(i)` and `filter(f)` give. A pixel's sums fill a vector.
template <int Pixels, int Filters, typename Pixel, typename Filter>
C10_ALWAYS_INLINE void dots(const Pixel& pixel, const Filter& filter, int64_t length, float* target) {
  Vec<float> sums[Pixels * Filters];
  DETOPS_UNROLL
  for (Vec<float>& sum : sums) sum = Vec<float>(0);
  const auto add = [&](int64_t c, auto... lanes) __attribute__((always_inline)) {
    Vec<float> inputs[Pixels];
    DETOPS_UNROLL
    for (int i = 0; i < Pixels; i++) inputs[i] = load<float>(pixel(i) + c, lanes...);
    DETOPS_UNROLL
    for (int f = 0; f < Filters; f++) {
      const Vec<float> factor = load<float>(filter(f) + c, lanes...);
      DETOPS_UNROLL
      for (int i = 0; i < Pixels; i++) sums[i * Filters + f] = at::vec::fmadd(inputs[i], factor, sums[i * Filters + f]);
    }
  };
  int64_t c = 0;
  for (; c + kVector <= length; c += kVector) add(c);
  if (c < length) add(c, length - c);
  DETOPS_UNROLL
  for (int i = 0; i < Pixels * Filters; i++) target[i / Filters * kVector + i % Filters] = sum_lanes(sums[i]);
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
    // Four filters at a time, and each one that is left over with four pixels.
    const int64_t pixels = patch.pixels(), whole = count / 4 * 4;
    const auto pixel = [=, data = input.batch.data](int64_t i) {
      return bytes_after(data, table[std::min(i, pixels - 1)]);
    };
    float* sums = state.second.get();
    std::fill_n(sums, pixels * kVector, 0.f);
    const auto from = [](const auto& rows, int64_t start) { return [=](int i) { return rows(start + i); }; };
    const auto filter = [&](int64_t f) { return weight.at(first + f); };
    for (int64_t f = 0; f < whole; f += 4) {
      int64_t i = 0;
      for (; i + 3 <= pixels; i += 3) dots<3, 4>(from(pixel, i), from(filter, f), channels, sums + i * kVector + f);
      for (; i < pixels; i++) dots<1, 4>(from(pixel, i), from(filter, f), channels, sums + i * kVector + f);
    }
    for (int64_t f = whole; f < count; f++) {
      for (int64_t i = 0; i < pixels; i += 4)
        dots<4, 1>(from(pixel, i), from(filter, f), channels, sums + i * kVector + f);
    }
    layer.epilogue.write(sums, kVector, places, pixels, first, count);
  });
}

}  // namespace detops
