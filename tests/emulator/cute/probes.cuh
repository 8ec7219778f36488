// Each wrapper of cuda/ptx.cuh in a kernel, beside the same kernel on NVIDIA's own wrapper.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/numeric_conversion.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "cuda/ptx.cuh"

namespace ptx = jax_attn::cuda::ptx;

struct Registers {
  uint32_t a[4], b[2];
  float c[4];
};

// Every operand comes from a place of its own in memory, and every result goes to one.
#define PROBE(name, ...)                                                 \
  extern "C" __global__ void name(Registers* all, const uint4* global) { \
    __shared__ uint4 rows[32];                                           \
    Registers r = all[threadIdx.x];                                      \
    auto& [a, b, c] = r;                                                 \
    uint4* row = rows + threadIdx.x;                                     \
    __VA_ARGS__;                                                         \
    all[threadIdx.x + 32] = r;                                           \
  }

#define C c[0], c[1], c[2], c[3]
#define A a[0], a[1], a[2], a[3]
#define ROW *reinterpret_cast<cute::uint128_t*>(row)

PROBE(ours_mma_f16, ptx::mma_f16(c, a, b[0], b[1]))
PROBE(swapped_mma_f16, ptx::mma_f16(c, a, b[1], b[0]))
PROBE(theirs_mma_f16, cute::SM80_16x8x16_F32F16F16F32_TN::fma(C, A, b[0], b[1], C))
PROBE(ours_mma_bf16, ptx::mma_bf16(c, a, b[0], b[1]))
PROBE(theirs_mma_bf16, cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(C, A, b[0], b[1], C))
PROBE(ours_mma_tf32, ptx::mma_tf32(c, a, b[0], b[1]))
PROBE(theirs_mma_tf32, cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(C, A, b[0], b[1], C))
PROBE(ours_mma_f16_k8, ptx::mma_f16_k8(c, a[0], a[1], b[0]))
PROBE(theirs_mma_f16_k8, cute::SM75_16x8x8_F32F16F16F32_TN::fma(C, a[0], a[1], b[0], C))

PROBE(ours_load_matrices, ptx::load_matrices(a, row))
PROBE(theirs_load_matrices, cute::SM75_U32x4_LDSM_N::copy(ROW, A))
PROBE(ours_load_matrices_transposed, ptx::load_matrices_transposed(a, row))
PROBE(theirs_load_matrices_transposed, cute::SM75_U16x8_LDSM_T::copy(ROW, A))

PROBE(ours_copy_async_16, ptx::copy_async<16>(row, global, b[0] ? 16 : 0); ptx::wait_for_copies())
PROBE(theirs_copy_async_16, cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*global, *row, b[0]);
      cute::cp_async_wait<0>())
PROBE(ours_copy_async_8, ptx::copy_async<8>(row, global, b[0] ? 8 : 0); ptx::wait_for_copies())
PROBE(theirs_copy_async_8,
      cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<uint2>::copy(*reinterpret_cast<const uint2*>(global),
                                                         *reinterpret_cast<uint2*>(row), b[0]);
      cute::cp_async_wait<0>())

template <class T>
__device__ uint32_t word(T value) {
  return *reinterpret_cast<uint32_t*>(&value);
}

PROBE(ours_pack_f16, a[0] = ptx::pack_f16(c[0], c[1]))
PROBE(theirs_pack_f16, a[0] = word(__floats2half2_rn(c[0], c[1])))
PROBE(ours_pack_bf16, a[0] = ptx::pack_bf16(c[0], c[1]))
PROBE(swapped_pack_bf16, a[0] = ptx::pack_bf16(c[1], c[0]))
PROBE(theirs_pack_bf16, a[0] = word(__floats2bfloat162_rn(c[0], c[1])))
PROBE(ours_convert_f16, a[0] = ptx::to_f16(c[1]))
PROBE(theirs_convert_f16, a[0] = __half_as_ushort(__float2half_rn(c[1])))
PROBE(ours_widen_f16, c[0] = ptx::from_f16(a[1]))
PROBE(theirs_widen_f16, c[0] = __half2float(__ushort_as_half(a[1])))
PROBE(ours_to_tf32, a[0] = ptx::to_tf32(c[0]))
PROBE(theirs_to_tf32, a[0] = word(cutlass::NumericConverter<cutlass::tfloat32_t, float>()(c[0])))
