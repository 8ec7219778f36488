// Stands in for cuda/ptx.cuh, which says what each function means.
#pragma once

#include <cuda_runtime.h>

#define JAX_ATTN_DEVICE __forceinline__

namespace jax_attn::cuda::ptx {

using emulator::architecture;
using emulator::commit_copies;
using emulator::from_f16;
using emulator::move_if;
using emulator::shared_address;
using emulator::shared_memory;
using emulator::to_f16;
using emulator::to_tf32;
using emulator::wait_for_copies;

JAX_ATTN_DEVICE uint32_t thread_index() { return threadIdx.x; }

template <class Argument>
JAX_ATTN_DEVICE const Argument& anew(const Argument& argument) {
  return argument;
}

JAX_ATTN_DEVICE uint32_t opaque(uint32_t x) { return x; }
JAX_ATTN_DEVICE const char* opaque(const char* x) { return x; }

template <class T>
JAX_ATTN_DEVICE T* opaque_global(T* x) {
  return x;
}

template <class Word>
JAX_ATTN_DEVICE Word shift_left(Word x, uint32_t bits) {
  return bits < 8 * sizeof(Word) ? x << bits : 0;
}

template <int kBytes>
JAX_ATTN_DEVICE void copy_async(void* shared, const void* global, int read_bytes) {
  emulator::copy_async(shared, global, kBytes, read_bytes);
}

template <int kGroups>
JAX_ATTN_DEVICE void wait_for_copy_groups() {
  emulator::wait_for_copy_groups(kGroups);
}

template <class T>
JAX_ATTN_DEVICE void assign(T (&to)[4], emulator::Four<T> from) {
  to[0] = from.a, to[1] = from.b, to[2] = from.c, to[3] = from.d;
}

JAX_ATTN_DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
  assign(m, emulator::load_matrices(row, false));
}

JAX_ATTN_DEVICE void load_matrices_transposed(uint32_t (&m)[4], const void* row) {
  assign(m, emulator::load_matrices(row, true));
}

template <emulator::Mma kKind>
JAX_ATTN_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  assign(c, emulator::mma(kKind, {c[0], c[1], c[2], c[3]}, {a[0], a[1], a[2], a[3]}, b0, b1));
}

inline constexpr auto mma_f16 = mma<emulator::Mma::kF16>;
inline constexpr auto mma_bf16 = mma<emulator::Mma::kBf16>;
inline constexpr auto mma_tf32 = mma<emulator::Mma::kTf32>;

JAX_ATTN_DEVICE void mma_f16_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  mma<emulator::Mma::kF16K8>(c, {a0, a1, 0, 0}, b, 0);
}

JAX_ATTN_DEVICE float reciprocal(float x) { return 1 / x; }

using emulator::exp2;
using emulator::pack_bf16;
using emulator::pack_f16;

}  // namespace jax_attn::cuda::ptx
