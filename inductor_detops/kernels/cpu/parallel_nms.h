// Fast NMS and Matrix NMS of ranked boxes, in which a box's fate hangs on the better ones whatever their own.
//
// So each box, on any thread, walks its better neighbours (neighbours.h), and no matrix is made.
#pragma once

#include "neighbours.h"

namespace detops {

// A box as a normal distribution. The IoU is one minus the Hellinger distance, with Ultralytics' guards against zeros.
struct Gaussian {
  double x, y, across, down, skew;
  double reach;  // In standard deviations.

  double determinant() const { return across * down - skew * skew; }

  double iou(const Gaussian& other) const {
    constexpr double kGuard = 1e-7;
    const Gaussian sum{x - other.x, y - other.y, across + other.across, down + other.down, skew + other.skew, 0};
    const double apart = sum.across * sum.y * sum.y + sum.down * sum.x * sum.x - 2 * sum.skew * sum.x * sum.y;
    const double own = 4 * std::sqrt(std::max(determinant(), 0.0) * std::max(other.determinant(), 0.0));
    const double unlike = std::log(sum.determinant() / (own + kGuard) + kGuard);
    const double distance = apart / (sum.determinant() + kGuard) / 4 + unlike / 2;
    return 1 - std::sqrt(1 - std::exp(-std::clamp(distance, kGuard, 100.0)) + kGuard);
  }
};

// The distance is at least dx² / 4 over the sum of the variances in x. The guards undo that bound for a tiny box.
inline Outline outline(const Gaussian& box) {
  if (!(box.determinant() > 1e-3 && box.across > 0 && std::isfinite(box.reach))) return kEverywhere;
  const double across = box.reach * std::sqrt(box.across), down = box.reach * std::sqrt(box.down);
  return {{box.x - across, box.y - down, box.x + across, box.y + down}};
}

// Calls `visit(better box's rank)` until it returns false.
template <typename Visit>
void for_each_better(const Neighbours& neighbours, Neighbours::Search& search, Index rank, const Visit& visit) {
  const auto visit_all = [&](const Index* better, int64_t count) { return std::all_of(better, better + count, visit); };
  neighbours.find(search, rank, 0, rank, [](Index) { return true; }, visit_all);
}

template <typename T, typename Classes>
void fast_nms_mask(View<const T, 2> ranked, Classes classes, View<const double, 0> threshold, bool probabilistic,
                   View<bool, 1> kept) {
  const double iou_threshold = *threshold.data;
  const auto suppress = [&](const auto& shapes, const Index* rows) {
    const Neighbours neighbours(shapes, iou_threshold);
    neighbours.for_each_shape([&](auto& search, Index rank) {
      bool spared = true;
      for_each_better(neighbours, search, rank, [&](Index better) {
        return spared = !(static_cast<Wide<T>>(shapes[better].iou(shapes[rank])) > iou_threshold);
      });
      *kept.at(rows[rank]) = spared;
    });
  };
  const auto upright = [&](Index row) { return read_box<Wide<T>>(ranked, row); };
  if (!probabilistic) return for_each_class_of_shapes("fast_nms", ranked.size[0], classes, upright, suppress);
  const double farthest = -std::log(1 - std::pow(1 - std::clamp(iou_threshold, 0.0, 1.0), 2));
  const double reach = 2 * std::sqrt(1.01 * farthest + 1e-3);
  const auto gaussian = [&](Index row) {
    const auto at = [&](int column) { return static_cast<double>(*ranked.at(row, column)); };
    return Gaussian{at(0), at(1), at(2), at(3), at(4), reach};
  };
  for_each_class_of_shapes("fast_nms", ranked.size[0], classes, gaussian, suppress);
}

// A better box decays a score by its overlap, less the largest overlap that it has itself with a still better one.
template <typename T, typename Classes>
void matrix_nms_decay(View<const T, 2> ranked, Classes classes, bool gaussian, double sigma, View<T, 1> decay) {
  using G = Wide<T>;
  const auto read = [&](Index row) { return read_box<G>(ranked, row); };
  for_each_class_of_shapes("matrix_nms", ranked.size[0], classes, read, [&](const auto& boxes, const Index* rows) {
    const Neighbours neighbours(boxes, 0);
    const auto largest = [&](auto& search, Index rank, const auto& measure) {
      G most = 0;
      for_each_better(neighbours, search, rank, [&](Index better) {
        most = std::max(most, measure(boxes[better].iou(boxes[rank]), better));  // This passes over a NaN.
        return true;
      });
      return most;
    };
    std::vector<G> suffered(boxes.size());
    neighbours.for_each_shape(
        [&](auto& search, Index rank) { suffered[rank] = largest(search, rank, [](G iou, Index) { return iou; }); });
    neighbours.for_each_shape([&](auto& search, Index rank) {
      const G loss = largest(search, rank, [&](G iou, Index better) {
        const G own = suffered[better];
        return gaussian ? iou * iou - own * own : (iou - own) / (1 - own);
      });
      *decay.at(rows[rank]) = static_cast<T>(gaussian ? std::exp(-loss / static_cast<G>(sigma)) : 1 - loss);
    });
  });
}

}  // namespace detops
