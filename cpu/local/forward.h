// The forward pass of local attention, with an online softmax.
#pragma once

#include "cpu/local/blocks.h"
#include "cpu/local/dense_bias.h"
#include "cpu/local/sweep.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class LocalForwardWorker : public BlockSweep<LocalForwardWorker> {
 public:
  LocalForwardWorker(const LocalForward& call, const Plan& plan, Formats formats)
      : BlockSweep(call.problem, plan, formats), results_(call.results) {}

 private:
  friend BlockSweep;

  struct State {
    float* queries;     // [head_dim, lanes]
    float* sums;        // [value_dim, lanes], of values weighted by exp(logit - row_max)
    float* row_maxima;  // the largest logit so far
    float* totals;      // the sum of the weights
    float* divisors;    // the same, as `sums` has them: twins are rounded
  };

  int64_t state_size() const { return (padded(p_.head_dim) + padded(p_.value_dim) + 3) * lanes_; }

  State state_at(float* queries) const {
    float* sums = queries + padded(p_.head_dim) * lanes_;
    float* row_maxima = sums + padded(p_.value_dim) * lanes_;
    return {queries, sums, row_maxima, row_maxima + lanes_, row_maxima + 2 * lanes_};
  }

  void prepare(const Block&, PackedPanel&) {}

  void prefetch(const Block& block, const Tile& tile) {
    if (!tile.real) return;
    prefetcher_.want(p_.element, query_array(p_, p_.inputs, block), p_.head_dim, tile.rows, lanes_);
    prefetcher_.want(p_.element, results_.out, p_.value_dim, tile.rows, lanes_);
    if (!results_.remainder) return;
    prefetcher_.want(p_.element, results_.remainder, p_.value_dim, tile.rows, lanes_);
  }

  void begin(const Block& block, const Tile& tile, const State& state) {
    load_columns(tile, lanes_, formats_.to_dot(p_.head_dim), query_array(p_, p_.inputs, block),
                 rows_.data(), state.queries);
    std::fill_n(state.sums, padded(p_.value_dim) * lanes_, 0.0f);
    // A sink is the first logit that a row meets.
    const float sink = p_.inputs.sinks ? p_.inputs.sinks[head_number(p_, block)] : -kInfinity;
    std::fill_n(state.row_maxima, lanes_, sink);
    std::fill_n(state.totals, lanes_, sink == -kInfinity ? 0 : 1 + 0 * sink);
    std::copy_n(state.totals, lanes_, state.divisors);
  }

  void attend(const Block& block, const Tile& tile, PackedPanel& panel, const State& state) {
    alignas(64) float weights[kChunkFloats], decay[kWideTile];
    const KeyList keys = panel.keys_of(tile, prefetcher_);
    for_each_chunk(panel, keys, lanes_, prefetcher_, [&](const Chunk& chunk) {
      compute_logits(p_.score, panel, chunk, state.queries, weights, nullptr, prefetcher_);
      if (panel.has_dense_bias) {
        add_dense_bias(p_, p_.inputs.dense_bias, block, tile, panel.visibility, chunk, weights);
      }
      with_arithmetic(formats_.has_twins, [&](auto arithmetic) {
        update_softmax<decltype(arithmetic)>(chunk, state, weights, decay);
      });
      if (p_.data.dropout_seeds) {
        const Dropout dropout(p_.score, tile, panel, chunk.keys);
        for_each_vector(chunk, [&](int j, int lane, int at) {
          store(weights + at, load(weights + at) * dropout(j, lane));
        });
      }
      const KeyTerms terms(chunk, weights, formats_.has_twins);
      if (isolates_) {
        sum_seen_keys(terms, kEveryLane, panel.values, decay, state.sums);
      } else {
        sum_keys(terms, panel.values, decay, state.sums, prefetcher_);
      }
    });
  }

  // Turns logits into weights relative to the new maximum. `decay` brings earlier sums to it.
  template <class Arithmetic>
  void update_softmax(const Chunk& chunk, const State& state, float* weights, float* decay) const {
    const Keys keys = chunk.keys;
    const int lanes = chunk.lanes;
    for (int i = 0; i < lanes; i += kWidth) {
      const int lane = chunk.first_lane + i;
      float* column = weights + i;
      const Floats old_max = load(state.row_maxima + lane);
      Floats row_max = old_max;
      const Mask mask(lane);
      for (int j = 0; j < keys.count; ++j) {
        const Floats logit = mask(keys[j], load(column + j * lanes), -kInfinity);
        store(column + j * lanes, logit);
        row_max = maximum(logit, row_max);
      }
      store(state.row_maxima + lane, row_max);

      // A lane that has seen nothing would compute -inf - -inf.
      const Floats shift = row_max == -kInfinity ? Floats{} : row_max;
      Floats total{}, divisor{};
      for (int j = 0; j < keys.count; ++j) {
        const Floats weight = exp_nonpositive(load(column + j * lanes) - shift);
        const Floats rounded = Arithmetic::rounded(weight);
        store(column + j * lanes, rounded);
        total += weight;
        divisor += rounded;
      }
      const Floats factor = exp_nonpositive(old_max - shift);
      store(decay + lane, factor);
      store(state.totals + lane, load(state.totals + lane) * factor + total);
      // Dividing by the rounded weights' own sum keeps an offset that the values share exact.
      // Rounding can lose a NaN, so it comes from the total.
      store(state.divisors + lane, load(state.divisors + lane) * factor + (divisor + 0 * total));
    }
  }

  void finish(const Tile& tile, const State& state) {
    const int64_t dim = p_.value_dim;
    Lanes seeing = 0;
    alignas(64) float inverses[kWideTile];
    if (tile.real) {
      for (int lane = 0; lane < lanes_; lane += kWidth) {
        store(inverses + lane, 1.0f / load(state.divisors + lane));
      }
      for_each_lane(tile.real, [&](int lane) { seeing |= Lanes{state.totals[lane] != 0} << lane; });
      transpose(state.sums, padded(dim), lanes_, rows_.data(),
                [&](int64_t lane, Floats x) { return x * load(inverses + lane); });
    }
    store_lanes(tile, seeing, rows_.data(), p_.element, results_.out, dim);
    for_each_lane(tile.owned, [&](int lane) {
      results_.normalizers[tile.rows[lane]] =
          seeing >> lane & 1 ? Normalizer{state.row_maxima[lane], state.totals[lane]}
                             : Normalizer{};
    });
    if (!results_.remainder) return;
    if (tile.real) keep_remainders(p_.element, rows_.data(), lanes_ * padded(dim));
    store_lanes(tile, seeing, rows_.data(), p_.element, results_.remainder, dim);
  }

  const LocalResults results_;
};

inline void tiled_forward(const LocalForward& call, const Workers& workers, Formats formats) {
  const Plan plan(call.problem, kWidth);
  for_each_block(call.problem, plan, workers,
                 [&] { return LocalForwardWorker(call, plan, formats); });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
