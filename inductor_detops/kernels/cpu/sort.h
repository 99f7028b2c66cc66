// A stable sort of indices by unsigned keys, and keys that order numbers as torch.sort does.
#ifndef DETOPS_SORT_H
#define DETOPS_SORT_H

#include "common.h"

namespace detops {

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

// Least-significant-digit radix sort, which skips the bytes that all keys share.
template <typename KeyOf>
void stable_sort_by(std::vector<int64_t>& indices, const KeyOf& key_of) {
  using Key = decltype(key_of(0));
  struct Item {
    Key key;
    int64_t index;
  };
  const size_t count = indices.size();
  Scratch<Item> memory(2 * count);
  Item *items = memory.get(), *spare = items + count;
  Key varying = 0;
  for (size_t i = 0; i < count; i++) {
    items[i] = {key_of(indices[i]), indices[i]};
    varying |= items[i].key ^ items[0].key;
  }
  for (size_t shift = 0; shift < 8 * sizeof(Key); shift += 8) {
    if (((varying >> shift) & 255) == 0) continue;
    int64_t next[257] = {};
    for (size_t i = 0; i < count; i++) next[((items[i].key >> shift) & 255) + 1]++;
    for (int digit = 0; digit < 256; digit++) next[digit + 1] += next[digit];
    for (size_t i = 0; i < count; i++) spare[next[(items[i].key >> shift) & 255]++] = items[i];
    std::swap(items, spare);
  }
  for (size_t i = 0; i < count; i++) indices[i] = items[i].index;
}

// The indices whose keys are at most some bound, in their given order. A sample sets it so that about `count` pass.
template <typename KeyOf>
std::vector<int64_t> about_first(const std::vector<int64_t>& indices, int64_t count, const KeyOf& key_of) {
  const int64_t step = ceil_div(count, 32);
  std::vector<decltype(key_of(0))> sample;
  for (size_t i = 0; i < indices.size(); i += step) sample.push_back(key_of(indices[i]));
  const auto bound = sample.begin() + std::min<size_t>(count / step, sample.size() - 1);
  std::nth_element(sample.begin(), bound, sample.end());
  std::vector<int64_t> first;
  std::copy_if(indices.begin(), indices.end(), std::back_inserter(first),
               [&](int64_t i) { return key_of(i) <= *bound; });
  return first;
}

}  // namespace detops

#endif  // DETOPS_SORT_H
