// A block's work item: one tile of rows of one head, and the columns that they see.
//
// Three threads plan it, one axis each, in 64-bit arithmetic that no operand can overflow. What
// they leave in shared memory is in range and 32-bit, and takes no registers while tiles multiply.
#pragma once

#include "cuda/local/pass.h"
#include "cuda/shared_tile.cuh"

namespace jax_attn::cuda {

// Tokens along one axis. Member i has rank `rank + i` in its dilation group or list, and lies at
// `first + step * i` in its array. For a listed token, `first` is added to its place instead.
struct alignas(16) Run {
  uint32_t rank, first, step;
  int count;
};

// Where a tile starts, in each axis's run.
struct alignas(16) Corner {
  int members[kAxes + 1];  // the last only rounds it up to one access
};

struct RowAxis {
  Run run;
  int present_begin, present_end;  // the members that lie in the example's grid
  int group_size;
  AxisFrame frame;
};

struct Leg {
  Run runs[kAxes];
  Source sources[2];
};

// The example and query head that a block serves.
struct Head {
  uint32_t number, example, head;
};

struct Item {
  Head head;
  RowAxis rows[kAxes];
  Leg legs[kMaxLegs];
  int64_t index, count;  // among the head's items
  int part, parts;
  int row_count, first_listed;  // of the whole pass
};

JAX_ATTN_DEVICE int64_t token_count(const TokenSet& set) {
  return int64_t{set.extents[0]} * set.extents[1] * set.extents[2];
}

// The index of a head's entry for the first token, in an array of `heads` over `set`'s tokens.
JAX_ATTN_DEVICE int64_t first_entry(const Pass& pass, const Head& head, const TokenSet& set,
                                    int64_t heads) {
  const uint32_t sharing = static_cast<uint32_t>(pass.problem.heads) / static_cast<uint32_t>(heads);
  return head.example * token_count(set) * heads + head.head / sharing;
}

JAX_ATTN_DEVICE Source source(const Pass& pass, const Head& head, const TokenSet& set, int which) {
  const LocalAttention& p = pass.problem;
  const int64_t heads = set.are_queries ? p.heads : p.kv_heads;
  const int64_t bytes = (which == 0 ? p.head_dim : p.value_dim) * element_bytes(p.element);
  return {static_cast<const char*>(set.arrays[which]) + first_entry(pass, head, set, heads) * bytes,
          static_cast<uint32_t>(heads * bytes), static_cast<int>(bytes / kChunkBytes)};
}

// One axis of a set of tokens. The general kernels alone meet layouts other than kWindow.
template <bool kGeneral>
struct SetAxis {
  const Pass& pass;
  const TokenSet& set;
  uint32_t example;
  int a;
  AxisFrame frame;

  JAX_ATTN_DEVICE bool is(Layout layout) const {
    return kGeneral ? set.layout == layout : layout == Layout::kWindow;
  }
  JAX_ATTN_DEVICE bool is_listed() const { return a == kAxes - 1 && is(Layout::kGlobal); }
  JAX_ATTN_DEVICE GlobalList list() const {
    return pass.scratch.global_list(pass.problem, example);
  }

  // The position in the whole grid at which the array starts.
  JAX_ATTN_DEVICE int64_t origin() const {
    return is(Layout::kAdditional) ? 0 : set.are_queries ? frame.query_origin : frame.key_origin;
  }

  // The positions of the array's tokens that are not beyond the example's edge.
  JAX_ATTN_DEVICE Interval present() const {
    const Interval stored = {origin(), origin() + set.extents[a]};
    return is(Layout::kAdditional) ? stored
                                   : intersect(stored, frame.present(pass.problem.keys[a]));
  }

  // The ranks of `positions` among the listed tokens, or else in a dilation group.
  JAX_ATTN_DEVICE Interval ranks(Interval positions, int64_t group = 0, int64_t step = 1) const {
    if (is_listed()) {
      return list().ranks({positions.begin - frame.key_origin, positions.end - frame.key_origin});
    }
    if (step == 1) return positions;
    return {ceil_div(positions.begin - group, step), ceil_div(positions.end - group, step)};
  }

  JAX_ATTN_DEVICE Run run(Interval ranks, int64_t group, int64_t step) const {
    const int64_t first = is_listed() ? frame.key_origin : group + step * ranks.begin;
    return {static_cast<uint32_t>(ranks.begin), static_cast<uint32_t>(first - origin()),
            static_cast<uint32_t>(step), static_cast<int>(ranks.size())};
  }

  // Where a member that exists lies in its array.
  JAX_ATTN_DEVICE uint32_t place(const Run& run, int member) const {
    return run.first + (is_listed() ? list().places()[run.rank + member] : run.step * member);
  }
};

// The ranks among a leg's columns that a present row sees along one axis. Neither end decreases as
// `member` grows.
template <bool kGeneral>
JAX_ATTN_DEVICE Interval reach(const Pass& pass, uint32_t example, const TokenSet& leg, int a,
                               const RowAxis& axis, int member) {
  const SetAxis<kGeneral> rows = {pass, pass.rows, example, a, axis.frame};
  const SetAxis<kGeneral> columns = {pass, leg, example, a, axis.frame};
  const AxisRule& rule = pass.problem.rules[a];
  if (columns.is(Layout::kWindow)) {
    const int32_t rank = axis.run.rank + member;
    return leg.are_queries ? query_ranks(rule, rank, axis.group_size)
                           : key_ranks(rule, rank, axis.group_size);
  }
  Interval positions = {0, INT32_MAX};
  if (rule.causal && !rows.is(Layout::kAdditional) && !columns.is(Layout::kAdditional)) {
    const int64_t position = rows.origin() + rows.place(axis.run, member);
    positions = leg.are_queries ? Interval{position, INT32_MAX} : Interval{0, position + 1};
  }
  return columns.ranks(positions);
}

// How the rows are cut into tiles along one axis.
struct Cut {
  int64_t first, length;  // of the list's ranks or the array's places
  int64_t step, tiles_per_group;

  template <bool kGeneral>
  JAX_ATTN_DEVICE static Cut of(const SetAxis<kGeneral>& rows, const Head& head) {
    Cut cut = {0, rows.set.extents[rows.a], 1, 0};
    if (rows.is_listed()) {
      const Interval listed = rows.ranks(rows.present());
      cut.first = listed.begin;
      cut.length = listed.size();
    } else if (rows.is(Layout::kWindow)) {
      cut.step = greater(rows.pass.problem.dilation[int64_t{head.number} * kAxes + rows.a], 1);
    }
    const int64_t longest = cut.step == 1 ? cut.length : ceil_div(cut.length, cut.step);
    cut.tiles_per_group =
        (longest + rows.set.shape.size(rows.a) - 1) >> rows.set.shape.bits[rows.a];
    return cut;
  }

  JAX_ATTN_DEVICE int64_t tiles() const { return lesser(step, length) * tiles_per_group; }
};

// Plans the rows of the axis's `tile`, and each leg's columns along the same axis.
template <bool kGeneral>
JAX_ATTN_DEVICE void plan_axis(const SetAxis<kGeneral>& rows, const Cut& cut, int64_t tile,
                               Item& item) {
  const Pass& pass = rows.pass;
  const int a = rows.a, size = pass.rows.shape.size(a);
  const int64_t start = tile / cut.tiles_per_group + tile % cut.tiles_per_group * size * cut.step;
  const int64_t count = greater(lesser(ceil_div(cut.length - start, cut.step), size), 0);

  const int64_t position = rows.origin() + start;
  const int64_t rank = rows.is_listed() ? cut.first + start : -ceil_div(-position, cut.step);
  const int64_t group = rows.is_listed() ? 0 : position - rank * cut.step;
  const Interval ranks = {rank, rank + count};
  const Interval present = intersect(ranks, rows.ranks(rows.present(), group, cut.step));

  RowAxis& axis = item.rows[a];
  axis.run = rows.run(ranks, group, cut.step);
  axis.present_begin = present.size() ? static_cast<int>(present.begin - rank) : 0;
  axis.present_end = axis.present_begin + static_cast<int>(present.size());
  axis.group_size = static_cast<int>(greater(ceil_div(rows.frame.extent - group, cut.step), 0));
  axis.frame = rows.frame;

  for (int l = 0; l < (kGeneral ? pass.leg_count : 1); ++l) {
    const SetAxis<kGeneral> columns = {pass, pass.legs[l], rows.example, a, rows.frame};
    const bool dilated = columns.is(Layout::kWindow);
    const int64_t leg_group = dilated ? group : 0, step = dilated ? cut.step : 1;
    Interval seen = {0, 0};
    if (present.size()) {
      const auto from = [&](int member) {
        return reach<kGeneral>(pass, rows.example, columns.set, a, axis, member);
      };
      seen = intersect({from(axis.present_begin).begin, from(axis.present_end - 1).end},
                       columns.ranks(columns.present(), leg_group, step));
    }
    item.legs[l].runs[a] = columns.run(seen, leg_group, step);
  }
}

// Called by threads 0 to 2. Parts vary fastest with `index`, then the last axis's tiles.
template <bool kGeneral>
JAX_ATTN_DEVICE void plan_item(const Pass& pass, int64_t index, Item& item) {
  constexpr unsigned kPlanners = (1 << kAxes) - 1;
  const int a = threadIdx.x;
  const uint32_t number = blockIdx.x / pass.blocks_per_head, heads = pass.problem.heads;
  const Head head = {number, number / heads, number % heads};
  const AxisFrame frame = pass.problem.frames[int64_t{head.example} * kAxes + a];
  const SetAxis<kGeneral> rows = {pass, pass.rows, head.example, a, frame};
  const Cut cut = Cut::of(rows, head);

  int64_t all_tiles = 1, later_tiles = 1;
  int row_count = 1;
  unrolled<kAxes>([&](int b) {
    const uint32_t tiles = __shfl_sync(kPlanners, static_cast<uint32_t>(cut.tiles()), b);
    all_tiles *= tiles;
    if (b > a) later_tiles *= tiles;
    row_count *= __shfl_sync(kPlanners, static_cast<int>(cut.length), b);
  });
  const int parts = pass.splitting.parts(row_count);
  if (a == kAxes - 1) {
    item.head = head;
    item.index = index;
    item.count = all_tiles * parts;
    item.part = static_cast<int>(index % parts);
    item.parts = parts;
    item.row_count = row_count;
    item.first_listed = static_cast<int>(cut.first);
  }
  if (index >= all_tiles * parts) return;

  plan_axis(rows, cut, index / (parts * later_tiles) % cut.tiles(), item);
  for (int l = 0; a < 2 && l < (kGeneral ? pass.leg_count : 1); ++l) {
    item.legs[l].sources[a] = source(pass, head, pass.legs[l], a);
  }
}

// Runs `body()` on the whole block for each of its items, which it finds in `item`.
template <bool kGeneral, class Body>
JAX_ATTN_DEVICE void for_each_item(const Pass& pass, Item& item, Body body) {
  for (int64_t index = blockIdx.x % pass.blocks_per_head;;) {
    if (threadIdx.x < kAxes) plan_item<kGeneral>(pass, index, item);
    __syncthreads();
    if (index >= item.count) return;
    body();
    index = item.index + pass.blocks_per_head;
    if (index >= item.count) return;
    __syncthreads();
  }
}

}  // namespace jax_attn::cuda
