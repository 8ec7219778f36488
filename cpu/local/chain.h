// The backward pass's work items that add to the same keys, and the sums that they share.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "cpu/local/panel.h"
#include "cpu/pages.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// All items for one example and one head of keys. They are its links, and add to it in turn.
struct Chain {
  int64_t example, kv_head;
};

// Deals the items to tracks in rotation. A track runs consecutive chains one after another, with
// one set of sums. With twice as many tracks as threads, few items wait and the sums stay cached.
class Tracks {
 public:
  Tracks(const LocalAttention& p, int64_t links, int64_t threads)
      : kv_heads_(p.kv_heads),
        chains_(p.examples * p.kv_heads),
        links_(links),
        size_(std::clamp<int64_t>(chains_, 1, 2 * threads)) {}

  int64_t size() const { return size_; }
  int64_t items() const { return round_up(chains_, size_) * links_; }

  struct Place {
    int64_t track, link;
    std::optional<Chain> chain;  // none at the end of a track that has one fewer
  };

  Place place(int64_t item) const {
    const int64_t track = item % size_, turn = item / size_;
    const int64_t chain = first_chain(track) + turn / links_;
    if (chain == first_chain(track + 1)) return {track, 0, std::nullopt};
    return {track, turn % links_, Chain{chain / kv_heads_, chain % kv_heads_}};
  }

 private:
  int64_t first_chain(int64_t track) const { return track * chains_ / size_; }

  int64_t kv_heads_, chains_, links_, size_;
};

// Sums the gradients of an array of keys and of its values.
//
// The first share of a row is stored, so the results need no clearing. In 16 bits the sums are kept
// here as float32, and each share also stores its sum's rounding, so no pass narrows them either.
class KeySums {
 public:
  KeySums(const LocalAttention& p, int64_t tokens, void* keys, void* values)
      : p_(p), keys_(keys), values_(values), reached_(keys ? tokens : 0) {
    if (p.element == Element::kFloat32) return;
    const int64_t size = reached_.size() * width();
    prefer_huge_pages(sums_.reserve(size), size * sizeof(float));
  }

  void add(Chain chain, const Visibility& panel, const PanelGradients& shares) {
    const int64_t first = first_row(chain), *rows = panel.rows(), count = panel.used();
    const int64_t ahead = rows_ahead(p_.element, p_.head_dim + p_.value_dim);
    // Rounding this product gives an exact quotient, and a 64-bit division can cost as much as a
    // row.
    const double per_row = 1.0 / p_.kv_heads;
    with_format(p_.element, [&](auto format) {
      for (int64_t j = 0, fetched = 0; j < count; ++j) {
        for (; fetched < lesser(j + ahead, count); ++fetched) prefetch(rows[fetched]);
        if (rows[j] == Visibility::kHidden) continue;
        const auto token = int64_t((rows[j] - first) * per_row + 0.5);
        add_token<decltype(format)>(token, rows[j], shares.keys.row(j), shares.values.row(j));
      }
    });
  }

  // Zeroes the rows that no query saw, and makes ready for another chain.
  void finish(Chain chain) {
    int64_t row = first_row(chain);
    for (uint8_t& reached : reached_) {
      if (!std::exchange(reached, false)) {
        clear_row(p_.element, p_.head_dim, keys_, row * p_.head_dim);
        clear_row(p_.element, p_.value_dim, values_, row * p_.value_dim);
      }
      row += p_.kv_heads;
    }
  }

 private:
  int64_t width() const { return padded(p_.head_dim) + padded(p_.value_dim); }
  int64_t first_row(Chain chain) const {
    return chain.example * int64_t(reached_.size()) * p_.kv_heads + chain.kv_head;
  }

  JAX_ATTN_INLINE void prefetch(int64_t row) const {
    prefetch_row(p_.element, keys_, row * p_.head_dim, p_.head_dim);
    prefetch_row(p_.element, values_, row * p_.value_dim, p_.value_dim);
  }

  template <class Format>
  JAX_ATTN_INLINE void add_token(int64_t token, int64_t row, const float* key, const float* value) {
    const bool reached = std::exchange(reached_[token], true);
    const auto add = [&](const float* share, int64_t dim, void* result, int64_t column) {
      if constexpr (std::is_same_v<Format, Float32>) {
        if (reached) return add_row(share, dim, static_cast<float*>(result) + row * dim);
      } else {
        float* sum = sums_.data() + token * width() + column;
        for (int64_t i = 0; i < dim; i += kWidth) {
          store(sum + i, load(share + i) + (reached ? load(sum + i) : Floats{}));
        }
        share = sum;
      }
      store_row<Format>(share, dim, result, row * dim);
    };
    add(key, p_.head_dim, keys_, 0);
    add(value, p_.value_dim, values_, padded(p_.head_dim));
  }

  const LocalAttention& p_;
  void *keys_, *values_;
  std::vector<uint8_t> reached_;  // by token
  Scratch sums_;
};

// Only the item whose turn it is may touch these.
class ChainSums {
 public:
  explicit ChainSums(const LocalBackward& call) : ChainSums(call.problem, call.gradients) {}

  KeySums& keys(KeySet set) {
    if (set == KeySet::kAdditional) return additional_;
    return set == KeySet::kAll && has_global_keys_ ? global_ : ordinary_;
  }

  // What the earlier rounds of a head's current block found for its queries.
  Scratch& queries(int64_t head) { return queries_[head % queries_.size()]; }

  void finish(Chain chain) {
    for (KeySums* sums : {&ordinary_, &global_, &additional_}) sums->finish(chain);
  }

 private:
  ChainSums(const LocalAttention& p, const LocalGradients& g)
      : ordinary_(p, p.key_count(), g.key, g.value),
        global_(p, p.key_count(), g.global_key, g.global_value),
        additional_(p, p.additional, g.additional_keys, g.additional_values),
        has_global_keys_(g.global_key),
        queries_(p.heads_per_kv_head()) {}

  KeySums ordinary_, global_, additional_;
  bool has_global_keys_;
  std::vector<Scratch> queries_;
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
