// How an mma.sync kernel walks an item's column tiles. It copies each while the one before it is in
// use.
#pragma once

#include "cuda/local/columns.cuh"
#include "cuda/local/isolation.cuh"

namespace jax_attn::cuda {

// For a kernel that needs nothing of a tile but its columns.
struct NothingMore {
  template <class C>
  JAX_ATTN_DEVICE void fetch(const Corner&, TileMask<C>, Stage<C>&) const {}
};

// Gives the corner of the tile at which at most so many are `left`, if there is one, and notes
// where the next one starts. A barrier goes between two calls.
template <class C>
JAX_ATTN_DEVICE bool take_tile(const Pass& pass, Shared<C>& shared, int l, unsigned left,
                               Corner& corner) {
  if constexpr (C::kAnySets) {
    if (has_mask<C>(pass, l))
      return Route<C>(pass, shared.work, l, shared.stops).take(left, corner);
  }
  corner = shared.corners[left % 2];
  const Corner next = next_tile<C>(pass, shared.work.item, l, corner);
  if (threadIdx.x == 0) shared.corners[(left - 1) % 2] = next;
  return true;
}

template <class C, class More>
JAX_ATTN_DEVICE void fetch_tile(const Pass& pass, const Work<C>& work, const Rows<C>& rows, int l,
                                const Corner& corner, const More& more, Stage<C>& stage) {
  const Columns<C> columns(pass, work.item, l, corner, {pass, work.item, l, corner});
  const TileMask<C> mask = window_mask(work.visible, pass.column_sets[l].shape, corner);
  if constexpr (C::kGeneral) columns.note_traits(rows, stage);
  columns.fetch(stage);
  more.fetch(corner, mask, stage);
  if (C::is_keeper()) stage.masks[C::own_row()] = mask.bits;
}

// Calls `visit(columns, stage, mask)` on the whole block for each tile of each column set. The
// rows' vectors have arrived by then, and so has what `more` fetches for the tile.
template <class C, class Visit, class More = NothingMore>
JAX_ATTN_DEVICE void walk(const Pass& pass, Shared<C>& shared, const Rows<C>& rows, bool isolates,
                          Visit visit, const More& more = {}) {
  Work<C>& work = shared.work;
  const bool overlaps = pass.stages == 2;
  if (C::kGeneral && !__syncthreads_or(C::is_keeper() && rows.is_real())) return wait_for_copies();

#pragma unroll 1
  for (int l = 0; l < (C::kAnySets ? pass.column_set_count : 1); ++l) {
    if (C::is_keeper()) find_visible_box(pass, l, rows, work);
    const TileSpan<C> span(pass, work.item, l);
    unsigned left = span.count;
    if (threadIdx.x == 0) shared.corners[left % 2] = span.first_corner();
    if constexpr (C::kAnySets) {
      if (has_mask<C>(pass, l)) {
        __syncthreads();  // others may still be reading where the last walk ended
        Route<C>(pass, work, l, shared.stops).start(left, span);
      }
    }
    int fetched = -1;  // the stage that is on its way

#pragma unroll 1
    do {
      const int ready = fetched;
      if (ready >= 0) wait_for_copies();
      // One barrier publishes the tile that is ready and retires the one before it.
      __syncthreads();

      fetched = -1;
      if (left > 0 && (overlaps || ready < 0)) {
        Corner corner;
        if (take_tile(pass, shared, l, left--, corner)) {
          fetched = ready == 0;
          fetch_tile(pass, work, rows, l, corner, more, shared.stages[fetched]);
        } else {
          left = 0;
        }
      }
      if (ready >= 0) {
        Stage<C>& stage = shared.stages[ready];
        TileMask<C> mask = {stage.masks[C::own_row()]};
        if constexpr (C::kGeneral) apply_masks(pass, work, rows, l, stage, mask);
        if (isolates) expose(stage, mask, work);
        visit(pass.column_sets[l], stage, mask);
      }
      if (isolates && fetched >= 0) {
        wait_for_copies();
        __syncthreads();
        screen(shared.stages[fetched], shared.stages[fetched].tiles[C::kStageArrays > 1],
               C::kIsTangent && pass.tangents.column_sets[l][1]);
      }
    } while (left > 0 || fetched >= 0);
  }
  // With no tile at all, the rows are still on their way.
  wait_for_copies();
}

// After a walk, on the whole block. Tells whether to walk again, which then `isolates`.
template <class C>
JAX_ATTN_DEVICE bool walks_again(bool are_finite, bool& isolates, Work<C>& work) {
  // The vote shows ptxas that the walk is still uniform, which saves registers in its loop.
  if (!__any_sync(kAllLanes, __syncthreads_or(!are_finite)) || isolates) return false;
  if (C::is_keeper()) work.is_exposed[C::own_row()] = false;
  return isolates = true;
}

}  // namespace jax_attn::cuda
