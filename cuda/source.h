#pragma once

#include "common/base.h"

namespace jax_attn::cuda {

constexpr int kChunkBytes = 16;

// One head's vectors. Token t's is the `chunks` chunks from `base + t * pitch`.
struct alignas(16) Source {
  const char* base;
  uint32_t pitch;
  int chunks;

  // A token's heads lie side by side.
  JAX_ATTN_INLINE Source later_head(uint32_t offset) const {
    return {base + offset * chunks * kChunkBytes, pitch, chunks};
  }
};

}  // namespace jax_attn::cuda
