// The sinks' gradient. A sink is a logit whose value is 0, so each query adds its probability times
// minus the query's baseline.
#include "cuda/local/kernels.h"
#include "cuda/warp.cuh"

namespace jax_attn::cuda {

__global__ void __launch_bounds__(kSinkThreads) sink_sum(const __grid_constant__ SinkSumCall call) {
  const uint32_t heads = static_cast<uint32_t>(call.heads);
  const QueryStatistics* own =
      call.statistics + blockIdx.x / heads * call.queries * heads + blockIdx.x % heads;
  const float sink = call.sinks[blockIdx.x];
  float sum = 0;
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < call.queries; i += kSinkThreads) {
    const QueryStatistics query = own[i * heads];
    const float probability = exp2f((sink - query.row_max) * kLog2E - query.log2_total);
    if (!query.is_idle()) sum -= probability * query.baseline;
  }

  float* by_warp = static_cast<float*>(ptx::shared_memory());
  sum = warp_sum(sum);
  if (lane() == 0) by_warp[warp()] = sum;
  __syncthreads();
  if (warp() > 0) return;
  sum = warp_sum(lane() < kSinkThreads / kLanes ? by_warp[lane()] : 0);
  if (lane() == 0) call.gradient[blockIdx.x] = sum;
}

void (*const sum_sink_terms)(SinkSumCall) = sink_sum;

}  // namespace jax_attn::cuda
