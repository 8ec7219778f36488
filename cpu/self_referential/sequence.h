// Where one head of one example lies in the buffers, and the steps that it takes.
#pragma once

#include "common/self_referential.h"
#include "common/window.h"
#include "cpu/simd/rows.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class Sequence {
 public:
  Sequence(const SelfReferential& problem, int64_t item)
      : p_(problem), item_(item), first_token_(item / problem.heads * problem.length) {}

  // In x and y, counted in rows.
  int64_t row(int64_t step) const { return (first_token_ + step) * p_.heads + item_ % p_.heads; }
  int64_t matrix_offset() const { return item_ * p_.dim * p_.columns(); }
  int64_t residual_offset(int64_t step) const {
    return (item_ * p_.length + step) * p_.residual_width();
  }

  bool is_real(int64_t step) const {
    return !p_.data.token_mask || p_.data.token_mask[first_token_ + step];
  }
  bool resets(int64_t step) const {
    return p_.data.reset && step < p_.length && p_.data.reset[first_token_ + step];
  }

  // The first real step of `steps`, or their end.
  int64_t next_real(Interval steps) const {
    while (steps.begin < steps.end && !is_real(steps.begin)) ++steps.begin;
    return steps.begin;
  }

  // Zeroes this head's rows in an array like x.
  void clear_rows(Interval steps, void* buffer, int64_t dim) const {
    constexpr int64_t kAhead = 16;
    for (int64_t t = steps.begin; t < steps.end; ++t) {
      if (t + kAhead < steps.end) prefetch_row(p_.element, buffer, row(t + kAhead) * dim, dim);
      clear_row(p_.element, dim, buffer, row(t) * dim);
    }
  }

  // An episode runs from one reset to the next. A sequence of no steps has one, which is empty.
  Interval episode_from(int64_t begin) const {
    int64_t end = lesser(begin + 1, p_.length);
    while (end < p_.length && !resets(end)) ++end;
    return {begin, end};
  }
  Interval episode_until(int64_t end) const {
    int64_t begin = greater(end - 1, 0);
    while (begin > 0 && !resets(begin)) --begin;
    return {begin, end};
  }

  bool starts_from_state(Interval episode) const {
    return p_.inputs.state && !resets(episode.begin);
  }
  const float* first_matrix(Interval episode) const {
    return (starts_from_state(episode) ? p_.inputs.state : p_.inputs.weights) + matrix_offset();
  }

 private:
  const SelfReferential& p_;
  int64_t item_, first_token_;
};

// For the vector of columns that starts at `column`: each lane's choice among one value per block.
JAX_ATTN_INLINE Floats by_block(const SelfReferential& p, int64_t column, const float* values) {
  const Ints columns = lane_indices() + int32_t(column);
  Floats chosen = splat(values[3]);
  chosen = columns < int32_t(p.rate_column()) ? splat(values[2]) : chosen;
  chosen = columns < int32_t(p.key_column()) ? splat(values[1]) : chosen;
  return columns < int32_t(p.query_column()) ? splat(values[0]) : chosen;
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
