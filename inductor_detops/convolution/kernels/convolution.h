// 2-D convolution with vectors along the channels, and with what comes before and after it in a detector.
//
// Before: concatenation, slicing and nearest-neighbour upsampling (layer.h). After: bias, normalisation, residual and
// activation (epilogue.h). The algorithm follows from shapes, layouts, type and instruction set alone, so a result's
// bits are the same in every run and on any number of threads. The weight is read anew on every call, so a change to
// it always takes effect.
#pragma once

#include "depthwise.h"
#include "direct.h"
#include "dots.h"
#include "heap.h"
#include "winograd.h"

namespace detops {

// The side of the Winograd tile that is cheapest, or 0 if the direct product is.
template <typename Precision, typename L>
int64_t best_tile(const L& layer) {
  if (!winograd::fits(layer.windows) || layer.groups > 1 || !layer.input.comes_in(kVector)) return 0;
  const int64_t side =
      std::is_same_v<Precision, c10::BFloat16> && winograd::cost(layer, 7) < winograd::cost(layer, 4) ? 7 : 4;
  const double weight = 9. * layer.channels * ceil_div(layer.filters, kVector);
  // Pairs halve the direct product, and its operands also take far less of the cache than planes in fp32 do.
  const double speed = Operands<Precision>::kPerFloat == 2 ? 2.6 : 1;
  return winograd::cost(layer, side) < weight * (layer.pixels / speed + 12) ? side : 0;
}

// With `flip` the weight is turned by 180 degrees, as the gradient of a convolution's input needs.
// The operands may be rounded to the type `Precision`, which is the one that the layer asked for.
template <typename Precision, typename T, typename W, typename R, typename O>
void convolution(Precision, const std::array<View<const T, 4>, kMostParts>& parts,
                 const std::array<int64_t, kMostParts>& zooms, View<const W, 4> weight, bool flip, Pair stride,
                 Pair pad, Pair dilation, const std::array<View<const float, 1>, 5>& by_filter, double epsilon,
                 int64_t activation, std::array<double, 2> parameters, View<const R, 4> residual, int64_t residual_zoom,
                 bool adds_late, View<O, 4> output) {
  if (output.numel() == 0) return;
  for (int dim = 2; dim < 4 && flip; dim++) {
    weight.data += (weight.size[dim] - 1) * weight.stride[dim];
    weight.stride[dim] *= -1;
  }
  keep_freed_memory_mapped();
  prefer_huge_pages(output);
  const ByFilter terms{by_filter[0], by_filter[1], by_filter[2], by_filter[3], by_filter[4], epsilon};
  const Layer<T, W, R, O> layer{
      {parts, zooms},
      weight,
      {{weight.size[2], weight.size[3]}, stride, pad, {output.size[2], output.size[3]}, dilation},
      {terms, static_cast<Activation>(activation), parameters, residual, residual_zoom, adds_late, output}};
  if (layer.groups > 1 && layer.channels * layer.filters > 1 && layer.channels % Operands<Precision>::kPerFloat) {
    fail("convolution: a group has ", layer.channels, " channels, but must hold whole pairs.");
  }
  if (layer.channels == 1 && layer.filters == 1) return convolve_depthwise(layer);
  if (suits_dots(layer)) return convolve_by_dots(layer);
  const int64_t side = best_tile<Precision>(layer);
  if constexpr (std::is_same_v<Precision, c10::BFloat16>) {
    if (side == 7) return winograd::convolve_by_tiles<7>(layer);
  }
  if (!side) return Direct<Operands<Precision>, T, W, R, O>(layer).run();
  winograd::has_few_tiles(layer, 4) ? winograd::convolve_by_filters<4>(layer) : winograd::convolve_by_tiles<4>(layer);
}

}  // namespace detops
