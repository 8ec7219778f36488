// Fours of the residuals, which common/self_referential.h lays out.
#pragma once

#include "common/packed_four.h"
#include "cuda/self_referential/cell.cuh"

namespace jax_attn::cuda {

// `row` is one step's, and `index` counts its fours.
JAX_ATTN_DEVICE void store_residuals(const SelfReferential& p, float* row, int index,
                                     const Four& four) {
  using namespace packed_four;
  if (!p.packs_residuals()) return unrolled<4>([&](int i) { row[4 * index + i] = four.x[i]; });
  uint32_t largest = 0;
  unrolled<4>([&](int i) { largest = greater(largest, __float_as_uint(four.x[i]) & kMagnitude); });
  const uint32_t power = exponent(largest);
  const auto integer = [&](int i) {
    return __float_as_uint(rounded(four.x[i] * __uint_as_float(inverse(power))));
  };
  const uint32_t tail = integer(3) << 8 | power;
  unrolled<3>([&](int i) {
    row[3 * index + i] =
        __uint_as_float(integer(i) << kTailBits | (tail >> i * kTailBits & kTailMask));
  });
}

JAX_ATTN_DEVICE Four unpack_residuals(const float* words) {
  using namespace packed_four;
  uint32_t tail = 0;
  unrolled<3>([&](int i) { tail |= (__float_as_uint(words[i]) & kTailMask) << i * kTailBits; });
  return Four::of([&](int i) {
    const auto own = static_cast<int32_t>(i < 3 ? __float_as_uint(words[i]) : tail << 2);
    return static_cast<float>(own >> kTailBits) * __uint_as_float((tail & 0xff) << 23);
  });
}

JAX_ATTN_DEVICE Four load_residuals(const SelfReferential& p, const float* row, int index) {
  if (p.packs_residuals()) return unpack_residuals(row + 3 * index);
  return Four::of([&](int i) { return row[4 * index + i]; });
}

}  // namespace jax_attn::cuda
