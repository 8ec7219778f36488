# The CPU handlers in a program of their own, for sanitizers and for other processors.
cmake_minimum_required(VERSION 3.21)
project(standalone LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(root "${PROJECT_SOURCE_DIR}/../..")
include_directories("${root}")
include_directories(SYSTEM "${JAXLIB_DIR}/include")
add_compile_options(-Wall -Wextra)

add_subdirectory("${root}/common" common)
include("${root}/cpu/kernels.cmake")
add_executable(standalone main.cc allocations.cc request.cc)
target_link_libraries(standalone PRIVATE common cpu_handlers)
