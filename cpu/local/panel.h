// A panel's keys, values and bias as contiguous rows, with their tangents or the sums of their
// gradients.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "cpu/local/prefetcher.h"
#include "cpu/local/visibility.h"
#include "cpu/scratch.h"
#include "cpu/simd/arithmetic.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// How far a loop that does little but move rows prefetches.
inline int64_t rows_ahead(Element element, int64_t dim) {
  return ceil_div(8192, dim * element_bytes(element));
}

// How a row of a buffer becomes a row of 32-bit words.
struct RowFormat {
  enum Twinning {
    kNone,
    kAlongDims,  // for dot products. This is the row as it lies, so it is read as float32
    kAlongKeys,  // for sums over keys. A row's earlier twins are the row before it
  };

  RowFormat(Element stored, int64_t dim, Twinning how = kNone)
      : element(how == kAlongDims ? Element::kFloat32 : stored),
        words(how == kAlongDims ? dim / 2 : dim),
        twinning(how) {}

  Element element;
  int64_t words;
  Twinning twinning;
};

// The formats of one call's rows.
struct Formats {
  // The gradient of a bias or a sink is float32, and finer than rounded weights would leave it.
  Formats(const LocalAttention& p, bool prefers_twins, bool trains)
      : has_twins(kHasTwins && prefers_twins && p.element == Element::kBFloat16 &&
                  p.head_dim % 2 == 0 && p.value_dim % 2 == 0 &&
                  !(trains && (p.inputs.bias || p.inputs.dense_bias || p.inputs.sinks))),
        element(p.element) {}

  RowFormat to_dot(int64_t dim) const {
    return {element, dim, has_twins ? RowFormat::kAlongDims : RowFormat::kNone};
  }
  RowFormat to_sum(int64_t dim) const {
    return {element, dim, has_twins ? RowFormat::kAlongKeys : RowFormat::kNone};
  }

  bool has_twins;
  Element element;
};

// One row for each key of a panel.
class KeyRows {
 public:
  explicit KeyRows(RowFormat format) : format_(format), stride_(padded(format.words)) {
    // Rows a large power of two apart would compete for a few cache sets.
    if (stride_ % 128 == 0) stride_ += 16;
  }

  Element element() const { return format_.element; }
  int64_t words() const { return format_.words; }
  bool has_twins() const { return format_.twinning != RowFormat::kNone; }
  int64_t stride() const { return stride_; }
  float* row(int64_t index) const { return rows_.data() + index * stride_; }

  void reserve(const Visibility& keys) { rows_.reserve(keys.size() * stride_); }

  // Packs the keys that are not hidden. Rows before `fetched_end` have been prefetched.
  void pack(const Visibility& keys, Interval part, int64_t fetched_end, const void* buffer) {
    const Element element = format_.element;
    const int64_t dim = words(), stride = stride_, *rows = keys.rows();
    const int64_t ahead = rows_ahead(element, dim);
    const bool follows_rows = kHasTwins && format_.twinning == RowFormat::kAlongKeys;
    with_format(element, [&](auto format) {
      float* to = row(part.begin);
      for (int64_t j = part.begin, fetched = fetched_end; j < part.end; ++j, to += stride) {
        for (; fetched < lesser(j + ahead, part.end); ++fetched) {
          prefetch_row(element, buffer, rows[fetched] * dim, dim);
        }
        if (rows[j] == Visibility::kHidden) continue;
        load_row<decltype(format)>(buffer, rows[j] * dim, dim, to);
        if (!follows_rows || j == 0 || rows[j - 1] == Visibility::kHidden) continue;
        for (int64_t d = 0; d < dim; d += kWidth) {
          store(to + d, Twins::of_exact(load(to - stride + d), load(to + d)));
        }
      }
    });
  }

  void clear(const Visibility& keys) {
    std::fill_n(rows_.reserve(keys.size() * stride_), keys.used() * stride_, 0.0f);
  }

 private:
  RowFormat format_;
  int64_t stride_;
  Scratch rows_;
};

// The arrays that a set's keys and values come from, among the inputs or their tangents.
inline std::pair<const void*, const void*> key_arrays(const LocalAttention& p,
                                                      const LocalInputs& arrays, KeySet set) {
  if (set == KeySet::kAdditional) return {arrays.additional_keys, arrays.additional_values};
  if (set == KeySet::kAll && p.inputs.global_key) return {arrays.global_key, arrays.global_value};
  return {arrays.key, arrays.value};
}

template <class Arrays>
auto* query_array(const LocalAttention& p, const Arrays& arrays, const Block& block) {
  return block.global && p.inputs.global_query ? arrays.global_query : arrays.query;
}

// Among the heads of all examples.
inline int64_t head_number(const LocalAttention& problem, const Block& block) {
  return block.example * problem.heads + block.head;
}

inline int64_t bias_offset(const LocalAttention& problem, const Block& block) {
  return head_number(problem, block) * problem.bias_count();
}

// Rows that are packed from one of the call's arrays. Without an array there are none.
struct PackedRows : KeyRows {
  using KeyRows::KeyRows;

  void assign(const Visibility& keys, const void* array) {
    source = array;
    if (source) reserve(keys);
  }

  const void* source = nullptr;
};

// Keys are packed as chunks come to need them, so that fetching them overlaps the arithmetic.
class PackedPanel {
 public:
  // Forwards, values are summed. Backwards they are dotted, and keys are both.
  PackedPanel(const LocalAttention& p, Formats formats, bool is_backward)
      : keys(formats.to_dot(p.head_dim)),
        values(is_backward ? formats.to_dot(p.value_dim) : formats.to_sum(p.value_dim)),
        key_tangents(formats.to_dot(p.head_dim)),
        value_tangents(formats.to_sum(p.value_dim)),
        is_backward_(is_backward) {
    if (is_backward && formats.has_twins) twinned_keys_.emplace(formats.to_sum(p.head_dim));
  }

  const KeyRows& keys_to_sum() const { return twinned_keys_ ? *twinned_keys_ : keys; }

  void assign(const LocalAttention& p, const Block& block, const Tiles& tiles, const Panel& panel) {
    set = panel.set;
    visibility.assign(p, block, tiles, panel);
    const auto [key_array, value_array] = key_arrays(p, p.inputs, set);
    keys.assign(visibility, key_array);
    values.assign(visibility, value_array);
    if (twinned_keys_) twinned_keys_->reserve(visibility);
    packed_ = fetched_ = needed_ = wanted_ = 0;
    share_ = ceil_div(visibility.size(), tiles.size());
    has_dense_bias = p.inputs.dense_bias && set != KeySet::kAdditional;
    has_bias = p.inputs.bias && set == KeySet::kWindow;
    if (has_bias) {
      visibility.spread_bias(p.inputs.bias + bias_offset(p, block),
                             bias.reserve(visibility.bias_rows() * tiles.lanes()));
    }
  }

  // After `assign`, in a tangent pass.
  void assign_tangents(const LocalAttention& p, const LocalInputs& tangents, const Block& block,
                       const Tiles& tiles) {
    const auto [key_array, value_array] = key_arrays(p, tangents, set);
    key_tangents.assign(visibility, key_array);
    value_tangents.assign(visibility, value_array);
    has_bias_tangent = has_bias && tangents.bias;
    if (has_bias_tangent) {
      visibility.spread_bias(tangents.bias + bias_offset(p, block),
                             bias_tangent.reserve(visibility.bias_rows() * tiles.lanes()));
    }
  }

  // The keys that a tile sees. Valid until the next call.
  KeyList keys_of(const Tile& tile, Prefetcher& prefetcher) {
    const KeyList visible = visibility.list(tile);
    const int count = visible.all().count;
    if (count == 0) return visible;
    fetched_ = wanted_;
    needed_ = greater(wanted_, visible.shift + visible.end);
    wanted_ = greater(needed_, lesser(needed_ + share_, visibility.used()));
    prefetcher.end_hurry();
    for_each_array([&](const PackedRows& rows) {
      prefetcher.want(rows.element(), rows.source, rows.words(), visibility.rows() + needed_,
                      wanted_ - needed_);
    });
    prefetcher.spread_over(bursts(count) * (keys.source && values.source ? 2 : 1));
    return visible;
  }

  // Before the products with some of those keys. If the tile needs more than the one before it has
  // fetched, the next ones arrive during these products.
  void pack(Keys chunk, Prefetcher& prefetcher) {
    if (packed_ == needed_) return;
    int64_t end = greater(packed_, fetched_);
    for (int j = 0; j < chunk.count; ++j) end = greater(end, chunk.index(j) + 1);
    const int64_t ahead = lesser(chunk.count, needed_ - end);
    prefetcher.end_hurry();
    for_each_array([&](PackedRows& rows) {
      rows.pack(visibility, {packed_, end}, fetched_, rows.source);
      if (ahead == 0) return;
      prefetcher.hurry(rows.element(), rows.source, rows.words(), visibility.rows() + end, ahead,
                       bursts(chunk.count));
    });
    if (twinned_keys_) twinned_keys_->pack(visibility, {packed_, end}, end, keys.source);
    packed_ = end;
    fetched_ = end + ahead;
  }

  KeySet set{};
  Visibility visibility;
  PackedRows keys, values, key_tangents, value_tangents;
  bool has_bias = false, has_dense_bias = false, has_bias_tangent = false;
  Scratch bias, bias_tangent;

 private:
  // The fewest register blocks that the products with so many keys have, for each packed array.
  int64_t bursts(int64_t count) const { return count * (is_backward_ ? 10 : 3) / 32; }

  template <class Visit>
  void for_each_array(Visit visit) {
    for (PackedRows* rows : {&values, &keys, &key_tangents, &value_tangents}) {
      if (rows->source) visit(*rows);
    }
  }

  const bool is_backward_;
  std::optional<KeyRows> twinned_keys_;
  // The ends of the keys that are packed, that are on their way to the cache, that the current tile
  // needs, and that it fetches for the next.
  int64_t packed_ = 0, fetched_ = 0, needed_ = 0, wanted_ = 0;
  int64_t share_ = 0;
};

struct PanelGradients {
  explicit PanelGradients(const LocalAttention& p)
      : keys({Element::kFloat32, p.head_dim}), values({Element::kFloat32, p.value_dim}) {}

  void clear(const PackedPanel& panel, int lanes) {
    keys.clear(panel.visibility);
    values.clear(panel.visibility);
    const int64_t bias_size = panel.has_bias ? panel.visibility.bias_rows() * lanes : 0;
    std::fill_n(bias.reserve(bias_size), bias_size, 0.0f);
  }

  KeyRows keys, values;
  Scratch bias;
};

// The panels of one round that hold any keys.
class RoundPanels {
 public:
  RoundPanels(const LocalAttention& p, Formats formats, bool is_backward)
      : problem_(p),
        panels_{{p, formats, is_backward}, {p, formats, is_backward}, {p, formats, is_backward}} {}

  void assign(const Plan& plan, const Block& block, const Tiles& tiles, int64_t round) {
    size_ = 0;
    if (!tiles.any_real()) return;
    for (const Panel& panel : plan.panels(block, round)) {
      if (volume(panel.keys) == 0) continue;
      panels_[size_].assign(problem_, block, tiles, panel);
      size_ += panels_[size_].visibility.size() > 0;
    }
  }

  int size() const { return size_; }
  PackedPanel& operator[](int i) { return panels_[i]; }

 private:
  const LocalAttention& problem_;
  PackedPanel panels_[kPanelsPerRound];
  int size_ = 0;
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
