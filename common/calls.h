// Turns the buffers and descriptors of each custom call into its checked problem, or throws
// std::invalid_argument. No buffer is read, so these serve device memory too.
#pragma once

#include <array>

#include "common/buffers.h"
#include "common/local_attention.h"
#include "common/products.h"
#include "common/self_referential.h"
#include "common/step.h"

namespace jax_attn {

using AxisRules = std::array<AxisRule, kAxes>;

// A forward call takes inputs and data, and gives results. A backward call takes inputs, data, the
// saved results and cotangents, and gives the inputs' gradients. A tangent call takes the inputs'
// tangents in place of cotangents, and gives the outputs'.
LocalForward read_local_forward(const CallBuffers& source, const AxisRules& rules,
                                const ScoreRule& score);
LocalBackward read_local_backward(const CallBuffers& source, const AxisRules& rules,
                                  const ScoreRule& score);
LocalTangent read_local_tangent(const CallBuffers& source, const AxisRules& rules,
                                const ScoreRule& score);
LocalStep read_local_step(const CallBuffers& source, const AxisRules& rules, const ScoreRule& score,
                          const StepRule& rule);
Product read_qk(const CallBuffers& source, const AxisRules& rules, const ProductRule& rule);
Product read_av(const CallBuffers& source, const AxisRules& rules, const ProductRule& rule);
Product read_avt(const CallBuffers& source, const AxisRules& rules, const ProductRule& rule);
SelfReferentialForward read_self_referential_forward(const CallBuffers& source,
                                                     const RecurrenceRule& rule);
SelfReferentialBackward read_self_referential_backward(const CallBuffers& source,
                                                       const RecurrenceRule& rule);

}  // namespace jax_attn
