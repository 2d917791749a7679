# Builds the two operator libraries. setup.py runs it and sets the TOC_ variables.
cmake_minimum_required(VERSION 3.25)
project(torch_optim_cuda LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Both libraries define the same launchers, and neither may see the other's.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# `import torch` has loaded the libraries already, from wherever the user's torch lies.
set(CMAKE_SKIP_RPATH ON)

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

add_library(ops OBJECT
  csrc/ops/adadelta.cpp csrc/ops/adahessian.cpp csrc/ops/call.cpp csrc/ops/curvature.cpp
  csrc/ops/find_overlap.cpp csrc/ops/lbfgs.cpp csrc/ops/overlap.cpp csrc/ops/state.cpp
  csrc/ops/tensor.cpp)
target_include_directories(ops SYSTEM PUBLIC ${TOC_TORCH_DIR}/include)
target_compile_definitions(ops PUBLIC TORCH_TARGET_VERSION=0x020b000000000000)  # 2.11
target_link_directories(ops PUBLIC ${TOC_TORCH_DIR}/lib)
# libtorch brings in libtorch_cuda at run time, which a CPU-only torch cannot offer at build time.
target_link_libraries(ops PUBLIC -Wl,--no-as-needed torch torch_cpu)

function(add_operator_library name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE ops)
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".abi3.so")
endfunction()

add_operator_library(_ops_cpu
  csrc/ops/schemas.cpp csrc/ops/backend_cpu.cpp csrc/cpu/launchers.cpp csrc/cpu/lbfgs.cpp)
# These let the rules vectorise with IEEE results intact. The limit lets GCC hoist a rule's
# per-tensor branches.
target_compile_options(_ops_cpu PRIVATE -fopenmp-simd -fno-math-errno -fno-trapping-math
  $<$<CXX_COMPILER_ID:GNU>:--param=max-unswitch-insns=1000>)
# Without contraction into FMA, an elementwise rule gives the same bits in every loop that runs it.
set_property(SOURCE csrc/cpu/launchers.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=off)
target_link_libraries(_ops_cpu PRIVATE m)

if(TOC_WITH_CUDA)
  enable_language(CUDA)
  add_operator_library(_ops_cuda csrc/ops/backend_cuda.cpp csrc/cuda/launchers.cu csrc/cuda/lbfgs.cu)
  target_compile_definitions(_ops_cuda PRIVATE USE_CUDA)
  target_compile_options(_ops_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;--expt-relaxed-constexpr;-lineinfo;-Xfatbin=-compress-all>")
  # A private copy of the CUDA runtime, so that torch's may be any version.
  target_link_options(_ops_cuda PRIVATE -Wl,--exclude-libs,ALL)
endif()
