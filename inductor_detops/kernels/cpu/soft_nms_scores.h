// Soft-NMS: the score that each box has when it is picked, or -inf if it falls below the least before that.
//
// The best box decays its neighbours alone (neighbours.h). Scores only fall, so a heap may hold stale ones: a box that
// comes to the top with one goes back in. Classes run on separate threads.
//
// Exactness: a score meets its factors in the order of the picks, and of equal scores the lower index is picked.
#pragma once

#include <queue>

#include "neighbours.h"

namespace detops {

template <typename B, typename S, typename Classes>
void soft_nms_scores(View<const B, 2> given, View<const S, 1> scores, Classes classes, bool gaussian,
                     double iou_threshold, double sigma, double min_score, View<S, 1> picked) {
  using G = Wide<B, S>;
  const auto read = [&](Index row) { return read_box<G>(given, row); };
  for_each_class_of_shapes("soft_nms", given.size[0], classes, read, [&](const auto& boxes, const Index* rows) {
    const Neighbours neighbours(boxes, gaussian ? 0 : std::max(iou_threshold, 0.0));
    auto search = neighbours.new_search();
    std::vector<G> current(boxes.size());
    const auto is_pending = [&, least = static_cast<G>(min_score)](Index i) { return current[i] >= least; };
    std::priority_queue<std::pair<G, Index>> heap;  // With each index inverted.
    for (Index i = 0; i < boxes.size(); i++) {
      current[i] = static_cast<G>(*scores.at(rows[i]));
      *picked.at(rows[i]) = static_cast<S>(-INFINITY);
      if (is_pending(i)) heap.emplace(current[i], ~i);
    }
    while (!heap.empty()) {
      const G score = heap.top().first;
      const Index best = ~heap.top().second;
      heap.pop();
      if (current[best] != score) {
        if (is_pending(best)) heap.emplace(current[best], ~best);
        continue;
      }
      *picked.at(rows[best]) = static_cast<S>(score);
      current[best] = -1;
      neighbours.find(search, best, 0, boxes.size(), is_pending, [&](const Index* others, int64_t count) {
        for (int64_t first = 0; first < count; first += kLanes<G>) {
          const int64_t lanes = std::min(kLanes<G>, count - first);
          G factors[kLanes<G>] = {};
          for (int64_t i = 0; i < lanes; i++) {
            const G iou = boxes[best].iou(boxes[others[first + i]]);
            factors[i] = iou > (gaussian ? 0 : iou_threshold) ? iou : 0;
          }
          const Vec<G> iou = load<G>(factors);
          (gaussian ? ((iou * iou).neg() / Vec<G>(sigma)).exp() : Vec<G>(1) - iou).store(factors);
          for (int64_t i = 0; i < lanes; i++) current[others[first + i]] *= factors[i];
        }
        return true;
      });
    }
  });
}

}  // namespace detops
