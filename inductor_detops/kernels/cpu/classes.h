// Boxes of different classes do not meet, so each class is a task of its own.
#pragma once

#include "sort.h"

namespace detops {

// Fewer boxes take about half a millisecond, which is less than waiting for a thread on a busy machine.
constexpr int64_t kBoxesWorthThreads = 8192;

inline std::vector<Index> all_indices(const char* op, int64_t count) {
  constexpr int64_t kMostBoxes = std::numeric_limits<int32_t>::max();
  if (count > kMostBoxes) fail(op, ": there are ", count, " boxes, but at most ", kMostBoxes, " fit.");
  std::vector<Index> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

// Calls `work(members, count)` for each class, on threads from `worth_threads` boxes on. Members keep their order.
template <typename Classes, typename Work>
void for_each_class(std::vector<Index> indices, Classes classes, int64_t worth_threads, const Work& work) {
  constexpr int64_t kBoxesPerTask = 512;
  const int64_t total = indices.size();
  std::vector<int64_t> starts{0};
  if constexpr (is_present<Classes>) {
    const auto class_of = [&](Index i) { return ascending_key(*classes.at(i)); };
    stable_sort_by(indices.data(), total, class_of);
    for (int64_t i = 1; i < total; i++) {
      if (class_of(indices[i]) != class_of(indices[i - 1])) starts.push_back(i);
    }
  }
  starts.push_back(total);

  // A task takes the classes that start in its share of the boxes, so small classes go to a thread in bundles.
  const int64_t share = starts.size() > 2 && total >= worth_threads ? kBoxesPerTask : total + 1;
  parallel_for(ceil_div(total, share), [&](int64_t task) {
    auto start = std::lower_bound(starts.begin(), starts.end(), task * share);
    for (; *start < std::min((task + 1) * share, total); ++start) work(indices.data() + start[0], start[1] - start[0]);
  });
}

}  // namespace detops
