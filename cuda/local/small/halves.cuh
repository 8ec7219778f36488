// The halves of an attention. Here a *slot* is a query's, as in common/products.h.
//
// qk and av keep all the slots of a block's rows in shared memory, as they lie in the array, and so
// move each query's in one run. Pairs find theirs there as they would a bias. The keys of avt share
// their queries with other blocks, so its lanes read each pair's weight where it lies.
#pragma once

#include "cuda/local/halves/units.cuh"
#include "cuda/local/small/bias.cuh"
#include "cuda/local/small/isolation.cuh"
#include "cuda/local/small/results.cuh"

namespace jax_attn::cuda::small {

// Calls `move(its copy, the slot, whether its row exists)` for each slot of the warp's rows. The
// copies lie at `offset`.
template <class C, class Float, class Move>
JAX_ATTN_DEVICE void for_each_slot(const Slots& slots, const Survey<C>& survey, const Visit& visit,
                                   uint32_t offset, Float* array, Move move) {
  int indices[kWarpRows];
  unrolled<kWarpRows>([&](int i) { indices[i] = __shfl_sync(kAllLanes, survey.own_index, i); });
#pragma unroll 1
  for (uint32_t slot = threadIdx.x % kLanes; slot < slots.count; slot += kLanes) {
    float* copies = shared_at<float>(offset) + first_row() * slots.count + slot;
    Float* own = ptx::opaque_global(array + uint64_t{visit.first_row} * slots.count + slot);
    unrolled<kWarpRows>([&](int i) {
      move(copies[i * slots.count], own + indices[i] * slots.count, indices[i] != kNoToken);
    });
  }
}

template <class C>
JAX_ATTN_DEVICE void fetch_weights(const Call& call, const Survey<C>& survey, const Visit& visit) {
  const Slots& slots = call.pass.slots;
  for_each_slot(slots, survey, visit, visit.stage + call.layout.weights_at, slots.weights,
                [](float& copy, const float* slot, bool exists) {
                  start_copy<uint32_t>(&copy, slot, exists);
                });
}

// Once for a block. Every visit writes the same scores, and the others keep this.
JAX_ATTN_DEVICE void fill_scores(const Call& call) {
  const Slots& slots = call.pass.slots;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < kRows * slots.count; i += kThreads)
    shared_at<float>(call.layout.scores_at)[i] = slots.fill;
}

template <class C>
JAX_ATTN_DEVICE void score_slots(const Call& call, const Survey<C>& survey, const Visit& visit) {
  const Slots& slots = call.pass.slots;
  const uint32_t scores = call.layout.scores_at;
  const float scale = call.pass.problem.score.scale;
  const RowVectors<C> queries(visit, 0);
#pragma unroll 1
  for (int s = 0; s < survey.steps; ++s) {
    const Step step = survey.step(s);
    Pairs dots = queries.dot({call.layout, visit, step, 0});
    for_each_entry<sizeof(float)>(
        survey, s, step, [&](int) { return scores; },
        [&](float& score, int r, int j) { score = __fmul_rn(dots(r, j), scale); });
  }
  __syncwarp();
  for_each_slot(slots, survey, visit, scores, slots.scores,
                [](float score, float* slot, bool exists) { ptx::move_if(exists, slot, &score); });
}

// 0 for the pairs that do not attend.
template <class C>
JAX_ATTN_DEVICE Pairs weights_of(const Call& call, const Survey<C>& survey, const Visit& visit,
                                 int s, Step step) {
  Pairs weights;
  if constexpr (C::kRowsAreKeys) {
    const Slots& slots = call.pass.slots;
    const float* first =
        ptx::opaque_global(slots.weights + uint64_t{visit.first_column} * slots.count);
    const ColumnWords labels = survey.column_labels(s);
    weights.for_each([&](float& weight, int r, int j) {
      ptx::move_if(step.attends(r, j), &weight, first + (survey.labels[r] + labels[j]));
    });
  } else {
    for_each_entry<sizeof(float)>(
        survey, s, step, [&](int) { return visit.stage + call.layout.weights_at; },
        [&](float weight, int r, int j) { weights(r, j) = weight; });
  }
  return weights;
}

template <bool kCareful, class C>
JAX_ATTN_DEVICE typename C::Sums weighted_sums(const Call& call, const Survey<C>& survey,
                                               const Visit& visit) {
  // avt waits for memory once for so many steps. Those of a window of 7 x 7 take one wait.
  constexpr int kBatch = C::kRowsAreKeys && !kCareful ? 7 : 1;
  typename C::Sums sums;
  Units<C> units;
#pragma unroll 1
  for (int first = 0; first < survey.steps; first += kBatch) {
    Pairs weights[kBatch];
    const auto for_each_step = [&](auto body) {
      unrolled<kBatch>([&](int i) {
        if (i == 0 || first + i < survey.steps) body(first + i, survey.step(first + i), weights[i]);
      });
    };
    for_each_step(
        [&](int s, Step step, Pairs& own) { own = weights_of(call, survey, visit, s, step); });
    for_each_step([&](int, Step step, Pairs& own) {
      units.convert(own, sums);
      add<kCareful>(sums, own, StepVectors<C>(call.layout, visit, step, 0));
    });
  }
  units.restore(sums);
  return sums;
}

// av and avt.
template <class C>
JAX_ATTN_DEVICE void sum_over_slots(const Call& call, const Survey<C>& survey, const Visit& visit) {
  const Pass& pass = call.pass;
  typename C::Sums sums = weighted_sums<false>(call, survey, visit);
  if (!are_finite(sums)) {
    sums = weighted_sums<true>(call, survey, visit);
    spoil_exposed(call.layout, survey, visit, [&](int s) { return survey.step(s); }, sums);
  }
  sums.for_each([&](float& x, int, int) { x *= pass.problem.score.scale; });
  store(pass.results.arrays[0], pass.problem.head_dim, survey, visit, sums);
}

}  // namespace jax_attn::cuda::small
