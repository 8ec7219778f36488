// The recurrence's kernels, as host code sees them.
#pragma once

#include "cuda/self_referential/plan.h"

namespace jax_attn::cuda {

template <class Call>
struct PlannedCall {
  Call call;
  RecurrencePlan plan;
  float* workspace;  // for each example and head: the plan's cells, then its vectors
  int64_t workspace_floats;
};

using ForwardKernel = void (*)(PlannedCall<SelfReferentialForward>);
using BackwardKernel = void (*)(PlannedCall<SelfReferentialBackward>);

// By the plan's `kernel_bands`.
extern const ForwardKernel kRecurrenceForward[kMostBands + 1];
extern const BackwardKernel kRecurrenceBackward[kMostBands + 1];

}  // namespace jax_attn::cuda
