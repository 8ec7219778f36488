#include "cuda/local/kernel_set.cuh"

namespace jax_attn::cuda {

template KernelSet kernel_set<Tf32>();

}  // namespace jax_attn::cuda
