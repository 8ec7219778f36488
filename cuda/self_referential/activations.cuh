// Arrays of the caller's dtype. It is one branch here, and the arithmetic is float32 throughout.
#pragma once

#include "common/base.h"
#include "cuda/arithmetic.cuh"

namespace jax_attn::cuda {

// To nearest, and ties to even. An sm_75 has no instruction for this.
JAX_ATTN_DEVICE uint16_t to_bf16(float x) {
  if (ptx::architecture() >= 80) return ptx::pack_bf16(x, 0) & 0xffff;
  const uint32_t bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

JAX_ATTN_DEVICE void store_element(Element element, void* array, int64_t index, float x) {
  if (element == Element::kFloat32) {
    static_cast<float*>(array)[index] = x;
  } else {
    static_cast<uint16_t*>(array)[index] =
        element == Element::kFloat16 ? ptx::to_f16(x) : to_bf16(x);
  }
}

JAX_ATTN_DEVICE float widen(Element element, uint16_t bits) {
  return element == Element::kFloat16 ? Float16::widen(bits) : BFloat16::widen(bits);
}

}  // namespace jax_attn::cuda
