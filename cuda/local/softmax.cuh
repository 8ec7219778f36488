// The online softmax of `scale * x`, for a positive scale. The scores never leave their registers.
#pragma once

#include "cuda/local/features.cuh"

namespace jax_attn::cuda {

template <class C>
class Softmax {
 public:
  JAX_ATTN_DEVICE Softmax(float scale, SoftmaxState<C>& state) : scale_(scale), state_(state) {
    unrolled<kRows>([&](int r) { row(r) = {-kInfinity, 0}; });
  }

  // Turns a tile into weights relative to each row's largest x so far, and brings `sums` of earlier
  // weights to the same footing.
  JAX_ATTN_DEVICE void update(typename C::Pairs& x, typename C::Sums& sums) {
    const float gain = scale_ * kLog2E;
    float decays[kRows];
    bool has_risen = false;
    unrolled<kRows>([&](int r) {
      const auto [old_top, old_total] = float2(row(r));
      float top = old_top;
      unrolled<C::Pairs::kWidth>([&](int j) { top = fmaxf(top, x(r, j)); });
      top = quad_max(top);
      has_risen |= top != old_top;
      const float base = top == -kInfinity ? 0 : top;
      decays[r] = ptx::exp2((old_top - base) * gain);

      float total = old_total * decays[r];
      // One fused multiply-add would leave the rounding of `base * gain` in the exponent, which
      // overflows for large logits.
      unrolled<C::Pairs::kWidth>(
          [&](int j) { total += x(r, j) = ptx::exp2((x(r, j) - base) * gain); });
      row(r) = {top, total};
    });
    // Deep in a long window, the largest seldom changes.
    if (__any_sync(kAllLanes, has_risen))
      sums.for_each([&](float& sum, int r, int) { sum *= decays[r]; });
  }

  struct Result {
    float normaliser, lse;
  };

  JAX_ATTN_DEVICE Result finish(int r) const {
    const auto [top, own_total] = float2(row(r));
    const float total = quad_sum(own_total);
    if (total == 0) return {0, -kInfinity};
    return {__fdividef(1, total), __fmul_rn(top, scale_) + logf(total)};
  }

 private:
  static constexpr int kRows = C::Pairs::kRows;

  JAX_ATTN_DEVICE float2& row(int r) const { return state_[r][ptx::thread_index()]; }

  float scale_;
  SoftmaxState<C>& state_;
};

}  // namespace jax_attn::cuda
