// qk. Each slot is written once: by the walk if its key lies in the row's box of columns, and
// otherwise after it.
#pragma once

#include "cuda/local/features.cuh"
#include "cuda/local/halves/slots.cuh"

namespace jax_attn::cuda {

// The tensor cores' own additions truncate. Scores are float32, and after a long vector of 16-bit
// elements they would show it.
template <class Math>
struct SummedOutside : Math {
  template <bool kTransposed>
  JAX_ATTN_DEVICE static void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    float sum[4] = {};
    Math::template mma<kTransposed>(sum, a, b0, b1);
    unrolled<4>([&](int i) { c[i] += sum[i]; });
  }
};

// Fills the slots that an edge or causality leaves without a key, and all those of a row that is
// not real. Most warps have none.
template <class C>
JAX_ATTN_DEVICE void fill_unvisited(const Pass& pass, const Work<C>& work, const Rows<C>& rows) {
  const Slots& slots = pass.slots;
  const float fill = slots.fill;
  const int token = work.tokens[C::own_row()];
  int begins[kAxes] = {};
  uint32_t sizes[kAxes] = {};
  if (rows.is_real()) {
    unrolled<kAxes>([&](int a) {
      const Range members = work.visible.members[a][C::own_row()];
      begins[a] = slot_of_run<C>(pass, work.item, a) + members.begin;
      sizes[a] = members.size();
    });
  }
  const bool has_any = token != kNoToken && sizes[0] * sizes[1] * sizes[2] < slots.count;

  for (unsigned left = __ballot_sync(kAllLanes, C::is_keeper() && has_any); left != 0;
       left &= left - 1) {
    const auto of_row = [&](auto x) { return __shfl_sync(kAllLanes, x, __ffs(left) - 1); };
    float* scores = slots.scores + start_of_slots(pass, work.item, pass.rows, of_row(token));
    uint32_t begin[kAxes], size[kAxes];
    unrolled<kAxes>([&](int a) {
      begin[a] = of_row(begins[a]);
      size[a] = of_row(sizes[a]);
    });
#pragma unroll 1
    for (uint32_t slot = lane(); slot < slots.count; slot += kLanes) {
      bool is_visited = true;
      uint32_t rest = slot;
      unrolled<kAxes>([&](int a) {
        is_visited &= (a == kLastAxis ? rest : rest / slots.strides[a]) - begin[a] < size[a];
        rest = rest % slots.strides[a];
      });
      ptx::move_if(!is_visited, scores + slot, &fill);
    }
  }
}

template <class C>
JAX_ATTN_DEVICE void score_slots(const Pass& pass, Shared<C>& shared) {
  using Math = std::conditional_t<C::Math::kBytes == 2 && (C::kDim > 64),
                                  SummedOutside<typename C::Math>, typename C::Math>;
  Work<C>& work = shared.work;
  const Rows<C> queries(pass, work);
  queries.fetch(shared.rows);
  const ItemSlots<C> slots(pass, work.item, queries);

  const auto visit = [&](const TokenSet&, Stage<C>& stage, TileMask<C> mask) {
    // What a mask hides within the window still has to be filled.
    if (TileMask<C>{stage.masks[C::own_row()]}.is_empty()) return;
    auto scores =
        dot_products<Math, C::kBands, false>(shared.rows.tiles[0], C::first_row(), stage.tiles[0]);
    multiply(scores, pass.problem.score.scale);
    replace_hidden(mask, scores, pass.slots.fill);
    shared.scores.store(scores);
    __syncwarp();
    slots.for_each(stage, shared.scores, [](float score, float* slot, bool exists) {
      ptx::move_if(exists, slot, &score);
    });
  };
  walk(pass, shared, queries, false, visit, slots);
  if (work.item.part == 0) fill_unvisited(pass, work, queries);
}

}  // namespace jax_attn::cuda
