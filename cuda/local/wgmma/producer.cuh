// The warpgroup that plans items, gathers their tokens and finds their masks. Each of its threads
// looks after one row.
#pragma once

#include "cuda/local/columns.cuh"
#include "cuda/local/isolation.cuh"
#include "cuda/local/wgmma/pipeline.cuh"
#include "cuda/ptx_wgmma.cuh"

namespace jax_attn::cuda::wgmma {

template <class C>
class Producer {
 public:
  JAX_ATTN_DEVICE explicit Producer(Pipeline<C>& pipeline)
      : schedule_(pipeline.schedule), at_(pipeline), meet_(pipeline.producers) {}

  // Votes and shuffles of what every lane knows show ptxas that the warp stays together.
  JAX_ATTN_DEVICE void run(const Pass& pass) {
    for (;;) {
      Task<C>& task = at_.tasks.acquire();
      if (__any_sync(kAllLanes, warp() == 0)) schedule_.assign(ptx::anew(pass), task);
      meet_();
      if (__any_sync(kAllLanes, walks(task.order))) {
        walk(ptx::anew(pass), task);
        continue;
      }
      const bool stops = __any_sync(kAllLanes, task.order == Order::kStop);
      publish_task([](RowTiles<C>&) {});
      if (stops) return wait_for_copies();
    }
  }

 private:
  template <class Fetch>
  JAX_ATTN_DEVICE void publish_task(Fetch fetch_rows) {
    auto rows = at_.rows();
    at_.tasks.publish();
    fetch_rows(rows.acquire());
    rows.publish();
  }

  JAX_ATTN_DEVICE void walk(const Pass& pass, Task<C>& task) {
    Work<C>& work = task.work;
    const Rows<C> rows(pass, work);
    work.is_exposed[C::own_row()] = false;
    publish_task([&](RowTiles<C>& tiles) { rows.fetch(tiles); });

    const int sets = !C::kGeneral ? 1 : has_real_rows(work) ? pass.column_set_count : 0;
#pragma unroll 1
    for (int l = 0; l < sets; ++l) {
      find_visible_box(pass, l, rows, work);
      const TileSpan<C> span(pass, work.item, l);
      Corner corner = span.first_corner();
      uint32_t left = __shfl_sync(kAllLanes, span.count, 0);
      if constexpr (C::kGeneral) {
        if (has_mask<C>(pass, l)) {
          meet_();
          Route<C>(pass, work, l, at_.pipeline.stops).start(left, span);
          meet_();
          if (!advance(pass, work, l, left, corner)) left = 0;
          meet_();
        }
      }
      // Each column is found a tile early, so that its masks have come from memory.
      Column<C> column(pass, work.item, l, corner);
#pragma unroll 1
      for (; left > 0; --left) {
        const Columns<C> columns(pass, work.item, l, corner, column);
        const TileMask<C> mask = window_mask(work.visible, pass.column_sets[l].shape, corner);
        if (!advance(pass, work, l, left - 1, corner)) left = 1;
        column = {pass, work.item, l, corner};
        produce(pass, task, rows, l, columns, mask);
      }
    }
    Stage<C>& stage = at_.stages.acquire();
    if (C::kGeneral) meet_();  // the last tile may have been skipped, after a look at its sights
    note(Sight::kEnd, stage);
    at_.stages.publish();
  }

  // Moves `corner` to the tile at which at most so many are `left`, unless a mask shows no more.
  JAX_ATTN_DEVICE bool advance(const Pass& pass, const Work<C>& work, int l, uint32_t left,
                               Corner& corner) {
    if constexpr (C::kGeneral) {
      if (has_mask<C>(pass, l))
        return Route<C>(pass, work, l, at_.pipeline.stops).take(left, corner);
    }
    corner = next_tile<C>(pass, work.item, l, corner);
    return true;
  }

  JAX_ATTN_DEVICE bool has_real_rows(const Work<C>& work) {
    meet_();
    uint32_t is_any_real = false;
    unrolled<C::kRows / kLanes>([&](int i) { is_any_real |= work.is_real[kLanes * i + lane()]; });
    return __any_sync(kAllLanes, is_any_real);
  }

  // A tile that no row sees is never fetched, and the next one takes its stage.
  JAX_ATTN_DEVICE void produce(const Pass& pass, Task<C>& task, const Rows<C>& rows, int l,
                               const Columns<C>& columns, TileMask<C> mask) {
    Work<C>& work = task.work;
    Stage<C>& stage = at_.stages.acquire();
    if constexpr (C::kGeneral) {
      columns.note_traits(rows, stage);
      meet_();
      apply_masks(pass, work, rows, l, stage, mask);
    }
    stage.masks[C::own_row()] = mask.bits;
    note(sight(mask, rows), stage);
    if constexpr (C::kGeneral) {
      meet_();
      if (__all_sync(kAllLanes, stage.sights[lane() % C::kWarps] == Sight::kNone)) return;
    }

    columns.fetch(stage);
    if constexpr (C::kIsForward) {
      at_.stages.publish();
      columns.template fetch_arrays<1, 1>(&at_.values.acquire());
      if (task.isolates()) isolate(stage, *at_.values, work);
      at_.values.publish();
    } else {
      if (task.isolates()) isolate(stage, stage.tiles[1], work);
      at_.stages.publish();
    }
  }

  // For the consumers' warp that has this lane's row. Rows that are not real are discarded later,
  // so they do not make a tile partial.
  JAX_ATTN_DEVICE static Sight sight(TileMask<C> mask, const Rows<C>& rows) {
    const auto holds_for_any = [](bool holds) {
      return (__ballot_sync(kAllLanes, holds) >> (lane() & C::kWarpRows) & 0xffff) != 0;
    };
    const bool is_hidden = holds_for_any(mask.bits != mask.kFull && rows.is_real());
    const bool is_seen = !C::kGeneral || holds_for_any(mask.bits != 0);
    return !is_seen ? Sight::kNone : is_hidden ? Sight::kPart : Sight::kWhole;
  }

  JAX_ATTN_DEVICE static void note(Sight sight, Stage<C>& stage) {
    if (lane() % C::kWarpRows == 0) stage.sights[C::own_row() / C::kWarpRows] = sight;
  }

  template <class Tile>
  JAX_ATTN_DEVICE void isolate(Stage<C>& stage, Tile& second, Work<C>& work) {
    wait_for_copies();
    meet_();
    screen(stage, second);
    ptx::wgmma::fence_shared();
    meet_();
    expose(stage, {stage.masks[C::own_row()]}, work);
  }

  Schedule& schedule_;
  Cursors<C> at_;
  Meeting meet_;
};

}  // namespace jax_attn::cuda::wgmma
