// Greedy non-maximum suppression, with or without classes.
//
// Boxes are ranked by a stable sort on decreasing score, grouped by class, and offered in rank order to their class's
// survivors (survivors.h, which has the exactness argument). Classes are independent and run on separate threads; their
// survivors are merged by rank, so the result does not depend on the thread count. Memory is linear in the box count.
#ifndef DETOPS_NMS_H
#define DETOPS_NMS_H

#include <numeric>

#include "sort.h"
#include "survivors.h"

namespace detops {

// Writes the first survivors of the `ranked` boxes to `keep`, as many as it holds, and returns their number.
template <typename G, typename B, typename Classes>
int64_t suppress(View<const B, 2> boxes, const std::vector<int64_t>& ranked, Classes classes, double iou_threshold,
                 View<int64_t, 1> keep) {
  // Fewer boxes take about a millisecond, which is less than waiting for a thread on a busy machine.
  constexpr int64_t kBoxesWorthThreads = 8192, kBoxesPerTask = 512;
  const int64_t total = ranked.size(), limit = keep.size[0];

  // `ranks[class_starts[c]:class_starts[c + 1]]` are the ranks of one class, in order.
  std::vector<int64_t> ranks(total), class_starts{0};
  std::iota(ranks.begin(), ranks.end(), 0);
  if constexpr (is_present<Classes>) {
    const auto class_of = [&](int64_t rank) { return ascending_key(*classes.at(ranked[rank])); };
    stable_sort_by(ranks, class_of);
    for (int64_t i = 1; i < total; i++) {
      if (class_of(ranks[i]) != class_of(ranks[i - 1])) class_starts.push_back(i);
    }
  }
  class_starts.push_back(total);

  Scratch<Box<G>> sorted(total);
  std::vector<uint8_t> kept(total);
  const auto suppress_class = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i++) {
      const auto corner = [&](int column) { return static_cast<G>(*boxes.at(ranked[ranks[i]], column)); };
      sorted.get()[i] = {corner(0), corner(1), corner(2), corner(3)};
    }
    Survivors<G> survivors(sorted.get() + begin, end - begin, iou_threshold);
    for (int64_t i = begin, found = 0; i < end && found < limit; i++) {
      if (survivors.offer(sorted.get()[i])) kept[ranks[i]] = 1, found++;
    }
  };
  // A task takes the classes that start in its share of the boxes, so small classes go to a thread in bundles.
  const int64_t share = class_starts.size() > 2 && total >= kBoxesWorthThreads ? kBoxesPerTask : total + 1;
  parallel_for(ceil_div(total, share), [&](int64_t task) {
    auto start = std::lower_bound(class_starts.begin(), class_starts.end(), task * share);
    for (; *start < std::min((task + 1) * share, total); ++start) suppress_class(start[0], start[1]);
  });

  int64_t found = 0;
  for (int64_t rank = 0; rank < total && found < limit; rank++) {
    *keep.at(found) = ranked[rank];
    found += kept[rank];
  }
  return found;
}

// Writes the first survivors to `keep`, as many as it holds, fills the rest with -1, and writes their number to
// `count`.
template <typename B, typename S, typename Classes, typename Threshold>
void nms(View<const B, 2> boxes, View<const S, 1> scores, Classes classes, double iou_threshold,
         Threshold score_threshold, View<int64_t, 1> keep, View<int64_t, 1> count) {
  const int64_t limit = keep.size[0];
  std::vector<int64_t> candidates;
  candidates.reserve(boxes.size[0]);
  for (int64_t i = 0; i < boxes.size[0]; i++) {
    if constexpr (is_present<Threshold>) {
      if (!(static_cast<Wide<S>>(*scores.at(i)) > static_cast<Wide<S>>(score_threshold))) continue;
    }
    candidates.push_back(i);
  }
  const auto key = [&](int64_t i) { return ~ascending_key(*scores.at(i)); };

  // No box depends on a worse one, so if the best few already fill `keep` the others need not even be sorted.
  int64_t found = 0;
  for (int64_t few = 2 * limit; found < limit; few *= 4) {
    std::vector<int64_t> ranked = 4 * few < int64_t(candidates.size()) ? about_first(candidates, few, key) : candidates;
    stable_sort_by(ranked, key);
    found = suppress<Wide<B, S>>(boxes, ranked, classes, iou_threshold, keep);
    if (ranked.size() == candidates.size()) break;
  }
  for (int64_t i = found; i < limit; i++) *keep.at(i) = -1;
  *count.data = found;
}

}  // namespace detops

#endif  // DETOPS_NMS_H
