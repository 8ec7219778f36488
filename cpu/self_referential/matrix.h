// One head's matrix, laid out for sweeps that read and write each element once.
#pragma once

#include <algorithm>

#include "cpu/scratch.h"
#include "cpu/simd/rows.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// A zeroed vector of floats. It has room for whole vectors to be read from any of its elements,
// and for whole bands of a matrix.
class Row {
 public:
  explicit Row(int64_t size) : size_(padded(size) + 2 * kWidth), data_(size_) { clear(); }

  operator float*() const { return data_.data(); }
  void clear() { std::fill_n(data_.data(), size_, 0.0f); }

 private:
  int64_t size_;
  Scratch data_;
};

// Stored as bands of kBand rows, and within a band one vector of each row at a time. A sweep keeps
// a band's coefficients in registers and walks through memory in order. Padding is zero.
template <int kBand>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns)
      : rows_(rows), columns_(columns), data_(size()), row_(columns) {}

  int64_t width() const { return padded(columns_); }

  void clear() { std::fill_n(data_.data(), size(), 0.0f); }

  void load(const float* from) {
    if (rows_ % kBand != 0) clear();
    for (int64_t r = 0; r < rows_; ++r) {
      load_row<Float32>(from, r * columns_, columns_, row_);
      for (int64_t c = 0; c < width(); c += kWidth) store(at(r, c), JAX_ATTN_ISA::load(row_ + c));
    }
  }

  void save(float* to, bool add = false) const {
    for (int64_t r = 0; r < rows_; ++r) {
      for (int64_t c = 0; c < width(); c += kWidth) store(row_ + c, JAX_ATTN_ISA::load(at(r, c)));
      add ? add_row(row_, columns_, to + r * columns_)
          : store_row<Float32>(row_, columns_, to, r * columns_);
    }
  }

  // Calls visit(first row, band) for each band. Successive sweeps run in opposite directions, so
  // each starts on what the one before left in the first-level cache.
  template <class Visit>
  JAX_ATTN_INLINE void sweep(Visit visit) {
    const int64_t bands = ceil_div(rows_, kBand);
    for (int64_t i = 0; i < bands; ++i) {
      const int64_t row = (upwards_ ? bands - 1 - i : i) * kBand;
      visit(row, reinterpret_cast<Floats*>(at(row, 0)));
    }
    upwards_ = !upwards_;
  }

  // The direction sets the order of sums, so it must not depend on what a thread ran before.
  void rewind() { upwards_ = false; }

 private:
  int64_t size() const { return round_up(rows_, kBand) * width(); }
  float* at(int64_t row, int64_t column) const {
    return data_.data() + row / kBand * kBand * width() + column * kBand + row % kBand * kWidth;
  }

  int64_t rows_, columns_;
  Scratch data_;
  Row row_;
  bool upwards_ = false;
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
