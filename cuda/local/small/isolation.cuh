// Keeps a NaN or an infinity from the tokens that do not see it, as ../isolation.cuh does.
//
// Here the warps of a block share the halo and never wait for each other within a visit. So a warp
// whose sums are not finite takes its steps again by itself, *carefully*, and zeroes what is not
// finite on its way into the tensor cores. One more product counts how much of that each row sees.
#pragma once

#include <type_traits>

#include "cuda/local/small/products.cuh"

namespace jax_attn::cuda::small {

// An arithmetic that multiplies by what is finite of its right operand, or else `kCounts` the rest.
template <class Math, bool kCounts>
struct Screened : Math {
  template <bool kTransposed>
  JAX_ATTN_DEVICE static void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    Math::template mma<kTransposed>(c, a, screen(b0), screen(b1));
  }

 private:
  JAX_ATTN_DEVICE static uint32_t screen(uint32_t pair) {
    constexpr uint32_t kExponents = std::is_same_v<Math, Float16> ? 0x7c007c00 : 0x7f807f80;
    constexpr uint32_t kTwo = 0x4000;  // in both formats
    // Adding 1 to the largest exponent carries into the sign.
    const uint32_t found =
        ((pair & kExponents) + (kExponents & ~(kExponents << 1))) >> 15 & 0x10001;
    return kCounts ? found * kTwo : pair & ~(found * 0xffff);
  }
};

template <bool kCareful, class C>
JAX_ATTN_DEVICE void add(typename C::Sums& sums, const Pairs& weights, StepVectors<C> vectors) {
  using Math = std::conditional_t<kCareful, Screened<typename C::Math, false>, typename C::Math>;
  Fragment<1, C::kDim>& elements = sums;
  WeightedSums<Math, 1, C::kDim> own = {elements};
  own.add(weights, vectors, 0, C::kDim);
  elements = own;
}

// For the whole warp. A bad vector spoils its element in every row, and a bad weight every element
// of its row. So one row and one element of the other tell.
template <class... Sums>
JAX_ATTN_DEVICE bool are_finite(Sums&... sums) {
  float nan = 0;
  const auto note = [&](float x, int r, int j) { nan = r == 0 || j == 0 ? fmaf(x, 0, nan) : nan; };
  (sums.for_each(note), ...);
  return __all_sync(kAllLanes, nan == 0);
}

// After the careful steps. Gives NaN to the rows that see a column that those have zeroed in part.
// `step_of(s)` has the bits of the pairs that count.
template <class C, class Steps, class... Sums>
JAX_ATTN_DEVICE void spoil_exposed(const Layout& layout, const Survey<C>& survey,
                                   const Visit& visit, Steps step_of, Sums&... sums) {
  WeightedSums<Screened<typename C::Math, true>, 1, C::kDim> counts;
#pragma unroll 1
  for (int s = 0; s < survey.steps; ++s) {
    const Step step = step_of(s);
    Pairs ones;
    ones.for_each([&](float& x, int r, int j) { x = step.attends(r, j); });
    // Only the vectors that are summed can leak. The others just give scores.
    StepVectors<C> first(layout, visit, step, 0), second(layout, visit, step, 1);
    if (C::kRole != Role::kForward) counts.add(ones, first, 0, C::kDim);
    if (C::kRole != Role::kQueryGradient && !C::kIsHalf) counts.add(ones, second, 0, C::kDim);
  }
  float totals[Pairs::kRows] = {};
  counts.for_each([&](float x, int r, int) { totals[r] += x; });
  unrolled<Pairs::kRows>([&](int r) { totals[r] = quad_sum(totals[r]); });
  (sums.for_each([&](float& x, int r, int) { x = totals[r] > 0 ? NAN : x; }), ...);
}

}  // namespace jax_attn::cuda::small
