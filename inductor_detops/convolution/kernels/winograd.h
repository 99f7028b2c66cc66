// 3×3 convolution with stride 1 by Winograd's algorithm. A tile of 4×4 outputs takes 36 multiplications instead of 144,
// and one of 7×7 takes 81 instead of 441. The larger tile is exact enough for bf16 only.
//
// A task transforms a block of input tiles, multiplies each plane of tiles × channels with its plane of the
// transformed weight, and transforms the products back. All of that is in fp32, and vectors run along the channels.
//
// Exactness: the result differs from the direct sum by rounding (winograd_transforms.h). A non-finite input spoils
// every output of the tiles that read it, which is more pixels than it would spoil directly.
#pragma once

#include "convolution_parts.h"
#include "winograd_transforms.h"

namespace detops::winograd {

constexpr int64_t kVector = kLanes<float>;

// Planes a power of two apart would all compete for one set of the cache.
inline int64_t staggered(int64_t plane_size) {
  return round_up(plane_size, 1024) + 80;
}

template <int Side, typename Conv>
__attribute__((flatten)) void transform_panel(const Conv& conv, int64_t filter, float* planes, int64_t pitch) {
  constexpr int64_t kPanel = kPanelWidth<float>, kSpan = Side + 2;
  conv.for_each_channel(filter, [&](int64_t channel, const float* taps) {
    for (int64_t f = 0; f < kPanel; f += kVector) {
      along_both_axes<3, kSpan>(
          [](auto in, auto out) { Transforms<Side>::weight(in, out); },
          [&](int y, int x) { return load<float>(taps + (y * 3 + x) * kPanel + f); },
          [&](int y, int x, const V& value) { value.store(planes + (y * kSpan + x) * pitch + channel * kPanel + f); });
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

// Returns the tile's `blank_windows`.
template <int Side, typename T>
__attribute__((flatten)) uint64_t read_tile(const Pixels<T>& input, const Windows& windows, int64_t tile,
                                            const T* zeros, float* planes, int64_t pitch) {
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
  for (int64_t first = 0; first < channels; first += kRun) {
    const int64_t run = std::min(kRun, channels - first);
    for (int x = 0; x < kSpan; x++) {
      for (int64_t c = 0; c < run; c += kVector) {
        Transforms<Side>::input(
            [&](int y) {
              Ahead(sources[x][y], first + c + Side * channels, 0).fetch();  // For the next tile.
              return load<float>(sources[x][y] + first + c);
            },
            [&](int y, const V& value) { value.store(half[y][x] + c); });
      }
    }
    for (int y = 0; y < kSpan; y++) {
      for (int64_t c = 0; c < run; c += kVector) {
        Transforms<Side>::input([&](int x) { return load<float>(half[y][x] + c); },
                                [&](int x, const V& value) {
                                  float* target = planes + (y * kSpan + x) * pitch + first + c;
                                  Ahead(target, 2 * kRun, 0).fetch();
                                  value.store(target);
                                });
      }
    }
  }
  return blank_windows<Side>(sources, channels);
}

template <int Side, typename Conv>
__attribute__((flatten)) void write_tile(const Conv& conv, int64_t tile, uint64_t blank, Blocks::Block block,
                                         const float* planes, int64_t pitch) {
  constexpr int kSpan = Side + 2;
  const Corner corner(conv.windows, Side, tile);
  const int64_t height = conv.windows.outputs[0], width = conv.windows.outputs[1];
  const int64_t first_pixel = (corner.n * height + corner.y) * width + corner.x;
  const int64_t rows = std::min<int64_t>(height - corner.y, Side);
  const int64_t columns = std::min<int64_t>(width - corner.x, Side);
  alignas(64) float half[Side][kSpan][kRun], whole[Side][kRun];
  for (int64_t first = 0; first < block.filters; first += kRun) {
    const int64_t run = std::min(kRun, block.filters - first);
    for (int x = 0; x < kSpan; x++) {
      for (int64_t f = 0; f < run; f += kVector) {
        Transforms<Side>::output(
            [&](int y) {
              const float* source = planes + (y * kSpan + x) * pitch + first + f;
              Ahead(source, 2 * kRun, 0).fetch();
              return load<float>(source);
            },
            [&](int y, const V& value) { value.store(half[y][x] + f); });
      }
    }
    for (int64_t y = 0; y < rows; y++) {
      for (int64_t f = 0; f < run; f += kVector) {
        Transforms<Side>::output([&](int x) { return load<float>(half[y][x] + f); },
                                 [&](int x, const V& value) { value.store(whole[x] + f); });
      }
      for (int64_t x = 0; x < columns; x++) {
        if (blank >> (y * Side + x) & 1) std::fill_n(whole[x], kRun, 0.f);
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
         input.channels % kVector == 0 && count_tiles(input.images, windows, 4) >= 32 && windows.outputs[0] >= 4 &&
         windows.outputs[1] >= 4;
}

inline bool large_tiles_pay_off(int64_t images, const Windows& windows) {
  constexpr int64_t kWeightInTiles = 60;
  const auto cost = [&](int64_t side) {
    return (side + 2) * (side + 2) * (count_tiles(images, windows, side) + kWeightInTiles);
  };
  return cost(7) < cost(4);
}

template <int Side, typename T, typename... Others>
void convolve(const Convolution<T, Others...>& conv) {
  constexpr int64_t kPanel = kPanelWidth<float>, kPlanes = Transforms<Side>::kPlanes, kMostTiles = 72;
  const int64_t channels = conv.channels, weight_pitch = staggered(packed_size<float>(channels, conv.filters));
  const Scratch<float> weight(kPlanes * weight_pitch);
  parallel_for(ceil_div(conv.filters, kPanel), [&](int64_t panel) {
    transform_panel<Side>(conv, panel * kPanel, weight.get() + panel * kPanel * channels, weight_pitch);
  });

  const Blocks blocks(count_tiles(conv.input.images, conv.windows, Side), conv.filters, kMostTiles);
  const int64_t in_row = channels + 16, out_row = blocks.filters_each + 16;
  const int64_t pitch = staggered(blocks.rows_each * std::max(in_row, out_row));
  const std::vector<T> zeros(channels, T(0));
  parallel_for(
      blocks.count, [&] { return Scratch<float>((kPlanes + 1) * pitch); },
      [&](const Scratch<float>& memory, int64_t task) {
        const Blocks::Block block = blocks[task];
        // A plane of products takes the place of the inputs before its own, which are spent and still in cache.
        float *products = memory.get(), *inputs = products + pitch;
        std::vector<uint64_t> blank(block.rows);
        for (int64_t i = 0; i < block.rows; i++) {
          blank[i] = read_tile<Side>(conv.input, conv.windows, block.row + i, zeros.data(), inputs + i * in_row, pitch);
        }
        for (int64_t plane = 0; plane < kPlanes; plane++) {
          gemm<float>({inputs + plane * pitch, in_row, 1},
                      weight.get() + plane * weight_pitch + block.filter * channels, products + plane * pitch, out_row,
                      block.rows, round_up(block.filters, kVector), channels, false,
                      {Ahead(inputs, (plane + 1) * pitch, block.rows * in_row)});
        }
        for (int64_t i = 0; i < block.rows; i++)
          write_tile<Side>(conv, block.row + i, blank[i], block, products + i * out_row, pitch);
      });
}

}  // namespace detops::winograd
