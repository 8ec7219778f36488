// Lists the blocks of queries in a call, and the panels of keys that each one attends to.
//
// Both are boxes of positions in the whole grid. Global tokens are boxes too, whose last axis is a
// list, so one kernel serves every kind of pair:
//
//   ordinary queries   their halo, the global keys, the additional keys
//   global queries     all keys, the additional keys
//
// A block works in rounds. Round r takes the r-th panel of each of its sets of keys.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "cpu/local/tiling.h"

namespace jax_attn::cpu {

// Where a hull starts from.
constexpr Interval kNothing{INT32_MAX, INT32_MIN};

// Increasing positions along one axis: evenly spaced, or listed.
struct Run {
  int64_t first = 0, step = 1, count = 1;
  const int32_t* list = nullptr;

  int64_t operator[](int64_t i) const { return list ? list[i] : first + i * step; }
  Run part(Interval indices) const;
  // The `index`-th piece of `size`, which may be short or empty.
  Run piece(int64_t index, int64_t size) const;
  int64_t count_up_to(int64_t position) const;
  // The indices of those that lie among `positions`.
  Interval within(Interval positions) const {
    return {count_up_to(positions.begin - 1), count_up_to(positions.end - 1)};
  }
};

using Box = std::array<Run, kAxes>;

inline int64_t volume(const Box& box) { return box[0].count * box[1].count * box[2].count; }

struct Block {
  int64_t example, head;
  bool global;
  Box queries;
  Extents tile;
  Box halo;         // all keys, for global queries
  Extents panel;    // the pieces into which `halo` is cut
  Run global_keys;  // those that segments and ranges may leave to ordinary queries
  int64_t rounds;
  const Range* cuts;  // if a mask has cut `halo` instead, each round's indices along its last axis
};

enum class KeySet { kWindow, kAll, kGlobal, kAdditional };

struct Panel {
  KeySet set;
  Box keys;
};

constexpr int kPanelsPerRound = 3;

struct Round {
  Block block;
  int64_t index;
};

class Plan {
 public:
  Plan(const LocalAttention& problem, int vector_width);

  // Heads have different numbers of blocks and rounds. Each gets as many slots as the busiest, and
  // leaves some empty.
  int64_t block_slots() const { return global_blocks_ + window_blocks_; }
  int64_t round_slots() const { return global_blocks_ * global_rounds_ + window_rounds_; }
  std::optional<Block> block(int64_t example, int64_t head, int64_t slot) const;
  // A block's rounds have consecutive slots.
  std::optional<Round> round(int64_t example, int64_t head, int64_t slot) const;

  // Some may be empty.
  std::array<Panel, kPanelsPerRound> panels(const Block& block, int64_t round) const;

 private:
  // The panels of one head's blocks, where a mask decides how many each has.
  struct Cuts {
    std::vector<Range> by_round;
    std::vector<int64_t> first_round;  // by block, and then the end
  };

  Anchor anchor(int64_t example, int axis) const { return problem_.anchor(example, axis); }
  const Tiling& tiling(int64_t example, int64_t head) const {
    return *head_tilings_[example * problem_.heads + head];
  }
  Cuts cut_by_mask(int64_t example, int64_t head) const;
  void list_global_tokens();
  void count_global_rounds(int64_t example);
  Box line(int64_t example, const Run& run) const;
  Run global_keys(int64_t example) const;
  Run reachable_global_keys(int64_t example, const Run& queries) const;
  Run global_queries(int64_t example) const;
  std::optional<Block> global_block(int64_t example, int64_t head, int64_t index) const;
  std::optional<Block> window_block(int64_t example, int64_t head, int64_t number) const;
  Interval reachable(int64_t example, int axis, const Run& queries, Interval present) const;
  Run halo(int64_t example, int axis, const Run& queries) const;

  const LocalAttention& problem_;
  const int64_t capacity_;
  std::map<std::pair<Extents, int64_t>, Tiling> tilings_;  // by dilation and reach
  std::vector<const Tiling*> head_tilings_;
  std::vector<Cuts> cuts_;                              // by example and head, or none
  std::vector<std::vector<int32_t>> global_positions_;  // by example
  int64_t listed_rounds_ = 1;  // for the most global or additional keys of a block
  int64_t global_blocks_ = 0, global_rounds_ = 0, window_blocks_ = 0, window_rounds_ = 0;
};

}  // namespace jax_attn::cpu
