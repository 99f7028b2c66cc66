// The activations that a convolution can end in. Each keeps a NaN, and is within a few roundings of eager's.
#pragma once

#include "simd.h"

namespace detops {

// In the order of `Kind` in activations.py.
enum class Activation : int64_t { none, clamp, leaky_relu, hardsigmoid, hardswish, sigmoid, silu, gelu, gelu_tanh };

constexpr float kLog2e = 1.44269504089f;

// e to the power of `factor` times x.
C10_ALWAYS_INLINE Vec<float> exponential(const Vec<float>& x, float factor) {
#ifdef CPU_CAPABILITY_AVX512
  // A power of two: a polynomial for the fraction, fitted to a relative error of 8e-8, and scaling for the whole part.
  const __m512 power = x * Vec<float>(factor * kLog2e);
  const Vec<float> fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Vec<float> sum(0.00186713057f);
  DETOPS_UNROLL
  for (float coefficient : {0.00901702925f, 0.0557999139f, 0.24016445f, 0.693151312f, 1.f})
    sum = at::vec::fmadd(sum, fraction, Vec<float>(coefficient));
  return _mm512_scalef_ps(sum, power);
#else
  return Vec<float>::blendv((x * Vec<float>(factor)).exp_u20(), x, x.isnan());  // It would make a number of a NaN.
#endif
}

// 1 / (1 + e^-x), times `factor`. Of a result in bf16, an error of 1.5e-4 is a twenty-fifth of its rounding.
template <typename Result>
C10_ALWAYS_INLINE Vec<float> times_sigmoid(const Vec<float>& factor, const Vec<float>& x) {
  using V = Vec<float>;
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (std::is_same_v<Result, c10::BFloat16>) {
    const V power = x * V(-kLog2e), fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    V sum(0.07706707f);
    DETOPS_UNROLL
    for (float coefficient : {0.227645f, 0.6951168f, 1.f}) sum = at::vec::fmadd(sum, fraction, V(coefficient));
    return factor * V(_mm512_rcp14_ps(V(1) + V(_mm512_scalef_ps(sum, power))));
  }
#endif
  return factor / (V(1) + exponential(x, -1));
}

// The share of a normal distribution below x, by formula 7.1.26 of Abramowitz and Stegun.
C10_ALWAYS_INLINE Vec<float> normal_share(const Vec<float>& x) {
  using V = Vec<float>;
  const V t = V(1) / at::vec::fmadd(x.abs(), V(0.3275911f * 0.70710678f), V(1));
  V sum(1.061405429f);
  DETOPS_UNROLL
  for (float coefficient : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    sum = at::vec::fmadd(sum, t, V(coefficient));
  }
  const V tail = sum * t * V(0.5f) * exponential(x * x, -0.5f);
  return V::blendv(V(1) - tail, tail, x < V(0));
}

// Calls `use` with the function. A clamp has its bounds in `a` and `b`, and a leaky ReLU its slope in `a`.
template <typename Result, typename Use>
C10_ALWAYS_INLINE void with_activation(Activation kind, float a, float b, const Use& use) {
  using V = Vec<float>;
  const auto ramp = [](const V& x) { return at::vec::clamp(x + V(3), V(0), V(6)) * V(1.f / 6); };
  switch (kind) {
    case Activation::none:
      return use([](const V& x) { return x; });
    case Activation::clamp:
      return use([=](const V& x) { return at::vec::clamp(x, V(a), V(b)); });
    case Activation::leaky_relu:
      return use([=](const V& x) { return V::blendv(x * V(a), x, x > V(0)); });
    case Activation::hardsigmoid:
      return use(ramp);
    case Activation::hardswish:
      return use([=](const V& x) { return x * ramp(x); });
    case Activation::sigmoid:
      return use([](const V& x) { return times_sigmoid<Result>(V(1), x); });
    case Activation::silu:
      return use([](const V& x) { return times_sigmoid<Result>(x, x); });
    case Activation::gelu:
      return use([](const V& x) { return x * normal_share(x); });
    case Activation::gelu_tanh:
      return use([](const V& x) {
        return times_sigmoid<Result>(x, V(2 * 0.7978845608f) * x * at::vec::fmadd(x * x, V(0.044715f), V(1)));
      });
  }
}

}  // namespace detops
