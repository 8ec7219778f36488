# Defines cpu_handlers: the handlers and every instruction set's kernels, with nothing of Python.
set(here "${CMAKE_CURRENT_LIST_DIR}")
set(sources handlers.cc instruction_sets.cc workers.cc
            local/tiling.cc local/plan.cc local/tiles.cc local/mask.cc local/visibility.cc
            local/quads/strips.cc)
list(TRANSFORM sources PREPEND "${here}/")
add_library(cpu_handlers OBJECT ${sources})
find_package(Threads REQUIRED)
target_link_libraries(cpu_handlers PUBLIC Threads::Threads)

# Compiles kernels.cc for one instruction set, with the flags that follow.
#
# Call this from the oldest set to the newest. Vector code has a namespace for each set, but inline
# functions from shared headers do not, and the linker keeps the first copy that it meets.
function(add_instruction_set name vector_bytes registers)
  add_library(kernels_${name} STATIC "${here}/kernels.cc")
  target_compile_definitions(kernels_${name} PRIVATE JAX_ATTN_ISA=${name}
    JAX_ATTN_ISA_NAME="${name}" JAX_ATTN_VECTOR_BYTES=${vector_bytes}
    JAX_ATTN_VECTOR_REGISTERS=${registers})
  target_compile_options(kernels_${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(cpu_handlers PUBLIC kernels_${name})
endfunction()

# Ask the compiler, which knows the target when cross-compiling.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_X86_64)
check_cxx_symbol_exists(__aarch64__ "" TARGET_AARCH64)

if(TARGET_X86_64)
  add_instruction_set(baseline 16 16)
  add_instruction_set(avx2 32 16 -mavx2 -mfma)
  if(JAX_ATTN_TEST_WIDE)
    add_instruction_set(avx2_wide 64 32 -mavx2 -mfma -Wno-psabi -O1)
    target_compile_definitions(cpu_handlers PRIVATE JAX_ATTN_TEST_WIDE)
  endif()
  add_instruction_set(avx512 64 32 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma
                      -mprefer-vector-width=512)
elseif(TARGET_AARCH64)
  add_instruction_set(neon 16 32)
else()
  add_instruction_set(baseline 16 16)
endif()
