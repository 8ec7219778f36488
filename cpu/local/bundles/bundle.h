// A bundle is as many heads as a vector has lanes, of one example or of several.
//
// Where each query sees a whole small map, a head to each lane wastes no product, hides no pair and
// needs no sum across lanes. The price is a transpose of every row.
#pragma once

#include <algorithm>

#include "common/features.h"
#include "cpu/local/bundles/matrix.h"
#include "cpu/simd/rows.h"
#include "cpu/workers.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

constexpr int64_t kMostBundleTokens = 64;

// It does not ask how many examples there are, so that results do not depend on that.
inline bool suits_bundles(const LocalAttention& p) {
  // These keep a bundle in a second-level cache.
  constexpr int64_t kMostFloats = 4096, kMostBiasEntries = 1024;
  const int64_t tokens = p.key_count();
  if (!has_only(JAX_ATTN_PLAIN "bias ", p) || p.data.anchors || p.heads < kWidth ||
      p.heads != p.kv_heads || tokens == 0 || tokens > kMostBundleTokens ||
      tokens * (p.head_dim + p.value_dim) > kMostFloats || p.bias_count() > kMostBiasEntries) {
    return false;
  }
  for (int a = 0; a < kAxes; ++a) {
    const auto size = int32_t(p.keys[a]);
    const int64_t center = p.rules[a].bias_center;
    if (p.inputs.bias && (center < size - 1 || center + size > p.bias_shape[a])) return false;
    const Window window(p.rules[a]);
    if (p.queries[a] != size || p.rules[a].dilation != 1 || window.keys(0, size).end < size ||
        window.keys(size - 1, size).begin > 0) {
      return false;
    }
  }
  return true;
}

class Bundle {
 public:
  explicit Bundle(const LocalAttention& p)
      : p_(p), rows_(kWidth * padded(greater(p.head_dim, p.value_dim))) {
    for (int a = 0; a < kAxes; ++a) center_ = center_ * p.bias_shape[a] + p.rules[a].bias_center;
    for (int64_t token = 0; token < tokens(); ++token) {
      const int64_t line = token / p.keys[2];
      places_[token] = (line / p.keys[1] * p.bias_shape[1] + line % p.keys[1]) * p.bias_shape[2] +
                       token % p.keys[2];
    }
  }

  void assign(int64_t index) {
    first_head_ = index * kWidth;
    lanes_ = lesser(kWidth, p_.examples * p_.heads - first_head_);
    for (int lane = 0; lane < lanes_; ++lane) {
      const int64_t head = first_head_ + lane;
      first_rows_[lane] = head / p_.heads * tokens() * p_.heads + head % p_.heads;
    }
  }

  int64_t tokens() const { return p_.key_count(); }
  // Where a pair's bias lies in its head's table.
  int64_t entry(int64_t query, int64_t key) const {
    return center_ + places_[key] - places_[query];
  }

  // Calls visit(lane, the token's row in an array like the queries).
  template <class Visit>
  JAX_ATTN_INLINE void for_each_row(int64_t token, Visit visit) const {
    for (int lane = 0; lane < lanes_; ++lane) visit(lane, first_rows_[lane] + token * p_.heads);
  }

  // From an array like the queries. Lanes without a head get zeros.
  void read(const void* array, LaneMatrix to) const {
    const int64_t dim = to.columns, width = padded(dim);
    float* const rows = rows_.data();
    std::fill(rows + lanes_ * width, rows + kWidth * width, 0.0f);
    with_format(p_.element, [&](auto format) {
      for (int64_t token = 0; token < to.rows; ++token) {
        for_each_row(token, [=](int lane, int64_t row) {
          load_row<decltype(format)>(array, row * dim, dim, rows + lane * width);
        });
        transpose(rows, kWidth, width, reinterpret_cast<float*>(&to(token, 0)));
      }
    });
  }

  // The reverse. `remainder`, unless null, gets what rounding takes away.
  void write(LaneMatrix from, void* array, void* remainder = nullptr) const {
    const int64_t dim = from.columns, width = padded(dim);
    float* const rows = rows_.data();
    with_format(p_.element, [&](auto format) {
      for (int64_t token = 0; token < from.rows; ++token) {
        const auto store_rows = [&](void* to) {
          for_each_row(token, [=](int lane, int64_t row) {
            store_row<decltype(format)>(rows + lane * width, dim, to, row * dim);
          });
        };
        transpose(reinterpret_cast<const float*>(&from(token, 0)), width, kWidth, rows);
        store_rows(array);
        if (!remainder) continue;
        keep_remainders(p_.element, rows, kWidth * width);
        store_rows(remainder);
      }
    });
  }

  // From an array like the bias, to one row. Without an array it gives zeros.
  void read_table(const float* array, LaneMatrix to) const {
    std::fill_n(to.data, to.columns, Floats{});
    for (int lane = 0; array && lane < lanes_; ++lane) {
      const float* const table = array + (first_head_ + lane) * to.columns;
      for (int64_t i = 0; i < to.columns; ++i) to.data[i][lane] = table[i];
    }
  }

  void write_table(LaneMatrix from, float* array) const {
    for (int lane = 0; lane < lanes_; ++lane) {
      float* const table = array + (first_head_ + lane) * from.columns;
      for (int64_t i = 0; i < from.columns; ++i) table[i] = from.data[i][lane];
    }
  }

 private:
  const LocalAttention& p_;
  Scratch rows_;
  int64_t center_ = 0, places_[kMostBundleTokens];  // in a table of the bias
  int64_t first_head_ = 0, first_rows_[kWidth];     // the head counts those of all examples
  int lanes_ = 0;
};

// Makes a Worker(call) on each thread, and calls its run(index) for each bundle.
template <class Worker, class Call>
void for_each_bundle(const Call& call, const Workers& workers) {
  workers.run(ceil_div(call.problem.examples * call.problem.heads, kWidth), [&](Queue& queue) {
    Worker worker(call);
    for (int64_t index; queue.pop(index);) worker.run(index);
  });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
