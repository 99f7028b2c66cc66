// Boxes of pixels, and tables of where their pixels lie in memory.
#pragma once

#include "simd.h"

namespace detops {

struct Interval {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

// The i-th of `pieces` spans, which differ in length by one at most.
inline Interval piece_of(int64_t length, int64_t pieces, int64_t i) {
  const int64_t first = length * i / pieces;
  return {first, length * (i + 1) / pieces - first};
}

// Some output pixels: whole images, whole rows or parts of rows.
struct Patch {
  Interval images, rows, columns;

  int64_t pixels() const { return images.count * rows.count * columns.count; }
};

class Patches {
 public:
  // About `wanted` of them, each of `fewest_rows` if the image has that many.
  Patches(int64_t images, int64_t height, int64_t width, int64_t wanted, int64_t fewest_rows)
      : size_{images, height, width}, pieces_{std::min(images, wanted), 1, 1} {
    const int64_t each = ceil_div(wanted, pieces_[0]);
    const int64_t least = std::min(ceil_div(each, std::max<int64_t>(height / fewest_rows, 1)), width);
    // Long rows are best, unless shorter ones are much more even. Another count would not suit the threads.
    double best = 0;
    for (int64_t across = least; across <= std::min({least + 7, width, each}); across++) {
      const int64_t down = std::min(ceil_div(each, across), height), count = down * across;
      const double covered = count * ceil_div(height, down) * ceil_div(width, across);
      const double cost = covered * (1 + 0.02 * across + (count == each ? 0 : count < each ? 1e3 : 0.1));
      if (!best || cost < best) best = cost, pieces_[1] = down, pieces_[2] = across;
    }
  }

  int64_t count() const { return pieces_[0] * pieces_[1] * pieces_[2]; }

  Patch operator[](int64_t i) const {
    const int64_t row = i / pieces_[2];
    return {piece_of(size_[0], pieces_[0], row / pieces_[1]), piece_of(size_[1], pieces_[1], row % pieces_[1]),
            piece_of(size_[2], pieces_[2], i % pieces_[2])};
  }

  Patch largest() const {
    const auto most = [&](int axis) { return Interval{0, ceil_div(size_[axis], pieces_[axis])}; };
    return {most(0), most(1), most(2)};
  }

 private:
  std::array<int64_t, 3> size_, pieces_;
};

// The bytes from one image, row and column to the next, of a batch that is seen enlarged 2^zoom times.
struct Grid {
  template <typename T>
  static Grid of(const View<T, 4>& batch, int64_t zoom = 0, std::array<int64_t, 2> steps = {1, 1}) {
    constexpr int64_t kSize = sizeof(T);
    return {batch.stride[0] * kSize, batch.stride[2] * kSize, batch.stride[3] * kSize, zoom, steps};
  }

  // Writes the offset of each of the patch's pixels, and returns the table's end.
  C10_ALWAYS_INLINE int64_t* list(const Patch patch, int64_t* table) const {
    const Grid grid = *this;  // The table could be any integer's memory, for all a compiler knows.
    for (int64_t n = patch.images.first; n < patch.images.end(); n++) {
      for (int64_t y = patch.rows.first; y < patch.rows.end(); y++) {
        const int64_t start = n * grid.image + (y * grid.steps[0] >> grid.zoom) * grid.row;
        if (grid.zoom) {
          for (int64_t x = patch.columns.first; x < patch.columns.end(); x++)
            *table++ = start + (x * grid.steps[1] >> grid.zoom) * grid.column;
        } else {
          const int64_t along = grid.steps[1] * grid.column;
          _Pragma("GCC unroll 4") for (int64_t x = patch.columns.first; x < patch.columns.end(); x++)* table++ =
              start + x * along;
        }
      }
    }
    return table;
  }

  int64_t image, row, column, zoom;
  std::array<int64_t, 2> steps;  // The batch's rows and columns for each of a patch's.
};

template <typename T>
C10_ALWAYS_INLINE T* bytes_after(T* data, int64_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(data) + bytes);
}

}  // namespace detops
