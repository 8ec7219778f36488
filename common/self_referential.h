// One call of the self-referential recurrence, as every kernel sees it: extents and pointers.
#pragma once

#include "common/base.h"
#include "common/operands.h"

namespace jax_attn {

// One learning rate for each block of columns: y | q | k | beta.
constexpr int kRates = 4;

JAX_ATTN_ARRAYS(RecurrenceInputs, const, JAX_ATTN_SELF_REFERENTIAL_INPUTS);
JAX_ATTN_ARRAYS(RecurrenceData, const, JAX_ATTN_SELF_REFERENTIAL_DATA);
JAX_ATTN_ARRAYS(RecurrenceResults, , JAX_ATTN_SELF_REFERENTIAL_RESULTS);
JAX_ATTN_ARRAYS(RecurrenceSaved, const, JAX_ATTN_SELF_REFERENTIAL_SAVED);
JAX_ATTN_ARRAYS(RecurrenceCotangents, const, JAX_ATTN_SELF_REFERENTIAL_COTANGENTS);
JAX_ATTN_ARRAYS(RecurrenceGradients, , JAX_ATTN_SELF_REFERENTIAL_INPUTS);

struct SelfReferential {
  Element element;
  int64_t examples, length, heads, dim, output_dim;

  RecurrenceInputs inputs;
  RecurrenceData data;

  JAX_ATTN_INLINE int64_t query_column() const { return output_dim; }
  JAX_ATTN_INLINE int64_t key_column() const { return output_dim + dim; }
  JAX_ATTN_INLINE int64_t rate_column() const { return output_dim + 2 * dim; }
  JAX_ATTN_INLINE int64_t columns() const { return rate_column() + kRates; }

  // A step adds outer(key, change) to the matrix. Its row of the residuals is enough to undo,
  // replay and differentiate it:
  //
  //   query | key | rates | change of q | change of k | change of beta | change of y
  //
  // Each part is filled up with zeros to whole *fours* of floats, and places are counted in those.
  JAX_ATTN_INLINE int64_t residual_key() const { return (dim + 3) >> 2; }
  JAX_ATTN_INLINE int64_t residual_rates() const { return 2 * residual_key(); }
  JAX_ATTN_INLINE int64_t residual_change() const { return residual_rates() + 1; }
  JAX_ATTN_INLINE int64_t residual_output() const { return 4 * residual_key() + 2; }
  JAX_ATTN_INLINE int64_t residual_fours() const {
    return residual_output() + ((output_dim + 3) >> 2);
  }

  // With 16-bit activations a four is packed into three words, as packed_four.h says.
  JAX_ATTN_INLINE bool packs_residuals() const { return element != Element::kFloat32; }
  JAX_ATTN_INLINE int words_per_four() const { return packs_residuals() ? 3 : 4; }
  JAX_ATTN_INLINE int64_t residual_width() const { return residual_fours() * words_per_four(); }
};

struct SelfReferentialForward {
  SelfReferential problem;
  RecurrenceResults results;
};

struct SelfReferentialBackward {
  SelfReferential problem;
  RecurrenceSaved saved;
  RecurrenceCotangents cotangents;
  RecurrenceGradients gradients;
};

}  // namespace jax_attn
