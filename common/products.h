// The two halves of local attention, and the transpose of the second.
//
// A query has a *slot* for each place in its window: `window_span` of them along an axis, from
// `Window::first_slot` on, with the axes in row-major order. With j the key in slot c of query i,
// and over the pairs that see each other:
//
//   qk    scores[i, c] = scale * dot(by_query[i], by_key[j]), and `fill` in every other slot
//   av    by_query[i]  = scale * the sum over c of weights[i, c] * by_key[j]
//   avt   by_key[j]    = scale * the sum over i and c of weights[i, c] * by_query[i]
//
// avt also sums over the heads that share a key head. Nothing reaches a result through any other
// pair, not even a NaN. A vector that is not finite may spoil the whole of a sum that it enters.
#pragma once

#include "common/local_attention.h"

namespace jax_attn {

struct Product {
  // The geometry, as that of an attention with value_dim = head_dim and no score rule but a scale.
  // `inputs.query` is by_query and `inputs.key` is by_key, where the product reads them. Its data
  // are at most anchors, token_mask, segment_ids and dilations.
  LocalAttention problem;
  int32_t spans[kAxes];  // the slots along each axis
  int64_t slots;         // in all
  const float* weights;  // [examples, *queries, heads, slots], for av and avt
  void* result;          // qk's is float, and laid out as `weights`
  float fill;
};

}  // namespace jax_attn
