// Gradients that are sums over a whole head. Each cell has a share, and those are added in order.
#pragma once

#include <vector>

#include "cpu/local/quads/strips.h"
#include "cpu/scratch.h"
#include "cpu/simd/rows.h"
#include "cpu/workers.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class CellSums {
 public:
  CellSums(int64_t heads, const Strips& strips, int64_t width)
      : heads_(heads),
        cells_(strips.cells_per_head()),
        width_(width),
        sums_(heads * cells_ * width) {}

  float* share(int64_t head, int64_t cell) { return &sums_[(head * cells_ + cell) * width_]; }

  // Calls store(head, its sums).
  template <class Store>
  void add_up(const Workers& workers, Store store) {
    if (width_ == 0) return;
    workers.for_bytes(sums_.size() * sizeof(float)).run(heads_, [&](Queue& queue) {
      for (int64_t head; queue.pop(head);) {
        float* const sum = share(head, 0);
        for (int64_t cell = 1; cell < cells_; ++cell) add_row(share(head, cell), width_, sum);
        store(head, sum);
      }
    });
  }

 private:
  const int64_t heads_, cells_, width_;
  std::vector<float> sums_;
};

struct HeadGradients {
  HeadGradients(const LocalAttention& p, const Strips& strips)
      : bias(p.examples * p.heads, strips, p.inputs.bias ? p.bias_count() : 0),
        sinks(p.examples * p.heads, strips, p.inputs.sinks ? 1 : 0),
        additional(p.examples * p.kv_heads, strips, p.additional * (p.head_dim + p.value_dim)) {}

  void store(const LocalAttention& p, const LocalGradients& gradients, const Workers& workers) {
    bias.add_up(workers, [&](int64_t head, const float* sums) {
      std::copy_n(sums, p.bias_count(), gradients.bias + head * p.bias_count());
    });
    sinks.add_up(workers, [&](int64_t head, const float* sum) { gradients.sinks[head] = *sum; });
    additional.add_up(workers, [&](int64_t head, const float* sums) {
      Scratch row(padded(p.head_dim + p.value_dim) + kWidth);
      for (int64_t j = 0; j < p.additional; ++j) {
        const int64_t at = (head / p.kv_heads * p.additional + j) * p.kv_heads + head % p.kv_heads;
        const int64_t width = p.head_dim + p.value_dim;
        load_row<Float32>(sums, j * width, width, row.data());
        store_row(p.element, row.data(), p.head_dim, gradients.additional_keys, at * p.head_dim);
        store_row(p.element, row.data() + p.head_dim, p.value_dim, gradients.additional_values,
                  at * p.value_dim);
      }
    });
  }

  CellSums bias, sinks;
  CellSums additional;  // key | value for each key, by key head
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
