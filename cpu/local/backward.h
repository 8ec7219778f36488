// The backward pass of local attention, in one sweep that recomputes the probabilities.
//
// A work item is one round of one block. It sums its gradients in scratch, and adds them to the
// results in the queue's order, since halos overlap and float addition is not associative.
#pragma once

#include "cpu/local/tile_math.h"
#include "cpu/workers.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class LocalBackwardWorker {
 public:
  LocalBackwardWorker(const LocalBackward<float>& call, const Plan& plan)
      : call_(call),
        p_(call.problem),
        plan_(plan),
        panels_(p_),
        gradients_{PanelGradients(p_), PanelGradients(p_), PanelGradients(p_)},
        query_rows_(kWideTile * padded(p_.head_dim)),
        query_columns_(kWideTile * padded(p_.head_dim)),
        cotangent_rows_(kWideTile * padded(p_.value_dim)),
        cotangent_columns_(kWideTile * padded(p_.value_dim)),
        rows_(kWideTile * padded(greater(p_.head_dim, p_.value_dim))) {
    std::fill_n(ones_, kWideTile, 1.0f);
  }

  // Does all that needs no turn, and tells whether anything is left to add.
  bool run(const Round& round) {
    const Block& block = round.block;
    tiles_.assign(p_, block);
    lanes_ = tiles_.lanes();
    panels_.assign(plan_, block, tiles_, round.index);
    for (int i = 0; i < panels_.size(); ++i) gradients_[i].clear(panels_[i], lanes_);

    // A block's first round is the first to touch its queries' gradients, so it stores them now.
    const bool first = round.index == 0;
    query_gradients_.reserve(tile_size() * (first ? 1 : tiles_.size()));
    for (int64_t t = 0; t < tiles_.size(); ++t) {
      const Tile& tile = tiles_[t];
      float* query_gradient = query_gradients_.data() + (first ? 0 : t * tile_size());
      prefetcher_.restart();
      if (t + 1 < tiles_.size()) prefetch(block, tiles_[t + 1]);
      if (tile.real) {
        load_tile(block, tile);
        std::fill_n(query_gradient, tile_size(), 0.0f);
        for (int i = 0; i < panels_.size(); ++i) {
          differentiate(tile, panels_[i], gradients_[i], query_gradient);
        }
      }
      if (first) write_query_gradient(block, tile, query_gradient, /*add=*/false);
    }
    return panels_.size() > 0;
  }

  void add_gradients(const Round& round) {
    for (int i = 0; i < panels_.size(); ++i) gradients_[i].add_to(call_, round.block, panels_[i]);
    if (round.index == 0) return;
    for (int64_t t = 0; t < tiles_.size(); ++t) {
      write_query_gradient(round.block, tiles_[t], query_gradients_.data() + t * tile_size(),
                           /*add=*/true);
    }
  }

 private:
  int64_t tile_size() const { return padded(p_.head_dim) * lanes_; }

  void prefetch(const Block& block, const Tile& tile) {
    if (!tile.real) return;
    const auto want = [&](Element element, const void* buffer, int64_t dim) {
      prefetcher_.want(element, buffer, dim, tile.rows, lanes_);
    };
    want(p_.element, query_array(p_.inputs, block), p_.head_dim);
    want(p_.element, call_.results.out, p_.value_dim);
    want(p_.element, call_.cotangents.out, p_.value_dim);
    want(Element::kFloat32, query_array(call_.gradients, block), p_.head_dim);
  }

  void load_tile(const Block& block, const Tile& tile) {
    float* queries = query_rows_.data();
    load_lanes(tile, lanes_, p_.element, query_array(p_.inputs, block), p_.head_dim, queries);
    multiply(queries, tile_size(), p_.score.scale);
    transpose(queries, lanes_, padded(p_.head_dim), query_columns_.data(), 1.0f);

    const int64_t width = padded(p_.value_dim);
    float *cotangents = cotangent_rows_.data(), *outputs = rows_.data();
    load_lanes(tile, lanes_, p_.element, call_.cotangents.out, p_.value_dim, cotangents);
    load_lanes(tile, lanes_, p_.element, call_.results.out, p_.value_dim, outputs);
    for (int lane = 0; lane < lanes_; ++lane) {
      const float lse = tile.is_real(lane) ? call_.results.lse[tile.rows[lane]] : -kInfinity;
      float* cotangent = cotangents + lane * width;
      if (lse == -kInfinity) {
        // The lane sees nothing: make its probabilities 0, and forget its cotangents.
        lse_[lane] = kInfinity;
        baselines_[lane] = 0;
        std::fill_n(cotangent, width, 0.0f);
      } else {
        lse_[lane] = lse;
        baselines_[lane] =
            dot(cotangent, outputs + lane * width, width) - call_.cotangents.lse[tile.rows[lane]];
      }
    }
    transpose(cotangents, lanes_, width, cotangent_columns_.data(), 1.0f);
  }

  // With P the probabilities and dO the cotangent:
  //   dP = dO V',  dS = P (dP - baseline),  dV += P' dO,  dK += dS' Q,  dQ += dS K.
  void differentiate(const Tile& tile, PackedPanel& panel, PanelGradients& gradients,
                     float* query_gradient) {
    alignas(64) float p[kChunkFloats], ds[kChunkFloats], slopes[kChunkFloats];
    const int lanes = lanes_, chunk = kChunkFloats / lanes;
    const Keys visible = panel.keys_of(tile, prefetcher_);
    for (int first = 0; first < visible.count; first += chunk) {
      const Keys keys = visible.chunk(first, chunk);
      compute_logits(p_.score, panel, keys, query_columns_.data(), lanes, p, slopes, prefetcher_);
      dot_keys(keys, panel.values, cotangent_columns_.data(), lanes, ds, prefetcher_);

      const auto through_softmax = [&](int j, int lane, int at, auto dropout) {
        const Floats logit = Mask(lane)(keys[j], load(p + at));
        const Floats probability = exp_nonpositive(logit - load(lse_ + lane));
        store(ds + at, probability * (load(ds + at) * dropout - load(baselines_ + lane)));
        store(p + at, probability * dropout);
      };
      if (p_.dropout_seeds) {
        draw_dropout(p_.score, tile, panel, keys, lanes, through_softmax);
      } else {
        for_each_vector(keys, lanes,
                        [&](int j, int lane, int at) { through_softmax(j, lane, at, 1.0f); });
      }
      if (panel.has_bias) {
        for_each_vector(keys, lanes, [&, bias = gradients.bias.data()](int j, int lane, int at) {
          add_to(bias + int64_t{keys[j].bias_row} * lanes + lane, load(ds + at));
        });
      }
      if (p_.score.softcap > 0) {
        for_each_vector(keys, lanes, [&](int, int, int at) {
          store(ds + at, load(ds + at) * load(slopes + at));
        });
      }

      sum_lanes_into(keys, p, lanes, cotangent_rows_.data(), gradients.values);
      sum_lanes_into(keys, ds, lanes, query_rows_.data(), gradients.keys);
      sum_keys(keys, panel.keys, ds, lanes, ones_, query_gradient, prefetcher_);
    }
  }

  void write_query_gradient(const Block& block, const Tile& tile, float* columns, bool add) {
    const int64_t dim = p_.head_dim;
    if (tile.real) transpose(columns, padded(dim), lanes_, rows_.data(), p_.score.scale);
    float* buffer = query_array(call_.gradients, block);
    if (!add) return store_lanes(tile, tile.real, rows_.data(), Element::kFloat32, buffer, dim);
    for_each_lane(tile.real, [&](int lane) {
      add_row(rows_.data() + lane * padded(dim), dim, buffer + tile.rows[lane] * dim);
    });
  }

  const LocalBackward<float>& call_;
  const LocalAttention& p_;
  const Plan& plan_;
  Tiles tiles_;
  int lanes_ = 0;
  RoundPanels panels_;
  Prefetcher prefetcher_;
  PanelGradients gradients_[kPanelsPerRound];
  Scratch query_gradients_;

  // The current tile, as [lanes, dim] and as [dim, lanes]. Queries are scaled.
  Scratch query_rows_, query_columns_, cotangent_rows_, cotangent_columns_, rows_;
  alignas(64) float lse_[kWideTile], baselines_[kWideTile], ones_[kWideTile];
};

inline void clear_gradients(const LocalBackward<float>& call, const Workers& workers) {
  const LocalAttention& p = call.problem;
  const LocalArrays<float, float>& g = call.gradients;
  const int64_t queries = p.examples * p.query_count() * p.heads;
  const int64_t keys = p.examples * p.key_count() * p.kv_heads;
  const int64_t additional = p.examples * p.additional * p.kv_heads;
  workers.clear({
      // Every query's row is stored, but with two arrays only in the one that it came from.
      {g.global_query ? g.query : nullptr, queries * p.head_dim},
      {g.global_query, queries * p.head_dim},
      {g.key, keys * p.head_dim},
      {g.global_key, keys * p.head_dim},
      {g.value, keys * p.value_dim},
      {g.global_value, keys * p.value_dim},
      {g.additional_keys, additional * p.head_dim},
      {g.additional_values, additional * p.value_dim},
      {g.bias, p.examples * p.heads * p.bias_count()},
  });
}

inline void local_backward(const LocalBackward<float>& call, const Workers& workers) {
  const LocalAttention& p = call.problem;
  clear_gradients(call, workers);

  // Items that add to the same keys form a chain. Neighbours in the queue are of different chains,
  // so threads seldom wait for their turn.
  const Plan plan(p);
  const int64_t chains = p.examples * p.kv_heads, sharing = p.heads_per_kv_head();
  const int64_t items = chains * sharing * plan.round_slots();
  Turns turns(items, chains);
  workers.run(items, [&](Queue& queue) {
    LocalBackwardWorker worker(call, plan);
    for (int64_t item; queue.pop(item);) {
      const int64_t chain = item % chains, link = item / chains;
      const int64_t head = chain % p.kv_heads * sharing + link % sharing;
      const auto round = plan.round(chain / p.kv_heads, head, link / sharing);
      if (round && worker.run(*round)) {
        turns.take(item, queue, [&] { worker.add_gradients(*round); });
      } else {
        turns.pass(item);
      }
    }
  });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
