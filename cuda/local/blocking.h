// The tile sizes of each kernel. A kernel's speed and its fit on a chip both follow from these.
#pragma once

#include "common/base.h"

namespace jax_attn::cuda {

enum class Role { kForward, kQueryGradient, kKeyGradient, kTangent, kQk, kAv, kAvt };

// The halves of an attention are the products of common/products.h.
JAX_ATTN_INLINE constexpr bool is_half(Role role) {
  return role == Role::kQk || role == Role::kAv || role == Role::kAvt;
}

JAX_ATTN_INLINE constexpr bool has_keys_as_rows(Role role) {
  return role == Role::kKeyGradient || role == Role::kAvt;
}

// How many vectors a kernel reads for each row.
JAX_ATTN_INLINE constexpr int row_arrays(Role role) {
  return role == Role::kForward || role == Role::kQk ? 1 : is_half(role) ? 0 : 2;
}

// By the instruction that multiplies. The second is an H100's alone.
enum class Family { kMmaSync, kWgmma };

enum class Variant {
  kPlain,    // windows alone, with a positive scale
  kWide,     // the same with 128 rows, which halves the reads for each product
  kGeneral,  // every feature of the family. Those of mma.sync have tiles that fit every chip
};

struct Blocking {
  int rows, columns;
  int bands;          // of 16 rows, for each warp
  int shares;         // warps that divide a band's results between them
  int producers = 0;  // warps that fetch for the others. With none, each warp does both

  JAX_ATTN_INLINE constexpr int warps() const { return rows / (16 * bands) * shares; }
};

JAX_ATTN_INLINE constexpr Blocking blocking(Family family, Role role, Variant variant, int dim,
                                            int bytes) {
  if (family == Family::kWgmma) return {128, role == Role::kForward ? 128 : 64, 1, 1, 4};

  const int row_bytes = dim * bytes;
  if (variant == Variant::kWide) return {128, 64, 2, 1};

  // Beside the vectors, shared memory holds a float for each pair of a tile.
  if (is_half(role)) {
    return {role == Role::kQk && row_bytes > 512 ? 32 : 64, row_bytes <= 256 ? 64 : 32, 1, 1};
  }

  // A column has four vectors here, twice as many as in any other role.
  if (role == Role::kTangent) {
    if (variant == Variant::kPlain) return {64, row_bytes <= 128 ? 64 : 8192 / row_bytes, 1, 1};
    return {row_bytes <= 256 ? 64 : dim < 256 ? 32 : 16, row_bytes <= 128 ? 32 : 16, 1, 1};
  }

  // The gradients of a key and a value of 256 elements would fill a thread's registers.
  const int shares = role == Role::kKeyGradient && dim == 256 ? 2 : 1;
  if (variant == Variant::kGeneral) {
    const int columns = row_bytes <= 256 ? 32 : 16;
    if (role == Role::kForward)
      return {row_bytes <= 512 ? 64 : 32, row_bytes <= 128 ? 64 : columns, 1, 1};
    return {row_bytes <= 256 ? 64 : 16384 / row_bytes, columns, 1, shares};
  }

  const int widest = role == Role::kForward ? 128 : 256;
  const int columns = row_bytes <= widest ? 64 : row_bytes <= 512 ? 32 : 16;
  return {role != Role::kForward && row_bytes > 512 ? 32 : 64, columns, 1, shares};
}

}  // namespace jax_attn::cuda
