// The transforms of Winograd's F(Side, 3): `Side` outputs of a filter with three taps, from Side + 2 multiplications.
//
// They evaluate polynomials at these points, in this order: zero if Side is even, some pairs ±p, and infinity. A pair
// shares its even and its odd terms. Each transform is one-dimensional: it calls `in(i)` for its inputs and
// `out(i, value)` with its results.
#pragma once

#include "simd.h"

namespace detops::winograd {

using V = Vec<float>;
using at::vec::fmadd;

// Found by a search for the least error. In fp32 the first keep it a few times the direct sum's own; the textbook ±1,
// ±2 are several times worse. The second give about twenty times more, which is still far below the rounding of bf16.
template <int Side>
constexpr std::array<double, (Side + 1) / 2> kPoints = {};
template <>
inline constexpr std::array<double, 2> kPoints<4> = {0.625, 1.5};
template <>
inline constexpr std::array<double, 4> kPoints<7> = {0.25, 0.75, 1.125, 1.875};

template <int Side>
struct Coefficients {
  static constexpr int kPairs = (Side + 1) / 2, kZero = 1 - Side % 2;

  constexpr Coefficients() {
    for (int k = 0; k <= kPairs; k++) {
      double product[kPairs + 1] = {1};
      for (int other = 0; other < kPairs; other++) {
        const double root = kPoints<Side>[other] * kPoints<Side>[other];
        for (int i = kPairs; i >= 0 && other != k; i--) product[i] = (i ? product[i - 1] : 0) - root * product[i];
      }
      for (int i = 0; i <= kPairs; i++) without[k][i] = product[i];
      if (k == kPairs) break;
      const double p = kPoints<Side>[k];
      double value = 0, raised = 1;
      for (int i = kPairs; i >= 0; i--) value = value * p * p + product[i];
      norm[k] = 1 / (2 * p * (kZero ? p : 1) * value);
      for (int i = 0; i < Side; i++, raised *= p) power[k][i] = raised;
    }
  }

  // The product of x² - p² over all pairs but the k-th, as a polynomial in x². The last row lacks none.
  float without[kPairs + 1][kPairs + 1] = {};
  // For +p: one over the product of its distances to the other finite points. For -p the sign is that of (-1)^Side.
  float norm[kPairs] = {};
  float power[kPairs][Side] = {};
};

template <int Side>
struct Transforms {
  static constexpr Coefficients<Side> kOf{};
  static constexpr int kPairs = kOf.kPairs, kZero = kOf.kZero, kSpan = Side + 2, kPlanes = kSpan * kSpan;

  template <typename In, typename Out>
  C10_ALWAYS_INLINE static void input(const In& in, const Out& out) {
    V d[kSpan];
    DETOPS_UNROLL
    for (int i = 0; i < kSpan; i++) d[i] = in(i);
    // Every second input from `first` on, times the k-th polynomial, whose leading coefficient is one.
    const auto weighted = [&](int k, int first) __attribute__((always_inline)) {
      const int degree = k < kPairs ? kPairs - 1 : kPairs;
      V sum = d[first + 2 * degree];
      DETOPS_UNROLL
      for (int i = 0; i < degree; i++) sum = fmadd(V(kOf.without[k][i]), d[first + 2 * i], sum);
      return sum;
    };
    if (kZero) out(0, weighted(kPairs, 0));
    DETOPS_UNROLL
    for (int k = 0; k < kPairs; k++) {
      const V odd = weighted(k, kZero), even = weighted(k, kZero + 1);
      out(kZero + 2 * k, fmadd(V(kOf.power[k][1]), odd, even));
      out(kZero + 2 * k + 1, fmadd(V(-kOf.power[k][1]), odd, even));
    }
    out(kSpan - 1, weighted(kPairs, kZero));
  }

  template <typename In, typename Out>
  C10_ALWAYS_INLINE static void weight(const In& in, const Out& out) {
    const V g0 = in(0), g1 = in(1), g2 = in(2);
    if (kZero) out(0, g0 * V(1 / kOf.without[kPairs][0]));
    DETOPS_UNROLL
    for (int k = 0; k < kPairs; k++) {
      const V even = fmadd(V(kOf.power[k][2]), g2, g0);
      out(kZero + 2 * k, fmadd(V(kOf.power[k][1]), g1, even) * V(kOf.norm[k]));
      out(kZero + 2 * k + 1, fmadd(V(-kOf.power[k][1]), g1, even) * V(kZero ? kOf.norm[k] : -kOf.norm[k]));
    }
    out(kSpan - 1, g2);
  }

  template <typename In, typename Out>
  C10_ALWAYS_INLINE static void output(const In& in, const Out& out) {
    V even_and_odd[2][kPairs];
    DETOPS_UNROLL
    for (int k = 0; k < kPairs; k++) {
      const V plus = in(kZero + 2 * k), minus = in(kZero + 2 * k + 1);
      even_and_odd[0][k] = plus + minus, even_and_odd[1][k] = plus - minus;
    }
    DETOPS_UNROLL
    for (int i = 0; i < Side; i++) {
      const V* terms = even_and_odd[i % 2];
      V sum = V(kOf.power[0][i]) * terms[0];
      if (kZero && i == 0) sum = sum + in(0);
      if (i == Side - 1) sum = sum + in(kSpan - 1);
      DETOPS_UNROLL
      for (int k = 1; k < kPairs; k++) sum = fmadd(V(kOf.power[k][i]), terms[k], sum);
      out(i, sum);
    }
  }
};

// F(2, 3) on the planes of F(4, 3), without those of its second pair. It serves a tile that is half beyond the edge.
struct HalfTransforms {
  static constexpr float kP = kPoints<4>[0], kOther = kPoints<4>[1];

  static constexpr bool has_plane(int i) { return i < 3 || i == 5; }

  // The weight's planes were divided by their distances to the missing points, which is undone here.
  template <typename In, typename Out>
  C10_ALWAYS_INLINE static void input(const In& in, const Out& out) {
    const V d1 = in(1), d2 = in(2), scale(kP * kP - kOther * kOther);
    out(0, fmadd(V(-kP * kP), in(0), d2) * V(-kOther * kOther));
    out(1, fmadd(V(kP), d1, d2) * scale);
    out(2, fmadd(V(-kP), d1, d2) * scale);
    out(5, fmadd(V(-kP * kP), d1, in(3)));
  }

  template <typename In, typename Out>
  C10_ALWAYS_INLINE static void output(const In& in, const Out& out) {
    const V plus = in(1), minus = in(2);
    out(0, plus + minus + in(0));
    out(1, fmadd(V(kP), plus - minus, in(5)));
  }
};

// Applies a transform from `Inputs` to `Outputs` values down the columns of a square, then along its rows.
template <int Inputs, int Outputs, typename Transform, typename In, typename Out>
C10_ALWAYS_INLINE void along_both_axes(const Transform& transform, const In& in, const Out& out) {
  V half[Outputs][Inputs];
  for (int x = 0; x < Inputs; x++) {
    transform([&](int y) { return in(y, x); }, [&](int y, const V& value) { half[y][x] = value; });
  }
  for (int y = 0; y < Outputs; y++) {
    transform([&](int x) { return half[y][x]; }, [&](int x, const V& value) { out(y, x, value); });
  }
}

}  // namespace detops::winograd
