// A uniform grid over a list of boxes, in which two boxes whose IoU is above a threshold t >= 0 share a cell, unless
// one is an outsider.
//
// Exactness: such an IoU needs an overlap along each axis above t times the longer side, so the boxes still meet after
// each is shrunk about its centre to (1 - t) of its size. These cores are what is filed and looked up, with t lowered
// by far more than any rounding error. The map from coordinate to cell is monotonic, so cores that meet share a cell.
//
// A box that covers too many cells, or whose area is so near underflow that its IoU is not accurate, is an outsider: it
// is filed in one extra cell, and may overlap any box. A box that can overlap nothing is not filed.
#pragma once

#include "box_list.h"
#include "sort.h"

namespace detops {

template <typename G>
class BoxGrid {
 public:
  // A rectangle of cells.
  struct Cells {
    Index first;
    uint16_t rows, columns;
  };

  BoxGrid(const Box<G>* boxes, size_t count, double iou_threshold)
      : shrink_(std::clamp(iou_threshold - 0.01, 0.0, 0.9) / 2) {
    fit(boxes, count);
    starts_.resize(outside() + 3);
    const Scratch<Cells> covered(count);
    for (size_t i = 0; i < count; i++) {
      covered.get()[i] = boxes[i].can_overlap() ? cells_of(boxes[i]) : Cells{};
      for_each(covered.get()[i], [&](Index cell) { starts_[cell + 2]++; });
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    members_.resize(starts_.back());
    for (size_t i = 0; i < count; i++) {
      for_each(covered.get()[i], [&](Index cell) { members_[starts_[cell + 1]++] = i; });
    }
  }

  // The outsiders' cell, which comes after all others.
  Index outside() const { return x_.cells * y_.cells; }

  // Positions in the list of boxes, ascending.
  const Index* members(Index cell) const { return members_.data() + starts_[cell]; }
  int64_t member_count(Index cell) const { return starts_[cell + 1] - starts_[cell]; }

  // Of any box that can overlap, in the list or not. To look it up, it can be worth walking `more` cells than a box is
  // filed in.
  C10_ALWAYS_INLINE Cells cells_of(const Box<G>& box, int64_t more = 0) const {
    const double dx = shrink_ * (box.x2 - box.x1), dy = shrink_ * (box.y2 - box.y1);
    const int64_t left = x_.cell(box.x1 + dx), columns = x_.cell(box.x2 - dx) - left + 1;
    const int64_t top = y_.cell(box.y1 + dy), rows = y_.cell(box.y2 - dy) - top + 1;
    constexpr G kLeastArea = std::numeric_limits<G>::min() / std::numeric_limits<G>::epsilon();
    const int64_t most = std::min<int64_t>(kMostCellsPerBox + more, std::numeric_limits<uint16_t>::max());
    if (rows * columns > most || !(box.area() > kLeastArea)) return {outside(), 1, 1};
    return {static_cast<Index>(top * x_.cells + left), static_cast<uint16_t>(rows), static_cast<uint16_t>(columns)};
  }

  // Where the boxes that overlap this one are most likely to be.
  C10_ALWAYS_INLINE Index middle_cell(const Box<G>& box) const {
    return y_.cell(G(0.5) * (box.y1 + box.y2)) * x_.cells + x_.cell(G(0.5) * (box.x1 + box.x2));
  }

  template <typename Visit>
  C10_ALWAYS_INLINE void for_each(Cells cells, const Visit& visit) const {
    for (Index row = 0, first = cells.first; row < cells.rows; row++, first += x_.cells) {
      for (Index cell = first; cell < first + cells.columns; cell++) visit(cell);
    }
  }

 private:
  static constexpr int64_t kBoxesPerCell = 12, kMostCellsPerBox = 36, kSampleSize = 64;

  // Coordinates beyond the axis fall into its first or last cell.
  struct Axis {
    double origin = 0, cells_per_unit = 0;
    int64_t cells = 1;

    C10_ALWAYS_INLINE int64_t cell(double coordinate) const {
      return static_cast<int64_t>(std::min(std::max(0.0, (coordinate - origin) * cells_per_unit), cells - 1.0));
    }
  };

  static double quantile(std::vector<double>& values, double fraction) {
    const auto chosen = values.begin() + static_cast<int64_t>(fraction * (values.size() - 1));
    std::nth_element(values.begin(), chosen, values.end());
    return *chosen;
  }

  // Cells about as large as the larger cores. Quantiles of a sample keep a few far or huge boxes from stretching them.
  Axis fit_axis(const std::vector<Box<G>>& sample, G Box<G>::* low, G Box<G>::* high, double most_cells) const {
    std::vector<double> centres(sample.size()), sides(sample.size());
    for (size_t i = 0; i < sample.size(); i++) {
      centres[i] = 0.5 * sample[i].*low + 0.5 * sample[i].*high;
      sides[i] = sample[i].*high - sample[i].*low;
    }
    const double origin = quantile(centres, 0.01), extent = quantile(centres, 0.99) - origin;
    const double cells = std::min(extent / (quantile(sides, 0.9) * (1 - 2 * shrink_)), most_cells);
    if (!(cells >= 2 && std::isfinite(extent) && std::isfinite(cells / extent))) return {};
    return {origin, std::floor(cells) / extent, static_cast<int64_t>(cells)};
  }

  void fit(const Box<G>* boxes, size_t count) {
    std::vector<Box<G>> sample;
    const size_t step = ceil_div(count, kSampleSize + count / 256);
    for (size_t i = 0; i < count; i += step) {
      if (boxes[i].can_overlap()) sample.push_back(boxes[i]);
    }
    if (sample.empty()) return;
    const double budget = static_cast<double>(count) / kBoxesPerCell;
    x_ = fit_axis(sample, &Box<G>::x1, &Box<G>::x2, budget);
    y_ = fit_axis(sample, &Box<G>::y1, &Box<G>::y2, budget);
    const double coarsen = std::sqrt(std::min(1.0, budget / x_.cells / y_.cells));
    for (Axis* axis : {&x_, &y_}) {
      axis->cells = static_cast<int64_t>(std::ceil(axis->cells * coarsen));
      axis->cells_per_unit *= coarsen;
    }
  }

  double shrink_;  // The part of a side that a core loses at each end.
  Axis x_, y_;
  std::vector<int64_t> starts_;
  std::vector<Index> members_;
};

}  // namespace detops
