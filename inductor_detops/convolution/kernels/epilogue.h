// What follows the sums of products: bias, normalisation, residual and activation, applied while they are in cache.
#pragma once

#include "activations.h"
#include "arena.h"
#include "operands.h"
#include "patches.h"

namespace detops {

// ((sums + bias) - mean) / sqrt(variance + epsilon) * gain + shift, for each filter. One with no elements is left out.
struct ByFilter {
  View<const float, 1> bias, mean, variance, gain, shift;
  double epsilon;
};

// Tables of the bytes at which some pixels start in the output and in the residual.
struct Places {
  Places from(int64_t pixel) const { return {output + pixel, residual + pixel}; }

  int64_t *output, *residual;
};

template <typename R, typename O>
class Epilogue {
 public:
  // The residual and the output hold a pixel's channels side by side, and may be the same memory. The residual is
  // enlarged 2^zoom times, left out if it has no elements, and added after the activation if `is_late`.
  Epilogue(const ByFilter& terms, Activation activation, std::array<double, 2> parameters, View<const R, 4> residual,
           int64_t zoom, bool is_late, View<O, 4> output)
      : row_(output.size[1] + kLanes<float>),
        factors_(2 * row_),
        activation_(activation),
        parameters_(parameters),
        residual_(residual),
        zoom_(zoom),
        is_late_(is_late),
        output_(output),
        bytes_(output.numel() * sizeof(O)) {
    if (!residual.numel()) residual_ = {};
    for (int64_t f = 0; f < output.size[1]; f += kLanes<float>) {
      const auto term = [&](const View<const float, 1>& values, float otherwise) {
        return values.size[0] ? load<float>(values.data + f, values.size[0] - f) : Vec<float>(otherwise);
      };
      Vec<float> scale = term(terms.gain, 1);
      if (terms.variance.size[0]) scale = scale / (term(terms.variance, 0) + Vec<float>(terms.epsilon)).sqrt();
      Vec<float> shift = term(terms.shift, 0);
      if (terms.bias.size[0] || terms.mean.size[0]) shift = shift + (term(terms.bias, 0) - term(terms.mean, 0)) * scale;
      scale.store(factors_.get() + f), shift.store(factors_.get() + row_ + f);
    }
  }

  C10_NOINLINE void list(const Patch& patch, Places places) const {
    Grid::of(output_).list(patch, places.output);
    if (residual_.data) Grid::of(residual_, zoom_).list(patch, places.residual);
  }

  // A pixel's share of the residual, or else of the output, if that is so large that it has to be asked for long
  // before.
  int64_t distant_bytes() const {
    return bytes_ > 8 << 20 ? output_.size[1] * (has_whole_residual() ? sizeof(R) : sizeof(O)) : 0;
  }

  const void* distant_at(int64_t n, int64_t y, int64_t x) const {
    return has_whole_residual() ? static_cast<const void*>(residual_.at(n, 0, y, x)) : output_.at(n, 0, y, x);
  }

  // Asks for the memory that `write` will touch, if that is too much to be in cache.
  C10_ALWAYS_INLINE void fetch(Places places, int64_t pixels, int64_t filter, int64_t count) const {
    const auto fetch_from = [&](const auto* data, const int64_t* offsets) {
      for (int64_t f = filter; f < filter + count; f += kCacheLine / sizeof(*data)) {
        for (int64_t i = 0; i < pixels; i++) __builtin_prefetch(bytes_after(data + f, offsets[i]));
      }
    };
    if (bytes_ > 1 << 20 && residual_.data) fetch_from(residual_.data, places.residual);
    if (bytes_ > 8 << 20 && output_.data != static_cast<const void*>(residual_.data))
      fetch_from(output_.data, places.output);
  }

  // Finishes `count` filters of some pixels, whose sums are whole vectors and lie `pitch` apart.
  C10_NOINLINE __attribute__((flatten)) void write(const float* sums, int64_t pitch, Places places, int64_t pixels,
                                                   int64_t filter, int64_t count) const {
    const float* factors = factors_.get() + filter;
    const R* residual = residual_.data ? residual_.data + filter : nullptr;
    O* output = output_.data + filter;
    const int64_t row = row_;
    const bool adds_early = residual && !is_late_, adds_late = residual && is_late_;
    with_activation<O>(activation_, parameters_[0], parameters_[1], [=](const auto activate) {
      const auto finish = [=](int64_t f, auto... lanes) {
        const Vec<float> scale = load<float>(factors + f), shift = load<float>(factors + row + f);
        for (int64_t i = 0; i < pixels; i++) {
          Vec<float> value = at::vec::fmadd(load<float>(sums + i * pitch + f), scale, shift);
          if (adds_early) value = value + load<float>(bytes_after(residual + f, places.residual[i]), lanes...);
          value = activate(value);
          if (adds_late) value = value + load<float>(bytes_after(residual + f, places.residual[i]), lanes...);
          Operands<O>::write(value, bytes_after(output + f, places.output[i]), lanes...);
        }
      };
      int64_t f = 0;
      for (; f + kLanes<float> <= count; f += kLanes<float>) finish(f);
      if (f < count) finish(f, count - f);
    });
  }

  // Whether it does so little that the trip of the sums through memory, which `write` needs, would be most of it.
  bool is_light() const { return !residual_.data && activation_ == Activation::none; }

  // If it is light, a function of a pixel, a count of filters behind `filter` and their whole vector of sums. It
  // writes the same bits as `write`.
  auto writer(Places places, int64_t filter) const {
    const float *scales = factors_.get() + filter, *shifts = scales + row_;
    return [=, output = output_.data + filter](int pixel, int64_t f, const Vec<float>& sums) {
      const Vec<float> value = at::vec::fmadd(sums, load<float>(scales + f), load<float>(shifts + f));
      Operands<O>::write(value, bytes_after(output + f, places.output[pixel]));
    };
  }

 private:
  bool has_whole_residual() const { return residual_.data && !zoom_; }

  int64_t row_;
  Brief<float> factors_;  // A row of scales and a row of shifts.
  Activation activation_;
  std::array<double, 2> parameters_;
  View<const R, 4> residual_;
  int64_t zoom_;
  bool is_late_;
  View<O, 4> output_;
  int64_t bytes_;
};

}  // namespace detops
