// Where the backward pass sums the gradients of keys and values, and in which order.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "cpu/local/panel.h"
#include "cpu/pages.h"
#include "cpu/turns.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// One example's head of keys. The work items that add to its gradients are its steps.
struct KeyHead {
  int64_t example, kv_head;
};

// Deals the items to accumulators in rotation. Each serves consecutive key heads, one after
// another. With twice as many accumulators as threads, few items wait and the sums stay cached.
class Rotation {
 public:
  Rotation(const LocalAttention& p, int64_t steps, int64_t most_accumulators)
      : kv_heads_(p.kv_heads),
        all_heads_(p.examples * p.kv_heads),
        steps_(steps),
        accumulators_(std::clamp<int64_t>(all_heads_, 1, most_accumulators)) {}

  int64_t accumulators() const { return accumulators_; }
  int64_t items() const { return round_up(all_heads_, accumulators_) * steps_; }

  struct Place {
    int64_t accumulator, step;
    std::optional<KeyHead> key_head;  // none at the end, for an accumulator that has one fewer
  };

  Place place(int64_t item) const {
    const int64_t accumulator = item % accumulators_, turn = item / accumulators_;
    const int64_t head = first_head(accumulator) + turn / steps_;
    if (head == first_head(accumulator + 1)) return {accumulator, 0, std::nullopt};
    return {accumulator, turn % steps_, KeyHead{head / kv_heads_, head % kv_heads_}};
  }

 private:
  int64_t first_head(int64_t accumulator) const { return accumulator * all_heads_ / accumulators_; }

  int64_t kv_heads_, all_heads_, steps_, accumulators_;
};

// Sums the gradients of an array of values and, unless that is null, of its keys.
//
// The first share of a row is stored, so the results need no clearing. In 16 bits the sums are kept
// here as float32, and each share also stores its sum's rounding, so no pass narrows them either.
class KeySums {
 public:
  KeySums(const LocalAttention& p, int64_t tokens, void* keys, void* values)
      : p_(p), keys_(keys), values_(values), reached_(values ? tokens : 0) {
    if (p.element == Element::kFloat32) return;
    const int64_t size = reached_.size() * width();
    prefer_huge_pages(sums_.reserve(size), size * sizeof(float));
  }

  void add(KeyHead key_head, const Visibility& panel, const PanelGradients& shares) {
    const int64_t first = first_row(key_head), *rows = panel.rows(), count = panel.used();
    const int64_t ahead = rows_ahead(p_.element, key_dim() + p_.value_dim);
    // Rounding this product gives an exact quotient, and a 64-bit division can cost as much as a
    // row.
    const double per_row = 1.0 / p_.kv_heads;
    with_format(p_.element, [&](auto format) {
      for (int64_t j = 0, fetched = 0; j < count; ++j) {
        for (; fetched < lesser(j + ahead, count); ++fetched) prefetch(rows[fetched]);
        if (rows[j] == Visibility::kHidden) continue;
        const auto token = int64_t((rows[j] - first) * per_row + 0.5);
        add_token<decltype(format)>(token, rows[j], shares, j);
      }
    });
  }

  // Zeroes the rows that no query saw, and makes ready for another key head.
  void finish(KeyHead key_head) {
    int64_t row = first_row(key_head);
    for (uint8_t& reached : reached_) {
      if (!std::exchange(reached, false)) {
        if (keys_) clear_row(p_.element, p_.head_dim, keys_, row * p_.head_dim);
        clear_row(p_.element, p_.value_dim, values_, row * p_.value_dim);
      }
      row += p_.kv_heads;
    }
  }

 private:
  int64_t key_dim() const { return keys_ ? p_.head_dim : 0; }
  int64_t width() const { return padded(key_dim()) + padded(p_.value_dim); }
  int64_t first_row(KeyHead key_head) const {
    return key_head.example * int64_t(reached_.size()) * p_.kv_heads + key_head.kv_head;
  }

  JAX_ATTN_INLINE void prefetch(int64_t row) const {
    if (keys_) prefetch_row(p_.element, keys_, row * p_.head_dim, p_.head_dim);
    prefetch_row(p_.element, values_, row * p_.value_dim, p_.value_dim);
  }

  template <class Format>
  JAX_ATTN_INLINE void add_token(int64_t token, int64_t row, const PanelGradients& shares,
                                 int64_t j) {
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
    if (keys_) add(shares.keys.row(j), p_.head_dim, keys_, 0);
    add(shares.values.row(j), p_.value_dim, values_, padded(key_dim()));
  }

  const LocalAttention& p_;
  void *keys_, *values_;
  std::vector<uint8_t> reached_;  // by token
  Scratch sums_;
};

// Only the item whose turn it is may touch these.
class Accumulator {
 public:
  Accumulator(const LocalAttention& p, const LocalGradients& g)
      : ordinary_(p, p.key_count(), g.key, g.value),
        global_(p, p.key_count(), g.global_key, g.global_value),
        additional_(p, p.additional, g.additional_keys, g.additional_values),
        has_global_keys_(g.global_key),
        queries_(p.heads_per_kv_head()) {}

  KeySums& keys(KeySet set) {
    if (set == KeySet::kAdditional) return additional_;
    return set == KeySet::kAll && has_global_keys_ ? global_ : ordinary_;
  }

  // What the earlier rounds of a head's current block found for its queries.
  Scratch& queries(int64_t head) { return queries_[head % queries_.size()]; }

  void finish(KeyHead key_head) {
    for (KeySums* sums : {&ordinary_, &global_, &additional_}) sums->finish(key_head);
  }

 private:
  KeySums ordinary_, global_, additional_;
  bool has_global_keys_;
  std::vector<Scratch> queries_;
};

constexpr int64_t kWorkersPerThread = 3;

// Gives each round of each block to a worker's run(round). If that returns true, the worker's
// add_gradients(key_head, accumulator) follows in the round's turn, on any thread. Key heads take
// their turns apart, unless all must be `in_one_order`.
template <class Worker>
void for_each_round(const LocalAttention& p, const LocalGradients& gradients, const Plan& plan,
                    const Workers& workers, bool in_one_order,
                    typename Pool<Worker>::Make make_worker) {
  const int64_t sharing = p.heads_per_kv_head();
  const int64_t steps = sharing * plan.round_slots() + 1;  // the last one finishes the sums
  const Rotation rotation(p, steps, in_one_order ? 1 : 2 * workers.threads());
  std::vector<Accumulator> sums;
  for (int64_t i = 0; i < rotation.accumulators(); ++i) sums.emplace_back(p, gradients);

  // A worker holds its item's gradients until their turn, while its thread goes on with a spare.
  Pool<Worker> pool(kWorkersPerThread * workers.threads(), std::move(make_worker));
  Turns turns(rotation.accumulators());
  workers.run(rotation.items(), [&](Queue& queue) {
    // The worker comes first, so that the item which all others wait for always has one.
    for (int64_t item; const auto worker = pool.borrow(queue);) {
      if (!queue.pop(item)) return;
      const Rotation::Place at = rotation.place(item);
      Accumulator& own = sums[at.accumulator];
      Turns::Add add;
      if (at.key_head && at.step == steps - 1) {
        add = [&own, at] { own.finish(*at.key_head); };
      } else if (at.key_head) {
        const int64_t head = at.key_head->kv_head * sharing + at.step % sharing;
        const auto round = plan.round(at.key_head->example, head, at.step / sharing);
        if (round && worker->run(*round)) {
          add = [&own, at, worker] { worker->add_gradients(*at.key_head, own); };
        }
      }
      turns.submit(item, std::move(add));
    }
  });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
