// The boxes that NMS has kept, and the question whether any of them suppresses a candidate.
//
// Layout: blocks of one vector each of x1, y1, x2, y2 and area, so one candidate meets a vector of survivors at a time.
// Once there are many, survivors are also filed in a uniform grid, and a candidate meets only those in its own cells.
//
// Exactness: the IoU is the reference's expression, in its order and precision. The grid only skips pairs that cannot
// pass a threshold t >= 0. An IoU above t needs an overlap along each axis above t times the longer side, so the boxes
// still meet after each is shrunk about its centre to (1 - t) of its size. These cores are what is filed and looked up,
// with t lowered by far more than any rounding error. The map from coordinate to cell is monotonic, so cores that meet
// share a cell. Below t = 0 disjoint boxes suppress each other, and there is no grid.
#ifndef DETOPS_SURVIVORS_H
#define DETOPS_SURVIVORS_H

#include "simd.h"

namespace detops {

template <typename G>
struct Box {
  G x1, y1, x2, y2;

  G area() const { return (x2 - x1) * (y2 - y1); }
};

template <typename G>
class BoxList {
 public:
  void add(const Box<G>& box) {
    const int64_t lane = count_++ % kLanes<G>;
    if (lane == 0) {
      // An unused lane has a NaN area, and so an IoU that passes no threshold.
      blocks_.emplace_back();
      std::fill_n(blocks_.back().area, kLanes<G>, std::numeric_limits<G>::quiet_NaN());
    }
    Block& block = blocks_.back();
    block.x1[lane] = box.x1, block.y1[lane] = box.y1, block.x2[lane] = box.x2, block.y2[lane] = box.y2;
    block.area[lane] = box.area();
  }

  // A NaN corner makes the area NaN, so it does not matter how the clamps treat it.
  C10_ALWAYS_INLINE bool suppresses(const Box<G>& box, G threshold) const {
    using at::vec::clamp_max, at::vec::clamp_min;
    const Vec<G> x1(box.x1), y1(box.y1), x2(box.x2), y2(box.y2), area(box.area()), zero(0), limit(threshold);
    for (const Block& block : blocks_) {
      const Vec<G> width = clamp_min(clamp_max(load<G>(block.x2), x2) - clamp_min(load<G>(block.x1), x1), zero);
      const Vec<G> height = clamp_min(clamp_max(load<G>(block.y2), y2) - clamp_min(load<G>(block.y1), y1), zero);
      const Vec<G> both = width * height;
      if (any(both / (load<G>(block.area) + area - both) > limit)) return true;
    }
    return false;
  }

 private:
  struct Block {
    G x1[kLanes<G>], y1[kLanes<G>], x2[kLanes<G>], y2[kLanes<G>], area[kLanes<G>];
  };
  std::vector<Block> blocks_;
  int64_t count_ = 0;
};

// One axis of the grid. Coordinates beyond it fall into its first or last cell.
struct GridAxis {
  double origin = 0, cells_per_unit = 0;
  int64_t cells = 1;

  int64_t cell(double coordinate) const {
    return static_cast<int64_t>(std::min(std::max(0.0, (coordinate - origin) * cells_per_unit), cells - 1.0));
  }
};

template <typename G>
class Survivors {
 public:
  // `candidates` are all the boxes that may be offered; the grid is fitted to them.
  Survivors(const Box<G>* candidates, int64_t count, double iou_threshold)
      : candidates_(candidates),
        candidate_count_(count),
        threshold_(largest_not_above(iou_threshold)),
        shrink_(std::clamp(iou_threshold - 0.01, 0.0, 0.9) / 2) {}

  // Keeps the box unless a survivor suppresses it.
  bool offer(const Box<G>& box) {
    if (threshold_ >= 0 && !can_overlap(box)) return true;
    if (suppressed(box)) return false;
    all_.add(box);
    if (!grid_.empty()) {
      file(box);
    } else if (threshold_ >= 0) {
      unfiled_.push_back(box);
      if (unfiled_.size() == kSurvivorsBeforeGrid) build_grid();
    }
    return true;
  }

 private:
  static constexpr size_t kSurvivorsBeforeGrid = 96;
  static constexpr int64_t kCandidatesPerCell = 12, kMostCellsPerBox = 36, kSampleSize = 128;

  struct Cells {
    int64_t left, top, right, bottom;
  };

  // The reference compares a G with a double. No G lies between this value and that double.
  static G largest_not_above(double threshold) {
    const G nearest = static_cast<G>(threshold);
    return nearest > threshold ? std::nextafter(nearest, -std::numeric_limits<G>::infinity()) : nearest;
  }

  // Otherwise each IoU of the box is zero or NaN.
  static bool can_overlap(const Box<G>& box) { return box.x2 > box.x1 && box.y2 > box.y1 && std::isfinite(box.area()); }

  // False for a box that covers too many cells, or whose area is so near underflow that its IoU is not accurate.
  bool find_cells(const Box<G>& box, Cells& cells) const {
    const double dx = shrink_ * (box.x2 - box.x1), dy = shrink_ * (box.y2 - box.y1);
    cells = {x_.cell(box.x1 + dx), y_.cell(box.y1 + dy), x_.cell(box.x2 - dx), y_.cell(box.y2 - dy)};
    return (cells.right - cells.left + 1) * (cells.bottom - cells.top + 1) <= kMostCellsPerBox &&
           box.area() > std::numeric_limits<G>::min() / std::numeric_limits<G>::epsilon();
  }

  bool suppressed(const Box<G>& box) const {
    Cells cells;
    if (grid_.empty() || !find_cells(box, cells)) return all_.suppresses(box, threshold_);
    for (int64_t y = cells.top; y <= cells.bottom; y++) {
      for (int64_t x = cells.left; x <= cells.right; x++) {
        if (grid_[y * x_.cells + x].suppresses(box, threshold_)) return true;
      }
    }
    return outside_grid_.suppresses(box, threshold_);
  }

  void file(const Box<G>& box) {
    Cells cells;
    if (!find_cells(box, cells)) return outside_grid_.add(box);
    for (int64_t y = cells.top; y <= cells.bottom; y++) {
      for (int64_t x = cells.left; x <= cells.right; x++) grid_[y * x_.cells + x].add(box);
    }
  }

  static double quantile(std::vector<double>& values, double fraction) {
    const auto chosen = values.begin() + static_cast<int64_t>(fraction * (values.size() - 1));
    std::nth_element(values.begin(), chosen, values.end());
    return *chosen;
  }

  // Cells about as large as the larger cores. Quantiles of a sample keep a few far or huge boxes from stretching them.
  GridAxis fit_axis(const std::vector<Box<G>>& sample, G Box<G>::* low, G Box<G>::* high, double most_cells) const {
    std::vector<double> centres, sides;
    for (const Box<G>& box : sample) {
      centres.push_back(0.5 * box.*low + 0.5 * box.*high);
      sides.push_back(box.*high - box.*low);
    }
    const double origin = quantile(centres, 0.01), extent = quantile(centres, 0.99) - origin;
    const double cells = std::min(extent / (quantile(sides, 0.9) * (1 - 2 * shrink_)), most_cells);
    if (!(cells >= 2 && std::isfinite(extent) && std::isfinite(cells / extent))) return {};
    return {origin, std::floor(cells) / extent, static_cast<int64_t>(cells)};
  }

  void build_grid() {
    std::vector<Box<G>> sample{unfiled_.front()};
    for (int64_t i = 0; i < candidate_count_; i += ceil_div(candidate_count_, kSampleSize)) {
      if (can_overlap(candidates_[i])) sample.push_back(candidates_[i]);
    }
    const double budget = static_cast<double>(candidate_count_) / kCandidatesPerCell;
    x_ = fit_axis(sample, &Box<G>::x1, &Box<G>::x2, budget);
    y_ = fit_axis(sample, &Box<G>::y1, &Box<G>::y2, budget);
    const double coarsen = std::sqrt(std::min(1.0, budget / x_.cells / y_.cells));
    for (GridAxis* axis : {&x_, &y_}) {
      axis->cells = static_cast<int64_t>(std::ceil(axis->cells * coarsen));
      axis->cells_per_unit *= coarsen;
    }
    grid_.resize(x_.cells * y_.cells);
    for (const Box<G>& box : unfiled_) file(box);
  }

  const Box<G>* candidates_;
  int64_t candidate_count_;
  G threshold_;
  double shrink_;  // The part of a side that a core loses at each end.
  BoxList<G> all_, outside_grid_;
  std::vector<Box<G>> unfiled_;
  std::vector<BoxList<G>> grid_;
  GridAxis x_, y_;
};

}  // namespace detops

#endif  // DETOPS_SURVIVORS_H
