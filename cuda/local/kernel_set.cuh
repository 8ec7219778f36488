// Builds one arithmetic's kernels. Each has a file in instances/, so that they compile in parallel.
#pragma once

#include "cuda/local/backward.cuh"
#include "cuda/local/forward.cuh"
#include "cuda/local/kernels.h"
#include "cuda/local/merge.cuh"
#include "cuda/local/planning.cuh"
#include "cuda/local/statistics.cuh"

namespace jax_attn::cuda {

// In tangent.cuh and halves/, which only their own instances include.
template <class C>
JAX_ATTN_DEVICE void push_forward(const Pass& pass, Shared<C>& shared);
template <class C>
JAX_ATTN_DEVICE void score_slots(const Pass& pass, Shared<C>& shared);
template <class C>
JAX_ATTN_DEVICE void sum_over_slots(const Pass& pass, Shared<C>& shared);

template <class Math, Role kRole, Variant kVariant, int kDim>
__global__ void __launch_bounds__((Config<Math, kRole, kVariant, kDim>::kThreads),
                                  (Config<Math, kRole, kVariant, kDim>::kBlocks))
    tiled(const __grid_constant__ Pass pass) {
  using C = Config<Math, kRole, kVariant, kDim>;
  if (ptx::architecture() < Math::kArchitecture) return __trap();
  Shared<C>& shared = Shared<C>::get();
  for_each_item<C>(pass, shared.work.item, [&] {
    if constexpr (kRole == Role::kForward) {
      attend(pass, shared);
    } else if constexpr (kRole == Role::kTangent) {
      push_forward(pass, shared);
    } else if constexpr (kRole == Role::kQk) {
      score_slots(pass, shared);
    } else if constexpr (is_half(kRole)) {
      sum_over_slots(pass, shared);
    } else {
      differentiate(pass, shared);
    }
  });
}

template <class Math>
constexpr bool is_built(Role role, Variant variant, int dim) {
  if (variant == Variant::kWide) {
    return Math::kBytes == 2 && role == Role::kForward && (dim == 64 || dim == 128);
  }
  if (role == Role::kTangent) return variant == Variant::kGeneral || Math::kBytes == 2;
  // These wait for memory, which leaves time for the features' branches.
  if (is_half(role)) return variant == Variant::kGeneral;
  // Beside three products for each one, the features' branches cost nothing.
  return variant == Variant::kGeneral || !std::is_same_v<Math, Tf32x3>;
}

template <class Math, Role kRole, Variant kVariant, int kDim = kLeastDim>
TiledKernel with_dim(int64_t dim) {
  if constexpr (kDim < kMaxDim) {
    if (dim > kDim) return with_dim<Math, kRole, kVariant, 2 * kDim>(dim);
  }
  if constexpr (is_built<Math>(kRole, kVariant, kDim)) {
    return Shared<Config<Math, kRole, kVariant, kDim>>::describe(
        tiled<Math, kRole, kVariant, kDim>);
  } else {
    return {};
  }
}

template <class Math, Role kRole>
TiledKernel with_variant(Variant variant, int64_t dim) {
  if (variant == Variant::kPlain) return with_dim<Math, kRole, Variant::kPlain>(dim);
  if (variant == Variant::kWide) return with_dim<Math, kRole, Variant::kWide>(dim);
  return with_dim<Math, kRole, Variant::kGeneral>(dim);
}

template <class Math>
TiledKernel with_role(Role role, Variant variant, int64_t dim) {
  if (role == Role::kForward) return with_variant<Math, Role::kForward>(variant, dim);
  if (role == Role::kTangent) return tangent_kernel<Math>(variant, dim);
  if (is_half(role)) return half_kernel<Math>(role, variant, dim);
  if (role == Role::kKeyGradient) return with_variant<Math, Role::kKeyGradient>(variant, dim);
  return with_variant<Math, Role::kQueryGradient>(variant, dim);
}

template <class Math>
KernelSet kernel_set() {
  return {Math::kArchitecture, with_role<Math>, query_statistics<Math>, merge<Math>};
}

}  // namespace jax_attn::cuda
