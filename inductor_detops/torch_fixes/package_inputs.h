// The checks that an AOTInductor package makes of each input, before it reads any of it. They use the C shim alone,
// as the rest of the package's wrapper does.
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

namespace detops_input {

using Tensor = torch::aot_inductor::RAIIAtenTensorHandle;

struct Axis {
  int64_t smallest, largest, stride;
};

[[noreturn]] inline void refuse(int input, const std::string& problem) {
  throw std::runtime_error("Input " + std::to_string(input) + " of the package " + problem + ".");
}

inline void check_kind(int input, Tensor& tensor, int64_t rank, int32_t dtype, const std::string& dtype_name) {
  int64_t given_rank = 0;
  int32_t given_dtype = 0, device = 0;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &given_rank));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &given_dtype));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor, &device));
  if (device != aoti_torch_device_type_cpu()) refuse(input, "is not on the CPU, for which the package was built");
  if (given_dtype != dtype) refuse(input, "has another dtype than " + dtype_name + ", which it was exported with");
  if (given_rank != rank)
    refuse(input, "has " + std::to_string(given_rank) + " dimensions, but " + std::to_string(rank) + " were expected");
}

// Leaves `tensor` with the strides that the code was generated for, which may take a copy.
inline void conform(int input, Tensor& tensor, int32_t dtype, bool is_written, std::initializer_list<Axis> axes) {
  std::vector<int64_t> sizes, strides;
  bool laid_out = true, empty = false;
  for (const Axis& axis : axes) {
    const int64_t dim = sizes.size(), size = tensor.size(dim);
    if (size < axis.smallest || size > axis.largest) {
      std::string wanted = std::to_string(axis.smallest);
      if (axis.largest == INT64_MAX)
        wanted = "at least " + wanted;
      else if (axis.largest != axis.smallest)
        wanted += " to " + std::to_string(axis.largest);
      refuse(input, "has size " + std::to_string(size) + " in dimension " + std::to_string(dim) + ", but " + wanted +
                        " was expected");
    }
    laid_out &= size == 1 || tensor.stride(dim) == axis.stride;
    empty |= size == 0;
    sizes.push_back(size);
    strides.push_back(axis.stride);
  }
  if (laid_out || empty) return;
  if (is_written) refuse(input, "is changed in place, and so must have the strides that it was exported with");
  AtenTensorHandle handle = nullptr;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                                                       aoti_torch_device_type_cpu(), 0, &handle));
  Tensor copy(handle);
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy, tensor, 0));
  tensor = std::move(copy);
}

}  // namespace detops_input
