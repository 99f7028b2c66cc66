// How many pixels each two masks share.
//
// Masks are packed into a bit for each pixel. A pair counts the bits of the words between their first and last set one.
#pragma once

#include "common.h"

namespace detops {

inline void mask_intersections(View<const bool, 2> masks, View<int64_t, 2> shared) {
  const int64_t count = masks.size[0], pixels = masks.size[1], words = ceil_div(pixels, 64);
  std::vector<uint64_t> bits(count * words);
  std::vector<int64_t> begin(count, words), end(count, 0);
  parallel_for(count, [&](int64_t i) {
    for (int64_t pixel = 0; pixel < pixels; pixel += 8) {
      uint64_t bytes = 0;
      if (masks.stride[1] == 1 && pixel + 8 <= pixels) {
        std::memcpy(&bytes, masks.at(i, pixel), 8);
      } else {
        for (int64_t k = 0; k < std::min<int64_t>(8, pixels - pixel); k++) {
          bytes |= uint64_t{*masks.at(i, pixel + k)} << 8 * k;
        }
      }
      if (bytes == 0) continue;
      // A word's pixels may be in any order that all masks share.
      bits[i * words + pixel / 64] |= bytes << pixel / 8 % 8;
      begin[i] = std::min(begin[i], pixel / 64), end[i] = pixel / 64 + 1;
    }
  });
  parallel_for(count, [&](int64_t i) {
    for (int64_t j = 0; j <= i; j++) {
      int64_t both = 0;
      for (int64_t word = std::max(begin[i], begin[j]); word < std::min(end[i], end[j]); word++) {
        both += __builtin_popcountll(bits[i * words + word] & bits[j * words + word]);
      }
      *shared.at(i, j) = *shared.at(j, i) = both;
    }
  });
}

}  // namespace detops
