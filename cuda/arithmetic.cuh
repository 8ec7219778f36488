// The four ways to multiply on tensor cores. Each has:
//
//   kBytes          the size of a stored element
//   kArchitecture   the oldest that can run it
//   operand(word)   what `mma` takes for four stored bytes
//   mma(c, a, b..)  c (16 x 8) += a (16 x 32 bytes) times b (32 bytes x 8), summed in float32
//
// `mma<true>` is for a transposed product: each element then gets the bits that it would get from
// `mma<false>` with a and b swapped, so a recomputed score equals the original.
#pragma once

#include "cuda/warp.cuh"

namespace jax_attn::cuda {

struct Float16 {
  static constexpr int kBytes = 2, kArchitecture = 75;
  using Operand = uint32_t;

  JAX_ATTN_DEVICE static Operand operand(uint32_t word) { return word; }

  JAX_ATTN_DEVICE static uint32_t pack(float low, float high) {
    if (ptx::architecture() >= 80) return ptx::pack_f16(low, high);
    return ptx::to_f16(low) | uint32_t{ptx::to_f16(high)} << 16;
  }
  JAX_ATTN_DEVICE static float widen(uint16_t bits) { return ptx::from_f16(bits); }

  template <bool kTransposed>
  JAX_ATTN_DEVICE static void mma(float (&c)[4], const Operand (&a)[4], Operand b0, Operand b1) {
    if (ptx::architecture() >= 80) return ptx::mma_f16(c, a, b0, b1);
    ptx::mma_f16_k8(c, a[0], a[1], b0);
    ptx::mma_f16_k8(c, a[2], a[3], b1);
  }
};

struct BFloat16 {
  static constexpr int kBytes = 2, kArchitecture = 80;
  using Operand = uint32_t;

  JAX_ATTN_DEVICE static Operand operand(uint32_t word) { return word; }
  JAX_ATTN_DEVICE static uint32_t pack(float low, float high) { return ptx::pack_bf16(low, high); }
  JAX_ATTN_DEVICE static float widen(uint16_t bits) {
    return __uint_as_float(uint32_t{bits} << 16);
  }

  template <bool kTransposed>
  JAX_ATTN_DEVICE static void mma(float (&c)[4], const Operand (&a)[4], Operand b0, Operand b1) {
    ptx::mma_bf16(c, a, b0, b1);
  }
};

struct Tf32 {
  static constexpr int kBytes = 4, kArchitecture = 80;
  using Operand = uint32_t;

  // Left alone, the tensor core would truncate, and shrink every product.
  JAX_ATTN_DEVICE static Operand operand(uint32_t word) {
    return ptx::to_tf32(__uint_as_float(word));
  }

  template <bool kTransposed>
  JAX_ATTN_DEVICE static void mma(float (&c)[4], const Operand (&a)[4], Operand b0, Operand b1) {
    ptx::mma_tf32(c, a, b0, b1);
  }
};

// Float32 accuracy from three TF32 products, with each number split into a head and a tail.
struct Tf32x3 {
  static constexpr int kBytes = 4, kArchitecture = 80;
  struct Operand {
    uint32_t head, tail;
  };

  JAX_ATTN_DEVICE static Operand operand(uint32_t word) {
    // The conversion leaves the last 13 bits undefined.
    const float head = __uint_as_float(ptx::to_tf32(__uint_as_float(word)) & ~0x1fffu);
    return {__float_as_uint(head), ptx::to_tf32(__uint_as_float(word) - head)};
  }

  template <bool kTransposed>
  JAX_ATTN_DEVICE static void mma(float (&c)[4], const Operand (&a)[4], Operand b0, Operand b1) {
    const uint32_t heads[4] = {a[0].head, a[1].head, a[2].head, a[3].head};
    const uint32_t tails[4] = {a[0].tail, a[1].tail, a[2].tail, a[3].tail};
    float sum[4] = {};
    if (kTransposed) ptx::mma_tf32(sum, heads, b0.tail, b1.tail);
    ptx::mma_tf32(sum, tails, b0.head, b1.head);
    if (!kTransposed) ptx::mma_tf32(sum, heads, b0.tail, b1.tail);
    ptx::mma_tf32(sum, heads, b0.head, b1.head);
    // The tensor core's own additions truncate, which would bias a long sum.
    unrolled<4>([&](int i) { c[i] += sum[i]; });
  }
};

// What rounding to an operand takes away.
template <class Math>
JAX_ATTN_DEVICE float remainder_of(float x) {
  if constexpr (Math::kBytes == 2) {
    return x - Math::widen(Math::pack(x, 0) & 0xffff);
  } else {
    return x - __uint_as_float(Tf32x3::operand(__float_as_uint(x)).head);
  }
}

// The largest power of 2 that is at most `x`, which is positive and normal.
JAX_ATTN_DEVICE float power_below(float x) {
  return __uint_as_float(__float_as_uint(x) & 0x7f800000);
}

// For a power of 2 from 2^-126 to 2^126.
JAX_ATTN_DEVICE float inverse_of_power(float x) {
  return __uint_as_float(2 * __float_as_uint(1) - __float_as_uint(x));
}

// Eight adjacent elements, the unit in which results reach global memory.
struct Octet {
  float x[8];

  JAX_ATTN_DEVICE void operator+=(const Octet& other) {
    unrolled<8>([&](int i) { x[i] += other.x[i]; });
  }

  template <class Math>
  JAX_ATTN_DEVICE static Octet load(const void* array, int64_t index) {
    const uint4* from = static_cast<const uint4*>(array) + index / 8 * (Math::kBytes / 2);
    Octet octet;
    unrolled<Math::kBytes / 2>([&](int part) {
      const uint4 four = from[part];
      const uint32_t words[4] = {four.x, four.y, four.z, four.w};
      unrolled<4>([&](int i) {
        if constexpr (Math::kBytes == 4) {
          octet.x[4 * part + i] = __uint_as_float(words[i]);
        } else {
          octet.x[2 * i] = Math::widen(words[i] & 0xffff);
          octet.x[2 * i + 1] = Math::widen(words[i] >> 16);
        }
      });
    });
    return octet;
  }

  template <class Math>
  JAX_ATTN_DEVICE void store(void* array, int64_t index) const {
    uint4* to = static_cast<uint4*>(array) + index / 8 * (Math::kBytes / 2);
    const auto word = [&](int i) {
      if constexpr (Math::kBytes == 4) {
        return __float_as_uint(x[i]);
      } else {
        return Math::pack(x[2 * i], x[2 * i + 1]);
      }
    };
    unrolled<Math::kBytes / 2>([&](int part) {
      to[part] = {word(4 * part), word(4 * part + 1), word(4 * part + 2), word(4 * part + 3)};
    });
  }

  // Stores what `store` rounds away, unless `array` is null.
  template <class Math>
  JAX_ATTN_DEVICE void store_remainder(void* array, int64_t index) const {
    if constexpr (Math::kBytes == 2) {
      if (!array) return;
      Octet rest;
      unrolled<4>([&](int i) {
        const uint32_t rounded = Math::pack(x[2 * i], x[2 * i + 1]);
        rest.x[2 * i] = x[2 * i] - Math::widen(rounded & 0xffff);
        rest.x[2 * i + 1] = x[2 * i + 1] - Math::widen(rounded >> 16);
      });
      rest.store<Math>(array, index);
    }
  }
};

// For `Octet`s in arrays that are float32 whatever the arithmetic.
struct Float32 {
  static constexpr int kBytes = 4;
};

}  // namespace jax_attn::cuda
