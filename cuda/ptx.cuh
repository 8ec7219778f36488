// Inline PTX, one instruction to a function. The emulator replaces this header, ptx_wgmma.cuh and
// ptx_pipeline.cuh, and no other.
//
// An instruction that the architecture being compiled lacks becomes a trap. Callers avoid it by
// asking `architecture()`.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define JAX_ATTN_DEVICE __device__ __forceinline__

#if __CUDA_ARCH__ >= 800
#define JAX_ATTN_SINCE_SM80(...) __VA_ARGS__
#else
#define JAX_ATTN_SINCE_SM80(...) __trap()
#endif

namespace jax_attn::cuda::ptx {

// As in "sm_90".
JAX_ATTN_DEVICE constexpr int architecture() {
#ifdef __CUDA_ARCH__
  return __CUDA_ARCH__ / 10;
#else
  return 0;
#endif
}

// threadIdx.x, read anew. The compiler would otherwise compute all that follows from it once, ahead
// of every loop, and spill the results.
JAX_ATTN_DEVICE uint32_t thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// The same for a kernel's argument, in a loop whose phases each need all the registers. ptxas sees
// through this, and still reads the argument in place.
template <class Argument>
JAX_ATTN_DEVICE const Argument& anew(const Argument& argument) {
  uint32_t zero;
  asm volatile("mov.u32 %0, 0;" : "=r"(zero));
  return (&argument)[zero];
}

JAX_ATTN_DEVICE void* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

JAX_ATTN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// No instruction. The compiler has to hold x in a register here, and knows nothing of it after.
JAX_ATTN_DEVICE uint32_t opaque(uint32_t x) {
  asm("" : "+r"(x));
  return x;
}

JAX_ATTN_DEVICE const char* opaque(const char* x) {
  asm("" : "+l"(x));
  return x;
}

// The same for an address in global memory, which is all that the compiler then knows of it.
template <class T>
JAX_ATTN_DEVICE T* opaque_global(T* x) {
  asm("" : "+l"(x));
  __builtin_assume(__isGlobal(x));
  return x;
}

// One instruction under a predicate, in global memory. The emulator counts it as the whole warp's.
JAX_ATTN_DEVICE void move_if(bool is_wanted, float* to, const float* from) {
  if (is_wanted) *to = *from;
}

// Unlike C++'s, a shift by the whole width gives 0.
JAX_ATTN_DEVICE uint32_t shift_left(uint32_t x, uint32_t bits) {
  asm("shl.b32 %0, %0, %1;" : "+r"(x) : "r"(bits));
  return x;
}

JAX_ATTN_DEVICE unsigned long long shift_left(unsigned long long x, uint32_t bits) {
  asm("shl.b64 %0, %0, %1;" : "+l"(x) : "r"(bits));
  return x;
}

// Starts a copy that reads `read_bytes`, and writes zeros after those. L2 fetches the whole line,
// whose rest is another head's or the next step's. Only copies of 16 bytes can bypass L1.
template <int kBytes>
JAX_ATTN_DEVICE void copy_async(void* shared, const void* global, int read_bytes) {
#define JAX_ATTN_COPY(cache)                                                            \
  asm volatile("cp.async." cache ".shared.global.L2::128B [%0], [%1], %2, %3;"          \
               :                                                                        \
               : "r"(shared_address(shared)), "l"(global), "n"(kBytes), "r"(read_bytes) \
               : "memory")
  if constexpr (kBytes == 16) {
    JAX_ATTN_SINCE_SM80(JAX_ATTN_COPY("cg"));
  } else {
    JAX_ATTN_SINCE_SM80(JAX_ATTN_COPY("ca"));
  }
#undef JAX_ATTN_COPY
}

// Waits for this thread's copies. Other threads see them after a barrier.
JAX_ATTN_DEVICE void wait_for_copies() {
  JAX_ATTN_SINCE_SM80(asm volatile("cp.async.wait_all;" :: : "memory"));
}

// Makes one group of this thread's copies since the last.
JAX_ATTN_DEVICE void commit_copies() {
  JAX_ATTN_SINCE_SM80(asm volatile("cp.async.commit_group;" :: : "memory"));
}

// Until no more than the latest `kGroups` are on their way.
template <int kGroups>
JAX_ATTN_DEVICE void wait_for_copy_groups() {
  JAX_ATTN_SINCE_SM80(asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory"));
}

// Loads four matrices of 8 rows of 16 bytes. Lane l points at row l % 8 of matrix l / 8, and gets
// word l % 4 of row l / 4 of each.
JAX_ATTN_DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, after transposing each as 8 x 8 halves.
JAX_ATTN_DEVICE void load_matrices_transposed(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// c (16 x 8) += a (16 x 32 bytes) times b (32 bytes x 8).
#define JAX_ATTN_MMA(shape, type)                                      \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "   \
               "{%0, %1, %2, %3};"                                     \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

JAX_ATTN_DEVICE void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  JAX_ATTN_SINCE_SM80(JAX_ATTN_MMA("m16n8k16", "f16"));
}

JAX_ATTN_DEVICE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  JAX_ATTN_SINCE_SM80(JAX_ATTN_MMA("m16n8k16", "bf16"));
}

JAX_ATTN_DEVICE void mma_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  JAX_ATTN_SINCE_SM80(JAX_ATTN_MMA("m16n8k8", "tf32"));
}

#undef JAX_ATTN_MMA

// Half as deep, for sm_75.
JAX_ATTN_DEVICE void mma_f16_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// Conversions round to nearest. In a pair, `low` comes first in memory.
JAX_ATTN_DEVICE uint32_t pack_f16(float low, float high) {
  uint32_t pair = 0;
  JAX_ATTN_SINCE_SM80(asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)));
  return pair;
}

JAX_ATTN_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair = 0;
  JAX_ATTN_SINCE_SM80(asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)));
  return pair;
}

JAX_ATTN_DEVICE uint32_t to_tf32(float x) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));  // one instruction, where .rna takes four
#else
  JAX_ATTN_SINCE_SM80(asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x)));
#endif
  return bits;
}

JAX_ATTN_DEVICE uint16_t to_f16(float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

JAX_ATTN_DEVICE float from_f16(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Within 1 unit in the last place. Denormal arguments count as 0.
JAX_ATTN_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Within 2 units in the last place. Denormal results become 0.
JAX_ATTN_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace jax_attn::cuda::ptx

#undef JAX_ATTN_SINCE_SM80
