// Any convolution as a matrix product of windows and filters, with no matrix of windows in memory.
//
// A task is a patch of pixels and a slice of one group's filters. It goes through the channels in chunks whose panel
// stays in cache, and finishes each tile as soon as its last chunk is added. The weight is read anew on every call.
// With many pixels it is packed first: a large one for all threads, a small one by each, which is quicker than waiting
// for another core's. With few, a task packs each panel just before it uses it, and has fetched it during the panel
// before, so that no packed copy ever leaves the cache.
#pragma once

#include "staging.h"
#include "weights.h"

namespace detops {

struct DirectPlan {
  static constexpr int64_t kFewPixels = 512, kMostFilters = 256, kHugeBytes = 16 << 20, kSmallBytes = 160 << 10;

  // `depth` is the floats in a window of one group, and `pixel_bytes` what one more output pixel reads.
  DirectPlan(const Windows& windows, int64_t images, int64_t groups, int64_t filters, int64_t depth,
             int64_t pixel_bytes, int64_t most_threads)
      : pixels(images * windows.per_image()),
        vectors(ceil_div(filters, kVector)),
        weight_bytes(groups * vectors * kVector * depth * sizeof(float)),
        threads(threads_for((pixels + 16.) * groups * vectors * (depth + 8), most_threads)),
        packs_late(pixels <= (weight_bytes > kHugeBytes ? 4 : 1) * kFewPixels && groups * vectors >= 2 * kPanelVectors),
        packs_for_all(!packs_late && weight_bytes > kSmallBytes),
        division(threads, pixels, packs_late ? 64 : 16, most_pixels(pixel_bytes), groups, vectors,
                 kMostFilters / kVector),
        patches(images, windows.outputs[0], windows.outputs[1], division.pieces, windows.size[0] > 1 ? 4 : 1) {}

  // A patch's input stays in the second-level cache. It is large enough to wait for a weight that does not.
  int64_t most_pixels(int64_t pixel_bytes) const {
    if (packs_late) return kFewPixels;
    return std::clamp<int64_t>(kCachedBytes / 2 / pixel_bytes, weight_bytes > kCachedBytes ? 96 : 48, 1024);
  }

  int64_t pixels, vectors, weight_bytes, threads;
  bool packs_late, packs_for_all;
  Division division;
  Patches patches;
};

template <typename Form, typename T, typename... Others>
class Direct {
  using Element = typename Form::Element;
  static constexpr int64_t kPer = Form::kPerFloat, kPixelsAtOnce = 24, kShallow = 4096, kMostDepth = 512;

 public:
  explicit Direct(const Layer<T, Others...>& layer)
      : layer_(layer),
        copies_(!std::is_same_v<T, Element> || !layer.is_pointwise() || !layer.input.comes_in(kPer)),
        depth_(layer.windows.taps() * ceil_div(layer.channels, kPer)),
        plan_(layer.windows, layer.images, layer.groups, layer.filters, depth_, pixel_bytes() + distant_bytes(),
              omp_get_max_threads()),
        table_size_(plan_.patches.largest().pixels() + kMostTileRows),
        stage_(layer.windows, plan_.patches.largest(), pitch()),
        chunk_(round_up(ceil_div(layer.channels, ceil_div(depth_, kMostDepth)), 16)),
        has_chunks_(chunk_ < layer.channels),
        slices_(layer.groups * plan_.division.slices),
        packed_(plan_.packs_for_all * plan_.weight_bytes / sizeof(float)) {}

  void run() const {
    if (plan_.packs_for_all) pack(packed_.get(), threads_for(plan_.weight_bytes / 2));
    const auto new_state = [&] {
      const int64_t width = ceil_div(plan_.vectors, plan_.division.slices) * kVector;
      const int64_t own = plan_.packs_late ? depth_of(chunk_) * kPanelWidth<float> : plan_.weight_bytes / sizeof(float);
      State state{Staged<Element>(stage_, copies_, copies_ ? 1 : layer_.input.size(), table_size_),
                  Brief<float>(has_chunks_ ? table_size_ * width : kPixelsAtOnce * kPanelWidth<float>),
                  Brief<float>(plan_.packs_for_all ? 0 : own)};
      state.runs.reserve(kMostParts + layer_.windows.taps());
      if (!plan_.packs_for_all && !plan_.packs_late) pack(state.weight.get(), 1);
      return state;
    };
    share_out(plan_.patches.count() * slices_, plan_.threads, new_state,
              [&](State& state, int64_t task) { multiply(state, task / slices_, task % slices_); });
  }

 private:
  // A chunk of a panel. Its channels and vectors are counted within the group.
  struct Step {
    int64_t group;
    Interval channels, vectors;
  };

  struct State {
    Staged<Element> input;
    Brief<float> sums, weight;
    Lookahead next_pixels{}, next_weight{};
    std::vector<Run> runs{};
    std::vector<Step> steps{};
    int64_t held = -1;
  };

  // Pixels a large power of two apart would compete for a few sets of the cache.
  int64_t pitch() const {
    const int64_t channels = round_up(layer_.input.channels, kPer);
    return channels * sizeof(Element) % 1024 ? channels : channels + kCacheLine / sizeof(Element);
  }

  int64_t pixel_bytes() const { return layer_.input.channels * sizeof(Element) * layer_.windows.new_pixels(); }

  // A layer would wait for a large residual or output, so that is fetched a patch ahead, with the input.
  int64_t distant_bytes() const { return layer_.epilogue.distant_bytes(); }

  void look_ahead(const Patch& patch, State& state) const {
    state.input.list_reads(layer_.input, patch, state.next_pixels);
    for (int64_t n = patch.images.first; n < patch.images.end() && distant_bytes(); n++) {
      for (int64_t y = patch.rows.first; y < patch.rows.end(); y++) {
        state.next_pixels.add(layer_.epilogue.distant_at(n, y, patch.columns.first),
                              patch.columns.count * distant_bytes());
      }
    }
  }

  int64_t depth_of(int64_t channels) const { return layer_.windows.taps() * ceil_div(channels, kPer); }

  void list_runs(const Step& step, const Staged<Element>& input, std::vector<Run>& runs) const {
    const auto add = [&](const void* data, const int64_t* table, int64_t channels) {
      const Run run{static_cast<const float*>(data), table, ceil_div(channels, kPer)};
      const bool follows =
          !runs.empty() && runs.back().table == table && runs.back().data + runs.back().length == run.data;
      follows ? void(runs.back().length += run.length) : runs.push_back(run);
    };
    runs.clear();
    const Interval channels{step.group * layer_.channels + step.channels.first, step.channels.count};
    for (int64_t tap = 0; tap < layer_.windows.taps() && copies_; tap++) {
      add(input.copied() + stage_.offset_of_tap(tap) + channels.first, input.table(0), channels.count);
    }
    for (int64_t i = 0; i < layer_.input.size() && !copies_; i++) {
      const Pixels<T>& part = layer_.input.begin()[i];
      const int64_t begin = std::max<int64_t>(channels.first - part.first_channel, 0);
      const int64_t end = std::min(channels.end() - part.first_channel, part.channels);
      if (begin < end) add(part.batch.data + begin, input.table(i), end - begin);
    }
  }

  Interval filters_of(const Step& step) const { return layer_.filters_of(step.vectors, step.group); }

  // Where its panel starts in the packed weight.
  int64_t offset_of(const Step& step) const {
    const int64_t vectors_before = step.group * plan_.vectors + step.vectors.first;
    return (vectors_before * depth_ + depth_of(step.channels.first) * step.vectors.count) * kVector;
  }

  void list_steps(int64_t slice, std::vector<Step>& steps) const {
    const int64_t each = plan_.division.slices;
    for (int64_t first = 0; first < layer_.channels; first += chunk_) {
      const Interval channels{first, std::min(chunk_, layer_.channels - first)};
      for_each_panel(piece_of(plan_.vectors, each, slice % each),
                     [&](Interval vectors) { steps.push_back({slice / each, channels, vectors}); });
    }
  }

  void pack(float* target, int64_t threads) const {
    std::vector<Step> steps;
    for (int64_t slice = 0; slice < slices_; slice++) list_steps(slice, steps);
    share_out(
        steps.size(), threads, [] { return Absent{}; },
        [&](Absent, int64_t i) {
          pack_panel<Form>(layer_.weight, filters_of(steps[i]), steps[i].channels, target + offset_of(steps[i]));
        });
  }

  void look_ahead(const Step& step, Lookahead& reads) const {
    if (plan_.packs_late) return list_reads(layer_.weight, filters_of(step), step.channels, reads);
    reads.add(packed_.get() + offset_of(step), depth_of(step.channels.count) * step.vectors.count * sizeof(Vec<float>));
  }

  C10_NOINLINE void multiply(State& state, int64_t patch, int64_t slice) const {
    if (std::exchange(state.held, patch) != patch) state.input.hold(layer_, plan_.patches[patch], !copies_);
    const int64_t pixels = state.input.pixels, tiles = ceil_div(pixels, kMostTileRows);
    const float* weight = (plan_.packs_for_all ? packed_ : state.weight).get();
    std::vector<Step>& steps = state.steps;
    steps.clear();
    list_steps(slice, steps);
    const size_t own = steps.size();
    const bool is_last = slice + 1 == slices_;
    if (plan_.packs_late ? !is_last : plan_.weight_bytes > kCachedBytes) list_steps((slice + 1) % slices_, steps);

    // The next patch is fetched during all of this one's slices, or if that is only its input during the last.
    const int64_t slices = distant_bytes() ? slices_ : 1;
    if (slice == slices_ - slices) {
      state.next_pixels.clear();
      if (patch + 1 < plan_.patches.count() && pixels * pixel_bytes() <= 2 * kCachedBytes) {
        look_ahead(plan_.patches[patch + 1], state);
      }
      state.next_pixels.spread_over(slices * tiles * depth_ * own / ceil_div(layer_.channels, chunk_) / 2);
    }
    for (size_t i = 0; i < own; i++) {
      const Step& step = steps[i];
      const Interval filters = filters_of(step);
      const int64_t depth = depth_of(step.channels.count), width = step.vectors.count * kVector;
      if (plan_.packs_late) pack_panel<Form>(layer_.weight, filters, step.channels, state.weight.get());
      state.next_weight.clear();
      if (i + 1 < steps.size() && (plan_.packs_late || steps.size() > own)) look_ahead(steps[i + 1], state.next_weight);
      state.next_weight.spread_over(tiles * depth / 2);
      list_runs(step, state.input, state.runs);
      const Product product{state.runs.data(),
                            state.runs.data() + state.runs.size(),
                            depth,
                            weight + (plan_.packs_late ? 0 : offset_of(step)),
                            width,
                            step.channels.first > 0,
                            &state.next_pixels,
                            &state.next_weight};

      // Without chunks, all sums pass through the same few lines. Shallow tiles are finished a few at a time.
      const int64_t rows = tile_rows(step.vectors.count), at_once = depth * width < kShallow ? kPixelsAtOnce : rows;
      float* sums =
          state.sums.get() + has_chunks_ * (step.vectors.first - steps[0].vectors.first) * kVector * table_size_;
      const bool finishes = step.channels.end() == layer_.channels;
      for (int64_t first = 0; first < pixels; first += at_once, sums += has_chunks_ * at_once * width) {
        const int64_t count = std::min(at_once, pixels - first);
        const Places places = state.input.places().from(first);
        for (int64_t row = 0; row < count; row += rows) {
          const int64_t height = std::min(rows, count - row);
          if (finishes) layer_.epilogue.fetch(places.from(row), height, filters.first, filters.count);
          multiply_tile<Form>(product, step.vectors.count, first + row, height, sums + row * width);
        }
        if (finishes) layer_.epilogue.write(sums, width, places, count, filters.first, filters.count);
      }
    }
  }

  const Layer<T, Others...>& layer_;
  bool copies_;
  int64_t depth_;
  DirectPlan plan_;
  int64_t table_size_;
  Stage stage_;
  int64_t chunk_;  // Its channels.
  bool has_chunks_;
  int64_t slices_;
  Brief<float> packed_;
};

}  // namespace detops
