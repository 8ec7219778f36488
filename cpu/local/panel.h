// A panel's keys, values and bias as contiguous float32 rows, and the sums of their gradients.
#pragma once

#include <algorithm>
#include <tuple>
#include <utility>

#include "cpu/local/prefetcher.h"
#include "cpu/local/visibility.h"
#include "cpu/scratch.h"
#include "cpu/simd/rows.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// How far a loop that does little but move rows prefetches.
inline int64_t rows_ahead(Element element, int64_t dim) {
  return ceil_div(8192, dim * element_bytes(element));
}

// One row of `dim` floats for each key of a panel.
class KeyRows {
 public:
  explicit KeyRows(int64_t dim) : dim_(dim), stride_(padded(dim)) {
    // Rows a large power of two apart would compete for a few cache sets.
    if (stride_ % 128 == 0) stride_ += 16;
  }

  int64_t dim() const { return dim_; }
  int64_t stride() const { return stride_; }
  float* row(int64_t index) const { return rows_.data() + index * stride_; }

  void reserve(const Visibility& keys) { rows_.reserve(keys.size() * stride_); }

  // Loads the keys that are not hidden. Rows before `fetched_end` have been prefetched.
  void load(const Visibility& keys, Interval part, int64_t fetched_end, Element element,
            const void* buffer) {
    const int64_t dim = dim_, stride = stride_, *rows = keys.rows();
    const int64_t ahead = rows_ahead(element, dim);
    with_format(element, [&](auto format) {
      float* to = row(part.begin);
      for (int64_t j = part.begin, fetched = fetched_end; j < part.end; ++j, to += stride) {
        for (; fetched < lesser(j + ahead, part.end); ++fetched) {
          prefetch_row(element, buffer, rows[fetched] * dim, dim);
        }
        if (rows[j] == Visibility::kHidden) continue;
        load_row<decltype(format)>(buffer, rows[j] * dim, dim, to);
      }
    });
  }

  void clear(const Visibility& keys) {
    std::fill_n(rows_.reserve(keys.size() * stride_), keys.used() * stride_, 0.0f);
  }

 private:
  int64_t dim_, stride_;
  Scratch rows_;
};

// The arrays that a set's keys and values come from.
inline std::pair<const void*, const void*> key_arrays(const LocalInputs& arrays, KeySet set) {
  if (set == KeySet::kAdditional) return {arrays.additional_keys, arrays.additional_values};
  if (set == KeySet::kAll && arrays.global_key) return {arrays.global_key, arrays.global_value};
  return {arrays.key, arrays.value};
}

template <class Arrays>
auto* query_array(const Arrays& arrays, const Block& block) {
  return block.global && arrays.global_query ? arrays.global_query : arrays.query;
}

// Among the heads of all examples.
inline int64_t head_number(const LocalAttention& problem, const Block& block) {
  return block.example * problem.heads + block.head;
}

inline int64_t bias_offset(const LocalAttention& problem, const Block& block) {
  return head_number(problem, block) * problem.bias_count();
}

// Keys are packed a share for each tile, so that fetching them overlaps the tiles' arithmetic.
class PackedPanel {
 public:
  explicit PackedPanel(const LocalAttention& p)
      : keys(p.head_dim), values(p.value_dim), element_(p.element) {}

  void assign(const LocalAttention& p, const Block& block, const Tiles& tiles, const Panel& panel) {
    set = panel.set;
    visibility.assign(p, block, tiles, panel);
    std::tie(key_buffer_, value_buffer_) = key_arrays(p.inputs, set);
    keys.reserve(visibility);
    values.reserve(visibility);
    fetched_ = {0, 0};
    share_ = ceil_div(visibility.size(), tiles.size());
    has_dense_bias = p.inputs.dense_bias && set != KeySet::kAdditional;
    has_bias = p.inputs.bias && set == KeySet::kWindow;
    if (has_bias) {
      visibility.spread_bias(p.inputs.bias + bias_offset(p, block),
                             bias.reserve(visibility.bias_rows() * tiles.lanes()));
    }
  }

  // The keys that a tile sees, packed. Valid until the next call.
  KeyList keys_of(const Tile& tile, Prefetcher& prefetcher) {
    const KeyList visible = visibility.list(tile);
    const int count = visible.all().count;
    if (count == 0) return visible;
    const int64_t end = greater(fetched_.end, visible.shift + visible.end);
    keys.load(visibility, {fetched_.begin, end}, fetched_.end, element_, key_buffer_);
    values.load(visibility, {fetched_.begin, end}, fetched_.end, element_, value_buffer_);
    fetched_ = {end, greater(end, lesser(end + share_, visibility.used()))};
    const int64_t* rows = visibility.rows() + fetched_.begin;
    prefetcher.want(element_, key_buffer_, keys.dim(), rows, fetched_.size());
    prefetcher.want(element_, value_buffer_, values.dim(), rows, fetched_.size());
    prefetcher.spread_over(count / 8);  // a register block takes up to 8 keys
    return visible;
  }

  KeySet set{};
  Visibility visibility;
  KeyRows keys, values;
  bool has_bias = false, has_dense_bias = false;
  Scratch bias;

 private:
  Element element_;
  const void *key_buffer_ = nullptr, *value_buffer_ = nullptr;
  Interval fetched_{};  // on their way to the cache; all before them are packed
  int64_t share_ = 0;
};

struct PanelGradients {
  explicit PanelGradients(const LocalAttention& p) : keys(p.head_dim), values(p.value_dim) {}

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
  explicit RoundPanels(const LocalAttention& p)
      : problem_(p), panels_{PackedPanel(p), PackedPanel(p), PackedPanel(p)} {}

  void assign(const Plan& plan, const Block& block, const Tiles& tiles, int64_t round) {
    size_ = 0;
    if (!tiles.any_real()) return;
    for (const Panel& panel : plan.panels(block, round)) {
      if (volume(panel.keys) > 0) panels_[size_++].assign(problem_, block, tiles, panel);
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
