// The IoU of each rotated box with each of another list, or with its own partner there (rotated_box.h).
//
// A row of the matrix lists the boxes whose circles meet its own, and works on those alone.
#pragma once

#include "rotated_box.h"

namespace detops {

template <typename A, typename B, typename T>
void rotated_iou(View<const A, 2> first, View<const B, 2> second, bool, View<T, 1> output) {
  constexpr int64_t kShare = 1024;
  parallel_for(ceil_div(output.size[0], kShare), [&](int64_t task) {
    const int64_t start = task * kShare;
    for_each_iou(
        std::min(kShare, output.size[0] - start), [&](int64_t i) { return read_rotated(first, start + i); },
        [&](int64_t i) { return read_rotated(second, start + i); },
        [&](int64_t i, double iou) { *output.at(start + i) = static_cast<T>(static_cast<Wide<A, B>>(iou)); });
  });
}

template <typename A, typename B, typename T>
void rotated_iou(View<const A, 2> first, View<const B, 2> second, bool, View<T, 2> output) {
  const int64_t rows = first.size[0], columns = second.size[0], share = ceil_div(16384, columns + 1);
  const auto radius = [](const RotatedBox& box) { return std::hypot(box.half_width, box.half_height); };
  std::vector<RotatedBox> boxes(columns);
  std::vector<double> radii(columns);
  for (int64_t j = 0; j < columns; j++) radii[j] = radius(boxes[j] = read_rotated(second, j));
  prefer_huge_pages(output);
  parallel_for(
      ceil_div(rows, share), [&] { return std::vector<int64_t>(columns); },
      [&](std::vector<int64_t>& near, int64_t task) {
        for (int64_t row = task * share; row < std::min((task + 1) * share, rows); row++) {
          const RotatedBox box = read_rotated(first, row);
          const double own = radius(box);
          int64_t count = 0;
          for (int64_t j = 0; j < columns; j++) {
            const double dx = box.x - boxes[j].x, dy = box.y - boxes[j].y, reach = own + radii[j];
            *output.at(row, j) = static_cast<T>(0.0f);
            near[count] = j;
            count += !(dx * dx + dy * dy > reach * reach);
          }
          for_each_iou(
              count, [&](int64_t) -> auto& { return box; }, [&](int64_t i) -> auto& { return boxes[near[i]]; },
              [&](int64_t i, double iou) { *output.at(row, near[i]) = static_cast<T>(static_cast<Wide<A, B>>(iou)); });
        }
      });
}

}  // namespace detops
