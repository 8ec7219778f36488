// The order of an item's column tiles.
#pragma once

#include "cuda/local/item.cuh"

namespace jax_attn::cuda {

// The tiles of column set `l` that fall to an item's part. They are counted from the corner of the
// rows' halo, for one query head after another.
template <class C>
class TileSpan {
 public:
  uint32_t count;

  JAX_ATTN_DEVICE TileSpan(const Pass& pass, const Item& item, int l)
      : runs_(item.column_sets[l].runs), shape_(pass.column_sets[l].shape) {
    count = tiles(0) * tiles(1) * tiles(2) * (C::kRowsAreKeys ? item.query_heads : 1);
    if (item.parts > 1) {
      const uint32_t share = (count + item.parts - 1) / item.parts;
      first_ = min(share * item.part, count);
      count = min(count - first_, share);
    }
  }

  JAX_ATTN_DEVICE Corner first_corner() const {
    Corner corner = {};
    uint32_t rest = first_;
    if (rest == 0 || count == 0) return corner;
    unrolled<kAxes>([&](int i) {
      const int a = kAxes - 1 - i;
      corner.members[a] = rest % tiles(a) << shape_.bits[a];
      rest /= tiles(a);
    });
    corner.head = rest;
    return corner;
  }

 private:
  JAX_ATTN_DEVICE uint32_t tiles(int a) const {
    return (runs_[a].count + shape_.size(a) - 1) >> shape_.bits[a];
  }

  const Run (&runs_)[kAxes];
  const TileShape& shape_;
  uint32_t first_ = 0;
};

template <class C>
JAX_ATTN_DEVICE Corner next_tile(const Pass& pass, const Item& item, int l, Corner corner) {
  const ColumnSet& column_set = item.column_sets[l];
  const TileShape& shape = pass.column_sets[l].shape;
  bool carries = true;
  unrolled<kAxes>([&](int i) {
    const int a = kAxes - 1 - i, member = corner.members[a] + (carries ? shape.size(a) : 0);
    carries = member >= column_set.runs[a].count;
    corner.members[a] = carries ? 0 : member;
  });
  if (!C::kRowsAreKeys) return corner;
  corner.head += carries;
  if (C::kGeneral && pass.has_rounds && carries) {
    const int end = pass.group.value() - pass.round;
    while (corner.head < end && !is_in_round(pass, item.head, corner.head)) ++corner.head;
  }
  return corner;
}

}  // namespace jax_attn::cuda
