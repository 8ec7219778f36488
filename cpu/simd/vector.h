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

typedef int32_t UnalignedInts __attribute__((vector_size(JAX_ATTN_VECTOR_BYTES), aligned(4)));
JAX_ATTN_INLINE Ints load_ints(const int32_t* from) {
  return *reinterpret_cast<const UnalignedInts*>(from);
}
JAX_ATTN_INLINE void store_ints(int32_t* to, Ints x) { *reinterpret_cast<UnalignedInts*>(to) = x; }

// For a row of a few vectors, where the call to memset that a compiler would make costs more.
JAX_ATTN_INLINE void clear_vectors(float* to, int64_t size) {
  for (int64_t i = 0; i < size; i += kWidth) {
    store(to + i, Floats{});
    asm volatile("");
  }
}

// Subtracting zero is exact for every float, so it compiles to a bare broadcast.
JAX_ATTN_INLINE Floats splat(float x) { return x - Floats{}; }

// Gives `b` if either is NaN.
JAX_ATTN_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

constexpr int64_t padded(int64_t size) { return (size + kWidth - 1) & -kWidth; }

template <int... kLane>
JAX_ATTN_INLINE Ints lane_indices(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
using EachLane = std::make_integer_sequence<int, kWidth>;
JAX_ATTN_INLINE Ints lane_indices() { return lane_indices(EachLane{}); }

// Picks lanes by their numbers, in which those of b follow those of a.
#ifdef __clang__
#define JAX_ATTN_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define JAX_ATTN_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

// Splits a and b into blocks of kBlock lanes, and interleaves their even or their odd blocks.
template <int kBlock, bool kOdd, int... kLane>
JAX_ATTN_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return JAX_ATTN_SHUFFLE(a, b,
                          ((kLane & kBlock ? kWidth + kLane - kBlock : kLane) + kOdd * kBlock)...);
}
template <int kBlock>
JAX_ATTN_INLINE Floats even_blocks(Floats a, Floats b) {
  return interleave<kBlock, false>(a, b, EachLane{});
}
template <int kBlock>
JAX_ATTN_INLINE Floats odd_blocks(Floats a, Floats b) {
  return interleave<kBlock, true>(a, b, EachLane{});
}

// The lanes of one half of a and of b, in turns.
template <bool kSecondHalf, int... kLane>
JAX_ATTN_INLINE Floats zip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return JAX_ATTN_SHUFFLE(a, b, (kLane % 2 * kWidth + kLane / 2 + kSecondHalf * kWidth / 2)...);
}
template <bool kSecondHalf>
JAX_ATTN_INLINE Floats zip(Floats a, Floats b) {
  return zip<kSecondHalf>(a, b, EachLane{});
}

// The inverse of `zip`: the even or the odd lanes of a, and then those of b.
template <bool kOdd, int... kLane>
JAX_ATTN_INLINE Floats unzip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return JAX_ATTN_SHUFFLE(a, b, (2 * kLane + kOdd)...);
}
template <bool kOdd>
JAX_ATTN_INLINE Floats unzip(Floats a, Floats b) {
  return unzip<kOdd>(a, b, EachLane{});
}

// In each four lanes, the sums of a's two pairs of neighbours and then of b's.
template <int... kLane>
JAX_ATTN_INLINE Floats add_neighbours(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#define JAX_ATTN_SOURCE (kLane / 4 * 4 + kLane % 2 * 2 + kLane / 2 % 2 * kWidth)
  return JAX_ATTN_SHUFFLE(a, b, JAX_ATTN_SOURCE...) +
         JAX_ATTN_SHUFFLE(a, b, (JAX_ATTN_SOURCE + 1)...);
#undef JAX_ATTN_SOURCE
}
JAX_ATTN_INLINE Floats add_neighbours(Floats a, Floats b) {
  return add_neighbours(a, b, EachLane{});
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

// Transposes a dense matrix whose sides are multiples of kWidth. Each vector that starts at a
// column c goes through change(c, vector).
template <class Change>
void transpose(const float* from, int64_t rows, int64_t columns, float* to, Change change) {
  for (int64_t r = 0; r < rows; r += kWidth) {
    for (int64_t c = 0; c < columns; c += kWidth) {
      Floats square[kWidth];
      JAX_ATTN_UNROLL
      for (int i = 0; i < kWidth; ++i) square[i] = change(c, load(from + (r + i) * columns + c));
      transpose(square);
      JAX_ATTN_UNROLL
      for (int i = 0; i < kWidth; ++i) store(to + (c + i) * rows + r, square[i]);
    }
  }
}

inline void transpose(const float* from, int64_t rows, int64_t columns, float* to) {
  transpose(from, rows, columns, to, [](int64_t, Floats x) { return x; });
}

// `size` is a multiple of kWidth.
JAX_ATTN_INLINE float dot(const float* a, const float* b, int64_t size) {
  Floats sum{};
  for (int64_t i = 0; i < size; i += kWidth) sum += load(a + i) * load(b + i);
  return sum_lanes(sum);
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
