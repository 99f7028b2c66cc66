// The input of one patch of output pixels, as a table of where each pixel's window starts.
//
// Windows need their padding, so they are copied into a buffer that stays in cache. That copy also joins the parts,
// enlarges them, and converts their layout and type. A 1×1 layer is read where it lies.
#pragma once

#include "division.h"
#include "layer.h"

namespace detops {

// The copy's shape: [image][row][column][pitch]. Along an axis with one tap it holds only the pixels that are read.
struct Stage {
  Stage(const Windows& windows, const Patch& largest, int64_t pitch) : windows(windows), pitch(pitch) {
    rows = extent(0, largest.rows.count), columns = extent(1, largest.columns.count);
    elements = largest.images.count * rows * columns * pitch;
  }

  // Between neighbours in the copy, counted in the input. And between windows, counted in the copy.
  int64_t skip(int axis) const { return windows.size[axis] == 1 ? windows.stride[axis] : 1; }
  int64_t step(int axis) const { return windows.size[axis] == 1 ? 1 : windows.stride[axis]; }

  int64_t extent(int axis, int64_t outputs) const {
    return (outputs - 1) * step(axis) + (windows.size[axis] - 1) * windows.dilation[axis] + 1;
  }

  int64_t offset_of_tap(int64_t tap) const {
    return (tap / windows.size[1] * windows.dilation[0] * columns + tap % windows.size[1] * windows.dilation[1]) *
           pitch;
  }

  // The first input row or column that some outputs read, and which of the copy's are inside the input.
  std::pair<int64_t, Interval> inside(int axis, Interval outputs, int64_t input_size) const {
    const int64_t first = outputs.first * windows.stride[axis] - windows.pad[axis], all = extent(axis, outputs.count);
    const int64_t begin = std::min(ceil_div(std::max<int64_t>(-first, 0), skip(axis)), all);
    const int64_t end = std::clamp(ceil_div(std::max<int64_t>(input_size - first, 0), skip(axis)), begin, all);
    return {first, {begin, end - begin}};
  }

  const Windows& windows;
  int64_t pitch, rows, columns, elements;
};

// Three planes into pixels. With `fills_pixels` it may write zeros to the rest of each.
template <typename T, typename Element>
void interleave_colours(const T* source, int64_t plane, int64_t along, int64_t count, Element* target, int64_t pitch,
                        [[maybe_unused]] bool fills_pixels) {
#ifdef CPU_CAPABILITY_AVX512
  // For each element of sixteen pixels its lane in the first two planes, or 32 more than that in the third.
  constexpr int kPitch = sizeof(Element) == 2 ? 4 : 3;
  alignas(64) static constexpr auto kFrom = [] {
    std::array<int32_t, 16 * kPitch> from{};
    for (int i = 0; i < 16 * kPitch; i++) from[i] = i / kPitch + 16 * (i % kPitch);
    return from;
  }();
  for (; count >= 16 && along == 1 && pitch == kPitch && fills_pixels; count -= 16, source += 16) {
    const __m512 red = load<float>(source), green = load<float>(source + plane), blue = load<float>(source + 2 * plane);
    DETOPS_UNROLL
    for (int i = 0; i < kPitch; i++, target += 16) {
      const __m512i from = _mm512_load_si512(kFrom.data() + 16 * i);
      const __m512 rest = _mm512_permutex2var_ps(blue, from, _mm512_setzero_ps());
      const __mmask16 is_early = _mm512_cmplt_epi32_mask(from, _mm512_set1_epi32(32));
      Operands<Element>::write(_mm512_mask_mov_ps(rest, is_early, _mm512_permutex2var_ps(red, from, green)), target);
    }
  }
#endif
  for (int64_t i = 0; i < count; i++, source += along, target += pitch) {
    DETOPS_UNROLL
    for (int c = 0; c < 3; c++) target[c] = static_cast<Element>(source[c * plane]);
  }
}

template <typename T, typename Element>
C10_NOINLINE void copy_pixels(const Pixels<T>& part, int64_t n, int64_t y, int64_t x, int64_t skip, int64_t count,
                              Element* target, int64_t pitch, bool fills_pixels) {
  const int64_t channels = part.channels, zoom = part.zoom, along = part.batch.stride[3];
  const T* row = part.at(n, y, 0);
  if (!part.has_dense_channels() && channels == 3 && skip == 1 && zoom == 0) {
    interleave_colours(row + x * along, part.batch.stride[1], along, count, target, pitch, fills_pixels);
  } else if (!part.has_dense_channels()) {
    for (int64_t c = 0; c < channels; c++, row += part.batch.stride[1]) {
      for (int64_t i = 0; i < count; i++)
        target[i * pitch + c] = static_cast<Element>(row[((x + i * skip) >> zoom) * along]);
    }
  } else if (along == channels && pitch == channels && skip == 1 && zoom == 0) {
    convert_run(row + x * along, count * channels, target);
  } else {
    for (int64_t i = 0; i < count; i++)
      convert_run(row + ((x + i * skip) >> zoom) * along, channels, target + i * pitch);
  }
}

// One thread's view of the patch that it works on.
template <typename Element>
class Staged {
 public:
  // Without `copies` there is a table for each part, and otherwise one.
  Staged(const Stage& stage, bool copies, int64_t tables, int64_t table_size)
      : stage_(stage),
        table_size_(table_size),
        copy_(copies ? stage.elements : 0),
        tables_((2 + tables) * table_size) {}

  // With `in_place` the windows are listed where they lie, so none may reach into the padding.
  template <typename L>
  C10_NOINLINE void hold(const L& layer, const Patch& patch, bool in_place) {
    pixels = patch.pixels();
    layer.epilogue.list(patch, places());
    // A last tile that is not full works on the last pixel again.
    const auto list = [&](const Grid& grid, const Patch& within, int64_t* table) {
      int64_t* end = grid.list(within, table);
      std::fill_n(end, kMostTileRows - 1, end[-1]);
    };
    for (int64_t i = 0; i < layer.input.size() && in_place; i++) {
      const auto& part = layer.input.begin()[i];
      list(Grid::of(part.batch, part.zoom, layer.windows.stride), patch, table(i));
    }
    if (in_place) return;
    copy(layer.input, patch);
    const int64_t column = stage_.pitch * sizeof(Element), row = stage_.columns * column;
    list({stage_.rows * row, row, column, 0, {stage_.step(0), stage_.step(1)}},
         {{0, patch.images.count}, {0, patch.rows.count}, {0, patch.columns.count}}, table(0));
  }

  // What `hold` will read for that patch.
  template <typename T>
  C10_NOINLINE void list_reads(const Input<T>& input, const Patch& patch, Lookahead& reads) const {
    const auto [top, rows] = stage_.inside(0, patch.rows, input.begin()->height);
    const auto [left, columns] = stage_.inside(1, patch.columns, input.begin()->width);
    const int64_t first = left + columns.first * stage_.skip(1), last = first + (columns.count - 1) * stage_.skip(1);
    for (const auto& part : input) {
      const int64_t together = part.has_dense_channels() ? part.channels : 1;
      for (int64_t c = 0; c < part.channels && columns.count; c += together) {
        for (int64_t n = patch.images.first; n < patch.images.first + patch.images.count; n++) {
          for (int64_t i = rows.first; i < rows.first + rows.count; i++) {
            const int64_t y = top + i * stage_.skip(0);
            const T* begin = part.at(n, y, first);
            reads.add(begin + c * part.batch.stride[1], (part.at(n, y, last) - begin + together) * sizeof(T));
          }
        }
      }
    }
  }

  const Element* copied() const { return copy_.get(); }
  int64_t* table(int64_t part) const { return tables_.get() + (2 + part) * table_size_; }
  Places places() const { return {tables_.get(), tables_.get() + table_size_}; }

  int64_t pixels = 0;

 private:
  template <typename T>
  void copy(const Input<T>& input, const Patch& patch) {
    const auto [top, rows] = stage_.inside(0, patch.rows, input.begin()->height);
    const auto [left, columns] = stage_.inside(1, patch.columns, input.begin()->width);
    const int64_t pitch = stage_.pitch, height = stage_.extent(0, patch.rows.count);
    const int64_t width = stage_.extent(1, patch.columns.count), after = columns.first + columns.count;
    const auto clear = [&](Element* pixel, int64_t count) {
      std::memset(static_cast<void*>(pixel), 0, count * pitch * sizeof(Element));
    };
    // A pixel's channels are read up to a whole pair or vector.
    if (!std::exchange(is_cleared_, true) && input.channels % kVector && pitch > input.channels) {
      clear(copy_.get(), stage_.elements / pitch);
    }
    for (int64_t n = 0; n < patch.images.count; n++) {
      for (int64_t i = 0; i < height; i++) {
        Element* row = copy_.get() + (n * stage_.rows + i) * stage_.columns * pitch;
        if (i < rows.first || i >= rows.first + rows.count || !columns.count) {
          clear(row, width);
          continue;
        }
        clear(row, columns.first), clear(row + after * pitch, width - after);
        for (const auto& part : input) {
          copy_pixels(part, patch.images.first + n, top + i * stage_.skip(0), left + columns.first * stage_.skip(1),
                      stage_.skip(1), columns.count, row + columns.first * pitch + part.first_channel, pitch,
                      input.size() == 1);
        }
      }
    }
  }

  const Stage& stage_;
  bool is_cleared_ = false;
  int64_t table_size_;
  Brief<Element> copy_;
  Brief<int64_t> tables_;
};

}  // namespace detops
