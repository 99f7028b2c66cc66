// Weighted sums of rows of channels, and their transpose. A sample between the cells of a map is four such rows.
#pragma once

#include "simd.h"

namespace detops {

template <typename A>
struct WeightedRow {
  int64_t offset;
  A weight;
};

template <int kVectors, typename A, typename T, typename R>
C10_ALWAYS_INLINE void sum_vectors(const T* table, const WeightedRow<A>* rows, int64_t count, int64_t lanes, R* sums) {
  Vec<A> total[kVectors];
  DETOPS_UNROLL for (int v = 0; v < kVectors; v++) total[v] = Vec<A>(0);
  for (const auto* row = rows; row < rows + count; row++) {
    const Vec<A> weight(row->weight);
    DETOPS_UNROLL for (int v = 0; v < kVectors; v++) {
      total[v] = at::vec::fmadd(load<A>(table + row->offset + v * kLanes<A>, lanes), weight, total[v]);
    }
  }
  DETOPS_UNROLL for (int v = 0; v < kVectors; v++) store(total[v], sums + v * kLanes<A>, lanes);
}

template <typename A, typename T, typename R>
void sum_rows(const T* table, const WeightedRow<A>* rows, int64_t count, int64_t channels, R* sums) {
  constexpr int64_t kAll = kLanes<A>;
  int64_t c = 0;
  for (; c + 8 * kAll <= channels; c += 8 * kAll) sum_vectors<8>(table + c, rows, count, kAll, sums + c);
  for (; c + 4 * kAll <= channels; c += 4 * kAll) sum_vectors<4>(table + c, rows, count, kAll, sums + c);
  for (; c + 2 * kAll <= channels; c += 2 * kAll) sum_vectors<2>(table + c, rows, count, kAll, sums + c);
  for (; c < channels; c += kAll) sum_vectors<1>(table + c, rows, count, channels - c, sums + c);
}

// `channels` is a multiple of the vector's width.
template <typename A>
C10_ALWAYS_INLINE void add_to_row(A* table, WeightedRow<A> row, const A* values, int64_t channels) {
  const Vec<A> weight(row.weight);
  A* target = table + row.offset;
  for (int64_t c = 0; c < channels; c += kLanes<A>) {
    at::vec::fmadd(load<A>(values + c), weight, load<A>(target + c)).store(target + c);
  }
}

}  // namespace detops
