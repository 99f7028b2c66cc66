// Soft-NMS: the score that each box has when it is picked, or -inf if it falls below the least before that.
//
// Each class is a tree (score_tree.h), and classes run on separate threads.
//
// Exactness: a score meets its factors in the order of the picks, and of equal scores the lower index is picked.
#pragma once

#include "classes.h"
#include "score_tree.h"

namespace detops {

template <typename B, typename S, typename Classes>
void soft_nms_scores(View<const B, 2> boxes, View<const S, 1> scores, Classes classes, bool gaussian,
                     double iou_threshold, double sigma, double min_score, View<S, 1> picked) {
  using G = Wide<B, S>;
  const G least = min_score, threshold = largest_not_above<G>(gaussian ? 0 : std::max(iou_threshold, 0.0));
  const auto factor = [=](const Vec<G>& iou) {
    return gaussian ? ((iou * iou).neg() / Vec<G>(sigma)).exp() : Vec<G>(1) - iou;
  };
  const auto pick_all = [&](const Index* rows, int64_t count) {
    std::vector<typename ScoreTree<G>::Entry> entries;
    entries.reserve(count);
    std::for_each_n(rows, count, [&](Index row) {
      const Box<G> box = read_box<G>(boxes, row);
      const G score = static_cast<G>(*scores.at(row));
      *picked.at(row) = static_cast<S>(score >= least && !box.can_overlap() ? score : -INFINITY);
      if (score >= least && box.can_overlap()) entries.push_back({box, score, row});
    });
    for (ScoreTree<G> tree(std::move(entries), least); !tree.empty();) {
      const auto best = tree.pick(threshold, factor);
      *picked.at(best.row) = static_cast<S>(best.score);
    }
  };
  for_each_class(all_indices("soft_nms", boxes.size[0]), classes, kBoxesWorthThreads / 2, pick_all);
}

}  // namespace detops
