// The kernels that come closest to the limits of registers and shared memory.
#include "cuda/local/halves/kernel_set.cuh"
#include "cuda/local/kernel_set.cuh"
#include "cuda/local/small/kernel_set.cuh"
#include "cuda/local/tangent.cuh"

namespace jax_attn::cuda {

#define INSTANTIATE(Math, role, variant, dim)                              \
  template __global__ void tiled<Math, Role::role, Variant::variant, dim>( \
      const __grid_constant__ Pass)

INSTANTIATE(Float16, kForward, kGeneral, 256);
INSTANTIATE(Float16, kQueryGradient, kGeneral, 256);
INSTANTIATE(Float16, kKeyGradient, kGeneral, 128);
INSTANTIATE(Float16, kTangent, kGeneral, 256);
INSTANTIATE(Float16, kAv, kGeneral, 128);
INSTANTIATE(Float16, kAvt, kGeneral, 256);
template __global__ void small::persistent<Float16, Role::kForward, true, 64>(
    const __grid_constant__ small::Call);
template __global__ void small::persistent<Float16, Role::kKeyGradient, true, 64>(
    const __grid_constant__ small::Call);

// An sm_75 never launches these.
#if __CUDA_ARCH__ >= 800
INSTANTIATE(BFloat16, kForward, kWide, 128);
INSTANTIATE(BFloat16, kKeyGradient, kPlain, 128);
INSTANTIATE(Tf32x3, kKeyGradient, kGeneral, 128);
#endif

}  // namespace jax_attn::cuda
