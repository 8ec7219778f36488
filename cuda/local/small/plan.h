// Fits a pass to the kernels for small windows, and to a device.
#pragma once

#include <initializer_list>
#include <optional>

#include "cuda/device.h"
#include "cuda/local/small/layout.h"

namespace jax_attn::cuda::small {

struct Plan {
  Kernel kernel;
  Layout layout;
  TileShape rows;
  int shared_bytes;
  int resident_blocks;  // on a multiprocessor
  int64_t visits;       // of the busiest block
};

// For a call with no feature but a relative bias. Gives nothing if the kernels cannot serve the
// pass.
std::optional<Plan> plan(Role role, const Pass& pass, const Device& device);

void load_kernels(Element element, std::initializer_list<Role> roles);

}  // namespace jax_attn::cuda::small
