// The matrix product of one tile, on one thread: C += A B or C = A B.
//
// Kernels that Inductor builds are not linked with a BLAS, and a tile has to be multiplied while it is still in cache.
// B is packed into panels a few vectors wide. A block of 6 rows by one panel stays in registers while the panel, which
// fits the first-level cache, streams past it. Sums run along the depth in order.
#pragma once

#include "simd.h"

namespace detops {

constexpr int kBlockRows = 6;
constexpr int64_t kCachedDepth = 256;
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

// Memory that is needed after this product. Its lines are asked for one by one between the multiplications,
// so that waiting for them takes no time.
struct Ahead {
  Ahead() = default;

  // `count` elements from `first` on. They may lie beyond the buffer: a prefetch never faults.
  template <typename T>
  Ahead(const T* data, int64_t first, int64_t count)
      : next(reinterpret_cast<uintptr_t>(data) + first * sizeof(T)), step(count * sizeof(T)) {}

  Ahead spread_over(int64_t fetches) const {
    Ahead paced = *this;
    paced.step = std::min<int64_t>(ceil_div(step, std::max<int64_t>(fetches, 1)), kCacheLine);
    return paced;
  }

  C10_ALWAYS_INLINE void fetch() { __builtin_prefetch(reinterpret_cast<const void*>(next += step), 0, 2); }

  uintptr_t next = reinterpret_cast<uintptr_t>(&kBlockRows);  // Not null: a prefetch of that walks the page tables.
  int64_t step = 0;                                           // In bytes. All of them, until it is spread.
};

constexpr int kDepthPerFetch = 8;

template <int Rows, int Vectors, typename A>
C10_NOINLINE void multiply_tile(Matrix<const A> a, const A* panel, int64_t depth, A* c, int64_t c_stride,
                                bool accumulate, Ahead& ahead) {
  Vec<A> sums[Rows][Vectors];
  DETOPS_UNROLL
  for (int i = 0; i < Rows; i++) {
    DETOPS_UNROLL
    for (int v = 0; v < Vectors; v++) sums[i][v] = Vec<A>(0);
  }
  const A* column = a.data;
  const auto step = [&]() __attribute__((always_inline)) {
    Vec<A> b[Vectors];
    DETOPS_UNROLL
    for (int v = 0; v < Vectors; v++) b[v] = load<A>(panel + v * kLanes<A>);
    DETOPS_UNROLL
    for (int i = 0; i < Rows; i++) {
      const Vec<A> factor(column[i * a.row_stride]);
      DETOPS_UNROLL
      for (int v = 0; v < Vectors; v++) sums[i][v] = at::vec::fmadd(factor, b[v], sums[i][v]);
    }
    column += a.column_stride, panel += kPanelWidth<A>;
  };
  for (; depth >= kDepthPerFetch; depth -= kDepthPerFetch) {
    ahead.fetch();
    // Unrolled any further, GCC loads the panel again for each row.
    _Pragma("GCC unroll 2") for (int k = 0; k < kDepthPerFetch; k++) step();
  }
  for (; depth > 0; depth--) step();
  DETOPS_UNROLL
  for (int i = 0; i < Rows; i++) {
    DETOPS_UNROLL
    for (int v = 0; v < Vectors; v++) {
      A* target = c + i * c_stride + v * kLanes<A>;
      (accumulate ? sums[i][v] + load<A>(target) : sums[i][v]).store(target);
    }
  }
}

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls `use` with a number from 1 to `Most` as a constant.
template <int Most, typename Use>
C10_ALWAYS_INLINE void with_constant(int64_t number, const Use& use) {
  if (number == Most) return use(Constant<Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(number, use);
}

// A is [rows, depth] in any layout, B is packed, and the rows of C are dense. The next panel is always fetched ahead.
template <typename A>
C10_NOINLINE void gemm(Matrix<const A> a, const A* packed, A* c, int64_t c_stride, int64_t rows, int64_t columns,
                       int64_t depth, bool accumulate) {
  constexpr int64_t kPanel = kPanelWidth<A>;
  const int64_t parts = std::max<int64_t>(ceil_div(depth, kCachedDepth), 1), step = ceil_div(depth, parts);
  const int64_t fetches = ceil_div(rows, kBlockRows) * (step / kDepthPerFetch);
  for (int64_t part = 0, k = 0; part < parts; part++, k += step, accumulate = true) {
    for (int64_t j = 0; j < columns; j += kPanel) {
      const A* panel = packed + j * depth + k * kPanel;
      Ahead ahead = Ahead(panel, depth * kPanel, step * kPanel).spread_over(fetches);
      int64_t i = 0;
      const int64_t width = std::min(kPanel, columns - j);
      const auto tiles_of = [&](auto height, auto vectors) {
        for (; i + height <= rows; i += height) {
          const auto multiply = [&](A* target, int64_t stride, bool adds) {
            multiply_tile<height, vectors>(a.from(i, k), panel, std::min(step, depth - k), target, stride, adds, ahead);
          };
          A* corner = c + i * c_stride + j;
          if (width == vectors * kLanes<A>) {
            multiply(corner, c_stride, accumulate);
            continue;
          }
          A whole[height][kPanel];
          multiply(whole[0], kPanel, false);
          for (int y = 0; y < height; y++, corner += c_stride) {
            for (int64_t x = 0; x < width; x++) corner[x] = (accumulate ? corner[x] : 0) + whole[y][x];
          }
        }
      };
      with_constant<kPanelVectors>(ceil_div(width, kLanes<A>), [&](auto vectors) {
        tiles_of(Constant<kBlockRows>{}, vectors);
        if constexpr (vectors == kPanelVectors) tiles_of(Constant<4>{}, vectors);
        tiles_of(Constant<1>{}, vectors);
      });
    }
  }
}

}  // namespace detops
