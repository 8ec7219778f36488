#include "cpu/local/mask.h"

#include <algorithm>

namespace jax_attn::cpu {
namespace {

// Whether reading all the columns that some keys span, in vectors, beats picking out their own.
bool are_close(int64_t columns, int64_t keys) { return columns <= 16 * keys; }

}  // namespace

void MaskRows::assign(const LocalAttention& problem, const Block& block) {
  const PairLayout& layout = problem.dense_mask_layout;
  const uint8_t* matrix = problem.data.dense_mask + layout.start(block.example, block.head);
  const Anchor anchor = problem.anchor(block.example, 2);
  const Run& queries = block.queries[2];
  key_block_ = layout.key_stride == 0 ? Divisor(INT32_MAX) : layout.key_block;
  key_origin_ = anchor.key_origin;
  const Interval ranks = window_reach(problem.rules[2]);
  reach_ = {ranks.begin * queries.step, (ranks.end - 1) * queries.step};

  rows_.clear();
  row_of_.resize(queries.count);
  for (int64_t i = 0; i < queries.count; ++i) {
    const uint32_t place = queries[i] - anchor.query_origin;
    const uint8_t* entries = matrix + place / layout.query_block * layout.query_stride;
    if (i == 0 || entries != rows_.back().entries) rows_.push_back({entries, {queries[i], 0}});
    rows_.back().positions.end = queries[i] + 1;
    row_of_[i] = rows_.size() - 1;
  }
}

void MaskRows::add_shown(Interval keys) {
  if (keys.size() == 0) return;
  if (shown_.empty() || shown_.back().end < keys.begin) shown_.push_back(keys);
  shown_.back().end = keys.end;
}

const std::vector<Interval>& MaskRows::shown(const Run& keys, KeySet set) {
  shown_.clear();
  if (keys.count == 0) return shown_;
  const Interval places{keys[0] - key_origin_, keys[keys.count - 1] + 1 - key_origin_};
  const int64_t first = column(places.begin), count = column(places.end - 1) + 1 - first;
  if (!are_close(count, keys.count)) {
    for (int64_t j = 0; j < keys.count; ++j) {
      const int64_t own = column(keys[j] - key_origin_);
      const auto shows = [own](const Row& row) { return row.entries[own] != 0; };
      if (std::any_of(rows_.begin(), rows_.end(), shows)) add_shown({j, j + 1});
    }
    return shown_;
  }

  in_any_row_.assign(count, 0);
  uint8_t* __restrict const any = in_any_row_.data();
  for (const auto& [entries, positions] : rows_) {
    const Interval in_windows{positions.begin + reach_.begin - key_origin_,
                              positions.end + reach_.end - key_origin_};
    const Interval own = set == KeySet::kWindow ? intersect(places, in_windows) : places;
    if (own.size() == 0) continue;
    const int64_t end = column(own.end - 1) + 1;
    for (int64_t c = column(own.begin); c < end; ++c) any[c - first] |= entries[c];
  }
  const auto position = [&](int64_t c) { return key_origin_ + (first + c) * key_block_.value(); };
  for (int64_t c = 0; c < count;) {
    while (c < count && !any[c]) ++c;
    const int64_t begin = c;
    while (c < count && any[c]) ++c;
    add_shown(keys.within({position(begin), position(c)}));
  }
  return shown_;
}

void MaskRows::read(const Tiles& tiles, const Tile& tile, const int32_t* places, int64_t count,
                    Lanes* lanes) {
  const int64_t first = column(places[0]), columns = column(places[count - 1]) + 1 - first;
  const bool is_by_column = are_close(columns, count);
  lanes_by_column_.assign(is_by_column ? columns : 0, 0);
  Lanes* __restrict const by_column = lanes_by_column_.data();
  std::fill_n(lanes, count, 0);

  const auto row_of = [&](int lane) { return row_of_[tile.origin[2] + tiles.offset(lane)[2]]; };
  for (Lanes rest = tile.real; rest != 0;) {
    // The lanes that share a row are consecutive.
    const int32_t row = row_of(__builtin_ctz(rest));
    Lanes bits = rest;
    while (rest != 0 && row_of(__builtin_ctz(rest)) == row) rest &= rest - 1;
    bits ^= rest;
    const uint8_t* entries = rows_[row].entries;
    if (is_by_column) {
      for (int64_t c = 0; c < columns; ++c) by_column[c] |= -Lanes{entries[first + c] != 0} & bits;
    } else {
      for (int64_t j = 0; j < count; ++j)
        lanes[j] |= -Lanes{entries[column(places[j])] != 0} & bits;
    }
  }
  for (int64_t j = 0; is_by_column && j < count; ++j)
    lanes[j] = by_column[column(places[j]) - first];
}

}  // namespace jax_attn::cpu
