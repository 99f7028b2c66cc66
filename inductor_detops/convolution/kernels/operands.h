// The form in which the operands of a matrix product are held: fp32, or pairs of bf16 where the CPU multiplies those.
//
// AVX512-BF16 multiplies two pairs and adds both products to an fp32 sum, at twice the rate of fp32. A pair takes the
// place of one float, so a tile moves it as one. These instructions take subnormal numbers for zero, as in oneDNN.
#pragma once

#include "simd.h"

namespace detops {

template <typename T>
struct Operands {
  using Element = float;
  static constexpr int64_t kPerFloat = 1;

  C10_ALWAYS_INLINE static Vec<float> multiply_add(const Vec<float>& a, const Vec<float>& b, const Vec<float>& sums) {
    return at::vec::fmadd(a, b, sums);
  }

  template <typename... Count>
  C10_ALWAYS_INLINE static void write(const Vec<float>& value, T* target, Count... count) {
    store(value, target, count...);
  }

  // One vector of an operand, from those of `kPerFloat` channels in a row.
  C10_ALWAYS_INLINE static Vec<float> join(const Vec<float>& first, const Vec<float>&) { return first; }
};

#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512BF16__)
template <>
struct Operands<c10::BFloat16> {
  using Element = c10::BFloat16;
  static constexpr int64_t kPerFloat = 2;

  C10_ALWAYS_INLINE static Vec<float> multiply_add(__m512 a, __m512 b, __m512 sums) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
  }

  C10_ALWAYS_INLINE static void write(__m512 value, Element* target, int64_t count = kLanes<float>) {
    _mm256_mask_storeu_epi16(target, (1u << count) - 1, (__m256i)_mm512_cvtneps_pbh(value));
  }

  C10_ALWAYS_INLINE static Vec<float> join(__m512 first, __m512 second) {
    alignas(64) static constexpr uint16_t kInTurn[] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                                       8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (__m512)_mm512_permutexvar_epi16(_mm512_load_si512(kInTurn), (__m512i)_mm512_cvtne2ps_pbh(second, first));
  }
};
#endif

// Copies `count` numbers, widened or rounded to the target's type.
template <typename S, typename T>
C10_ALWAYS_INLINE void convert_run(const S* source, int64_t count, T* target) {
  if constexpr (std::is_same_v<S, T> && sizeof(T) == 2) {
    if (count >= 2 * kLanes<float>) return static_cast<void>(std::memcpy(target, source, count * sizeof(T)));
  }
  int64_t i = 0;
  for (; i + kLanes<float> <= count; i += kLanes<float>) Operands<T>::write(load<float>(source + i), target + i);
  if (i < count) Operands<T>::write(load<float>(source + i, count - i), target + i, count - i);
}

}  // namespace detops
