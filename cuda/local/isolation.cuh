// Keeps a NaN or an infinity from the tokens that do not see it.
//
// A tensor core multiplies whole tiles, with weights of 0 for the hidden pairs, and 0 times NaN is
// NaN. So a block whose sums are not finite walks again, through the same code. This time it zeroes
// each column that is not finite, and gives NaN to the rows that see one.
#pragma once

#include "cuda/local/visibility.cuh"

namespace jax_attn::cuda {

// In this lane.
template <class C, class... Sums>
JAX_ATTN_DEVICE bool are_finite(Sums&... sums) {
  float nans[C::Pairs::kRows] = {};
  (sums.for_each([&](float x, int r, int) { nans[r] = fmaf(x, 0, nans[r]); }), ...);
  unrolled<C::Pairs::kRows - 1>([&](int r) { nans[0] += nans[r + 1]; });
  return nans[0] == 0;
}

template <class Math>
JAX_ATTN_DEVICE bool is_finite_word(uint32_t word) {
  // The largest floats round to an infinity in TF32.
  if (Math::kBytes == 4) return (word & 0x7fffffff) < 0x7f7ff000;
  constexpr uint32_t kExponent = std::is_same_v<Math, Float16> ? 0x7c00 : 0x7f80;
  return (~word & kExponent) != 0 && (~word >> 16 & kExponent) != 0;
}

// Zeroes the words of a vector that are not finite, and tells whether there were any.
template <class Math, class Tile>
JAX_ATTN_DEVICE bool scrub(Tile& tile, int row) {
  constexpr int kWords = Tile::kChunks * kChunkBytes / sizeof(uint32_t);
  bool has_any = false;
#pragma unroll 1
  for (int i = 0; i < kWords; ++i) {
    uint32_t& word = reinterpret_cast<uint32_t*>(tile.bytes + tile.offset(row, i / 4))[i % 4];
    if (is_finite_word<Math>(word)) continue;
    word = 0;
    has_any = true;
  }
  return has_any;
}

// The warps that fetch do this once a tile's copies have landed, and a barrier publishes the
// result. `second` is the tile of the columns' second array.
template <class C, class Tile>
JAX_ATTN_DEVICE void screen(Stage<C>& stage, Tile& second, bool has_value_tangents = false) {
  static_assert(C::kColumns <= C::kFetchingWarps * kLanes);
  using Math = typename C::Math;
  const int column = ptx::thread_index();
  bool is_spoiled = false;
  if (column < C::kColumns) {
    // Only the vectors that are summed can leak. The others just give scores.
    if (C::kRole != Role::kForward && !C::kIsTangent)
      is_spoiled |= scrub<Math>(stage.tiles[0], column);
    if (C::kRole != Role::kQueryGradient && !C::kIsHalf) is_spoiled |= scrub<Math>(second, column);
    if constexpr (C::kIsTangent) {
      if (has_value_tangents) is_spoiled |= scrub<Math>(stage.tiles[3], column);
    }
    if constexpr (C::kIsKeyGradient) is_spoiled &= !stage.statistics[column].is_idle();
  }
  const unsigned found = __ballot_sync(kAllLanes, is_spoiled);
  if (lane() == 0 && column < C::kColumns) stage.spoiled_columns[warp()] = found;
}

// Notes the rows that see a column that `screen` has zeroed.
template <class C>
JAX_ATTN_DEVICE void expose(const Stage<C>& stage, TileMask<C> mask, Work<C>& work) {
  uint32_t seen = 0;
  unrolled<sizeof(mask.bits) / 4>(
      [&](int w) { seen |= word_of(mask.bits, w) & stage.spoiled_columns[w]; });
  if (C::is_keeper() && seen) work.is_exposed[C::own_row()] = true;
}

}  // namespace jax_attn::cuda
