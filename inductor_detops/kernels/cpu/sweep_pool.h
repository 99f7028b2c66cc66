// Pools RoIs that overlap a good deal by sweeping down their map once, in the order of strips.h.
//
// RoI by RoI, most reads would miss the cache. Here they fall in the last few rows, while the next row is fetched. A
// task takes a group of RoIs that lie near each other from left to right, and either all the channels of a
// channels-last map, in place, or one block of channels of any other, which it transposes into a ring of rows.
//
// Sharing: none. A bin's arithmetic does not depend on its group, and so not on the number of threads.
#pragma once

#include <optional>

#include "simd.h"
#include "streaming.h"
#include "strips.h"

namespace detops {

constexpr int kSweepVectors = 4;

// Enough to keep ahead of the sweep of a crowded map.
constexpr int kLinesFetchedPerBlock = 3 * kSweepVectors * sizeof(Vec<float>) / (2 * kCacheLine);

template <typename A>
constexpr int64_t kSweepChannels = kSweepVectors * kLanes<A>;

// Rows of a map whose cells are `pitch` apart and hold `channels` channels each, at least one block.
template <typename S>
struct SweptRows {
  std::vector<const S*> starts;  // By row of the map, the cell in column `first_column`.
  int64_t first_column, pitch, channels;

  const S* at(int64_t row, int64_t column) const { return starts[row] + (column - first_column) * pitch; }
};

// Stores `sum_block(bin, first channel, sums)` in `result[bin][channel]`. The last block overlaps its neighbour.
template <typename A, typename SumBlock>
C10_ALWAYS_INLINE void for_each_block(int64_t bins, int64_t channels, A* result, Prefetcher& next_row,
                                      const SumBlock& sum_block) {
  Prefetcher in_registers = next_row;
  for (int64_t bin = 0; bin < bins; bin++) {
    for (int64_t next = 0; next < channels; next += kSweepChannels<A>) {
      const int64_t channel = std::min(next, channels - kSweepChannels<A>);
      DETOPS_UNROLL
      for (int line = 0; line < kLinesFetchedPerBlock; line++) in_registers.step();
      Vec<A> sums[kSweepVectors];
      sum_block(bin, channel, sums);
      DETOPS_UNROLL
      for (int v = 0; v < kSweepVectors; v++) sums[v].store(result + bin * channels + channel + v * kLanes<A>);
    }
  }
  next_row = in_registers;
}

template <int Rows, int Columns, typename A, typename S>
void pool_few_taps(const FewTaps<A>& rows, const FewTaps<A>* columns, int64_t bins, const SweptRows<S>& map, A* result,
                   Prefetcher& next_row) {
  const int64_t first_column = map.first_column, pitch = map.pitch;
  const S* starts[Rows];
  Vec<A> row_weights[Rows];
  DETOPS_UNROLL
  for (int y = 0; y < Rows; y++) starts[y] = map.starts[rows.cell[y]], row_weights[y] = Vec<A>(rows.weight[y]);
  for_each_block(bins, map.channels, result, next_row, [&](int64_t bin, int64_t channel, Vec<A>* sums) {
    DETOPS_UNROLL
    for (int x = 0; x < Columns; x++) {
      const int64_t offset = (columns[bin].cell[x] - first_column) * pitch + channel;
      const Vec<A> weight(columns[bin].weight[x]);
      DETOPS_UNROLL
      for (int v = 0; v < kSweepVectors; v++) {
        const auto cell = [&](int y) { return load<A>(starts[y] + offset + v * kLanes<A>); };
        Vec<A> column = cell(0) * row_weights[0];
        DETOPS_UNROLL
        for (int y = 1; y < Rows; y++) column = at::vec::fmadd(cell(y), row_weights[y], column);
        sums[v] = x == 0 ? column * weight : at::vec::fmadd(column, weight, sums[v]);
      }
    }
  });
}

template <typename A, typename S>
void pool_any_taps(const Sampling<A>& sampling, int64_t k, int64_t bin_row, const SweptRows<S>& map, A* result,
                   Prefetcher& next_row) {
  const auto rows = sampling.rows(k, bin_row);
  const Vec<A> scale(sampling.scale(k));
  for_each_block(sampling.bin_columns, map.channels, result, next_row, [&](int64_t bin, int64_t channel, Vec<A>* sums) {
    DETOPS_UNROLL
    for (int v = 0; v < kSweepVectors; v++) sums[v] = Vec<A>(0);
    for (const auto& y : rows) {
      for (const auto& x : sampling.columns(k, bin)) {
        const S* cell = map.at(y.cell, x.cell) + channel;
        const Vec<A> weight(y.weight * x.weight);
        DETOPS_UNROLL
        for (int v = 0; v < kSweepVectors; v++)
          sums[v] = at::vec::fmadd(load<A>(cell + v * kLanes<A>), weight, sums[v]);
      }
    }
    DETOPS_UNROLL
    for (int v = 0; v < kSweepVectors; v++) sums[v] = sums[v] * scale;
  });
}

template <typename A, typename S>
void pool_strip(const Sampling<A>& sampling, const Strips<A>& strips, const Strip<A>& strip, const SweptRows<S>& map,
                A* result, Prefetcher& next_row) {
  static constexpr std::array kUnrolled{
      std::array{pool_few_taps<2, 2, A, S>, pool_few_taps<2, 3, A, S>, pool_few_taps<2, 4, A, S>},
      std::array{pool_few_taps<3, 2, A, S>, pool_few_taps<3, 3, A, S>, pool_few_taps<3, 4, A, S>},
      std::array{pool_few_taps<4, 2, A, S>, pool_few_taps<4, 3, A, S>, pool_few_taps<4, 4, A, S>}};
  if (!strip.row_taps || !strip.column_taps) {
    return pool_any_taps(sampling, strips.rois[strip.member], strip.bin_row, map, result, next_row);
  }
  kUnrolled[strip.row_taps - kFewestTaps][strip.column_taps - kFewestTaps](strip.rows, strips.column_taps(strip),
                                                                           sampling.bin_columns, map, result, next_row);
}

// The sweeps of one call of an op.
template <typename A, typename T>
class Sweeps {
 public:
  Sweeps(const Sampling<A>& sampling, View<T, 4> output)
      : sampling_(sampling),
        output_(output),
        bins_(sampling.bin_rows * sampling.bin_columns),
        streamed_(output.numel() * sizeof(T) >= kLargerThanCache && output.stride[1] == bins_ && bins_ > 1) {}

  // Whether to sweep a map of which the RoIs read so many cells in all. One that stays in cache is better read in
  // place.
  bool pays(const Image<const T>& map, int64_t reads) const {
    const int64_t cells = map.height * map.width;
    const bool is_cached = map.channel_stride == 1 && cells * map.channels * sizeof(T) < kLargerThanCache / 4;
    return map.channels >= kSweepChannels<A> && reads > 2 * cells && !is_cached && group_size(map) >= kFewestRois &&
           std::max(cells, kRoisInRing * sampling_.bin_rows) < std::numeric_limits<int32_t>::max();
  }

  // The map has at least one cell and one block of channels, and a slot is within its limit.
  template <typename G>
  void add(const Image<const T>& map, const Rois<G>& rois, std::vector<int64_t> on_map) {
    const bool in_place = map.channel_stride == 1;
    const int64_t count = on_map.size(), channels = in_place ? map.channels : kSweepChannels<A>;
    // Whole rounds of tasks for the threads.
    const int64_t threads = omp_get_max_threads();
    const int64_t round = threads / std::gcd(threads, ceil_div(map.channels, channels));
    const int64_t groups = std::min(count, round_up(ceil_div(count, group_size(map)), round));
    const auto centre = [&](int64_t k) { return rois[k].x1 / 2 + rois[k].x2 / 2; };
    if (groups > 1)
      std::sort(on_map.begin(), on_map.end(), [&](int64_t a, int64_t b) { return centre(a) < centre(b); });
    for (int64_t i = 0; i < groups; i++) {
      for (int64_t first = 0; first < map.channels; first += channels) tasks_.push_back({groups_.size(), first});
      groups_.push_back({map, {on_map.begin() + count * i / groups, on_map.begin() + count * (i + 1) / groups}, {}});
    }
  }

  void run() {
    parallel_for(groups_.size(), [&](int64_t index) {
      Group& group = groups_[index];
      group.strips.emplace(sampling_, std::move(group.rois), group.map.height, group.map.width);
    });
    int64_t most = 0;
    for (const Group& group : groups_) most = std::max(most, slots_size(group) + ring_size(group));
    parallel_for(
        tasks_.size(), [&] { return Memory{Scratch<A>(most), Scratch<T>(bins_ * kSweepChannels<A>)}; },
        [&](const Memory& memory, int64_t index) {
          const Group& group = groups_[tasks_[index].group];
          group.in_place() ? sweep_in_place(group, memory) : sweep_ring(group, tasks_[index].first_channel, memory);
          if (streamed_) finish_streaming();
        });
  }

 private:
  // The RoIs in a group. With more, its usual slots and rows outgrow the cache; with fewer, it shares too little.
  static constexpr int64_t kRoisInPlace = 256, kRoisInRing = 1024, kFewestRois = 64;
  // For each thread. Tall RoIs all hold their slots at once.
  static constexpr int64_t kMostSlotBytes = 16 << 20;

  struct Group {
    Image<const T> map;
    std::vector<int64_t> rois;
    std::optional<Strips<A>> strips;

    bool in_place() const { return map.channel_stride == 1; }
    int64_t width() const { return strips->columns.end - strips->columns.begin; }
  };

  struct Task {
    size_t group;
    int64_t first_channel;
  };

  struct Memory {
    Scratch<A> slots_and_ring;
    Scratch<T> outgoing;
  };

  int64_t group_size(const Image<const T>& map) const {
    const bool in_place = map.channel_stride == 1;
    const int64_t slot_bytes = bins_ * (in_place ? map.channels : kSweepChannels<A>)*sizeof(A);
    return std::min(in_place ? kRoisInPlace : kRoisInRing, kMostSlotBytes / slot_bytes);
  }

  int64_t slots_size(const Group& group) const {
    return group.strips->slots * bins_ * (group.in_place() ? group.map.channels : kSweepChannels<A>);
  }

  static int64_t ring_size(const Group& group) {
    return group.in_place() ? 0 : group.strips->tallest * group.width() * kSweepChannels<A>;
  }

  void sweep_in_place(const Group& group, const Memory& memory) const {
    const Image<const T>& map = group.map;
    SweptRows<T> rows{std::vector<const T*>(map.height), group.strips->columns.begin, map.column_stride, map.channels};
    sweep(group, map, 0, rows, memory, [](int64_t, const T* start) { return start; });
  }

  void sweep_ring(const Group& group, int64_t first_channel, const Memory& memory) const {
    constexpr int64_t kPitch = kSweepChannels<A>;
    const Image<const T> map = group.map.slice(first_channel, kPitch);
    A* ring = memory.slots_and_ring.get() + slots_size(group);
    if (map.channels < kPitch) std::fill_n(ring, ring_size(group), A(0));
    SweptRows<A> rows{std::vector<const A*>(map.height), group.strips->columns.begin, kPitch, kPitch};
    sweep(group, map, first_channel, rows, memory, [&](int64_t row, const T* start) {
      A* place = ring + row % group.strips->tallest * group.width() * kPitch;
      copy_matrix(Matrix{start, map.column_stride, map.channel_stride}, Matrix{place, kPitch, 1}, group.width(),
                  map.channels);
      return place;
    });
  }

  // `bring(row, its first cell in the map)` says where a row is read from.
  template <typename S, typename Bring>
  void sweep(const Group& group, const Image<const T>& map, int64_t first_channel, SweptRows<S>& rows,
             const Memory& memory, const Bring& bring) const {
    const Strips<A>& strips = *group.strips;
    const auto start = [&](int64_t row) {
      return map.data + row * map.row_stride + rows.first_column * map.column_stride;
    };
    Prefetcher next_row;
    int64_t row = 0;
    for (const Strip<A>& strip : strips.in_order) {
      if (row <= strip.last_row) {
        for (; row <= strip.last_row; row++) {
          if (strips.is_read[row]) rows.starts[row] = bring(row, start(row));
        }
        if (row < map.height && group.in_place()) {
          next_row = Prefetcher(start(row), group.width() * map.column_stride, 1, 0);
        } else if (row < map.height && map.column_stride == 1) {
          next_row = Prefetcher(start(row), group.width(), map.channels, map.channel_stride);
        }
      }
      A* slot = memory.slots_and_ring.get() + strip.slot * bins_ * rows.channels;
      pool_strip(sampling_, strips, strip, rows, slot + strip.bin_row * sampling_.bin_columns * rows.channels,
                 next_row);
      if (strip.completes_roi) {
        write(Matrix{slot, rows.channels, 1},
              pixels_by_channels(output_, strips.rois[strip.member]).from(0, first_channel), map.channels,
              memory.outgoing.get());
      }
    }
  }

  void write(Matrix<A> slot, Matrix<T> target, int64_t channels, T* outgoing) const {
    if (!streamed_) return copy_matrix(slot, target, bins_, channels);
    for (int64_t first = 0; first < channels; first += kSweepChannels<A>) {
      const int64_t count = std::min(kSweepChannels<A>, channels - first);
      copy_matrix(slot.from(0, first), Matrix{outgoing, 1, bins_}, bins_, count);
      stream(outgoing, count * bins_, target.at(0, first));
    }
  }

  const Sampling<A>& sampling_;
  const View<T, 4> output_;
  const int64_t bins_;
  const bool streamed_;  // The output is large and contiguous.
  std::vector<Group> groups_;
  std::vector<Task> tasks_;
};

}  // namespace detops
