# Reads JAX_ATTN_CUDA and JAX_ATTN_CUDA_ARCHS. Sets BUILDS_CUDA and, if that is true, CMake's CUDA
# compiler and architectures, and ARCHITECTURE_NAMES for messages.
set(BUILDS_CUDA FALSE)
string(TOLOWER "$ENV{JAX_ATTN_CUDA}" wish)
if(NOT wish MATCHES "^(on|off|)$")
  message(FATAL_ERROR "JAX_ATTN_CUDA must be on, off or unset, and is '$ENV{JAX_ATTN_CUDA}'.")
elseif(wish STREQUAL "off")
  return()
elseif(NOT "$ENV{JAX_ATTN_CUDA_ARCHS}" STREQUAL "")
  set(wish "on")
endif()

macro(do_without reason)
  if(wish STREQUAL "on")
    message(FATAL_ERROR "The CUDA kernels were asked for, but ${reason}. Put nvcc 12 or newer on "
                        "PATH or name it in CUDACXX, or set JAX_ATTN_CUDA=off.")
  endif()
  message(STATUS "Building no CUDA kernels: ${reason}")
  return()
endmacro()

# The compiler. NVIDIA's PyPI packages put theirs among the environment's packages.
if(NOT "$ENV{CUDACXX}" STREQUAL "")
  find_program(nvcc "$ENV{CUDACXX}" NO_CACHE)
else()
  find_program(nvcc nvcc NO_CACHE HINTS "$ENV{CUDA_HOME}/bin"
               PATHS /usr/local/cuda/bin "${Python_SITELIB}/nvidia/cu13/bin")
endif()
if(NOT nvcc)
  do_without("no nvcc was found")
endif()
execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner)
if(NOT banner MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
  do_without("${nvcc} is not nvcc 12 or newer")
endif()
execute_process(COMMAND "${nvcc}" -c "${CMAKE_CURRENT_LIST_DIR}/probe.cu" -I "${PROJECT_SOURCE_DIR}"
                        -ccbin "${CMAKE_CXX_COMPILER}" -o "${CMAKE_CURRENT_BINARY_DIR}/probe.o"
                RESULT_VARIABLE failed ERROR_VARIABLE complaint)
if(failed)
  do_without("${nvcc} does not work with ${CMAKE_CXX_COMPILER}: ${complaint}")
endif()

# The architectures.
execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE listing)
string(REGEX MATCHALL "[0-9]+" known "${listing}")
list(FILTER known INCLUDE REGEX "^(75|[89].|...)$")
list(SORT known COMPARE NATURAL)

string(REGEX REPLACE "sm_|\\." "" chosen "$ENV{JAX_ATTN_CUDA_ARCHS}")
string(REGEX MATCHALL "[^ ,;]+" chosen "${chosen}")
foreach(architecture IN LISTS chosen)
  if(NOT architecture IN_LIST known)
    list(JOIN known ", " known)
    message(FATAL_ERROR "JAX_ATTN_CUDA_ARCHS has '${architecture}', and may have ${known}.")
  endif()
endforeach()

if(NOT chosen)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  RESULT_VARIABLE failed OUTPUT_VARIABLE listing ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" visible "${listing}")
  string(REPLACE "." "" visible "${visible}")
  # A GPU that is newer than the compiler gets the newest code that it can run.
  foreach(gpu IN LISTS visible)
    set(best "")
    foreach(architecture IN LISTS known)
      if(NOT failed AND architecture LESS_EQUAL gpu)
        set(best ${architecture})
      endif()
    endforeach()
    list(APPEND chosen ${best})
  endforeach()
endif()
if(NOT chosen)
  set(chosen 75 80 90)
endif()

list(REMOVE_DUPLICATES chosen)
list(SORT chosen COMPARE NATURAL)
list(GET chosen -1 newest)
list(TRANSFORM chosen APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(APPEND CMAKE_CUDA_ARCHITECTURES ${newest}-virtual)
list(JOIN chosen ", sm_" names)
set(ARCHITECTURE_NAMES "sm_${names} and newer")
message(STATUS "Building the CUDA kernels with ${nvcc} for ${ARCHITECTURE_NAMES}")

set(CMAKE_CUDA_COMPILER "${nvcc}")
set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
# PyPI's nvcc looks for its libraries in lib64, and they are in lib.
cmake_path(SET libraries NORMALIZE "${nvcc}/../../lib")
if(EXISTS "${libraries}/libcudart_static.a")
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${libraries}\"")
endif()
set(BUILDS_CUDA TRUE)
