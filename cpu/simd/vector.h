// Vectors of the instruction set being compiled, on GCC's and Clang's vector extensions.
#pragma once

#include <cstdint>
#include <limits>
#include <utility>

#include "common/base.h"

// Register blocks only stay in registers when their loops are fully unrolled.
#define JAX_ATTN_UNROLL _Pragma("GCC unroll 16")

namespace jax_attn::cpu::JAX_ATTN_ISA {

constexpr int kWidth = JAX_ATTN_VECTOR_BYTES / sizeof(float);
constexpr int kRegisters = JAX_ATTN_VECTOR_REGISTERS;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

typedef float Floats __attribute__((vector_size(JAX_ATTN_VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(JAX_ATTN_VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(JAX_ATTN_VECTOR_BYTES)));
typedef float UnalignedFloats __attribute__((vector_size(JAX_ATTN_VECTOR_BYTES), aligned(4)));

JAX_ATTN_INLINE Floats load(const float* from) {
  return *reinterpret_cast<const UnalignedFloats*>(from);
}
JAX_ATTN_INLINE void store(float* to, Floats x) { *reinterpret_cast<UnalignedFloats*>(to) = x; }
JAX_ATTN_INLINE void add_to(float* to, Floats x) { store(to, load(to) + x); }

// Subtracting zero is exact for every float, so it compiles to a bare broadcast.
JAX_ATTN_INLINE Floats splat(float x) { return x - Floats{}; }

// Gives `b` if either is NaN.
JAX_ATTN_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

constexpr int64_t padded(int64_t size) { return round_up(size, kWidth); }

template <int... kLane>
JAX_ATTN_INLINE Ints lane_indices(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
using EachLane = std::make_integer_sequence<int, kWidth>;
JAX_ATTN_INLINE Ints lane_indices() { return lane_indices(EachLane{}); }

// Splits a and b into blocks of kBlock lanes, and interleaves their even or their odd blocks.
template <int kBlock, bool kOdd, int... kLane>
JAX_ATTN_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#define JAX_ATTN_SOURCE ((kLane & kBlock ? kWidth + kLane - kBlock : kLane) + kOdd * kBlock)
#ifdef __clang__
  return __builtin_shufflevector(a, b, JAX_ATTN_SOURCE...);
#else
  return __builtin_shuffle(a, b, Ints{JAX_ATTN_SOURCE...});
#endif
#undef JAX_ATTN_SOURCE
}
template <int kBlock>
JAX_ATTN_INLINE Floats even_blocks(Floats a, Floats b) {
  return interleave<kBlock, false>(a, b, EachLane{});
}
template <int kBlock>
JAX_ATTN_INLINE Floats odd_blocks(Floats a, Floats b) {
  return interleave<kBlock, true>(a, b, EachLane{});
}

template <int kBlock = kWidth / 2>
JAX_ATTN_INLINE float sum_lanes(Floats x) {
  if constexpr (kBlock == 0) {
    return x[0];
  } else {
    return sum_lanes<kBlock / 2>(x + odd_blocks<kBlock>(x, x));
  }
}

template <int kBlock = kWidth / 2>
JAX_ATTN_INLINE float max_lane(Floats x) {
  if constexpr (kBlock == 0) {
    return x[0];
  } else {
    return max_lane<kBlock / 2>(maximum(x, odd_blocks<kBlock>(x, x)));
  }
}

// Lane i of the result is the sum of rows[i], which is overwritten.
template <int kBlock = kWidth / 2>
JAX_ATTN_INLINE Floats sum_each(Floats (&rows)[kWidth]) {
  if constexpr (kBlock == 0) {
    return rows[0];
  } else {
    JAX_ATTN_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      const Floats a = rows[i], b = rows[i + kBlock];
      rows[i] = even_blocks<kBlock>(a, b) + odd_blocks<kBlock>(a, b);
    }
    return sum_each<kBlock / 2>(rows);
  }
}

template <int kBlock = kWidth / 2>
JAX_ATTN_INLINE void transpose(Floats (&rows)[kWidth]) {
  if constexpr (kBlock > 0) {
    JAX_ATTN_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (i & kBlock) continue;
      const Floats a = rows[i], b = rows[i + kBlock];
      rows[i] = even_blocks<kBlock>(a, b);
      rows[i + kBlock] = odd_blocks<kBlock>(a, b);
    }
    transpose<kBlock / 2>(rows);
  }
}

// Transposes a dense matrix whose sides are multiples of kWidth. Column c is multiplied by
// factors(c), which gives one float or a vector of them.
template <class Factors>
void transpose(const float* from, int64_t rows, int64_t columns, float* to, Factors factors) {
  for (int64_t r = 0; r < rows; r += kWidth) {
    for (int64_t c = 0; c < columns; c += kWidth) {
      Floats square[kWidth];
      JAX_ATTN_UNROLL
      for (int i = 0; i < kWidth; ++i) square[i] = load(from + (r + i) * columns + c) * factors(c);
      transpose(square);
      JAX_ATTN_UNROLL
      for (int i = 0; i < kWidth; ++i) store(to + (c + i) * rows + r, square[i]);
    }
  }
}

inline void transpose(const float* from, int64_t rows, int64_t columns, float* to, float factor) {
  transpose(from, rows, columns, to, [=](int64_t) { return factor; });
}

// `size` is a multiple of kWidth.
JAX_ATTN_INLINE float dot(const float* a, const float* b, int64_t size) {
  Floats sum{};
  for (int64_t i = 0; i < size; i += kWidth) sum += load(a + i) * load(b + i);
  return sum_lanes(sum);
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
