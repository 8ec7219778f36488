// Four floats in three words, as 22-bit integers that share one power of two.
//
// That is within 2^-21 of the largest of them. Four 24-bit floats would be 40 times coarser, which
// spoils the gradients once a matrix has grown: the backward pass undoes each update.
//
// Word i has integer i above ten bits of the *tail*, lowest first. The tail is the last integer
// above the power's eight bits of exponent. `Bits` and `Reals` are 32-bit words and floats, either
// single or vectors of them.
#pragma once

#include "common/base.h"

namespace jax_attn::packed_four {

constexpr uint32_t kMagnitude = 0x7fffffff, kTailMask = 0x3ff;
constexpr int kTailBits = 10;

// The power's biased exponent, from the bits of the largest magnitude. If that is not finite, the
// power is infinite.
template <class Bits>
JAX_ATTN_INLINE Bits exponent(Bits largest) {
  const Bits own = largest >> 23;
  return own == 255 ? own : own > 21 ? own - 20 : Bits{} + 1;
}

// The bits of the power's inverse.
template <class Bits>
JAX_ATTN_INLINE Bits inverse(Bits exponent) {
  return (254 - exponent) << 23;
}

// Rounds a float that has been divided by the power. The integer is the result's lowest 22 bits.
template <class Reals>
JAX_ATTN_INLINE Reals rounded(Reals x) {
  constexpr float kLargest = (1 << 21) - 1, kRounder = 3 << 22;
  return (x < kLargest ? x : Reals{} + kLargest) + kRounder;
}

}  // namespace jax_attn::packed_four
