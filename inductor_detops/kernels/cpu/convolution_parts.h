// What the direct and the Winograd convolution share: their operands, their epilogue and their split into tasks.
#ifndef DETOPS_CONVOLUTION_PARTS_H
#define DETOPS_CONVOLUTION_PARTS_H

#include "gemm.h"

namespace detops {

// output = clamp(convolution(input, weight) * scale + shift + residual). The input, the residual and the output are
// dense channels-last. A `scale`, `shift` or `residual` with no elements is left out.
template <typename T, typename W, typename R, typename O>
struct Convolution {
  View<const T, 4> input;
  View<const W, 4> weight;
  View<const float, 1> scale, shift;
  View<const R, 4> residual;
  bool relu;
  View<O, 4> output;
  const int64_t channels = input.size[1], height = input.size[2], width = input.size[3];
  const int64_t filters = output.size[1], out_height = output.size[2], out_width = output.size[3];

  // The channels of one input pixel, or null in the padding.
  const T* pixel(int64_t n, int64_t y, int64_t x) const {
    return y >= 0 && y < height && x >= 0 && x < width ? input.data + ((n * height + y) * width + x) * channels
                                                       : nullptr;
  }

  // Packs one tap of the weight for the panel of filters that starts at `filter`, as `channels` rows.
  void pack_tap(int64_t filter, int64_t y, int64_t x, float* rows) const {
    const Matrix<const W> tap{weight.at(filter, 0, y, x), weight.stride[1], weight.stride[0]};
    pack_panels(tap, channels, std::min(kPanelWidth<float>, filters - filter), rows);
  }

  // Finishes one vector of filters of one output pixel, counted across the batch.
  C10_ALWAYS_INLINE void write(Vec<float> sums, int64_t out_pixel, int64_t filter) const {
    const int64_t count = filters - filter, at = out_pixel * filters + filter;
    if (scale.size[0]) sums = sums * load<float>(scale.data + filter, count);
    if (shift.size[0]) sums = sums + load<float>(shift.data + filter, count);
    if (residual.size[0]) sums = sums + load<float>(residual.data + at, count);
    // Keeps a NaN, as relu does.
    if (relu) sums = Vec<float>::blendv(sums, Vec<float>(0), sums < Vec<float>(0));
    store(sums, output.data + at, count);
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

#endif  // DETOPS_CONVOLUTION_PARTS_H
