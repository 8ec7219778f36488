// The sums of a tangent kernel. A pair's *change* is its weight times its logit's tangent, less the
// row's *center*, which is nearly always 0.
#pragma once

#include "cuda/local/results.cuh"
#include "cuda/local/softmax.cuh"

namespace jax_attn::cuda {

template <class C>
class TangentSums {
 public:
  using Math = typename C::Math;
  using Pairs = typename C::Pairs;

  typename C::Sums out;  // changes times values, plus weights times the values' tangents

  JAX_ATTN_DEVICE void start() {
    out = {};
    unrolled<kRows>([&](int r) { totals_[r] = remainders_[r] = 0; });
  }

  JAX_ATTN_DEVICE void rescale(int r, float factor) {
    unrolled<C::Sums::kWidth>([&](int j) { out(r, j) *= factor; });
    totals_[r] *= factor;
    remainders_[r] *= factor;
  }

  // Turns the logits' tangents into `changes`, and calls `add_product()` to add them to `out`.
  //
  // Unlike a weight, a change has no bound. Where one would overflow float16, its row's changes and
  // sums shrink by a power of 2 for this one product. That is exact, and leaves other rows alone.
  template <class Product>
  JAX_ATTN_DEVICE void add_changes(Pairs& weights, Pairs& changes, Product add_product) {
    changes.for_each([&](float& x, int r, int j) { x = change(r, weights(r, j), x); });
    float excess[kRows] = {};
    const bool shrinks = std::is_same_v<Math, Float16> && find_excess(changes, excess);
    if (shrinks) {
      unrolled<kRows>([&](int r) {
        const float factor = inverse_of_power(excess[r]);
        rescale(r, factor);
        unrolled<Pairs::kWidth>([&](int j) { changes(r, j) *= factor; });
      });
    }
    changes.for_each([&](float x, int r, int) {
      totals_[r] += x;
      if constexpr (!std::is_same_v<Math, Tf32x3>) remainders_[r] += remainder_of<Math>(x);
    });
    add_product();
    if (shrinks) unrolled<kRows>([&](int r) { rescale(r, excess[r]); });
  }

  // After the first walk. Tells whether a row of this lane has got a center, and needs another.
  //
  // Large logits have large tangents, which cancel in the result and would drown the values'
  // tangents in `out`. A softmax ignores what all its logits share, so the next walk subtracts
  // their mean. The parts of a split row would have to agree on it, and go without.
  JAX_ATTN_DEVICE bool find_centers(const Pass& pass, const Work<C>& work,
                                    const Softmax<C>& softmax) {
    bool has_any = false;
    unrolled<kRows>([&](int r) {
      const Row row = finish(pass, work, softmax, r);
      const bool is_large = fabsf(row.normalizer.row_max * kLog2E) > kLargeExponent;
      if (is_large && work.item.parts == 1) centers_[r] = row.total * row.inverse;
      has_any |= centers_[r] != 0;
    });
    return has_any;
  }

  // The output is subtracted with the changes as the tensor cores saw them, rounded. The two terms
  // then cancel where one key has all the weight.
  JAX_ATTN_DEVICE void store(const Pass& pass, const Work<C>& work, bool is_isolated,
                             const Softmax<C>& softmax, float gain) {
    const Results<C> results(pass, work, is_isolated);
    unrolled<kRows>([&](int r) {
      const Row row = finish(pass, work, softmax, r);
      const float baseline = row.total - row.decay * quad_sum(remainders_[r]);
      const auto target = results.target(r);
      results.store_lse_tangent(target, {row.normalizer, centers_[r] + row.total * row.inverse});
      results.store_tangent(target, r, out, row.decay * gain, baseline,
                            results.spoil(r, row.inverse));
    });
  }

 private:
  static constexpr int kRows = Pairs::kRows;
  static constexpr float kLimit = 1 << 15;

  // With its sink, by which the other weights `decay`.
  struct Row {
    Normalizer normalizer;
    float total;  // of its changes
    float decay;
    float inverse;  // of the normalizer's total
  };

  // The tangent of a hidden pair's logit may be NaN.
  JAX_ATTN_DEVICE float change(int r, float weight, float tangent) const {
    return weight == 0 ? 0 : weight * (tangent - centers_[r]);
  }

  JAX_ATTN_DEVICE Row finish(const Pass& pass, const Work<C>& work, const Softmax<C>& softmax,
                             int r) const {
    Row row = {softmax.finish(r), quad_sum(totals_[r]), 1, 0};
    if (pass.problem.inputs.sinks && work.item.part == 0) {
      const uint32_t head = work.item.head.number;
      const float sink = pass.problem.inputs.sinks[head];
      row.decay = add_sink(row.normalizer, sink);
      const float weight = ptx::exp2((sink - row.normalizer.row_max) * kLog2E);
      const float tangent = pass.tangents.sinks ? pass.tangents.sinks[head] : 0;
      row.total = row.total * row.decay + change(r, weight, tangent);
    }
    if (row.normalizer.total != 0) row.inverse = __fdividef(1, row.normalizer.total);
    return row;
  }

  // Tells whether any of the warp's changes reaches kLimit. If so, gives the least power of 2, from
  // 1 up, that divides each row's to below it.
  JAX_ATTN_DEVICE static bool find_excess(Pairs& changes, float (&excess)[kRows]) {
    float largest[kRows] = {};
    bool is_large = false;
    changes.for_each([&](float x, int r, int) { largest[r] = fmaxf(largest[r], fabsf(x)); });
    unrolled<kRows>([&](int r) { is_large |= largest[r] >= kLimit; });
    if (!__any_sync(kAllLanes, is_large)) return false;
    unrolled<kRows>([&](int r) {
      const float ratio = fmaxf(quad_max(largest[r]) * (2 / kLimit), 1);
      excess[r] = power_below(ratio);
    });
    return true;
  }

  float centers_[kRows] = {};
  // Of this lane's changes, and of what rounding to an operand takes from them.
  float totals_[kRows] = {}, remainders_[kRows] = {};
};

}  // namespace jax_attn::cuda
