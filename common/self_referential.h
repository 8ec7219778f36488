// One call of the self-referential recurrence, as every kernel sees it: extents and pointers.
//
// Arrays are row-major, with all leading axes folded into `examples`. Optional ones may be null.
#pragma once

#include "common/base.h"

namespace jax_attn {

// One learning rate for each block of columns: y | q | k | beta.
constexpr int kRates = 4;

struct SelfReferential {
  Element element;
  int64_t examples, length, heads, dim, output_dim;

  const void* x;              // [examples, length, heads, dim]
  const float* weights;       // [examples, heads, dim, columns]
  const float* state;         // optional, like weights
  const uint8_t* token_mask;  // optional, [examples, length]
  const uint8_t* reset;       // optional, [examples, length]

  JAX_ATTN_INLINE int64_t query_column() const { return output_dim; }
  JAX_ATTN_INLINE int64_t key_column() const { return output_dim + dim; }
  JAX_ATTN_INLINE int64_t rate_column() const { return output_dim + 2 * dim; }
  JAX_ATTN_INLINE int64_t columns() const { return rate_column() + kRates; }

  // A step adds outer(key, change) to the matrix. Its row of the trace is
  // query | key | change | rates, which is enough to undo, replay and differentiate it.
  JAX_ATTN_INLINE int64_t trace_key() const { return dim; }
  JAX_ATTN_INLINE int64_t trace_change() const { return 2 * dim; }
  JAX_ATTN_INLINE int64_t trace_rates() const { return 2 * dim + columns(); }
  JAX_ATTN_INLINE int64_t trace_width() const { return trace_rates() + kRates; }
};

struct SelfReferentialForward {
  SelfReferential problem;
  void* y;             // [examples, length, heads, output_dim]
  float* final_state;  // like weights
  float* trace;        // optional, [examples, heads, length, trace_width]
};

struct SelfReferentialBackward {
  SelfReferential problem;
  const float* final_state;
  const float* trace;
  const void* y_cotangent;
  const float* final_state_cotangent;  // null for zeros
  void* x_gradient;
  float* weights_gradient;
  float* state_gradient;  // with problem.state
};

}  // namespace jax_attn
