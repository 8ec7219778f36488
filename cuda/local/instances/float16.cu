#include "cuda/local/kernel_set.cuh"

namespace jax_attn::cuda {

template KernelSet kernel_set<Float16>();

}  // namespace jax_attn::cuda
