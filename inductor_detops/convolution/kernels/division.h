// How a layer is divided among threads: its pixels into patches, its filters into slices, and a slice into panels.
//
// A result's bits never depend on the division, since no sum is shared between tasks.
#pragma once

#include <atomic>
#include <optional>

#include "tiles.h"

namespace detops {

// What one operand may take of the smallest second-level cache in common use.
constexpr int64_t kCachedBytes = 256 << 10;

// Waking a thread costs about as much as this many products of vectors.
inline int64_t threads_for(double products, int64_t most = omp_get_max_threads()) {
  return std::clamp<double>(products / 16000, 1, most);
}

// Calls `use` with each panel of a slice, counted in vectors.
template <typename Use>
C10_ALWAYS_INLINE void for_each_panel(Interval slice, const Use& use) {
  const int64_t panels = ceil_div(slice.count, kPanelVectors), least = slice.count / panels;
  for (int64_t i = 0, first = slice.first; i < panels; i++) {
    const int64_t count = least + (i < slice.count - least * panels);
    use(Interval{first, count});
    first += count;
  }
}

// How many pieces of pixels and slices of filters give `threads` equal shares.
struct Division {
  // A piece holds from `fewest` to `most` of the `pixels`, and a slice at most `widest` of a group's `vectors`.
  Division(int64_t threads, int64_t pixels, int64_t fewest, int64_t most, int64_t groups, int64_t vectors,
           int64_t widest)
      : pieces(ceil_div(pixels, most)), slices(ceil_div(vectors, widest)) {
    // More slices repeat the work on the input, and narrow ones are slower. More pieces repeat that on the weight.
    double best = 0;
    const int64_t least_pieces = pieces, least_slices = slices;
    if (pieces * slices * groups >= 16 * threads) return;
    for (int64_t s = least_slices; s <= std::min(vectors, least_slices + threads - 1); s++) {
      const int64_t width = ceil_div(vectors, s), rounds = ceil_div(least_pieces * s * groups, threads);
      for (int64_t tried = rounds; tried <= rounds + 1; tried++) {
        const int64_t p = std::clamp(tried * threads / (s * groups), least_pieces, pixels);
        const double cost = ceil_div(p * s * groups, threads) * (ceil_div(pixels, p) + fewest / 4.) * (width + 0.25);
        if (!best || cost < best) best = cost, pieces = p, slices = s;
      }
    }
  }

  int64_t pieces, slices;
};

// Runs `work(state, task)` for each task. A thread starts on the same part of every layer, whose input it has just
// written and may still have in cache. One that finishes early helps the others.
template <typename MakeState, typename Work>
void share_out(int64_t tasks, int64_t threads, const MakeState& make_state, const Work& work) {
  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> taken{0};
  };
  threads = std::min(threads, tasks);
  Share usual[4];
  std::vector<Share> many(threads > 4 ? threads : 0);
  Share* shares = many.empty() ? usual : many.data();
  const auto help = [&](int64_t home) {
    std::optional<decltype(make_state())> state;
    for (int64_t i = 0; i < threads; i++) {
      const Interval span = piece_of(tasks, threads, (home + i) % threads);
      std::atomic<int64_t>& taken = shares[(home + i) % threads].taken;
      for (int64_t next; taken.load(std::memory_order_relaxed) < span.count && (next = taken++) < span.count;) {
        if (!state) state.emplace(make_state());
        work(*state, span.first + next);
      }
    }
  };
  if (threads <= 1) return help(0);
  FirstError error;
#pragma omp parallel
  if (omp_get_thread_num() < threads) error.catch_from([&] { help(omp_get_thread_num()); });
  error.rethrow();
}

}  // namespace detops
