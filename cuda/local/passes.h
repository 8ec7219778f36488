// Local attention on a GPU. Each throws std::invalid_argument for a call beyond the kernels'
// limits, and std::runtime_error for an error of CUDA's.
#pragma once

#include "common/products.h"
#include "cuda/local/choice.h"
#include "cuda/local/workspace.h"

namespace jax_attn::cuda {

void local_forward(const LocalForward& call, const LaunchRule& rule, const Preference& preference,
                   const Workspace& workspace, const Device& device);

void local_backward(const LocalBackward& call, const LaunchRule& rule, const Preference& preference,
                    const Workspace& workspace, const Device& device);

void local_tangent(const LocalTangent& call, const LaunchRule& rule, const Preference& preference,
                   const Workspace& workspace, const Device& device);

// `role` is that of a half. Only avt takes the workspace of a backward pass.
void local_half(Role role, const Product& call, const LaunchRule& rule,
                const Preference& preference, const Workspace& workspace, const Device& device);

}  // namespace jax_attn::cuda
