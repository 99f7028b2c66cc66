// A stable sort of indices by unsigned keys, and keys that order numbers as torch.sort does.
#pragma once

#include <numeric>

#include "simd.h"

namespace detops {

using Index = uint32_t;

// Grows with the value. The two zeros are equal, and every NaN is one value above infinity.
template <typename T>
auto ascending_key(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<uint64_t>(static_cast<int64_t>(value)) ^ (uint64_t{1} << 63);
  } else {
    using Key = std::conditional_t<std::is_same_v<Wide<T>, double>, uint64_t, uint32_t>;
    constexpr Key kSign = Key{1} << (8 * sizeof(Key) - 1);
    const Wide<T> wide = static_cast<Wide<T>>(value);
    const Key bits = wide == 0 ? 0 : bit_cast<Key>(wide);
    return std::isnan(wide) ? ~Key{0} : (bits & kSign) ? ~bits : bits | kSign;
  }
}

constexpr size_t kMostSortedByCounting = 128;

// An index's place is the number of smaller keys, and of equal ones before it. Quadratic, but in vectors and with no
// branch on a key.
template <typename KeyOf>
void sort_by_counting(Index* indices, size_t count, const KeyOf& key_of) {
  using Keys = Vec<int32_t>;
  constexpr size_t kSide = kLanes<int32_t>;
  int32_t keys[kMostSortedByCounting] = {}, smaller[kMostSortedByCounting];
  Index given[kMostSortedByCounting];
  for (size_t i = 0; i < count; i++) keys[i] = bit_cast<int32_t>(key_of(given[i] = indices[i]) ^ 0x80000000u);
  for (size_t i = 0; i < count; i += 2 * kSide) {
    const Keys first = Keys::loadu(keys + i), second = Keys::loadu(keys + i + kSide);
    Keys below_first(0), below_second(0);
    for (size_t j = 0; j < count; j++) {
      const Keys other(keys[j]);  // A true lane is -1.
      below_first = below_first - (first > other), below_second = below_second - (second > other);
    }
    below_first.store(smaller + i), below_second.store(smaller + i + kSide);
  }
  uint8_t equal[kMostSortedByCounting] = {};
  for (size_t i = 0; i < count; i++) indices[smaller[i] + equal[smaller[i]]++] = given[i];
}

// Least-significant-digit radix sort, over the bits in which the keys differ.
template <typename KeyOf>
void stable_sort_by(Index* indices, size_t count, const KeyOf& key_of) {
  using Key = decltype(key_of(0));
  struct Item {
    Key key;
    Index index;
  };
  if (std::is_sorted(indices, indices + count, [&](Index a, Index b) { return key_of(a) < key_of(b); })) return;
  if constexpr (sizeof(Key) == sizeof(int32_t)) {
    if (count <= kMostSortedByCounting) return sort_by_counting(indices, count, key_of);
  }
  Scratch<Item> memory(2 * count);
  Item *items = memory.get(), *spare = items + count;
  Key varying = 0;
  for (size_t i = 0; i < count; i++) {
    items[i] = {key_of(indices[i]), indices[i]};
    varying |= items[i].key ^ items[0].key;
  }
  // A pass has about as many counters as items, or fewer.
  constexpr int kWidest = 11;
  const int width = std::clamp(63 - __builtin_clzll(count), 4, kWidest);
  for (const Key digit = (Key{1} << width) - 1; varying != 0; std::swap(items, spare)) {
    const int shift = __builtin_ctzll(varying);
    varying &= ~(digit << shift);
    Index next[1 << kWidest];
    std::fill_n(next, digit + 1, 0);
    for (size_t i = 0; i < count; i++) next[(items[i].key >> shift) & digit]++;
    std::exclusive_scan(next, next + digit + 1, next, Index{0});
    for (size_t i = 0; i < count; i++) spare[next[(items[i].key >> shift) & digit]++] = items[i];
  }
  for (size_t i = 0; i < count; i++) indices[i] = items[i].index;
}

// Moves the indices whose keys are at most some bound to the front, and returns how many they are. A sample sets the
// bound so that about `count` pass. Both parts keep their order.
template <typename KeyOf>
size_t partition_about(Index* indices, size_t total, int64_t count, const KeyOf& key_of) {
  const int64_t step = ceil_div(count, 32);
  std::vector<decltype(key_of(0))> sample;
  for (size_t i = 0; i < total; i += step) sample.push_back(key_of(indices[i]));
  const auto chosen = sample.begin() + std::min<size_t>(count / step, sample.size() - 1);
  std::nth_element(sample.begin(), chosen, sample.end());
  // Each index is written to both parts, since a branch on its key could not be predicted.
  const auto bound = *chosen;
  const Scratch<Index> later(total);
  size_t first = 0;
  for (size_t i = 0; i < total; i++) {
    const Index index = indices[first] = later.get()[i - first] = indices[i];
    first += key_of(index) <= bound;
  }
  std::copy_n(later.get(), total - first, indices + first);
  return first;
}

}  // namespace detops
