// av and avt, which differ only in whether rows are queries or keys.
#pragma once

#include "cuda/local/halves/slots.cuh"
#include "cuda/local/halves/units.cuh"
#include "cuda/local/results.cuh"

namespace jax_attn::cuda {

template <class C>
JAX_ATTN_DEVICE void sum_over_slots(const Pass& pass, Shared<C>& shared) {
  Work<C>& work = shared.work;
  const Rows<C> rows(pass, work);
  const ItemSlots<C> slots(pass, work.item, rows);
  typename C::Sums sums;
  Units<C> units;
  bool isolates = false;

  const auto visit = [&](const TokenSet&, Stage<C>& stage, TileMask<C> mask) {
    if (mask.is_empty()) return;
    auto weights = stage.slots.weights.load();
    replace_hidden(mask, weights, 0);
    units.convert(weights, sums);
    sums.add(weights, stage.tiles[0], 0, pass.problem.head_dim);
  };
  do {
    sums = {};
    units = {};
    walk(pass, shared, rows, isolates, visit, slots);
  } while (walks_again(are_finite<C>(sums), isolates, work));

  units.restore(sums);
  const Results<C> results(pass, work, isolates);
  unrolled<C::Pairs::kRows>([&](int r) {
    results.store(results.target(r), r, 0, sums, results.spoil(r, pass.problem.score.scale));
  });
}

}  // namespace jax_attn::cuda
