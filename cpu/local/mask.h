// Reads the rows of the mask that a block's queries have.
//
// The block's keys are cut down to those that some row shows, so no others are loaded. A tile's
// lanes then take their own rows. An entry may stand for one pair, or for many queries and keys.
#pragma once

#include <vector>

#include "cpu/local/tiles.h"

namespace jax_attn::cpu {

class MaskRows {
 public:
  void assign(const LocalAttention& problem, const Block& block);

  // If so, every query is shown all the keys of `shown`.
  bool is_one_row() const { return rows_.size() == 1; }

  // The stretches of `keys`, by index, that any query is shown. Valid until the next call.
  const std::vector<Interval>& shown(const Run& keys, KeySet set);

  // Finds the lanes of a tile that are shown each of `count` keys, at increasing `places`.
  void read(const Tiles& tiles, const Tile& tile, const int32_t* places, int64_t count,
            Lanes* lanes);

 private:
  struct Row {
    const uint8_t* entries;
    Interval positions;  // of its queries
  };

  int64_t column(int64_t place) const { return uint32_t(place) / key_block_; }
  void add_shown(Interval keys);

  std::vector<Row> rows_;
  std::vector<int32_t> row_of_;  // by query
  Divisor key_block_;
  int64_t key_origin_ = 0;
  Interval reach_{};  // of a window, in positions from its query
  std::vector<Interval> shown_;
  std::vector<uint8_t> in_any_row_;
  std::vector<Lanes> lanes_by_column_;
};

}  // namespace jax_attn::cpu
