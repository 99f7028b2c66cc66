// The order in which a sweep down a feature map pools a group of RoIs.
//
// A strip is one row of a RoI's bins. Strips are sorted by the last row of the map that they read, so those that are
// pooled one after another read the same few rows. A RoI's strips are then far apart in time: it holds a slot for its
// results from its first strip to its last.
#pragma once

#include <numeric>

#include "sampling.h"

namespace detops {

// Two samples along an axis touch at most four cells. Bins of so few taps are pooled by unrolled code.
constexpr int kFewestTaps = 2, kMostTaps = 4;

template <typename A>
struct FewTaps {
  std::array<int32_t, kMostTaps> cell{};
  std::array<A, kMostTaps> weight{};

  FewTaps() = default;

  // Pads to `count` by halving the last tap. A weight of zero would turn an infinite feature into NaN.
  FewTaps(typename Sampling<A>::Taps taps, int count, A scale) {
    int i = 0;
    for (const auto& tap : taps) cell[i] = tap.cell, weight[i++] = tap.weight * scale;
    for (; i < count; i++) cell[i] = cell[i - 1], weight[i] = weight[i - 1] /= 2;
  }
};

template <typename A>
struct Strip {
  int32_t member, bin_row, last_row, slot;
  int8_t row_taps, column_taps;  // As padded. Either is zero if some bin has no taps along that axis, or too many.
  bool completes_roi;
  FewTaps<A> rows;  // With the RoI's scale.
};

template <typename A>
class Strips {
 public:
  // The map's sides, and the number of `rois` times their bin rows, fit in 32 bits.
  Strips(const Sampling<A>& sampling, std::vector<int64_t> rois, int64_t height, int64_t width)
      : rois(std::move(rois)), columns{width, 0}, is_read(height), bin_columns_(sampling.bin_columns) {
    std::vector<Strip<A>> unsorted;
    unsorted.reserve(this->rois.size() * sampling.bin_rows);
    column_taps_.resize(this->rois.size() * bin_columns_);
    for (size_t member = 0; member < this->rois.size(); member++) add_roi(sampling, member, unsorted);
    columns.begin = std::min(columns.begin, columns.end);

    std::vector<int32_t> starts(height + 1);
    for (const Strip<A>& strip : unsorted) starts[strip.last_row + 1]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    in_order.resize(unsorted.size());
    for (const Strip<A>& strip : unsorted) in_order[starts[strip.last_row]++] = strip;
    assign_slots(sampling.bin_rows);
  }

  // One for each bin of a strip whose `column_taps` is not zero.
  const FewTaps<A>* column_taps(const Strip<A>& strip) const { return &column_taps_[strip.member * bin_columns_]; }

  std::vector<int64_t> rois;  // By `Strip::member`.
  std::vector<Strip<A>> in_order;
  Span columns;               // Of the map, that any strip reads.
  std::vector<char> is_read;  // For each row of the map.
  int64_t tallest = 1;        // The most rows from a strip's first to its last.
  int64_t slots = 0;

 private:
  static int padded(int64_t fewest, int64_t most) {
    return fewest > 0 && most <= kMostTaps ? std::max<int>(most, kFewestTaps) : 0;
  }

  void add_roi(const Sampling<A>& sampling, int32_t member, std::vector<Strip<A>>& strips) {
    const int64_t k = rois[member];
    int64_t fewest = kMostTaps, most = 0;
    for (int64_t bin = 0; bin < bin_columns_; bin++) {
      const auto taps = sampling.columns(k, bin);
      fewest = std::min(fewest, taps.size()), most = std::max(most, taps.size());
      if (taps.size() == 0) continue;
      columns = {std::min(columns.begin, taps.first->cell), std::max(columns.end, taps.last[-1].cell + 1)};
    }
    const int8_t column_count = padded(fewest, most);
    for (int64_t bin = 0; bin < bin_columns_ && column_count; bin++) {
      column_taps_[member * bin_columns_ + bin] = {sampling.columns(k, bin), column_count, 1};
    }

    int32_t last_row = 0;  // A strip that is off the map follows the one before it.
    for (int32_t bin = 0; bin < sampling.bin_rows; bin++) {
      const auto taps = sampling.rows(k, bin);
      for (const auto& tap : taps) is_read[last_row = tap.cell] = true;
      if (taps.size() > 0) tallest = std::max(tallest, last_row - taps.first->cell + 1);
      const int8_t row_count = padded(taps.size(), taps.size());
      const FewTaps<A> rows = row_count ? FewTaps<A>(taps, row_count, sampling.scale(k)) : FewTaps<A>();
      strips.push_back({member, bin, last_row, 0, row_count, column_count, false, rows});
    }
  }

  // The slot that was freed last is taken first: it is the likeliest to be in cache.
  void assign_slots(int64_t bin_rows) {
    std::vector<int32_t> slot_of(rois.size()), done(rois.size()), idle;
    for (Strip<A>& strip : in_order) {
      if (done[strip.member]++ == 0) {
        if (idle.empty()) idle.push_back(slots++);
        slot_of[strip.member] = idle.back();
        idle.pop_back();
      }
      strip.slot = slot_of[strip.member];
      strip.completes_roi = done[strip.member] == bin_rows;
      if (strip.completes_roi) idle.push_back(strip.slot);
    }
  }

  int64_t bin_columns_;
  std::vector<FewTaps<A>> column_taps_;
};

}  // namespace detops
