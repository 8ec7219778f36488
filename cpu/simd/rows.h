// Moves rows between XLA's buffers, in any element type, and float32 scratch that is padded to
// whole vectors. Nothing outside a row is read or written on the buffer's side.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/simd/vector.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

typedef uint16_t Halves __attribute__((vector_size(JAX_ATTN_VECTOR_BYTES / 2)));

constexpr int32_t kFloatInfinityBits = 0x7f800000, kHalfInfinityBits = 0x7c00;
constexpr int32_t kHalfRebias = (127 - 15) << 23;

// Each format converts one vector. Narrowing rounds to the nearest, ties to even.
struct Float32 {
  using Packed = Floats;
  static JAX_ATTN_INLINE Floats widen(Floats x) { return x; }
  static JAX_ATTN_INLINE Floats narrow(Floats x) { return x; }
};

struct BFloat16 {
  using Packed = Halves;
  static JAX_ATTN_INLINE Floats widen(Halves x) {
    return Floats(__builtin_convertvector(x, Words) << 16);
  }
  static JAX_ATTN_INLINE Halves narrow(Floats x) {
    const Words bits = Words(x);
    const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Halves);
  }
};

// No step goes through a float32 denormal, since those are flushed.
struct Float16 {
  using Packed = Halves;
  static JAX_ATTN_INLINE Floats widen(Halves x) {
    const Words bits = __builtin_convertvector(x, Words);
    const Ints magnitude = Ints(bits & 0x7fff);
    const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    Ints wide = magnitude < 0x400 ? subnormal : (magnitude << 13) + kHalfRebias;
    wide = magnitude >= kHalfInfinityBits ? wide | kFloatInfinityBits : wide;
    return Floats(Words(wide) | ((bits & 0x8000) << 16));
  }
  static JAX_ATTN_INLINE Halves narrow(Floats x) {
    const Ints magnitude = Ints(x) & 0x7fffffff;
    // Beside 0.5, a float's last place is 2^-24: the addition does the rounding.
    const Ints subnormal = Ints(Floats(magnitude) + 0.5f) - Ints(splat(0.5f));
    const Ints normal = (magnitude - kHalfRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    Ints half = Floats(magnitude) < 0x1p-14f ? subnormal : normal;
    half = half < kHalfInfinityBits ? half : Ints{} + kHalfInfinityBits;
    half = x == x ? half : Ints{} + 0x7e00;
    return __builtin_convertvector(Words(half) | ((Words(x) >> 16) & 0x8000), Halves);
  }
};

// Reads `size` elements, from `offset` on, and pads them with zeros. A ragged end is a whole vector
// that overlaps the one before, since a copy of a variable length costs more than the rest.
template <class Format>
JAX_ATTN_INLINE void load_row(const void* buffer, int64_t offset, int64_t size, float* to) {
  constexpr int64_t kBytes = sizeof(typename Format::Packed) / kWidth;
  const char* from = static_cast<const char*>(buffer) + offset * kBytes;
  const auto copy = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    typename Format::Packed packed{};
    std::memcpy(&packed, from + i * kBytes, count * kBytes);
    store(to + i, Format::widen(packed));
  };
  int64_t i = 0;
  for (; i + kWidth <= size; i += kWidth) copy(i, kWidth);
  if (i == size) return;
  if (i == 0) return copy(0, size);
  store(to + i, Floats{});
  copy(size - kWidth, kWidth);
}

template <class Format>
JAX_ATTN_INLINE void store_row(const float* from, int64_t size, void* buffer, int64_t offset) {
  constexpr int64_t kBytes = sizeof(typename Format::Packed) / kWidth;
  char* to = static_cast<char*>(buffer) + offset * kBytes;
  const auto copy = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    const auto packed = Format::narrow(load(from + i));
    std::memcpy(to + i * kBytes, &packed, count * kBytes);
  };
  if (size < kWidth) return copy(0, size);
  for (int64_t i = 0; i + kWidth < size; i += kWidth) copy(i, kWidth);
  copy(size - kWidth, kWidth);
}

// Calls visit(format), so that a loop over short rows can choose their format once.
template <class Visit>
JAX_ATTN_INLINE void with_format(Element element, Visit visit) {
  switch (element) {
    case Element::kFloat32:
      return visit(Float32{});
    case Element::kBFloat16:
      return visit(BFloat16{});
    case Element::kFloat16:
      return visit(Float16{});
  }
}

inline void load_row(Element element, const void* buffer, int64_t offset, int64_t size, float* to) {
  with_format(element, [=](auto format) { load_row<decltype(format)>(buffer, offset, size, to); });
}

inline void store_row(Element element, const float* from, int64_t size, void* buffer,
                      int64_t offset) {
  with_format(element,
              [=](auto format) { store_row<decltype(format)>(from, size, buffer, offset); });
}

// Leaves what rounding to `element` would take away.
inline void keep_remainders(Element element, float* data, int64_t size) {
  with_format(element, [=](auto format) {
    for (int64_t i = 0; i < size; i += kWidth) {
      const Floats x = load(data + i);
      store(data + i, x - format.widen(format.narrow(x)));
    }
  });
}

inline void clear_row(Element element, int64_t size, void* buffer, int64_t offset) {
  const int64_t bytes = element_bytes(element);
  std::memset(static_cast<char*>(buffer) + offset * bytes, 0, size * bytes);
}

JAX_ATTN_INLINE void add_row(const float* from, int64_t size, float* to) {
  if (size < kWidth) {
    for (int64_t i = 0; i < size; ++i) to[i] += from[i];
    return;
  }
  const Floats last = load(to + size - kWidth) + load(from + size - kWidth);
  for (int64_t i = 0; i + kWidth < size; i += kWidth) add_to(to + i, load(from + i));
  store(to + size - kWidth, last);
}

// Calls visit(copy), where copy(from, to) moves `size` floats, at least one, and touches no others.
// A short row is two pieces that overlap, which costs far less than a call to memcpy.
template <int kPiece = kWidth, class Visit>
JAX_ATTN_INLINE void with_copy(int64_t size, Visit visit) {
  if constexpr (kPiece > 1) {
    if (size < kPiece) return with_copy<kPiece / 2>(size, visit);
  }
  visit([size](const float* from, float* to) {
    constexpr size_t kBytes = kPiece * sizeof(float);
    std::memcpy(to, from, kBytes);
    for (int64_t i = kPiece; kPiece == kWidth && i + kPiece < size; i += kPiece) {
      std::memcpy(to + i, from + i, kBytes);
      asm volatile("");  // GCC would call memcpy
    }
    std::memcpy(to + size - kPiece, from + size - kPiece, kBytes);
  });
}

inline void fill_row(float value, int64_t size, float* to) {
  if (size < kWidth) return void(std::fill_n(to, size, value));
  for (int64_t i = 0; i + kWidth < size; i += kWidth) store(to + i, splat(value));
  store(to + size - kWidth, splat(value));
}

// Into the second-level cache, which has room for more misses at once than the first.
JAX_ATTN_INLINE void prefetch_bytes(uintptr_t begin, int64_t bytes) {
  constexpr uintptr_t kLine = 64;
  for (uintptr_t at = begin & -kLine; at < begin + bytes; at += kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    asm volatile("");  // GCC deletes a loop that does nothing but prefetch
  }
}

// One head's rows lie a whole token apart, which hardware prefetchers follow poorly.
JAX_ATTN_INLINE void prefetch_row(Element element, const void* buffer, int64_t offset,
                                  int64_t size) {
  const int64_t bytes = element_bytes(element);
  prefetch_bytes(reinterpret_cast<uintptr_t>(buffer) + offset * bytes, size * bytes);
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
