// The IoU of rotated boxes, a vector of pairs at a time.
//
// In the second box's frame, clamping the first one's outline into that box gives a closed curve around their
// intersection, whose area is the integral of x dy. That is continuous in every input, so shared edges and corners are
// no special case. A separating axis makes the IoU exactly 0.
//
// Exactness: all of it is in fp64, in units of the pair's longest side.
#pragma once

#include "direction.h"
#include "neighbours.h"

namespace detops {

template <typename V>
struct Rotated {
  V x, y, half_width, half_height, cos, sin;
};

using RotatedBox = Rotated<double>;

// A negative side counts as 0. A box with a number that is not finite has a NaN for x.
template <typename T>
RotatedBox read_rotated(View<const T, 2> boxes, int64_t row) {
  double given[5];
  for (int i = 0; i < 5; i++) {
    if (!std::isfinite(given[i] = static_cast<double>(*boxes.at(row, i)))) return {NAN, 0, 0, 0, 1, 0};
  }
  const auto [cos, sin] = direction(given[4]);
  return {given[0], given[1], std::max(given[2], 0.0) / 2, std::max(given[3], 0.0) / 2, cos, sin};
}

inline Outline outline(const RotatedBox& box) {
  const double across = box.half_width * std::abs(box.cos) + box.half_height * std::abs(box.sin);
  const double down = box.half_width * std::abs(box.sin) + box.half_height * std::abs(box.cos);
  return {{box.x - across, box.y - down, box.x + across, box.y + down}, 4 * box.half_width * box.half_height};
}

namespace rotated {

using V = Vec<double>;

C10_ALWAYS_INLINE V where(const V& condition, const V& value, const V& otherwise) {
  return V::blendv(otherwise, value, condition);
}

// The ends of a run clamped to [-limit, limit], and the shares of the run that are cut off at each.
struct Cut {
  V start, end, before, after;
};

C10_ALWAYS_INLINE Cut cut(const V& from, const V& to, const V& limit) {
  const V start = at::vec::clamp(from, limit.neg(), limit), end = at::vec::clamp(to, limit.neg(), limit);
  const V run = where(to == from, V(1), to - from);
  return {start, end, at::vec::clamp((start - from) / run, V(0), V(1)), at::vec::clamp((to - end) / run, V(0), V(1))};
}

inline V iou(const Rotated<V>& a, const Rotated<V>& b) {
  using at::vec::clamp_max, at::vec::clamp_min;
  const V dx = a.x - b.x, dy = a.y - b.y, x = dx * b.cos - dy * b.sin, y = dx * b.sin + dy * b.cos;
  const V cos = a.cos * b.cos + a.sin * b.sin, sin = a.sin * b.cos - a.cos * b.sin, c = cos.abs(), s = sin.abs();
  const V meet = (x.abs() < b.half_width + a.half_width * c + a.half_height * s) &
                 (y.abs() < b.half_height + a.half_width * s + a.half_height * c) &
                 ((x * cos - y * sin).abs() < a.half_width + b.half_width * c + b.half_height * s) &
                 ((x * sin + y * cos).abs() < a.half_height + b.half_width * s + b.half_height * c);
  const V apart = where(dx == dx, V(0), dx);
  if (!true_lanes(meet)) return apart;

  const V unit = clamp_min(clamp_min(a.half_width, a.half_height), clamp_min(b.half_width, b.half_height));
  const V w = a.half_width / unit, h = a.half_height / unit, right = b.half_width / unit, low = b.half_height / unit;
  const V cx = x / unit, ux = w * cos, vx = h * sin, cy = y / unit, uy = (w * sin).neg(), vy = h * cos;
  const V xs[] = {cx + ux + vx, cx - ux + vx, cx - ux - vx, cx + ux - vx};
  const V ys[] = {cy + uy + vy, cy - uy + vy, cy - uy - vy, cy + uy - vy};
  V both(0);
  for (int i = 0; i < 4; i++) {
    const V from = xs[i], to = xs[(i + 1) % 4];
    const Cut down = cut(ys[i], ys[(i + 1) % 4], low);
    const Cut across = cut(from + down.before * (to - from), to - down.after * (to - from), right);
    const V twice_mean = across.start + across.end + (across.start - across.end) * (across.before - across.after);
    both = both + (down.end - down.start) * twice_mean;
  }
  // Each of these areas is a quarter of the true one.
  both = at::vec::clamp(both * V(0.125), V(0), clamp_max(w * h, right * low));
  return where(meet & (both > V(0)), clamp_max(both / (w * h + right * low - both), V(1)), apart);
}

template <typename BoxAt>
C10_ALWAYS_INLINE Rotated<V> gather(const BoxAt& box_at, int64_t first, int64_t end) {
  double fields[6][V::size()];
  for (int64_t lane = 0; lane < V::size(); lane++) {
    const RotatedBox& box = box_at(std::min(first + lane, end - 1));
    fields[0][lane] = box.x, fields[1][lane] = box.y, fields[2][lane] = box.half_width;
    fields[3][lane] = box.half_height, fields[4][lane] = box.cos, fields[5][lane] = box.sin;
  }
  const auto field = [&](int i) { return V::loadu(fields[i]); };
  return {field(0), field(1), field(2), field(3), field(4), field(5)};
}

}  // namespace rotated

// Calls `use(i, IoU of first(i) and second(i))` for each i below `count`.
template <typename First, typename Second, typename Use>
void for_each_iou(int64_t count, const First& first, const Second& second, const Use& use) {
  for (int64_t i = 0; i < count; i += kLanes<double>) {
    double found[kLanes<double>];
    rotated::iou(rotated::gather(first, i, count), rotated::gather(second, i, count)).store(found);
    for (int64_t lane = 0; lane < std::min(kLanes<double>, count - i); lane++) use(i + lane, found[lane]);
  }
}

}  // namespace detops
