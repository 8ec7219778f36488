// Window geometry along one axis.
//
// A token at position i under dilation d belongs to group i % d, where its rank is i / d. A query
// sees one interval of ranks in its own group.
#pragma once

#include "common/base.h"
#include "common/descriptors.h"
#include "common/divisor.h"

namespace jax_attn {

template <class Int>
struct BasicInterval {
  Int begin, end;

  JAX_ATTN_INLINE Int size() const { return greater(end, begin) - begin; }
  JAX_ATTN_INLINE bool contains(Int i) const { return begin <= i && i < end; }
};

using Interval = BasicInterval<int64_t>;
using Range = BasicInterval<int32_t>;

template <class Int = int64_t>
JAX_ATTN_INLINE BasicInterval<Int> intersect(BasicInterval<Int> a, BasicInterval<Int> b) {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

// The least interval that holds both.
template <class Int>
JAX_ATTN_INLINE BasicInterval<Int> hull(BasicInterval<Int> a, BasicInterval<Int> b) {
  return {lesser(a.begin, b.begin), greater(a.end, b.end)};
}

// The most keys that one query can see.
JAX_ATTN_INLINE int64_t window_span(const AxisRule& rule) {
  return int64_t{rule.before} + 1 + (rule.causal && !rule.shifts ? 0 : rule.after);
}

// The least interval, in ranks from a query, that holds its window wherever the query lies.
JAX_ATTN_INLINE Interval window_reach(const AxisRule& rule) {
  const int64_t most = window_span(rule) - 1;
  return {rule.shifts ? -most : -rule.before, (rule.causal   ? 0
                                               : rule.shifts ? most
                                                             : rule.after) +
                                                  1};
}

// Who sees whom in a group of `members`, for a `rank` within it. Neither end of an answer ever
// decreases as `rank` grows, so the first and last token of a tile bound its halo.
//
// Each sum is limited before it is taken, so none can overflow 32 bits.
class Window {
 public:
  Window() = default;

  // For a rule that the handler has checked.
  explicit Window(const AxisRule& rule) : stride_(rule.stride), is_causal_(rule.causal) {
    const auto narrow = [](int64_t n) { return static_cast<int32_t>(lesser(n, INT32_MAX)); };
    const int64_t span = window_span(rule);
    const int64_t behind = rule.causal ? span - rule.stride : rule.before - rule.stride / 2;
    behind_ = narrow(behind);
    ahead_ = narrow(span - behind);
    at_edges_ = rule.shifts ? narrow(span) : 0;
  }

  // The keys that a query sees.
  JAX_ATTN_INLINE Range keys(int32_t rank, int32_t members) const {
    const int32_t first = first_sharing(rank);
    const int32_t end =
        greater(first + lesser(ahead_, members - first), lesser(at_edges_, members));
    return {greater(lesser(first - behind_, members - at_edges_), 0), is_causal_ ? rank + 1 : end};
  }

  // The rank that a query's first slot stands for, and then key `first + c` has slot `c`. A window
  // that an edge cuts has no key there, and one that shifts always has.
  JAX_ATTN_INLINE int32_t first_slot(int32_t rank, int32_t members) const {
    return at_edges_ ? keys(rank, members).begin : rank - behind_;
  }

  // The inverse of `keys`: the queries that see a key.
  JAX_ATTN_INLINE Range queries(int32_t rank, int32_t members) const {
    const int32_t stride = stride_.value();
    // The windows at either edge stay put for more queries than the others do.
    const int32_t last = first_sharing(rank + lesser(behind_, members - 1 - rank));
    const int32_t end =
        rank >= members - at_edges_ ? members : last + lesser(stride, members - last);
    if (is_causal_) return {rank, end};
    return {rank < greater(at_edges_, ahead_) ? 0 : first_sharing(rank - ahead_) + stride, end};
  }

 private:
  // The first of the queries that share a window with this one.
  JAX_ATTN_INLINE int32_t first_sharing(int32_t rank) const {
    return rank / stride_ * stride_.value();
  }

  Divisor stride_;
  int32_t behind_ = 0, ahead_ = 1;  // a window is [first - behind, first + ahead)
  int32_t at_edges_ = 0;            // the size that it keeps there, if it shifts
  bool is_causal_ = false;
};

// Where an example's buffers lie along one axis of its whole grid, which spans [0, extent).
struct Anchor {
  int32_t query_origin, key_origin, extent;
  int32_t period;  // a periodic axis is unrolled into copies of this length; otherwise 0

  // The token that lies at a position, as dropout counts them.
  JAX_ATTN_INLINE uint32_t token_at(uint32_t position) const {
    return period > 0 ? position % static_cast<uint32_t>(period) : position;
  }

  // The positions that exist and lie within `keys` of the keys' origin.
  JAX_ATTN_INLINE Interval present(int64_t keys) const {
    return intersect({0, extent}, {key_origin, key_origin + keys});
  }
};

}  // namespace jax_attn
