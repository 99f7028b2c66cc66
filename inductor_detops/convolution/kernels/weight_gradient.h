// The gradient of a dense 2-D convolution's weight, from a channels-last input and gradient.
//
// It is the sum, over the output pixels, of each one's window times its gradient: a matrix product whose depth is the
// pixels. Where Winograd's algorithm pays (winograd.h), it is 36 such products over the tiles instead, with the forward
// pass's transforms transposed.
//
// Exactness: threads share out the result and never the depth, so the bits do not depend on their number.
#pragma once

#include "winograd.h"

namespace detops {

// For each plane, the [rows, columns] sum of the outer products of pairs of vectors.
class OuterProducts {
 public:
  // `make(i, left, left_pitch, right, right_pitch)` writes pair i for all planes. It may round up to whole vectors.
  template <typename Make>
  OuterProducts(int64_t planes, int64_t rows, int64_t columns, int64_t pairs, int64_t per_round, const Make& make)
      : row_(round_up(columns, kPanelWidth<float>) + 16), plane_(rows * row_), sums_(planes * plane_) {
    constexpr int64_t kMostRows = 144, kPairsPerTask = 16;
    const int64_t rounds = ceil_div(pairs, per_round), each = rounds ? ceil_div(pairs, rounds) : 0;
    const int64_t left_row = round_up(rows, 16) + 16;
    const int64_t left_pitch = winograd::staggered(each * left_row), right_pitch = winograd::staggered(each * row_);
    const Scratch<float> left(planes * left_pitch), right(planes * right_pitch);
    const int64_t panels = ceil_div(columns, kPanelWidth<float>);
    const Division division(omp_get_max_threads(), rows, 24, kMostRows, planes, panels, panels);
    const int64_t blocks = division.pieces * division.slices;
    if (pairs == 0) std::fill_n(sums_.get(), planes * plane_, 0.f);
    for (int64_t first = 0; first < pairs; first += each) {
      const int64_t depth = std::min(each, pairs - first);
      parallel_for(ceil_div(depth, kPairsPerTask), [&](int64_t task) {
        for (int64_t i = task * kPairsPerTask; i < std::min((task + 1) * kPairsPerTask, depth); i++) {
          make(first + i, left.get() + i * left_row, left_pitch, right.get() + i * row_, right_pitch);
        }
      });
      parallel_for(
          planes * blocks, [&] { return Scratch<float>(depth * (kPanelWidth<float> + kMostRows + kBlockRows)); },
          [&](const Scratch<float>& memory, int64_t task) {
            const int64_t plane = task / blocks;
            const Interval own = piece_of(rows, division.pieces, task % division.pieces);
            const Interval slice = piece_of(panels, division.slices, task % blocks / division.pieces);
            float *panel = memory.get(), *across = panel + depth * kPanelWidth<float>;
            copy_matrix(Matrix{left.get() + plane * left_pitch + own.first, left_row, 1}, Matrix{across, 1, depth},
                        depth, own.count);
            for (int64_t p = slice.first; p < slice.first + slice.count; p++) {
              const int64_t j = p * kPanelWidth<float>;
              pack_panels(Matrix{right.get() + plane * right_pitch + j, row_, 1}, depth,
                          std::min(kPanelWidth<float>, columns - j), panel);
              gemm<float>({across, depth, 1}, panel, at(plane, own.first) + j, row_, own.count, kPanelWidth<float>,
                          depth, first > 0);
            }
          });
    }
  }

  float* at(int64_t plane, int64_t row) const { return sums_.get() + plane * plane_ + row * row_; }

 private:
  int64_t row_, plane_;
  Scratch<float> sums_;
};

namespace winograd {

constexpr auto& kOf = Transforms<4>::kOf;
constexpr float kA = kOf.power[0][1], kB = kOf.power[1][1], kAA = kA * kA, kBB = kB * kB;
constexpr float kNormA = kOf.norm[0], kNormB = kOf.norm[1];

template <typename In, typename Out>
C10_ALWAYS_INLINE void transposed_output(const In& in, const Out& out) {
  const V y0 = in(0), y1 = in(1), y2 = in(2), y3 = in(3);
  const V even_a = fmadd(V(kAA), y2, y0), odd_a = fmadd(V(kAA), y3, y1);
  const V even_b = fmadd(V(kBB), y2, y0), odd_b = fmadd(V(kBB), y3, y1);
  out(0, y0);
  out(1, fmadd(V(kA), odd_a, even_a));
  out(2, fmadd(V(-kA), odd_a, even_a));
  out(3, fmadd(V(kB), odd_b, even_b));
  out(4, fmadd(V(-kB), odd_b, even_b));
  out(5, y3);
}

template <typename In, typename Out>
C10_ALWAYS_INLINE void transposed_weight(const In& in, const Out& out) {
  const V sum_a = (in(1) + in(2)) * V(kNormA), sum_b = (in(3) + in(4)) * V(kNormB);
  out(0, fmadd(V(1 / (kAA * kBB)), in(0), sum_a + sum_b));
  out(1, fmadd(V(kA * kNormA), in(1) - in(2), V(kB * kNormB) * (in(3) - in(4))));
  out(2, fmadd(V(kAA), sum_a, fmadd(V(kBB), sum_b, in(5))));
}

template <typename T>
__attribute__((flatten)) void read_gradient(const Pixels<T>& grad, Corner corner, float* planes, int64_t pitch) {
  const T* sources[16];
  for (int i = 0; i < 16; i++) sources[i] = grad.pixel(corner.n, corner.y + i / 4, corner.x + i % 4);
  for (int64_t f = 0; f < grad.channels; f += kVector) {
    along_both_axes<4, 6>([](auto in, auto out) { transposed_output(in, out); },
                          [&](int y, int x) {
                            return sources[y * 4 + x] ? load<float>(sources[y * 4 + x] + f, grad.channels - f) : V(0);
                          },
                          [&](int y, int x, const V& value) { value.store(planes + (y * 6 + x) * pitch + f); });
  }
}

// Leaves the nine taps of the gradient in the first nine planes.
template <typename T>
OuterProducts weight_gradient(const Pixels<T>& grad, const Pixels<T>& input, const Windows& windows) {
  constexpr int64_t kTilesPerRound = 128;
  const std::vector<T> zeros(input.channels, T(0));
  OuterProducts sums(Transforms<4>::kPlanes, input.channels, grad.channels, count_tiles(input.images, windows, 4),
                     kTilesPerRound,
                     [&](int64_t tile, float* left, int64_t left_pitch, float* right, int64_t right_pitch) {
                       read_tile<4>(input, windows, tile, {}, zeros.data(), left, left_pitch);
                       read_gradient(grad, Corner(windows, 4, tile), right, right_pitch);
                     });
  parallel_for(input.channels, [&](int64_t c) {
    for (int64_t f = 0; f < grad.channels; f += kVector) {
      along_both_axes<6, 3>([](auto in, auto out) { transposed_weight(in, out); },
                            [&](int y, int x) { return load<float>(sums.at(y * 6 + x, c) + f); },
                            [&](int y, int x, const V& value) { value.store(sums.at(y * 3 + x, c) + f); });
    }
  });
  return sums;
}

}  // namespace winograd

// Copies the window of an output pixel, which is counted across the batch, as [y][x][channel].
template <typename T>
void gather_window(const Pixels<T>& input, const Windows& windows, int64_t out_pixel, float* window) {
  const Pair &size = windows.size, &outputs = windows.outputs;
  const int64_t row = out_pixel / outputs[1], n = row / outputs[0], channels = input.channels;
  const int64_t top = row % outputs[0] * windows.stride[0] - windows.pad[0];
  const int64_t left = out_pixel % outputs[1] * windows.stride[1] - windows.pad[1];
  const int64_t begin = std::clamp<int64_t>(-left, 0, size[1]), end = std::clamp(input.width - left, begin, size[1]);
  for (int64_t y = top; y < top + size[0]; y++, window += size[1] * channels) {
    const T* source = end > begin ? input.pixel(n, y, left + begin) : nullptr;
    if (!source || end - begin < size[1]) std::fill_n(window, size[1] * channels, 0.f);
    if (source) copy_run(source, (end - begin) * channels, window + begin * channels);
  }
}

// The output is contiguous.
template <typename T>
void weight_gradient(View<const T, 4> grad, View<const T, 4> input, Pair stride, Pair pad, View<T, 4> output) {
  if (output.numel() == 0) return;
  constexpr int64_t kPixelsPerRound = 256, kFiltersPerTask = 16;
  const Windows windows{{output.size[2], output.size[3]}, stride, pad, {grad.size[2], grad.size[3]}};
  const Pixels<T> grads(grad), inputs(input);
  const int64_t filters = grads.channels, channels = inputs.channels, taps = windows.taps();
  const bool by_tiles = winograd::fits(windows) && channels >= 64 && channels % kVector == 0 && filters >= 32 &&
                        winograd::count_tiles(inputs.images, windows, 4) >= 32 &&
                        std::min(windows.outputs[0], windows.outputs[1]) >= 4;
  const auto one_pixel = [&](int64_t pixel, float* left, int64_t, float* right, int64_t) {
    gather_window(inputs, windows, pixel, left);
    copy_run(grad.data + pixel * filters, filters, right);
  };
  const OuterProducts sums = by_tiles ? winograd::weight_gradient(grads, inputs, windows)
                                      : OuterProducts(1, taps * channels, filters, grads.images * windows.per_image(),
                                                      kPixelsPerRound, one_pixel);
  // Either way a tap's rows follow those of the tap before it.
  const int64_t row = sums.at(0, 1) - sums.at(0, 0);
  parallel_for(ceil_div(filters, kFiltersPerTask), [&](int64_t task) {
    const int64_t first = task * kFiltersPerTask, count = std::min(kFiltersPerTask, filters - first);
    for (int64_t tap = 0; tap < taps; tap++) {
      copy_matrix(Matrix{sums.at(0, tap * channels) + first, row, 1},
                  Matrix{output.data + first * channels * taps + tap, taps, channels * taps}, channels, count);
    }
  });
}

}  // namespace detops
