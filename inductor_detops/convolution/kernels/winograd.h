// 3×3 convolution with stride 1 by Winograd's algorithm. A tile of 4×4 outputs takes 36 multiplications instead of 144,
// and one of 7×7 takes 81 instead of 441. The larger tile is exact enough for bf16 only. Where there are many small
// tiles, one that is half beyond the edge, as in a mask head's 14×14 maps, leaves out a third of the planes.
//
// Each plane of transformed tiles × channels is multiplied with its plane of the transformed weight, and the products
// are transformed back. The smaller operand is transformed first, for all threads. The larger one is transformed a
// piece at a time by the task that multiplies it, and so never leaves the cache.
//
// Exactness: the result differs from the direct sum by rounding (winograd_transforms.h). A non-finite input spoils
// every output of the tiles that read it, which is more pixels than it would spoil directly.
#pragma once

#include "winograd_tiles.h"

namespace detops::winograd {

// Channels times filters, up to which a transformed weight stays in cache.
constexpr int64_t kCachedWeight = 96 * 96;

inline bool fits(const Windows& windows) {
  return windows.size == Pair{3, 3} && windows.stride == Pair{1, 1} && windows.dilation == Pair{1, 1};
}

// Whether the tiles are the smaller operand, and the weight is too large to stay in cache when it is transformed.
template <typename L>
bool has_few_tiles(const L& layer, int64_t side) {
  return side == 4 && count_tiles(layer.images, layer.windows, side) <= std::min<int64_t>(72, layer.filters) &&
         layer.channels * layer.filters > kCachedWeight && layer.input.size() == 1;
}

// In products of two vectors. The transforms are counted as measured, for each vector that they write or read.
template <typename L>
double cost(const L& layer, int64_t side) {
  const double tiles = count_tiles(layer.images, layer.windows, side), vectors = ceil_div(layer.filters, kVector);
  const bool stays_cached = has_few_tiles(layer, side) || layer.channels * layer.filters <= kCachedWeight;
  const double of_tiles = (side == 4 ? 14 : 18) * tiles * (layer.channels / kVector + vectors);
  return (side + 2) * (side + 2) * (of_tiles + (tiles + (stays_cached ? 16 : 50)) * layer.channels * vectors);
}

// A task's planes stay in the second-level cache beside a small weight. A large one needs more tiles to be worth its
// trip.
inline Division divide(int64_t threads, int64_t tiles, int64_t channels, int64_t filters) {
  const int64_t vectors = ceil_div(filters, kVector), most = channels * filters > 64 * 64 ? 72 : 24;
  return Division(threads, tiles, 24, most, 1, vectors, vectors);
}

template <int Side, typename T, typename... Others>
void convolve_by_tiles(const Layer<T, Others...>& layer) {
  constexpr int64_t kPlanes = Transforms<Side>::kPlanes, kChannelsAtOnce = 32;
  const int64_t channels = layer.channels, vectors = ceil_div(layer.filters, kVector);
  const int64_t tiles = count_tiles(layer.images, layer.windows, Side);
  const int64_t threads = threads_for(cost(layer, Side));
  const Division division = divide(threads, tiles, channels, layer.filters);

  const int64_t weight_pitch = staggered(channels * vectors * kVector), parts = ceil_div(channels, kChannelsAtOnce);
  const Scratch<float> weight(kPlanes * weight_pitch);
  std::vector<Interval> panels;
  for (int64_t slice = 0; slice < division.slices; slice++) {
    for_each_panel(piece_of(vectors, division.slices, slice), [&](Interval panel) { panels.push_back(panel); });
  }
  share_out(
      panels.size() * parts, threads, [] { return Absent{}; },
      [&](Absent, int64_t task) {
        const Interval panel = panels[task / parts];
        const int64_t first = task % parts * kChannelsAtOnce, width = panel.count * kVector;
        for (int64_t v = 0; v < panel.count; v++) {
          transform_filters<Side>(layer.weight, layer.filters_of({panel.first + v, 1}),
                                  {first, std::min(kChannelsAtOnce, channels - first)},
                                  weight.get() + (panel.first * channels + v) * kVector + first * width, width,
                                  weight_pitch);
        }
      });

  const int64_t most = ceil_div(tiles, division.pieces) + kMostTileRows;
  const auto off_powers = [](int64_t row) { return row % 128 ? row : row + 16; };
  const int64_t in_row = off_powers(channels), out_row = off_powers(ceil_div(vectors, division.slices) * kVector);
  const int64_t pitch = staggered(most * std::max(in_row, out_row));
  const std::vector<T> zeros(channels, T(0));
  struct State {
    Scratch<float> planes;
    std::vector<int64_t> rows;
    std::vector<uint64_t> blank;
    Seating<Side> seats{};
    Lookahead next_pixels{}, next_weight{};
  };
  const auto new_state = [&] {
    return State{Scratch<float>((kPlanes + 1) * pitch), std::vector<int64_t>(most), std::vector<uint64_t>(most)};
  };
  share_out(division.pieces * division.slices, threads, new_state, [&](State& state, int64_t task) {
    const Interval own = piece_of(tiles, division.pieces, task / division.slices);
    const Interval slice = piece_of(vectors, division.slices, task % division.slices);
    // A plane of products takes the place of the inputs before its own, which are spent and still in cache.
    float *products = state.planes.get(), *inputs = products + pitch;
    for (int64_t i = 0; i < most; i++) state.rows[i] = std::min(i, own.count - 1) * in_row * sizeof(float);
    state.seats.seat(layer.windows, own);
    for (int64_t i = 0; i < own.count; i++) {
      const auto [halves, row] = state.seats[i];
      state.blank[i] = ~uint64_t{0};
      for (const Pixels<T>& part : layer.input) {
        state.blank[i] &= read_tile<Side>(part, layer.windows, own.first + i, halves, zeros.data(),
                                          inputs + row * in_row + part.first_channel, pitch);
      }
    }
    for (int64_t plane = 0; plane < kPlanes; plane++) {
      const Interval rows = state.seats.rows_of(plane), next_rows = state.seats.rows_of(plane + 1);
      const int64_t depth = ceil_div(rows.count, kMostTileRows) * ceil_div(slice.count, kPanelVectors) * channels;
      const float* filters = weight.get() + plane * weight_pitch;
      state.next_pixels.clear(), state.next_weight.clear();
      if (plane + 1 < kPlanes && channels * layer.filters > 2048) {
        state.next_pixels.add(inputs + (plane + 1) * pitch + next_rows.first * in_row,
                              next_rows.count * in_row * sizeof(float));
        state.next_weight.add(filters + weight_pitch + slice.first * kVector * channels,
                              slice.count * channels * sizeof(V));
        state.next_pixels.spread_over(depth / 4), state.next_weight.spread_over(depth / 2);
      }
      const Run run{inputs + plane * pitch, state.rows.data(), channels};
      for_each_panel(slice, [&](Interval panel) {
        const Product product{&run,    &run + 1, channels,           filters + panel.first * kVector * channels,
                              out_row, false,    &state.next_pixels, &state.next_weight};
        float* sums = products + plane * pitch + (panel.first - slice.first) * kVector;
        for (int64_t i = rows.first, height = tile_rows(panel.count); i < rows.end(); i += height) {
          multiply_tile<Operands<float>>(product, panel.count, i, std::min(height, rows.end() - i), sums + i * out_row);
        }
      });
    }
    for (int64_t i = 0; i < own.count; i++) {
      const auto [halves, row] = state.seats[i];
      write_tile<Side>(layer, own.first + i, halves, state.blank[i], layer.filters_of(slice), products + row * out_row,
                       pitch);
    }
  });
}

// A task's products stay in the second-level cache beside one run of its transformed weight.
inline Division divide_filters(int64_t threads, int64_t tiles, int64_t filters) {
  return Division(threads, tiles, 64, tiles, 1, ceil_div(filters, kVector), kPanelVectors);
}

template <int Side, typename T, typename... Others>
void convolve_by_filters(const Layer<T, Others...>& layer) {
  constexpr int64_t kPlanes = Transforms<Side>::kPlanes;
  const int64_t channels = layer.channels, vectors = ceil_div(layer.filters, kVector);
  const int64_t tiles = count_tiles(layer.images, layer.windows, Side), threads = threads_for(cost(layer, Side));
  // As [run][plane][tile][channel], which is the order that a task reads them in.
  const int64_t in_pitch = tiles * kRun + 16, run_pitch = kPlanes * in_pitch;
  const Scratch<float> inputs(ceil_div(channels, kRun) * run_pitch);
  const std::vector<T> zeros(channels, T(0));
  std::vector<uint64_t> blank(tiles);
  share_out(
      tiles, threads, [] { return Absent{}; },
      [&](Absent, int64_t i) {
        blank[i] = read_tile<Side>(*layer.input.begin(), layer.windows, i, {}, zeros.data(), inputs.get() + i * kRun,
                                   in_pitch, run_pitch);
      });
  std::vector<int64_t> rows(tiles + kMostTileRows);
  for (int64_t i = 0; i < tiles + kMostTileRows; i++) rows[i] = std::min(i, tiles - 1) * kRun * sizeof(float);

  const Division division = divide_filters(threads, tiles, layer.filters);
  const int64_t widest = ceil_div(vectors, division.slices) * kVector, weight_pitch = kRun * widest + 16;
  const int64_t out_pitch = (ceil_div(tiles, division.pieces) + kMostTileRows) * widest + 16;
  struct State {
    Scratch<float> weight, products;
    Lookahead next_pixels{}, next_weight{};
  };
  const auto new_state = [&] {
    return State{Scratch<float>(kPlanes * weight_pitch), Scratch<float>(kPlanes * out_pitch)};
  };
  share_out(division.pieces * division.slices, threads, new_state, [&](State& state, int64_t task) {
    const Interval own = piece_of(tiles, division.pieces, task / division.slices);
    const Interval panel = piece_of(vectors, division.slices, task % division.slices),
                   filters = layer.filters_of(panel);
    const int64_t width = panel.count * kVector, height = tile_rows(panel.count);
    for (int64_t first = 0; first < channels; first += kRun) {
      const int64_t depth = std::min(kRun, channels - first);
      for (int64_t v = 0; v < panel.count; v++) {
        transform_filters<Side>(layer.weight, layer.filters_of({panel.first + v, 1}), {first, depth},
                                state.weight.get() + v * kVector, width, weight_pitch);
      }
      const bool is_last = first + depth == channels;
      state.next_weight.clear();
      list_reads(layer.weight,
                 is_last ? Interval{filters.end(), std::min(width, layer.filters - filters.end())} : filters,
                 {is_last ? 0 : first + depth, depth}, state.next_weight);
      state.next_weight.spread_over(1);
      for (int64_t plane = 0; plane < kPlanes; plane++) {
        const Run run{inputs.get() + first / kRun * run_pitch + plane * in_pitch, rows.data() + own.first, depth};
        const Product product{&run,
                              &run + 1,
                              depth,
                              state.weight.get() + plane * weight_pitch,
                              width,
                              first > 0,
                              &state.next_pixels,
                              &state.next_weight};
        for (int64_t i = 0; i < own.count; i += height) {
          multiply_tile<Operands<float>>(product, panel.count, i, std::min(height, own.count - i),
                                         state.products.get() + plane * out_pitch + i * width);
        }
      }
    }
    for (int64_t i = 0; i < own.count; i++) {
      write_tile<Side>(layer, own.first + i, {}, blank[own.first + i], filters, state.products.get() + i * width,
                       out_pitch);
    }
  });
}

}  // namespace detops::winograd
