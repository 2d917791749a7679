# Builds the two operator libraries. setup.py runs it and sets the TOC_ variables.
cmake_minimum_required(VERSION 3.25)
project(torch_optim_cuda LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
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

file(GLOB op_sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
list(FILTER op_sources EXCLUDE REGEX "backend_[a-z]+\\.cpp$")
add_library(ops OBJECT ${op_sources})
target_include_directories(ops SYSTEM PUBLIC ${TOC_TORCH_DIR}/include)
target_compile_definitions(ops PUBLIC TORCH_TARGET_VERSION=0x020b000000000000)  # 2.11
target_link_directories(ops PUBLIC ${TOC_TORCH_DIR}/lib)
# libtorch brings in libtorch_cuda at run time, which a CPU-only torch cannot offer at build time.
target_link_libraries(ops PUBLIC -Wl,--no-as-needed torch torch_cpu)

# A library is the ops, a back end's sources, and its launchers compiled for each list of rules.
function(add_operator_library backend source_suffix header_suffix)
  file(GLOB sources CONFIGURE_DEPENDS csrc/${backend}/*.${source_suffix})
  file(GLOB rule_lists CONFIGURE_DEPENDS csrc/instances/*.h)
  foreach(rule_list ${rule_lists})
    cmake_path(GET rule_list STEM name)
    set(unit ${CMAKE_BINARY_DIR}/instances/${name}.${source_suffix})
    file(CONFIGURE OUTPUT ${unit} CONTENT
      "#include \"${backend}/launchers.${header_suffix}\"\n#include \"instances/${name}.h\"\n")
    list(APPEND sources ${unit})
    # Without contraction into FMA, an elementwise rule gives the same bits in every CPU loop. A
    # row's sums depend on its layout anyway.
    if(NOT name STREQUAL "simplex")
      set_property(SOURCE ${unit} PROPERTY COMPILE_OPTIONS $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
    endif()
  endforeach()
  add_library(_ops_${backend} MODULE csrc/ops/backend_${backend}.cpp ${sources})
  target_link_libraries(_ops_${backend} PRIVATE ops)
  set_target_properties(_ops_${backend} PROPERTIES PREFIX "" SUFFIX ".abi3.so")
endfunction()

add_operator_library(cpu cpp h)
# These let the rules vectorise with IEEE results intact. The limit lets GCC hoist a rule's
# per-tensor branches.
target_compile_options(_ops_cpu PRIVATE -fopenmp-simd -fno-math-errno -fno-trapping-math
  $<$<CXX_COMPILER_ID:GNU>:--param=max-unswitch-insns=1000>)
target_link_libraries(_ops_cpu PRIVATE m)

if(TOC_WITH_CUDA)
  enable_language(CUDA)
  add_operator_library(cuda cu cuh)
  target_compile_definitions(_ops_cuda PRIVATE USE_CUDA)
  target_compile_options(_ops_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-lineinfo;-Xfatbin=-compress-all>")
  # A private copy of the CUDA runtime, so that torch's may be any version.
  target_link_options(_ops_cuda PRIVATE -Wl,--exclude-libs,ALL)
  set(nvcc_version ${CMAKE_CUDA_COMPILER_VERSION})
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
endif()

# For `python -m torch_optim_cuda`.
set_property(SOURCE csrc/ops/backend_cpu.cpp PROPERTY COMPILE_DEFINITIONS
  TOC_CXX_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  TOC_NVCC_VERSION="${nvcc_version}" TOC_CUDA_ARCHITECTURES="${architectures}")
