// Calls every C++ kernel on seeded random shapes, layouts and values, non-finite ones included.
//
// A kernel may throw. For each kernel this prints how many calls returned and a checksum of their results.
#include <cstdio>
#include <deque>

#include "convolution.h"
#include "deform_attn.h"
#include "deform_conv2d.h"
#include "fuzz_int8.h"
#include "fuzzing.h"
#include "heatmap_peaks.h"
#include "mask_intersections.h"
#include "nms.h"
#include "parallel_nms.h"
#include "paste_masks.h"
#include "ps_roi_align.h"
#include "ps_roi_pool.h"
#include "roi_align.h"
#include "roi_pool.h"
#include "rotated_iou.h"
#include "rotated_nms.h"
#include "rotated_roi_align.h"
#include "soft_nms_scores.h"
#include "weight_gradient.h"

// ATen's vectors take `exp` from SLEEF, which is inside libtorch. This program links no library.
#define LANE_BY_LANE(name, Vector)                                                            \
  extern "C" Vector name(Vector x) {                                                          \
    for (size_t lane = 0; lane < sizeof x / sizeof x[0]; lane++) x[lane] = std::exp(x[lane]); \
    return x;                                                                                 \
  }
#if defined(CPU_CAPABILITY_AVX512)
LANE_BY_LANE(Sleef_expf16_u10, __m512)
LANE_BY_LANE(Sleef_expd8_u10, __m512d)
#elif defined(CPU_CAPABILITY_AVX2)
LANE_BY_LANE(Sleef_expf8_u10, __m256)
LANE_BY_LANE(Sleef_expd4_u10, __m256d)
#endif

template <typename T>
static void fuzz_nms() {
  const int64_t n = between(0, 1) ? between(0, 20) : between(0, between(0, 29) ? 3000 : 12000);
  Tensor<T, 2> boxes({n, 4}, any_layout(), 0, 500);
  for (int64_t i = 0; i < 2 * n; i++)
    *boxes.out.at(i / 2, 2 + i % 2) = *boxes.out.at(i / 2, i % 2) + static_cast<T>(number(-2, 40));
  const Tensor<T, 1> scores({n}, any_layout());
  const Tensor<int64_t, 1> classes({n}, any_layout(), -1, 2), keep({between(0, between(0, 1) ? n + 3 : 30)}),
      count({1});
  const double iou = number(-0.1, 1.1);
  attempt("nms", keep, [&] { nms(boxes.in(), scores.in(), Absent{}, iou, Absent{}, keep.out, count.out); });
  attempt("batched_nms", keep,
          [&] { nms(boxes.in(), scores.in(), classes.in(), iou, number(-1, 0), keep.out, count.out); });
}

template <typename T>
static void fuzz_overlaps() {
  const int64_t n = between(0, 1) ? between(0, 20) : between(0, between(0, 29) ? 200 : 1500), m = between(0, 9);
  Tensor<T, 2> boxes({n, 4}, any_layout(), 0, 500), turned({n, 5}, any_layout(), 0, 500),
      few({m, 5}, any_layout(), 0, 500);
  for (int64_t i = 0; i < 2 * n; i++) {
    *boxes.out.at(i / 2, 2 + i % 2) = *boxes.out.at(i / 2, i % 2) + static_cast<T>(number(-2, 40));
    *turned.out.at(i / 2, 2 + i % 2) = static_cast<T>(number(-2, 40));
  }
  const Tensor<T, 1> scores({n}, any_layout()), values({n});
  const Tensor<T, 2> matrix({m, n}), others({n, 5}, any_layout(), 0, 500);
  const int64_t last_class = between(0, 2);  // Compilers differ in the order in which they evaluate arguments.
  const Tensor<int64_t, 1> classes({n}, any_layout(), 0, last_class);
  const Tensor<bool, 1> kept({n});
  const Tensor<bool, 2> masks({m, n}, any_layout(), 0, 1);
  const Tensor<int64_t, 2> shared({m, m});
  const double iou = number(-0.1, 1.1), sigma = number(0.1, 2), least = std::abs(number(0, 0.5));
  const View<const double, 0> threshold{&iou, {}, {}};
  const bool choice = between(0, 1);
  attempt("rotated_iou", matrix, [&] { rotated_iou(few.in(), turned.in(), false, matrix.out); });
  attempt("rotated_iou", values, [&] { rotated_iou(others.in(), turned.in(), true, values.out); });
  attempt("nms_rotated", kept, [&] { nms_rotated_mask(turned.in(), classes.in(), iou, kept.out); });
  attempt("fast_nms", kept, [&] { fast_nms_mask(boxes.in(), classes.in(), threshold, false, kept.out); });
  for (int64_t i = 0; i < n; i++) *turned.out.at(i, 4) = static_cast<T>(number(-3, 3));
  attempt("fast_nms", kept, [&] { fast_nms_mask(turned.in(), Absent{}, threshold, true, kept.out); });
  attempt("matrix_nms", values, [&] { matrix_nms_decay(boxes.in(), classes.in(), choice, sigma, values.out); });
  attempt("soft_nms", values,
          [&] { soft_nms_scores(boxes.in(), scores.in(), classes.in(), choice, iou, sigma, least, values.out); });
  attempt("mask_intersections", shared, [&] { mask_intersections(masks.in(), shared.out); });
}

template <typename T>
static void fuzz_sampling() {
  const int64_t n = between(0, 2), c = between(0, 90), h = between(0, 9), w = between(0, 9), k = between(0, 6);
  const int64_t ph = between(0, 3), pw = between(1, 3), ratio = between(-1, 3), heads = between(0, 2);
  Tensor<Wide<T>, 2> rois({k, 6}, any_layout(), -5, 25);
  for (int64_t i = 0; i < k; i++) *rois.out.at(i, 0) = between(0, 49) && n ? between(0, n - 1) : number(-2, 5);
  const Tensor<int64_t, 1> levels({k}, any_layout(), -1, 2);
  const Tensor<T, 4> fine({n, c, h, w}, any_layout()), coarse({n, c, h / 2, w / 2}, any_layout());
  const Tensor<T, 4> pooled({k, c, ph, pw}), incoming({k, c, ph, pw}, any_layout());
  const std::array scales{number(0, 1), 0.25};
  attempt("roi_align_rotated", pooled, [&] {
    roi_align_rotated(std::array{fine.in(), coarse.in()}, rois.in(), levels.in(), scales, ph, pw, ratio, k % 2,
                      pooled.out);
  });
  attempt("roi_align_rotated_backward", fine, [&] {
    roi_align_rotated_backward(incoming.in(), rois.in(), levels.in(), scales, n, 0, 0, ratio, k % 2,
                               std::array{fine.out, coarse.out});
  });

  Tensor<int64_t, 2> shapes({2, 2}, any_layout(), 1, 5);
  const int64_t cells = *shapes.out.at(0, 0) * *shapes.out.at(0, 1) + *shapes.out.at(1, 0) * *shapes.out.at(1, 1);
  if (between(0, 9) == 0) *shapes.out.at(1, 1) = between(0, 1) ? between(-2, 9) : INT64_MAX;
  const Tensor<T, 4> value({n, cells, heads, c}, any_layout()), value_grad(value.out.size);
  const Tensor<Wide<T>, 6> locations({n, k, heads, 2, ph, 2}, any_layout(), -0.3, 1.3),
      locations_grad(locations.out.size);
  const Tensor<T, 5> weights({n, k, heads, 2, ph}, any_layout()), weights_grad(weights.out.size);
  const Tensor<T, 3> result({n, k, heads * c}), grad(result.out.size, any_layout());
  attempt("ms_deform_attn", result,
          [&] { ms_deform_attn(value.in(), shapes.in(), locations.in(), weights.in(), result.out); });
  attempt("ms_deform_attn_backward", value_grad, [&] {
    ms_deform_attn_backward(grad.in(), value.in(), shapes.in(), locations.in(), weights.in(), value_grad.out,
                            locations_grad.out, weights_grad.out);
  });
}

template <typename T>
static void fuzz_roi_ops() {
  const int64_t n = between(0, 3), c = between(0, 70), h = between(0, 12), w = between(0, 12), k = between(0, 12);
  const int64_t ph = between(1, 3), pw = between(1, 3), ratio = between(-1, 3), ps_c = c / 3;
  const double scale = number(0, 1);
  Tensor<Wide<T>, 2> rois({k, 5}, any_layout(), -5, 25);
  for (int64_t i = 0; i < k; i++) *rois.out.at(i, 0) = between(0, 49) && n ? between(0, n - 1) : number(-2, 5);
  const Tensor<int64_t, 1> levels({k}, any_layout(), -1, 2);
  const Tensor<T, 4> fine({n, c, h, w}, any_layout()), coarse({n, c, h / 2, w / 2}, any_layout());
  const Tensor<T, 4> pooled({k, c, ph, pw}, any_layout(Layout::channels_last)), maxima({k, c, ph, pw});
  const Tensor<T, 4> ps_input({n, ps_c * ph * pw, h, w}, any_layout()), ps_pooled({k, ps_c, ph, pw});
  const Tensor<int32_t, 4> argmax({k, c, ph, pw}, Layout::contiguous, -2, h * w), mapping({k, ps_c, ph, pw});
  const std::array scales{scale, scale / 2};
  attempt("roi_pool_backward", fine, [&] { roi_pool_backward(maxima.in(), rois.in(), argmax.in(), fine.out); });
  attempt("roi_align", pooled, [&] {
    roi_align(std::array{fine.in(), coarse.in()}, rois.in(), levels.in(), scales, ratio, k % 2, pooled.out);
  });
  // On maps this small, roi_align would never sweep a channels-last one.
  const Tensor<T, 4> deep({n, 64 + c, h + 1, w + 1}, any_layout());
  const Tensor<T, 4> swept({k, deep.out.size[1], ph, pw}, any_layout(Layout::channels_last));
  attempt("sweep", swept, [&] {
    const Rois<Wide<T>> list("sweep", rois.in(), Absent{}, std::array{scale}, n);
    const auto sampling = sample_bilinear<Wide<T>>(list, std::array{deep.in()}, ph, pw, {ratio, k % 2 == 1, true});
    Sweeps<Wide<T>, T> sweeps(sampling, swept.out);
    for (int64_t image = 0; image < n; image++) sweeps.add({deep.in(), image}, list, list.on_map(0, image));
    sweeps.run();
  });
  const Tensor<T, 1> run({between(0, 99)}), streamed(run.out.size);
  attempt("stream", streamed, [&] { stream(run.out.data, run.extent, streamed.out.data), finish_streaming(); });
  attempt("roi_align_backward", fine, [&] {
    roi_align_backward(pooled.in(), rois.in(), levels.in(), scales, ratio, k % 2, std::array{fine.out, coarse.out});
  });
  attempt("roi_pool", maxima, [&] { roi_pool(fine.in(), rois.in(), scale, maxima.out, argmax.out); });
  attempt("roi_pool_backward", fine, [&] { roi_pool_backward(maxima.in(), rois.in(), argmax.in(), fine.out); });
  attempt("ps_roi_pool", ps_pooled, [&] { ps_roi_pool(ps_input.in(), rois.in(), scale, ps_pooled.out, mapping.out); });
  attempt("ps_roi_pool_backward", ps_input,
          [&] { ps_roi_pool_backward(ps_pooled.in(), rois.in(), scale, ps_input.out); });
  attempt("ps_roi_align", ps_pooled,
          [&] { ps_roi_align(ps_input.in(), rois.in(), scale, ratio, ps_pooled.out, mapping.out); });
  attempt("ps_roi_align_backward", ps_input,
          [&] { ps_roi_align_backward(ps_pooled.in(), rois.in(), scale, ratio, ps_input.out); });
}

template <typename T>
static void fuzz_masks_and_heatmaps() {
  const int64_t n = between(0, 4), padding = between(0, 2), rows = between(1, 9), columns = between(1, 9);
  const Tensor<T, 4> masks({n, 1, rows, columns}, any_layout()), images({n, 1, between(0, 30), between(0, 30)});
  const Tensor<Wide<T>, 2> boxes({n, 4}, any_layout(), -10, 40);
  Tensor<Wide<T>, 2> sizes({n, 2}, any_layout(), -1, 40);
  for (int64_t i = 0; i < n; i++) *sizes.out.at(i, i % 2) = between(1, 20);  // Two huge sides would take seconds.
  const Tensor<int64_t, 3> peaks({n, 1, 2});
  attempt("heatmap_peaks", peaks, [&] { heatmap_peaks(masks.in(), sizes.in(), peaks.out); });
  attempt("paste_masks", images, [&] { paste_masks(masks.in(), boxes.in(), padding, images.out); });
}

template <typename T>
static void fuzz_convolutions() {
  const bool large = between(0, 7) == 0;  // Enough for Winograd's algorithm and for several chunks of pixels.
  const int64_t groups = large ? 1 : between(1, 2), offset_groups = between(1, 2), n = between(large, 2);
  const int64_t c = large ? 64 : groups * offset_groups * between(0, 9),
                o = groups * between(large ? 32 : 1, large ? 40 : 20);
  const int64_t kh = large ? 3 : between(1, 3), kw = large ? 3 : between(1, 3), step = large ? 1 : between(1, 2),
                pad = between(0, 3);
  const int64_t h = between(large ? 24 : 3, large ? 27 : 8), w = between(large ? 24 : 3, large ? 27 : 8);
  const int64_t oh = (h + 2 * pad - kh) / step + 1, ow = (w + 2 * pad - kw) / step + 1,
                samples = offset_groups * kh * kw;
  const std::array<int64_t, 8> options{step, step, pad, pad, 1, 1, groups, offset_groups};
  const Tensor<T, 4> input({n, c, h, w}, Layout::channels_last), weight({o, c / groups, kh, kw}, any_layout());
  const Tensor<T, 4> offset({n, 2 * samples, oh, ow}, any_layout(), -4, 4), mask({n, samples, oh, ow}, any_layout());
  const Tensor<T, 4> output({n, o, oh, ow}, any_layout(Layout::channels_last)),
      input_grad(input.out.size, any_layout());
  const Tensor<T, 4> weight_grad(weight.out.size), offset_grad(offset.out.size), mask_grad(mask.out.size);
  const Tensor<T, 1> bias({o}, any_layout());
  attempt("deform_conv2d", output,
          [&] { deform_conv2d(input.in(), weight.in(), offset.in(), mask.in(), bias.in(), options, output.out); });
  attempt("deform_conv2d_backward", weight_grad, [&] {
    deform_conv2d_backward(output.in(), input.in(), weight.in(), offset.in(), mask.in(), options, input_grad.out,
                           weight_grad.out, offset_grad.out, mask_grad.out, bias.out);
  });
  if constexpr (!std::is_same_v<T, double>) {
    const Tensor<T, 4> result(output.out.size, Layout::channels_last);
    if (groups > 1 || c == 0) return;
    attempt("weight_gradient", weight_grad,
            [&] { weight_gradient(result.in(), input.in(), {step, step}, {pad, pad}, weight_grad.out); });
  }
}

// One of the convolution's algorithms, on a layer of any kind that it takes. With ordinary values the result is also
// held to a plain sum in double.
enum class Algorithm { depthwise, dots, direct, few_pixels, by_tiles, by_filters, large_tiles };

template <typename Precision, typename T>
static void fuzz_layer(const char* name, Algorithm algorithm) {
  const bool tiled = algorithm >= Algorithm::by_tiles, is_direct = algorithm == Algorithm::direct;
  const int64_t groups = algorithm == Algorithm::depthwise ? (between(0, 1) ? 16 : between(1, 70))
                         : is_direct                       ? between(1, 3)
                                                           : 1;
  int64_t c = tiled ? 16 * between(1, 2) : is_direct ? between(1, 12) * (groups > 1 ? 2 : 1) : 1;
  int64_t o = tiled || is_direct ? between(1, 40) : 1;
  if (algorithm == Algorithm::few_pixels) c = between(1, 150), o = between(113, 150);
  if (algorithm == Algorithm::by_filters) c = 16 * between(1, 5), o = between(1, 70);
  if (algorithm == Algorithm::dots) c = between(1, 50), o = between(1, 40);
  const bool is_whole = algorithm == Algorithm::dots || algorithm == Algorithm::by_filters || groups == 16;
  Pair window{3, 3}, stride{1, 1}, dilation{1, 1}, size, outputs, pad;
  const int64_t n = between(1, 2), longest = algorithm == Algorithm::few_pixels ? 2 : groups == 16 ? 14 : 5;
  for (int axis : {0, 1}) {
    if (!tiled) window[axis] = between(1, 3), stride[axis] = between(1, 3), dilation[axis] = between(1, 2);
    pad[axis] = between(0, 1) * between(0, 3), size[axis] = 2 * between(1, longest);
    outputs[axis] = std::max<int64_t>((size[axis] + pad[axis] - window[axis]) / stride[axis], 0) + between(1, 2);
    if (algorithm == Algorithm::dots)
      window[axis] = 1, pad[axis] = 0, outputs[axis] = ceil_div(size[axis], stride[axis]);
  }

  std::deque<Tensor<T, 4>> tensors;
  std::array<View<const T, 4>, kMostParts> parts{};
  std::array<int64_t, kMostParts> zooms{};
  for (int64_t i = 0, left = groups * c, unit = tiled ? 16 : 1; left; i++) {
    const int64_t channels = i == 3 || is_whole ? left : unit * between(1, left / unit);
    zooms[i] = between(0, 1), left -= channels;
    const Layout layout = tiled || is_whole || between(0, 2) ? Layout::channels_last : any_layout();
    parts[i] = tensors.emplace_back(std::array{n, channels, size[0] >> zooms[i], size[1] >> zooms[i]}, layout).in();
  }
  const Tensor<T, 4> weight({groups * o, c, window[0], window[1]},
                            algorithm == Algorithm::dots ? Layout::contiguous : any_layout());
  const Tensor<T, 4> result({n, groups * o, outputs[0], outputs[1]}, Layout::channels_last);
  const int64_t zoom = between(0, 1), activation = hostile ? between(0, 8) : 1;
  const Tensor<T, 4> residual({n * between(0, 1), groups * o, (outputs[0] + zoom) >> zoom, (outputs[1] + zoom) >> zoom},
                              Layout::channels_last);
  const Tensor<float, 1> bias({groups * o}), none({0});
  const bool is_late = between(0, 1);
  const Layer<T, T, T, T> layer{{parts, zooms},
                                weight.in(),
                                {window, stride, pad, outputs, dilation},
                                {{bias.in(), none.in(), none.in(), none.in(), none.in(), 0},
                                 Activation(activation),
                                 {-2, 3},
                                 residual.in(),
                                 zoom,
                                 is_late,
                                 result.out}};
  attempt(name, result, [&] {
    if (algorithm == Algorithm::depthwise) return convolve_depthwise(layer);
    if (algorithm == Algorithm::dots) return convolve_by_dots(layer);
    if (algorithm == Algorithm::by_tiles) return winograd::convolve_by_tiles<4>(layer);
    if (algorithm == Algorithm::by_filters) return winograd::convolve_by_filters<4>(layer);
    if (algorithm == Algorithm::large_tiles) return winograd::convolve_by_tiles<7>(layer);
    Direct<Operands<Precision>, T, T, T, T>(layer).run();
  });

  const double bound = sizeof(Precision) == 2 ? 0.2 : algorithm == Algorithm::large_tiles ? 1e-2 : 2e-4;
  for (int probe = 0; probe < 40 && !hostile; probe++) {
    const int64_t i = between(0, n - 1), f = between(0, groups * o - 1), y = between(0, outputs[0] - 1),
                  x = between(0, outputs[1] - 1);
    double sum = *bias.in().at(f);
    for (const Pixels<T>& part : layer.input) {
      for (int64_t k = 0; k < part.channels * window[0] * window[1]; k++) {
        const int64_t own = k % part.channels, within = part.first_channel + own - f / o * c;
        const int64_t down = k / part.channels / window[1], across = k / part.channels % window[1];
        const T* pixel =
            part.pixel(i, y * stride[0] + down * dilation[0] - pad[0], x * stride[1] + across * dilation[1] - pad[1]);
        if (pixel && within >= 0 && within < c)
          sum += double(pixel[own * part.batch.stride[1]]) * double(*weight.in().at(f, within, down, across));
      }
    }
    const double added = residual.out.numel() ? double(*residual.in().at(i, f, y >> zoom, x >> zoom)) : 0;
    const double expected = std::clamp(sum + added * !is_late, -2., 3.) + added * is_late;
    const double actual = double(*result.in().at(i, f, y, x));
    if (!(std::abs(actual - expected) <= bound)) std::fprintf(stderr, "%s: %g, not %g\n", name, actual, expected);
  }
}

template <typename T>
static void fuzz_layers() {
  if constexpr (!std::is_same_v<T, double>) {
    fuzz_layer<T, T>("depthwise", Algorithm::depthwise);
    fuzz_layer<T, T>("dots", Algorithm::dots);
    fuzz_layer<T, T>("direct", Algorithm::direct);
    fuzz_layer<T, T>("few_pixels", Algorithm::few_pixels);
    fuzz_layer<T, T>("by_tiles", Algorithm::by_tiles);
    fuzz_layer<T, T>("by_filters", Algorithm::by_filters);
    fuzz_layer<T, T>("large_tiles", Algorithm::large_tiles);
  }
  // Autocast's form: fp32 operands at the precision of bf16.
  if constexpr (std::is_same_v<T, c10::BFloat16>) fuzz_layer<T, float>("narrowed", Algorithm::direct);
}

int main(int, char** arguments) {
  for (int round = 0; round < std::stoi(arguments[1]); round++) {
    hostile = round % 2;
    fuzz_nms<ELEMENT>();
    fuzz_overlaps<ELEMENT>();
    fuzz_sampling<ELEMENT>();
    fuzz_roi_ops<ELEMENT>();
    fuzz_masks_and_heatmaps<ELEMENT>();
    fuzz_convolutions<ELEMENT>();
    fuzz_layers<ELEMENT>();
    if constexpr (std::is_same_v<ELEMENT, float>) fuzz_int8();
  }
  for (const auto& [kernel, seen] : tally) std::printf("%s %d %.4e\n", kernel.c_str(), seen.first, seen.second);
}
