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

// Gives each column the rate of its block. `to` has room for a whole vector from any column.
JAX_ATTN_INLINE void spread_rates(const SelfReferential& p, const float* rates, float* to) {
  const int64_t edges[] = {0, p.query_column(), p.key_column(), p.rate_column(), p.columns()};
  for (int block = 0; block < kRates; ++block) {
    for (int64_t c = edges[block]; c < edges[block + 1]; c += kWidth) {
      store(to + c, splat(rates[block]));
    }
  }
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
