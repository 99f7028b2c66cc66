// A convolution with one filter for each channel, in fp32. Vectors run along the channels, of eight pixels at a time.
//
// It does so little with each number that a copy of the input adds up to half to its time. On a large map, only the
// windows that reach into the padding are copied.
#pragma once

#include "staging.h"
#include "weights.h"

namespace detops {

// `weight` is [tap][pitch]. Calls `use(pixel, channel, sums)` for each vector.
template <int Rows, int Vectors, typename T, typename Use>
C10_ALWAYS_INLINE void multiply_taps(const T* data, const int64_t* table, const std::vector<int64_t>& offsets,
                                     const float* weight, int64_t pitch, const Use& use) {
  const T* windows[Rows];
  Vec<float> sums[Rows * Vectors];
  DETOPS_UNROLL
  for (int i = 0; i < Rows; i++) windows[i] = bytes_after(data, table[i]);
  DETOPS_UNROLL
  for (Vec<float>& sum : sums) sum = Vec<float>(0);
  for (const int64_t offset : offsets) {
    DETOPS_UNROLL
    for (int v = 0; v < Vectors; v++) {
      const Vec<float> factor = load<float>(weight + v * kVector);
      DETOPS_UNROLL
      for (int i = 0; i < Rows; i++) {
        Vec<float>& sum = sums[i * Vectors + v];
        sum = at::vec::fmadd(load<float>(windows[i] + offset + v * kVector), factor, sum);
      }
    }
    weight += pitch;
  }
  DETOPS_UNROLL
  for (int i = 0; i < Rows * Vectors; i++) use(i / Vectors, i % Vectors * kVector, sums[i]);
}

// At most a panel's width of channels. A whole one is read a few pixels at a time, whose lines share fewer cache sets.
template <typename T, typename Use>
C10_NOINLINE __attribute__((flatten)) void multiply_channels(const T* data, const int64_t* table,
                                                             const std::vector<int64_t>& offsets, const float* weight,
                                                             Interval channels, int64_t pitch, const Use& given) {
  const Use use = given;  // A vector's store could change any other memory, for all a compiler knows.
  data += channels.first, weight += channels.first;
  if (channels.count == kPanelWidth<float>) {
    for (int i = 0; i < kMostTileRows; i += 4) {
      multiply_taps<4, kPanelVectors>(data, table + i, offsets, weight, pitch,
                                      [&](int pixel, int64_t c, const Vec<float>& sums) { use(i + pixel, c, sums); });
    }
    return;
  }
  for (int64_t first = 0; first < channels.count; first += kVector) {
    multiply_taps<kMostTileRows, 1>(data + first, table, offsets, weight + first, pitch,
                                    [&](int pixel, int64_t, const Vec<float>& sums) { use(pixel, first, sums); });
  }
}

// Those of some outputs whose windows lie wholly in the input, along one axis.
inline Interval unpadded(const Windows& windows, int axis, Interval outputs, int64_t input_size) {
  const int64_t stride = windows.stride[axis],
                room = input_size + windows.pad[axis] - (windows.size[axis] - 1) * windows.dilation[axis];
  const int64_t first = std::clamp(ceil_div(windows.pad[axis], stride), outputs.first, outputs.end());
  return {first, std::clamp(ceil_div(std::max<int64_t>(room, 0), stride), first, outputs.end()) - first};
}

template <typename L>
void convolve_depthwise(const L& layer) {
  const Windows& windows = layer.windows;
  const int64_t channels = layer.groups, vectors = ceil_div(channels, kVector), taps = windows.taps();
  const int64_t pitch = (vectors + (vectors % 8 == 0)) * kVector;  // Not a large power of two, for the cache's sake.
  const Brief<float> weight(taps * pitch);
  for (int64_t c = 0; c < channels; c += kVector) {
    read_filters(layer.weight, {c, std::min(kVector, channels - c)}, {0, 1}, [&](int64_t, int64_t, const float* rows) {
      for (int64_t tap = 0; tap < taps; tap++) load<float>(rows + tap * kVector).store(weight.get() + tap * pitch + c);
    });
  }

  const int64_t threads = threads_for(2. * layer.pixels * vectors * (taps + 8));
  const auto& part = *layer.input.begin();
  const bool in_place = layer.input.size() == 1 && layer.input.comes_in(kVector) && !part.zoom &&
                        windows.outputs[1] >= 8 * windows.size[1] / windows.stride[1];
  const int64_t pixel_bytes = pitch * sizeof(float) * windows.new_pixels();
  const int64_t most = std::clamp<int64_t>(kCachedBytes / 2 / pixel_bytes, 56, 1024);
  const Patches patches(layer.images, windows.outputs[0], windows.outputs[1],
                        Division(threads, layer.pixels, 16, most, 1, 1, 1).pieces, 4);
  const Stage stage(windows, patches.largest(), pitch);
  std::vector<int64_t> in_copy(taps), in_input(taps);
  for (int64_t tap = 0; tap < taps; tap++) {
    const int64_t y = tap / windows.size[1] * windows.dilation[0], x = tap % windows.size[1] * windows.dilation[1];
    in_copy[tap] = stage.offset_of_tap(tap);
    in_input[tap] = (y - windows.pad[0]) * part.batch.stride[2] + (x - windows.pad[1]) * part.batch.stride[3];
  }

  const auto new_state = [&] { return Staged<float>(stage, true, 1, patches.largest().pixels() + kMostTileRows); };
  const auto convolve = [&](Staged<float>& input, const Patch& patch, bool is_inside) __attribute__((noinline)) {
    if (!patch.pixels()) return;
    input.hold(layer, patch, is_inside);
    alignas(kCacheLine) float sums[kMostTileRows * kPanelWidth<float>];
    const auto keep = [rows = +sums](int pixel, int64_t c, const Vec<float>& value) {
      value.store(rows + pixel * kPanelWidth<float> + c);
    };
    for (int64_t first = 0; first < input.pixels; first += kMostTileRows) {
      const int64_t count = std::min<int64_t>(kMostTileRows, input.pixels - first), *table = input.table(0) + first;
      const Places places = input.places().from(first);
      for (int64_t c = 0; c < channels; c += kPanelWidth<float>) {
        const Interval some{c, std::min(kPanelWidth<float>, channels - c)};
        layer.epilogue.fetch(places, count, c, some.count);
        if (is_inside && layer.epilogue.is_light() && count == kMostTileRows && some.count == kPanelWidth<float>) {
          multiply_channels(part.batch.data, table, in_input, weight.get(), some, pitch,
                            layer.epilogue.writer(places, c));
          continue;
        }
        is_inside ? multiply_channels(part.batch.data, table, in_input, weight.get(), some, pitch, keep)
                  : multiply_channels(input.copied(), table, in_copy, weight.get(), some, pitch, keep);
        layer.epilogue.write(sums, kPanelWidth<float>, places, count, c, some.count);
      }
    }
  };
  share_out(patches.count(), threads, new_state, [&](Staged<float>& input, int64_t task) {
    const auto [images, rows, columns] = patches[task];
    if (!in_place) return convolve(input, {images, rows, columns}, false);
    const Interval y = unpadded(windows, 0, rows, part.height), x = unpadded(windows, 1, columns, part.width);
    convolve(input, {images, {rows.first, y.first - rows.first}, columns}, false);
    convolve(input, {images, y, x}, true);
    convolve(input, {images, y, {columns.first, x.first - columns.first}}, false);
    convolve(input, {images, y, {x.end(), columns.end() - x.end()}}, false);
    convolve(input, {images, {y.end(), rows.end() - y.end()}, columns}, false);
  });
}

}  // namespace detops
