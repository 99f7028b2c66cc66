// The peak of each heatmap after a bicubic resize to its detection's size, without storing the resized map.
//
// The resize is separable. A task stretches the rows of one heatmap to the new width, then blends four such rows for
// each new row and keeps only its maximum. The best row is blended once more to find the column.
//
// Exactness: positions and weights are PyTorch's, and the first of equal values wins, as in argmax. Two pixels that
// differ by a rounding error may change places.
#pragma once

#include "simd.h"

namespace detops {

template <typename A>
struct CubicTaps {
  CubicTaps(int64_t pixel, int64_t pixels, int64_t map_cells) {
    constexpr A kSharpness = -0.75;
    const A at = static_cast<A>(map_cells) / pixels * (pixel + A(0.5)) - A(0.5), base = std::floor(at);
    for (int i = 0; i < 4; i++) {
      const A d = std::abs(at - base - (i - 1));
      cells[i] = std::clamp<int64_t>(static_cast<int64_t>(base) + i - 1, 0, map_cells - 1);
      weights[i] = i == 1 || i == 2 ? ((kSharpness + 2) * d - (kSharpness + 3)) * d * d + 1
                                    : ((kSharpness * d - 5 * kSharpness) * d + 8 * kSharpness) * d - 4 * kSharpness;
    }
  }

  int64_t cells[4];
  A weights[4];
};

template <typename T, typename S>
void heatmap_peaks(View<const T, 4> maps, View<const S, 2> sizes, View<int64_t, 3> peaks) {
  using A = Wide<T, S>;
  constexpr A kLargestSide = 1 << 15;
  const int64_t rows = maps.size[2], columns = maps.size[3];
  // NaN ranks above everything, as in argmax.
  const auto beats = [](A value, A best) { return !std::isnan(best) && !(value <= best); };
  parallel_for(maps.size[0] * maps.size[1], [&](int64_t task) {
    const int64_t n = task / maps.size[1], k = task % maps.size[1];
    const auto side = [&](int axis) {
      const A size = static_cast<A>(*sizes.at(n, axis));
      return size >= 1 ? static_cast<int64_t>(std::min(size, kLargestSide)) : 1;
    };
    const int64_t width = side(0), height = side(1), pitch = round_up(width, kLanes<A>);
    const Scratch<A> memory((rows + 1) * pitch + rows * columns);
    A *stretched = memory.get(), *line = stretched + rows * pitch, *map = line + pitch;
    copy_matrix(Matrix{maps.at(n, k), maps.stride[2], maps.stride[3]}, Matrix{map, columns, 1}, rows, columns);
    for (int64_t x = 0; x < pitch; x++) {
      const CubicTaps<A> taps(std::min(x, width - 1), width, columns);
      for (int64_t y = 0; y < rows; y++) {
        A sum = 0;
        DETOPS_UNROLL
        for (int i = 0; i < 4; i++) sum += taps.weights[i] * map[y * columns + taps.cells[i]];
        stretched[y * pitch + x] = sum;
      }
    }
    const auto blend_row = [&](int64_t y) {
      const CubicTaps<A> taps(y, height, rows);
      Vec<A> largest(-std::numeric_limits<A>::infinity());
      for (int64_t x = 0; x < pitch; x += kLanes<A>) {
        Vec<A> sum(0);
        DETOPS_UNROLL
        for (int i = 0; i < 4; i++)
          sum = at::vec::fmadd(Vec<A>(taps.weights[i]), load<A>(stretched + taps.cells[i] * pitch + x), sum);
        sum.store(line + x);
        largest = at::vec::maximum(largest, sum);
      }
      return at::vec::vec_reduce_all<A>([](Vec<A> a, Vec<A> b) { return at::vec::maximum(a, b); }, largest);
    };
    int64_t peak_y = 0, peak_x = 0;
    A best = blend_row(0);
    for (int64_t y = 1; y < height; y++) {
      if (const A value = blend_row(y); beats(value, best)) best = value, peak_y = y;
    }
    blend_row(peak_y);
    for (int64_t x = 1; x < width; x++) {
      if (beats(line[x], line[peak_x])) peak_x = x;
    }
    *peaks.at(n, k, 0) = peak_x, *peaks.at(n, k, 1) = peak_y;
  });
}

}  // namespace detops
