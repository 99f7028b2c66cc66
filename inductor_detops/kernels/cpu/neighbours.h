// For each shape, the others that each can overlap by an IoU above a threshold.
//
// A shape is known by its upright bounds and, if it is a rectangle, its area. An IoU above t needs an intersection
// above s = t / (1 + t) of the sum of the areas. A strip of s of the bounds' side, at either end, holds at most s of a
// rectangle, so the bounds still meet without those strips. These cores are filed in a grid (box_grid.h). Each cell
// holds its shapes in blocks of fp32 vectors, and a search passes those whose bounds meet in enough area.
//
// Exactness: this only filters. Bounds are rounded outwards, the test of areas has a margin, and an area that fp32
// cannot hold well is NaN, which fails no test and loses no strips.
#pragma once

#include "box_grid.h"
#include "classes.h"

namespace detops {

constexpr int64_t kShapesWorthThreads = 1024;

// Bounds with a NaN meet nothing.
struct Outline {
  Box<double> bounds;
  double area = NAN;
};

constexpr Outline kEverywhere{{-INFINITY, -INFINITY, INFINITY, INFINITY}}, kNowhere{{NAN, NAN, NAN, NAN}};

template <typename G>
Outline outline(const Box<G>& box) {
  return box.can_overlap() ? Outline{{box.x1, box.y1, box.x2, box.y2}, box.area()} : kNowhere;
}

class Neighbours {
 public:
  // What one thread needs for its searches, of which there is at most one for each shape.
  struct Search {
    LargeVector<Index> last_found_by;
    std::vector<Index> found;
  };

  // Below a threshold of 0 shapes that are apart count too, so every shape is every other's neighbour.
  template <typename Shape>
  Neighbours(const LargeVector<Shape>& shapes, double iou_threshold)
      : share_(iou_threshold > 1e-3 ? 0.999 * std::min(0.5, iou_threshold / (1 + iou_threshold)) : 0),
        areas_(shapes.size()),
        boxes_(shapes.size()),
        cores_(rounded(shapes, iou_threshold < 0)),
        grid_(cores_.data(), cores_.size(), 0) {
    int64_t blocks = grid_.member_count(grid_.outside()) ? ceil_div(shapes.size(), kWidth) : 0;
    for (Index cell = 0; cell <= grid_.outside(); cell++) blocks += ceil_div(grid_.member_count(cell), kWidth);
    blocks_.reserve(blocks);
    for (Index cell = 0; cell <= grid_.outside(); cell++) {
      if (is_large() && cell < grid_.outside()) {
        std::for_each_n(grid_.members(cell + 1), grid_.member_count(cell + 1),
                        [&](Index shape) { __builtin_prefetch(&boxes_[shape]), __builtin_prefetch(&areas_[shape]); });
      }
      file(grid_.members(cell), grid_.member_count(cell));
    }
    if (grid_.member_count(grid_.outside())) file(all_indices("nms", boxes_.size()).data(), boxes_.size());
    starts_.push_back(blocks_.size());
  }

  Search new_search() const { return {LargeVector<Index>(boxes_.size(), ~Index{0}), {}}; }

  // Whether it outgrows a core's cache. Shapes that are next in rank are anywhere, so searches then wait for memory.
  bool is_large() const { return boxes_.size() > 10'000; }

  // Starts to load what a search for this shape will read.
  void prefetch(Index shape) const {
    if (!boxes_[shape].can_overlap()) return;
    grid_.for_each(grid_.cells_of(cores_[shape]), [&](Index cell) {
      const char* first = reinterpret_cast<const char*>(blocks_.data() + starts_[cell]);
      const int64_t bytes = std::min<int64_t>(starts_[cell + 1] - starts_[cell], 8) * sizeof(Block);
      for (int64_t offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(first + offset, 0, 2);
    });
  }

  // Calls `visit(neighbours, count)` on a few at a time, for as long as it returns true. They are those from `begin`
  // and before `end` for which `is_wanted` holds, each once.
  template <typename IsWanted, typename Visit>
  void find(Search& search, Index shape, Index begin, Index end, const IsWanted& is_wanted, const Visit& visit) const {
    constexpr size_t kFew = 64;
    if (!boxes_[shape].can_overlap()) return;
    bool goes_on = true;
    const auto flush = [&] { goes_on = visit(search.found.data(), search.found.size()), search.found.clear(); };
    const auto scan = [&](Index cell) {
      const Block *block = blocks_.data() + starts_[cell], *stop = blocks_.data() + starts_[cell + 1];
      block = std::partition_point(block, stop, [&](const Block& each) { return each.index[kWidth - 1] < begin; });
      for (; goes_on && block < stop && block->index[0] < end; block++) {
        for (unsigned lanes = meeting(*block, shape); lanes; lanes &= lanes - 1) {
          const Index other = block->index[__builtin_ctz(lanes)];
          if (other < begin || other >= end || !is_wanted(other) || search.last_found_by[other] == shape) continue;
          search.last_found_by[other] = shape;
          search.found.push_back(other);
        }
        if (search.found.size() >= kFew) flush();
      }
    };
    const auto cells = grid_.cells_of(cores_[shape]);
    // An outsider looks at the list of all shapes, which follows the outsiders' own.
    if (cells.first != grid_.outside()) grid_.for_each(cells, scan);
    scan(grid_.outside() + (cells.first == grid_.outside()));
    if (!search.found.empty()) flush();
  }

  // Calls `work(search, shape)` for each shape, on any thread.
  template <typename Work>
  void for_each_shape(const Work& work) const {
    const int64_t count = boxes_.size(), share = count < kShapesWorthThreads ? count + 1 : 64;
    parallel_for(
        ceil_div(count, share), [&] { return new_search(); },
        [&](Search& search, int64_t task) {
          for (int64_t shape = task * share; shape < std::min((task + 1) * share, count); shape++) work(search, shape);
        });
  }

 private:
  static constexpr int64_t kWidth = kLanes<float>;
  struct alignas(Vec<float>) Block {
    float x1[kWidth], y1[kWidth], x2[kWidth], y2[kWidth], area[kWidth];
    Index index[kWidth];
  };

  // Fills in the bounds and the areas, and returns the cores.
  template <typename Shape>
  LargeVector<Box<float>> rounded(const LargeVector<Shape>& shapes, bool everywhere) {
    constexpr double kFar = 1e18;  // The area of any bounds stays finite.
    LargeVector<Box<float>> cores(shapes.size());
    for (size_t i = 0; i < shapes.size(); i++) {
      const auto [bounds, area] = everywhere ? kEverywhere : outline(shapes[i]);
      bool is_plain = area > 1e-30 && area < 1e30;
      const auto beyond = [&](double edge, float direction) {
        is_plain = is_plain && std::abs(edge) < kFar;
        return std::nextafter(static_cast<float>(std::clamp(edge, -kFar, kFar)), direction);
      };
      const auto around = [&](const Box<double>& box, double dx, double dy) -> Box<float> {
        return {beyond(box.x1 + dx, -INFINITY), beyond(box.y1 + dy, -INFINITY), beyond(box.x2 - dx, INFINITY),
                beyond(box.y2 - dy, INFINITY)};
      };
      cores[i] = boxes_[i] = around(bounds, 0, 0);
      if (is_plain) cores[i] = around(bounds, share_ * (bounds.x2 - bounds.x1), share_ * (bounds.y2 - bounds.y1));
      areas_[i] = is_plain ? area : NAN;
    }
    return cores;
  }

  // The last block is filled with bounds that meet nothing, under the last member's index.
  void file(const Index* members, int64_t count) {
    starts_.push_back(blocks_.size());
    for (int64_t i = 0; i < round_up(count, kWidth); i++) {
      const int64_t lane = i % kWidth;
      Block& block = lane ? blocks_.back() : blocks_.emplace_back();
      const Index shape = block.index[lane] = members[std::min(i, count - 1)];
      const bool is_there = i < count && boxes_[shape].can_overlap();
      const Box<float> box = is_there ? boxes_[shape] : Box<float>{INFINITY, INFINITY, 0, 0};
      block.x1[lane] = box.x1, block.y1[lane] = box.y1, block.x2[lane] = box.x2, block.y2[lane] = box.y2;
      block.area[lane] = areas_[shape];
    }
  }

  C10_ALWAYS_INLINE unsigned meeting(const Block& block, Index shape) const {
    using at::vec::clamp_max, at::vec::clamp_min;
    using V = Vec<float>;
    const Box<float>& box = boxes_[shape];
    const V width = clamp_max(V::loadu(block.x2), V(box.x2)) - clamp_min(V::loadu(block.x1), V(box.x1));
    const V height = clamp_max(V::loadu(block.y2), V(box.y2)) - clamp_min(V::loadu(block.y1), V(box.y1));
    const V own(areas_[shape]), other = V::loadu(block.area), most = clamp_max(width * height, clamp_max(own, other));
    return true_lanes((clamp_max(width, height) > V(0)) & ~(most < (own + other) * V(share_)));
  }

  float share_;
  LargeVector<float> areas_;
  LargeVector<Box<float>> boxes_, cores_;
  BoxGrid<float> grid_;
  std::vector<int64_t> starts_;
  LargeVector<Block> blocks_;
};

// Calls `work(shapes, rows)` for each class, where `read(rows[i])` has made `shapes[i]`.
template <typename Classes, typename Read, typename Work>
void for_each_class_of_shapes(const char* op, int64_t total, Classes classes, const Read& read, const Work& work) {
  for_each_class(all_indices(op, total), classes, kShapesWorthThreads, [&](const Index* rows, int64_t count) {
    LargeVector<decltype(read(0))> shapes(count);
    std::transform(rows, rows + count, shapes.begin(), read);
    work(shapes, rows);
  });
}

}  // namespace detops
