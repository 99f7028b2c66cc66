// Multi-scale deformable attention: each head of each query is one weighted sum of rows of values (weighted_rows.h).
//
// Forward, a task is a run of queries of one head, and nothing is stored but the result. Backward, a task is one head
// of one image, which takes its queries in order: nothing is added atomically.
#pragma once

#include "weighted_rows.h"

namespace detops {

struct Level {
  int64_t start, height, width;
};

inline std::vector<Level> read_levels(View<const int64_t, 2> shapes, int64_t cells) {
  std::vector<Level> levels;
  int64_t start = 0;
  for (int64_t i = 0; i < shapes.size[0] && start >= 0; i++) {
    const int64_t height = *shapes.at(i, 0), width = *shapes.at(i, 1);
    levels.push_back({start, height, width});
    start = height > 0 && width > 0 && height <= cells / width ? start + height * width : -1;
  }
  if (start != cells) fail("ms_deform_attn: spatial_shapes must be positive, and add up to the cells of value.");
  return levels;
}

// One point of one level. If it or its weight is not finite, its head's result is NaN, and it has no gradient.
template <typename A>
struct Point {
  A x, y, weight;

  bool is_finite() const { return (x - x) + (y - y) + (weight - weight) == 0; }

  // Calls `visit(cell, share down, share across, sign of the first's slope, and of the second's)` for those of its
  // four cells that are on the map.
  template <typename Visit>
  C10_ALWAYS_INLINE void for_each_cell(const Level& level, const Visit& visit) const {
    const A row = y * level.height - A(0.5), column = x * level.width - A(0.5);
    if (!(row >= -1 && row < level.height && column >= -1 && column < level.width)) return;
    const int64_t top = row < 0 ? -1 : static_cast<int64_t>(row), left = column < 0 ? -1 : static_cast<int64_t>(column);
    const int64_t cell = level.start + top * level.width + left;
    const A down = row - top, across = column - left;
    const bool has_right = left + 1 < level.width, has_bottom = top + 1 < level.height;
    if (top >= 0 && left >= 0) visit(cell, 1 - down, 1 - across, -1, -1);
    if (top >= 0 && has_right) visit(cell + 1, 1 - down, across, -1, 1);
    if (has_bottom && left >= 0) visit(cell + level.width, down, 1 - across, 1, -1);
    if (has_bottom && has_right) visit(cell + level.width + 1, down, across, 1, 1);
  }
};

// Calls `visit(level's index, point's index, point)` for one head of one query.
template <typename A, typename P, typename W, typename Visit>
C10_ALWAYS_INLINE void for_each_point(const View<const P, 6>& locations, const View<const W, 5>& weights, int64_t image,
                                      int64_t query, int64_t head, const Visit& visit) {
  for (int64_t level = 0; level < weights.size[3]; level++) {
    const P* location = locations.at(image, query, head, level);
    const W* weight = weights.at(image, query, head, level);
    for (int64_t i = 0; i < weights.size[4]; i++, location += locations.stride[4], weight += weights.stride[4]) {
      const P x = location[0], y = location[locations.stride[5]];
      visit(level, i, Point<A>{static_cast<A>(x), static_cast<A>(y), static_cast<A>(*weight)});
    }
  }
}

// One head's rows in `copy`, each `pitch` long.
template <typename T, typename R>
void copy_head(const View<const T, 4>& value, int64_t image, int64_t head, R* copy, int64_t pitch) {
  const Matrix rows{value.at(image, 0, head), value.stride[1], value.stride[3]};
  copy_matrix(rows, Matrix{copy, pitch, 1}, value.size[1], value.size[3]);
}

template <typename T, typename P, typename W>
void ms_deform_attn(View<const T, 4> value, View<const int64_t, 2> shapes, View<const P, 6> locations,
                    View<const W, 5> weights, View<T, 3> output) {
  using A = Wide<T, P, W>;
  constexpr int64_t kQueriesPerTask = 128;
  const int64_t cells = value.size[1], heads = value.size[2], channels = value.size[3], queries = output.size[1];
  const std::vector<Level> levels = read_levels(shapes, cells);
  if (output.numel() == 0) return;
  // A head's rows lie a power of two apart, and so share few cache sets. With enough queries a dense copy is faster.
  const bool copies = value.stride[3] != 1 || (value.stride[1] != channels && 4 * queries >= cells);
  struct Work {
    std::vector<WeightedRow<A>> rows;
    Scratch<T> copy;
    int64_t copied;
  };
  const int64_t runs = ceil_div(queries, kQueriesPerTask), pitch = copies ? channels : value.stride[1];
  const int64_t most_rows = 4 * weights.size[3] * weights.size[4];
  prefer_huge_pages(output);
  parallel_for(
      output.size[0] * heads * runs,
      [&] { return Work{std::vector<WeightedRow<A>>(most_rows), Scratch<T>(copies * cells * channels), -1}; },
      [&](Work& work, int64_t task) {
        const int64_t image = task / runs / heads, head = task / runs % heads, first = task % runs * kQueriesPerTask;
        if (copies && work.copied != task / runs) copy_head(value, image, head, work.copy.get(), pitch);
        work.copied = task / runs;
        const T* table = copies ? work.copy.get() : value.at(image, 0, head);
        for (int64_t query = first; query < std::min(first + kQueriesPerTask, queries); query++) {
          WeightedRow<A>* end = work.rows.data();
          bool finite = true;
          for_each_point<A>(locations, weights, image, query, head, [&](int64_t level, int64_t, Point<A> point) {
            finite &= point.is_finite();
            point.for_each_cell(levels[level], [&](int64_t cell, A down, A across, A, A) {
              *end++ = {cell * pitch, point.weight * down * across};
            });
          });
          T* result = output.at(image, query, head * channels);
          sum_rows(table, work.rows.data(), end - work.rows.data(), channels, result);
          if (!finite) std::fill_n(result, channels, static_cast<T>(NAN));
        }
      });
}

template <typename D, typename T, typename P, typename W>
void ms_deform_attn_backward(View<const D, 3> grad, View<const T, 4> value, View<const int64_t, 2> shapes,
                             View<const P, 6> locations, View<const W, 5> weights, View<T, 4> value_grad,
                             View<P, 6> locations_grad, View<W, 5> weights_grad) {
  using A = Wide<D, T, P, W>;
  const int64_t cells = value.size[1], heads = value.size[2], channels = value.size[3];
  const int64_t pitch = round_up(channels, kLanes<A>);
  const std::vector<Level> levels = read_levels(shapes, cells);
  // The values of a head, their gradient, and the gradient of one result.
  const auto make_tables = [&] { return std::vector<A>((2 * cells + 1) * pitch); };
  prefer_huge_pages(value_grad), prefer_huge_pages(locations_grad), prefer_huge_pages(weights_grad);
  parallel_for(value.size[0] * heads, make_tables, [&](std::vector<A>& tables, int64_t task) {
    const int64_t image = task / heads, head = task % heads;
    A *table = tables.data(), *sums = table + cells * pitch, *incoming = sums + cells * pitch;
    copy_head(value, image, head, table, pitch);
    std::fill(sums, incoming, 0);
    for (int64_t query = 0; query < grad.size[1]; query++) {
      for (int64_t c = 0; c < channels; c++) incoming[c] = static_cast<A>(*grad.at(image, query, head * channels + c));
      for_each_point<A>(locations, weights, image, query, head, [&](int64_t level, int64_t i, Point<A> point) {
        Vec<A> by_weight(0), by_x(0), by_y(0);
        const A weight = point.is_finite() ? point.weight : 0;
        const auto visit = [&](int64_t cell, A down, A across, A y_sign, A x_sign) {
          Vec<A> product(0);
          for (int64_t c = 0; c < pitch; c += kLanes<A>) {
            product = at::vec::fmadd(load<A>(table + cell * pitch + c), load<A>(incoming + c), product);
          }
          by_weight = at::vec::fmadd(product, Vec<A>(down * across), by_weight);
          by_x = at::vec::fmadd(product, Vec<A>(down * x_sign), by_x);
          by_y = at::vec::fmadd(product, Vec<A>(across * y_sign), by_y);
          add_to_row(sums, {cell * pitch, weight * down * across}, incoming, pitch);
        };
        if (point.is_finite()) point.for_each_cell(levels[level], visit);
        P* slope = locations_grad.at(image, query, head, level, i);
        slope[0] = static_cast<P>(sum_lanes(by_x) * weight * levels[level].width);
        slope[locations_grad.stride[5]] = static_cast<P>(sum_lanes(by_y) * weight * levels[level].height);
        *weights_grad.at(image, query, head, level, i) = static_cast<W>(sum_lanes(by_weight));
      });
    }
    const Matrix rows{value_grad.at(image, 0, head), value_grad.stride[1], value_grad.stride[3]};
    copy_matrix(Matrix<const A>{sums, pitch, 1}, rows, cells, channels);
  });
}

}  // namespace detops
