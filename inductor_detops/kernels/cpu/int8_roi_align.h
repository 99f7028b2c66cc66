// RoIAlign from channels-last bytes to channels-last bytes, one RoI a task.
//
// The geometry is sampling.h's and the sums are in fp32, so the result is that of roi_align.h on the values that the
// bytes stand for, rounded. A sample off the map adds the value zero, and a RoI that is not pooled is all zeros.
#pragma once

#include "int8_vectors.h"
#include "sampling.h"

namespace detops::int8 {

template <typename Levels, size_t L>
void int8_roi_align(std::array<View<const uint8_t, 4>, L> maps, View<const float, 2> roi_list, Levels levels,
                    std::array<double, L> scales, int64_t bin_rows, int64_t bin_columns, int64_t sampling_ratio,
                    bool aligned, std::array<double, L> factors, std::array<int64_t, L> zero_points, int64_t zero_point,
                    View<uint8_t, 4> output) {
  const Rois<float> rois("int8_roi_align", roi_list, levels, scales, maps[0].size[0]);
  const auto sampling = sample_bilinear<float>(rois, maps, bin_rows, bin_columns, {sampling_ratio, aligned, true});
  const std::vector<Pixels> pixels(maps.begin(), maps.end());
  const int64_t channels = output.size[1], each = bin_rows * bin_columns * channels;
  prefer_huge_pages(output);

  parallel_for(rois.size(), [&](int64_t k) {
    uint8_t* target = output.data + k * each;
    const Roi<float> roi = rois[k];
    if (!roi.pooled) return static_cast<void>(std::fill_n(target, each, zero_point));
    const Pixels& map = pixels[roi.level];
    const uint8_t* image = map.at(roi.image, 0, 0);
    const int64_t pitch = map.width * channels;
    const float factor = factors[roi.level] * sampling.scale(k);
    for (int64_t bin = 0; bin < bin_rows * bin_columns; bin++, target += channels) {
      const auto rows = sampling.rows(k, bin / bin_columns), columns = sampling.columns(k, bin % bin_columns);
      float down = 0, across = 0;
      for (const auto& y : rows) down += y.weight;
      for (const auto& x : columns) across += x.weight;
      const float shift = zero_point - down * across * zero_points[roi.level] * factor;
      const auto pool = [&](auto vectors, int64_t c, int64_t lanes) __attribute__((always_inline)) {
        constexpr int kVectors = decltype(vectors)::value;
        Floats sums[kVectors] = {};
        for (const auto& y : rows) {
          for (const auto& x : columns) {
            const uint8_t* cell = image + y.cell * pitch + x.cell * channels + c;
            _Pragma("GCC unroll 8") for (int v = 0; v < kVectors; v++) {
              sums[v] += widen(read<Bytes>(cell + v * kWidth, lanes)) * (y.weight * x.weight);
            }
          }
        }
        _Pragma("GCC unroll 8") for (int v = 0; v < kVectors; v++) {
          write(clamp(sums[v] * factor + shift, 0, 255), target + c + v * kWidth, lanes);
        }
      };
      int64_t c = 0;
      for (; c + 8 * kWidth <= channels; c += 8 * kWidth) pool(std::integral_constant<int, 8>{}, c, kWidth);
      for (; c + kWidth <= channels; c += kWidth) pool(std::integral_constant<int, 1>{}, c, kWidth);
      if (c < channels) pool(std::integral_constant<int, 1>{}, c, channels - c);
    }
  });
}

}  // namespace detops::int8

namespace detops {
using int8::int8_roi_align;
}
