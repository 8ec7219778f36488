// Weights have the range of float32, which float16 lacks. So a row counts its weights and its sums
// in a *unit*: the power of 2 that brings its largest weight so far to between 2^14 and 2^15.
#pragma once

#include <cfloat>
#include <type_traits>

#include "cuda/arithmetic.cuh"

namespace jax_attn::cuda {

template <class C>
class Units {
 public:
  JAX_ATTN_DEVICE Units() {
    unrolled<kRows>([&](int r) { units_[r] = FLT_MIN; });
  }

  template <class Pairs>
  JAX_ATTN_DEVICE void convert(Pairs& weights, typename C::Sums& sums) {
    if (!kAreNeeded) return;
    float least[kRows] = {};
    weights.for_each([&](float x, int r, int) { least[r] = fmaxf(least[r], fabsf(x)); });
    bool grows = false;
    unrolled<kRows>([&](int r) {
      // An infinity would give no unit at all.
      least[r] = fminf(least[r], FLT_MAX) * 0x1p-14f;
      grows |= least[r] >= 2 * units_[r];
    });
    if (__any_sync(kAllLanes, grows)) {
      unrolled<kRows>([&](int r) {
        const float unit = power_below(fmaxf(quad_max(least[r]), units_[r]));
        scale_row(sums, r, units_[r] * inverse_of_power(unit));
        units_[r] = unit;
      });
    }
    unrolled<kRows>([&](int r) { scale_row(weights, r, inverse_of_power(units_[r])); });
  }

  JAX_ATTN_DEVICE void restore(typename C::Sums& sums) const {
    if (kAreNeeded) unrolled<kRows>([&](int r) { scale_row(sums, r, units_[r]); });
  }

 private:
  static constexpr bool kAreNeeded = std::is_same_v<typename C::Math, Float16>;
  static constexpr int kRows = C::Sums::kRows;

  template <class Matrix>
  JAX_ATTN_DEVICE static void scale_row(Matrix& matrix, int r, float factor) {
    unrolled<Matrix::kWidth>([&](int j) { matrix(r, j) *= factor; });
  }

  float units_[kRows];
};

}  // namespace jax_attn::cuda
