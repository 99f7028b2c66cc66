// The matrix product of one tile, on one thread: C += A B or C = A B.
//
// Kernels that Inductor builds are not linked with a BLAS, and a tile has to be multiplied while it is still in cache.
// B is packed into panels a few vectors wide. A block of 6 rows by one panel stays in registers while the panel, which
// fits the first-level cache, streams past it. Sums run along the depth in order.
#ifndef DETOPS_GEMM_H
#define DETOPS_GEMM_H

#include "simd.h"

namespace detops {

constexpr int kBlockRows = 6;
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int kPanelVectors = 4;  // 32 vector registers
#else
constexpr int kPanelVectors = 2;  // 16
#endif

template <typename A>
constexpr int64_t kPanelWidth = kPanelVectors * kLanes<A>;

// The elements that a packed [depth, columns] matrix takes. Its layout is [panel][depth][kPanelWidth].
template <typename A>
int64_t packed_size(int64_t depth, int64_t columns) {
  return depth * round_up(columns, kPanelWidth<A>);
}

template <typename A, typename T>
void pack_panels(Matrix<T> source, int64_t depth, int64_t columns, A* packed) {
  for (int64_t column = 0; column < columns; column += kPanelWidth<A>, packed += depth * kPanelWidth<A>) {
    const int64_t width = std::min(kPanelWidth<A>, columns - column);
    if (width < kPanelWidth<A>) std::fill_n(packed, depth * kPanelWidth<A>, A(0));
    copy_matrix(source.from(0, column), Matrix{packed, kPanelWidth<A>, 1}, depth, width);
  }
}

template <int Rows, typename A>
C10_ALWAYS_INLINE void multiply_block(Matrix<const A> a, const A* panel, int64_t depth, A* c, int64_t c_stride,
                                      int64_t width, bool accumulate) {
  Vec<A> sums[Rows][kPanelVectors];
  DETOPS_UNROLL
  for (int i = 0; i < Rows; i++) {
    DETOPS_UNROLL
    for (int v = 0; v < kPanelVectors; v++) sums[i][v] = Vec<A>(0);
  }
  const A* column = a.data;
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++, column += a.column_stride, panel += kPanelWidth<A>) {
    Vec<A> b[kPanelVectors];
    DETOPS_UNROLL
    for (int v = 0; v < kPanelVectors; v++) b[v] = load<A>(panel + v * kLanes<A>);
    DETOPS_UNROLL
    for (int i = 0; i < Rows; i++) {
      const Vec<A> factor(column[i * a.row_stride]);
      DETOPS_UNROLL
      for (int v = 0; v < kPanelVectors; v++) sums[i][v] = at::vec::fmadd(factor, b[v], sums[i][v]);
    }
  }
  A partial[Rows * kPanelWidth<A>];
  const bool whole = width >= kPanelWidth<A>;
  DETOPS_UNROLL
  for (int i = 0; i < Rows; i++) {
    DETOPS_UNROLL
    for (int v = 0; v < kPanelVectors; v++) {
      A* target = (whole ? c + i * c_stride : partial + i * kPanelWidth<A>)+v * kLanes<A>;
      (whole && accumulate ? sums[i][v] + load<A>(target) : sums[i][v]).store(target);
    }
  }
  for (int i = 0; i < Rows && !whole; i++) {
    A* row = c + i * c_stride;
    for (int64_t j = 0; j < width; j++) row[j] = (accumulate ? row[j] : 0) + partial[i * kPanelWidth<A> + j];
  }
}

// A is [rows, depth] in any layout, B is packed, and the rows of C are dense.
template <typename A>
C10_NOINLINE void gemm(Matrix<const A> a, const A* packed, A* c, int64_t c_stride, int64_t rows, int64_t columns,
                       int64_t depth, bool accumulate) {
  constexpr int64_t kCachedDepth = 256;
  const int64_t step = std::max<int64_t>(ceil_div(depth, std::max<int64_t>(ceil_div(depth, kCachedDepth), 1)), 1);
  for (int64_t k = 0; k < std::max<int64_t>(depth, 1); k += step, accumulate = true) {
    for (int64_t j = 0; j < columns; j += kPanelWidth<A>) {
      const A* panel = packed + j * depth + k * kPanelWidth<A>;
      int64_t i = 0;
      const auto blocks_of = [&](auto height) {
        for (; i + height <= rows; i += height) {
          multiply_block<height>(a.from(i, k), panel, std::min(step, depth - k), c + i * c_stride + j, c_stride,
                                 columns - j, accumulate);
        }
      };
      blocks_of(std::integral_constant<int, kBlockRows>{});
      blocks_of(std::integral_constant<int, 4>{});
      blocks_of(std::integral_constant<int, 1>{});
    }
  }
}

}  // namespace detops

#endif  // DETOPS_GEMM_H
