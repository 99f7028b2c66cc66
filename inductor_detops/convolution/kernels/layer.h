// A convolution's operands: its input in parts, its weight, and where each window lies.
#pragma once

#include "epilogue.h"

namespace detops {

using Pair = std::array<int64_t, 2>;

// The tensors that a layer's input may be concatenated from. All layers pass this many, and so share one build.
constexpr int kMostParts = 8;

// A batch, seen enlarged 2^zoom times by repeating its pixels.
template <typename T>
struct Pixels {
  Pixels() = default;
  explicit Pixels(View<const T, 4> batch, int64_t zoom = 0, int64_t first_channel = 0)
      : batch(batch),
        zoom(zoom),
        first_channel(first_channel),
        images(batch.size[0]),
        channels(batch.size[1]),
        height(batch.size[2] << zoom),
        width(batch.size[3] << zoom) {}

  const T* at(int64_t n, int64_t y, int64_t x) const { return batch.at(n, 0, y >> zoom, x >> zoom); }

  // The channels of one pixel, or null in the padding.
  const T* pixel(int64_t n, int64_t y, int64_t x) const {
    return y >= 0 && y < height && x >= 0 && x < width ? at(n, y, x) : nullptr;
  }

  bool has_dense_channels() const { return batch.stride[1] == 1 || channels == 1; }

  View<const T, 4> batch;
  int64_t zoom, first_channel, images, channels, height, width;
};

// Parts that follow each other along the channels. Those with no channels are left out.
template <typename T>
class Input {
 public:
  Input(const std::array<View<const T, 4>, kMostParts>& parts, const std::array<int64_t, kMostParts>& zooms) {
    for (int i = 0; i < kMostParts; i++) {
      if (parts[i].size[1]) parts_[count_++] = Pixels<T>(parts[i], zooms[i], channels);
      channels += parts[i].size[1];
    }
  }

  const Pixels<T>* begin() const { return parts_; }
  const Pixels<T>* end() const { return parts_ + count_; }
  int64_t size() const { return count_; }

  // Whether each part holds a pixel's channels side by side, in whole groups of this many.
  bool comes_in(int64_t channels_each) const {
    return std::all_of(begin(), end(), [&](const Pixels<T>& part) {
      return part.has_dense_channels() && part.channels % channels_each == 0;
    });
  }

  int64_t channels = 0;

 private:
  Pixels<T> parts_[kMostParts];
  int64_t count_ = 0;
};

// Where the window of each output pixel lies in the input. `pad` is what comes above and to the left of it.
struct Windows {
  Pair size, stride, pad, outputs, dilation{1, 1};

  int64_t taps() const { return size[0] * size[1]; }
  int64_t per_image() const { return outputs[0] * outputs[1]; }
  // How many input pixels one more output pixel adds to those that are read.
  int64_t new_pixels() const { return std::min(stride[0] * stride[1], taps()); }
};

template <typename T, typename W, typename R, typename O>
struct Layer {
  Input<T> input;
  View<const W, 4> weight;
  Windows windows;
  Epilogue<R, O> epilogue;
  const int64_t images = input.begin()->images, pixels = images * windows.per_image();
  // The channels and the filters are those of one group.
  const int64_t channels = weight.size[1], groups = input.channels / channels, filters = weight.size[0] / groups;

  // Those that some vectors of a group hold.
  Interval filters_of(Interval vectors, int64_t group = 0) const {
    const int64_t first = vectors.first * kLanes<float>;
    return {group * filters + first, std::min(vectors.count * kLanes<float>, filters - first)};
  }

  // Whether each window is one pixel of the input, with all its channels.
  bool is_pointwise() const {
    return windows.taps() == 1 && windows.pad == Pair{0, 0} && groups == 1 &&
           (windows.outputs[0] - 1) * windows.stride[0] < input.begin()->height &&
           (windows.outputs[1] - 1) * windows.stride[1] < input.begin()->width;
  }
};

}  // namespace detops
