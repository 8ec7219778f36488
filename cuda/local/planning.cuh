// From a block's number to its items.
//
// Three threads plan an item, one axis each, while the rest of the block waits. A small window has
// only two or three tiles of columns, so this has to be short: it is 32-bit, and the host has
// prepared its divisors.
#pragma once

#include "cuda/local/item.cuh"

namespace jax_attn::cuda {

template <class C>
JAX_ATTN_DEVICE Head find_head(const Pass& pass, uint32_t block) {
  const uint32_t number = block / pass.blocks_per_head;
  const uint32_t example = number / pass.results.heads, own = number % pass.results.heads;
  if (!C::kRowsAreKeys) return {number, example, own, own / pass.group};
  return {number, example, own * pass.group.value() + (C::kGeneral ? pass.round : 0), own};
}

// The group's query heads that have the round's dilation, or 0 if an earlier round took them.
JAX_ATTN_DEVICE int count_round_heads(const Pass& pass, const Head& head) {
  int count = 0;
#pragma unroll 1
  for (int other = -pass.round; other < static_cast<int>(pass.group.value()) - pass.round;
       ++other) {
    if (!is_in_round(pass, head, other)) continue;
    if (other < 0) return 0;
    ++count;
  }
  return count;
}

// As the host cuts rows, for those that depend on operands.
template <bool kAnySets>
JAX_ATTN_DEVICE void cut_rows(const SetAxis<kAnySets>& rows, const Head& head, Cut& cut,
                              Items& items) {
  const Pass& pass = rows.pass;
  if (rows.is_listed()) {
    const Range listed = rows.ranks(rows.present());
    cut.first = listed.begin;
    cut.length = listed.size();
  } else if (rows.is(SetKind::kWindow)) {
    cut.step = Divisor(pass.problem.dilation_of(query_head_number(pass, head), rows.a));
  }
  const uint32_t own_tiles = cut.count_tiles(pass.rows.shape.bits[rows.a]);
  uint32_t all_tiles = 1, later_tiles = 1;
  items.rows = 1;
  unrolled<kAxes>([&](int b) {
    const uint32_t tiles = __shfl_sync(kAllLanes, own_tiles, b);
    all_tiles *= tiles;
    if (b > rows.a) later_tiles *= tiles;
    items.rows *= __shfl_sync(kAllLanes, cut.length, b);
  });
  items.parts = Divisor(pass.splitting.parts(items.rows));
  items.count = all_tiles * items.parts.value();
  cut.tiles = Divisor(own_tiles);
  cut.later_tiles = Divisor(later_tiles);
}

// Those of the columns' `positions` that may share a segment with one of the present rows.
JAX_ATTN_DEVICE Range within_segments(Range positions, const SetAxis<true>& rows,
                                      const RowAxis& axis, const SetAxis<true>& columns) {
  const LocalAttention& p = rows.pass.problem;
  if (!p.data.segment_bounds || rows.a != kAxes - 1 || !is_in_sequence(rows.pass, columns.set)) {
    return positions;
  }
  const auto position = [&](int member) {
    return static_cast<int>(rows.origin() + rows.place(axis.run, member));
  };
  const Interval bounds =
      segments_between(p, rows.example, axis.anchor.key_origin, position(axis.present_begin),
                       position(axis.present_end - 1));
  const auto clamped = [&](int64_t x) {
    return static_cast<int32_t>(lesser(greater(x, positions.begin), positions.end));
  };
  return {clamped(bounds.begin), clamped(bounds.end)};
}

// The same for ranges of keys. These follow no order, so every row has a say.
template <class C>
JAX_ATTN_DEVICE Range within_ranges(Range positions, const SetAxis<true>& rows, const RowAxis& axis,
                                    const TokenSet& columns) {
  const LocalData& data = rows.pass.problem.data;
  const Range* ranges = C::kRowsAreKeys ? data.query_bounds : data.key_ranges;
  if (!ranges || rows.a != kAxes - 1 || !is_in_sequence(rows.pass, columns)) return positions;
  ranges += int64_t{rows.set.count} * rows.example;
  Range all = {positions.end, positions.begin};
#pragma unroll 4
  for (int member = axis.present_begin; member < axis.present_end; ++member) {
    const Range own = intersect(positions, ranges[rows.place(axis.run, member)]);
    if (own.begin < own.end) all = hull(all, own);
  }
  return all.begin < all.end ? all : Range{0, 0};
}

// Plans the rows of the axis's `tile`, and each set's columns along the same axis.
template <class C>
JAX_ATTN_DEVICE void plan_axis(const SetAxis<C::kAnySets>& rows, const Cut& cut, uint32_t tile,
                               Item& item) {
  const Pass& pass = rows.pass;
  const int a = rows.a;
  const Divisor& step = cut.step;
  const int start = tile % step + (tile / step << pass.rows.shape.bits[a]) * step.value();
  const int count = min(steps_before(cut.length, start, step), pass.rows.shape.size(a));

  RowAxis& axis = item.rows[a];
  axis.anchor = rows.anchor;
  int group = 0;
  if (rows.is_listed()) {
    const Run listed = rows.run({cut.first + start, cut.first + start + count});
    axis.run = listed;
    axis.present_begin = 0;
    axis.present_end = count;
  } else {
    const Range present = rows.present();
    const int first = advance(rows.origin(), start);
    axis.present_end = min(steps_before(present.end, first, step), count);
    axis.present_begin = min(steps_before(min(present.begin, present.end), first, step), count);
    // Ranks are counted from a present row, whose position cannot be negative.
    const uint32_t position = first + axis.present_begin * step.value();
    if (axis.present_begin < axis.present_end) group = position % step;
    axis.run = {position / step - axis.present_begin, static_cast<uint32_t>(start), step.value(),
                count};
  }
  const bool has_rows = axis.present_begin < axis.present_end;
  axis.group_size = steps_before(rows.anchor.extent, group, step);

#pragma unroll 1
  for (int l = 0; l < (C::kAnySets ? pass.column_set_count : 1); ++l) {
    const SetAxis<C::kAnySets> columns = {pass, pass.column_sets[l], rows.example, a, rows.anchor};
    const bool is_dilated = columns.is(SetKind::kWindow);
    const int column_group = is_dilated ? group : 0;
    const Divisor column_step = is_dilated ? step : Divisor();
    Range seen = {0, 0};
    if (has_rows) {
      const auto from = [&](int member) {
        return reach<C>(pass, rows.example, columns.set, a, axis, member);
      };
      Range positions = columns.present();
      if constexpr (C::kAnySets) {
        positions = within_segments(positions, rows, axis, columns);
        positions = within_ranges<C>(positions, rows, axis, columns.set);
      }
      seen = intersect(columns.ranks(positions, column_group, column_step),
                       {from(axis.present_begin).begin, from(axis.present_end - 1).end});
    }
    item.column_sets[l].runs[a] = columns.run(seen, column_group, column_step.value());
  }
}

// Called by the block's first warp. Parts vary fastest with `index`, then the last axis's tiles.
template <class C>
JAX_ATTN_DEVICE void plan_item(const Pass& pass, uint32_t block, uint32_t index, Item& item) {
  // The other lanes stay only for the shuffles, after which ptxas knows the warp to be together.
  const int a = min(lane(), kAxes - 1);
  const Head head = find_head<C>(pass, block);
  const SetAxis<C::kAnySets> rows = {pass, pass.rows, head.example, a,
                                     pass.problem.anchor(head.example, a)};
  Cut cut = pass.cuts[a];
  Items items = pass.items;
  int query_heads = C::kRowsAreKeys ? pass.group.value() : 1;
  if constexpr (C::kGeneral) {
    if (pass.rows_depend_on_operands) cut_rows(rows, head, cut, items);
    if (C::kRowsAreKeys && pass.has_rounds) query_heads = count_round_heads(pass, head);
    const auto& [dense_gradient, layout] = pass.dense_gradient;
    const bool waits = !C::kRowsAreKeys && !C::kIsHalf && dense_gradient &&
                       static_cast<int>(layout.sharer(head.example, head.query_head)) != pass.round;
    if (query_heads == 0 || waits) items.count = 0;
  }
  if (lane() >= kAxes) return;
  if (a == kAxes - 1) {
    item.head = head;
    if (C::kGeneral && !C::kRowsAreKeys) item.block = block;
    item.index = index;
    item.count = items.count;
    item.part = index % items.parts;
    item.parts = items.parts.value();
    item.row_count = items.rows;
    item.first_listed = cut.first;
    item.query_heads = query_heads;
  }
  if (C::kGeneral && index >= items.count) return;

#pragma unroll 1
  for (int l = 0; a < 2 && l < (C::kAnySets ? pass.column_set_count : 1); ++l) {
    item.column_sets[l].sources[a] = source(head, pass.column_sets[l], a);
  }
  plan_axis<C>(rows, cut, index / items.parts / cut.later_tiles % cut.tiles, item);
}

// Runs `body()` on the whole block for each of its items, which it finds in `item`.
template <class C, class Body>
JAX_ATTN_DEVICE void for_each_item(const Pass& pass, Item& item, Body body) {
  for (uint32_t index = blockIdx.x % pass.blocks_per_head;;) {
    if (threadIdx.x < kLanes) plan_item<C>(pass, blockIdx.x, index, item);
    __syncthreads();
    // Where the host has counted the items, it launches no block that has none.
    if (C::kGeneral && index >= item.count) return;
    body();
    index = item.index + pass.blocks_per_head.value();
    if (index >= item.count) return;
    __syncthreads();
  }
}

}  // namespace jax_attn::cuda
