// The self-referential recurrence on a GPU, in one launch each way. These throw
// std::invalid_argument for a call beyond the kernels' limits, and std::runtime_error for an error
// of CUDA's.
#pragma once

#include "common/self_referential.h"
#include "cuda/device.h"

namespace jax_attn::cuda {

void load_recurrence_kernels();

void self_referential_forward(const SelfReferentialForward& call, const Workspace& workspace,
                              const Device& device);

void self_referential_backward(const SelfReferentialBackward& call, const Workspace& workspace,
                               const Device& device);

}  // namespace jax_attn::cuda
