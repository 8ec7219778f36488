// Cuts a block into tiles, and finds each lane's query in the buffers.
#pragma once

#include <vector>

#include "cpu/local/plan.h"

namespace jax_attn::cpu {

// One bit for each lane of a tile.
using Lanes = uint32_t;

template <class Visit>
JAX_ATTN_INLINE void for_each_lane(Lanes lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

struct Tile {
  Extents origin;  // within the block
  Lanes owned;     // lanes whose results this block writes; a global query has a block of its own
  Lanes real;      // those of them that are not padding
  int64_t rows[kWideTile];  // in [examples, *queries, heads]
  int32_t segments[kWideTile];
  uint32_t dropout_codes[kWideTile];

  bool owns(int lane) const { return owned >> lane & 1; }
  bool is_real(int lane) const { return real >> lane & 1; }
};

class Tiles {
 public:
  void assign(const LocalAttention& problem, const Block& block);

  int lanes() const { return lanes_; }
  Lanes first_half() const { return (Lanes{1} << lanes_ / 2) - 1; }
  int64_t size() const { return size_; }
  const Tile& operator[](int64_t i) const { return tiles_[i]; }
  bool any_real() const { return any_real_; }

  // A lane's place in its tile.
  const Extents& offset(int lane) const { return offsets_[lane]; }
  // The lanes at one offset along an axis.
  Lanes slice(int axis, int64_t offset) const { return slices_[axis][offset]; }

 private:
  // One of the block's queries along one axis, with its shares of the flat indices.
  struct Place {
    int64_t row, key, token;
    bool present;
  };

  void arrange_lanes(const Extents& shape);
  void find_places(const LocalAttention& problem, const Block& block);
  template <class Visit>
  void for_each_query(const Block& block, const Tile& tile, Visit visit) const;
  void fill(const LocalAttention& problem, const Block& block, Tile& tile) const;

  std::vector<Tile> tiles_;  // only grows, since clearing a tile costs as much as filling it
  int64_t size_ = 0;
  std::array<std::vector<Place>, kAxes> places_;
  int lanes_ = 0;
  bool any_real_ = false;
  std::array<Extents, kWideTile> offsets_;
  std::array<std::array<Lanes, kWideTile>, kAxes> slices_;
};

}  // namespace jax_attn::cpu
