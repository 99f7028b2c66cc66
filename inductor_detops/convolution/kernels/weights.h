// Reading a weight of any layout with vectors along its filters.
#pragma once

#include "division.h"

namespace detops {

// Calls `visit(first channel, channels, rows)` for one vector of `filters`, with rows as [channel][y][x][lane].
// Lanes beyond the filters are zeros, and so is a channel after an odd last one.
template <typename W, typename Visit>
C10_ALWAYS_INLINE void read_filters(const View<const W, 4>& weight, Interval filters, Interval channels,
                                    const Visit& visit) {
  const int64_t width = weight.size[3], taps = weight.size[2] * width, at_once = taps > 1 ? 16 : 128;
  const bool is_contiguous = (weight.stride[1] == taps || weight.size[1] == 1) &&
                             (weight.stride[2] == width || weight.size[2] == 1) &&
                             (weight.stride[3] == 1 || width == 1);
  alignas(kCacheLine) float usual[17 * 9 * kVector];
  const std::unique_ptr<float[]> large(taps > 9 ? new float[17 * taps * kVector] : nullptr);
  float* rows = large ? large.get() : usual;
  for (int64_t first = channels.first, end = first + channels.count; first < end; first += at_once) {
    const int64_t count = std::min(at_once, end - first);
    if (filters.count < kVector || count % 2) std::fill_n(rows, round_up(count, 2) * taps * kVector, 0.f);
    if (is_contiguous) {
      // Sixteen short streams are too many for the CPU to foresee. Next come more channels, or else more filters.
      const bool is_last = first + count == end;
      const int64_t next = is_last ? kVector * weight.stride[0] - (first - channels.first) * taps : count * taps;
      for (int64_t f = filters.first; f < filters.end(); f++) {
        for (int64_t i = 0; i < count * taps; i += kCacheLine / sizeof(W))
          Ahead(weight.at(f, first), next + i, 0).fetch();
      }
      copy_matrix(Matrix{weight.at(filters.first, first), 1, weight.stride[0]}, Matrix{rows, kVector, 1}, count * taps,
                  filters.count);
    }
    for (int64_t tap = 0; tap < taps && !is_contiguous; tap++) {
      copy_matrix(Matrix{weight.at(filters.first, first, tap / width, tap % width), weight.stride[1], weight.stride[0]},
                  Matrix{rows + tap * kVector, taps * kVector, 1}, count, filters.count);
    }
    visit(first - channels.first, count, rows);
  }
}

// What `read_filters` will read, if each filter's share is in one piece.
template <typename W>
void list_reads(const View<const W, 4>& weight, Interval filters, Interval channels, Lookahead& reads) {
  for (int64_t f = filters.first; f < filters.end() && weight.stride[1] == weight.size[2] * weight.size[3]; f++) {
    reads.add(weight.at(f, channels.first), channels.count * weight.stride[1] * sizeof(W));
  }
}

// Some channels of some filters as a panel: [y][x][channel][filter].
template <typename Form, typename W>
C10_NOINLINE void pack_panel(const View<const W, 4>& weight, Interval filters, Interval channels, float* panel) {
  const int64_t taps = weight.size[2] * weight.size[3], width = round_up(filters.count, kVector);
  const int64_t depth = ceil_div(channels.count, Form::kPerFloat);
  for (int64_t f = 0; f < filters.count; f += kVector) {
    const Interval lanes{filters.first + f, std::min(kVector, filters.count - f)};
    read_filters(weight, lanes, channels, [&](int64_t first, int64_t count, const float* rows) {
      for (int64_t tap = 0; tap < taps; tap++) {
        float* target = panel + (tap * depth + first / Form::kPerFloat) * width + f;
        for (int64_t c = 0; c < count; c += Form::kPerFloat, target += width) {
          const float *row = rows + (c * taps + tap) * kVector, *next = row + (Form::kPerFloat - 1) * taps * kVector;
          Form::join(load<float>(row), load<float>(next)).store(target);
        }
      }
    });
  }
}

}  // namespace detops
