#include <cuda_runtime.h>

#include "cuda/probe.h"

namespace jax_attn::cuda {

__global__ void probe() {}

const void* probe_kernel() { return reinterpret_cast<const void*>(probe); }

}  // namespace jax_attn::cuda
