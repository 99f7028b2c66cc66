// Max pooling over the whole cells of each bin of a RoI, with the position of each maximum.
//
// Forward, a task transposes a few channels of one image into a slab and runs vectors along the channels. Backward, a
// task owns one channel of one image and adds its RoIs in order, so there are no atomics.
//
// Exactness: cells are visited in the reference's order with its strict comparison, so ties and NaNs resolve alike.
#pragma once

#include "separable_pool.h"

namespace detops {

// Positions ride in the lanes of a floating vector as bit patterns: they are only ever selected, never computed with.
template <typename A>
using PositionBits = std::conditional_t<sizeof(A) == 8, int64_t, int32_t>;

template <typename A>
C10_ALWAYS_INLINE void max_over_bin(const A* slab, int64_t width, Span rows, Span columns, A* values, A* positions) {
  const bool empty = rows.end <= rows.begin || columns.end <= columns.begin;
  Vec<A> best[kSlabVectors], where[kSlabVectors];
  DETOPS_UNROLL
  for (int v = 0; v < kSlabVectors; v++) {
    best[v] = Vec<A>(empty ? 0 : std::numeric_limits<float>::lowest());
    where[v] = Vec<A>(bit_cast<A>(PositionBits<A>{-1}));
  }
  for (int64_t y = rows.begin; y < rows.end; y++) {
    for (int64_t cell = y * width + columns.begin; cell < y * width + columns.end; cell++) {
      const Vec<A> position(bit_cast<A>(static_cast<PositionBits<A>>(cell)));
      DETOPS_UNROLL
      for (int v = 0; v < kSlabVectors; v++) {
        const Vec<A> value = load<A>(slab + cell * kSlabChannels<A> + v * kLanes<A>), better = value > best[v];
        best[v] = Vec<A>::blendv(best[v], value, better);
        where[v] = Vec<A>::blendv(where[v], position, better);
      }
    }
  }
  DETOPS_UNROLL
  for (int v = 0; v < kSlabVectors; v++) {
    best[v].store(values + v * kLanes<A>);
    where[v].store(positions + v * kLanes<A>);
  }
}

// `argmax` is contiguous.
template <typename T, typename R>
void roi_pool(View<const T, 4> input, View<const R, 2> roi_list, double scale, View<T, 4> output,
              View<int32_t, 4> argmax) {
  using A = Wide<T>;
  using G = Wide<T, R>;
  constexpr int64_t kPitch = kSlabChannels<A>;
  const auto [images, channels, height, width] = input.size;
  const int64_t bin_rows = output.size[2], bin_columns = output.size[3], bins = bin_rows * bin_columns;
  const int64_t cells = height * width;
  if (cells > std::numeric_limits<int32_t>::max()) {
    fail("roi_pool: input has ", cells, " cells in a channel, more than an int32 argmax can name.");
  }
  const Rois<G> rois("roi_pool", roi_list, Absent{}, std::array{scale}, images);
  prefer_huge_pages(output);
  prefer_huge_pages(argmax);
  rois.fill_unpooled(output, T(0), T(std::numeric_limits<float>::quiet_NaN()));
  rois.fill_unpooled(argmax, -1, -1);

  std::vector<Span> spans;
  const auto add_axis = [&](G low, G high, int64_t count, int64_t limit) {
    const G start = std::round(low);
    const double side = static_cast<double>(std::round(high)) - start + 1;
    for (int64_t bin = 0; bin < count; bin++) spans.push_back(bin_span(start, side, bin, count, limit));
  };
  for (int64_t k = 0; k < rois.size(); k++) {
    add_axis(rois[k].y1, rois[k].y2, bin_rows, height);
    add_axis(rois[k].x1, rois[k].x2, bin_columns, width);
  }
  std::vector<PoolTask> tasks;
  for (int64_t image = 0; image < images; image++) {
    if (!rois.on_map(0, image).empty()) add_slab_tasks<A>(tasks, 0, image, channels, bins, false);
  }

  parallel_for(
      tasks.size(), [&] { return Scratch<A>((cells + 2 * bins) * kPitch); },
      [&](const Scratch<A>& memory, int64_t index) {
        const PoolTask& task = tasks[index];
        const Image<const T> source = slab_channels<A>(input, task, bins, false);
        A *values = memory.get(), *positions = values + bins * kPitch, *slab = positions + bins * kPitch;
        if (source.channels < kPitch) std::fill_n(slab, cells * kPitch, A(0));
        source.read(slab, kPitch);
        for (int64_t k : rois.on_map(0, task.image)) {
          const Span *rows = spans.data() + k * (bin_rows + bin_columns), *columns = rows + bin_rows;
          for (int64_t y = 0, at = 0; y < bin_rows; y++) {
            for (int64_t x = 0; x < bin_columns; x++, at += kPitch) {
              max_over_bin(slab, source.width, rows[y], columns[x], values + at, positions + at);
            }
          }
          copy_matrix(Matrix{values, kPitch, 1}, pixels_by_channels(output, k).from(0, task.first_channel), bins,
                      source.channels);
          int32_t* target = argmax.at(k, task.first_channel);
          for (int64_t c = 0; c < source.channels; c++) {
            for (int64_t bin = 0; bin < bins; bin++) *target++ = bit_cast<PositionBits<A>>(positions[bin * kPitch + c]);
          }
        }
      });
}

// `grad` and `argmax` are contiguous.
template <typename T, typename R>
void roi_pool_backward(View<const T, 4> grad, View<const R, 2> roi_list, View<const int32_t, 4> argmax,
                       View<T, 4> input_grad) {
  using A = Wide<T>;
  const int64_t images = input_grad.size[0], channels = input_grad.size[1];
  const int64_t cells = input_grad.size[2] * input_grad.size[3], bins = grad.size[2] * grad.size[3];
  const Rois<Wide<T, R>> rois("roi_pool", roi_list, Absent{}, std::array{1.0}, images);
  prefer_huge_pages(input_grad);
  parallel_for(
      images * channels, [&] { return Scratch<A>(cells); },
      [&](const Scratch<A>& memory, int64_t task) {
        const int64_t image = task / channels, channel = task % channels;
        const Image<T> target = Image<T>(input_grad, image).slice(channel, 1);
        A* plane = memory.get();
        std::fill_n(plane, cells, A(0));
        const std::vector<int64_t>& group = rois.on_map(0, image);
        for (size_t i = 0; i < group.size(); i++) {
          const T* incoming = grad.at(group[i], channel);
          const int32_t* positions = argmax.at(group[i], channel);
          for (int64_t bin = 0; bin < bins; bin++) {
            if (positions[bin] == -1) continue;
            if (positions[bin] < 0 || positions[bin] >= cells) {
              fail("roi_pool: argmax[", group[i], "] holds ", positions[bin], ", but the input has ", cells, " cells.");
            }
            plane[positions[bin]] += static_cast<A>(incoming[bin]);
          }
        }
        copy_matrix(Matrix{plane, target.width, 1}, Matrix{target.data, target.row_stride, target.column_stride},
                    target.height, target.width);
      });
}

}  // namespace detops
