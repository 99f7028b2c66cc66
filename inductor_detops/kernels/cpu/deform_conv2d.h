// Deformable convolution, v1 and v2: bilinear sampling into a tile of columns, then a matrix product on that tile.
//
// The input is channels-last, so one sample position serves vectors of channels. Columns are [pixel][tap][channel] and
// exist only for a bounded number of output pixels at a time.
//
// Backward takes the pixels in chunks. First, by pixel: the gradient of the columns, and from it those of the offsets
// and the mask. Then, by channel: the sums into the gradients of the input and the weight. Each sum has one owner and a
// fixed order, so there are no atomics and the result does not depend on the thread count.
#pragma once

#include "gemm.h"

namespace detops {

// The four cells around a sample position, as offsets in cells into one image; -1 is off the map and reads as zero.
template <typename A>
struct DeformSample {
  int64_t cells[4];
  A dy, dx, mask;

  std::array<A, 4> weights() const { return {(1 - dy) * (1 - dx), (1 - dy) * dx, dy * (1 - dx), dy * dx}; }
};

struct DeformOptions {
  int64_t stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x, groups, offset_groups;
};

template <typename A, typename T, typename W, typename O, typename Mask>
struct DeformConv : DeformOptions {
  static constexpr int64_t kTilePixels = 8 * kBlockRows;

  DeformConv(View<const T, 4> input, View<const W, 4> weight, View<const O, 4> offset, Mask mask, DeformOptions options)
      : DeformOptions(options), input(input), weight(weight), offset(offset), mask(mask) {}

  View<const T, 4> input;
  View<const W, 4> weight;
  View<const O, 4> offset;
  Mask mask;
  const int64_t channels = input.size[1], height = input.size[2], width = input.size[3];
  const int64_t filters = weight.size[0], taps = weight.size[2] * weight.size[3];
  const int64_t group_channels = weight.size[1], group_filters = filters / groups;
  const int64_t offset_channels = channels / offset_groups;
  const int64_t out_width = offset.size[3], pixels = offset.size[2] * out_width;
  const int64_t pitch = taps * channels + kLanes<A>;  // Of a pixel's columns; off a power of two for the cache's sake.
  const std::vector<T> zeros = std::vector<T>(channels, T(0));

  DeformSample<A> locate(int64_t n, int64_t pixel, int64_t tap, int64_t offset_group) const {
    const int64_t row = pixel / out_width, column = pixel % out_width, index = offset_group * taps + tap;
    const auto shift = [&](int axis) { return static_cast<A>(*offset.at(n, 2 * index + axis, row, column)); };
    const A y = (row * stride_y - pad_y + tap / weight.size[3] * dilation_y) + shift(0);
    const A x = (column * stride_x - pad_x + tap % weight.size[3] * dilation_x) + shift(1);
    DeformSample<A> sample{{-1, -1, -1, -1}, std::isnan(y) ? y : 0, std::isnan(x) ? x : 0, 1};
    if constexpr (is_present<Mask>) sample.mask = static_cast<A>(*mask.at(n, index, row, column));
    if (!(y >= -1 && y < height && x >= -1 && x < width)) return sample;
    const int64_t top = static_cast<int64_t>(std::floor(y)), left = static_cast<int64_t>(std::floor(x));
    sample.dy = y - top, sample.dx = x - left;
    for (int corner = 0; corner < 4; corner++) {
      const int64_t cy = top + corner / 2, cx = left + corner % 2;
      if (cy >= 0 && cy < height && cx >= 0 && cx < width) sample.cells[corner] = cy * width + cx;
    }
    return sample;
  }

  // Writes one sample's channels to its pixel's columns. `visit(channel, lanes, corners)` sees what was read.
  template <typename Visit>
  void gather(int64_t n, const DeformSample<A>& sample, int64_t offset_group, A* tap_columns,
              const Visit& visit) const {
    const T* sources[4];
    for (int i = 0; i < 4; i++)
      sources[i] = sample.cells[i] < 0 ? zeros.data() : input.at(n) + sample.cells[i] * channels;
    const std::array<A, 4> weights = sample.weights();
    const int64_t end = (offset_group + 1) * offset_channels;
    for (int64_t c = offset_group * offset_channels; c < end; c += kLanes<A>) {
      Vec<A> corners[4], value(0);
      DETOPS_UNROLL
      for (int i = 0; i < 4; i++) {
        corners[i] = load<A>(sources[i] + c, end - c);
        value = at::vec::fmadd(corners[i], Vec<A>(weights[i]), value);
      }
      store(value * Vec<A>(sample.mask), tap_columns + c, end - c);
      visit(c, end - c, corners);
    }
  }

  // One tap of one group of a weight-shaped tensor, as a matrix of channels by filters.
  template <typename U>
  Matrix<U> tap_matrix(const View<U, 4>& tensor, int64_t group, int64_t tap) const {
    return {tensor.at(group * group_filters, 0, tap / weight.size[3], tap % weight.size[3]), tensor.stride[1],
            tensor.stride[0]};
  }

  // Those matrices, or their transposes, packed one after another in the order [group][tap].
  Scratch<A> pack_weight(bool transposed, int64_t& each) const {
    const int64_t depth = transposed ? group_filters : group_channels,
                  columns = transposed ? group_channels : group_filters;
    each = packed_size<A>(depth, columns);
    Scratch<A> packed(groups * taps * each);
    parallel_for(groups * taps, [&](int64_t i) {
      const Matrix<const W> matrix = tap_matrix(weight, i / taps, i % taps);
      pack_panels(transposed ? matrix.transposed() : matrix, depth, columns, packed.get() + i * each);
    });
    return packed;
  }
};

template <typename T, typename W, typename O, typename Mask, typename B>
void deform_conv2d(View<const T, 4> input, View<const W, 4> weight, View<const O, 4> offset, Mask mask,
                   View<const B, 1> bias, std::array<int64_t, 8> options, View<T, 4> output) {
  using A = Wide<T, W, O>;
  const DeformConv<A, T, W, O, Mask> conv(input, weight, offset, mask, detops::bit_cast<DeformOptions>(options));
  int64_t each;
  const Scratch<A> packed = conv.pack_weight(false, each);
  const int64_t tiles = ceil_div(conv.pixels, conv.kTilePixels);
  prefer_huge_pages(output);
  parallel_for(
      input.size[0] * tiles, [&] { return Scratch<A>(conv.kTilePixels * (conv.pitch + conv.filters)); },
      [&](const Scratch<A>& memory, int64_t task) {
        const int64_t n = task / tiles, first = task % tiles * conv.kTilePixels;
        const int64_t count = std::min(conv.kTilePixels, conv.pixels - first);
        A *columns = memory.get(), *result = columns + conv.kTilePixels * conv.pitch;
        for (int64_t p = 0; p < count; p++) {
          for (int64_t tap = 0; tap < conv.taps; tap++) {
            for (int64_t g = 0; g < conv.offset_groups; g++) {
              conv.gather(n, conv.locate(n, first + p, tap, g), g, columns + p * conv.pitch + tap * conv.channels,
                          [](auto&&...) {});
            }
          }
        }
        copy_matrix(Matrix{bias.data, 0, bias.stride[0]}, Matrix{result, conv.filters, 1}, count, conv.filters);
        for (int64_t i = 0; i < conv.groups * conv.taps; i++) {
          const int64_t group = i / conv.taps, tap = i % conv.taps;
          gemm<A>({columns + tap * conv.channels + group * conv.group_channels, conv.pitch, 1}, packed.get() + i * each,
                  result + group * conv.group_filters, conv.filters, count, conv.group_filters, conv.group_channels,
                  true);
        }
        copy_matrix(Matrix{result, conv.filters, 1}, pixels_by_channels(output, n).from(first, 0), count, conv.filters);
      });
}

// `grad` is dense, in either memory format.
template <typename D, typename T, typename W, typename O, typename Mask, typename MaskGrad, typename B>
void deform_conv2d_backward(View<const D, 4> grad, View<const T, 4> input, View<const W, 4> weight,
                            View<const O, 4> offset, Mask mask, std::array<int64_t, 8> options, View<T, 4> input_grad,
                            View<W, 4> weight_grad, View<O, 4> offset_grad, MaskGrad mask_grad, View<B, 1> bias_grad) {
  using A = Wide<T, W, O>;
  const DeformConv<A, T, W, O, Mask> conv(input, weight, offset, mask, detops::bit_cast<DeformOptions>(options));
  constexpr int64_t kChunkPixels = 6 * conv.kTilePixels, kTaskChannels = 64;
  const int64_t channels = conv.channels, filters = conv.filters, taps = conv.taps, pitch = conv.pitch;
  const int64_t samples_per_pixel = taps * conv.offset_groups, image_size = conv.height * conv.width * channels;
  const int64_t tap_size = conv.group_channels * conv.group_filters;
  const int64_t packed_grad_size = packed_size<A>(kChunkPixels, conv.group_filters);

  int64_t each;
  const Scratch<A> packed_weight = conv.pack_weight(true, each);
  const Scratch<A> columns(kChunkPixels * pitch), column_grads(kChunkPixels * pitch), incoming(kChunkPixels * filters);
  const Scratch<A> packed_incoming(conv.groups * packed_grad_size), image_sums(image_size);
  const Scratch<DeformSample<A>> samples(kChunkPixels * samples_per_pixel);
  std::vector<A> weight_sums(conv.groups * taps * tap_size);
  std::vector<double> bias_sums(filters);

  const auto differentiate_sample = [&](int64_t n, int64_t pixel, int64_t p, int64_t tap, int64_t g) {
    const DeformSample<A> sample = samples.get()[p * samples_per_pixel + g * taps + tap] =
        conv.locate(n, pixel, tap, g);
    const int64_t at = p * pitch + tap * channels;
    Vec<A> lanes[4] = {Vec<A>(0), Vec<A>(0), Vec<A>(0), Vec<A>(0)};
    conv.gather(n, sample, g, columns.get() + at, [&](int64_t c, int64_t count, const Vec<A>* corners) {
      const Vec<A> column_grad = load<A>(column_grads.get() + at + c, count);
      DETOPS_UNROLL
      for (int i = 0; i < 4; i++) lanes[i] = at::vec::fmadd(column_grad, corners[i], lanes[i]);
    });
    const A dot[4] = {sum_lanes(lanes[0]), sum_lanes(lanes[1]), sum_lanes(lanes[2]), sum_lanes(lanes[3])};
    const int64_t row = pixel / conv.out_width, column = pixel % conv.out_width, index = g * taps + tap;
    const A along_y = (1 - sample.dx) * (dot[2] - dot[0]) + sample.dx * (dot[3] - dot[1]);
    const A along_x = (1 - sample.dy) * (dot[1] - dot[0]) + sample.dy * (dot[3] - dot[2]);
    *offset_grad.at(n, 2 * index, row, column) = static_cast<O>(sample.mask * along_y);
    *offset_grad.at(n, 2 * index + 1, row, column) = static_cast<O>(sample.mask * along_x);
    if constexpr (is_present<Mask>) {
      const std::array<A, 4> w = sample.weights();
      *mask_grad.at(n, index, row, column) = w[0] * dot[0] + w[1] * dot[1] + w[2] * dot[2] + w[3] * dot[3];
    }
  };

  const auto scatter_channels = [&](int64_t count, int64_t g, int64_t begin, int64_t end) {
    for (int64_t p = 0; p < count; p++) {
      for (int64_t tap = 0; tap < taps; tap++) {
        const DeformSample<A>& sample = samples.get()[p * samples_per_pixel + g * taps + tap];
        const std::array<A, 4> weights = sample.weights();
        const A* source = column_grads.get() + p * pitch + tap * channels;
        for (int i = 0; i < 4; i++) {
          if (sample.cells[i] < 0) continue;
          A* target = image_sums.get() + sample.cells[i] * channels;
          const Vec<A> share(weights[i] * sample.mask);
          for (int64_t c = begin; c < end; c += kLanes<A>) {
            store(at::vec::fmadd(load<A>(source + c, end - c), share, load<A>(target + c, end - c)), target + c,
                  end - c);
          }
        }
      }
    }
  };

  for (int64_t n = 0; n < input.size[0]; n++) {
    std::fill_n(image_sums.get(), image_size, A(0));
    for (int64_t first = 0; first < conv.pixels; first += kChunkPixels) {
      const int64_t count = std::min(kChunkPixels, conv.pixels - first);
      parallel_for(ceil_div(count, conv.kTilePixels), [&](int64_t tile) {
        const int64_t begin = tile * conv.kTilePixels, rows = std::min(conv.kTilePixels, count - begin);
        A* own = incoming.get() + begin * filters;
        copy_matrix(pixels_by_channels(grad, n).from(first + begin, 0), Matrix{own, filters, 1}, rows, filters);
        for (int64_t i = 0; i < conv.groups * taps; i++) {
          const int64_t group = i / taps, tap = i % taps;
          gemm<A>({own + group * conv.group_filters, filters, 1}, packed_weight.get() + i * each,
                  column_grads.get() + begin * pitch + tap * channels + group * conv.group_channels, pitch, rows,
                  conv.group_channels, conv.group_filters, false);
        }
        for (int64_t p = begin; p < begin + rows; p++) {
          for (int64_t i = 0; i < samples_per_pixel; i++) differentiate_sample(n, first + p, p, i % taps, i / taps);
        }
      });
      for (int64_t group = 0; group < conv.groups; group++) {
        pack_panels(Matrix{incoming.get() + group * conv.group_filters, filters, 1}, count, conv.group_filters,
                    packed_incoming.get() + group * packed_grad_size);
      }
      const int64_t weight_parts = ceil_div(conv.group_channels, conv.kTilePixels);
      const int64_t input_parts = ceil_div(conv.offset_channels, kTaskChannels);
      const int64_t input_tasks = conv.offset_groups * input_parts;
      parallel_for(1 + input_tasks + conv.groups * taps * weight_parts, [&](int64_t task) {
        if (task-- == 0) {
          for (int64_t p = 0; p < count; p++) {
            for (int64_t f = 0; f < filters; f++) bias_sums[f] += incoming.get()[p * filters + f];
          }
        } else if (task < input_tasks) {
          const int64_t g = task / input_parts, begin = g * conv.offset_channels + task % input_parts * kTaskChannels;
          scatter_channels(count, g, begin, std::min(begin + kTaskChannels, (g + 1) * conv.offset_channels));
        } else {
          const int64_t i = (task - input_tasks) / weight_parts, group = i / taps, tap = i % taps;
          const int64_t begin = (task - input_tasks) % weight_parts * conv.kTilePixels;
          gemm<A>({columns.get() + tap * channels + group * conv.group_channels + begin, 1, pitch},
                  packed_incoming.get() + group * packed_grad_size,
                  weight_sums.data() + i * tap_size + begin * conv.group_filters, conv.group_filters,
                  std::min(conv.kTilePixels, conv.group_channels - begin), conv.group_filters, count, true);
        }
      });
    }
    Image<T>(input_grad, n).write(image_sums.get(), channels);
  }
  parallel_for(conv.groups * taps, [&](int64_t i) {
    copy_matrix(Matrix{weight_sums.data() + i * tap_size, conv.group_filters, 1},
                conv.tap_matrix(weight_grad, i / taps, i % taps), conv.group_channels, conv.group_filters);
  });
  for (int64_t f = 0; f < filters; f++) *bias_grad.at(f) = static_cast<B>(static_cast<A>(bias_sums[f]));
}

}  // namespace detops
