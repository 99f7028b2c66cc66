// The matrix product of some pixels with one panel of filters, a few pixels at a time in registers.
//
// The pixels are read through tables of offsets, in runs of channels. That covers a window's rows, a concatenation's
// parts and an upsampled input without copying any of them. A panel is [depth][vectors], and sums run along the depth.
#pragma once

#include <utility>

#include "gemm.h"
#include "operands.h"
#include "patches.h"

namespace detops {

constexpr int64_t kVector = kLanes<float>;

// Keeps a compiler from loading a vector again for each of its uses.
C10_ALWAYS_INLINE Vec<float> in_register(const Vec<float>& value) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  typedef float Register __attribute__((vector_size(sizeof(value))));
  Register held = value;
  asm("" : "+v"(held));
  return held;
#else
  return value;
#endif
}

// `length` floats of each pixel, which start at the table's bytes behind `data`. A table may be read up to the end
// of its last tile.
struct Run {
  const float* data;
  const int64_t* table;
  int64_t length;
};

// Memory that is needed next. Each tile takes a piece, and asks for it between its multiplications.
class Lookahead {
 public:
  Lookahead() { ranges_.reserve(32); }

  void clear() { ranges_.clear(), at_ = 0, bytes_ = 0; }

  void add(const void* begin, int64_t bytes) {
    const uintptr_t first = reinterpret_cast<uintptr_t>(begin);
    if (!ranges_.empty() && ranges_.back().begin <= first && first <= ranges_.back().end) {
      const uintptr_t end = std::max<uintptr_t>(ranges_.back().end, first + bytes);
      bytes_ += end - std::exchange(ranges_.back().end, end);
    } else {
      ranges_.push_back({first, first + bytes}), bytes_ += bytes;
    }
  }

  // A tile takes from one range only, so the pace allows for those that get less.
  void spread_over(int64_t depth) { step_ = std::min(3 * bytes_ / std::max<int64_t>(depth, 1) + 1, kCacheLine); }

  // For a tile of this depth, which fetches at every second step.
  C10_ALWAYS_INLINE Ahead take(int64_t depth) {
    Ahead piece;
    if (is_done()) return piece;
    Range& range = ranges_[at_];
    piece.next = range.begin, piece.step = step_;
    range.begin += step_ * (depth / 2);
    at_ += range.begin >= range.end;
    return piece;
  }

  bool is_done() const { return at_ == ranges_.size(); }

 private:
  struct Range {
    uintptr_t begin, end;
  };
  std::vector<Range> ranges_;
  size_t at_ = 0;
  int64_t bytes_ = 0, step_ = 0;
};

struct Product {
  const Run *runs, *runs_end;
  int64_t depth;  // Of all runs.
  const float* panel;
  int64_t sums_pitch;
  bool accumulates;
  Lookahead *next_pixels, *next_weight;
};

constexpr int kMostTileRows = 8;

template <int Rows, int Vectors, typename Form>
C10_NOINLINE void multiply_pixels(const Product& product, int64_t first, float* target, Ahead ahead) {
  Vec<float> sums[Rows][Vectors];
  DETOPS_UNROLL
  for (int i = 0; i < Rows; i++) {
    DETOPS_UNROLL
    for (int v = 0; v < Vectors; v++) sums[i][v] = Vec<float>(0);
  }
  const float* panel = product.panel;
  for (const Run* run = product.runs; run != product.runs_end; run++) {
    const float* ends[Rows];
    DETOPS_UNROLL
    for (int i = 0; i < Rows; i++) ends[i] = bytes_after(run->data + run->length, run->table[first + i]);
    const auto step = [&](int64_t k) __attribute__((always_inline)) {
      Vec<float> weights[Vectors];
      DETOPS_UNROLL
      for (int v = 0; v < Vectors; v++) weights[v] = in_register(load<float>(panel + v * kVector));
      DETOPS_UNROLL
      for (int i = 0; i < Rows; i++) {
        float element;  // A pair's bits were not written as a float.
        std::memcpy(&element, ends[i] + k, sizeof(float));
        const Vec<float> factor(element);
        DETOPS_UNROLL
        for (int v = 0; v < Vectors; v++) sums[i][v] = Form::multiply_add(factor, weights[v], sums[i][v]);
      }
      panel += Vectors * kVector;
    };
    int64_t k = -run->length;
    if (k & 1) step(k++);
    for (; k; k += 2) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.next), 0, 2);
      step(k), step(k + 1);
      ahead.next += ahead.step;
    }
  }
  const int64_t pitch = product.sums_pitch;
  const auto write = [&](auto adds) __attribute__((always_inline)) {
    DETOPS_UNROLL
    for (int i = 0; i < Rows; i++) {
      DETOPS_UNROLL
      for (int v = 0; v < Vectors; v++) {
        float* at = target + i * pitch + v * kVector;
        (adds ? sums[i][v] + load<float>(at) : sums[i][v]).store(at);
      }
    }
  };
  product.accumulates ? write(std::true_type{}) : write(std::false_type{});
}

// The widest panel leaves registers for six rows, and the others take eight.
inline int64_t tile_rows(int64_t vectors) {
  return vectors == kPanelVectors ? 6 : kMostTileRows;
}

// Multiplies `rows` pixels from `first` on, at most `tile_rows`. It may write the sums of that many.
template <typename Form>
C10_ALWAYS_INLINE void multiply_tile(const Product& product, int64_t vectors, int64_t first, int64_t rows,
                                     float* sums) {
  const Ahead ahead = (product.next_weight->is_done() ? product.next_pixels : product.next_weight)->take(product.depth);
  with_constant<kPanelVectors>(vectors, [&](auto width) {
    constexpr int kRows = width == kPanelVectors ? 6 : kMostTileRows, kFewRows = width == kPanelVectors ? 2 : 4;
    if (rows > 4) return multiply_pixels<kRows, width, Form>(product, first, sums, ahead);
    if (rows > kFewRows) return multiply_pixels<4, width, Form>(product, first, sums, ahead);
    multiply_pixels<kFewRows, width, Form>(product, first, sums, ahead);
  });
}

}  // namespace detops
