// 3×3 convolution with stride 1 by Winograd's F(4×4, 3×3): 36 multiplications for a tile of 16 outputs instead of 144.
//
// A task transforms a block of 6×6 input tiles, multiplies each of the 36 planes of tiles × channels with its plane of
// the transformed weight, and transforms the products back. Vectors run along the channels throughout.
//
// Exactness: the result differs from the direct sum by rounding. The interpolation points 0, ±5/8, ±3/2 and infinity
// keep that a few times the direct sum's own error; the textbook ±1, ±2 are several times worse. A non-finite input
// spoils every output of the tiles that read it, which is up to three pixels more than it would spoil directly.
#ifndef DETOPS_WINOGRAD_H
#define DETOPS_WINOGRAD_H

#include "convolution_parts.h"

namespace detops::winograd {

using V = Vec<float>;
using at::vec::fmadd;
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
constexpr float kNormA = 1 / (2 * kAA * (kAA - kBB)), kNormB = 1 / (2 * kBB * (kBB - kAA));
constexpr int64_t kPlanes = 36, kVector = kLanes<float>;

// Each transform is one-dimensional: it calls `in(i)` for its inputs and `out(i, value)` with its results.
template <typename In, typename Out>
C10_ALWAYS_INLINE void transform_input(const In& in, const Out& out) {
  const V d0 = in(0), d1 = in(1), d2 = in(2), d3 = in(3), d4 = in(4), d5 = in(5);
  const V even_a = fmadd(V(-kBB), d2, d4), odd_a = fmadd(V(-kBB), d1, d3);
  const V even_b = fmadd(V(-kAA), d2, d4), odd_b = fmadd(V(-kAA), d1, d3);
  out(0, fmadd(V(-kAA), fmadd(V(-kBB), d0, d2), even_a));
  out(1, fmadd(V(kA), odd_a, even_a));
  out(2, fmadd(V(-kA), odd_a, even_a));
  out(3, fmadd(V(kB), odd_b, even_b));
  out(4, fmadd(V(-kB), odd_b, even_b));
  out(5, fmadd(V(-kAA), odd_a, fmadd(V(-kBB), d3, d5)));
}

template <typename In, typename Out>
C10_ALWAYS_INLINE void transform_weight(const In& in, const Out& out) {
  const V g0 = in(0), g1 = in(1), g2 = in(2), even_a = fmadd(V(kAA), g2, g0), even_b = fmadd(V(kBB), g2, g0);
  out(0, g0 * V(1 / (kAA * kBB)));
  out(1, fmadd(V(kA), g1, even_a) * V(kNormA));
  out(2, fmadd(V(-kA), g1, even_a) * V(kNormA));
  out(3, fmadd(V(kB), g1, even_b) * V(kNormB));
  out(4, fmadd(V(-kB), g1, even_b) * V(kNormB));
  out(5, g2);
}

template <typename In, typename Out>
C10_ALWAYS_INLINE void transform_output(const In& in, const Out& out) {
  const V sum_a = in(1) + in(2), difference_a = in(1) - in(2), sum_b = in(3) + in(4), difference_b = in(3) - in(4);
  out(0, in(0) + sum_a + sum_b);
  out(1, fmadd(V(kA), difference_a, V(kB) * difference_b));
  out(2, fmadd(V(kAA), sum_a, V(kBB) * sum_b));
  out(3, fmadd(V(kAA * kA), difference_a, fmadd(V(kBB * kB), difference_b, in(5))));
}

// Applies a transform from `Inputs` to `Outputs` values down the columns of a square, then along its rows.
template <int Inputs, int Outputs, typename Transform, typename In, typename Out>
C10_ALWAYS_INLINE void along_both_axes(const Transform& transform, const In& in, const Out& out) {
  V half[Outputs][Inputs];
  for (int x = 0; x < Inputs; x++) {
    transform([&](int y) { return in(y, x); }, [&](int y, const V& value) { half[y][x] = value; });
  }
  for (int y = 0; y < Outputs; y++) {
    transform([&](int x) { return half[y][x]; }, [&](int x, const V& value) { out(y, x, value); });
  }
}

// Planes a power of two apart would all compete for one set of the cache.
inline int64_t staggered(int64_t plane_size) {
  return round_up(plane_size, 1024) + 80;
}

template <typename Conv>
__attribute__((flatten)) void transform_panel(const Conv& conv, int64_t filter, float* taps, float* planes,
                                              int64_t pitch) {
  const int64_t size = conv.channels * kPanelWidth<float>;
  for (int tap = 0; tap < 9; tap++) conv.pack_tap(filter, tap / 3, tap % 3, taps + tap * staggered(size));
  for (int64_t i = 0; i < size; i += kVector) {
    along_both_axes<3, 6>([](auto in, auto out) { transform_weight(in, out); },
                          [&](int y, int x) { return load<float>(taps + (y * 3 + x) * staggered(size) + i); },
                          [&](int y, int x, const V& value) { value.store(planes + (y * 6 + x) * pitch + i); });
  }
}

// A tile's first output pixel.
struct Corner {
  Corner(const Windows& windows, int64_t tile) {
    const int64_t down = ceil_div(windows.outputs[0], 4), across = ceil_div(windows.outputs[1], 4);
    n = tile / across / down, y = tile / across % down * 4, x = tile % across * 4;
  }

  int64_t n, y, x;
};

inline int64_t count_tiles(int64_t images, const Windows& windows) {
  return images * ceil_div(windows.outputs[0], 4) * ceil_div(windows.outputs[1], 4);
}

// The two passes of a transform meet in a buffer for this many channels, which fits the first-level cache. Each pass
// then streams along six rows at a time, where a whole tile would be 36 that evict each other.
constexpr int64_t kRun = 64;

template <typename T>
__attribute__((flatten)) void read_tile(const Pixels<T>& input, const Windows& windows, int64_t tile, const T* zeros,
                                        float* planes, int64_t pitch) {
  const Corner corner(windows, tile);
  const T* sources[6][6];
  for (int i = 0; i < kPlanes; i++) {
    const T* source = input.pixel(corner.n, corner.y - windows.pad[0] + i / 6, corner.x - windows.pad[1] + i % 6);
    sources[i % 6][i / 6] = source ? source : zeros;
  }
  const int64_t channels = input.channels;
  alignas(64) float half[6][6][kRun];
  for (int64_t first = 0; first < channels; first += kRun) {
    const int64_t run = std::min(kRun, channels - first);
    for (int x = 0; x < 6; x++) {
      for (int64_t c = 0; c < run; c += kVector) {
        transform_input(
            [&](int y) {
              Ahead(sources[x][y], first + c + 4 * channels, 0).fetch();  // For the next tile.
              return load<float>(sources[x][y] + first + c);
            },
            [&](int y, const V& value) { value.store(half[y][x] + c); });
      }
    }
    for (int y = 0; y < 6; y++) {
      for (int64_t c = 0; c < run; c += kVector) {
        transform_input([&](int x) { return load<float>(half[y][x] + c); },
                        [&](int x, const V& value) {
                          float* target = planes + (y * 6 + x) * pitch + first + c;
                          Ahead(target, 2 * kRun, 0).fetch();
                          value.store(target);
                        });
      }
    }
  }
}

template <typename Conv>
__attribute__((flatten)) void write_tile(const Conv& conv, int64_t tile, Blocks::Block block, const float* planes,
                                         int64_t pitch) {
  const Corner corner(conv.windows, tile);
  const int64_t height = conv.windows.outputs[0], width = conv.windows.outputs[1];
  const int64_t first_pixel = (corner.n * height + corner.y) * width + corner.x;
  const int64_t rows = std::min<int64_t>(height - corner.y, 4);
  const int64_t columns = std::min<int64_t>(width - corner.x, 4);
  alignas(64) float half[4][6][kRun], whole[4][kRun];
  for (int64_t first = 0; first < block.filters; first += kRun) {
    const int64_t run = std::min(kRun, block.filters - first);
    for (int x = 0; x < 6; x++) {
      for (int64_t f = 0; f < run; f += kVector) {
        transform_output(
            [&](int y) {
              const float* source = planes + (y * 6 + x) * pitch + first + f;
              Ahead(source, 2 * kRun, 0).fetch();
              return load<float>(source);
            },
            [&](int y, const V& value) { value.store(half[y][x] + f); });
      }
    }
    for (int64_t y = 0; y < rows; y++) {
      for (int64_t f = 0; f < run; f += kVector) {
        transform_output([&](int x) { return load<float>(half[y][x] + f); },
                         [&](int x, const V& value) { value.store(whole[x] + f); });
      }
      for (int64_t x = 0; x < columns; x++) {
        conv.epilogue.write(whole[x], first_pixel + y * width + x, block.filter + first, run);
      }
    }
  }
}

// Transforming the weight takes as long as multiplying a few dozen tiles with it, and transforming the tiles as long as
// multiplying them with a few dozen channels.
template <typename T>
bool pays_off(const Pixels<T>& input, const Windows& windows, int64_t filters) {
  return windows.size == Pair{3, 3} && windows.stride == Pair{1, 1} && input.channels >= 64 && filters >= 32 &&
         input.channels % kVector == 0 && count_tiles(input.images, windows) >= 32 && windows.outputs[0] >= 4 &&
         windows.outputs[1] >= 4;
}

template <typename T, typename... Others>
void convolve(const Convolution<T, Others...>& conv) {
  constexpr int64_t kPanel = kPanelWidth<float>, kMostTiles = 72;
  const int64_t channels = conv.channels, weight_pitch = staggered(packed_size<float>(channels, conv.filters));
  const Scratch<float> weight(kPlanes * weight_pitch);
  parallel_for(
      ceil_div(conv.filters, kPanel), [&] { return Scratch<float>(9 * staggered(channels * kPanel)); },
      [&](const Scratch<float>& taps, int64_t panel) {
        transform_panel(conv, panel * kPanel, taps.get(), weight.get() + panel * kPanel * channels, weight_pitch);
      });

  const Blocks blocks(count_tiles(conv.input.images, conv.windows), conv.filters, kMostTiles);
  const int64_t in_row = channels + 16, out_row = blocks.filters_each + 16;
  const int64_t in_pitch = staggered(blocks.rows_each * in_row), out_pitch = staggered(blocks.rows_each * out_row);
  const std::vector<T> zeros(channels, T(0));
  parallel_for(
      blocks.count, [&] { return Scratch<float>(kPlanes * (in_pitch + out_pitch)); },
      [&](const Scratch<float>& memory, int64_t task) {
        const Blocks::Block block = blocks[task];
        float *inputs = memory.get(), *products = inputs + kPlanes * in_pitch;
        for (int64_t i = 0; i < block.rows; i++) {
          read_tile(conv.input, conv.windows, block.row + i, zeros.data(), inputs + i * in_row, in_pitch);
        }
        for (int64_t plane = 0; plane < kPlanes; plane++) {
          gemm<float>({inputs + plane * in_pitch, in_row, 1},
                      weight.get() + plane * weight_pitch + block.filter * channels, products + plane * out_pitch,
                      out_row, block.rows, round_up(block.filters, kPanel), channels, false,
                      {Ahead(inputs, (plane + 1) * in_pitch, block.rows * in_row),
                       Ahead(products, (plane + 1) * out_pitch, block.rows * out_row)});
        }
        for (int64_t i = 0; i < block.rows; i++)
          write_tile(conv, block.row + i, block, products + i * out_row, out_pitch);
      });
}

}  // namespace detops::winograd

#endif  // DETOPS_WINOGRAD_H
