// Builds one arithmetic's kernels for the halves of an attention, in files of their own in
// instances/.
#pragma once

#include "cuda/local/halves/scores.cuh"
#include "cuda/local/halves/sums.cuh"
#include "cuda/local/kernel_set.cuh"

namespace jax_attn::cuda {

template <class Math>
TiledKernel half_kernel(Role role, Variant variant, int64_t dim) {
  if (role == Role::kQk) return with_variant<Math, Role::kQk>(variant, dim);
  if (role == Role::kAv) return with_variant<Math, Role::kAv>(variant, dim);
  return with_variant<Math, Role::kAvt>(variant, dim);
}

}  // namespace jax_attn::cuda
