// The shapes into which one head's work is cut.
//
// A tile is the queries that share vector registers, one to a lane. A block is a box of tiles from
// one dilation group, and one thread's unit of work. The keys that a block sees, its halo, are
// packed a panel at a time.
//
// The shapes depend on neither the batch nor the number of threads, so results do not either.
#pragma once

#include <array>

#include "common/local_attention.h"

namespace jax_attn::cpu {

using Extents = std::array<int64_t, kAxes>;

inline int64_t volume(const Extents& e) { return e[0] * e[1] * e[2]; }

// Both are whole vectors in every instruction set.
constexpr int kNarrowTile = 16, kWideTile = 32;

// The axis along which the first half of a tile's lanes lies before the second.
inline int halving_axis(const Extents& tile) { return tile[0] > 1 ? 0 : tile[1] > 1 ? 1 : 2; }

struct Tiling {
  Extents dilation;
  Extents tile, block, panel;
  Extents groups;           // dilation groups that hold a query
  Extents blocks;           // per group
  int64_t panels_per_halo;  // at most
};

Tiling choose_tiling(const LocalAttention& problem, const Extents& dilation, int vector_width);

// Whether the mask is so much smaller than the pairs that it pays to plan by it.
inline bool has_large_blocks(const LocalAttention& problem) {
  const PairLayout& mask = problem.dense_mask_layout;
  return problem.data.dense_mask &&
         int64_t{mask.query_block.value()} * mask.key_block.value() >= 64;
}

// The most keys in a panel. It bounds a thread's scratch, however wide the window is.
int64_t panel_capacity(const LocalAttention& problem);

}  // namespace jax_attn::cpu
