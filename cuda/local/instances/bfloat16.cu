#include "cuda/local/kernel_set.cuh"

namespace jax_attn::cuda {

template KernelSet kernel_set<BFloat16>();

}  // namespace jax_attn::cuda
