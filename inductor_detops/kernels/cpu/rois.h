// The RoI list that every RoI op starts from: validated, scaled to its feature map, and grouped by that map.
#pragma once

#include "common.h"

namespace detops {

template <typename G>
struct Roi {
  int64_t level, image;
  G x1, y1, x2, y2;  // Or a rotated RoI's centre and sides.
  bool finite;       // If not, its output is NaN and it adds nothing to a gradient.
  bool pooled;       // Finite, and on a level that exists. A finite RoI on no level gives zeros.
};

template <typename G>
class Rois {
 public:
  // `levels` is absent for a single feature map. Throws on a batch index that names no image.
  template <typename R, typename Levels, size_t L>
  Rois(const char* op, View<const R, 2> rois, Levels levels, const std::array<double, L>& scales, int64_t images)
      : op(op), images_(images), by_map_(L * images) {
    rois_.reserve(rois.size[0]);
    for (int64_t k = 0; k < rois.size[0]; k++) {
      const auto column = [&](int index) { return static_cast<G>(*rois.at(k, index)); };
      if (!(column(0) > -1 && column(0) < images) || images == 0) fail_batch_index(k, column(0));
      int64_t level = 0;
      if constexpr (is_present<Levels>) level = *levels.at(k);
      const bool on_level = level >= 0 && level < static_cast<int64_t>(L);
      const G scale = on_level ? static_cast<G>(scales[level]) : 1;
      const G x1 = column(1) * scale, y1 = column(2) * scale, x2 = column(3) * scale, y2 = column(4) * scale;
      const G angle = rois.size[1] > 5 ? column(5) : 0;
      const bool finite =
          std::isfinite(x1) && std::isfinite(y1) && std::isfinite(x2) && std::isfinite(y2) && std::isfinite(angle);
      const int64_t image = static_cast<int64_t>(column(0));
      rois_.push_back({level, image, x1, y1, x2, y2, finite, finite && on_level});
      if (rois_.back().pooled) by_map_[level * images + image].push_back(k);
    }
  }

  int64_t size() const { return rois_.size(); }
  const Roi<G>& operator[](int64_t k) const { return rois_[k]; }

  // The pooled RoIs of one image on one level, in order.
  const std::vector<int64_t>& on_map(int64_t level, int64_t image) const { return by_map_[level * images_ + image]; }

  // Writes the output rows of the RoIs that are not pooled.
  template <typename T>
  void fill_unpooled(View<T, 4> output, T finite_value, T non_finite_value) const {
    for (int64_t k = 0; k < size(); k++) {
      if (rois_[k].pooled) continue;
      const T value = rois_[k].finite ? finite_value : non_finite_value;
      for (int64_t c = 0; c < output.size[1]; c++) {
        for (int64_t y = 0; y < output.size[2]; y++) {
          for (int64_t x = 0; x < output.size[3]; x++) *output.at(k, c, y, x) = value;
        }
      }
    }
  }

  const char* const op;

 private:
  [[noreturn]] void fail_batch_index(int64_t k, G index) const {
    std::ostringstream valid;
    if (images_ == 0) valid << "none";
    if (images_ > 0) valid << 0;
    if (images_ > 1) valid << " to " << images_ - 1;
    fail(op, ": rois[", k, "] has batch index ", std::isnan(index) ? std::abs(index) : index, ", but the input holds ",
         images_, images_ == 1 ? " image" : " images", " (valid: ", valid.str(), ").");
  }

  int64_t images_;
  std::vector<Roi<G>> rois_;
  std::vector<std::vector<int64_t>> by_map_;
};

// The whole cells [begin, end) that bin `bin` of a RoI covers, for the two ops that snap RoIs to cells.
struct Span {
  int64_t begin, end;
};

template <typename G>
Span bin_span(G rounded_start, double side, int64_t bin, int64_t bins, int64_t limit) {
  const G bin_size = static_cast<G>(std::max(side, 1.0)) / bins;
  // Written so that the NaN of an overflowing side becomes zero.
  const auto clip = [&](double cell) { return cell > 0 ? static_cast<int64_t>(std::min<double>(cell, limit)) : 0; };
  const double start = rounded_start;
  return {clip(start + std::floor(bin * bin_size)), clip(start + std::ceil((bin + 1) * bin_size))};
}

}  // namespace detops
