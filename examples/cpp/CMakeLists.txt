cmake_minimum_required(VERSION 3.18)
project(detect LANGUAGES CXX)

# find_package(Torch) would ask for the CUDA toolkit if torch was built with CUDA, as its usual wheel is.
set(TORCH_ROOT "" CACHE PATH "The folder of the installed torch package, or of an unpacked libtorch")
if(NOT EXISTS "${TORCH_ROOT}/include/torch")
  message(FATAL_ERROR "TORCH_ROOT is \"${TORCH_ROOT}\", but must be the folder that holds torch's include/ and lib/.")
endif()
find_library(TORCH_CPU torch_cpu PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(C10 c10 PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH torch PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)

add_executable(detect detect.cpp)
target_compile_features(detect PRIVATE cxx_std_20)
target_include_directories(detect SYSTEM PRIVATE "${TORCH_ROOT}/include")
# The program uses no symbol of libtorch itself, but the package's library names it and is not told where it is.
target_link_options(detect PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--no-as-needed>")
target_link_libraries(detect PRIVATE "${TORCH}" "${TORCH_CPU}" "${C10}")
