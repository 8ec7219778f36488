#include "cpu/local/tiles.h"

#include "common/dropout.h"

namespace jax_attn::cpu {

void Tiles::assign(const LocalAttention& problem, const Block& block) {
  arrange_lanes(block.tile);
  tiles_.clear();
  any_real_ = false;
  for (int64_t i0 = 0; i0 < block.queries[0].count; i0 += block.tile[0]) {
    for (int64_t i1 = 0; i1 < block.queries[1].count; i1 += block.tile[1]) {
      for (int64_t i2 = 0; i2 < block.queries[2].count; i2 += block.tile[2]) {
        Tile& tile = tiles_.emplace_back();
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

void Tiles::fill(const LocalAttention& p, const Block& block, Tile& tile) const {
  // Along each axis and for each offset: the token, and its share of the flat indices.
  Extents tokens[kWideTile], queries[kWideTile], keys[kWideTile];
  Lanes inside = ~Lanes{0}, present = ~Lanes{0};
  int64_t query_stride = 1, key_stride = 1;
  for (int a = kAxes - 1; a >= 0; --a) {
    const AxisFrame& frame = p.frames[block.example * kAxes + a];
    Lanes inside_axis = 0, present_axis = 0;
    for (int64_t i = 0; i < lesser(block.tile[a], block.queries[a].count - tile.origin[a]); ++i) {
      const int64_t position = block.queries[a][tile.origin[a] + i];
      if (p.dropout_seeds) tokens[i][a] = frame.token_at(position);
      queries[i][a] = (position - frame.query_origin) * query_stride;
      inside_axis |= slice(a, i);
      if (!frame.present(p.keys[a]).contains(position)) continue;
      keys[i][a] = (position - frame.key_origin) * key_stride;
      present_axis |= slice(a, i);
    }
    inside &= inside_axis;
    present &= present_axis;
    query_stride *= p.queries[a];
    key_stride *= p.keys[a];
  }

  tile.owned = inside;
  tile.real = present;
  const int64_t first_query = block.example * query_stride, heads = p.heads, head = block.head;
  for_each_lane(inside, [&](int lane) {
    const auto [i0, i1, i2] = offsets_[lane];
    const int64_t query = first_query + queries[i0][0] + queries[i1][1] + queries[i2][2];
    tile.rows[lane] = query * heads + head;
  });
  if (!p.token_mask && !p.global_mask && !p.segment_ids && !p.dropout_seeds) return;

  for_each_lane(present, [&](int lane) {
    const auto [i0, i1, i2] = offsets_[lane];
    // A query takes the masks and ids of the key at its position.
    const int64_t key = block.example * key_stride + keys[i0][0] + keys[i1][1] + keys[i2][2];
    const Lanes others = ~(Lanes{1} << lane);
    if (p.token_mask && !p.token_mask[key]) {
      tile.real &= others;
    } else if (p.global_mask && p.global_mask[key] && !block.global) {
      tile.real &= others;
      tile.owned &= others;
    }
    if (p.segment_ids) tile.segments[lane] = p.segment_ids[key];
    if (p.dropout_seeds) {
      const uint32_t seed = p.dropout_seeds[(block.example * p.heads + block.head) * 2];
      tile.dropout_codes[lane] = token_code(seed, tokens[i0][0], tokens[i1][1], tokens[i2][2]);
    }
  });
}

}  // namespace jax_attn::cpu
