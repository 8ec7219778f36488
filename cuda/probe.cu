#include <cuda_runtime.h>

#include "cuda/probe.h"

namespace jax_attn::cuda {

__global__ void probe(int) {}

void (*const probe_kernel)(int) = probe;

}  // namespace jax_attn::cuda
