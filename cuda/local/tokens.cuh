// From a token's number in its tile to its place in memory, and to what features need of it.
#pragma once

#include "common/dropout.h"
#include "cuda/local/item.cuh"

namespace jax_attn::cuda {

// A token of an item, by its member in each axis's run.
template <bool kAnySets>
struct Token {
  int index = kNoToken;  // in its array, unless the tile reaches past the runs
  uint32_t places[kAxes] = {}, ranks[kAxes] = {};

  // `runs(a)` gives an axis's run.
  template <class Runs>
  JAX_ATTN_DEVICE Token(const Pass& pass, const Head& head, const TokenSet& set, Runs runs,
                        const Corner& corner, int number) {
    bool exists = true;
    uint32_t flat = 0;
    unrolled<kAxes>([&](int a) {
      const Run run = runs(a);
      const int member = corner.members[a] + set.shape.offset(number, a);
      const SetAxis<kAnySets> axis = {pass, set, head.example, a, {}};
      exists &= member < run.count;
      if (exists || !axis.is_listed()) places[a] = axis.place(run, member);
      ranks[a] = run.rank + member;
      flat = flat * set.extents[a] + places[a];
    });
    if (exists) index = static_cast<int>(flat);
  }
};

template <bool kAnySets>
JAX_ATTN_DEVICE Token<kAnySets> row_token(const Pass& pass, const Item& item, int number) {
  return {pass, item.head, pass.rows, [&](int a) { return item.rows[a].run; }, {}, number};
}

struct Traits {
  // As they were loaded. A thread waits for a load only where it first looks at the value.
  uint32_t is_unmasked = false, is_another_sets = false;
  int32_t segment = 0;
  uint32_t dropout_code = 0;
  uint32_t bias_label = 0;

  JAX_ATTN_DEVICE bool is_real() const {
    return ptx::opaque(is_unmasked) && !ptx::opaque(is_another_sets);
  }
};

// A query's and a key's add up to their index in the bias table.
JAX_ATTN_DEVICE uint32_t bias_label(const LocalAttention& p, const TokenSet& set,
                                    const uint32_t (&ranks)[kAxes]) {
  uint32_t label = 0;
  unrolled<kAxes>([&](int a) {
    label = label * static_cast<uint32_t>(p.bias_shape[a]) +
            (set.are_queries ? p.rules[a].bias_center - ranks[a] : ranks[a]);
  });
  return label;
}

// These are for a token that is present in its example's grid. `query_head` is among those of all
// examples.

template <bool kAnySets>
JAX_ATTN_DEVICE uint32_t position_of(const Item& item, const TokenSet& set,
                                     const Token<kAnySets>& token, int a) {
  const Anchor& anchor = item.rows[a].anchor;
  return token.places[a] + (set.are_queries ? anchor.query_origin : anchor.key_origin);
}

JAX_ATTN_DEVICE uint32_t dropout_code(const Pass& pass, const Item& item, const TokenSet& set,
                                      const Token<true>& token, uint32_t query_head) {
  uint32_t at[kAxes] = {static_cast<uint32_t>(kAdditionalPlane), 0, token.places[2]};
  if (set.kind != SetKind::kAdditional) {
    unrolled<kAxes>(
        [&](int a) { at[a] = item.rows[a].anchor.token_at(position_of(item, set, token, a)); });
    const int32_t* homes =
        set.are_queries ? pass.problem.data.query_homes : pass.problem.data.key_homes;
    if (homes && token.index != kNoToken) {
      at[kLastAxis] = homes[int64_t{item.head.example} * set.count + token.index];
    }
  }
  const uint32_t seed = pass.problem.data.dropout_seeds[2 * int64_t{query_head} + !set.are_queries];
  return token_code(seed, at[0], at[1], at[2]);
}

template <class C>
JAX_ATTN_DEVICE Traits read_traits(const Pass& pass, const Item& item, const TokenSet& set,
                                   const Token<C::kAnySets>& token, uint32_t query_head) {
  const LocalAttention& p = pass.problem;
  const uint32_t example = item.head.example;
  Traits traits;
  if (C::kAnySets && set.kind == SetKind::kAdditional) {
    traits.is_unmasked = is_real_additional(p.data, example * p.additional + token.index);
  } else {
    // Masks are over the keys, and a query takes those of its position.
    uint32_t key = 0;
    unrolled<kAxes>([&](int a) {
      key = key * static_cast<uint32_t>(p.keys[a]) +
            (position_of(item, set, token, a) - item.rows[a].anchor.key_origin);
    });
    if (!C::kIsHalf) traits.bias_label = bias_label(p, set, token.ranks);
    const int64_t entry = example * p.key_count() + key;
    traits.is_unmasked = p.data.token_mask ? p.data.token_mask[entry] : 1;
    if (C::kAnySets && set.skips_global) traits.is_another_sets = p.data.global_mask[entry];
    if (p.data.segment_ids) traits.segment = p.data.segment_ids[entry];
  }
  if constexpr (C::kHasDropout) {
    if (p.data.dropout_seeds)
      traits.dropout_code = dropout_code(pass, item, set, token, query_head);
  }
  return traits;
}

}  // namespace jax_attn::cuda
