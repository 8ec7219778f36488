// The backward pass, which recomputes the probabilities from each query's normalizer.
//
// It runs once with queries as rows and once with keys, so that every gradient is summed by one
// warp in a fixed order. Atomic additions would save two of the seven products, and never repeat.
#pragma once

#include "cuda/local/bias_gradient.cuh"
#include "cuda/local/features.cuh"
#include "cuda/local/walk.cuh"

namespace jax_attn::cuda {

template <class C>
class Backward {
 public:
  JAX_ATTN_DEVICE Backward(const Pass& pass, Shared<C>& shared)
      : pass_(pass),
        shared_(shared),
        rows_(pass, shared),
        features_(pass, shared, rows_),
        isolation_(shared) {}

  JAX_ATTN_DEVICE void run() {
    if constexpr (!kRowsAreKeys) {
      unrolled<Pairs::kRows>([&](int r) { row_statistics_[r] = rows_.statistics(r); });
    }
    const auto each_tile = [&](const TokenSet& column_set, Stage<C>& stage, TileMask<C> mask) {
      const bool is_empty = mask.is_empty();
      if (!is_empty) visit(column_set, stage, mask);
      if constexpr (kMaySumBias) {
        if (!sums_bias(column_set)) return;
        if (is_empty) record_logit_gradients<C>(shared_.logit_gradients, Pairs{});
        __syncthreads();
        sum_bias_gradient(pass_, shared_, column_set.shape, stage.traits.first_ranks);
      }
    };
    do {
      d_rows_ = {};
      d_values_ = {};
      walk(pass_, shared_, rows_, isolation_, each_tile);
    } while (starts_to_isolate());
    unrolled<Pairs::kRows>([&](int r) {
      float one = isolation_.spoil(r, 1);
      if (!kRowsAreKeys && row_statistics_[r].is_idle()) one = 1;
      rows_.store(r, 0, d_rows_, one * pass_.problem.score.scale);
      if constexpr (kRowsAreKeys) rows_.store(r, 1, d_values_, one * features_.dropout_gain());
    });
  }

 private:
  using Pairs = typename C::Pairs;
  static constexpr bool kRowsAreKeys = C::kRowsAreKeys;
  static constexpr bool kMaySumBias = C::kGeneral && !kRowsAreKeys;

  JAX_ATTN_DEVICE bool starts_to_isolate() {
    if constexpr (kRowsAreKeys) {
      return isolation_.turns_on(d_rows_, d_values_);
    } else {
      return isolation_.turns_on(d_rows_);
    }
  }

  // A bias's gradient cannot be taken back, so the first walk alone adds to it.
  JAX_ATTN_DEVICE bool sums_bias(const TokenSet& column_set) const {
    return pass_.sums_bias && column_set.kind == SetKind::kWindow && !isolation_.is_on();
  }

  // Zeroes the pairs that pass no gradient back, where a weight of 0 may have met a NaN.
  JAX_ATTN_DEVICE void clear_hidden(const Stage<C>& stage, TileMask<C> mask, Pairs& pairs) const {
    mask.for_each_pair([&](bool attends, int r, int j) {
      if (!attends || statistics(stage, r, j).is_idle()) pairs(r, j) = 0;
    });
  }

  // Array 0 gives the scores, and array 1 the gradients of the weights.
  JAX_ATTN_DEVICE Pairs products(Stage<C>& stage, int array) const {
    return dot_products<typename C::Math, C::kBands, kRowsAreKeys>(
        shared_.rows[array], C::first_row(), stage.tiles[array]);
  }

  JAX_ATTN_DEVICE QueryStatistics statistics(const Stage<C>& stage, int r, int j) const {
    if constexpr (kRowsAreKeys) {
      return stage.statistics[Pairs::column(j)];
    } else {
      return row_statistics_[r];
    }
  }

  JAX_ATTN_DEVICE void visit(const TokenSet& column_set, Stage<C>& stage, TileMask<C> mask) {
    Pairs weights = products(stage, 0), slopes;
    multiply(weights, pass_.problem.score.scale);
    if constexpr (C::kGeneral) {
      if (features_.has_softcap()) {
        features_.cap(weights, [&](float slope, int r, int j) { slopes(r, j) = slope; });
      }
      features_.add_bias(weights, column_set, stage.traits);
      DensePairs<C>(pass_, shared_, column_set, stage).add_bias(weights);
    }
    mask.hide(weights, rows_);
    weights.for_each([&](float& x, int r, int j) {
      const QueryStatistics query = statistics(stage, r, j);
      x = ptx::exp2(fmaf(x - query.row_max, kLog2E, -query.log2_total));
    });

    // From the gradients of the weights to those of the logits, and then of the scores.
    Pairs gradients = products(stage, 1);
    const auto through_softmax = [&](float d_weight, int r, int j) {
      gradients(r, j) = weights(r, j) * (d_weight - statistics(stage, r, j).baseline);
    };
    if (!C::kGeneral || !features_.has_dropout()) {
      gradients.for_each(through_softmax);
    } else if constexpr (C::kGeneral) {
      features_.draw_dropout(stage, [&](bool is_kept, int r, int j) {
        through_softmax(is_kept ? gradients(r, j) * features_.dropout_gain() : 0, r, j);
        if (!is_kept) weights(r, j) = 0;
      });
    }
    if constexpr (C::kGeneral) {
      const DensePairs<C> dense(pass_, shared_, column_set, stage);
      const bool sums_dense = dense.has_gradient() && !isolation_.is_on();
      const bool sums_table = kMaySumBias && sums_bias(column_set);
      if (sums_dense || sums_table) clear_hidden(stage, mask, gradients);
      if (sums_dense) dense.add_gradient(gradients);
      if constexpr (kMaySumBias) {
        if (sums_table) record_logit_gradients<C>(shared_.logit_gradients, gradients);
      }
    }
    if (C::kGeneral && features_.has_softcap()) {
      gradients.for_each([&](float& x, int r, int j) { x *= slopes(r, j); });
    }
    if (isolation_.is_on()) {
      clear_hidden(stage, mask, gradients);
      if constexpr (kRowsAreKeys) clear_hidden(stage, mask, weights);
    }

    if constexpr (kRowsAreKeys)
      d_values_.add(weights, stage.tiles[1], C::first_dim(), pass_.problem.value_dim);
    d_rows_.add(gradients, stage.tiles[0], C::first_dim(), pass_.problem.head_dim);
  }

  const Pass& pass_;
  Shared<C>& shared_;
  const Rows<C> rows_;
  const Features<C> features_;
  Isolation<C> isolation_;
  QueryStatistics row_statistics_[Pairs::kRows];
  typename C::Sums d_rows_;  // of the queries or the keys
  Optional<kRowsAreKeys, typename C::Sums> d_values_;
};

}  // namespace jax_attn::cuda
