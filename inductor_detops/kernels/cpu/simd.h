// Loads, stores and matrix copies that widen half precision on the way in and round it once on the way out.
//
// Inductor compiles with auto-vectorisation off, so all vector code goes through at::vec. That picks AVX-512, AVX2 or
// NEON from the flags that Inductor passes, and plain arrays where there are none.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include "common.h"

// Loops over registers have to be unrolled, or their arrays live in memory.
#define DETOPS_UNROLL _Pragma("GCC unroll 16")

namespace detops {

template <typename A>
using Vec = at::vec::Vectorized<A>;

template <typename A>
constexpr int64_t kLanes = Vec<A>::size();

template <typename A, typename T>
C10_ALWAYS_INLINE Vec<A> load(const T* source) {
  if constexpr (std::is_same_v<A, T>) {
    return Vec<A>::loadu(source);
  } else if constexpr (std::is_same_v<A, float> && sizeof(T) == 2) {
    Vec<float> wide;
    at::vec::load_to_float<T>(source, wide);
    return wide;
  } else {
    A wide[kLanes<A>];
    for (int64_t i = 0; i < kLanes<A>; i++) wide[i] = static_cast<A>(source[i]);
    return Vec<A>::loadu(wide);
  }
}

template <typename A, typename T>
C10_ALWAYS_INLINE void store(const Vec<A>& value, T* target) {
  if constexpr (std::is_same_v<A, T>) {
    value.store(target);
  } else if constexpr (std::is_same_v<A, float> && sizeof(T) == 2) {
    T narrow[2 * kLanes<A>];
    at::vec::convert_from_float<T>(value, value).store(narrow);
    std::memcpy(target, narrow, kLanes<A> * sizeof(T));
  } else {
    A wide[kLanes<A>];
    value.store(wide);
    for (int64_t i = 0; i < kLanes<A>; i++) target[i] = static_cast<T>(wide[i]);
  }
}

#ifdef CPU_CAPABILITY_AVX2
C10_ALWAYS_INLINE __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// The first `count` lanes, which may be all of them. The others read as zero.
template <typename A, typename T>
C10_ALWAYS_INLINE Vec<A> load(const T* source, int64_t count) {
  if (C10_LIKELY(count >= kLanes<A>)) return load<A>(source);
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (std::is_same_v<A, T>) return Vec<A>::loadu(source, std::max<int64_t>(count, 0));
  if constexpr (std::is_same_v<A, float> && sizeof(T) == 2) {
    const __m256i narrow = _mm256_maskz_loadu_epi16((1u << std::max<int64_t>(count, 0)) - 1, source);
    return load<A>(reinterpret_cast<const T*>(&narrow));
  }
#elif defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<A, float> && std::is_same_v<T, float>)
    return _mm256_maskload_ps(source, first_lanes(count));
#endif
  A wide[kLanes<A>] = {};
  for (int64_t i = 0; i < count; i++) wide[i] = static_cast<A>(source[i]);
  return Vec<A>::loadu(wide);
}

template <typename A, typename T>
C10_ALWAYS_INLINE void store(const Vec<A>& value, T* target, int64_t count) {
  if (C10_LIKELY(count >= kLanes<A>)) return store(value, target);
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (std::is_same_v<A, T>) return value.store(target, count);
#elif defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<A, float> && std::is_same_v<T, float>)
    return _mm256_maskstore_ps(target, first_lanes(count), value);
#endif
  A wide[kLanes<A>];
  value.store(wide);
  for (int64_t i = 0; i < count; i++) target[i] = static_cast<T>(wide[i]);
}

// The last vector overlaps its neighbour instead of being partial.
template <typename A, typename T>
C10_ALWAYS_INLINE void copy_run(const T* source, int64_t count, A* target) {
  if (count < kLanes<A>) return static_cast<void>(std::copy_n(source, count, target));
  for (int64_t i = 0; i < count - kLanes<A>; i += kLanes<A>) load<A>(source + i).store(target + i);
  load<A>(source + count - kLanes<A>).store(target + count - kLanes<A>);
}

// One bit for each lane of a comparison's result that is true.
template <typename A>
C10_ALWAYS_INLINE unsigned true_lanes(const Vec<A>& mask) {
  return (mask & Vec<A>(1)).zero_mask() ^ ((1u << kLanes<A>)-1);
}

template <typename A>
A sum_lanes(const Vec<A>& value) {
  return at::vec::vec_reduce_all<A>([](Vec<A> a, Vec<A> b) { return a + b; }, value);
}

template <typename T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride;

  T* at(int64_t row, int64_t column) const { return data + row * row_stride + column * column_stride; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
  Matrix from(int64_t row, int64_t column) const { return {at(row, column), row_stride, column_stride}; }
};

template <typename T>
Matrix(T*, int64_t, int64_t) -> Matrix<T>;

// A dense [N, C, H, W] tensor's image n, as a matrix of pixels by channels.
template <typename T>
Matrix<T> pixels_by_channels(const View<T, 4>& tensor, int64_t n) {
  return {tensor.at(n), tensor.stride[tensor.size[3] > 1 ? 3 : 2], tensor.stride[1]};
}

#ifdef CPU_CAPABILITY_AVX512
// Interleaving each row with the one eight below, four times over, transposes them. ATen's form goes through memory.
C10_ALWAYS_INLINE void transpose_rows(Vec<float> (&rows)[16]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  DETOPS_UNROLL
  for (int round = 0; round < 4; round++) {
    Vec<float> mixed[16];
    DETOPS_UNROLL
    for (int i = 0; i < 16; i++) mixed[i] = _mm512_permutex2var_ps(rows[i / 2], i % 2 ? high : low, rows[i / 2 + 8]);
    DETOPS_UNROLL
    for (int i = 0; i < 16; i++) rows[i] = mixed[i];
  }
}
#endif

// One square tile whose rows are dense in `source` and whose columns are dense in `target`.
template <typename A, typename S, typename T>
C10_ALWAYS_INLINE void transpose_tile(Matrix<S> source, Matrix<T> target) {
  constexpr int kSide = kLanes<A>;
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (std::is_same_v<A, float>) {
    Vec<float> rows[kSide];
    DETOPS_UNROLL
    for (int i = 0; i < kSide; i++) rows[i] = load<A>(source.at(i, 0));
    transpose_rows(rows);
    DETOPS_UNROLL
    for (int i = 0; i < kSide; i++) store(rows[i], target.at(0, i));
    return;
  }
#endif
  if constexpr (std::is_same_v<std::remove_const_t<S>, T> && std::is_same_v<T, A>) {
    at::vec::transpose_mxn<A, kSide, kSide>(source.data, source.row_stride, target.data, target.column_stride);
  } else {
    A rows[kSide * kSide], columns[kSide * kSide];
    for (int i = 0; i < kSide; i++) load<A>(source.at(i, 0)).store(rows + i * kSide);
    at::vec::transpose_mxn<A, kSide, kSide>(rows, kSide, columns, kSide);
    for (int i = 0; i < kSide; i++) store(load<A>(columns + i * kSide), target.at(0, i));
  }
}

// Copies between any two layouts and floating types.
template <typename S, typename T>
void copy_matrix(Matrix<S> source, Matrix<T> target, int64_t rows, int64_t columns) {
  using A = Wide<S, T>;
  constexpr int64_t kSide = kLanes<A>;
  if (source.column_stride != 1 && source.row_stride == 1) {
    return copy_matrix(source.transposed(), target.transposed(), columns, rows);
  }
  if (source.column_stride == 1 && target.column_stride == 1) {
    for (int64_t i = 0; i < rows; i++) {
      for (int64_t j = 0; j < columns; j += kSide) {
        store(load<A>(source.at(i, j), columns - j), target.at(i, j), columns - j);
      }
    }
  } else if (source.column_stride == 1 && target.row_stride == 1 && rows >= kSide && columns >= kSide) {
    // The last tile of a row or column overlaps its neighbour instead of being partial.
    const auto tile = [&](int64_t i, int64_t j) {
      i = std::min(i, rows - kSide), j = std::min(j, columns - kSide);
      transpose_tile<A>(source.from(i, j), target.from(i, j));
    };
    const int64_t longer = std::max(rows, columns), shorter = std::min(rows, columns);
    for (int64_t outer = 0; outer < longer; outer += kSide) {
      for (int64_t inner = 0; inner < shorter; inner += kSide) rows > columns ? tile(outer, inner) : tile(inner, outer);
    }
  } else {
    for (int64_t i = 0; i < rows; i++) {
      for (int64_t j = 0; j < columns; j++) *target.at(i, j) = static_cast<T>(static_cast<A>(*source.at(i, j)));
    }
  }
}

// Some channels of one [C, H, W] image in any layout.
template <typename T>
struct Image {
  T* data;
  int64_t channels, height, width;
  int64_t channel_stride, row_stride, column_stride;

  Image(const View<T, 4>& batch, int64_t n)
      : data(batch.at(n)),
        channels(batch.size[1]),
        height(batch.size[2]),
        width(batch.size[3]),
        channel_stride(batch.stride[1]),
        row_stride(batch.stride[2]),
        column_stride(batch.stride[3]) {}

  // At most `count` of the channels first, first + step, ...
  Image slice(int64_t first, int64_t count, int64_t step = 1) const {
    Image part = *this;
    part.data += first * channel_stride;
    part.channels = std::min(count, ceil_div(channels - first, step));
    part.channel_stride *= step;
    return part;
  }

  // Calls `visit(matrix of pixels by channels, first pixel, pixels)` for as few runs of pixels as the layout allows.
  template <typename Visit>
  void for_each_run(const Visit& visit) const {
    const bool whole = row_stride == width * column_stride;
    for (int64_t y = 0; y < (whole ? 1 : height); y++) {
      visit(Matrix{data + y * row_stride, column_stride, channel_stride}, y * width, whole ? height * width : width);
    }
  }

  // To and from a buffer that holds each pixel's channels together, `pitch` apart.
  template <typename A>
  void read(A* pixels, int64_t pitch) const {
    for_each_run([&](Matrix<T> run, int64_t first, int64_t count) {
      copy_matrix(run, Matrix{pixels + first * pitch, pitch, 1}, count, channels);
    });
  }

  template <typename A>
  void write(const A* pixels, int64_t pitch) const {
    for_each_run([&](Matrix<T> run, int64_t first, int64_t count) {
      copy_matrix(Matrix{pixels + first * pitch, pitch, 1}, run, count, channels);
    });
  }
};

}  // namespace detops
