// The one register-blocked matrix product that the tiled attention kernels are made of.
#pragma once

#include <algorithm>

#include "cpu/simd/arithmetic.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// Computes sum over k < depth of left[r, k] * right[k * stride + c] for a block of rows r and
// columns c, and passes each vector of sums to emit(r, c, sums).
//
// The left factor is only ever broadcast, so it can be read in place, from any rows and in either
// orientation: left(first row) gives a function of (row within the block, k).
template <class Arithmetic, int kRows, int kVectors, class Left, class Emit>
JAX_ATTN_INLINE void product_block(int64_t row, int64_t column, int64_t depth, const Left& left,
                                   const float* right, int64_t stride, const Emit& emit) {
  const auto block = left(row);  // it may call a function, so it comes before the sums
  Floats sums[kRows][kVectors] = {};
  right += column;
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, right += stride) {
    Floats factors[kVectors];
    JAX_ATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) factors[v] = load(right + v * kWidth);
    JAX_ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats word = Arithmetic::broadcast(block(r, k));
      JAX_ATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Arithmetic::multiply_add(word, factors[v], sums[r][v]);
      }
    }
  }
  JAX_ATTN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    JAX_ATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) emit(row + r, column + v * kWidth, sums[r][v]);
  }
}

// Covers rows from `row` on with blocks of kRows, then with smaller ones.
template <class Arithmetic, int kRows, int kVectors, class... Operands>
JAX_ATTN_INLINE void product_strip(int64_t row, int64_t rows, const Operands&... operands) {
  for (; row + kRows <= rows; row += kRows) {
    product_block<Arithmetic, kRows, kVectors>(row, operands...);
  }
  if constexpr (kRows > 1) {
    product_strip<Arithmetic,
                  (kRows > 8   ? 8
                   : kRows > 4 ? 4
                               : kRows / 2),
                  kVectors>(row, rows, operands...);
  }
}

// `right` is a [depth, columns] matrix whose rows are `stride` apart, and `columns` a multiple of
// kWidth.
template <class Arithmetic, int kVectors = kRegisters / 8, int kMostRows = 8, class Left,
          class Emit>
JAX_ATTN_INLINE void product(int64_t rows, int64_t columns, int64_t depth, const Left& left,
                             const float* right, int64_t stride, const Emit& emit,
                             int64_t column = 0) {
  // Three quarters of the registers hold sums. More than 8 addresses of rows would spill.
  constexpr int kRows = std::min(kMostRows, kRegisters * 3 / 4 / kVectors);
  for (; column + kVectors * kWidth <= columns; column += kVectors * kWidth) {
    product_strip<Arithmetic, kRows, kVectors>(0, rows, column, depth, left, right, stride, emit);
  }
  if constexpr (kVectors > 1)
    product<Arithmetic, kVectors / 2, kMostRows>(rows, columns, depth, left, right, stride, emit,
                                                 column);
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
