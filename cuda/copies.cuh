// Copies from global to shared memory, which run in the background on chips that can do that.
#pragma once

#include "cuda/ptx.cuh"

namespace jax_attn::cuda {

// Copies a `Word` that is valid after `wait_for_copies`, or writes zeros unless `real`.
template <class Word>
JAX_ATTN_DEVICE void start_copy(void* shared, const void* global, bool real) {
  if (ptx::architecture() >= 80) return ptx::copy_async<sizeof(Word)>(shared, global, real);
  *static_cast<Word*>(shared) = real ? *static_cast<const Word*>(global) : Word{};
}

JAX_ATTN_DEVICE void wait_for_copies() {
  if (ptx::architecture() >= 80) ptx::wait_for_copies();
}

}  // namespace jax_attn::cuda
