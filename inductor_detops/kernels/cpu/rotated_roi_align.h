// RoIAlign of rotated boxes on a pyramid. A bin is a weighted sum of pixels, each a row of channels (weighted_rows.h).
//
// Forward, a RoI is a task, and a map that is not channels-last is copied once. Backward, a task is some channels of
// one map, which takes its RoIs in order: nothing is added atomically.
//
// Exactness: the number of samples is the reference's, in its precision. Their positions are in fp64.
#pragma once

#include "direction.h"
#include "rois.h"
#include "weighted_rows.h"

namespace detops {

template <typename A>
class RotatedBins {
 public:
  // Of a `Roi` whose four numbers are its centre and its sides.
  RotatedBins(const Roi<A>& roi, double degrees, std::array<int64_t, 2> bins, std::array<int64_t, 2> size,
              int64_t sampling_ratio, bool aligned)
      : x_(roi.x1 - 0.5 * aligned), y_(roi.y1 - 0.5 * aligned), turn_(direction(degrees)), size_(size) {
    const auto [cos, sin] = turn_;
    const double dx = (size[1] - 1) / 2.0 - x_, dy = (size[0] - 1) / 2.0 - y_, reach = (size[0] + size[1]) / 2.0 + 2;
    const auto axis = [&](A side, int64_t count, double middle) {
      side = aligned ? side : std::max<A>(side, 1);
      const double samples = sampling_ratio > 0 ? sampling_ratio : std::ceil(side / count);
      return Axis{-0.5 * side, double{side} / count, samples, middle, reach, sampling_ratio <= 0};
    };
    down_ = axis(roi.y2, bins[0], dx * sin + dy * cos), across_ = axis(roi.x2, bins[1], dx * cos - dy * sin);
  }

  // Calls `visit({offset, weight})` for the four pixels of each sample of a bin that is on the map.
  template <typename Visit>
  C10_ALWAYS_INLINE void for_each_pixel(int64_t row, int64_t column, int64_t row_stride, int64_t column_stride,
                                        const Visit& visit) const {
    const auto [height, width] = size_;
    const Run down = down_.of(row), across = across_.of(column);
    const double share = 1 / (down_.samples * across_.samples);
    for (int64_t i = 0; i < down.count && height > 0 && width > 0; i++) {
      for (int64_t j = 0; j < across.count; j++) {
        const double v = down.first + i * down.step, u = across.first + j * across.step;
        double y = v * turn_.cos - u * turn_.sin + y_, x = v * turn_.sin + u * turn_.cos + x_;
        if (!(y >= -1 && y <= height && x >= -1 && x <= width)) continue;
        y = std::clamp(y, 0.0, height - 1.0), x = std::clamp(x, 0.0, width - 1.0);
        const int64_t top = y, left = x, corner = top * row_stride + left * column_stride;
        // A pixel of no weight is not read, since it may be past the edge, or a NaN.
        const int64_t below = y > top ? row_stride : 0, beside = x > left ? column_stride : 0;
        const double lower = (y - top) * share, upper = share - lower, right = x - left;
        visit(WeightedRow<A>{corner, static_cast<A>(upper * (1 - right))});
        visit(WeightedRow<A>{corner + beside, static_cast<A>(upper * right)});
        visit(WeightedRow<A>{corner + below, static_cast<A>(lower * (1 - right))});
        visit(WeightedRow<A>{corner + below + beside, static_cast<A>(lower * right)});
      }
    }
  }

 private:
  struct Run {
    double first, step;
    int64_t count;
  };

  // In the RoI's own frame, the map lies within `reach` of `middle`.
  struct Axis {
    double start, length, samples, middle, reach;
    bool adaptive;

    // Adaptive samples are over half a pixel apart, so however long a bin is, few of them can touch the map.
    Run of(int64_t bin) const {
      const double step = length / samples, first = start + bin * length + step / 2;
      if (!adaptive) return {first, step, static_cast<int64_t>(samples)};
      const double skipped = std::max(std::floor((middle - reach - first) / step), 0.0);
      const double count = std::min(std::ceil((middle + reach - first) / step) + 1, samples) - skipped;
      return {first + skipped * step, step, count > 0 ? static_cast<int64_t>(std::min(count, 4 * reach + 4)) : 0};
    }
  };

  double x_, y_;
  Direction turn_;
  std::array<int64_t, 2> size_;
  Axis down_, across_;
};

template <typename T, size_t L, typename R>
void roi_align_rotated(const std::array<View<const T, 4>, L>& given, View<const R, 2> boxes,
                       View<const int64_t, 1> levels, const std::array<double, L>& scales, int64_t bins_y,
                       int64_t bins_x, int64_t sampling_ratio, bool aligned, View<T, 4> output) {
  using A = Wide<T, R>;
  const Rois<A> rois("roi_align_rotated", boxes, levels, scales, given[0].size[0]);
  if (output.numel() == 0) return;
  const int64_t channels = output.size[1];
  std::array maps = given;
  std::vector<Scratch<T>> copies;
  for (size_t level = 0; level < L; level++) {
    const auto [images, _, height, width] = maps[level].size;
    if (maps[level].stride[1] == 1) continue;
    const View<T, 4> copy{copies.emplace_back(maps[level].numel()).get(),
                          maps[level].size,
                          {height * width * channels, 1, width * channels, channels}};
    parallel_for(images * height, [&](int64_t task) {
      const int64_t image = task / copy.size[2], y = task % copy.size[2];
      if (rois.on_map(level, image).empty()) return;
      const Matrix row{given[level].at(image, 0, y), given[level].stride[3], given[level].stride[1]};
      copy_matrix(row, Matrix{copy.at(image, 0, y), channels, 1}, copy.size[3], channels);
    });
    maps[level] = {copy.data, copy.size, copy.stride};
  }

  struct Work {
    Scratch<A> sums;
    std::vector<WeightedRow<A>> rows;
  };
  prefer_huge_pages(output);
  rois.fill_unpooled(output, static_cast<T>(0.0f), static_cast<T>(NAN));
  parallel_for(
      rois.size(), [&] { return Work{Scratch<A>(bins_y * bins_x * channels), {}}; },
      [&](Work& work, int64_t k) {
        if (!rois[k].pooled) return;
        const View<const T, 4>& map = maps[rois[k].level];
        const RotatedBins<A> bins(rois[k], static_cast<double>(*boxes.at(k, 5)), {bins_y, bins_x},
                                  {map.size[2], map.size[3]}, sampling_ratio, aligned);
        for (int64_t bin = 0; bin < bins_y * bins_x; bin++) {
          work.rows.clear();
          bins.for_each_pixel(bin / bins_x, bin % bins_x, map.stride[2], map.stride[3],
                              [&](WeightedRow<A> row) { work.rows.push_back(row); });
          sum_rows(map.at(rois[k].image), work.rows.data(), work.rows.size(), channels,
                   work.sums.get() + bin * channels);
        }
        Image(output, k).write(work.sums.get(), channels);
      });
}

template <typename T, size_t L, typename R, typename Sizes>
void roi_align_rotated_backward(View<const T, 4> grad, View<const R, 2> boxes, View<const int64_t, 1> levels,
                                const std::array<double, L>& scales, int64_t images, const Sizes&, const Sizes&,
                                int64_t sampling_ratio, bool aligned, const std::array<View<T, 4>, L>& outputs) {
  using A = Wide<T, R>;
  const Rois<A> rois("roi_align_rotated", boxes, levels, scales, images);
  const int64_t bins_y = grad.size[2], bins_x = grad.size[3];
  const int64_t slab = round_up(std::clamp<int64_t>(grad.size[1], 1, 64), kLanes<A>),
                slabs = ceil_div(grad.size[1], slab);
  parallel_for(L * images * slabs, [&](int64_t task) {
    const int64_t level = task / slabs / images, image = task / slabs % images, first = task % slabs * slab;
    const int64_t height = outputs[level].size[2], width = outputs[level].size[3];
    if (height * width == 0) return;
    const Scratch<A> sums(height * width * slab);
    std::fill_n(sums.get(), height * width * slab, 0);
    std::vector<A> incoming(bins_y * bins_x * slab);
    for (int64_t k : rois.on_map(level, image)) {
      if (!incoming.empty()) Image(grad, k).slice(first, slab).read(incoming.data(), slab);
      const RotatedBins<A> bins(rois[k], static_cast<double>(*boxes.at(k, 5)), {bins_y, bins_x}, {height, width},
                                sampling_ratio, aligned);
      for (int64_t bin = 0; bin < bins_y * bins_x; bin++) {
        bins.for_each_pixel(bin / bins_x, bin % bins_x, width * slab, slab,
                            [&](WeightedRow<A> row) { add_to_row(sums.get(), row, &incoming[bin * slab], slab); });
      }
    }
    Image(outputs[level], image).slice(first, slab).write(sums.get(), slab);
  });
}

}  // namespace detops
