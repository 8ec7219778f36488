// What the backward pass needs of each query, gathered once.
#pragma once

#include "cuda/arithmetic.cuh"
#include "cuda/local/kernels.h"

namespace jax_attn::cuda {

// The baseline is the output's cotangent dotted with the output, less the cotangent of the
// log-sum-exp. It is subtracted from products of the tensor cores, and cancels them exactly where
// one key has all the weight, if it is summed as they are. So a warp multiplies 16 queries'
// cotangents by their outputs, and keeps the diagonal.
template <class Math>
__global__ void __launch_bounds__(kFlatThreads)
    query_statistics(const __grid_constant__ StatisticsCall call) {
  if (ptx::architecture() < Math::kArchitecture) return __trap();
  constexpr int kQueries = kFlatThreads / kStatisticsThreads;
  const int pairs = static_cast<int>(call.value_dim * Math::kBytes / sizeof(uint2));
  for (int64_t first = int64_t{blockIdx.x} * kQueries + 16 * warp(); first < call.count;
       first += int64_t{gridDim.x} * kQueries) {
    const auto query = [&](int r) { return first + 8 * r + quad(); };
    float lse[2], dots[2][4] = {};
    unrolled<2>(
        [&](int r) { lse[r] = query(r) < call.count ? call.results.lse[query(r)] : -kInfinity; });

#pragma unroll 4
    for (int step = 0; step < pairs; step += 4) {
      typename Math::Operand d_out[4], out[4];
      unrolled<2>([&](int r) {
        // The cotangents of a query that sees nothing may be anything.
        const bool is_read = lse[r] != -kInfinity && step + lane_in_quad() < pairs;
        const auto load = [&](const void* array, typename Math::Operand(&operands)[4]) {
          const int64_t at = query(r) * pairs + step + lane_in_quad();
          const uint2 words = is_read ? static_cast<const uint2*>(array)[at] : uint2{};
          operands[r] = Math::operand(words.x);
          operands[r + 2] = Math::operand(words.y);
        };
        load(call.cotangents.out, d_out);
        load(call.results.out, out);
      });
      unrolled<2>([&](int r) { Math::template mma<false>(dots[r], d_out, out[r], out[r + 2]); });
    }

    unrolled<2>([&](int r) {
      if (query(r) >= call.count || lane_in_quad() != quad() / 2) return;
      const float dot = quad() % 2 ? dots[r][2 * r + 1] : dots[r][2 * r];
      const float d_lse = call.cotangents.lse ? call.cotangents.lse[query(r)] : 0;
      call.statistics[query(r)] = lse[r] == -kInfinity ? QueryStatistics{kInfinity, 0}
                                                       : QueryStatistics{lse[r], dot - d_lse};
    });
  }
}

}  // namespace jax_attn::cuda
