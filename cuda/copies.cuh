// Copies from global to shared memory, which run in the background on chips that can do that.
#pragma once

#include "cuda/ptx.cuh"

namespace jax_attn::cuda {

// Copies a `Word` that is valid after `wait_for_copies`, or writes zeros unless `real`.
template <class Word>
JAX_ATTN_DEVICE void start_copy(void* shared, const void* global, bool real) {
  if (ptx::architecture() >= 80)
    return ptx::copy_async<sizeof(Word)>(shared, global, real ? sizeof(Word) : 0);
  *static_cast<Word*>(shared) = real ? *static_cast<const Word*>(global) : Word{};
}

// No copy is smaller than four aligned bytes. So a 16-bit element arrives in the half of a word in
// which it lay, and `copied_half` takes it from there. Nothing after it is read.
JAX_ATTN_DEVICE bool is_upper_half(const uint16_t* global) {
  return reinterpret_cast<uintptr_t>(global) & 2;
}

JAX_ATTN_DEVICE void start_half_copy(uint32_t* shared, const uint16_t* global, bool real) {
  const bool is_upper = is_upper_half(global);
  if (ptx::architecture() >= 80) {
    return ptx::copy_async<4>(shared, global - is_upper, real ? 2 + 2 * is_upper : 0);
  }
  *shared = real ? uint32_t{*global} << 16 * is_upper : 0;
}

JAX_ATTN_DEVICE uint16_t copied_half(uint32_t word, const uint16_t* global) {
  return word >> 16 * is_upper_half(global);
}

JAX_ATTN_DEVICE void wait_for_copies() {
  if (ptx::architecture() >= 80) ptx::wait_for_copies();
}

}  // namespace jax_attn::cuda
