// One call of local attention, as every kernel sees it: extents and pointers.
//
// Arrays are row-major, with all leading axes folded into `examples`. Optional ones may be null.
#pragma once

#include "common/base.h"
#include "common/descriptors.h"
#include "common/window.h"

namespace jax_attn {

// Sequences and images are grids whose first axes have length 1.
constexpr int kAxes = 3;

// The differentiable operands, or their gradients.
template <class Activation, class Table>
struct LocalArrays {
  Activation* query;              // [examples, *queries, heads, head_dim]
  Activation* key;                // [examples, *keys, kv_heads, head_dim]
  Activation* value;              // [examples, *keys, kv_heads, value_dim]
  Activation* global_query;       // optional, like query
  Activation* global_key;         // with global_query, like key
  Activation* global_value;       // with global_query, like value
  Activation* additional_keys;    // optional, [examples, additional, kv_heads, head_dim]
  Activation* additional_values;  // with them, [examples, additional, kv_heads, value_dim]
  Table* bias;                    // optional, [examples, heads, *bias_shape]
};

using LocalInputs = LocalArrays<const void, const float>;
using LocalGradients = LocalArrays<void, float>;

struct LocalAttention {
  AxisRule rules[kAxes];
  ScoreRule score;

  Element element;
  int64_t examples, heads, kv_heads, head_dim, value_dim, additional;
  int64_t queries[kAxes], keys[kAxes], bias_shape[kAxes];

  LocalInputs inputs;
  const AxisFrame* frames;         // optional, [examples, kAxes]
  const uint8_t* token_mask;       // optional, [examples, *keys]
  const int32_t* segment_ids;      // optional, [examples, *keys]
  const uint8_t* global_mask;      // optional, [examples, 1, 1, keys]
  const uint8_t* additional_mask;  // optional, [examples, additional]
  const uint32_t* dropout_seeds;   // optional, [examples, heads, 2]
  const int32_t* dilation;         // optional, [examples, heads, kAxes]
  // Optional, [examples, keys of the last axis]. Each key's segment lies within these indices, and
  // neither end ever decreases. They only save work.
  const Range* segment_bounds;

  JAX_ATTN_INLINE int64_t query_count() const { return queries[0] * queries[1] * queries[2]; }
  JAX_ATTN_INLINE int64_t key_count() const { return keys[0] * keys[1] * keys[2]; }
  JAX_ATTN_INLINE int64_t bias_count() const {
    return bias_shape[0] * bias_shape[1] * bias_shape[2];
  }
  JAX_ATTN_INLINE int64_t heads_per_kv_head() const { return heads / kv_heads; }

  // Without frames the keys are the whole grid, and the queries its end.
  JAX_ATTN_INLINE AxisFrame frame(int64_t example, int a) const {
    if (frames) return frames[example * kAxes + a];
    return {static_cast<int32_t>(keys[a] - queries[a]), 0, static_cast<int32_t>(keys[a]), 0};
  }

  // The positions that hold the segments of the tokens from `first` to `last`, which are present.
  JAX_ATTN_INLINE Interval segments_between(int64_t example, int64_t key_origin, int64_t first,
                                            int64_t last) const {
    const int64_t row = example * keys[kAxes - 1] - key_origin;
    return {key_origin + segment_bounds[row + first].begin,
            key_origin + segment_bounds[row + last].end};
  }

  // `head` counts the heads of all examples.
  JAX_ATTN_INLINE int32_t dilation_of(int64_t head, int a) const {
    return dilation ? greater(dilation[head * kAxes + a], 1) : rules[a].dilation;
  }
};

// A probability is exp(logit - top) / total. Their log-sum-exp would not do: beside a large top,
// one float has no digits left for the total. Both are 0 for a query that sees nothing.
struct Normalizer {
  float top, total;
};

template <class Activation, class Statistic>
struct LocalResults {
  Activation* out;         // [examples, *queries, heads, value_dim]
  Statistic* normalizers;  // [examples, *queries, heads]
  // Like `out`: what its rounding to 16 bits took away, for the backward pass alone. That subtracts
  // a product with `out` from products with the values, and an offset that they share must cancel.
  Activation* remainder;
};

struct LocalCotangents {
  const void* out;
  const float* lse;  // of top + log(total). Null for zeros
};

struct LocalForward {
  LocalAttention problem;
  LocalResults<void, Normalizer> results;
};

struct LocalBackward {
  LocalAttention problem;
  LocalResults<const void, const Normalizer> results;
  LocalCotangents cotangents;
  LocalGradients gradients;
};

}  // namespace jax_attn
