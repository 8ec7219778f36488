// Builds one arithmetic's kernels for small windows.
#pragma once

#include "cuda/local/planning.cuh"
#include "cuda/local/small/backward.cuh"
#include "cuda/local/small/forward.cuh"
#include "cuda/local/small/halves.cuh"
#include "cuda/local/small/visits.cuh"

namespace jax_attn::cuda::small {

// An sm_75 has the shared memory for few of those anyway, and would spill.
#if __CUDA_ARCH__ == 750
constexpr int kBlocksOfLargeHeads = 2;
#else
constexpr int kBlocksOfLargeHeads = kBlocks;
#endif

template <class Math, Role kRole, bool kBiased, int kDim>
__global__ void __launch_bounds__(kThreads, kDim > kLeastDim ? kBlocksOfLargeHeads : kBlocks)
    persistent(const __grid_constant__ Call call) {
  using C = Config<Math, kRole, kBiased, kDim>;
  if (ptx::architecture() < Math::kArchitecture) return __trap();
  Item& item = *shared_at<Item>(0);
  if (threadIdx.x < kLanes)
    plan_item<C>(call.pass, blockIdx.x, blockIdx.x % call.pass.blocks_per_head, item);
  if (kBiased && kRole == Role::kQueryGradient && call.pass.sums_bias) clear_cells(call.layout);
  if (kRole == Role::kQk) fill_scores(call);
  __syncthreads();

  const Survey<C> survey(call, item);
  for_each_visit(call, survey, [&](const Visit& visit) {
    if constexpr (kRole == Role::kForward) {
      attend(call, survey, visit);
    } else if constexpr (kRole == Role::kQk) {
      score_slots(call, survey, visit);
    } else if constexpr (is_half(kRole)) {
      sum_over_slots(call, survey, visit);
    } else {
      differentiate(call, survey, visit);
    }
  });
}

template <class Math, Role kRole>
Kernel with_role(bool is_biased, int64_t dim) {
  constexpr bool kBiased = !is_half(kRole);  // no half has a bias
  if (dim > kLeastDim) {
    return is_biased ? persistent<Math, kRole, kBiased, kMaxDim>
                     : persistent<Math, kRole, false, kMaxDim>;
  }
  return is_biased ? persistent<Math, kRole, kBiased, kLeastDim>
                   : persistent<Math, kRole, false, kLeastDim>;
}

template <class Math>
Kernel find_kernel(Role role, bool is_biased, int64_t dim) {
  if (role == Role::kForward) return with_role<Math, Role::kForward>(is_biased, dim);
  if (role == Role::kQk) return with_role<Math, Role::kQk>(is_biased, dim);
  if (role == Role::kAv) return with_role<Math, Role::kAv>(is_biased, dim);
  if (role == Role::kAvt) return with_role<Math, Role::kAvt>(is_biased, dim);
  if (role == Role::kKeyGradient) return with_role<Math, Role::kKeyGradient>(is_biased, dim);
  return with_role<Math, Role::kQueryGradient>(is_biased, dim);
}

}  // namespace jax_attn::cuda::small
