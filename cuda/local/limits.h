// What these kernels ask of a call, beyond what every back end does.
#pragma once

#include <initializer_list>

#include "common/local_attention.h"

namespace jax_attn::cuda {

// Throws std::invalid_argument. `others` are the call's other arrays of vectors.
void check_limits(const LocalAttention& problem, std::initializer_list<const void*> others);

}  // namespace jax_attn::cuda
