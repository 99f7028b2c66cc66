// The transforms of whole tiles for winograd.h, in fp32 and with vectors along the channels.
#pragma once

#include <numeric>

#include "layer.h"
#include "weights.h"
#include "winograd_transforms.h"

namespace detops::winograd {

// Planes a power of two apart would all compete for one set of the cache.
inline int64_t staggered(int64_t plane_size) {
  return round_up(plane_size, 1024) + 80;
}

// One vector of filters, into planes of [channel][width].
template <int Side, typename W>
C10_NOINLINE __attribute__((flatten)) void transform_filters(const View<const W, 4>& weight, Interval filters,
                                                             Interval channels, float* planes, int64_t width,
                                                             int64_t pitch) {
  read_filters(weight, filters, channels, [&](int64_t first, int64_t count, const float* rows) {
    for (int64_t c = 0; c < count; c++) {
      float* target = planes + (first + c) * width;
      along_both_axes<3, Side + 2>(
          [](auto in, auto out) { Transforms<Side>::weight(in, out); },
          [&](int y, int x) { return load<float>(rows + (c * 9 + y * 3 + x) * kVector); },
          [&](int y, int x, const V& value) {
            float* place = target + (y * (Side + 2) + x) * pitch;
            Ahead(place, 4 * width, 0).fetch();  // The planes are too many streams for the CPU to foresee.
            value.store(place);
          });
    }
  });
}

// A tile's first output pixel.
struct Corner {
  Corner(const Windows& windows, int64_t side, int64_t tile) {
    const int64_t down = ceil_div(windows.outputs[0], side), across = ceil_div(windows.outputs[1], side);
    n = tile / across / down, y = tile / across % down * side, x = tile % across * side;
  }

  int64_t n, y, x;
};

// Along which axes a tile has at most two of its four outputs, and so can do with `HalfTransforms`.
struct Halves {
  static Halves of(const Windows& windows, int64_t side, int64_t tile) {
    const Corner corner(windows, side, tile);
    return {side == 4 && windows.outputs[0] - corner.y <= 2, side == 4 && windows.outputs[1] - corner.x <= 2};
  }

  bool down = false, across = false;
};

// Calls `use` with the transforms for one axis of a tile.
template <int Side, typename Use>
C10_ALWAYS_INLINE void with_transforms(bool is_half, const Use& use) {
  if constexpr (Side == 4) {
    if (is_half) return use(HalfTransforms{});
  }
  use(Transforms<Side>{});
}

inline int64_t count_tiles(int64_t images, const Windows& windows, int64_t side) {
  return images * ceil_div(windows.outputs[0], side) * ceil_div(windows.outputs[1], side);
}

// One bit for each output of a tile, row by row: whether its window is all zeros. Such a sum has to be exactly zero,
// not the rounding error of its neighbours, or a ReLU would pass a gradient in an image's padding.
template <int Side, typename T>
uint64_t blank_windows(const T* const (&sources)[Side + 2][Side + 2], int64_t channels) {
  uint64_t blank = 0, runs[Side + 2];
  for (int y = 0; y < Side + 2; y++) {
    uint64_t row = 0;
    for (int x = 0; x < Side + 2; x++) {
      int64_t c = 0;
      while (c < channels && load<float>(sources[x][y] + c).zero_mask() == (1 << kVector) - 1) c += kVector;
      row |= uint64_t{c == channels} << x;
    }
    runs[y] = row & row >> 1 & row >> 2;
    if (y >= 2) blank |= (runs[y - 2] & runs[y - 1] & runs[y]) << (y - 2) * Side;
  }
  return blank;
}

// The two passes of a transform meet in a buffer for this many channels, which fits the first-level cache. Each pass
// then streams along the pixels of one row or column, where those of a whole tile would evict each other.
constexpr int64_t kRun = 64;

// Each run of channels goes `run_pitch` behind the last. Returns the tile's `blank_windows`.
template <int Side, typename T>
C10_NOINLINE __attribute__((flatten)) uint64_t read_tile(const Pixels<T>& input, const Windows& windows, int64_t tile,
                                                         Halves halves, const T* zeros, float* planes, int64_t pitch,
                                                         int64_t run_pitch = kRun) {
  constexpr int kSpan = Side + 2;
  const Corner corner(windows, Side, tile);
  const T* sources[kSpan][kSpan];
  for (int y = 0; y < kSpan; y++) {
    for (int x = 0; x < kSpan; x++) {
      const T* source = input.pixel(corner.n, corner.y - windows.pad[0] + y, corner.x - windows.pad[1] + x);
      sources[x][y] = source ? source : zeros;
    }
  }
  const int64_t channels = input.channels;
  alignas(64) float half[kSpan][kSpan][kRun];
  for (int64_t first = 0; first < channels; first += kRun, planes += run_pitch) {
    const int64_t run = std::min(kRun, channels - first);
    with_transforms<Side>(halves.down, [&](auto transforms) {
      for (int x = 0; x < kSpan - 2 * halves.across; x++) {
        for (int64_t c = 0; c < run; c += kVector) {
          transforms.input(
              [&](int y) {
                Ahead(sources[x][y], first + c + Side * channels, 0).fetch();  // For the next tile.
                return load<float>(sources[x][y] + first + c);
              },
              [&](int y, const V& value) { value.store(half[y][x] + c); });
        }
      }
    });
    with_transforms<Side>(halves.across, [&](auto transforms) {
      for (int y = 0; y < kSpan; y++) {
        if (halves.down && !HalfTransforms::has_plane(y)) continue;
        for (int64_t c = 0; c < run; c += kVector) {
          transforms.input([&](int x) { return load<float>(half[y][x] + c); },
                           [&](int x, const V& value) {
                             float* target = planes + (y * kSpan + x) * pitch + c;
                             Ahead(target, 2 * kRun, 0).fetch();
                             value.store(target);
                           });
        }
      }
    });
  }
  return blank_windows<Side>(sources, channels);
}

template <int Side, typename L>
C10_NOINLINE __attribute__((flatten)) void write_tile(const L& layer, int64_t tile, Halves halves, uint64_t blank,
                                                      Interval filters, const float* planes, int64_t pitch) {
  constexpr int kSpan = Side + 2;
  const Corner corner(layer.windows, Side, tile);
  const int64_t rows = std::min<int64_t>(layer.windows.outputs[0] - corner.y, Side);
  const int64_t columns = std::min<int64_t>(layer.windows.outputs[1] - corner.x, Side);
  int64_t in_output[Side * Side], in_residual[Side * Side];
  const Places places{in_output, in_residual};
  layer.epilogue.list({{corner.n, 1}, {corner.y, rows}, {corner.x, columns}}, places);
  alignas(64) float half[Side][kSpan][kRun], whole[Side * Side][kRun];
  for (int64_t first = 0; first < filters.count; first += kRun) {
    const int64_t run = std::min(kRun, filters.count - first);
    layer.epilogue.fetch(places, rows * columns, filters.first + first, run);
    with_transforms<Side>(halves.down, [&](auto transforms) {
      for (int x = 0; x < kSpan; x++) {
        if (halves.across && !HalfTransforms::has_plane(x)) continue;
        for (int64_t f = 0; f < run; f += kVector) {
          transforms.output(
              [&](int y) {
                const float* source = planes + (y * kSpan + x) * pitch + first + f;
                Ahead(source, 2 * kRun, 0).fetch();
                return load<float>(source);
              },
              [&](int y, const V& value) { value.store(half[y][x] + f); });
        }
      }
    });
    // What lies beyond the image's edge is overwritten by the next row.
    for (int64_t y = 0; y < rows; y++) {
      with_transforms<Side>(halves.across, [&](auto transforms) {
        for (int64_t f = 0; f < run; f += kVector) {
          transforms.output([&](int x) { return load<float>(half[y][x] + f); },
                            [&](int x, const V& value) { value.store(whole[y * columns + x] + f); });
        }
      });
      for (int64_t x = 0; blank && x < columns; x++) {
        if (blank >> (y * Side + x) & 1) std::fill_n(whole[y * columns + x], kRun, 0.f);
      }
    }
    layer.epilogue.write(whole[0], kRun, places, rows * columns, filters.first + first, run);
  }
}

// The row of each of some tiles in their planes. Whichever tiles have a plane are side by side.
template <int Side>
class Seating {
 public:
  void seat(const Windows& windows, Interval tiles) {
    const auto kind = [](Halves halves) { return halves.down ? 2 + halves.across : 1 - halves.across; };
    seats_.clear(), starts_ = {};
    for (int64_t i = 0; i < tiles.count; i++) {
      const Halves halves = Halves::of(windows, Side, tiles.first + i);
      seats_.push_back({halves, starts_[kind(halves) + 1]++});
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (Seat& seat : seats_) seat.row += starts_[kind(seat.halves)];
  }

  struct Seat {
    Halves halves;
    int64_t row;
  };
  Seat operator[](int64_t i) const { return seats_[i]; }

  Interval rows_of(int plane) const {
    const bool whole_down = !HalfTransforms::has_plane(plane / (Side + 2));
    const bool whole_across = !HalfTransforms::has_plane(plane % (Side + 2));
    const int64_t first = starts_[whole_across];
    return {first, starts_[whole_down ? 2 : whole_across ? 3 : 4] - first};
  }

 private:
  std::vector<Seat> seats_;
  std::array<int64_t, 5> starts_{};  // Of the tiles that are halved across, whole, halved down, and halved both ways.
};

}  // namespace detops::winograd
