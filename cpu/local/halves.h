// The three products of common/products.h, on tiles.
//
// Each is one of the fused passes' products, with a chunk's pairs taken from their slots or put
// there. A round has one panel at most, since there are only windows.
#pragma once

#include "cpu/local/accumulators.h"
#include "cpu/local/blocks.h"
#include "cpu/local/slots.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// The walk over a round's tiles and chunks, which the three share.
class ProductWalk {
 public:
  ProductWalk(const Product& call, const Plan& plan, Formats formats)
      : call_(call),
        p_(call.problem),
        plan_(plan),
        formats_(formats),
        panels_(p_, formats, false),
        slots_(call),
        rows_(kWideTile * padded(p_.head_dim)) {}

 protected:
  // Calls visit(t) for each tile, while the next one's slots and its rows of `by_query` arrive.
  template <class Visit>
  JAX_ATTN_INLINE void for_each_tile(const void* by_query, Visit visit) {
    for (int64_t t = 0; t < tiles_.size(); ++t) {
      prefetcher_.restart();
      if (t + 1 < tiles_.size() && tiles_[t + 1].real) {
        prefetcher_.want(p_.element, by_query, p_.head_dim, tiles_[t + 1].rows, tiles_.lanes());
        slots_.prefetch(tiles_, tiles_[t + 1], prefetcher_);
      }
      visit(t);
    }
  }

  bool has_keys(const Tile& tile) const { return tile.real && panels_.size() > 0; }

  // Calls visit(chunk, room for its pairs), for a tile that `has_keys`.
  template <class Visit>
  JAX_ATTN_INLINE void for_each_chunk_of(const Tile& tile, Visit visit) {
    alignas(64) float pairs[kChunkFloats];
    slots_.assign(tiles_, tile, panel().visibility);
    for_each_chunk(panel(), panel().keys_of(tile, prefetcher_), tiles_.lanes(), prefetcher_,
                   [&](const Chunk& chunk) { visit(chunk, pairs); });
  }

  PackedPanel& panel() { return panels_[0]; }
  int64_t tile_size() const { return padded(p_.head_dim) * tiles_.lanes(); }

  const Product& call_;
  const LocalAttention& p_;
  const Plan& plan_;
  const Formats formats_;
  Tiles tiles_;
  RoundPanels panels_;
  Slots slots_;
  Prefetcher prefetcher_;
  Scratch rows_;  // a tile's, as [lanes, dim]
};

class QkWorker : ProductWalk {
 public:
  using ProductWalk::ProductWalk;

  void run(const Block& block) {
    tiles_.assign(p_, block);
    columns_.reserve(tile_size());
    for (int64_t round = 0; round < block.rounds; ++round) {
      panels_.assign(plan_, block, tiles_, round);
      for_each_tile(p_.inputs.query, [&](int64_t t) {
        if (round == 0) fill(tiles_[t]);
        if (has_keys(tiles_[t])) multiply(tiles_[t]);
      });
    }
  }

 private:
  void fill(const Tile& tile) const {
    for_each_lane(tile.owned, [&](int lane) {
      fill_row(call_.fill, call_.slots,
               static_cast<float*>(call_.result) + tile.rows[lane] * call_.slots);
    });
  }

  void multiply(const Tile& tile) {
    load_columns(tile, tiles_.lanes(), formats_.to_dot(p_.head_dim), p_.inputs.query, rows_.data(),
                 columns_.data());
    for_each_chunk_of(tile, [&](const Chunk& chunk, float* scores) {
      dot_keys(chunk, panel().keys, columns_.data(), p_.score.scale, scores, prefetcher_);
      slots_.write(chunk, scores);
    });
  }

  Scratch columns_;
};

class AvWorker : ProductWalk {
 public:
  AvWorker(const Product& call, const Plan& plan, Formats formats)
      : ProductWalk(call, plan, formats) {
    std::fill_n(ones_, kWideTile, 1.0f);
  }

  void run(const Block& block) {
    tiles_.assign(p_, block);
    if (!sum_block(block, false)) sum_block(block, true);
  }

 private:
  // Tells whether all of its results are finite.
  bool sum_block(const Block& block, bool isolates) {
    // With one round a tile is finished at once, and all can share one sum that stays cached.
    const bool shared = block.rounds == 1;
    sums_.reserve(tile_size() * (shared ? 1 : tiles_.size()));
    bool are_finite = true;
    for (int64_t round = 0; round < block.rounds; ++round) {
      panels_.assign(plan_, block, tiles_, round);
      for_each_tile(call_.result, [&](int64_t t) {
        const Tile& tile = tiles_[t];
        float* const sums = sums_.data() + (shared ? 0 : t * tile_size());
        if (round == 0 && tile.real) std::fill_n(sums, tile_size(), 0.0f);
        if (has_keys(tile)) multiply(tile, isolates, sums);
        if (round == block.rounds - 1) are_finite &= finish(tile, sums);
      });
    }
    return are_finite;
  }

  void multiply(const Tile& tile, bool isolates, float* sums) {
    for_each_chunk_of(tile, [&](const Chunk& chunk, float* weights) {
      slots_.read(chunk, weights);
      const KeyTerms terms(chunk, weights, formats_.has_twins);
      if (isolates) {
        sum_seen_keys(terms, kEveryLane, panel().values, ones_, sums);
      } else {
        sum_keys(terms, panel().values, ones_, sums, prefetcher_);
      }
    });
  }

  bool finish(const Tile& tile, const float* sums) {
    const auto scaled = [scale = p_.score.scale](int64_t, Floats x) { return x * scale; };
    if (tile.real) transpose(sums, padded(p_.head_dim), tiles_.lanes(), rows_.data(), scaled);
    store_lanes(tile, tile.real, rows_.data(), p_.element, call_.result, p_.head_dim);
    return !tile.real || is_finite(sums, tile_size());
  }

  Scratch sums_;  // [dim, lanes]
  alignas(64) float ones_[kWideTile];
};

class AvtWorker : ProductWalk {
 public:
  using ProductWalk::ProductWalk;

  bool run(const Round& round) {
    block_ = round.block;
    tiles_.assign(p_, block_);
    panels_.assign(plan_, block_, tiles_, round.index);
    if (panels_.size() == 0) return false;
    shares_.values.clear(panel().visibility);
    for_each_tile(p_.inputs.query, [&](int64_t t) {
      if (has_keys(tiles_[t])) multiply(tiles_[t]);
    });
    return true;
  }

  void add_gradients(KeyHead key_head, Accumulator& sums) {
    sums.keys(panel().set).add(key_head, panel().visibility, shares_);
  }

 private:
  void multiply(const Tile& tile) {
    float* const rows = rows_.data();
    load_lanes(tile, tiles_.lanes(), p_.element, p_.inputs.query, p_.head_dim, rows);
    const bool isolates = !is_finite(rows, tile_size());
    if (formats_.has_twins) twin_lanes(rows, tiles_.lanes(), padded(p_.head_dim));
    for_each_chunk_of(tile, [&](const Chunk& chunk, float* weights) {
      slots_.read(chunk, weights);
      add_to_keys(chunk, formats_.has_twins, isolates, kEveryLane, weights, rows, p_.score.scale,
                  shares_.values, prefetcher_);
    });
  }

  Block block_{};  // the panel points to it
  PanelGradients shares_{p_};
};

inline void tiled_qk(const Product& call, const Workers& workers, Formats formats) {
  const Plan plan(call.problem, kWidth);
  for_each_block(call.problem, plan, workers, [&] { return QkWorker(call, plan, formats); });
}

inline void tiled_av(const Product& call, const Workers& workers, Formats formats) {
  const Plan plan(call.problem, kWidth);
  for_each_block(call.problem, plan, workers, [&] { return AvWorker(call, plan, formats); });
}

inline void tiled_avt(const Product& call, const LocalGradients& sums, const Workers& workers,
                      Formats formats) {
  const Plan plan(call.problem, kWidth);
  for_each_round<AvtWorker>(call.problem, sums, plan, workers, false,
                            [&] { return std::make_unique<AvtWorker>(call, plan, formats); });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
