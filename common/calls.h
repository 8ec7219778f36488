// Turns the buffers and descriptors of each custom call into its checked problem, or throws
// std::invalid_argument. No buffer is read, so these serve device memory too.
#pragma once

#include <array>

#include "common/buffers.h"
#include "common/local_attention.h"
#include "common/self_referential.h"

namespace jax_attn {

using AxisRules = std::array<AxisRule, kAxes>;

// Operands: LocalInputs, then LocalAttention's other arrays in their order. Results: LocalResults.
LocalForward read_local_forward(const CallBuffers& source, const AxisRules& rules,
                                const ScoreRule& score);

// Operands: the forward's, its results, and LocalCotangents. Results: the gradients.
LocalBackward read_local_backward(const CallBuffers& source, const AxisRules& rules,
                                  const ScoreRule& score);

// For both, operands and results follow the order of the struct's pointers.
SelfReferentialForward read_self_referential_forward(const CallBuffers& source,
                                                     const RecurrenceRule& rule);
SelfReferentialBackward read_self_referential_backward(const CallBuffers& source,
                                                       const RecurrenceRule& rule);

}  // namespace jax_attn
