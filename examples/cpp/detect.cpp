// Runs a detector's AOTInductor package on a picture, with libtorch alone.
//
//   detect model.pt2 picture.ppm
//
// Prints a line for each detection: label, score, x1, y1, x2, y2.
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

int64_t read_number(std::istream& file) {
  while ((file >> std::ws).peek() == '#') file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  int number = 0;
  file >> number;
  return number;
}

// A binary PPM file needs no library. The result is what a detector takes: [3, H, W], from 0 to 1.
at::Tensor read_picture(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  const bool is_ppm = file.get() == 'P' && file.get() == '6';
  const int64_t width = read_number(file), height = read_number(file), white = read_number(file);
  if (!is_ppm || width < 1 || height < 1 || white != 255)
    throw std::runtime_error(path + " is not a binary PPM picture with 8 bits a channel");
  file.get();
  std::vector<char> pixels(std::istreambuf_iterator<char>(file), {});
  if (std::ssize(pixels) / 3 < height * width) throw std::runtime_error(path + " ends before its last pixel");
  return at::from_blob(pixels.data(), {height, width, 3}, at::kByte).permute({2, 0, 1}).to(at::kFloat).div(255);
}

// The results come in the order of the model's dictionary, in which some families have scores before labels.
at::Tensor first_result(const std::vector<at::Tensor>& results, int64_t dimensions, bool floating) {
  for (const at::Tensor& result : results)
    if (result.dim() == dimensions && result.is_floating_point() == floating) return result.to(at::kDouble);
  throw std::runtime_error("the package does not return boxes, labels and scores");
}

void detect(const std::string& package_path, const std::string& picture_path) {
  c10::InferenceMode inference;
  const at::Tensor picture = read_picture(picture_path);
  if (!std::ifstream(package_path)) throw std::runtime_error("cannot open " + package_path);
  torch::inductor::AOTIModelPackageLoader package(package_path);
  const std::vector<at::Tensor> results = package.run({picture});

  const at::Tensor boxes = first_result(results, 2, true);
  const at::Tensor labels = first_result(results, 1, false), scores = first_result(results, 1, true);
  for (int64_t i = 0; i < boxes.size(0); ++i) {
    std::printf("%.0f %.6f", labels[i].item<double>(), scores[i].item<double>());
    for (int corner = 0; corner < 4; ++corner) std::printf(" %.3f", boxes[i][corner].item<double>());
    std::printf("\n");
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fprintf(stderr, "usage: detect MODEL.pt2 PICTURE.ppm\n");
    return 2;
  }
  try {
    detect(argv[1], argv[2]);
    return 0;
  } catch (const c10::Error& error) {
    std::fprintf(stderr, "detect: %s\n", error.what_without_backtrace());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "detect: %s\n", error.what());
  }
  return 1;
}
