// Greedy non-maximum suppression, with or without classes.
//
// Boxes are ranked by a stable sort on decreasing score. No box depends on a worse one, so the best are settled first
// (survivors.h), and those that their survivors suppress need never be sorted. Classes are independent and run on
// separate threads; their survivors are merged by rank, so the result does not depend on the thread count. Memory is
// linear in the box count.
#pragma once

#include "survivors.h"

namespace detops {

// Moves the indices for which `is_kept(position)` holds to `target`, which must not start after `indices`. Returns
// their count.
template <typename IsKept>
C10_ALWAYS_INLINE size_t move_kept(const Index* indices, size_t total, Index* target, const IsKept& is_kept) {
  size_t count = 0;
  for (size_t i = 0; i < total; i++) {
    target[count] = indices[i];
    count += is_kept(i);
  }
  return count;
}

// Moves those of `indices` that the survivors spare to the front, and returns their count.
template <typename G, typename BoxOf>
size_t spared_by(Survivors<G>& survivors, Index* indices, int64_t total, const BoxOf& box_of) {
  const int64_t share = total < kBoxesWorthThreads ? total : 1024;
  std::vector<size_t> spared(ceil_div(total, share));
  survivors.file_all();
  parallel_for(spared.size(), [&](int64_t task) {
    Index* part = indices + task * share;
    const auto is_spared = [&](size_t i) { return !survivors.suppress(box_of(part[i])); };
    spared[task] = move_kept(part, std::min(share, total - task * share), part, is_spared);
  });
  size_t count = 0;
  for (size_t task = 0; task < spared.size(); count += spared[task++]) {
    std::memmove(indices + count, indices + task * share, spared[task] * sizeof(Index));
  }
  return count;
}

// Moves the first `limit` survivors of one class to the front of `indices` in rank order, and returns their count.
template <typename BoxOf, typename KeyOf>
int64_t suppress_class(Index* indices, size_t left, const BoxOf& box_of, const KeyOf& key_of, double threshold,
                       int64_t limit) {
  constexpr size_t kFewestToSplit = 1024, kPartsOfAll = 8;
  int64_t found = 0;
  bool in_parts = true;
  for (Index* pending = indices; left > 0 && found < limit;) {
    in_parts = in_parts && left >= kFewestToSplit;
    const size_t count = in_parts ? partition_about(pending, left, left / kPartsOfAll, key_of) : left;
    stable_sort_by(pending, count, key_of);
    const Scratch<decltype(box_of(0))> boxes(count);
    std::transform(pending, pending + count, boxes.get(), box_of);
    Survivors survivors(boxes.get(), count, threshold, limit - found);

    const bool is_last = count == left || found + survivors.count() == limit;
    // Where few of the best overlap, a pass over the others costs more than settling the best again with them.
    in_parts = 4 * survivors.count() < 3 * int64_t(count);
    if (!is_last && !in_parts) continue;
    found += move_kept(pending, count, indices + found, [&](size_t rank) { return survivors.has(rank); });
    if (is_last) break;
    pending += count;
    left = spared_by(survivors, pending, left - count, box_of);
  }
  return found;
}

// The same for several classes.
template <typename BoxOf, typename KeyOf, typename C>
int64_t suppress_classes(Index* indices, int64_t total, const BoxOf& box_of, const KeyOf& key_of, double threshold,
                         int64_t limit, View<const C, 1> classes) {
  stable_sort_by(indices, total, key_of);
  std::vector<uint8_t> kept(classes.size[0]);
  for_each_class({indices, indices + total}, classes, kBoxesWorthThreads, [&](Index* members, int64_t count) {
    const int64_t found = suppress_class(members, count, box_of, key_of, threshold, limit);
    std::for_each_n(members, found, [&](Index i) { kept[i] = 1; });
  });
  return std::min<int64_t>(move_kept(indices, total, indices, [&](size_t rank) { return kept[indices[rank]]; }), limit);
}

// Writes the first survivors to `keep`, as many as it holds, fills the rest with -1, and writes their number to
// `count`. `filter` is a score that boxes must pass to take part, a flag for each box, or absent.
template <typename B, typename S, typename Classes, typename Filter>
void nms(View<const B, 2> boxes, View<const S, 1> scores, Classes classes, double iou_threshold, Filter filter,
         View<int64_t, 1> keep, View<int64_t, 1> count) {
  using G = Wide<B, S>;
  const auto key_of = [=](Index i) { return ~ascending_key(*scores.at(i)); };
  const auto box_of = [=](Index i) { return read_box<G>(boxes, i); };
  std::vector<Index> candidates = all_indices("nms", boxes.size[0]);
  if constexpr (is_present<Filter>) {
    const auto passes = [&](size_t i) {
      if constexpr (std::is_floating_point_v<Filter>) {
        return static_cast<Wide<S>>(*scores.at(i)) > static_cast<Wide<S>>(filter);
      } else {
        return *filter.at(i);
      }
    };
    candidates.resize(move_kept(candidates.data(), candidates.size(), candidates.data(), passes));
  }

  // If the best few already fill `keep`, the others need not be looked at.
  const int64_t limit = keep.size[0], total = candidates.size();
  std::vector<Index> chosen;
  int64_t found = 0;
  for (int64_t few = 2 * limit, taken = 0; found < limit && taken < total; few *= 4) {
    taken = 2 * few < total ? partition_about(candidates.data(), total, few, key_of) : total;
    chosen = taken < total ? std::vector(candidates.begin(), candidates.begin() + taken) : std::move(candidates);
    if constexpr (is_present<Classes>) {
      found = suppress_classes(chosen.data(), taken, box_of, key_of, iou_threshold, limit, classes);
    } else {
      found = suppress_class(chosen.data(), taken, box_of, key_of, iou_threshold, limit);
    }
  }
  *count.data = found;
  for (int64_t i = 0; i < limit; i++) *keep.at(i) = i < found ? int64_t{chosen[i]} : -1;
}

// The same with a threshold that the graph computes.
template <typename B, typename S, typename Classes, typename... Rest>
void nms(View<const B, 2> boxes, View<const S, 1> scores, Classes classes, View<const double, 0> iou_threshold,
         Rest... rest) {
  nms(boxes, scores, classes, *iou_threshold.data, rest...);
}

}  // namespace detops
