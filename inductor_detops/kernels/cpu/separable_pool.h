// Applies a `Sampling` to feature maps, forward and transposed. Vectors run along the channels.
//
// Forward, each map takes the cheapest of four routes:
//   - RoIs that read each cell several times over: the sweep of sweep_pool.h;
//   - channels-last: read in place, one RoI a task;
//   - any other layout: a task transposes a few channels into a slab that stays in cache, then pools all its RoIs;
//   - so few RoIs or channels that the slab would not pay: scalar reads in place.
// Backward, a task owns a slab of one map's channels and adds the RoIs to it in order. Nothing is shared, so there are
// no atomics, and the sums do not depend on the thread count.
//
// A position-sensitive op gives each bin its own channels: bin b of output channel c reads channel c * bins + b.
#pragma once

#include "sampling.h"
#include "simd.h"
#include "sweep_pool.h"

namespace detops {

// No more than a cache line for each cell, or the slab of a large map outgrows the cache.
constexpr int kSlabVectors = sizeof(Vec<float>) < 64 ? 2 : 1;

template <typename A>
constexpr int64_t kSlabChannels = kSlabVectors * kLanes<A>;

// Bins [first_bin, first_bin + bins) of output channels from `first_channel`, for some RoIs of one map.
struct PoolTask {
  int64_t level, image, first_bin, bins, first_channel;
};

template <typename A>
void add_slab_tasks(std::vector<PoolTask>& tasks, int64_t level, int64_t image, int64_t channels, int64_t bins,
                    bool position_sensitive) {
  const int64_t step = position_sensitive ? 1 : bins;
  for (int64_t channel = 0; channel < channels; channel += kSlabChannels<A>) {
    for (int64_t bin = 0; bin < bins; bin += step) tasks.push_back({level, image, bin, step, channel});
  }
}

// The channels of its map that a slab task reads, or writes the gradient of.
template <typename A, typename T>
Image<T> slab_channels(const View<T, 4>& map, const PoolTask& task, int64_t bins, bool position_sensitive) {
  const int64_t step = position_sensitive ? bins : 1;
  return Image<T>(map, task.image).slice(task.first_channel * step + task.first_bin, kSlabChannels<A>, step);
}

// Calls `visit(row taps, column taps, position in the range)` for a range of RoI k's bins.
template <typename A, typename Visit>
C10_ALWAYS_INLINE void for_each_bin(const Sampling<A>& sampling, int64_t k, int64_t first, int64_t count,
                                    const Visit& visit) {
  int64_t row = first / sampling.bin_columns, column = first % sampling.bin_columns;
  for (int64_t i = 0; i < count; i++) {
    visit(sampling.rows(k, row), sampling.columns(k, column), i);
    if (++column == sampling.bin_columns) row++, column = 0;
  }
}

template <int Vectors, typename A, typename Taps, typename T>
C10_ALWAYS_INLINE void pool_vectors(Taps rows, Taps columns, A scale, Matrix<const T> cells, A* result) {
  Vec<A> sums[Vectors];
  DETOPS_UNROLL
  for (int v = 0; v < Vectors; v++) sums[v] = Vec<A>(0);
  for (const auto& y : rows) {
    for (const auto& x : columns) {
      const T* cell = cells.at(y.cell, x.cell);
      const Vec<A> weight(y.weight * x.weight);
      DETOPS_UNROLL
      for (int v = 0; v < Vectors; v++) sums[v] = at::vec::fmadd(load<A>(cell + v * kLanes<A>), weight, sums[v]);
    }
  }
  DETOPS_UNROLL
  for (int v = 0; v < Vectors; v++) (sums[v] * Vec<A>(scale)).store(result + v * kLanes<A>);
}

// One RoI from the map itself, into `result[bin][channel]`.
template <typename A, typename T>
void pool_in_place(const Sampling<A>& sampling, int64_t k, Image<const T> map, int64_t channels,
                   bool position_sensitive, A* result) {
  const int64_t bins = sampling.bin_rows * sampling.bin_columns;
  const A scale = sampling.scale(k);
  for_each_bin(sampling, k, 0, bins, [&](auto rows, auto columns, int64_t bin) {
    const Image<const T> own = position_sensitive ? map.slice(bin, channels, bins) : map;
    const auto cells = [&](int64_t c) {
      return Matrix{own.data + c * own.channel_stride, own.row_stride, own.column_stride};
    };
    A* target = result + bin * channels;
    int64_t c = 0;
    if (own.channel_stride == 1) {
      for (; c + 8 * kLanes<A> <= channels; c += 8 * kLanes<A>)
        pool_vectors<8>(rows, columns, scale, cells(c), target + c);
      for (; c + kLanes<A> <= channels; c += kLanes<A>) pool_vectors<1>(rows, columns, scale, cells(c), target + c);
    }
    for (; c < channels; c++) {
      A sum = 0;
      for (const auto& y : rows) {
        A row = 0;
        for (const auto& x : columns) row += x.weight * static_cast<A>(*cells(c).at(y.cell, x.cell));
        sum += y.weight * row;
      }
      target[c] = sum * scale;
    }
  });
}

template <bool PositionSensitive, typename A, typename G, typename T, size_t L>
void pool_forward(const Rois<G>& rois, const Sampling<A>& sampling, const std::array<View<const T, 4>, L>& maps,
                  View<T, 4> output) {
  constexpr int64_t kPitch = kSlabChannels<A>;
  const int64_t channels = output.size[1], bins = output.size[2] * output.size[3];
  if (output.numel() == 0) return;
  prefer_huge_pages(output);
  rois.fill_unpooled(output, T(0), T(std::numeric_limits<float>::quiet_NaN()));

  Sweeps<A, T> sweeps(sampling, output);
  std::vector<int64_t> in_place;
  std::vector<PoolTask> slab_tasks;
  int64_t slab_cells = 0;
  for (size_t level = 0; level < L; level++) {
    const View<const T, 4>& map = maps[level];
    const int64_t cells = map.size[2] * map.size[3];
    for (int64_t image = 0; image < map.size[0]; image++) {
      const std::vector<int64_t>& group = rois.on_map(level, image);
      int64_t reads = 0;
      for (int64_t k : group) reads += sampling.reads(k);
      const bool channels_last = map.stride[1] == 1 && !PositionSensitive;
      if (!PositionSensitive && sweeps.pays({map, image}, reads)) {
        sweeps.add({map, image}, rois, group);
      } else if (channels_last || channels < 4 || 4 * reads <= cells * (PositionSensitive ? bins : 1)) {
        // From top to bottom, so that a RoI finds the cells of the last ones still in cache.
        const auto added = in_place.insert(in_place.end(), group.begin(), group.end());
        std::sort(added, in_place.end(), [&](int64_t a, int64_t b) { return rois[a].y1 < rois[b].y1; });
      } else {
        add_slab_tasks<A>(slab_tasks, level, image, channels, bins, PositionSensitive);
        slab_cells = std::max(slab_cells, cells);
      }
    }
  }

  if constexpr (!PositionSensitive) sweeps.run();

  parallel_for(
      in_place.size(), [&] { return Scratch<A>(bins * channels); },
      [&](const Scratch<A>& result, int64_t task) {
        const int64_t k = in_place[task];
        pool_in_place(sampling, k, Image<const T>(maps[rois[k].level], rois[k].image), channels, PositionSensitive,
                      result.get());
        copy_matrix(Matrix{result.get(), channels, 1}, pixels_by_channels(output, k), bins, channels);
      });

  parallel_for(
      slab_tasks.size(), [&] { return Scratch<A>((slab_cells + bins) * kPitch); },
      [&](const Scratch<A>& memory, int64_t index) {
        const PoolTask& task = slab_tasks[index];
        const Image<const T> source = slab_channels<A>(maps[task.level], task, bins, PositionSensitive);
        A *result = memory.get(), *slab = result + bins * kPitch;
        if (source.channels < kPitch) std::fill_n(slab, source.height * source.width * kPitch, A(0));
        source.read(slab, kPitch);
        const Matrix<const A> cells{slab, source.width * kPitch, kPitch};
        for (int64_t k : rois.on_map(task.level, task.image)) {
          for_each_bin(sampling, k, task.first_bin, task.bins, [&](auto rows, auto columns, int64_t i) {
            pool_vectors<kSlabVectors>(rows, columns, sampling.scale(k), cells, result + i * kPitch);
          });
          copy_matrix(Matrix{result, kPitch, 1}, pixels_by_channels(output, k).from(task.first_bin, task.first_channel),
                      task.bins, source.channels);
        }
      });
}

// `grad` is dense, in either memory format.
template <typename A, typename G, typename T, size_t L>
void pool_backward(const Rois<G>& rois, const Sampling<A>& sampling, View<const T, 4> grad, bool position_sensitive,
                   const std::array<View<T, 4>, L>& map_grads) {
  constexpr int64_t kPitch = kSlabChannels<A>;
  const int64_t bins = grad.size[2] * grad.size[3];
  std::vector<PoolTask> tasks;
  int64_t slab_cells = 0;
  for (size_t level = 0; level < L; level++) {
    const View<T, 4>& map = map_grads[level];
    prefer_huge_pages(map);
    slab_cells = std::max(slab_cells, map.size[2] * map.size[3]);
    for (int64_t image = 0; image < map.size[0]; image++) {
      add_slab_tasks<A>(tasks, level, image, grad.size[1], bins, position_sensitive);
    }
  }
  parallel_for(
      tasks.size(), [&] { return Scratch<A>((slab_cells + bins) * kPitch); },
      [&](const Scratch<A>& memory, int64_t index) {
        const PoolTask& task = tasks[index];
        const Image<T> target = slab_channels<A>(map_grads[task.level], task, bins, position_sensitive);
        A *incoming = memory.get(), *slab = incoming + bins * kPitch;
        std::fill_n(incoming, (bins + target.height * target.width) * kPitch, A(0));
        const Matrix<A> cells{slab, target.width * kPitch, kPitch};
        for (int64_t k : rois.on_map(task.level, task.image)) {
          copy_matrix(pixels_by_channels(grad, k).from(task.first_bin, task.first_channel), Matrix{incoming, kPitch, 1},
                      task.bins, target.channels);
          for_each_bin(sampling, k, task.first_bin, task.bins, [&](auto rows, auto columns, int64_t i) {
            Vec<A> share[kSlabVectors];
            DETOPS_UNROLL
            for (int v = 0; v < kSlabVectors; v++) {
              share[v] = load<A>(incoming + i * kPitch + v * kLanes<A>) * Vec<A>(sampling.scale(k));
            }
            for (const auto y : rows) {
              for (const auto x : columns) {
                A* cell = cells.at(y.cell, x.cell);
                const Vec<A> weight(y.weight * x.weight);
                DETOPS_UNROLL
                for (int v = 0; v < kSlabVectors; v++, cell += kLanes<A>) {
                  at::vec::fmadd(share[v], weight, load<A>(cell)).store(cell);
                }
              }
            }
          });
        }
        target.write(slab, kPitch);
      });
}

// The second output of the position-sensitive ops: the input channel that each output element came from.
inline void write_channel_mapping(View<int32_t, 4> mapping) {
  const int64_t per_roi = mapping.size[1] * mapping.size[2] * mapping.size[3];
  if (mapping.numel() == 0) return;
  for (int64_t i = 0; i < per_roi; i++) mapping.data[i] = i;
  for (int64_t k = 1; k < mapping.size[0]; k++) std::copy_n(mapping.data, per_roi, mapping.at(k));
}

}  // namespace detops
