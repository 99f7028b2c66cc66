// Moving data that does not fit in cache: fetching it ahead of its use, and writing it past the cache.
#pragma once

#include "common.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

namespace detops {

constexpr size_t kLargerThanCache = size_t{32} << 20;

// Fetches `runs` runs of `length` elements, `stride` apart, one cache line a step, so that the steps can be spread
// among arithmetic. Steps past the end do nothing.
class Prefetcher {
 public:
  Prefetcher() = default;

  template <typename T>
  Prefetcher(const T* start, int64_t length, int64_t runs, int64_t stride)
      : address_(reinterpret_cast<uintptr_t>(start)),
        lines_(ceil_div(length * sizeof(T), kCacheLine)),
        left_in_run_(lines_),
        left_(lines_ * runs),
        gap_(stride * sizeof(T) - lines_ * kCacheLine) {}

  void step() {
    if (left_ == 0) return;
    __builtin_prefetch(reinterpret_cast<const void*>(address_), 0, 2);
    address_ += kCacheLine, left_--;
    if (--left_in_run_ == 0) left_in_run_ = lines_, address_ += gap_;
  }

 private:
  uintptr_t address_ = 0;
  int64_t lines_ = 0, left_in_run_ = 0, left_ = 0;
  uintptr_t gap_ = 0;
};

// A copy that neither reads the target's cache lines first nor keeps them. The thread must call `finish_streaming`
// before another reads the target.
template <typename T>
void stream(const T* source, int64_t count, T* target) {
  const char* from = reinterpret_cast<const char*>(source);
  char *to = reinterpret_cast<char*>(target), *const end = to + count * sizeof(T);
#ifdef __AVX__
  const int64_t head = std::min<int64_t>(-reinterpret_cast<uintptr_t>(to) % kCacheLine, end - to);
  std::memcpy(to, from, head);
  for (from += head, to += head; end - to >= kCacheLine; from += kCacheLine, to += kCacheLine) {
    for (int half = 0; half < 2; half++) {
      const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + half);
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + half, bytes);
    }
  }
#endif
  std::memcpy(to, from, end - to);
}

inline void finish_streaming() {
#ifdef __AVX__
  _mm_sfence();
#endif
}

}  // namespace detops
