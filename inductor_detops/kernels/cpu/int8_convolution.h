// A dense convolution of bytes with a packed int8 weight, and its epilogue, on channels-last tensors.
//
// One row of a pixel's window is a run of bytes in the input, and is read where it lies. Only a run that reaches into
// the padding, or is dilated, is copied. The sums of 6 pixels by up to 64 filters stay in registers over the whole
// window while a panel of the weight streams past. ops/int8.py gives the weight's layout.
//
// Exactness: the sums are integers, and the epilogue rounds after each step as the decomposition does. So the result
// has the same bits for any instruction set and number of threads.
#pragma once

#include "int8_vectors.h"

namespace detops::int8 {

using Pair = std::array<int64_t, 2>;

constexpr int kTilePixels = 6, kPanelFilters = 64, kTileVectors = kWidth == 16 ? 4 : 2;
constexpr int kTileFilters = kTileVectors * kWidth;
constexpr int64_t kPixelsAhead = 2 * kTilePixels, kMostAhead = 1024, kWeightAhead = 1024;
using Tile = Ints[kTilePixels][kTileVectors];

// `runs` is [pixel][row of the window], and each is `quads` times four bytes long.
template <int Vectors>
__attribute__((noinline)) void multiply(const uint8_t* const* runs, int64_t rows, int64_t quads, const int8_t* weight,
                                        Tile& tile) {
  Ints sums[kTilePixels][Vectors] = {};
  for (int64_t row = 0; row < rows; row++) {
    const uint8_t* run[kTilePixels];
    _Pragma("GCC unroll 6") for (int i = 0; i < kTilePixels; i++) run[i] = runs[i * rows + row];
    for (int64_t k = 0; k < 4 * quads; k += 4, weight += 4 * kPanelFilters) {
      Ints weights[Vectors];
      _Pragma("GCC unroll 4") for (int v = 0; v < Vectors; v++) {
        weights[v] = read<Ints>(weight + v * sizeof(Ints));
        if (v * sizeof(Ints) % kCacheLine == 0) __builtin_prefetch(weight + kWeightAhead + v * sizeof(Ints));
      }
      _Pragma("GCC unroll 6") for (int i = 0; i < kTilePixels; i++) {
        const Ints inputs = Ints{} + read<int32_t>(run[i] + k);
        _Pragma("GCC unroll 4") for (int v = 0; v < Vectors; v++) add_products(sums[i][v], inputs, weights[v]);
      }
    }
  }
  _Pragma("GCC unroll 6") for (int i = 0; i < kTilePixels; i++) {
    _Pragma("GCC unroll 4") for (int v = 0; v < Vectors; v++) tile[i][v] = sums[i][v];
  }
}

template <int Most = kTileVectors, typename... Args>
void multiply_filters(int64_t filters, Args&&... args) {
  if constexpr (Most > 1) {
    if (filters <= (Most - 1) * kWidth) return multiply_filters<Most - 1>(filters, args...);
  }
  multiply<Most>(args...);
}

// Where the rows of each output pixel's window are.
struct Windows {
  Pixels input;
  Pair size, stride, padding, dilation, outputs;
  uint8_t pad_value;
  const int64_t run_bytes = round_up(size[1] * input.channels, 4);  // The weight has zeros for what is added.
  const int64_t fresh_bytes = std::min(std::min(size[1], stride[1]) * input.channels, kMostAhead);
  const std::vector<uint8_t> blank = std::vector<uint8_t>(run_bytes, pad_value);

  // For `count` pixels from `first`, which is counted across the batch. `spare` has room for a copy of every run.
  void find(int64_t first, int64_t count, const uint8_t** runs, uint8_t* spare) const {
    int64_t n = first / outputs[1] / outputs[0], y = first / outputs[1] % outputs[0], x = first % outputs[1];
    for (int64_t i = 0; i < count; i++) {
      const int64_t top = y * stride[0] - padding[0], left = x * stride[1] - padding[1];
      const bool is_whole = left >= 0 && left + size[1] <= input.width && dilation[1] == 1;
      for (int64_t row = top; row < top + size[0] * dilation[0]; row += dilation[0]) {
        if (row < 0 || row >= input.height) {
          *runs++ = blank.data();
        } else if (is_whole && input.end() - input.at(n, row, left) >= run_bytes) {
          *runs++ = input.at(n, row, left);
        } else {
          copy_run(n, row, left, spare);
          *runs++ = spare, spare += run_bytes;
        }
      }
      // Only the end of the last run is new to the cache. That of a later pixel is asked for now.
      const uintptr_t later = reinterpret_cast<uintptr_t>(runs[-1]) + kPixelsAhead * stride[1] * input.channels;
      for (int64_t at = run_bytes - 1; at >= run_bytes - fresh_bytes; at -= kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(later + at));
      }
      if (++x == outputs[1]) x = 0, y++;
      if (y == outputs[0]) y = 0, n++;
    }
    std::fill_n(runs, (round_up(count, kTilePixels) - count) * size[0], blank.data());
  }

  void copy_run(int64_t n, int64_t row, int64_t left, uint8_t* target) const {
    std::memset(target, pad_value, run_bytes);
    for (int64_t i = 0, x = left; i < size[1]; i++, x += dilation[1], target += input.channels) {
      if (x >= 0 && x < input.width) std::memcpy(target, input.at(n, row, x), input.channels);
    }
  }
};

// clamp(sums * scale + shift + residual * residual_scale, low, high)
template <typename O>
struct Epilogue {
  int64_t filters;
  const float *scale, *shift;
  const uint8_t* residual;  // Or null.
  float residual_scale, low, high;
  O* output;

  // Asks for the memory of a tile, which then arrives while its sums are computed.
  DETOPS_INLINE void fetch(int64_t pixel, int64_t pixels, int64_t filter) const {
    for (int64_t at = pixel * filters + filter; pixels--; at += filters) {
      if (residual) __builtin_prefetch(residual + at);
      __builtin_prefetch(output + at, 1);
    }
  }

  __attribute__((noinline)) void finish(const Tile& tile, int64_t pixel, int64_t pixels, int64_t filter) const {
    const Epilogue own = *this;  // A store of bytes could change `this`, for all that the compiler knows.
    for (int v = 0; v < kTileVectors && filter < own.filters; v++, filter += kWidth) {
      const auto lanes = [&](int64_t count) __attribute__((always_inline)) {
        const Floats factor = read<Floats>(own.scale + filter, count), term = read<Floats>(own.shift + filter, count);
        for (int64_t i = 0, at = pixel * own.filters + filter; i < pixels; i++, at += own.filters) {
          Floats value = __builtin_convertvector(tile[i][v], Floats) * factor + term;
          if (own.residual) value += widen(read<Bytes>(own.residual + at, count)) * own.residual_scale;
          write(clamp(value, own.low, own.high), own.output + at, count);
        }
      };
      filter + kWidth <= own.filters ? lanes(kWidth) : lanes(own.filters - filter);
    }
  }
};

template <typename O>
void convolve(const Windows& windows, View<const int8_t, 5> weight, const Epilogue<O>& epilogue) {
  // A task is a block of pixels by a group of panels. The group stays in the second-level cache from task to task.
  constexpr int64_t kGroupBytes = 320 << 10, kMostPixels = 96, kTasksEach = 4;
  const int64_t pixels = windows.input.images * windows.outputs[0] * windows.outputs[1];
  const int64_t panels = weight.size[0], rows = weight.size[1], quads = weight.size[2];
  const int64_t panel_bytes = rows * quads * 4 * kPanelFilters, wanted = kTasksEach * omp_get_max_threads();
  const int64_t fewest = std::max(ceil_div(panels * panel_bytes, kGroupBytes), wanted / ceil_div(pixels, kMostPixels));
  const int64_t group = ceil_div(panels, fewest), groups = ceil_div(panels, group);
  const int64_t block = round_up(std::min(ceil_div(pixels * groups, wanted), kMostPixels), kTilePixels);
  const int64_t blocks = ceil_div(pixels, block);

  struct Memory {
    Scratch<const uint8_t*> runs;
    Scratch<uint8_t> spare;
    Scratch<int8_t> panels;
    const int8_t* source = nullptr;  // Of the panels.
  };
  // A package's constants do not start on a cache line, and a vector that straddles two takes twice as long to load.
  const bool copies = reinterpret_cast<uintptr_t>(weight.data) % kCacheLine;
  const int64_t most_runs = kTilePixels * rows;
  parallel_for(
      blocks * groups,
      [&] {
        return Memory{Scratch<const uint8_t*>(most_runs), Scratch<uint8_t>(most_runs * windows.run_bytes),
                      Scratch<int8_t>(copies * group * panel_bytes)};
      },
      [&](Memory& memory, int64_t task) {
        const int64_t first_filter = task / blocks * group * kPanelFilters, first_pixel = task % blocks * block;
        const int64_t last_filter = std::min(first_filter + group * kPanelFilters, epilogue.filters);
        const int8_t* source = weight.data + first_filter / kPanelFilters * panel_bytes;
        if (copies && memory.source != source) {
          std::memcpy(memory.panels.get(), source, ceil_div(last_filter - first_filter, kPanelFilters) * panel_bytes);
          memory.source = source;
        }
        const int8_t* own = copies ? memory.panels.get() : source;
        for (int64_t pixel = first_pixel; pixel < std::min(first_pixel + block, pixels); pixel += kTilePixels) {
          const int64_t count = std::min<int64_t>(kTilePixels, pixels - pixel);
          windows.find(pixel, count, memory.runs.get(), memory.spare.get());
          for (int64_t filter = first_filter; filter < last_filter; filter += kTileFilters) {
            const int8_t* panel =
                own + (filter - first_filter) / kPanelFilters * panel_bytes + filter % kPanelFilters * 4;
            Tile tile;
            epilogue.fetch(pixel, count, filter);
            multiply_filters(last_filter - filter, memory.runs.get(), rows, quads, panel, tile);
            epilogue.finish(tile, pixel, count, filter);
          }
        }
      });
}

}  // namespace detops::int8

namespace detops {

template <typename Residual, typename O>
void int8_convolution(View<const uint8_t, 4> input, View<const int8_t, 5> weight, View<const float, 1> scale,
                      View<const float, 1> shift, Residual residual, double residual_scale, int8::Pair window,
                      int8::Pair stride, int8::Pair padding, int8::Pair dilation, int64_t pad_value, double low,
                      double high, O, View<O, 4> output) {
  if (output.numel() == 0) return;
  prefer_huge_pages(output);
  const int8::Pair outputs{output.size[2], output.size[3]};
  const int8::Windows windows{int8::Pixels(input), window, stride, padding, dilation, outputs, uint8_t(pad_value)};
  const auto run = [&](const uint8_t* added) {
    const float factor = residual_scale, lowest = low, highest = high;
    int8::convolve<O>(windows, weight,
                      {output.size[1], scale.data, shift.data, added, factor, lowest, highest, output.data});
  };
  if constexpr (is_present<Residual>) {
    run(int8::Pixels(residual).at(0, 0, 0));
  } else {
    run(nullptr);
  }
}

}  // namespace detops
