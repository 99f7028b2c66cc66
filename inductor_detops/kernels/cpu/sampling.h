// The geometry of the RoI ops that are linear in the features: roi_align, ps_roi_align and ps_roi_pool.
//
// Each is separable. A bin's value is  scale * sum over y, x of  wy[y] * wx[x] * features[y, x],  so a RoI is described
// by one short list of (cell, weight) taps for each row of bins and one for each column. Samples that touch the same
// cell are merged, so a bin never has more taps than the map has cells, however many samples it takes.
//
// Exactness: sample positions are the reference's expressions in its precision, so the same samples fall on and off
// the map. Only the order of the additions differs.
#pragma once

#include "rois.h"

namespace detops {

template <typename A>
class Sampling {
 public:
  struct Tap {
    int64_t cell;
    A weight;
  };

  struct Taps {
    const Tap *first, *last;
    const Tap* begin() const { return first; }
    const Tap* end() const { return last; }
    int64_t size() const { return last - first; }
  };

  Sampling(int64_t bin_rows, int64_t bin_columns) : bin_rows(bin_rows), bin_columns(bin_columns) {}

  Taps rows(int64_t k, int64_t row) const { return list(k * (bin_rows + bin_columns) + row); }
  Taps columns(int64_t k, int64_t column) const { return rows(k, bin_rows + column); }
  A scale(int64_t k) const { return scales_[k]; }

  // The cells that all the bins of a RoI read together, for one channel.
  int64_t reads(int64_t k) const {
    const int64_t* starts = starts_.data() + k * (bin_rows + bin_columns);
    return (starts[bin_rows] - starts[0]) * (starts[bin_rows + bin_columns] - starts[bin_rows]);
  }

  // A RoI is added as its rows, then its columns, then `finish_roi`. Lists that were not added are empty.
  void finish_roi(A scale) {
    scales_.push_back(scale);
    starts_.resize(scales_.size() * (bin_rows + bin_columns) + 1, taps_.size());
  }

  // Bins of `samples` bilinear samples each, along an axis of `cells` cells.
  template <typename G>
  void add_bilinear_axis(G start, G side, int64_t bins, int64_t samples, int64_t cells) {
    const G bin_size = side / bins;
    for (int64_t bin = 0; bin < bins; bin++) {
      // An inverted RoI is walked from its far end, so that positions never decrease.
      const auto position = [&](int64_t step) {
        const int64_t sample = bin_size < 0 ? samples - 1 - step : step;
        return start + bin * bin_size + static_cast<G>(sample + 0.5f) * bin_size / static_cast<G>(samples);
      };
      // A huge RoI has too many samples to visit: bisect to the first one on the map.
      int64_t step = 0;
      for (int64_t end = samples; step < end;) {
        const int64_t middle = (step + end) / 2;
        position(middle) < -1 ? step = middle + 1 : end = middle;
      }
      for (; step < samples && cells > 0; step++) {
        const G at = position(step);
        if (!(at <= cells)) break;
        const G inside = std::clamp<G>(at, 0, cells - 1);
        const int64_t low = std::min(static_cast<int64_t>(inside), cells - 1);
        add_tap(low, 1 - (inside - low));
        add_tap(std::min(low + 1, cells - 1), inside - low);
      }
      starts_.push_back(taps_.size());
    }
  }

  // A bin that is the mean of whole cells.
  void add_mean(Span span) {
    for (int64_t cell = span.begin; cell < span.end; cell++) taps_.push_back({cell, A(1) / (span.end - span.begin)});
    starts_.push_back(taps_.size());
  }

  const int64_t bin_rows, bin_columns;

 private:
  Taps list(int64_t index) const { return {taps_.data() + starts_[index], taps_.data() + starts_[index + 1]}; }

  // Positions never decrease, so a cell that is already in this bin's list is among its last two.
  void add_tap(int64_t cell, A weight) {
    const int64_t end = taps_.size();
    for (int64_t i = std::max(starts_.back(), end - 2); i < end; i++) {
      if (taps_[i].cell == cell) {
        taps_[i].weight += weight;
        return;
      }
    }
    taps_.push_back({cell, weight});
  }

  std::vector<Tap> taps_;
  std::vector<int64_t> starts_{0};
  std::vector<A> scales_;
};

// How the RoIAlign ops differ from each other.
struct AlignRule {
  int64_t sampling_ratio;
  bool aligned;        // Shift by half a cell, and allow sides under one cell.
  bool empty_is_zero;  // A bin with no samples is 0, not 0 / 0.
};

template <typename A, typename G, typename T, size_t L>
Sampling<A> sample_bilinear(const Rois<G>& rois, const std::array<View<T, 4>, L>& maps, int64_t bin_rows,
                            int64_t bin_columns, AlignRule rule) {
  constexpr double kMostSamples = std::numeric_limits<int32_t>::max();
  Sampling<A> sampling(bin_rows, bin_columns);
  for (int64_t k = 0; k < rois.size(); k++) {
    const Roi<G>& roi = rois[k];
    const auto add_axis = [&](G low, G high, int64_t bins, int64_t cells) {
      const G shift = rule.aligned ? 0.5 : 0, start = low - shift;
      const G side = rule.aligned ? (high - shift) - start : std::max<G>(high - start, 1);
      const double samples = rule.sampling_ratio > 0 ? rule.sampling_ratio : std::ceil(side / bins);
      if (samples > kMostSamples) {
        fail(rois.op, ": rois[", k, "] is ", side, " cells long and would take ", samples,
             " samples along each bin. Clip the boxes to the image, or pass a small positive sampling_ratio.");
      }
      sampling.add_bilinear_axis(start, side, bins, static_cast<int64_t>(std::max(samples, 0.0)), cells);
      return samples;
    };
    double samples = 1;
    if (roi.pooled) {
      samples *= add_axis(roi.y1, roi.y2, bin_rows, maps[roi.level].size[2]);
      samples *= add_axis(roi.x1, roi.x2, bin_columns, maps[roi.level].size[3]);
    }
    sampling.finish_roi(1 / (rule.empty_is_zero ? std::max(samples, 1.0) : samples));
  }
  return sampling;
}

}  // namespace detops
