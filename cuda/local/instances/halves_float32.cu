#include "cuda/local/halves/kernel_set.cuh"

namespace jax_attn::cuda {

template TiledKernel half_kernel<Tf32>(Role, Variant, int64_t);
template TiledKernel half_kernel<Tf32x3>(Role, Variant, int64_t);

}  // namespace jax_attn::cuda
