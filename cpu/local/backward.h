// The backward pass of local attention, in one sweep that recomputes the probabilities.
//
// A work item is one round of one block. It sums its gradients in scratch, and adds them to the
// results in the queue's order, since halos overlap and float addition is not associative.
#pragma once

#include "cpu/local/accumulators.h"
#include "cpu/local/dense_bias.h"
#include "cpu/local/isolation.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class LocalBackwardWorker {
 public:
  LocalBackwardWorker(const LocalBackward& call, const Plan& plan, Formats formats)
      : call_(call),
        p_(call.problem),
        plan_(plan),
        formats_(formats),
        panels_(p_, formats, true),
        gradients_{PanelGradients(p_), PanelGradients(p_), PanelGradients(p_)},
        query_rows_(kWideTile * padded(p_.head_dim)),
        query_columns_(kWideTile * padded(p_.head_dim)),
        cotangent_rows_(kWideTile * padded(p_.value_dim)),
        cotangent_columns_(kWideTile * padded(p_.value_dim)),
        output_columns_(kWideTile * padded(p_.value_dim)),
        rows_(kWideTile * padded(greater(p_.head_dim, p_.value_dim))) {
    std::fill_n(ones_, kWideTile, 1.0f);
  }

  // Does all that needs no turn, and tells whether anything is left to add.
  bool run(const Round& given) {
    const Round& round = round_ = given;
    const Block& block = round.block;
    tiles_.assign(p_, block);
    lanes_ = tiles_.lanes();
    panels_.assign(plan_, block, tiles_, round.index);
    for (bool isolates : {false, true}) {
      isolates_ = isolates;
      if (try_round(round)) break;
    }
    return panels_.size() > 0 || block.rounds > 1 || p_.inputs.sinks;
  }

  // Of the last run, on any thread.
  void add_gradients(KeyHead key_head, Accumulator& sums) {
    const Block& block = round_.block;
    for (int i = 0; i < panels_.size(); ++i) {
      const PackedPanel& panel = panels_[i];
      sums.keys(panel.set).add(key_head, panel.visibility, gradients_[i]);
      if (has_dense_gradient(panel)) {
        const PairLayout& layout = call_.dense_gradient_layout;
        float* matrix = call_.gradients.dense_bias + layout.start(block.example, block.head);
        dense_gradients_[i].add_to(matrix, layout, tiles_, panel.visibility);
      }
      if (!panel.has_bias) continue;
      panel.visibility.collect_bias(gradients_[i].bias.data(),
                                    call_.gradients.bias + bias_offset(p_, block));
    }
    if (p_.inputs.sinks) call_.gradients.sinks[head_number(p_, block)] += sum_lanes(sink_gradient_);
    if (block.rounds > 1) add_query_gradients(round_, sums.queries(block.head));
  }

 private:
  int64_t tile_size() const { return padded(p_.head_dim) * lanes_; }

  bool has_dense_gradient(const PackedPanel& panel) const {
    return panel.has_dense_bias && call_.gradients.dense_bias;
  }

  // Gives up at a result that is not finite, unless it isolates already.
  bool try_round(const Round& round) {
    const Block& block = round.block;
    sink_gradient_ = Floats{};
    for (int i = 0; i < panels_.size(); ++i) {
      gradients_[i].clear(panels_[i], lanes_);
      if (has_dense_gradient(panels_[i])) dense_gradients_[i].clear(tiles_, panels_[i].visibility);
    }

    // With one round a tile is finished at once, and all can share one sum that stays cached.
    const bool alone = block.rounds == 1;
    query_gradients_.reserve(tile_size() * (alone ? 1 : tiles_.size()));
    for (int64_t t = 0; t < tiles_.size(); ++t) {
      const Tile& tile = tiles_[t];
      float* query_gradient = query_gradients_.data() + (alone ? 0 : t * tile_size());
      prefetcher_.restart();
      if (t + 1 < tiles_.size()) prefetch(block, tiles_[t + 1]);
      if (tile.real || !alone) std::fill_n(query_gradient, tile_size(), 0.0f);
      if (tile.real) {
        load_tile(block, tile);
        if (p_.inputs.sinks && round.index == 0) differentiate_sink(block);
        for (int i = 0; i < panels_.size(); ++i) differentiate(block, t, i, query_gradient);
        // All else that could spoil a hidden pair also spoils the queries' gradient.
        if (!isolates_ && !(has_finite_queries_ && is_finite(query_gradient, tile_size()))) {
          return false;
        }
      }
      if (alone) store_query_gradient(block, tile, query_gradient);
    }
    return true;
  }

  void prefetch(const Block& block, const Tile& tile) {
    if (!tile.real) return;
    const auto want = [&](Element element, const void* buffer, int64_t dim) {
      prefetcher_.want(element, buffer, dim, tile.rows, lanes_);
    };
    want(p_.element, query_array(p_, p_.inputs, block), p_.head_dim);
    want(p_.element, call_.saved.out, p_.value_dim);
    if (call_.saved.remainder) want(p_.element, call_.saved.remainder, p_.value_dim);
    want(p_.element, call_.cotangents.out, p_.value_dim);
    want(p_.element, query_array(p_, call_.gradients, block), p_.head_dim);
  }

  void load_tile(const Block& block, const Tile& tile) {
    const void* queries = query_array(p_, p_.inputs, block);
    load_lanes(tile, lanes_, p_.element, queries, p_.head_dim, query_rows_.data());
    load_lanes(tile, lanes_, p_.element, call_.cotangents.out, p_.value_dim,
               cotangent_rows_.data());
    has_finite_queries_ = is_finite(query_rows_.data(), tile_size());
    load_statistics(tile);
    to_columns(query_rows_.data(), p_.head_dim, query_columns_.data());
    to_columns(cotangent_rows_.data(), p_.value_dim, cotangent_columns_.data());
    if (call_.saved.remainder) add_to_baselines(tile, call_.saved.remainder);
    add_to_baselines(tile, call_.saved.out);
  }

  // With twins, the rows are left as twins of lanes.
  void to_columns(float* rows, int64_t dim, float* columns) {
    const int64_t width = padded(dim);
    if (!formats_.has_twins) return transpose(rows, lanes_, width, columns);
    const int64_t words = padded(dim / 2);
    for (int lane = 0; lane < lanes_; ++lane) {
      const float* row = rows + lane * width;
      for (int64_t d = 0; d < dim; d += 2 * kWidth) {
        const Floats second = d + kWidth < dim ? load(row + d + kWidth) : Floats{};
        store(rows_.data() + lane * words + d / 2, Twins::of_neighbours(load(row + d), second));
      }
    }
    transpose(rows_.data(), lanes_, words, columns);
    twin_lanes(rows, lanes_, width);
  }

  // A baseline is the cotangent dotted with the unrounded output, less the log-sum-exp's. It is
  // summed as the products with the values are, and so cancels one that has all the weight.
  void add_to_baselines(const Tile& tile, const void* outputs) {
    const RowFormat format = formats_.to_dot(p_.value_dim);
    load_columns(tile, lanes_, format, outputs, rows_.data(), output_columns_.data());
    with_arithmetic(formats_.has_twins, [&](auto arithmetic) {
      for (int lane = 0; lane < lanes_; lane += kWidth) {
        Floats sum{};
        for (int64_t at = lane; at < format.words * lanes_; at += lanes_) {
          sum = arithmetic.multiply_add(load(output_columns_.data() + at),
                                        load(cotangent_columns_.data() + at), sum);
        }
        add_to(baselines_ + lane, sum);
      }
    });
  }

  void load_statistics(const Tile& tile) {
    const int64_t width = padded(p_.value_dim);
    const auto cotangent = [&](int lane) { return cotangent_rows_.data() + lane * width; };
    // A lane that is not live gets probabilities of 0.
    std::fill_n(row_maxima_, lanes_, kInfinity);
    std::fill_n(log_totals_, lanes_, 1.0f);
    std::fill_n(baselines_, lanes_, 0.0f);
    live_ = 0;
    for_each_lane(tile.real, [&](int lane) {
      const Normalizer normalizer = call_.saved.normalizers[tile.rows[lane]];
      const float d_lse = call_.cotangents.lse ? call_.cotangents.lse[tile.rows[lane]] : 0;
      // An output that the loss does not use passes nothing back, even if it is NaN.
      const bool is_unused = isolates_ && d_lse == 0 &&
                             std::count(cotangent(lane), cotangent(lane) + width, 0.0f) == width;
      if (normalizer.total == 0 || is_unused) {
        std::fill_n(cotangent(lane), width, 0.0f);
        return;
      }
      live_ |= Lanes{1} << lane;
      row_maxima_[lane] = normalizer.row_max;
      log_totals_[lane] = normalizer.total;
      baselines_[lane] = -d_lse;
    });
    for (int lane = 0; lane < lanes_; lane += kWidth) {
      store(log_totals_ + lane, log_positive(load(log_totals_ + lane)));
    }
  }

  // A sink is a logit whose value is 0.
  void differentiate_sink(const Block& block) {
    const float sink = p_.inputs.sinks[head_number(p_, block)];
    for (int lane = 0; lane < lanes_; lane += kWidth) {
      const Floats row_max = load(row_maxima_ + lane);
      const Floats probability = exp_nonpositive(sink - row_max - load(log_totals_ + lane));
      const Floats term = probability * load(baselines_ + lane);
      sink_gradient_ -= Mask(lane, live_)({0, kEveryLane, 0}, term, 0);
    }
  }

  // With P the probabilities and dO the cotangent:
  //   dP = dO V',  dS = P (dP - baseline),  dV += P' dO,  dK += dS' Q,  dQ += dS K.
  void differentiate(const Block& block, int64_t t, int which, float* query_gradient) {
    const Tile& tile = tiles_[t];
    PackedPanel& panel = panels_[which];
    PanelGradients& gradients = gradients_[which];
    const KeyList keys = panel.keys_of(tile, prefetcher_);
    if (has_dense_gradient(panel)) dense_gradients_[which].start(t, keys.all());

    alignas(64) float p[kChunkFloats], ds[kChunkFloats], slopes[kChunkFloats];
    for_each_chunk(panel, keys, lanes_, prefetcher_, [&](const Chunk chunk) {
      compute_logits(p_.score, panel, chunk, query_columns_.data(), p, slopes, prefetcher_);
      if (panel.has_dense_bias) {
        add_dense_bias(p_, p_.inputs.dense_bias, block, tile, panel.visibility, chunk, p);
      }
      dot_keys(chunk, panel.values, cotangent_columns_.data(), 1, ds, prefetcher_);

      if (p_.data.dropout_seeds) {
        through_softmax(chunk, Dropout(p_.score, tile, panel, chunk.keys), p, ds);
      } else {
        through_softmax(chunk, [](int, int) { return 1.0f; }, p, ds);
      }
      if (isolates_) {
        for (float* pairs : {p, ds}) clear_hidden(chunk, live_, pairs);
        if (bends(p_.score)) clear_hidden(chunk, live_, slopes);
      }
      if (has_dense_gradient(panel)) dense_gradients_[which].keep(t, chunk, ds);
      if (panel.has_bias) {
        for_each_vector(chunk, [&, bias = gradients.bias.data()](int j, int lane, int at) {
          add_to(bias + bias_at(chunk, j, lane), load(ds + at));
        });
      }
      if (bends(p_.score)) {
        for_each_vector(
            chunk, [&](int, int, int at) { store(ds + at, load(ds + at) * load(slopes + at)); });
      }

      const KeyTerms terms(chunk, ds, formats_.has_twins);
      if (isolates_) {
        sum_seen_keys(terms, live_, panel.keys_to_sum(), ones_, query_gradient);
      } else {
        sum_keys(terms, panel.keys_to_sum(), ones_, query_gradient, prefetcher_);
      }
      add_to_keys(chunk, formats_.has_twins, isolates_, live_, p, cotangent_rows_.data(), 1,
                  gradients.values, prefetcher_);
      add_to_keys(chunk, formats_.has_twins, isolates_, live_, ds, query_rows_.data(),
                  p_.score.scale, gradients.keys, prefetcher_);
    });
  }

  // Turns logits into the probabilities that dropout leaves, and their cotangents into the logits'.
  template <class Factors>
  void through_softmax(const Chunk chunk, const Factors dropout, float* p, float* ds) const {
    for (int i = 0; i < chunk.lanes; i += kWidth) {
      const int lane = chunk.first_lane + i;
      const Mask mask(lane);
      const Floats row_max = load(row_maxima_ + lane), log_total = load(log_totals_ + lane);
      const Floats baseline = load(baselines_ + lane);
      for (int j = 0, at = i; j < chunk.keys.count; ++j, at += chunk.lanes) {
        const Floats logit = mask(chunk.keys[j], load(p + at), -kInfinity);
        const Floats probability = exp_nonpositive(logit - row_max - log_total);
        const auto factors = dropout(j, lane);
        store(ds + at, probability * (load(ds + at) * factors - baseline));
        store(p + at, probability * factors);
      }
    }
  }

  // Each round hands the sums on to the next, and the last one stores them.
  void add_query_gradients(const Round& round, Scratch& earlier) {
    float* sums = query_gradients_.data();
    if (round.index > 0) add_row(earlier.data(), tiles_.size() * tile_size(), sums);
    if (round.index + 1 < round.block.rounds) {
      std::swap(query_gradients_, earlier);
      return;
    }
    for (int64_t t = 0; t < tiles_.size(); ++t) {
      store_query_gradient(round.block, tiles_[t], sums + t * tile_size());
    }
  }

  void store_query_gradient(const Block& block, const Tile& tile, const float* columns) {
    const int64_t dim = p_.head_dim;
    const auto scaled = [scale = p_.score.scale](int64_t, Floats x) { return x * scale; };
    if (tile.real) transpose(columns, padded(dim), lanes_, rows_.data(), scaled);
    store_lanes(tile, tile.real, rows_.data(), p_.element, query_array(p_, call_.gradients, block),
                dim);
  }

  const LocalBackward& call_;
  const LocalAttention& p_;
  const Plan& plan_;
  const Formats formats_;
  Round round_{};  // the panels point into it
  Tiles tiles_;
  int lanes_ = 0;
  bool isolates_ = false;
  RoundPanels panels_;
  Prefetcher prefetcher_;
  PanelGradients gradients_[kPanelsPerRound];
  DenseBiasGradient dense_gradients_[kPanelsPerRound];
  Floats sink_gradient_{};
  Scratch query_gradients_;

  // The current tile, as [lanes, dim] and as [dim, lanes].
  Scratch query_rows_, query_columns_, cotangent_rows_, cotangent_columns_, output_columns_, rows_;
  bool has_finite_queries_ = true;
  Lanes live_ = 0;  // those that pass a gradient back
  alignas(64) float row_maxima_[kWideTile], log_totals_[kWideTile],
      baselines_[kWideTile], ones_[kWideTile];
};

inline void clear_gradients(const LocalBackward& call, const Workers& workers) {
  const LocalAttention& p = call.problem;
  const LocalGradients& g = call.gradients;
  const int64_t query_bytes =
      p.examples * p.query_count() * p.heads * p.head_dim * element_bytes(p.element);
  workers.clear({
      // Every query's row is stored, but with two arrays only in the one that it came from.
      {g.global_query ? g.query : nullptr, query_bytes},
      {g.global_query, query_bytes},
      {g.bias, p.examples * p.heads * p.bias_count() * int64_t{sizeof(float)}},
      {g.sinks, p.examples * p.heads * int64_t{sizeof(float)}},
      {g.dense_bias, call.dense_gradient_layout.size() * int64_t{sizeof(float)}},
  });
}

inline void tiled_backward(const LocalBackward& call, const Workers& workers, Formats formats) {
  const LocalAttention& p = call.problem;
  clear_gradients(call, workers);

  const Plan plan(p, kWidth);
  // Where key heads share a dense bias, all items must add to its gradient in one order.
  const PairLayout& dense = call.dense_gradient_layout;
  const bool is_shared =
      call.gradients.dense_bias && dense.examples * dense.heads < p.examples * p.heads;
  for_each_round<LocalBackwardWorker>(p, call.gradients, plan, workers, is_shared, [&] {
    return std::make_unique<LocalBackwardWorker>(call, plan, formats);
  });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
