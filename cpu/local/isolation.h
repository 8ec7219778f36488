// Keeps a NaN or an infinity from the tokens that do not see it.
//
// A product takes a whole chunk, with weights of 0 for the hidden pairs, and 0 times NaN is NaN. So
// work whose results are not finite is done again with the products here, which leave those pairs
// out. They add in the same order, so the other tokens' results keep their bits.
#pragma once

#include "cpu/local/tile_math.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// `size` is a multiple of kWidth.
inline bool is_finite(const float* data, int64_t size) {
  Words nans{};
  for (int64_t i = 0; i < size; i += kWidth) nans |= Words(load(data + i) * 0.0f);
  return sum_lanes(Floats(nans)) == 0;
}

inline void clear_hidden(const Chunk& chunk, Lanes live, float* pairs, float fill = 0) {
  for_each_vector(chunk, [&](int j, int lane, int at) {
    store(pairs + at, Mask(lane, live)(chunk.keys[j], load(pairs + at), fill));
  });
}

// The halves of a word that count, where each lane sees the earlier twin or the later.
template <class Arithmetic>
JAX_ATTN_INLINE Words seen_halves(Ints sees_earlier, Ints sees_later) {
  if constexpr (Arithmetic::kPerWord == 1) return Words(sees_later);
  return (Words(sees_earlier) & kEarlierTwin) | (Words(sees_later) & kLaterTwin);
}

// As sum_keys, for the pairs that attend and whose lanes are `live`.
__attribute__((noinline)) inline void sum_seen_keys(const KeyTerms& terms, Lanes live,
                                                    const KeyRows& rows, const float* decay,
                                                    float* columns) {
  const Chunk& chunk = terms.chunk;
  with_arithmetic(rows.has_twins(), [&](auto arithmetic) {
    for (int i = 0; i < chunk.lanes; i += kWidth) {
      const int lane = chunk.first_lane + i;
      const Mask mask(lane, live);
      for (int64_t d = 0; d < rows.words(); ++d) {
        Floats x{};
        for (int j = 0; j < chunk.keys.count; ++j) {
          const Words seen = seen_halves<decltype(arithmetic)>(
              mask.among(rows.has_twins() ? terms.earlier_lanes[j] : 0),
              mask.among(chunk.keys[j].lanes));
          const Words word = Words(arithmetic.broadcast(rows.row(chunk.keys.index(j))[d])) & seen;
          x = arithmetic.multiply_add(Floats(word), load(terms.weights + j * chunk.lanes + i), x);
        }
        float* sum = columns + d * chunk.tile_lanes + lane;
        store(sum, load(sum) * load(decay + lane) + x);
      }
    }
  });
}

// As sum_lanes_into, for the same pairs.
template <class Arithmetic>
__attribute__((noinline)) void sum_seeing_lanes_into(const Chunk& chunk, Lanes live,
                                                     const float* weights, const float* lane_rows,
                                                     float scale, KeyRows& rows) {
  constexpr int kPerWord = Arithmetic::kPerWord;
  const int64_t width = padded(rows.words());
  for (int j = 0; j < chunk.keys.count; ++j) {
    const auto sees = [&](int lane) {
      return Ints{} - int32_t((chunk.keys[j].lanes & live) >> lane & 1);
    };
    for (int64_t d = 0; d < width; d += kWidth) {
      Floats x{};
      for (int i = 0; i < chunk.lanes; i += kPerWord) {
        const int lane = chunk.first_lane + i;
        const Words seen = seen_halves<Arithmetic>(sees(lane), sees(lane + kPerWord - 1));
        const Words row = Words(load(lane_rows + lane / kPerWord * width + d)) & seen;
        const float weight = weights[(j * chunk.lanes + i) / kPerWord];
        x = Arithmetic::multiply_add(Arithmetic::broadcast(weight), Floats(row), x);
      }
      add_to(rows.row(chunk.keys.index(j)) + d, x * scale);
    }
  }
}

// Takes one of the two sums over lanes. With twins it overwrites the weights.
inline void add_to_keys(const Chunk& chunk, bool has_twins, bool isolates, Lanes live,
                        float* weights, const float* lane_rows, float scale, KeyRows& sums,
                        Prefetcher& prefetcher) {
  if (has_twins) twin_weights(chunk, weights);
  with_arithmetic(has_twins, [&](auto arithmetic) {
    using Arithmetic = decltype(arithmetic);
    if (isolates) {
      sum_seeing_lanes_into<Arithmetic>(chunk, live, weights, lane_rows, scale, sums);
    } else {
      sum_lanes_into<Arithmetic>(chunk, weights, lane_rows, scale, sums, prefetcher);
    }
  });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
