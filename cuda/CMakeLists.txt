# Builds jax_attn._cuda, if the environment and the machine call for it. See docs/cuda.md.
include(settings.cmake)
if(NOT BUILDS_CUDA)
  return()
endif()

enable_language(CUDA)
find_package(Threads REQUIRED)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# The module then imports with no CUDA installed, and cannot clash with JAX's own runtime.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

pybind11_add_module(_cuda
  local/choice.cc local/launcher.cc local/limits.cc local/passes.cc local/tiling.cc
  local/workspace.cc local/small/plan.cc local/step/launch.cc local/wgmma/proof.cc
  self_referential/launch.cc self_referential/plan.cc
  device.cc handlers.cc module.cc)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_cuda PRIVATE common Threads::Threads)
target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
target_compile_definitions(_cuda PRIVATE JAX_ATTN_CUDA_ARCHS="${ARCHITECTURE_NAMES}")

# What nvcc compiles sees no header of Python or jaxlib, so a kept build serves every version of those.
add_library(device_code OBJECT
  local/instances/bfloat16.cu local/bias_sum.cu local/global_list.cu local/sink_sum.cu
  local/instances/step_bfloat16.cu local/step/float32.cu local/step/merge.cu
  local/instances/small_bfloat16.cu local/instances/tangent_bfloat16.cu
  local/instances/halves_bfloat16.cu
  self_referential/backward.cu self_referential/forward.cu probe.cu report.cu)
target_link_libraries(_cuda PRIVATE device_code)

# These are the same templates again, and half of the build's time. Most tests need only a draft.
add_library(other_types OBJECT
  local/instances/tf32.cu local/instances/float16.cu local/instances/tf32x3.cu
  local/instances/step_float16.cu local/instances/small_float16.cu
  local/instances/tangent_float16.cu local/instances/tangent_float32.cu
  local/instances/halves_float16.cu local/instances/halves_float32.cu)
if(JAX_ATTN_DRAFT_CUDA)
  list(GET CMAKE_CUDA_ARCHITECTURES -1 virtual)
  set_property(TARGET other_types PROPERTY CUDA_ARCHITECTURES ${virtual})
  target_compile_options(other_types PRIVATE --Ofast-compile=max)
endif()
target_link_libraries(_cuda PRIVATE other_types)

# sm_90a's code runs on sm_90 alone, so newer chips get the PTX of the other kernels.
if("90-real" IN_LIST CMAKE_CUDA_ARCHITECTURES)
  add_library(wgmma OBJECT local/instances/wgmma_bfloat16.cu local/instances/wgmma_float16.cu)
  set_property(TARGET wgmma PROPERTY CUDA_ARCHITECTURES 90a-real)
  if(JAX_ATTN_REFUSE_NOTES)
    set_property(TARGET wgmma PROPERTY CUDA_COMPILER_LAUNCHER
                 "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/build_support/refuse_notes.py")
  endif()
  target_link_libraries(_cuda PRIVATE wgmma)
endif()
target_compile_definitions(_cuda PRIVATE JAX_ATTN_HAS_WGMMA=$<TARGET_EXISTS:wgmma>)
stamp_module(cuda)
install(TARGETS _cuda LIBRARY DESTINATION jax_attn)
