// Which boxes of a ranked list survive greedy NMS, and whether those suppress some other box.
//
// In a short list each survivor strikes out the boxes after it that it overlaps. In a long one, at first a box meets
// all the survivors before it. Once they are many, the list goes into a grid (box_grid.h), and each cell, on any thread
// and within the cache, finds each of its boxes a *rival*: a better box that overlaps it. The pass in rank order then
// has little left to do. A box with no rival meets the grid's outsiders alone, and one whose rival survived is
// suppressed. The others, and those whose search was cut short, meet the survivors of their cells. Below a threshold of
// 0 disjoint boxes suppress each other, and there is no grid.
//
// Sharing: a box in several cells keeps whichever rival is stored last. Its fate is the same with any of them.
#pragma once

#include <atomic>
#include <optional>

#include "box_grid.h"
#include "classes.h"

namespace detops {

template <typename G>
class Survivors {
 public:
  // Stops at `limit` survivors.
  Survivors(const Box<G>* ranked, size_t count, double iou_threshold, int64_t limit)
      : boxes_(ranked), threshold_(largest_not_above<G>(iou_threshold)), kept_(count) {
    count < kFewestInGrid ? settle_few(limit) : settle_many(iou_threshold, limit);
  }

  int64_t count() const { return count_; }
  bool has(Index rank) const { return kept_[rank]; }

  // Has to come before `suppress`.
  void file_all() {
    all_before(kept_.size());
    for (Index cell = 0; cell < cells_.size(); cell++) in_cell_before(cell, kept_.size());
  }

  // For a box that is worse than all of the list.
  C10_ALWAYS_INLINE bool suppress(const Box<G>& box) const {
    if (!grid_) return all_.boxes.overlaps(box, threshold_);
    if (cells_[grid_->middle_cell(box)].boxes.overlaps(box, threshold_)) return true;
    return box.can_overlap() &&
           overlaps_near(
               box, [&]() -> auto& { return all_.boxes; }, [&](Index cell) -> auto& { return cells_[cell].boxes; });
  }

 private:
  static constexpr int64_t kSurvivorsBeforeGrid = 96;
  static constexpr size_t kFewestInGrid = 192;  // Fewer boxes all meet each other in the time that building it takes.
  // The search for a rival ends here, or a cell full of duplicates would take quadratic time.
  static constexpr int64_t kMostRivalsTried = 1024;
  static constexpr Index kNoRival = 0, kUnknownRival = 1, kFirstRival = 2;

  // The survivors among the first `seen` of some boxes. They are filed only when they are needed.
  struct Filed {
    BoxList<G> boxes;
    Index seen = 0;
  };

  // All go into blocks first: a vector that is read just after one of its lanes was written has to wait for it.
  void settle_few(int64_t limit) {
    constexpr size_t kSide = kLanes<G>, kMostBlocks = kFewestInGrid / kSide + 1;
    const size_t count = kept_.size(), used = ceil_div(count, kSide);
    BoxBlock<G> blocks[kMostBlocks];
    unsigned suppressed[kMostBlocks] = {};
    blocks[count / kSide] = {};
    for (size_t rank = 0; rank < count; rank++) blocks[rank / kSide].set(rank % kSide, boxes_[rank]);
    for (size_t rank = 0; rank < count && count_ < limit; rank++) {
      if (suppressed[rank / kSide] >> rank % kSide & 1) continue;
      kept_[rank] = 1, count_++;
      const Box<G> box = boxes_[rank];
      for (size_t i = (rank + 1) / kSide; i < used; i++) suppressed[i] |= blocks[i].overlapping(box, threshold_);
    }
  }

  void settle_many(double iou_threshold, int64_t limit) {
    for (Index rank = 0; rank < kept_.size() && count_ < limit; rank++) {
      if (!grid_ && threshold_ >= 0 && all_.boxes.size() >= kSurvivorsBeforeGrid) find_rivals(iou_threshold);
      count_ += kept_[rank] = survives(rank);
    }
  }

  bool is_harmless(const Box<G>& box) const { return threshold_ >= 0 && !box.can_overlap(); }

  C10_ALWAYS_INLINE const BoxList<G>& all_before(Index end) {
    for (Index& rank = all_.seen; rank < end; rank++) {
      if (kept_[rank] && !is_harmless(boxes_[rank])) all_.boxes.add(boxes_[rank]);
    }
    return all_.boxes;
  }

  C10_ALWAYS_INLINE const BoxList<G>& in_cell_before(Index cell, Index end) {
    const Index *members = grid_->members(cell), count = grid_->member_count(cell);
    for (Index& i = cells_[cell].seen; i < count && members[i] < end; i++) {
      if (kept_[members[i]]) cells_[cell].boxes.add(boxes_[members[i]]);
    }
    return cells_[cell].boxes;
  }

  template <typename All, typename InCell>
  bool overlaps_near(const Box<G>& box, const All& all, const InCell& in_cell) const {
    const auto cells = grid_->cells_of(box, count_ / kLanes<G>);  // A cell costs about as much as a vector of boxes.
    if (cells.first == grid_->outside()) return all().overlaps(box, threshold_);
    bool found = false;
    grid_->for_each(cells, [&](Index cell) { found = found || in_cell(cell).overlaps(box, threshold_); });
    return found || in_cell(grid_->outside()).overlaps(box, threshold_);
  }

  C10_ALWAYS_INLINE bool survives(Index rank) {
    const Box<G>& box = boxes_[rank];
    if (!grid_) return is_harmless(box) || !all_before(rank).overlaps(box, threshold_);
    const Index rival = rivals_[rank].load(std::memory_order_relaxed);
    if (rival == kNoRival) return !in_cell_before(grid_->outside(), rank).overlaps(box, threshold_);
    if (rival != kUnknownRival && kept_[rival - kFirstRival]) return false;
    return !overlaps_near(
        box, [&]() -> auto& { return all_before(rank); },
        [&](Index cell) -> auto& { return in_cell_before(cell, rank); });
  }

  void find_rivals(double iou_threshold) {
    grid_.emplace(boxes_, kept_.size(), iou_threshold);
    const int64_t cells = grid_->outside();
    cells_.resize(cells + 1);
    rivals_ = std::vector<std::atomic<Index>>(kept_.size());
    const auto unknown = [&](Index rank) { rivals_[rank].store(kUnknownRival, std::memory_order_relaxed); };
    std::for_each_n(grid_->members(cells), grid_->member_count(cells), unknown);
    const int64_t share = int64_t(kept_.size()) < kBoxesWorthThreads ? cells : 1;
    parallel_for(
        cells / share, [] { return BoxList<G>(); },
        [&](BoxList<G>& list, int64_t task) {
          for (Index cell = task * share; cell < (task + 1) * share; cell++) find_rivals(cell, list);
        });
  }

  void find_rivals(Index cell, BoxList<G>& best) {
    const Index* members = grid_->members(cell);
    const int64_t count = grid_->member_count(cell);
    for (int64_t i = 0; i < count; i++) __builtin_prefetch(&boxes_[members[i]]);
    best.clear();
    for (int64_t i = 0; i < std::min(count, kMostRivalsTried); i++) best.add(boxes_[members[i]]);
    for (int64_t i = 1; i < count; i++) {
      const int64_t tried = std::min(i, best.size()), found = best.find_overlap(boxes_[members[i]], threshold_, tried);
      const Index rival = found < tried ? kFirstRival + members[found] : tried < i ? kUnknownRival : kNoRival;
      if (rival != kNoRival) rivals_[members[i]].store(rival, std::memory_order_relaxed);
    }
  }

  const Box<G>* boxes_;
  G threshold_;
  std::vector<uint8_t> kept_;
  int64_t count_ = 0;
  Filed all_;
  std::optional<BoxGrid<G>> grid_;
  std::vector<Filed> cells_;
  std::vector<std::atomic<Index>> rivals_;
};

}  // namespace detops
