// Resizes each mask to its box and writes it into an image of zeros.
//
// Bilinear resizing is separable: a task stretches the rows of one mask to the visible width of its box, then blends
// two such rows for each image row. The output is contiguous and each element is written once, so the time is close
// to that of filling it.
//
// Exactness: boxes grow by the padding and are truncated with the reference's arithmetic, so the same pixels are set.
#pragma once

#include "simd.h"

namespace detops {

// One axis of a box: the image pixels [begin, end) that it covers, and where each reads the padded mask.
template <typename A>
struct PasteAxis {
  struct Source {
    int64_t low, high;
    A fraction;
  };

  template <typename G>
  PasteAxis(G low, G high, G growth, int64_t mask_cells, int64_t pixels) : cells(mask_cells) {
    constexpr double kFarthest = 1e18;
    const G half = (high - low) * G(0.5) * growth, centre = (high + low) * G(0.5);
    if (!(std::abs(centre - half) < kFarthest && std::abs(centre + half) < kFarthest)) return;
    first = static_cast<int64_t>(centre - half);
    const int64_t last = static_cast<int64_t>(centre + half);
    step = static_cast<A>(cells) / std::max<int64_t>(last - first + 1, 1);
    begin = std::clamp<int64_t>(first, 0, pixels);
    end = std::clamp<int64_t>(last + 1, begin, pixels);
  }

  Source source(int64_t pixel) const {
    const A at = std::max<A>(step * (static_cast<A>(pixel - first) + A(0.5)) - A(0.5), 0);
    const int64_t low = std::min(static_cast<int64_t>(at), cells - 1);
    return {low, std::min(low + 1, cells - 1), std::min<A>(at - low, 1)};
  }

  int64_t cells, first = 0, begin = 0, end = 0;
  A step = 0;
};

template <typename T, typename B>
void paste_masks(View<const T, 4> masks, View<const B, 2> boxes, int64_t padding, View<T, 4> output) {
  using A = Wide<T>;
  using G = Wide<T, B>;
  const int64_t mask_rows = masks.size[2], mask_columns = masks.size[3];
  const int64_t height = output.size[2], width = output.size[3], pitch = round_up(width, kLanes<A>);
  const G growth = static_cast<double>(mask_columns + 2 * padding) / mask_columns;
  prefer_huge_pages(output);
  parallel_for(
      output.size[0], [&] { return std::vector<A>((mask_rows + 2 * padding) * pitch); },
      [&](std::vector<A>& stretched, int64_t n) {
        const auto corner = [&](int column) { return static_cast<G>(*boxes.at(n, column)); };
        const PasteAxis<A> xs(corner(0), corner(2), growth, mask_columns + 2 * padding, width);
        const PasteAxis<A> ys(corner(1), corner(3), growth, mask_rows + 2 * padding, height);
        const int64_t visible = xs.end - xs.begin;
        for (int64_t x = 0; x < visible; x++) {
          const auto [low, high, fraction] = xs.source(xs.begin + x);
          for (int64_t y = 0; y < mask_rows; y++) {
            const auto cell = [&](int64_t padded) {
              const int64_t column = padded - padding;
              return column >= 0 && column < mask_columns ? static_cast<A>(*masks.at(n, 0, y, column)) : A(0);
            };
            stretched[(y + padding) * pitch + x] = (1 - fraction) * cell(low) + fraction * cell(high);
          }
        }

        T *const image = output.at(n), *written = image;
        const auto zero_up_to = [&](T* end) {
          std::memset(static_cast<void*>(written), 0, (end - written) * sizeof(T));
        };
        for (int64_t y = ys.begin; y < ys.end; y++) {
          const auto [low, high, fraction] = ys.source(y);
          const A *above = stretched.data() + low * pitch, *below = stretched.data() + high * pitch;
          T* row = image + y * width + xs.begin;
          zero_up_to(row);
          for (int64_t x = 0; x < visible; x += kLanes<A>) {
            store(Vec<A>(1 - fraction) * load<A>(above + x) + Vec<A>(fraction) * load<A>(below + x), row + x,
                  visible - x);
          }
          written = row + visible;
        }
        if (height * width > 0) zero_up_to(image + height * width);
      });
}

}  // namespace detops
