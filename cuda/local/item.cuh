// A block's work item: one tile of rows of one head, and the columns that they see.
//
// It lies in shared memory, and so takes no registers while tiles multiply.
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

// Where a tile of columns starts, in each axis's run.
struct alignas(16) Corner {
  int members[kAxes];
  int head;  // how far its query head is past the block's first
};

struct RowAxis {
  Run run;
  int present_begin, present_end;  // the members that lie in the example's grid
  int group_size;
  Anchor anchor;
};

struct ColumnSet {
  Run runs[kAxes];
  Source sources[2];
};

// The example and heads that a block serves.
struct alignas(16) Head {
  uint32_t number;  // among the results' heads of all examples
  uint32_t example, query_head, kv_head;

  JAX_ATTN_DEVICE uint32_t of(const TokenSet& set) const {
    return set.are_queries ? query_head : kv_head;
  }
};

struct Item {
  Head head;
  RowAxis rows[kAxes];
  ColumnSet column_sets[kMaxColumnSets];
  uint32_t block;         // among the pass's, in the kernels that may sum a bias's gradient
  uint32_t index, count;  // among the head's items
  int part, parts;
  int row_count, first_listed;  // of the whole pass
  int query_heads;              // that it visits. Only keys, as rows, meet more than one
};

// The index of a head's entry for a token, in an array of `heads` over `set`'s tokens.
JAX_ATTN_DEVICE int64_t entry_of(const Head& head, const TokenSet& set, int token, int heads) {
  return (int64_t{head.example} * set.count + token) * heads + head.of(set);
}

// Among the query heads of all examples, for the one that is `offset` past the block's first.
JAX_ATTN_DEVICE uint32_t query_head_number(const Pass& pass, const Head& head, int offset = 0) {
  return head.example * static_cast<uint32_t>(pass.problem.heads) + head.query_head + offset;
}

// Whether that head has the dilation of the block's first.
JAX_ATTN_DEVICE bool is_in_round(const Pass& pass, const Head& head, int offset) {
  const uint32_t first = query_head_number(pass, head), other = first + offset;
  bool is_alike = true;
  unrolled<kAxes>([&](int a) {
    is_alike &= pass.problem.dilation_of(other, a) == pass.problem.dilation_of(first, a);
  });
  return is_alike;
}

JAX_ATTN_DEVICE Source source(const Head& head, const TokenSet& set, int which) {
  Source own = set.arrays[which].later_head(head.of(set));
  own.base += uint64_t{head.example} * static_cast<uint32_t>(set.count) * own.pitch;
  return own;
}

// The same vectors as `own`, which lie in `array`, in that array's tangent.
JAX_ATTN_DEVICE Source in_tangent(const Source& own, const Source& array, const void* tangent) {
  return {static_cast<const char*>(tangent) + (own.base - array.base), own.pitch, own.chunks};
}

// Segments, ranges and dense operands leave additional keys alone.
JAX_ATTN_DEVICE bool is_in_sequence(const Pass& pass, const TokenSet& column_set) {
  return column_set.kind != SetKind::kAdditional && pass.rows.kind != SetKind::kAdditional;
}

// How many of `start`, `start + step` and so on lie before `limit`, which is under 2^31 further.
JAX_ATTN_DEVICE int steps_before(int limit, int start, const Divisor& step) {
  return limit > start ? (limit - start - 1) / step + 1 : 0;
}

// Stops at the largest int. An anchor's fields may be anything, and `length` is not negative.
JAX_ATTN_DEVICE int advance(int position, int length) {
  return min(position, INT32_MAX - length) + length;
}

// One axis of a set of tokens. Without `kAnySets`, its kind is kWindow.
template <bool kAnySets>
struct SetAxis {
  const Pass& pass;
  const TokenSet& set;
  uint32_t example;
  int a;
  Anchor anchor;

  JAX_ATTN_DEVICE bool is(SetKind kind) const {
    return kAnySets ? set.kind == kind : kind == SetKind::kWindow;
  }
  JAX_ATTN_DEVICE bool is_listed() const { return a == kAxes - 1 && is(SetKind::kGlobal); }
  JAX_ATTN_DEVICE GlobalList list() const {
    return pass.workspace.global_list(pass.problem, example);
  }

  // The position in the whole grid at which the array starts.
  JAX_ATTN_DEVICE int origin() const {
    return is(SetKind::kAdditional) ? 0 : set.are_queries ? anchor.query_origin : anchor.key_origin;
  }

  // The positions of the array's tokens that are not beyond the example's edge.
  JAX_ATTN_DEVICE Range present() const {
    const Range stored = {origin(), advance(origin(), set.extents[a])};
    if (is(SetKind::kAdditional)) return stored;
    const int end = advance(anchor.key_origin, set.room[a]);
    return intersect(stored, {max(anchor.key_origin, 0), min(end, anchor.extent)});
  }

  // The ranks of `positions` among the listed tokens, or else in a dilation group.
  JAX_ATTN_DEVICE Range ranks(Range positions, int group = 0, const Divisor& step = {}) const {
    if (is_listed()) {
      const int64_t first = anchor.key_origin;
      return list().ranks({positions.begin - first, positions.end - first});
    }
    return {steps_before(positions.begin, group, step), steps_before(positions.end, group, step)};
  }

  // For `ranks` that are not negative.
  JAX_ATTN_DEVICE Run run(Range ranks, int group = 0, uint32_t step = 1) const {
    const uint32_t rank = ranks.begin,
                   first = is_listed() ? anchor.key_origin : group + step * rank;
    return {rank, first - origin(), step, ranks.size()};
  }

  // Where a member that exists lies in its array.
  JAX_ATTN_DEVICE uint32_t place(const Run& run, int member) const {
    return run.first + (is_listed() ? list().places()[run.rank + member] : run.step * member);
  }
};

// The ranks in a column set that a present row sees along one axis. Neither end decreases as
// `member` grows.
template <class C>
JAX_ATTN_DEVICE Range reach(const Pass& pass, uint32_t example, const TokenSet& column_set, int a,
                            const RowAxis& axis, int member) {
  const SetAxis<C::kAnySets> rows = {pass, pass.rows, example, a, axis.anchor};
  const SetAxis<C::kAnySets> columns = {pass, column_set, example, a, axis.anchor};
  if (columns.is(SetKind::kWindow)) {
    const int rank = axis.run.rank + member;
    return C::kRowsAreKeys ? pass.windows[a].queries(rank, axis.group_size)
                           : pass.windows[a].keys(rank, axis.group_size);
  }
  Range positions = {0, INT32_MAX};
  const AxisRule& rule = pass.problem.rules[a];
  if (rule.causal && !rows.is(SetKind::kAdditional) && !columns.is(SetKind::kAdditional)) {
    const int position = rows.origin() + rows.place(axis.run, member);
    positions = C::kRowsAreKeys ? queries_in_order(rule, position) : keys_in_order(rule, position);
  }
  return columns.ranks(positions);
}

}  // namespace jax_attn::cuda
