// RoIAlign on one feature map or on a pyramid of them, where `levels` names each RoI's map.
// The geometry is in sampling.h and the loops in separable_pool.h.
#pragma once

#include "separable_pool.h"

namespace detops {

template <typename Levels>
constexpr const char* kRoiAlignName = is_present<Levels> ? "multiscale_roi_align" : "roi_align";

template <typename T, typename R, typename Levels, size_t L>
void roi_align(std::array<View<const T, 4>, L> maps, View<const R, 2> roi_list, Levels levels,
               std::array<double, L> scales, int64_t sampling_ratio, bool aligned, View<T, 4> output) {
  const Rois<Wide<T, R>> rois(kRoiAlignName<Levels>, roi_list, levels, scales, maps[0].size[0]);
  const auto sampling =
      sample_bilinear<Wide<T>>(rois, maps, output.size[2], output.size[3], {sampling_ratio, aligned, true});
  pool_forward<false>(rois, sampling, maps, output);
}

template <typename T, typename R, typename Levels, size_t L>
void roi_align_backward(View<const T, 4> grad, View<const R, 2> roi_list, Levels levels, std::array<double, L> scales,
                        int64_t sampling_ratio, bool aligned, std::array<View<T, 4>, L> map_grads) {
  const Rois<Wide<T, R>> rois(kRoiAlignName<Levels>, roi_list, levels, scales, map_grads[0].size[0]);
  const auto sampling =
      sample_bilinear<Wide<T>>(rois, map_grads, grad.size[2], grad.size[3], {sampling_ratio, aligned, true});
  pool_backward(rois, sampling, grad, false, map_grads);
}

}  // namespace detops
