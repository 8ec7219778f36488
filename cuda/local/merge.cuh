// Combines a pass's partial results, over its parts and the query heads that share a result.
// Gradients add up, and outputs are weighted by their log-sum-exps.
#pragma once

#include "cuda/arithmetic.cuh"
#include "cuda/local/item.cuh"
#include "cuda/local/kernels.h"

namespace jax_attn::cuda {

// The partial results of one row.
struct Partials {
  const float* first;
  int heads, parts;
  int64_t head_stride, part_stride;

  template <class Body>
  JAX_ATTN_DEVICE void for_each(Body body) const {
    for (int head = 0; head < heads; ++head) {
#pragma unroll 4
      for (int part = 0; part < parts; ++part)
        body(first + head * head_stride + part * part_stride);
    }
  }

  JAX_ATTN_DEVICE Octet sum(int at) const {
    Octet sum = {};
    for_each([&](const float* row) {
      const Octet term = Octet::load(row + at);
      unrolled<8>([&](int i) { sum.x[i] += term.x[i]; });
    });
    return sum;
  }

  JAX_ATTN_DEVICE Octet average(int at, int lse_at, float& lse) const {
    float top = -kInfinity, total = 0;
    for_each([&](const float* row) { top = fmaxf(top, row[lse_at]); });
    if (top == -kInfinity) top = 0;
    Octet sum = {};
    for_each([&](const float* row) {
      const float weight = expf(row[lse_at] - top);
      const Octet term = Octet::load(row + at);
      unrolled<8>([&](int i) { sum.x[i] += weight * term.x[i]; });
      total += weight;
    });
    const float normaliser = total == 0 ? 0 : 1 / total;
    unrolled<8>([&](int i) { sum.x[i] *= normaliser; });
    lse = top + logf(total);
    return sum;
  }
};

// A thread takes eight elements of a row.
template <class Math>
__global__ void __launch_bounds__(kFlatThreads) merge(const __grid_constant__ Pass pass) {
  const LocalAttention& p = pass.problem;
  const RowResults& results = pass.results;
  const uint32_t number = blockIdx.x / pass.blocks_per_head, example = number / results.heads;

  constexpr int kLast = kAxes - 1;
  const SetAxis<true> axis = {pass, pass.rows, example, kLast,
                              p.frames[int64_t{example} * kAxes + kLast]};
  const Interval rows =
      axis.is_listed() ? axis.ranks(axis.present()) : Interval{0, token_count(pass.rows)};
  const Run run = axis.run(rows, 0, 1);
  const int parts = pass.splitting.parts(rows.size());
  if (!pass.needs_merging(parts)) return;

  const int heads = static_cast<int>(p.heads / results.heads), width = results.partial_width(p);
  const int second_at = results.partial_offset(p, 1), lse_at = results.partial_offset(p, 2);
  const int64_t head_stride = pass.splitting.capacity * width, octets = lse_at / 8;
  for (int64_t n = int64_t{blockIdx.x % pass.blocks_per_head} * kFlatThreads + threadIdx.x;
       n < rows.size() * octets; n += int64_t{pass.blocks_per_head} * kFlatThreads) {
    const int row = static_cast<int>(n / octets), at = static_cast<int>(n % octets) * 8;
    const Partials partials = {
        pass.scratch.partials + int64_t{number} * heads * head_stride + int64_t{row} * width, heads,
        parts, head_stride, rows.size() * width};
    const int64_t token = axis.is_listed() ? axis.place(run, row) : row;
    const int64_t entry =
        (example * token_count(pass.rows) + token) * results.heads + number % results.heads;

    float lse = 0;
    const Octet octet = results.lse ? partials.average(at, lse_at, lse) : partials.sum(at);
    if (at < second_at) {
      octet.store<Math>(results.arrays[0], entry * p.head_dim + at);
    } else {
      octet.store<Math>(results.arrays[1], entry * p.value_dim + at - second_at);
    }
    if (results.lse && at == 0) results.lse[entry] = lse;
  }
}

}  // namespace jax_attn::cuda
