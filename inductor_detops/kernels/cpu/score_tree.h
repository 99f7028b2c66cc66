// Scored boxes in a packed R-tree whose nodes are one vector wide, and know the best box below each child.
//
// So the best of all is at the root, and a box changes the scores of those that it overlaps a vector at a time, with no
// look at branches that are elsewhere or have no box left.
#pragma once

#include "box_list.h"
#include "sort.h"

namespace detops {

template <typename G>
class ScoreTree {
 public:
  struct Entry {
    Box<G> box;  // It can overlap.
    G score;
    Index row;
  };

  // A box leaves once its score is below `least`, which is at least 0.
  ScoreTree(std::vector<Entry> entries, G least) : entries_(std::move(entries)), least_(least) {
    arrange(entries_.data(), entries_.size());
    add_level(entries_.size());
    for (Index i = 0; i < entries_.size(); i++) {
      Node& leaf = levels_[0][i / kWidth];
      leaf.place(i % kWidth, entries_[i].box);
      leaf.score[i % kWidth] = entries_[i].score, leaf.best[i % kWidth] = i;
    }
    for (int64_t count = entries_.size(); count > 1;) {
      add_level(count = levels_.back().size());
      for (int64_t i = 0; i < count; i++) {
        const Node& child = levels_.end()[-2][i];
        Node& parent = levels_.back()[i / kWidth];
        parent.place(i % kWidth, child.bounds());
        note_best(child, parent, i % kWidth);
      }
    }
  }

  bool empty() const { return !(levels_.back()[0].score[0] >= least_); }

  // Removes the best box, and of equal ones that of the lowest row. The score of each box whose IoU with it is above
  // the threshold is multiplied by `factor(IoU)`.
  template <typename Factor>
  Entry pick(G threshold, const Factor& factor) {
    const Index best = levels_.back()[0].best[0];
    const Entry picked{entries_[best].box, std::exchange(score_of(best), kGone), entries_[best].row};
    decay(levels_.size() - 1, 0, picked.box, threshold, factor);
    return picked;
  }

 private:
  using V = Vec<G>;
  static constexpr int64_t kWidth = kLanes<G>;
  static constexpr G kGone = -1;

  // A lane of a leaf is a box. Any other is a node of the level below: its bounds, and its best box's score and place.
  struct alignas(V) Node {
    G x1[kWidth], y1[kWidth], x2[kWidth], y2[kWidth], score[kWidth];
    Index best[kWidth] = {};

    Node() {
      for (int64_t lane = 0; lane < kWidth; lane++) place(lane, {INFINITY, INFINITY, -INFINITY, -INFINITY});
      V(kGone).store(score);
    }

    void place(int64_t lane, const Box<G>& box) {
      x1[lane] = box.x1, y1[lane] = box.y1, x2[lane] = box.x2, y2[lane] = box.y2;
    }

    Box<G> bounds() const {
      return {*std::min_element(x1, x1 + kWidth), *std::min_element(y1, y1 + kWidth),
              *std::max_element(x2, x2 + kWidth), *std::max_element(y2, y2 + kWidth)};
    }
  };

  void add_level(int64_t lanes) { levels_.emplace_back(std::max<int64_t>(ceil_div(lanes, kWidth), 1)); }
  G& score_of(Index place) { return levels_[0][place / kWidth].score[place % kWidth]; }

  // Halves the boxes, between whole nodes, along the edge in which a few of them differ most. That parts large boxes
  // from small ones too.
  static void arrange(Entry* entries, int64_t count) {
    if (count <= kWidth) return;
    G Box<G>::* widest = &Box<G>::x1;
    G most = 0;
    for (const auto edge : {&Box<G>::x1, &Box<G>::y1, &Box<G>::x2, &Box<G>::y2}) {
      G spread = 0;
      for (int64_t step = ceil_div(count, 32), i = 0; i < count / 2; i += step) {
        spread += std::abs(entries[i].box.*edge - entries[count - 1 - i].box.*edge);
      }
      if (spread > most) most = spread, widest = edge;
    }
    int64_t node = kWidth;
    while (node * kWidth < count) node *= kWidth;
    const int64_t half = ceil_div(count, node) / 2 * node;
    std::nth_element(entries, entries + half, entries + count,
                     [=](const Entry& a, const Entry& b) { return a.box.*widest < b.box.*widest; });
    arrange(entries, half), arrange(entries + half, count - half);
  }

  C10_ALWAYS_INLINE void note_best(const Node& child, Node& parent, int64_t lane) const {
    const V scores = V::loadu(child.score);
    const G top = at::vec::vec_reduce_all<G>([](V a, V b) { return at::vec::clamp_min(a, b); }, scores);
    parent.score[lane] = top;
    if (top == kGone) return;
    unsigned tied = true_lanes(scores == V(top));
    Index best = child.best[__builtin_ctz(tied)];
    while (tied &= tied - 1) {
      const Index other = child.best[__builtin_ctz(tied)];
      if (entries_[other].row < entries_[best].row) best = other;
    }
    parent.best[lane] = best;
  }

  template <typename Factor>
  C10_ALWAYS_INLINE void decay_leaf(Node& leaf, const Box<G>& box, G threshold, const Factor& factor) const {
    using at::vec::clamp_max, at::vec::clamp_min;
    const V x1 = V::loadu(leaf.x1), y1 = V::loadu(leaf.y1), x2 = V::loadu(leaf.x2), y2 = V::loadu(leaf.y2);
    const V both = clamp_min(clamp_max(x2, V(box.x2)) - clamp_min(x1, V(box.x1)), V(0)) *
                   clamp_min(clamp_max(y2, V(box.y2)) - clamp_min(y1, V(box.y1)), V(0));
    const V iou = both / (V(box.area()) + (x2 - x1) * (y2 - y1) - both), scores = V::loadu(leaf.score);
    const V decays = (iou > V(threshold)) & (scores >= V(least_)), decayed = scores * factor(iou);
    V::blendv(scores, V::blendv(V(kGone), decayed, decayed >= V(least_)), decays).store(leaf.score);
  }

  template <typename Factor>
  void decay(int64_t level, int64_t position, const Box<G>& box, G threshold, const Factor& factor) {
    if (level == 0) return;  // There was one box.
    Node &node = levels_[level][position], *children = &levels_[level - 1][position * kWidth];
    const unsigned meeting =
        true_lanes((V::loadu(node.x1) < V(box.x2)) & (V::loadu(node.x2) > V(box.x1)) & (V::loadu(node.y1) < V(box.y2)) &
                   (V::loadu(node.y2) > V(box.y1)) & (V::loadu(node.score) >= V(least_)));
    for (unsigned lanes = meeting; lanes; lanes &= lanes - 1) {
      const int64_t lane = __builtin_ctz(lanes);
      level == 1 ? decay_leaf(children[lane], box, threshold, factor)
                 : decay(level - 1, position * kWidth + lane, box, threshold, factor);
    }
    // Scores only fall, so a best box that kept its score is still the best.
    unsigned stale = 0;
    for (unsigned lanes = meeting; lanes; lanes &= lanes - 1) {
      const int64_t lane = __builtin_ctz(lanes);
      stale |= unsigned{score_of(node.best[lane]) != node.score[lane]} << lane;
    }
    for (; stale; stale &= stale - 1) note_best(children[__builtin_ctz(stale)], node, __builtin_ctz(stale));
  }

  std::vector<Entry> entries_;
  G least_;
  std::vector<std::vector<Node>> levels_;  // From the leaves to the root, which has one lane.
};

}  // namespace detops
