// Keeps a model's activations mapped from one call to the next.
//
// glibc hands the top of its heap back to the system once that is twice the largest mapped block that was ever freed.
// A small detector's activations add up to more, so each call would fault them in again.
#pragma once

#include <cstdlib>

namespace detops {

// Frees untouched blocks, just under the 32 MiB up to which glibc adapts. There are several, since one that fits a gap
// in the heap is not mapped. Unlike `mallopt`, this has no effect in a process that has set its own thresholds. It is
// static so that its flag does not keep a package loaded.
static inline void keep_freed_memory_mapped() {
  [[maybe_unused]] static const bool done = [] {
    void* volatile blocks[8];
    for (auto& block : blocks) block = std::malloc(31 << 20);
    for (void* block : blocks) std::free(block);
    return true;
  }();
}

}  // namespace detops
