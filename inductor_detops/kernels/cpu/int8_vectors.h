// Vectors of 32-bit lanes that are read from bytes, written as bytes, and take sums of four products of bytes.
//
// at::vec has none of this, so these are the compiler's own vector types. Every instruction set gives the same bits:
// where there is no VNNI the bytes are widened first, since AVX2's product of bytes saturates.
#pragma once

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#include <immintrin.h>
#endif

#include "common.h"

namespace detops::int8 {

#if defined(CPU_CAPABILITY_AVX512)
constexpr int kWidth = 16;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
using Floats = float __attribute__((vector_size(4 * kWidth)));
using Bytes = uint8_t __attribute__((vector_size(kWidth)));

#define DETOPS_INLINE inline __attribute__((always_inline))

// The first `count` elements. The rest are zeros.
template <typename Vector, typename T>
DETOPS_INLINE Vector read(const T* source, int64_t count = sizeof(Vector) / sizeof(T)) {
  Vector value{};
  std::memcpy(&value, source, count * sizeof(T));
  return value;
}

DETOPS_INLINE Floats widen(Bytes bytes) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32((__m128i)bytes));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes)));
#else
  return __builtin_convertvector(bytes, Floats);
#endif
}

DETOPS_INLINE Floats clamp(Floats value, float low, float high) {
  const Floats lows = low - Floats{}, highs = high - Floats{};
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_min_ps(highs, _mm512_max_ps(lows, value));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_min_ps(highs, _mm256_max_ps(lows, value));
#else
  const Floats raised = value < lows ? lows : value;
  return raised > highs ? highs : raised;
#endif
}

DETOPS_INLINE void write(Floats value, float* target, int64_t count = kWidth) {
#if defined(CPU_CAPABILITY_AVX512)
  _mm512_mask_storeu_ps(target, (1u << count) - 1, value);
#else
  std::memcpy(target, &value, count * sizeof(float));
#endif
}

// Values from 0 to 255, rounded to the nearest and a tie to the even one. Adding 2^23 leaves that in the lowest byte.
DETOPS_INLINE void write(Floats value, uint8_t* target, int64_t count = kWidth) {
  const Ints bits = (Ints)(value + 0x1p23f);
#if defined(CPU_CAPABILITY_AVX512)
  const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)bits);
#elif defined(CPU_CAPABILITY_AVX2)
  const __m256i halves = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
#else
  const Bytes bytes = __builtin_convertvector(bits, Bytes);
#endif
  std::memcpy(target, &bytes, count);
}

// Adds to each lane the products of its four unsigned bytes of `inputs` with its four signed bytes of `weights`.
DETOPS_INLINE void add_products(Ints& sums, Ints inputs, Ints weights) {
  // VNNI's intrinsic makes GCC copy each sum to another register and back.
#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
#elif defined(CPU_CAPABILITY_AVX2) && defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
#elif defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
  using Unsigned = uint16_t __attribute__((vector_size(sizeof(Ints))));
  const auto add_pairs = [&](Unsigned a, Shorts b) {
#if defined(CPU_CAPABILITY_AVX512)
    sums += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
    sums += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
  };
  add_pairs((Unsigned)inputs & 255, (Shorts)((Unsigned)weights << 8) >> 8);
  add_pairs((Unsigned)inputs >> 8, (Shorts)weights >> 8);
#else
  _Pragma("GCC unroll 4") for (int bit = 0; bit < 32; bit += 8) {
    sums += (inputs >> bit & 255) * (((weights >> bit & 255) ^ 128) - 128);
  }
#endif
}

// A batch with each pixel's channels together. It is copied if it has another layout, which no compiled graph gives it.
class Pixels {
 public:
  explicit Pixels(View<const uint8_t, 4> batch)
      : images(batch.size[0]), channels(batch.size[1]), height(batch.size[2]), width(batch.size[3]), data_(batch.data) {
    const int64_t wanted[] = {height * width * channels, 1, width * channels, channels};
    bool is_dense = true;
    for (int dim = 0; dim < 4; dim++) is_dense &= batch.size[dim] == 1 || batch.stride[dim] == wanted[dim];
    if (is_dense) return;
    copy_.reset(new uint8_t[batch.numel()]);
    data_ = copy_.get();
    parallel_for(images * height, [&](int64_t row) {
      uint8_t* target = copy_.get() + row * width * channels;
      for (int64_t x = 0; x < width; x++) {
        for (int64_t c = 0; c < channels; c++) *target++ = *batch.at(row / height, c, row % height, x);
      }
    });
  }

  const uint8_t* at(int64_t n, int64_t y, int64_t x) const { return data_ + ((n * height + y) * width + x) * channels; }
  const uint8_t* end() const { return at(images, 0, 0); }

  const int64_t images, channels, height, width;

 private:
  const uint8_t* data_;
  std::shared_ptr<uint8_t[]> copy_;
};

}  // namespace detops::int8
