// What lies between a scaled dot product and its bias, for every native kernel.
// jax_attn/_kernels/local/scoring.py is the Python side of this.
#pragma once

#include <cmath>

#include "common/base.h"
#include "common/descriptors.h"

// The fields of a ScoreRule that `bend` applies, for the feature lists of kernels that call it.
#define JAX_ATTN_BENDS " softcap "

namespace jax_attn {

inline bool is_valid(const ScoreRule& rule) {
  const auto is_limit = [](float x) { return std::isfinite(x) && x >= 0; };
  return std::isfinite(rule.scale) && std::isfinite(rule.dropout_gain) && is_limit(rule.softcap) &&
         rule.mask_queries >= 0 && rule.mask_keys >= 0;
}

// If not, a kernel skips `bend` and its derivative.
JAX_ATTN_INLINE bool bends(const ScoreRule& rule) { return rule.softcap > 0; }

// For one score or a vector of them. `Math` has the platform's `tanh`, and a product `times` that
// every kernel rounds alike.
template <class Math, class Scores>
JAX_ATTN_INLINE Scores bend(const ScoreRule& rule, Scores scores, Scores& slope) {
  const Scores squashed = Math::tanh(scores * (1 / rule.softcap));
  slope = 1.0f - squashed * squashed;
  return Math::times(squashed, rule.softcap);
}

}  // namespace jax_attn
