// A convolution with one filter for each channel, in fp32. Vectors run along the channels, of eight pixels at a time.
#pragma once

#include "staging.h"
#include "weights.h"

namespace detops {

// At most a panel's width of channels. `weight` is [tap][pitch], and the sums are [pixel][panel's width].
inline C10_NOINLINE void multiply_channels(const float* data, const int64_t* table, const std::vector<int64_t>& offsets,
                                           const float* weight, Interval channels, int64_t pitch, float* target) {
  const float* windows[kMostTileRows];
  DETOPS_UNROLL
  for (int i = 0; i < kMostTileRows; i++) windows[i] = bytes_after(data, table[i]);
  for (int64_t c = channels.first; c < channels.first + channels.count; c += kVector, target += kVector) {
    Vec<float> sums[kMostTileRows];
    DETOPS_UNROLL
    for (int i = 0; i < kMostTileRows; i++) sums[i] = Vec<float>(0);
    const float* taps = weight + c;
    for (const int64_t offset : offsets) {
      const Vec<float> factor = load<float>(std::exchange(taps, taps + pitch));
      DETOPS_UNROLL
      for (int i = 0; i < kMostTileRows; i++)
        sums[i] = at::vec::fmadd(load<float>(windows[i] + offset + c), factor, sums[i]);
    }
    DETOPS_UNROLL
    for (int i = 0; i < kMostTileRows; i++) sums[i].store(target + i * kPanelWidth<float>);
  }
}

template <typename L>
void convolve_depthwise(const L& layer) {
  const Windows& windows = layer.windows;
  const int64_t channels = layer.groups, vectors = ceil_div(channels, kVector), taps = windows.taps();
  const int64_t pitch = (vectors + (vectors % 8 == 0)) * kVector;  // Not a large power of two, for the cache's sake.
  const Scratch<float> weight(taps * pitch);
  for (int64_t c = 0; c < channels; c += kVector) {
    read_filters(layer.weight, {c, std::min(kVector, channels - c)}, {0, 1}, [&](int64_t, int64_t, const float* rows) {
      for (int64_t tap = 0; tap < taps; tap++) load<float>(rows + tap * kVector).store(weight.get() + tap * pitch + c);
    });
  }

  const int64_t threads = threads_for(2. * layer.pixels * vectors * (taps + 8));
  const int64_t pixel_bytes = pitch * sizeof(float) * std::min(windows.stride[0] * windows.stride[1], taps);
  const Division division(threads, layer.pixels, 16, std::clamp<int64_t>(kCachedBytes / 2 / pixel_bytes, 48, 1024), 1,
                          1, 1);
  const Patches patches(layer.images, windows.outputs[0], windows.outputs[1], division.pieces, 4);
  const Stage stage(windows, patches.largest(), pitch);
  std::vector<int64_t> offsets(taps);
  for (int64_t tap = 0; tap < taps; tap++) offsets[tap] = stage.offset_of_tap(tap);

  const auto new_state = [&] {
    return std::pair(Staged<float>(stage, true, 1, patches.largest().pixels() + kMostTileRows),
                     Scratch<float>(kMostTileRows * kPanelWidth<float>));
  };
  share_out(patches.count(), threads, new_state, [&](auto& state, int64_t patch) {
    auto& [input, sums] = state;
    input.hold(layer, patches, patch);
    for (int64_t first = 0; first < input.pixels; first += kMostTileRows) {
      const int64_t count = std::min<int64_t>(kMostTileRows, input.pixels - first);
      for (int64_t c = 0; c < channels; c += kPanelWidth<float>) {
        const int64_t width = std::min(kPanelWidth<float>, channels - c);
        layer.epilogue.fetch(input.places().from(first), count, c, width);
        multiply_channels(input.copied(), input.table(0) + first, offsets, weight.get(), {c, width}, pitch, sums.get());
        layer.epilogue.write(sums.get(), kPanelWidth<float>, input.places().from(first), count, c, width);
      }
    }
  });
}

}  // namespace detops
