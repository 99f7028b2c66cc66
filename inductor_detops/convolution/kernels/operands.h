// The form in which the operands of a matrix product are held: fp32, or pairs of bf16 where the CPU multiplies those.
//
// AVX512-BF16 multiplies two pairs and adds both products to an fp32 sum, at twice the rate of fp32. A pair takes the
// place of one float, so gemm.h moves it as one. These instructions take subnormal numbers for zero, as in oneDNN.
#pragma once

#include "gemm.h"

namespace detops {

template <typename T>
struct Operands : Numbers {
  using Element = float;
  static constexpr int64_t kPerFloat = 1;

  template <typename... Count>
  C10_ALWAYS_INLINE static void write(const Vec<float>& value, T* target, Count... count) {
    store(value, target, count...);
  }

  template <typename S>
  C10_ALWAYS_INLINE static void copy(const S* source, int64_t count, float* target) {
    copy_run(source, count, target);
  }

  // Makes `row` the k-th of a packed panel.
  C10_ALWAYS_INLINE static void set_row(float* panel, int64_t k, const float* row) {
    std::memcpy(panel + k * kPanelWidth<float>, row, sizeof(float) * kPanelWidth<float>);
  }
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
    _mm256_mask_storeu_epi16(target, first_lanes(count), (__m256i)_mm512_cvtneps_pbh(value));
  }

  C10_ALWAYS_INLINE static void copy(const float* source, int64_t count, Element* target) {
    for (; count > kLanes<float>; count -= kLanes<float>, source += kLanes<float>, target += kLanes<float>) {
      write(_mm512_loadu_ps(source), target);
    }
    write(_mm512_maskz_loadu_ps(first_lanes(count), source), target, count);
  }

  C10_ALWAYS_INLINE static void copy(const Element* source, int64_t count, Element* target) {
    std::memcpy(target, source, count * sizeof(Element));
  }

  // Rows 2k and 2k + 1 are the two halves of one row of floats.
  C10_ALWAYS_INLINE static void set_row(float* panel, int64_t k, const float* row) {
    for (int64_t j = 0; j < kPanelWidth<float>; j += kLanes<float>) {
      const __m512i low = _mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(_mm512_loadu_ps(row + j)));
      float* pairs = panel + k / 2 * kPanelWidth<float> + j;
      const __m512i both = _mm512_or_si512(low, _mm512_slli_epi32(low, 16));
      _mm512_storeu_si512(pairs, _mm512_mask_mov_epi16(_mm512_loadu_si512(pairs), 0x55555555u << k % 2, both));
    }
  }

 private:
  static __mmask16 first_lanes(int64_t count) { return (1u << count) - 1; }
};
#endif

}  // namespace detops
