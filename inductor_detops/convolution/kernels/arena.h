// Scratch memory that lasts for one layer. In a Python process, malloc would take a fortieth of a small model's time.
#pragma once

#include <optional>

#include "common.h"

namespace detops {

// It has no destructor, which would keep a package loaded for as long as any thread that ran it.
struct Arena {
#ifdef __SANITIZE_ADDRESS__
  static constexpr int64_t kBytes = kCacheLine;  // An overrun shows only in a block of its own.
#else
  static constexpr int64_t kBytes = 768 << 10;
#endif

  int64_t used, holders;
  alignas(kCacheLine) char bytes[kBytes];
};

// The loader would give all libraries the first one's, whatever its size, unless this is static.
static inline Arena& arena_of_this_thread() {
  static thread_local Arena arena;
  return arena;
}

// As `Scratch`, which it is if the arena has no room. The thread that made it must also end it.
template <typename T>
class Brief {
 public:
  explicit Brief(int64_t count) {
    Arena& arena = arena_of_this_thread();
    const int64_t bytes = round_up(count * sizeof(T), kCacheLine);
    if (arena.used + bytes > Arena::kBytes) {
      data_ = large_.emplace(count).get();
      return;
    }
    data_ = reinterpret_cast<T*>(arena.bytes + arena.used);
    arena.used += bytes, arena.holders++, arena_.reset(&arena);
  }
  T* get() const { return data_; }

 private:
  struct Leave {
    void operator()(Arena* arena) const { arena->used *= --arena->holders > 0; }
  };
  std::unique_ptr<Arena, Leave> arena_;
  std::optional<Scratch<T>> large_;
  T* data_;
};

}  // namespace detops
