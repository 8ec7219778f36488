// Division by a number that is known ahead, as a product and a shift (Granlund and Montgomery,
// 1994). A GPU has no divider, and takes some twenty instructions for what this does in two.
#pragma once

#include "common/base.h"

namespace jax_attn {

// It and its dividends are below 2^31. A larger dividend gives a wrong number, and no fault.
class Divisor {
 public:
  Divisor() = default;

  // 0 counts as 1, so that an empty problem needs no special case.
  JAX_ATTN_INLINE explicit Divisor(int64_t value) {
    if (value <= 1) return;
    value_ = static_cast<uint32_t>(value);
#ifdef __CUDA_ARCH__
    shift_ = 32 - __clz(value_ - 1);
#else
    shift_ = 32 - __builtin_clz(value_ - 1);
#endif
    multiplier_ = static_cast<uint32_t>((uint64_t{(1u << shift_) - value_} << 32) / value_ + 1);
  }

  JAX_ATTN_INLINE uint32_t value() const { return value_; }

  JAX_ATTN_INLINE friend uint32_t operator/(uint32_t n, const Divisor& d) {
    return (static_cast<uint32_t>(uint64_t{n} * d.multiplier_ >> 32) + n) >> d.shift_;
  }
  JAX_ATTN_INLINE friend uint32_t operator%(uint32_t n, const Divisor& d) {
    return n - n / d * d.value_;
  }

 private:
  uint32_t value_ = 1, multiplier_ = 1, shift_ = 0;
};

}  // namespace jax_attn
