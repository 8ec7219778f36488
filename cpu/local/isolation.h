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

inline void clear_hidden(const Chunk& chunk, Lanes live, float* pairs) {
  for_each_vector(chunk, [&](int j, int lane, int at) {
    store(pairs + at, Mask(lane, live)(chunk.keys[j], load(pairs + at), 0));
  });
}

// As sum_keys, for the pairs that attend and whose lanes are `live`.
__attribute__((noinline)) inline void sum_seen_keys(const Chunk& chunk, Lanes live,
                                                    const KeyRows& rows, const float* weights,
                                                    const float* decay, float* columns) {
  for (int i = 0; i < chunk.lanes; i += kWidth) {
    const int lane = chunk.first_lane + i;
    const Mask mask(lane, live);
    for (int64_t d = 0; d < rows.dim(); ++d) {
      Floats x{};
      for (int j = 0; j < chunk.keys.count; ++j) {
        const Floats element = splat(rows.row(chunk.keys.index(j))[d]);
        x += mask(chunk.keys[j], element, 0) * load(weights + j * chunk.lanes + i);
      }
      float* sum = columns + d * chunk.tile_lanes + lane;
      store(sum, load(sum) * load(decay + lane) + x);
    }
  }
}

// As sum_lanes_into, for the same pairs.
__attribute__((noinline)) inline void sum_seeing_lanes_into(const Chunk& chunk, Lanes live,
                                                            const float* weights,
                                                            const float* lane_rows, KeyRows& rows) {
  const int64_t width = padded(rows.dim());
  const Lanes own = ~Lanes{0} >> (kWideTile - chunk.lanes);
  for (int j = 0; j < chunk.keys.count; ++j) {
    const Lanes seeing = (chunk.keys[j].lanes & live) >> chunk.first_lane & own;
    for (int64_t d = 0; d < width; d += kWidth) {
      Floats x{};
      for_each_lane(seeing, [&](int i) {
        x += weights[j * chunk.lanes + i] * load(lane_rows + (chunk.first_lane + i) * width + d);
      });
      add_to(rows.row(chunk.keys.index(j)) + d, x);
    }
  }
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
