// Boxes laid out so that one candidate meets a vector of them at a time: blocks of x1, y1, x2, y2 and area.
//
// Exactness: the IoU is the reference's expression, in its order and precision.
#pragma once

#include "simd.h"

namespace detops {

template <typename G>
struct Box {
  G x1, y1, x2, y2;

  G area() const { return (x2 - x1) * (y2 - y1); }

  // Otherwise each IoU of the box is zero or NaN.
  bool can_overlap() const { return x2 > x1 && y2 > y1 && std::isfinite(area()); }

  // NaN if either box has a NaN corner, or if neither has an area.
  G iou(const Box& other) const {
    const G width = std::max<G>(std::min(x2, other.x2) - std::max(x1, other.x1), 0);
    const G both = width * std::max<G>(std::min(y2, other.y2) - std::max(y1, other.y1), 0);
    return both / (area() + other.area() - both);
  }
};

template <typename G, typename T>
Box<G> read_box(View<const T, 2> boxes, int64_t row) {
  const auto corner = [&](int column) { return static_cast<G>(*boxes.at(row, column)); };
  return {corner(0), corner(1), corner(2), corner(3)};
}

// The reference compares a G with a double. No G lies between this value and that double.
template <typename G>
G largest_not_above(double threshold) {
  const G nearest = static_cast<G>(threshold);
  return nearest > threshold ? std::nextafter(nearest, -std::numeric_limits<G>::infinity()) : nearest;
}

template <typename G>
struct BoxBlock {
  G x1[kLanes<G>], y1[kLanes<G>], x2[kLanes<G>], y2[kLanes<G>], area[kLanes<G>];

  C10_ALWAYS_INLINE void set(int64_t lane, const Box<G>& box) {
    x1[lane] = box.x1, y1[lane] = box.y1, x2[lane] = box.x2, y2[lane] = box.y2, area[lane] = box.area();
  }

  // A bit for each lane whose IoU with `box` is above the threshold. A NaN corner makes the area NaN, so it does not
  // matter how the clamps treat it.
  C10_ALWAYS_INLINE unsigned overlapping(const Box<G> box, G threshold) const {
    using at::vec::clamp_max, at::vec::clamp_min;
    using V = Vec<G>;
    const V width = clamp_min(clamp_max(load<G>(x2), V(box.x2)) - clamp_min(load<G>(x1), V(box.x1)), V(0));
    const V height = clamp_min(clamp_max(load<G>(y2), V(box.y2)) - clamp_min(load<G>(y1), V(box.y1)), V(0));
    const V both = width * height;
    return true_lanes(both / (load<G>(area) + V(box.area()) - both) > V(threshold));
  }
};

template <typename G>
class BoxList {
 public:
  int64_t size() const { return count_; }
  void clear() { blocks_.clear(), count_ = 0; }

  C10_ALWAYS_INLINE void add(const Box<G>& box) {
    const int64_t lane = count_++ % kLanes<G>;
    if (lane == 0) {
      // An unused lane has a NaN area, and so an IoU that passes no threshold.
      blocks_.emplace_back();
      Vec<G>(std::numeric_limits<G>::quiet_NaN()).store(blocks_.back().area);
    }
    blocks_.back().set(lane, box);
  }

  // The position of the first box whose IoU with `box` is above the threshold, or at least `end` if none before it has.
  C10_ALWAYS_INLINE int64_t find_overlap(const Box<G> box, G threshold, int64_t end) const {
    const BoxBlock<G>* block = blocks_.data();
    for (int64_t first = 0; first < end; first += kLanes<G>, block++) {
      if (const unsigned lanes = block->overlapping(box, threshold)) return first + __builtin_ctz(lanes);
    }
    return end;
  }

  C10_ALWAYS_INLINE bool overlaps(const Box<G>& box, G threshold) const {
    return find_overlap(box, threshold, count_) < count_;
  }

 private:
  std::vector<BoxBlock<G>> blocks_;
  int64_t count_ = 0;
};

}  // namespace detops
