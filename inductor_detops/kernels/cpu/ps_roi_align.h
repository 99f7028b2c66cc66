// Position-sensitive RoIAlign. The geometry is in sampling.h and the loops in separable_pool.h.
#pragma once

#include "separable_pool.h"

namespace detops {

template <typename T, typename R>
void ps_roi_align(View<const T, 4> input, View<const R, 2> roi_list, double scale, int64_t sampling_ratio,
                  View<T, 4> output, View<int32_t, 4> channel_mapping) {
  const Rois<Wide<T, R>> rois("ps_roi_align", roi_list, Absent{}, std::array{scale}, input.size[0]);
  const std::array maps{input};
  const auto sampling =
      sample_bilinear<Wide<T>>(rois, maps, output.size[2], output.size[3], {sampling_ratio, true, false});
  pool_forward<true>(rois, sampling, maps, output);
  write_channel_mapping(channel_mapping);
}

template <typename T, typename R>
void ps_roi_align_backward(View<const T, 4> grad, View<const R, 2> roi_list, double scale, int64_t sampling_ratio,
                           View<T, 4> input_grad) {
  const Rois<Wide<T, R>> rois("ps_roi_align", roi_list, Absent{}, std::array{scale}, input_grad.size[0]);
  const std::array maps{input_grad};
  const auto sampling = sample_bilinear<Wide<T>>(rois, maps, grad.size[2], grad.size[3], {sampling_ratio, true, false});
  pool_backward(rois, sampling, grad, true, maps);
}

}  // namespace detops
