// Seeded tensors, and the tally of the calls on them.
//
// Each tensor is a heap block of exactly its own extent, so that AddressSanitizer sees any access beyond it.
#pragma once

#include <map>
#include <random>
#include <string>

#include "common.h"

using namespace detops;

static std::mt19937_64 generator;
static bool hostile;  // Whether this round's values include the special ones.
static std::map<std::string, std::pair<int, double>> tally;

static int64_t between(int64_t low, int64_t high) {
  return low + generator() % (high - low + 1);
}

static double number(double low, double high) {
  constexpr double kSpecial[] = {NAN, INFINITY, -INFINITY, 0, -1, 3e38, -3e38, 1e9, -1e9, 1e-42, 2147483648.0, 1e19};
  if (hostile && between(0, 9) == 0) return kSpecial[between(0, std::size(kSpecial) - 1)];
  return low + (high - low) * between(0, 4096) / 4096;
}

enum class Layout { contiguous, channels_last, strided };

static Layout any_layout(Layout last = Layout::strided) {
  return static_cast<Layout>(between(0, static_cast<int>(last)));
}

template <typename T, int N>
struct Tensor {
  explicit Tensor(std::array<int64_t, N> size, Layout layout = Layout::contiguous, double low = -1, double high = 1) {
    out.size = size;
    int64_t step = layout == Layout::strided ? 2 : 1;
    for (int i = N - 1; i >= 0; i--) {
      const int dim = layout == Layout::channels_last && N == 4 ? std::array{0, 2, 3, 1}[i] : i;
      out.stride[dim] = step;
      extent += (size[dim] - 1) * step;
      step *= size[dim] + (layout == Layout::strided);
    }
    if (out.numel() == 0) extent = 0;
    memory.reset(out.data = new T[extent]);
    for (int64_t i = 0; i < extent; i++) {
      out.data[i] = std::is_integral_v<T> ? static_cast<T>(between(low, high)) : static_cast<T>(number(low, high));
    }
  }

  View<const T, N> in() const { return {out.data, out.size, out.stride}; }

  View<T, N> out;
  int64_t extent = 1;
  std::unique_ptr<T[]> memory;
};

template <typename Result, typename Call>
static void attempt(const char* kernel, const Result& result, const Call& call) {
  try {
    call();
  } catch (const std::runtime_error&) {
    return;
  }
  tally[kernel].first++;
  for (int64_t i = 0; i < result.extent && !hostile; i++) {
    const double value = static_cast<double>(result.out.data[i]);
    if (std::isfinite(value)) tally[kernel].second += std::abs(value);
  }
}
