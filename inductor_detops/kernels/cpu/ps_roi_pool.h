// Position-sensitive average pooling over whole cells. The loops are in separable_pool.h.
//
// The reference's forward never reads the map's last row or column, while its backward does. Both directions here use
// the forward's bins, so the backward is the true derivative.
#pragma once

#include "separable_pool.h"

namespace detops {

template <typename A, typename G>
Sampling<A> sample_cells(const Rois<G>& rois, int64_t height, int64_t width, int64_t bin_rows, int64_t bin_columns) {
  Sampling<A> sampling(bin_rows, bin_columns);
  const auto add_axis = [&](G low, G high, int64_t bins, int64_t cells) {
    const G start = std::round(low);
    const double side = static_cast<double>(std::round(high)) - start;
    for (int64_t bin = 0; bin < bins; bin++) {
      sampling.add_mean(bin_span(start, side, bin, bins, std::max<int64_t>(cells - 1, 0)));
    }
  };
  for (int64_t k = 0; k < rois.size(); k++) {
    if (rois[k].pooled) {
      add_axis(rois[k].y1, rois[k].y2, bin_rows, height);
      add_axis(rois[k].x1, rois[k].x2, bin_columns, width);
    }
    sampling.finish_roi(1);
  }
  return sampling;
}

template <typename T, typename R>
void ps_roi_pool(View<const T, 4> input, View<const R, 2> roi_list, double scale, View<T, 4> output,
                 View<int32_t, 4> channel_mapping) {
  const Rois<Wide<T, R>> rois("ps_roi_pool", roi_list, Absent{}, std::array{scale}, input.size[0]);
  const auto sampling = sample_cells<Wide<T>>(rois, input.size[2], input.size[3], output.size[2], output.size[3]);
  pool_forward<true>(rois, sampling, std::array{input}, output);
  write_channel_mapping(channel_mapping);
}

template <typename T, typename R>
void ps_roi_pool_backward(View<const T, 4> grad, View<const R, 2> roi_list, double scale, View<T, 4> input_grad) {
  const Rois<Wide<T, R>> rois("ps_roi_pool", roi_list, Absent{}, std::array{scale}, input_grad.size[0]);
  const auto sampling = sample_cells<Wide<T>>(rois, input_grad.size[2], input_grad.size[3], grad.size[2], grad.size[3]);
  pool_backward(rois, sampling, grad, true, std::array{input_grad});
}

}  // namespace detops
