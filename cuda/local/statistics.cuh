// What the backward pass needs of each query, gathered once.
#pragma once

#include <type_traits>

#include "cuda/arithmetic.cuh"
#include "cuda/local/kernels.h"

namespace jax_attn::cuda {

// A quad takes a query. The baseline is the output's cotangent dotted with the output, less the
// cotangent of the log-sum-exp.
template <class Math>
__global__ void __launch_bounds__(kFlatThreads)
    query_statistics(const __grid_constant__ StatisticsCall call) {
  constexpr int kQuads = kFlatThreads / 4;
  for (int64_t first = int64_t{blockIdx.x} * kQuads; first < call.count;
       first += int64_t{gridDim.x} * kQuads) {
    const int64_t query = first + threadIdx.x / 4;
    const float lse = query < call.count ? call.results.lse[query] : -kInfinity;
    // The cotangents of a query that sees nothing may be anything.
    const bool sees = lse != -kInfinity;

    float dot = 0;
    for (int at = 8 * lane_in_quad(); sees && at < call.value_dim; at += 32) {
      const Octet out = Octet::load<Math>(call.results.out, query * call.value_dim + at);
      Octet d_out = Octet::load<Math>(call.cotangents.out, query * call.value_dim + at);
      unrolled<8>([&](int i) {
        // Rounded as in the products from which the baseline is subtracted, so that it cancels.
        if (std::is_same_v<Math, Tf32>) d_out.x[i] = as_tf32(d_out.x[i]);
        dot += out.x[i] * d_out.x[i];
      });
    }
    dot = quad_sum(dot);
    if (query < call.count && lane_in_quad() == 0) {
      call.statistics[query] = sees ? QueryStatistics{lse, dot - call.cotangents.lse[query]}
                                    : QueryStatistics{kInfinity, 0};
    }
  }
}

}  // namespace jax_attn::cuda
