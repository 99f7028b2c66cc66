// What the direct and the Winograd convolution share: their operands, their epilogue and their split into tasks.
#pragma once

#include "operands.h"

namespace detops {

// Finishes sums of products: relu(sums * scale + shift + residual), written to the output.
template <typename R, typename O>
class Epilogue {
 public:
  // The residual and the output are dense channels-last, and may be the same memory. A scale, shift or residual with
  // no elements is left out.
  Epilogue(View<const float, 1> scale, View<const float, 1> shift, View<const R, 4> residual, bool relu,
           View<O, 4> output)
      : filters_(output.size[1]),
        scale_(filters_ + kLanes<float>, 1),
        shift_(filters_ + kLanes<float>, 0),
        residual_(residual.size[0] ? residual.data : nullptr),
        floor_(relu ? 0 : -std::numeric_limits<float>::infinity()),
        output_(output.data) {
    std::copy_n(scale.data, scale.size[0], scale_.begin());
    std::copy_n(shift.data, shift.size[0], shift_.begin());
  }

  // Writes `count` filters of one pixel, which is counted across the batch. `sums` holds whole vectors.
  C10_ALWAYS_INLINE void write(const float* sums, int64_t pixel, int64_t filter, int64_t count) const {
    const float *scale = scale_.data() + filter, *shift = shift_.data() + filter;
    const R* residual = residual_ ? residual_ + pixel * filters_ + filter : nullptr;
    O* output = output_ + pixel * filters_ + filter;
    const Vec<float> floor(floor_);
    const auto finish = [&](int64_t f, auto... lanes) __attribute__((always_inline)) {
      Vec<float> value = at::vec::fmadd(load<float>(sums + f), load<float>(scale + f), load<float>(shift + f));
      if (residual) value = value + load<float>(residual + f, lanes...);
      Operands<O>::write(at::vec::clamp_min(value, floor), output + f, lanes...);  // Keeps a NaN, as relu does.
    };
    int64_t f = 0;
    for (; f + kLanes<float> <= count; f += kLanes<float>) finish(f);
    if (f < count) finish(f, count - f);
  }

  Ahead output_of(int64_t pixel, int64_t pixels) const { return {output_, pixel * filters_, pixels * filters_}; }

  Ahead residual_of(int64_t pixel, int64_t pixels) const {
    return residual_ ? Ahead(residual_, pixel * filters_, pixels * filters_) : Ahead();
  }

 private:
  int64_t filters_;
  std::vector<float> scale_, shift_;
  const R* residual_;
  float floor_;
  O* output_;
};

using Pair = std::array<int64_t, 2>;

// A dense channels-last batch.
template <typename T>
struct Pixels {
  explicit Pixels(View<const T, 4> batch)
      : data(batch.data), images(batch.size[0]), channels(batch.size[1]), height(batch.size[2]), width(batch.size[3]) {}

  // The channels of one pixel, or null in the padding.
  const T* pixel(int64_t n, int64_t y, int64_t x) const {
    return y >= 0 && y < height && x >= 0 && x < width ? data + ((n * height + y) * width + x) * channels : nullptr;
  }

  const T* data;
  int64_t images, channels, height, width;
};

// Where the window of each output pixel lies in the input.
struct Windows {
  Pair size, stride, pad, outputs;

  // Copies the window of an output pixel, which is counted across the batch, as [y][x][channel].
  template <typename T, typename A>
  void gather(const Pixels<T>& input, int64_t out_pixel, A* window) const {
    const int64_t row = out_pixel / outputs[1], n = row / outputs[0], channels = input.channels;
    const int64_t top = row % outputs[0] * stride[0] - pad[0], left = out_pixel % outputs[1] * stride[1] - pad[1];
    const int64_t begin = std::clamp<int64_t>(-left, 0, size[1]), end = std::clamp(input.width - left, begin, size[1]);
    for (int64_t y = top; y < top + size[0]; y++, window += size[1] * channels) {
      const T* source = end > begin ? input.pixel(n, y, left + begin) : nullptr;
      if (!source || end - begin < size[1]) std::fill_n(window, size[1] * channels, A(0));
      if (source) Operands<A>::copy(source, (end - begin) * channels, window + begin * channels);
    }
  }

  int64_t taps() const { return size[0] * size[1]; }
  int64_t per_image() const { return outputs[0] * outputs[1]; }
  bool is_pointwise() const { return size == Pair{1, 1} && stride == Pair{1, 1} && pad == Pair{0, 0}; }
};

template <typename T, typename W, typename R, typename O>
struct Convolution {
  Pixels<T> input;
  View<const W, 4> weight;
  Windows windows;
  Epilogue<R, O> epilogue;
  const int64_t channels = input.channels, filters = weight.size[0];

  // Calls `visit(channel, taps)` with the weight of the panel of filters that starts at `filter`, as [y][x][filter].
  template <typename Visit>
  void for_each_channel(int64_t filter, const Visit& visit) const {
    constexpr int64_t kPanel = kPanelWidth<float>;
    const int64_t taps = windows.taps(), width = windows.size[1], columns = std::min(kPanel, filters - filter);
    const int64_t at_once = taps > 1 ? 16 : 128;
    const bool is_contiguous = weight.stride[1] == taps && weight.stride[2] == width && weight.stride[3] == 1;
    std::vector<float> rows(at_once * taps * kPanel);
    for (int64_t first = 0; first < channels; first += at_once) {
      const int64_t count = std::min(at_once, channels - first);
      if (is_contiguous) {
        copy_matrix(Matrix{weight.at(filter, first), 1, weight.stride[0]}, Matrix{rows.data(), kPanel, 1}, count * taps,
                    columns);
      }
      for (int64_t tap = 0; tap < taps && !is_contiguous; tap++) {
        copy_matrix(Matrix{weight.at(filter, first, tap / width, tap % width), weight.stride[1], weight.stride[0]},
                    Matrix{rows.data() + tap * kPanel, taps * kPanel, 1}, count, columns);
      }
      for (int64_t c = 0; c < count; c++) visit(first + c, rows.data() + c * taps * kPanel);
    }
  }
};

// Splits a product of `rows` by `filters` into blocks: as large as the cache allows, and enough for every thread.
struct Blocks {
  Blocks(int64_t rows, int64_t filters, int64_t most_rows) : total_rows(rows), total_filters(filters) {
    const int64_t threads = omp_get_max_threads(), wanted = ceil_div(rows, most_rows);
    rows_each = round_up(ceil_div(rows, wanted < threads ? wanted : round_up(wanted, threads)), kBlockRows);
    row_blocks = ceil_div(rows, rows_each);
    filters_each = round_up(ceil_div(filters, ceil_div(threads, row_blocks)), kPanelWidth<float>);
    count = row_blocks * ceil_div(filters, filters_each);
  }

  struct Block {
    int64_t row, rows, filter, filters;
  };

  Block operator[](int64_t task) const {
    const int64_t row = task % row_blocks * rows_each, filter = task / row_blocks * filters_each;
    return {row, std::min(rows_each, total_rows - row), filter, std::min(filters_each, total_filters - filter)};
  }

  int64_t total_rows, total_filters, rows_each, row_blocks, filters_each, count;
};

}  // namespace detops
