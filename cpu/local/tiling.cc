#include "cpu/local/tiling.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace jax_attn::cpu {
namespace {

// One axis of the largest dilation group.
struct GroupAxis {
  AxisRule rule;
  int64_t queries, keys;

  // Keys seen by `run` consecutive queries that start at a multiple of `run`.
  int64_t usual_halo(int64_t run) const {
    return std::min(keys, window_span(rule) + run - std::gcd(run, int64_t{rule.stride}));
  }
  // Near an edge, neighbours have the same shifted window.
  double mean_halo(int64_t run) const {
    const double own = usual_halo(1), sliding = rule.shifts ? 1 - own / keys : 1;
    return own + (usual_halo(run) - own) * sliding;
  }
  int64_t largest_halo(int64_t run) const {
    return std::min(keys, window_span(rule) + run + rule.stride - 2);
  }
};
using Group = std::array<GroupAxis, kAxes>;

double mean_halo(const Group& group, const Extents& tile) {
  double halo = 1;
  for (int a = 0; a < kAxes; ++a) halo *= group[a].mean_halo(tile[a]);
  return halo;
}

// In products of one lane with one key.
double tile_cost(const Group& group, const Extents& tile, int vector_width) {
  constexpr double kSetUpInKeys = 16;  // loading, transposing and storing a tile
  // A single vector does fewer multiply-adds for each load of a key.
  const auto rate = [=](int64_t lanes) { return lanes == vector_width ? 1.2 : 1; };
  const int64_t lanes = volume(tile);
  const double halo = mean_halo(group, tile);
  double keys = halo * rate(lanes);
  if (lanes > vector_width) {
    Extents half = tile;
    half[halving_axis(tile)] /= 2;
    const double each = mean_halo(group, half), both = 2 * each - halo;
    keys = both + (each - both) * rate(lanes / 2);
  }
  double queries = 1;
  for (int a = 0; a < kAxes; ++a) queries *= round_up(group[a].queries, tile[a]);
  return queries * (keys + kSetUpInKeys);
}

Extents choose_tile(const Group& group, int vector_width) {
  Extents best{};
  double least = std::numeric_limits<double>::infinity();
  for (int64_t lanes : {kWideTile, kNarrowTile}) {
    for (int64_t first = 1; first <= lanes; first *= 2) {
      for (int64_t second = 1; first * second <= lanes; second *= 2) {
        const Extents tile{first, second, lanes / first / second};
        if (const double cost = tile_cost(group, tile, vector_width); cost < least)
          least = cost, best = tile;
      }
    }
  }
  return best;
}

// Large blocks pack each key fewer times; small ones give every thread work on a single head.
Extents choose_block(const Group& group, const Extents& tile, int64_t queries_per_head) {
  // Packing weighs more the fewer keys a query sees.
  int64_t worthwhile = 1 << 16;
  for (const GroupAxis& axis : group) worthwhile /= axis.usual_halo(1);
  const int64_t limit = std::clamp<int64_t>(greater(queries_per_head / 8, worthwhile), 256, 1024);
  Extents block;
  for (int a = 0; a < kAxes; ++a) block[a] = round_up(group[a].queries, tile[a]);
  while (volume(block) > limit) {
    // Halve the axis where that repeats the fewest keys.
    const auto half = [&](int a) { return round_up(ceil_div(block[a], 2), tile[a]); };
    const auto repeats = [&](int a) {
      return double(group[a].usual_halo(half(a))) / group[a].usual_halo(block[a]);
    };
    int axis = -1;
    for (int a = 0; a < kAxes; ++a) {
      if (block[a] > tile[a] && (axis < 0 || repeats(a) < repeats(axis))) axis = a;
    }
    block[axis] = half(axis);
  }
  return block;
}

// Each row of the mask may show other keys, so tiles and blocks keep to few rows of so many
// queries.
void fit_to_mask(int64_t queries, Tiling& tiling) {
  constexpr int64_t kLeastBlock = 64;
  int64_t& tile = tiling.tile[2];
  if (tile == kWideTile && queries % kWideTile != 0 && queries < 4 * kWideTile) tile = kNarrowTile;
  tiling.block[2] = lesser(tiling.block[2], round_up(greater(queries, kLeastBlock), tile));
}

}  // namespace

int64_t panel_capacity(const LocalAttention& problem) {
  constexpr int64_t kFloats = 1 << 19;
  // A dense bias's gradient takes a float for each of a block's queries and a panel's keys. And few
  // tiles read the keys that a mask chooses, so they should find them in the cache.
  const int64_t most = has_large_blocks(problem) ? 512 : problem.inputs.dense_bias ? 1024 : 4096;
  return std::clamp<int64_t>(kFloats / (problem.head_dim + problem.value_dim), 256, most);
}

Tiling choose_tiling(const LocalAttention& problem, const Extents& dilation, int vector_width) {
  Tiling tiling{};
  tiling.dilation = dilation;
  Group group;
  for (int a = 0; a < kAxes; ++a) {
    tiling.groups[a] = std::min(dilation[a], problem.queries[a]);
    group[a] = {problem.rules[a], greater(ceil_div(problem.queries[a], dilation[a]), 1),
                greater(ceil_div(problem.keys[a], dilation[a]), 1)};
  }
  tiling.tile = choose_tile(group, vector_width);
  tiling.block = choose_block(group, tiling.tile, problem.query_count());
  if (has_large_blocks(problem) && problem.dense_mask_layout.query_stride != 0) {
    fit_to_mask(ceil_div(problem.dense_mask_layout.query_block.value(), dilation[2]), tiling);
  }

  // Panels keep the last axes whole, where keys are closest in memory.
  tiling.panels_per_halo = 1;
  int64_t room = panel_capacity(problem);
  for (int a = kAxes - 1; a >= 0; --a) {
    const int64_t halo = group[a].largest_halo(tiling.block[a]);
    const int64_t pieces = ceil_div(halo, room);
    tiling.blocks[a] = ceil_div(group[a].queries, tiling.block[a]);
    tiling.panel[a] = ceil_div(halo, pieces);
    tiling.panels_per_halo *= pieces;
    room /= tiling.panel[a];
  }
  return tiling;
}

}  // namespace jax_attn::cpu
