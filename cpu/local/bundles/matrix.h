// Matrices whose elements are vectors, so that each lane is a matrix of its own.
#pragma once

#include "cpu/scratch.h"
#include "cpu/simd/vector.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

struct LaneMatrix {
  Floats* data;
  int64_t rows, columns, row_stride, column_stride;

  Floats& operator()(int64_t r, int64_t c) const {
    return data[r * row_stride + c * column_stride];
  }
  LaneMatrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

class OwnedLaneMatrix : public LaneMatrix {
 public:
  // A row has room to be transposed into. An odd stride keeps a column in different cache sets.
  OwnedLaneMatrix(int64_t height, int64_t width)
      : LaneMatrix{nullptr, height, width, padded(width) + 1, 1} {
    data = reinterpret_cast<Floats*>(scratch_.reserve(rows * row_stride * kWidth));
  }

 private:
  Scratch scratch_;
};

template <int kRows, int kColumns>
JAX_ATTN_INLINE void multiply_block(LaneMatrix a, LaneMatrix b, LaneMatrix to, bool adds,
                                    int64_t row, int64_t column) {
  Floats sums[kRows][kColumns] = {};
  const Floats *left = &a(row, 0), *right = &b(0, column);
  for (int64_t k = 0; k < a.columns; ++k, left += a.column_stride, right += b.row_stride) {
    Floats factors[kColumns];
    JAX_ATTN_UNROLL
    for (int c = 0; c < kColumns; ++c) factors[c] = right[c * b.column_stride];
    JAX_ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JAX_ATTN_UNROLL
      for (int c = 0; c < kColumns; ++c) sums[r][c] += left[r * a.row_stride] * factors[c];
    }
  }
  JAX_ATTN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    JAX_ATTN_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      Floats& sum = to(row + r, column + c);
      sum = adds ? sum + sums[r][c] : sums[r][c];
    }
  }
}

// to = a b, or += if it adds. Three quarters of the registers hold sums.
template <int kRows = kRegisters * 3 / 16>
__attribute__((noinline)) void multiply(LaneMatrix a, LaneMatrix b, LaneMatrix to,
                                        bool adds = false, int64_t row = 0) {
  constexpr int kColumns = 4;
  for (; row + kRows <= a.rows; row += kRows) {
    int64_t c = 0;
    for (; c + kColumns <= b.columns; c += kColumns)
      multiply_block<kRows, kColumns>(a, b, to, adds, row, c);
    for (; c < b.columns; ++c) multiply_block<kRows, 1>(a, b, to, adds, row, c);
  }
  if constexpr (kRows > 1) multiply<kRows / 2>(a, b, to, adds, row);
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
