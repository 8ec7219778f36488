// A head's matrix or its cotangent. Every element stays with one thread, wherever it is kept, so
// nothing here needs a barrier.
#pragma once

#include "cuda/self_referential/sequence.cuh"

namespace jax_attn::cuda {

// `kHeld` bands of each warp's first slab are in registers.
template <class S, int kHeld>
class Matrix {
 public:
  // Its other cells are the sequence's from `first_cell` on.
  JAX_ATTN_DEVICE Matrix(const S& sequence, int64_t first_cell)
      : s_(sequence), first_cell_(static_cast<int>(first_cell)) {}

  // Each calls `body(cell, band)` down a slab.
  template <class Body>
  JAX_ATTN_DEVICE void read(int slab, Body body) {
    sweep<true, false>(slab, body);
  }
  template <class Body>
  JAX_ATTN_DEVICE void update(int slab, Body body) {
    sweep<true, true>(slab, body);
  }

  // A lane's columns of `vector` times the matrix, where `vector(row)` gives four of its elements.
  template <class Vector>
  JAX_ATTN_DEVICE Four times(int slab, Vector vector) {
    Four sums = {};
    read(slab,
         [&](const Cell& cell, int band) { cell.add_columns(vector(first_row(band)), sums); });
    return column_totals(sums);
  }

  // From an array of every head's matrix, or zeros if that is null. Padding is zero, and stays so.
  JAX_ATTN_DEVICE void load(const float* array) {
    s_.for_each_slab([&](int slab) {
      const OwnColumns own = s_.own_columns(slab);
      sweep<false, true>(slab, [&](Cell& cell, int band) {
        cell = {};
        if (array) for_each_element(cell, band, own, [&](float& x, int64_t at) { x = array[at]; });
      });
    });
  }

  JAX_ATTN_DEVICE void store(float* array, bool adds = false) {
    s_.for_each_slab([&](int slab) {
      const OwnColumns own = s_.own_columns(slab);
      if (!s_.stores(own.block)) return;
      read(slab, [&](Cell& cell, int band) {
        for_each_element(cell, band, own,
                         [&](float x, int64_t at) { array[at] = adds ? array[at] + x : x; });
      });
    });
  }

 private:
  template <class Body>
  JAX_ATTN_DEVICE void for_each_element(Cell& cell, int band, OwnColumns own, Body body) const {
    unrolled<4>([&](int i) {
      const int row = first_row(band) + i;
      const int64_t first = s_.matrix_offset() + row * s_.p.columns() + own.first;
      unrolled<4>([&](int j) {
        if (row < s_.dim() && j < own.count) body(cell.rows[i].x[j], first + j);
      });
    });
  }

  template <bool kReads, bool kWrites, class Body>
  JAX_ATTN_DEVICE void sweep(int slab, Body body) {
    const int bands = s_.bands(), held = min(kHeld, bands);
    const bool is_first = S::kBands != kAnyBands || slab < s_.plan.warps;
    if (is_first) {
      unrolled<kHeld>([&](int band) {
        if (band < bands) body(held_[band], band);
      });
    }
    const int first = first_cell_ + slab * bands - (is_first ? slab + 1 : s_.plan.warps) * held;
#pragma unroll 1
    for (int band = is_first ? held : 0; band < bands; ++band) {
      float* own = s_.cell(first + band) + 4 * lane();
      Cell cell;
      if (kReads) unrolled<4>([&](int i) { cell.rows[i] = Four::load(own + i * 4 * kLanes); });
      body(cell, band);
      if (kWrites) unrolled<4>([&](int i) { cell.rows[i].store(own + i * 4 * kLanes); });
    }
  }

  const S s_;
  const int first_cell_;
  Cell held_[kHeld > 0 ? kHeld : 1];
};

}  // namespace jax_attn::cuda
