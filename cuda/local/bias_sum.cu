// Adds up the blocks' copies of the bias table's gradient, in their order.
#include <cuda_runtime.h>

#include "cuda/local/kernels.h"

namespace jax_attn::cuda {

__global__ void __launch_bounds__(kFlatThreads) bias_sum(const __grid_constant__ BiasSumCall call) {
  for (int64_t n = int64_t{blockIdx.x} * kFlatThreads + threadIdx.x; n < call.tables * call.entries;
       n += int64_t{gridDim.x} * kFlatThreads) {
    const int64_t first = n / call.entries * call.copy_count * call.entries + n % call.entries;
    float sum = 0;
#pragma unroll 8
    for (int copy = 0; copy < call.copy_count; ++copy)
      sum += call.copies[first + copy * call.entries];
    call.gradient[n] = sum;
  }
}

void (*const sum_bias_copies)(BiasSumCall) = bias_sum;

}  // namespace jax_attn::cuda
