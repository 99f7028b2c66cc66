// Greedy non-maximum suppression of ranked rotated boxes: each survivor drops its later neighbours (neighbours.h).
//
// Classes run on separate threads. Memory is linear in the box count.
//
// Exactness: the IoU is rounded to the boxes' precision before it meets the threshold, as an upright one is.
#pragma once

#include "rotated_box.h"

namespace detops {

template <typename T, typename Classes>
void nms_rotated_mask(View<const T, 2> ranked, Classes classes, double iou_threshold, View<bool, 1> kept) {
  const auto read = [&](Index row) { return read_rotated(ranked, row); };
  for_each_class_of_shapes("nms_rotated", ranked.size[0], classes, read, [&](const auto& boxes, const Index* rows) {
    const Neighbours neighbours(boxes, iou_threshold);
    auto search = neighbours.new_search();
    std::vector<uint8_t> alive(boxes.size(), 1);
    for (Index rank = 0, next = 0; rank < boxes.size(); rank++) {
      if (!(*kept.at(rows[rank]) = alive[rank])) continue;
      if (neighbours.is_large()) {
        next = std::find(alive.begin() + std::max(next, rank + 1), alive.end(), 1) - alive.begin();
        if (next < boxes.size()) neighbours.prefetch(next);
      }
      const auto suppress = [&](const Index* later, int64_t count) {
        std::for_each_n(later, count, [&](Index other) { __builtin_prefetch(&boxes[other]); });
        for_each_iou(
            count, [&](int64_t) -> auto& { return boxes[rank]; }, [&](int64_t i) -> auto& { return boxes[later[i]]; },
            [&](int64_t i, double iou) { alive[later[i]] = !(static_cast<Wide<T>>(iou) > iou_threshold); });
        return true;
      };
      neighbours.find(search, rank, rank + 1, boxes.size(), [&](Index other) { return alive[other]; }, suppress);
    }
  });
}

}  // namespace detops
