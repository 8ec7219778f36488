// The tangent pass of local attention, in one sweep that recomputes the weights.
//
// With W = exp(logit - row_max), D the dropout's factors and tS the logits' tangents:
//   tlse = sum(W tS) / total,  tO = ((W D tS) V + (W D) tV - sum(W tS) O) / total.
// The forward pass saved the maxima, so no sum is ever rescaled.
#pragma once

#include "cpu/local/blocks.h"
#include "cpu/local/dense_bias.h"
#include "cpu/local/sweep.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class LocalTangentWorker : public BlockSweep<LocalTangentWorker> {
 public:
  LocalTangentWorker(const LocalTangent& call, const Plan& plan, Formats formats)
      : BlockSweep(call.problem, plan, formats),
        call_(call),
        tangents_(call.tangents),
        outputs_(kWideTile * padded(p_.value_dim)) {
    std::fill_n(ones_, kWideTile, 1.0f);
  }

  void run(const Block& block) {
    query_tangents_ = query_array(p_, tangents_, block);
    BlockSweep::run(block);
  }

 private:
  friend BlockSweep;

  struct State {
    float* queries;         // [head_dim, lanes]
    float* query_tangents;  // the same
    float* sums;            // [value_dim, lanes], of (W D tS) V + (W D) tV
    float* row_maxima;
    float* drifts;          // sum(W tS)
    float* rounded_drifts;  // the same, as `sums` has its terms: twins are rounded
  };

  int64_t state_size() const {
    return (2 * padded(p_.head_dim) + padded(p_.value_dim) + 3) * lanes_;
  }

  State state_at(float* queries) const {
    float* query_tangents = queries + padded(p_.head_dim) * lanes_;
    float* sums = query_tangents + padded(p_.head_dim) * lanes_;
    float* row_maxima = sums + padded(p_.value_dim) * lanes_;
    return {queries,    query_tangents,      sums,
            row_maxima, row_maxima + lanes_, row_maxima + 2 * lanes_};
  }

  void prepare(const Block& block, PackedPanel& panel) {
    panel.assign_tangents(p_, tangents_, block, tiles_);
  }

  void prefetch(const Block& block, const Tile& tile) {
    if (!tile.real) return;
    const auto want = [&](const void* buffer, int64_t dim) {
      if (buffer) prefetcher_.want(p_.element, buffer, dim, tile.rows, lanes_);
    };
    want(query_array(p_, p_.inputs, block), p_.head_dim);
    want(query_tangents_, p_.head_dim);
    want(call_.saved.out, p_.value_dim);
    want(call_.saved.remainder, p_.value_dim);
    want(call_.changes.out, p_.value_dim);
  }

  void begin(const Block& block, const Tile& tile, const State& state) {
    std::fill_n(state.row_maxima, lanes_, 0.0f);
    for_each_lane(tile.real, [&](int lane) {
      state.row_maxima[lane] = call_.saved.normalizers[tile.rows[lane]].row_max;
    });
    const RowFormat format = formats_.to_dot(p_.head_dim);
    load_columns(tile, lanes_, format, query_array(p_, p_.inputs, block), rows_.data(),
                 state.queries);
    if (query_tangents_) {
      load_columns(tile, lanes_, format, query_tangents_, rows_.data(), state.query_tangents);
    }
    std::fill_n(state.sums, padded(p_.value_dim) * lanes_, 0.0f);

    // A sink is a logit whose value is 0.
    const int64_t head = head_number(p_, block);
    const bool moves_sink = tangents_.sinks && p_.inputs.sinks[head] != -kInfinity;
    for (int lane = 0; lane < lanes_; lane += kWidth) {
      Floats drift{};
      if (moves_sink) {
        drift = exp_nonpositive(p_.inputs.sinks[head] - load(state.row_maxima + lane)) *
                tangents_.sinks[head];
      }
      store(state.drifts + lane, drift);
      store(state.rounded_drifts + lane, drift);
    }
  }

  void attend(const Block& block, const Tile& tile, PackedPanel& panel, const State& state) {
    const bool moves_values = panel.value_tangents.source;
    const bool moves_logits = query_tangents_ || panel.key_tangents.source ||
                              panel.has_bias_tangent || moves_dense_bias(panel);
    if (!moves_logits && !moves_values) return;

    alignas(64) float weights[kChunkFloats], terms[kChunkFloats], slopes[kChunkFloats];
    const KeyList keys = panel.keys_of(tile, prefetcher_);
    for_each_chunk(panel, keys, lanes_, prefetcher_, [&](const Chunk& chunk) {
      compute_logits(p_.score, panel, chunk, state.queries, weights, slopes, prefetcher_);
      if (panel.has_dense_bias) {
        add_dense_bias(p_, p_.inputs.dense_bias, block, tile, panel.visibility, chunk, weights);
      }
      if (moves_logits) {
        compute_logit_tangents(block, tile, panel, chunk, state, slopes, terms);
        with_arithmetic(formats_.has_twins, [&](auto arithmetic) {
          weigh<decltype(arithmetic), true>(chunk, state, weights, terms);
        });
      } else {
        weigh<Singles, false>(chunk, state, weights, terms);
      }
      if (p_.data.dropout_seeds) {
        const Dropout dropout(p_.score, tile, panel, chunk.keys);
        for_each_vector(chunk, [&](int j, int lane, int at) {
          const Floats factors = dropout(j, lane);
          store(weights + at, load(weights + at) * factors);
          if (moves_logits) store(terms + at, load(terms + at) * factors);
        });
      }
      if (moves_logits) add_to_sums(chunk, terms, panel.values, state);
      if (moves_values) add_to_sums(chunk, weights, panel.value_tangents, state);
    });
  }

  bool moves_dense_bias(const PackedPanel& panel) const {
    return panel.has_dense_bias && tangents_.dense_bias;
  }

  // tS = slope * scale * (tQ K' + Q tK') + the biases' tangents
  void compute_logit_tangents(const Block& block, const Tile& tile, const PackedPanel& panel,
                              const Chunk& chunk, const State& state, const float* slopes,
                              float* changes) {
    const float scale = p_.score.scale;
    if (query_tangents_) {
      dot_keys(chunk, panel.keys, state.query_tangents, scale, changes, prefetcher_);
    } else {
      std::fill_n(changes, chunk.keys.count * chunk.lanes, 0.0f);
    }
    if (panel.key_tangents.source) {
      dot_keys<true>(chunk, panel.key_tangents, state.queries, scale, changes, prefetcher_);
    }
    if (bends(p_.score)) {
      for_each_vector(chunk, [=](int, int, int at) {
        store(changes + at, load(changes + at) * load(slopes + at));
      });
    }
    if (panel.has_bias_tangent) add_bias(chunk, panel.bias_tangent.data(), changes);
    if (moves_dense_bias(panel)) {
      add_dense_bias(p_, tangents_.dense_bias, block, tile, panel.visibility, chunk, changes);
    }
  }

  // Turns logits into W and, if they move, their tangents into W tS. Both are 0 for a hidden pair.
  template <class Arithmetic, bool kMovesLogits>
  void weigh(const Chunk chunk, const State& state, float* weights, float* terms) const {
    for (int i = 0; i < chunk.lanes; i += kWidth) {
      const int lane = chunk.first_lane + i;
      const Mask mask(lane);
      const Floats row_max = load(state.row_maxima + lane);
      Floats drift{}, rounded_drift{};
      for (int j = 0, at = i; j < chunk.keys.count; ++j, at += chunk.lanes) {
        const Floats logit = mask(chunk.keys[j], load(weights + at), -kInfinity);
        const Floats weight = exp_nonpositive(logit - row_max);
        store(weights + at, weight);
        if constexpr (kMovesLogits) {
          const Floats term = logit != -kInfinity ? weight * load(terms + at) : Floats{};
          const Floats rounded = Arithmetic::rounded(term);
          store(terms + at, rounded);
          drift += term;
          rounded_drift += rounded;
        }
      }
      add_to(state.drifts + lane, drift);
      // Subtracting the rounded terms' own sum cancels an offset that the values share.
      // Rounding can lose a NaN, so it comes from the other sum.
      add_to(state.rounded_drifts + lane, rounded_drift + 0 * drift);
    }
  }

  void add_to_sums(const Chunk& chunk, const float* weights, const KeyRows& rows,
                   const State& state) {
    const KeyTerms terms(chunk, weights, formats_.has_twins);
    if (isolates_) {
      sum_seen_keys(terms, kEveryLane, rows, ones_, state.sums);
    } else {
      sum_keys(terms, rows, ones_, state.sums, prefetcher_);
    }
  }

  void finish(const Tile& tile, const State& state) {
    const int64_t dim = p_.value_dim, width = padded(dim);
    if (tile.real) {
      load_outputs(tile);
      transpose(state.sums, width, lanes_, rows_.data());
    }
    Lanes seeing = 0;
    for_each_lane(tile.owned, [&](int lane) {
      const int64_t at = tile.rows[lane];
      const float total = tile.is_real(lane) ? call_.saved.normalizers[at].total : 0;
      call_.changes.lse[at] = total == 0 ? 0 : state.drifts[lane] / total;
      if (total == 0) return;
      seeing |= Lanes{1} << lane;
      const float drift = state.rounded_drifts[lane], inverse = 1 / total;
      const float* output = outputs_.data() + lane * width;
      float* row = rows_.data() + lane * width;
      for (int64_t d = 0; d < width; d += kWidth) {
        store(row + d, (load(row + d) - drift * load(output + d)) * inverse);
      }
    });
    store_lanes(tile, seeing, rows_.data(), p_.element, call_.changes.out, dim);
  }

  // As they were before rounding.
  void load_outputs(const Tile& tile) {
    load_lanes(tile, lanes_, p_.element, call_.saved.out, p_.value_dim, outputs_.data());
    if (!call_.saved.remainder) return;
    load_lanes(tile, lanes_, p_.element, call_.saved.remainder, p_.value_dim, rows_.data());
    add_row(rows_.data(), lanes_ * padded(p_.value_dim), outputs_.data());
  }

  const LocalTangent& call_;
  const LocalInputs& tangents_;
  const void* query_tangents_ = nullptr;  // the array of the current block's, if they move
  Scratch outputs_;
  alignas(64) float ones_[kWideTile];
};

inline void tiled_tangent(const LocalTangent& call, const Workers& workers, Formats formats) {
  const Plan plan(call.problem, kWidth);
  for_each_block(call.problem, plan, workers,
                 [&] { return LocalTangentWorker(call, plan, formats); });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
