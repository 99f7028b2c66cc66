// What every kernel needs: strided views, errors, threads and scratch memory.
//
// Headers have include guards, not `#pragma once`: under the C++ wrapper their text is repeated in one file.
#pragma once

#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <limits>
#include <memory>
#include <new>
#include <sstream>
#include <stdexcept>
#include <type_traits>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace detops {

// A tensor of any layout. An optional tensor that was not given has no sizes: see `Absent`.
template <typename T, int N>
struct View {
  T* data;
  std::array<int64_t, N> size;
  std::array<int64_t, N> stride;

  template <typename... Index>
  T* at(Index... index) const {
    int64_t offset = 0, dim = 0;
    ((offset += index * stride[dim++]), ...);
    return data + offset;
  }

  int64_t numel() const {
    int64_t count = 1;
    for (int64_t extent : size) count *= extent;
    return count;
  }
};

struct Absent {};

template <typename T>
constexpr bool is_present = !std::is_same_v<T, Absent>;

// The type to compute in: never narrower than fp32.
template <typename... T>
using Wide = std::conditional_t<(std::is_same_v<std::remove_const_t<T>, double> || ...), double, float>;

template <typename To, typename From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

inline int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

inline int64_t round_up(int64_t a, int64_t b) {
  return ceil_div(a, b) * b;
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

// An exception that left an OpenMP region would abort the process, so the first one is carried out and thrown after.
class FirstError {
 public:
  template <typename Work>
  void catch_from(const Work& work) {
    try {
      work();
    } catch (...) {
#pragma omp critical(detops_error)
      if (!error_) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::exception_ptr error_;
};

// Runs `work(state, task)` for each task, with one `make_state()` for each thread that gets any.
template <typename MakeState, typename Work>
void parallel_for(int64_t tasks, const MakeState& make_state, const Work& work) {
  FirstError error;
#pragma omp parallel if (tasks > 1)
  {
    std::unique_ptr<decltype(make_state())> state;
    // Runs of tasks go to one thread, which can then fetch what its next task reads.
#pragma omp for schedule(dynamic, std::max<int64_t>(tasks / (16 * omp_get_num_threads()), 1))
    for (int64_t task = 0; task < tasks; task++) {
      error.catch_from([&] {
        if (!state) state.reset(new decltype(make_state())(make_state()));
        work(*state, task);
      });
    }
  }
  error.rethrow();
}

template <typename Work>
void parallel_for(int64_t tasks, const Work& work) {
  parallel_for(tasks, [] { return Absent{}; }, [&](Absent, int64_t task) { work(task); });
}

constexpr int64_t kCacheLine = 64, kHugePage = int64_t{2} << 20;

// Faulting in a fresh buffer 4 kB at a time costs more than most kernels spend computing it. This is advice only.
inline void prefer_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const int64_t address = reinterpret_cast<int64_t>(data);
  const int64_t begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (bytes >= 2 * kHugePage) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// For an output that is about to be written whole, with any gaps in it.
template <typename T, int N>
void prefer_huge_pages(const View<T, N>& output) {
  int64_t last = 0;
  for (int dim = 0; dim < N; dim++) last += (output.size[dim] - 1) * output.stride[dim];
  if (output.numel()) prefer_huge_pages(output.data, (last + 1) * sizeof(T));
}

// Uninitialised memory that starts on a cache line. An aligned allocation would take several times as long.
template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : block_(new char[count * sizeof(T) + kCacheLine - alignof(std::max_align_t)]),
        data_(reinterpret_cast<T*>(round_up(reinterpret_cast<int64_t>(block_.get()), kCacheLine))) {
    prefer_huge_pages(data_, count * sizeof(T));
  }
  T* get() const { return data_; }

 private:
  std::unique_ptr<char[]> block_;
  T* data_;
};

template <typename T>
struct OnHugePages : std::allocator<T> {
  template <typename Other>
  struct rebind {
    using other = OnHugePages<Other>;
  };

  T* allocate(size_t count) {
    T* data = std::allocator<T>::allocate(count);
    prefer_huge_pages(data, count * sizeof(T));
    return data;
  }
};

// For a list that can be large and is read in no order.
template <typename T>
using LargeVector = std::vector<T, OnHugePages<T>>;

}  // namespace detops
