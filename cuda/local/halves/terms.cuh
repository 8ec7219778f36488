// A pair's slot is a term of its query plus one of its key, so its address takes one addition.
#pragma once

#include "cuda/local/item.cuh"

namespace jax_attn::cuda {

// The slots from one key to another that is `steps(a)` further along each axis.
template <class Steps>
JAX_ATTN_DEVICE int64_t slots_between(const Slots& slots, Steps steps) {
  int64_t distance = steps(kLastAxis);
  unrolled<kLastAxis>(
      [&](int a) { distance += int64_t{steps(a)} * static_cast<int>(slots.strides[a].value()); });
  return distance;
}

// The slot along an axis that a query has, or would have, for the key of rank `key`.
JAX_ATTN_DEVICE int slot_along(const Pass& pass, const Item& item, int a, int query, int key) {
  return key - pass.windows[a].first_slot(query, item.rows[a].group_size);
}

}  // namespace jax_attn::cuda
