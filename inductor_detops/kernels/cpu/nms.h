// Greedy non-maximum suppression, with or without classes.
//
// Boxes are ranked by a stable sort on decreasing score. No box depends on a worse one, so the best are settled first
// (survivors.h), and those that their survivors suppress need never be sorted. Classes are independent and run on
// separate threads; their survivors are merged by rank, so the result does not depend on the thread count. Memory is
// linear in the box count.
#ifndef DETOPS_NMS_H
#define DETOPS_NMS_H

#include "survivors.h"

namespace detops {

// Moves the indices for which `is_kept(position)` holds to `target`, which must not start after `indices`. Returns
// their count.
template <typename IsKept>
C10_ALWAYS_INLINE size_t move_kept(std::span<const Index> indices, Index* target, const IsKept& is_kept) {
  size_t count = 0;
  for (size_t i = 0; i < indices.size(); i++) {
    target[count] = indices[i];
    count += is_kept(i);
  }
  return count;
}

// Returns those of `indices` that the survivors spare, moved to the front.
template <typename G, typename BoxOf>
std::span<Index> spared_by(Survivors<G>& survivors, std::span<Index> indices, const BoxOf& box_of) {
  const int64_t total = indices.size(), share = total < kBoxesWorthThreads ? total : 1024;
  std::vector<size_t> spared(ceil_div(total, share));
  survivors.file_all();
  parallel_for(spared.size(), [&](int64_t task) {
    const auto part = indices.subspan(task * share, std::min(share, total - task * share));
    spared[task] = move_kept(part, part.data(), [&](size_t i) { return !survivors.suppress(box_of(part[i])); });
  });
  size_t count = 0;
  for (size_t task = 0; task < spared.size(); count += spared[task++]) {
    std::memmove(indices.data() + count, indices.data() + task * share, spared[task] * sizeof(Index));
  }
  return indices.first(count);
}

// Returns the first `limit` survivors of one class, moved to the front of `indices` in rank order.
template <typename BoxOf, typename KeyOf>
std::span<Index> suppress_class(std::span<Index> indices, const BoxOf& box_of, const KeyOf& key_of, double threshold,
                                int64_t limit) {
  constexpr size_t kFewestToSplit = 1024, kPartsOfAll = 8;
  int64_t found = 0;
  bool in_parts = true;
  for (std::span<Index> pending = indices; !pending.empty() && found < limit;) {
    in_parts = in_parts && pending.size() >= kFewestToSplit;
    const size_t count = in_parts ? partition_about(pending, pending.size() / kPartsOfAll, key_of) : pending.size();
    const auto best = pending.first(count), others = pending.subspan(count);
    stable_sort_by(best, key_of);
    const Scratch<decltype(box_of(0))> boxes(count);
    std::transform(best.begin(), best.end(), boxes.get(), box_of);
    Survivors survivors(boxes.get(), count, threshold, limit - found);

    const bool is_last = others.empty() || found + survivors.count() == limit;
    // Where few of the best overlap, a pass over the others costs more than settling the best again with them.
    in_parts = 4 * survivors.count() < 3 * int64_t(count);
    if (!is_last && !in_parts) continue;
    found += move_kept(best, indices.data() + found, [&](size_t rank) { return survivors.has(rank); });
    if (is_last) break;
    pending = spared_by(survivors, others, box_of);
  }
  return indices.first(found);
}

// The same for several classes.
template <typename BoxOf, typename KeyOf, typename C>
std::span<Index> suppress_classes(std::span<Index> indices, const BoxOf& box_of, const KeyOf& key_of, double threshold,
                                  int64_t limit, View<const C, 1> classes) {
  constexpr int64_t kBoxesPerTask = 512;
  const int64_t total = indices.size();
  const auto class_of = [&](Index i) { return ascending_key(*classes.at(i)); };
  stable_sort_by(indices, key_of);
  std::vector<Index> by_class(indices.begin(), indices.end());
  stable_sort_by(by_class, class_of);
  std::vector<int64_t> starts{0};
  for (int64_t i = 1; i < total; i++) {
    if (class_of(by_class[i]) != class_of(by_class[i - 1])) starts.push_back(i);
  }
  starts.push_back(total);

  // A task takes the classes that start in its share of the boxes, so small classes go to a thread in bundles.
  std::vector<uint8_t> kept(classes.size[0]);
  const int64_t share = starts.size() > 2 && total >= kBoxesWorthThreads ? kBoxesPerTask : total + 1;
  parallel_for(ceil_div(total, share), [&](int64_t task) {
    auto start = std::lower_bound(starts.begin(), starts.end(), task * share);
    for (; *start < std::min((task + 1) * share, total); ++start) {
      const auto members = std::span(by_class).subspan(start[0], start[1] - start[0]);
      for (Index i : suppress_class(members, box_of, key_of, threshold, limit)) kept[i] = 1;
    }
  });
  const int64_t found = move_kept(indices, indices.data(), [&](size_t rank) { return kept[indices[rank]]; });
  return indices.first(std::min(found, limit));
}

// Writes the first survivors to `keep`, as many as it holds, fills the rest with -1, and writes their number to
// `count`.
template <typename B, typename S, typename Classes, typename Threshold>
void nms(View<const B, 2> boxes, View<const S, 1> scores, Classes classes, double iou_threshold,
         Threshold score_threshold, View<int64_t, 1> keep, View<int64_t, 1> count) {
  using G = Wide<B, S>;
  constexpr int64_t kMostBoxes = std::numeric_limits<int32_t>::max();
  if (boxes.size[0] > kMostBoxes) fail("nms: there are ", boxes.size[0], " boxes, but at most ", kMostBoxes, " fit.");
  const auto key_of = [=](Index i) { return ~ascending_key(*scores.at(i)); };
  const auto box_of = [=](Index i) {
    const auto corner = [&](int column) { return static_cast<G>(*boxes.at(i, column)); };
    return Box<G>{corner(0), corner(1), corner(2), corner(3)};
  };
  std::vector<Index> candidates(boxes.size[0]);
  std::iota(candidates.begin(), candidates.end(), 0);
  if constexpr (is_present<Threshold>) {
    const auto passes = [&](size_t i) {
      return static_cast<Wide<S>>(*scores.at(i)) > static_cast<Wide<S>>(score_threshold);
    };
    candidates.resize(move_kept(candidates, candidates.data(), passes));
  }

  // If the best few already fill `keep`, the others need not be looked at.
  const int64_t limit = keep.size[0], total = candidates.size();
  std::vector<Index> chosen;
  std::span<Index> survivors;
  for (int64_t few = 2 * limit, taken = 0; int64_t(survivors.size()) < limit && taken < total; few *= 4) {
    taken = 2 * few < total ? partition_about(candidates, few, key_of) : total;
    chosen = taken < total ? std::vector(candidates.begin(), candidates.begin() + taken) : std::move(candidates);
    if constexpr (is_present<Classes>) {
      survivors = suppress_classes(chosen, box_of, key_of, iou_threshold, limit, classes);
    } else {
      survivors = suppress_class(chosen, box_of, key_of, iou_threshold, limit);
    }
  }
  const int64_t found = *count.data = survivors.size();
  for (int64_t i = 0; i < limit; i++) *keep.at(i) = i < found ? int64_t{survivors[i]} : -1;
}

}  // namespace detops

#endif  // DETOPS_NMS_H
