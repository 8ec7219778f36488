#include "cuda/local/halves/kernel_set.cuh"

namespace jax_attn::cuda {

template TiledKernel half_kernel<BFloat16>(Role, Variant, int64_t);

}  // namespace jax_attn::cuda
