// The gradient of the bias table: the sum of the logits' gradients at each displacement.
//
// A table can be larger than shared memory, so each block adds to a copy of its own in the
// workspace. One thread owns each displacement of a tile, and so the order of every sum is fixed.
#pragma once

#include "cuda/local/shared.cuh"

namespace jax_attn::cuda {

template <class C>
JAX_ATTN_DEVICE void record_logit_gradients(PairTable<C>& table, typename C::Pairs gradients) {
  using Pairs = typename C::Pairs;
  unrolled<Pairs::kRows>([&](int r) {
    unrolled<Pairs::kWidth / 2>([&](int j) {
      float* pair = &table[C::first_row() + Pairs::row(r)][Pairs::column(2 * j)];
      *reinterpret_cast<float2*>(pair) = {gradients(r, 2 * j), gradients(r, 2 * j + 1)};
    });
  });
}

// The sum over the pairs whose column is `apart` from its row within their tiles.
template <class C>
JAX_ATTN_DEVICE float sum_displacement(const PairTable<C>& table, const TileShape& rows,
                                       const TileShape& columns, const int (&apart)[kAxes]) {
  const auto end = [&](int a) { return min(columns.size(a), rows.size(a) + apart[a]); };
  float sum = 0;
  for (int c0 = max(apart[0], 0); c0 < end(0); ++c0) {
    for (int c1 = max(apart[1], 0); c1 < end(1); ++c1) {
      const int row = (c0 - apart[0]) << rows.shift[0] | (c1 - apart[1]) << rows.shift[1];
      const int column = c0 << columns.shift[0] | c1 << columns.shift[1];
      // Adjacent lanes start in adjacent columns, and so in different banks.
      for (int i = 0; i < columns.size(2); ++i) {
        const int c2 = (i + apart[2]) & (columns.size(2) - 1), r2 = c2 - apart[2];
        if (0 <= r2 && r2 < rows.size(2)) sum += table[row + r2][column + c2];
      }
    }
  }
  return sum;
}

// The whole block adds the recorded tile, whose first column has `first_ranks`, to its copy.
template <class C>
JAX_ATTN_DEVICE void sum_bias_gradient(const Pass& pass, Shared<C>& shared,
                                       const TileShape& columns,
                                       const uint32_t (&first_ranks)[kAxes]) {
  const LocalAttention& p = pass.problem;
  const TileShape& rows = pass.rows.shape;
  const auto spread = [&](int a) { return rows.size(a) + columns.size(a) - 1; };
  float* sums = pass.workspace.bias_sums + blockIdx.x * p.bias_count();

  // The pairs at or beyond each end of a sequence's table, if it clips.
  const int last = static_cast<int>(p.bias_count()) - 1;
  float2 ends = {0, 0};

#pragma unroll 1
  for (int n = threadIdx.x; n < spread(0) * spread(1) * spread(2); n += C::kThreads) {
    const int fields[kAxes] = {n / spread(2) / spread(1), n / spread(2) % spread(1), n % spread(2)};
    int apart[kAxes];
    uint32_t index = 0;
    bool is_in_table = true;
    unrolled<kAxes>([&](int a) {
      apart[a] = fields[a] - (rows.size(a) - 1);
      const uint32_t size = static_cast<uint32_t>(p.bias_shape[a]);
      const uint32_t at =
          first_ranks[a] - shared.item.rows[a].run.rank + apart[a] + p.rules[a].bias_center;
      is_in_table &= at < size;
      index = index * size + at;
    });
    if (!is_in_table && !pass.clips_bias) continue;
    const float sum = sum_displacement<C>(shared.logit_gradients, rows, columns, apart);
    const int entry = static_cast<int>(index);
    if (!pass.clips_bias || (0 < entry && entry < last)) {
      sums[index] += sum;
    } else {
      (entry <= 0 ? ends.x : ends.y) += sum;
    }
  }
  if (!pass.clips_bias) return;

  ends = {warp_sum(ends.x), warp_sum(ends.y)};
  if (lane() == 0) shared.clipped_sums[warp()] = ends;
  __syncthreads();
  if (threadIdx.x > 0) return;
  unrolled<C::kWarps - 1>([&](int w) {
    ends.x += shared.clipped_sums[w + 1].x;
    ends.y += shared.clipped_sums[w + 1].y;
  });
  sums[0] += ends.x;
  sums[last] += ends.y;
}

}  // namespace jax_attn::cuda
