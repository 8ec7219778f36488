// A lane's 4 x 4 of a cell, and the vectors along its sides. A quad spans the cell's columns.
#pragma once

#include "cuda/self_referential/plan.h"
#include "cuda/warp.cuh"

namespace jax_attn::cuda {

struct Four {
  float x[4];

  JAX_ATTN_DEVICE static Four load(const float* aligned) {
    const float4 v = *reinterpret_cast<const float4*>(aligned);
    return {{v.x, v.y, v.z, v.w}};
  }

  JAX_ATTN_DEVICE void store(float* aligned) const {
    *reinterpret_cast<float4*>(aligned) = {x[0], x[1], x[2], x[3]};
  }

  // Makes each element `element(i)`.
  template <class Element>
  JAX_ATTN_DEVICE static Four of(Element element) {
    return {{element(0), element(1), element(2), element(3)}};
  }

  // An index that is not a constant would move the array out of registers.
  JAX_ATTN_DEVICE float pick(int i) const {
    return i & 2 ? (i & 1 ? x[3] : x[2]) : (i & 1 ? x[1] : x[0]);
  }

  JAX_ATTN_DEVICE Four operator+(const Four& b) const {
    return of([&](int i) { return x[i] + b.x[i]; });
  }
  JAX_ATTN_DEVICE Four operator-(const Four& b) const {
    return of([&](int i) { return x[i] - b.x[i]; });
  }
  JAX_ATTN_DEVICE Four operator*(float b) const {
    return of([&](int i) { return x[i] * b; });
  }

  JAX_ATTN_DEVICE float dot(const Four& b) const {
    return x[0] * b.x[0] + x[1] * b.x[1] + x[2] * b.x[2] + x[3] * b.x[3];
  }
};

JAX_ATTN_DEVICE int first_row(int band) { return band * kBandRows + 4 * quad(); }
JAX_ATTN_DEVICE int first_column(int slab) { return slab * kSlabColumns + 4 * lane_in_quad(); }

struct Cell {
  Four rows[4];

  JAX_ATTN_DEVICE void add_outer(const Four& left, const Four& right) {
    unrolled<4>([&](int i) { rows[i] = rows[i] + right * left.x[i]; });
  }

  // sums += left times the cell
  JAX_ATTN_DEVICE void add_columns(const Four& left, Four& sums) const {
    unrolled<4>([&](int i) { sums = sums + rows[i] * left.x[i]; });
  }

  // The whole cell times `right`, of which lane l gets row l.
  JAX_ATTN_DEVICE float times(const Four& right) const {
    const Four sums = Four::of([&](int i) { return rows[i].dot(right); });
    // Each exchange gives away the rows that the other lane keeps.
    const auto halve = [](float low, float high, int bit) {
      const bool upper = lane() & bit;
      return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
    };
    const float even = halve(sums.x[0], sums.x[2], 2), odd = halve(sums.x[1], sums.x[3], 2);
    return halve(even, odd, 1);
  }
};

// Adds up over the lanes whose numbers differ in the bits from `kLowest` to below `kEnd`.
template <int kLowest = 1, int kEnd = kLanes>
JAX_ATTN_DEVICE float lane_sum(float x) {
#pragma unroll
  for (int bit = kLowest; bit < kEnd; bit *= 2) x += __shfl_xor_sync(kAllLanes, x, bit);
  return x;
}

// Finishes `add_columns`, for all the lanes that share those columns.
JAX_ATTN_DEVICE Four column_totals(const Four& sums) {
  return Four::of([&](int i) { return lane_sum<4>(sums.x[i]); });
}

}  // namespace jax_attn::cuda
