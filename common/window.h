// Window geometry along one axis.
//
// A token at position i under dilation d belongs to group i % d, where its rank is i / d. A query
// sees one interval of ranks in its own group. Operands are 32-bit and this arithmetic is 64-bit,
// so no value can overflow it.
#pragma once

#include "common/base.h"
#include "common/descriptors.h"

namespace jax_attn {

struct Interval {
  int64_t begin, end;

  JAX_ATTN_INLINE int64_t size() const { return greater(end - begin, 0); }
  JAX_ATTN_INLINE bool contains(int64_t i) const { return begin <= i && i < end; }
};

JAX_ATTN_INLINE Interval intersect(Interval a, Interval b) {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

// The most keys that one query can see.
JAX_ATTN_INLINE int64_t window_span(const AxisRule& rule) {
  return int64_t{rule.before} + 1 + (rule.causal && !rule.shifts ? 0 : rule.after);
}

// The ranks that the query of `rank` sees in a group of `members`. Neither end ever decreases as
// `rank` grows, so the first and last query of a tile bound its halo.
JAX_ATTN_INLINE Interval key_ranks(const AxisRule& rule, int64_t rank, int64_t members) {
  const int64_t span = window_span(rule);
  if (!rule.shifts) {
    return intersect({rank - rule.before, rank - rule.before + span}, {0, members});
  }
  const int64_t first = rule.stride == 1 ? rank : rank - rank % rule.stride;
  if (rule.causal) return {greater(lesser(first + rule.stride, members) - span, 0), rank + 1};
  const int64_t begin = greater(lesser(first + rule.stride / 2 - rule.before, members - span), 0);
  return {begin, lesser(begin + span, members)};
}

// The inverse: the ranks of the queries that see the key of `rank`. Its ends never decrease either.
JAX_ATTN_INLINE Interval query_ranks(const AxisRule& rule, int64_t rank, int64_t members) {
  const int64_t span = window_span(rule), stride = rule.stride;
  if (!rule.shifts) {
    return intersect({rank + rule.before - span + 1, rank + rule.before + 1}, {0, members});
  }
  const auto next_window = [&](int64_t query) {
    return stride == 1 ? query : round_up(query, stride);
  };
  // The windows at either edge stay put for more queries than the others do.
  const bool in_first = rank < span, in_last = rank >= members - span;
  const int64_t lead = rule.causal ? span - stride : rule.before - stride / 2;
  const int64_t end = in_last ? members : lesser(next_window(rank + lead + 1), members);
  if (rule.causal) return {rank, end};
  return {in_first ? 0 : greater(next_window(rank + lead + 1 - span), 0), end};
}

// Where an example's buffers lie along one axis of its whole grid, which spans [0, extent).
struct AxisFrame {
  int32_t query_origin, key_origin, extent;
  int32_t period;  // a periodic axis is unrolled into copies of this length; otherwise 0

  // The token that lies at a position, as dropout counts them.
  JAX_ATTN_INLINE uint32_t token_at(uint32_t position) const {
    return period > 0 ? position % static_cast<uint32_t>(period) : position;
  }

  // The positions that exist and whose keys are in a buffer of `keys`. A query anywhere else is
  // padding.
  JAX_ATTN_INLINE Interval present(int64_t keys) const {
    return intersect({0, extent}, {key_origin, key_origin + keys});
  }
};

}  // namespace jax_attn
