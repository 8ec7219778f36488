// A kernel's compile-time choices, and its way into shared memory.
#pragma once

#include "cuda/local/item.cuh"
#include "cuda/local/small/layout.h"
#include "cuda/products.cuh"

namespace jax_attn::cuda::small {

static_assert(sizeof(Item) <= kItemBytes);

using Pairs = Fragment<1, kStepColumns>;

template <class T>
JAX_ATTN_DEVICE T* shared_at(uint32_t offset) {
  return reinterpret_cast<T*>(static_cast<char*>(ptx::shared_memory()) + offset);
}

// `kDim_` is at least head_dim and value_dim. Elements past those are zeros.
template <class Math_, Role kRole_, bool kBiased_, int kDim_>
struct Config {
  using Math = Math_;
  static constexpr Role kRole = kRole_;
  static constexpr bool kBiased = kBiased_, kGeneral = false, kAnySets = false;
  static constexpr bool kIsHalf = is_half(kRole), kHasLabels = kBiased || kIsHalf;
  static constexpr bool kIsKeyGradient = kRole == Role::kKeyGradient;
  static constexpr bool kRowsAreKeys = has_keys_as_rows(kRole);
  static constexpr int kDim = kDim_, kChunks = kDim * Math::kBytes / kChunkBytes;
  static constexpr int kRowArrays = row_arrays(kRole), kHaloArrays = kIsHalf ? 1 : 2;

  using RowTile = SharedTile<kRows, kChunks * kChunkBytes>;
  using Sums = WeightedSums<Math, 1, kDim>;

  // A slot holds a token's two vectors side by side, or a half's one, in whole lines of banks. Its
  // chunk c lies at the first one XOR c. Neighbours start in opposite halves of a line, since two
  // are copied at once.
  static constexpr int kSlotChunks = slot_bytes(kRole, kChunks* kChunkBytes) / kChunkBytes;
  JAX_ATTN_DEVICE static uint32_t first_chunk(uint32_t slot, uint32_t place) {
    return slot * kSlotChunks + place % 2 * 4 + place / 2 % 4;
  }

  // The chunk of an array that is `chunks` past a lane's `own` of the first array. As in
  // `SharedTile::at`, the two share no bit.
  JAX_ATTN_DEVICE static char* in_slot(uint32_t own, int array, int chunks) {
    const uint32_t further = (array * kChunks + chunks) * kChunkBytes;
    return shared_at<char>(own ^ further % kLineBytes) + further / kLineBytes * kLineBytes;
  }
};

// Unlike `warp()` and `lane()`, these let the compiler find what follows from them once.
JAX_ATTN_DEVICE uint32_t first_row() { return threadIdx.x / kLanes * kWarpRows; }
JAX_ATTN_DEVICE uint32_t fragment_row(int r) {
  return first_row() + threadIdx.x % kLanes / 4 + 8 * r;
}

// One head of one example. Where rows are keys no heads are grouped, so rows always have the
// queries' number of heads and columns the keys'. An array's vectors are numbered by example, token
// and head. So a token's *index* here is that of its vector in the first visit of all, and each
// visit adds to it.
struct Visit {
  uint32_t number;  // among the rows' heads of all examples
  uint32_t first_row, first_column;
  uint32_t stage;  // where it starts in shared memory
};

}  // namespace jax_attn::cuda::small
