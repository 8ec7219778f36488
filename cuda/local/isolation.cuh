// Keeps a NaN or an infinity from the tokens that do not see it.
//
// A tensor core multiplies whole tiles, with weights of 0 for the hidden pairs, and 0 times NaN is
// NaN. So a block whose sums are not finite walks again, through the same code. This time it zeroes
// each column that is not finite, and gives NaN to the rows that see one.
#pragma once

#include "cuda/local/visibility.cuh"

namespace jax_attn::cuda {

template <class C>
class Isolation {
 public:
  JAX_ATTN_DEVICE bool is_on() const { return state_ != State::kOff; }

  // For the whole block, after a walk. Tells whether to walk again.
  template <class... Sums>
  JAX_ATTN_DEVICE bool turns_on(Sums&... sums) {
    if (is_on()) return false;
    float nans[C::Pairs::kRows] = {};
    (sums.for_each([&](float x, int r, int) { nans[r] = fmaf(x, 0, nans[r]); }), ...);
    unrolled<C::Pairs::kRows - 1>([&](int r) { nans[0] += nans[r + 1]; });
    if (__syncthreads_or(nans[0] != 0)) state_ = State::kOn;
    return is_on();
  }

  // For the whole block, before it uses a stage.
  JAX_ATTN_DEVICE void screen(Shared<C>& shared, Stage<C>& stage, TileMask<C> mask) {
    static_assert(C::kColumns <= C::kThreads);
    if (!is_on()) return;
    const int column = ptx::thread_index();
    bool is_spoiled = false;
    if (column < C::kColumns) {
      // Only the vectors that are summed can leak. The others just give scores.
      if (C::kRole != Role::kForward) is_spoiled |= scrub(stage.tiles[0], column);
      if (C::kRole != Role::kQueryGradient) is_spoiled |= scrub(stage.tiles[1], column);
      if constexpr (C::kRowsAreKeys) is_spoiled &= !stage.statistics[column].is_idle();
    }
    const unsigned found = __ballot_sync(kAllLanes, is_spoiled);
    if (lane() == 0 && column < C::kColumns) shared.spoiled_columns[warp()] = found;
    __syncthreads();
    typename C::Bits spoiled = shared.spoiled_columns[0];
    if constexpr (C::kColumns > 32) spoiled |= uint64_t{shared.spoiled_columns[1]} << 32;
    if (mask.bits & spoiled) state_ = State::kExposed;
  }

  // NaN if a fragment's row r has seen a column that was zeroed, and otherwise `factor`.
  JAX_ATTN_DEVICE float spoil(int r, float factor) const {
    return __ballot_sync(kAllLanes, state_ == State::kExposed) >> C::Pairs::row(r) & 1 ? NAN
                                                                                       : factor;
  }

 private:
  enum class State { kOff, kOn, kExposed };  // the last is for the lane's own row

  JAX_ATTN_DEVICE static bool is_finite(uint32_t word) {
    // The largest floats round to an infinity in TF32.
    if (C::Math::kBytes == 4) return (word & 0x7fffffff) < 0x7f7ff000;
    constexpr uint32_t kExponent = std::is_same_v<typename C::Math, Float16> ? 0x7c00 : 0x7f80;
    return (~word & kExponent) != 0 && (~word >> 16 & kExponent) != 0;
  }

  // Zeroes the words of a vector that are not finite, and tells whether there were any.
  template <class Tile>
  JAX_ATTN_DEVICE static bool scrub(Tile& tile, int row) {
    constexpr int kWords = C::kRowBytes / sizeof(uint32_t);
    uint32_t* words = reinterpret_cast<uint32_t*>(tile.bytes) + row * kWords;
    bool has_any = false;
#pragma unroll 1
    for (int i = 0; i < kWords; ++i) {
      uint32_t& word = words[(i + row) % kWords];  // so that lanes spread over the banks
      if (is_finite(word)) continue;
      word = 0;
      has_any = true;
    }
    return has_any;
  }

  State state_ = State::kOff;
};

}  // namespace jax_attn::cuda
