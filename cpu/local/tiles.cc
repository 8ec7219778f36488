#include "cpu/local/tiles.h"

#include "common/dropout.h"
#include "common/visibility.h"

namespace jax_attn::cpu {

void Tiles::assign(const LocalAttention& problem, const Block& block) {
  arrange_lanes(block.tile);
  find_places(problem, block);
  size_ = 0;
  any_real_ = false;
  for (int64_t i0 = 0; i0 < block.queries[0].count; i0 += block.tile[0]) {
    for (int64_t i1 = 0; i1 < block.queries[1].count; i1 += block.tile[1]) {
      for (int64_t i2 = 0; i2 < block.queries[2].count; i2 += block.tile[2]) {
        if (size_ == int64_t(tiles_.size())) tiles_.emplace_back();
        Tile& tile = tiles_[size_++];
        tile.origin = {i0, i1, i2};
        fill(problem, block, tile);
        any_real_ |= tile.real != 0;
      }
    }
  }
}

void Tiles::arrange_lanes(const Extents& shape) {
  lanes_ = 0;
  slices_ = {};
  for (int64_t i0 = 0; i0 < shape[0]; ++i0) {
    for (int64_t i1 = 0; i1 < shape[1]; ++i1) {
      for (int64_t i2 = 0; i2 < shape[2]; ++i2, ++lanes_) {
        offsets_[lanes_] = {i0, i1, i2};
        for (int a = 0; a < kAxes; ++a) slices_[a][offsets_[lanes_][a]] |= Lanes{1} << lanes_;
      }
    }
  }
}

void Tiles::find_places(const LocalAttention& p, const Block& block) {
  int64_t row_stride = p.heads, key_stride = 1;
  for (int a = kAxes - 1; a >= 0; --a) {
    const Anchor anchor = p.anchor(block.example, a);
    const Interval present = anchor.present(room_for_queries(p, a));
    places_[a].resize(block.queries[a].count);
    for (int64_t i = 0; i < block.queries[a].count; ++i) {
      const int64_t position = block.queries[a][i];
      Place& place = places_[a][i];
      place.row = (position - anchor.query_origin) * row_stride;
      place.present = present.contains(position);
      place.key = place.present ? (position - anchor.key_origin) * key_stride : 0;
      place.token = p.data.dropout_seeds ? anchor.token_at(position) : 0;
      if (a == kLastAxis && p.data.query_homes) {
        place.token =
            p.data.query_homes[block.example * p.queries[a] + position - anchor.query_origin];
      }
    }
    row_stride *= p.queries[a];
    key_stride *= p.keys[a];
  }
  for (Place& place : places_[0]) {
    place.row += block.example * row_stride + block.head;
    place.key += block.example * key_stride;
  }
}

// Calls visit(lane, its three places) for each lane that lies inside the block.
template <class Visit>
JAX_ATTN_INLINE void Tiles::for_each_query(const Block& block, const Tile& tile,
                                           Visit visit) const {
  const Extents shape = block.tile;
  const Place* places[kAxes];
  int counts[kAxes];
  for (int a = 0; a < kAxes; ++a) {
    places[a] = places_[a].data() + tile.origin[a];
    counts[a] = lesser(shape[a], block.queries[a].count - tile.origin[a]);
  }
  for (int i0 = 0; i0 < counts[0]; ++i0) {
    for (int i1 = 0; i1 < counts[1]; ++i1) {
      const Place first = places[0][i0], second = places[1][i1];
      const int line = (i0 * shape[1] + i1) * shape[2];
      for (int i2 = 0; i2 < counts[2]; ++i2) visit(line + i2, first, second, places[2][i2]);
    }
  }
}

void Tiles::fill(const LocalAttention& p, const Block& block, Tile& tile) const {
  Lanes owned = 0, real = 0;
  for_each_query(block, tile, [&](int lane, const Place& a, const Place& b, const Place& c) {
    tile.rows[lane] = a.row + b.row + c.row;
    const bool present = a.present & b.present & c.present;
    owned |= Lanes{1} << lane;
    real |= Lanes{present && is_real(p.data, a.key + b.key + c.key)} << lane;
  });
  tile.owned = owned;
  tile.real = real;
  if (!real || (!p.data.global_mask && !p.data.segment_ids && !p.data.dropout_seeds)) return;

  for_each_query(block, tile, [&](int lane, const Place& a, const Place& b, const Place& c) {
    if (!tile.is_real(lane)) return;
    const int64_t key = a.key + b.key + c.key;
    if (p.data.global_mask && is_global(p.data, key) && !block.global) {
      tile.real &= ~(Lanes{1} << lane);
      tile.owned &= ~(Lanes{1} << lane);
    }
    if (p.data.segment_ids) tile.segments[lane] = p.data.segment_ids[key];
    if (p.data.dropout_seeds) {
      const uint32_t seed = p.data.dropout_seeds[(block.example * p.heads + block.head) * 2];
      tile.dropout_codes[lane] = token_code(seed, a.token, b.token, c.token);
    }
  });
}

}  // namespace jax_attn::cpu
