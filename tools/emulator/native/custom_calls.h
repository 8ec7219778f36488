#pragma once

#include "xla/ffi/api/c_api.h"

namespace emulator {

// A handler for XLA's CPU platform that runs a CUDA `handler`. It gives that one a stream, and its
// buffers as global memory, and fails if a result is left partly unwritten. A first result of
// uint32 is a workspace, and need not be written.
XLA_FFI_Handler* on_host(XLA_FFI_Handler* handler);

}  // namespace emulator
