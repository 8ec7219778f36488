cmake_minimum_required(VERSION 3.21)
project(jax_attn LANGUAGES CXX)

option(JAX_ATTN_TEST_WIDE "Also compile the AVX-512 source for AVX2, to test it anywhere" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "jax_attn needs GCC or Clang for their vector extensions, "
                      "and found ${CMAKE_CXX_COMPILER_ID}. Set CXX to one of them.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# Link-time optimisation could carry one instruction set's code into another's.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# The FFI headers ship with jaxlib.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import jaxlib.version as v, os; print(os.path.dirname(v.__file__), v.__version__, sep=';')"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(GET jaxlib 0 JAXLIB_DIR)
list(GET jaxlib 1 JAXLIB_VERSION)

include_directories("${PROJECT_SOURCE_DIR}")
include_directories(SYSTEM "${JAXLIB_DIR}/include")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

add_subdirectory(common)
add_subdirectory(cpu)
add_subdirectory(cuda)
