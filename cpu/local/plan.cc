#include "cpu/local/plan.h"

#include <algorithm>
#include <stdexcept>

#include "common/dropout.h"
#include "common/visibility.h"
#include "cpu/local/mask.h"

namespace jax_attn::cpu {
namespace {

// Each of these queries sees every key, so few make a large enough unit of work.
constexpr int64_t kGlobalBlock = 256;

int64_t block_count(const Tiling& tiling) { return volume(tiling.groups) * volume(tiling.blocks); }

int64_t panel_count(const Block& block) {
  int64_t count = 1;
  for (int a = 0; a < kAxes; ++a) count *= ceil_div(block.halo[a].count, block.panel[a]);
  return count;
}

// No two tokens of one of the example's segments are further apart.
int64_t segment_reach(const LocalAttention& problem, int64_t example) {
  if (!problem.data.segment_bounds) return INT32_MAX;
  int64_t reach = 0;
  Range last = {0, 0};
  for (int64_t i = 0; i < problem.keys[2]; ++i) {
    const Range own = problem.data.segment_bounds[example * problem.keys[2] + i];
    if (own.begin < last.begin || own.end < last.end || i < own.begin || i >= own.end) {
      throw std::invalid_argument("segment_bounds must hold their keys, and never decrease");
    }
    reach = greater(reach, own.size());
    last = own;
  }
  return reach;
}

// No query is further from a key in its range.
int64_t range_reach(const LocalAttention& problem, int64_t example) {
  if (!problem.data.key_ranges) return INT32_MAX;
  const Anchor anchor = problem.anchor(example, 2);
  int64_t reach = 0;
  for (int64_t i = 0; i < problem.queries[2]; ++i) {
    const int64_t at = anchor.query_origin + i;
    const Interval keys =
        intersect(allowed(problem, example, anchor, at), anchor.present(problem.keys[2]));
    if (keys.size() > 0) reach = std::max({reach, at - keys.begin, keys.end - 1 - at});
  }
  return reach;
}

// A window need be no wider on either side. It is a power of 2, so that examples share tilings.
int64_t needed_reach(const LocalAttention& problem, int64_t example) {
  const int64_t needed = lesser(segment_reach(problem, example), range_reach(problem, example));
  if (needed >= INT32_MAX || problem.rules[2].shifts) return INT32_MAX;
  int64_t reach = 1;
  while (reach < needed) reach *= 2;
  return reach;
}

LocalAttention reaching(LocalAttention problem, int64_t reach) {
  AxisRule& rule = problem.rules[2];
  for (int32_t* side : {&rule.before, &rule.after}) *side = lesser(*side, reach);
  return problem;
}

}  // namespace

Run Run::part(Interval indices) const {
  const int64_t begin = indices.begin;
  return {first + begin * step, step, indices.size(), list ? list + begin : nullptr};
}

Run Run::piece(int64_t index, int64_t size) const {
  return part({std::min(index * size, count), std::min((index + 1) * size, count)});
}

int64_t Run::count_up_to(int64_t position) const {
  if (list && count > 0 && position < list[0]) return 0;
  if (list && count > 0 && position >= list[count - 1]) return count;
  if (list) return std::upper_bound(list, list + count, position) - list;
  return std::clamp<int64_t>(ceil_div(position + 1 - first, step), 0, count);
}

Plan::Plan(const LocalAttention& problem, int vector_width)
    : problem_(problem), capacity_(panel_capacity(problem)) {
  listed_rounds_ = greater(1, ceil_div(problem.additional, capacity_));
  if (problem.data.global_mask) list_global_tokens();

  head_tilings_.resize(problem.examples * problem.heads);
  int64_t reach = 0;
  for (size_t i = 0; i < head_tilings_.size(); ++i) {
    if (i % problem.heads == 0) reach = needed_reach(problem, i / problem.heads);
    Extents dilation;
    for (int a = 0; a < kAxes; ++a) dilation[a] = problem.dilation_of(i, a);
    const auto [entry, is_new] = tilings_.try_emplace({dilation, reach});
    head_tilings_[i] = &entry->second;
    if (is_new) entry->second = choose_tiling(reaching(problem, reach), dilation, vector_width);
  }
  for (size_t example = 0; example < global_positions_.size(); ++example) {
    count_global_rounds(example);
  }
  for (const auto& [_, tiling] : tilings_) {
    const int64_t rounds = greater(tiling.panels_per_halo, listed_rounds_);
    window_blocks_ = greater(window_blocks_, block_count(tiling));
    window_rounds_ = greater(window_rounds_, block_count(tiling) * rounds);
  }
  if (!has_large_blocks(problem)) return;
  std::vector<Cuts> cuts;
  window_rounds_ = 0;
  for (size_t i = 0; i < head_tilings_.size(); ++i) {
    cuts.push_back(cut_by_mask(i / problem.heads, i % problem.heads));
    window_rounds_ = greater(window_rounds_, cuts.back().first_round.back());
  }
  cuts_ = std::move(cuts);
}

// Fills each panel with keys that the mask shows, however far apart they lie.
Plan::Cuts Plan::cut_by_mask(int64_t example, int64_t head) const {
  Cuts cuts{{}, {0}};
  MaskRows mask;
  for (int64_t index = 0; index < block_count(tiling(example, head)); ++index) {
    if (const auto block = window_block(example, head, index)) {
      mask.assign(problem_, *block);
      // A relative bias needs rows for up to so much of each gap.
      const int64_t gap = problem_.inputs.bias ? block->queries[2].count : 0;
      int64_t room = 0;
      for (Interval keys : mask.shown(block->halo[2], KeySet::kWindow)) {
        for (room -= gap; keys.size() > 0;) {
          if (room <= 0) cuts.by_round.push_back({int32_t(keys.begin), 0}), room = capacity_;
          const int64_t taken = lesser(room, keys.size());
          cuts.by_round.back().end = keys.begin += taken;
          room -= taken;
        }
      }
      const int64_t listed = greater(block->global_keys.count, problem_.additional);
      const size_t least = cuts.first_round.back() + greater(ceil_div(listed, capacity_), 1);
      cuts.by_round.resize(std::max(cuts.by_round.size(), least));
    }
    cuts.first_round.push_back(cuts.by_round.size());
  }
  return cuts;
}

// By what each block reaches. The whole row's counts would give packed sequences quadratic slots.
void Plan::count_global_rounds(int64_t example) {
  for (int64_t index = 0; const auto block = global_block(example, 0, index); ++index) {
    global_blocks_ = greater(global_blocks_, index + 1);
    global_rounds_ = greater(global_rounds_, block->rounds);
  }
  if (global_keys(example).count <= listed_rounds_ * capacity_) return;
  for (int64_t head = 0; head < problem_.heads; ++head) {
    if (head > 0 && &tiling(example, head) == &tiling(example, head - 1)) continue;
    for (int64_t index = 0; index < block_count(tiling(example, head)); ++index) {
      const auto block = window_block(example, head, index);
      if (!block) continue;
      listed_rounds_ = greater(listed_rounds_, ceil_div(block->global_keys.count, capacity_));
    }
  }
}

void Plan::list_global_tokens() {
  global_positions_.resize(problem_.examples);
  const int64_t keys = problem_.keys[2];
  for (int64_t example = 0; example < problem_.examples; ++example) {
    if (!anchor(example, 0).present(1).contains(anchor(example, 0).query_origin)) continue;
    if (!anchor(example, 1).present(1).contains(anchor(example, 1).query_origin)) continue;
    const Interval present = anchor(example, 2).present(keys);
    for (int64_t position = present.begin; position < present.end; ++position) {
      const int64_t token = example * keys + position - anchor(example, 2).key_origin;
      if (is_global(problem_.data, token)) global_positions_[example].push_back(position);
    }
  }
}

Box Plan::line(int64_t example, const Run& run) const {
  return {Run{anchor(example, 0).query_origin}, Run{anchor(example, 1).query_origin}, run};
}

Run Plan::global_keys(int64_t example) const {
  if (!problem_.data.global_mask) return {0, 1, 0};
  const std::vector<int32_t>& positions = global_positions_[example];
  return {0, 1, int64_t(positions.size()), positions.data()};
}

Run Plan::reachable_global_keys(int64_t example, const Run& queries) const {
  const Run all = global_keys(example);
  const Interval present = queries.within(anchor(example, 2).present(problem_.keys[2]));
  if (all.count == 0 || present.size() == 0) return {0, 1, 0};
  const Interval own = all.within(reachable(example, 2, queries, present));
  return {0, 1, own.size(), all.list + own.begin};
}

Run Plan::global_queries(int64_t example) const {
  const Run keys = global_keys(example);
  const int64_t origin = anchor(example, 2).query_origin;
  const int64_t begin = keys.count_up_to(origin - 1);
  return {0, 1, keys.count_up_to(origin + problem_.queries[2] - 1) - begin, keys.list + begin};
}

std::optional<Block> Plan::block(int64_t example, int64_t head, int64_t slot) const {
  // Global blocks are the longest, so they start first.
  return slot < global_blocks_ ? global_block(example, head, slot)
                               : window_block(example, head, slot - global_blocks_);
}

std::optional<Round> Plan::round(int64_t example, int64_t head, int64_t slot) const {
  const bool global = slot < global_blocks_ * global_rounds_;
  if (!global) slot -= global_blocks_ * global_rounds_;
  if (!global && !cuts_.empty()) {
    const std::vector<int64_t>& first = cuts_[example * problem_.heads + head].first_round;
    if (slot >= first.back()) return std::nullopt;
    const int64_t index = std::upper_bound(first.begin(), first.end(), slot) - first.begin() - 1;
    return Round{*window_block(example, head, index), slot - first[index]};
  }
  const int64_t rounds =
      global ? global_rounds_ : greater(tiling(example, head).panels_per_halo, listed_rounds_);
  const std::optional<Block> found = global ? global_block(example, head, slot / rounds)
                                            : window_block(example, head, slot / rounds);
  if (!found || slot % rounds >= found->rounds) return std::nullopt;
  return Round{*found, slot % rounds};
}

std::optional<Block> Plan::global_block(int64_t example, int64_t head, int64_t index) const {
  const Run queries = global_queries(example).piece(index, kGlobalBlock);
  if (queries.count == 0) return std::nullopt;
  const Interval keys = reachable(example, 2, queries, {0, queries.count});
  Block block{};
  block.example = example;
  block.head = head;
  block.global = true;
  block.queries = line(example, queries);
  block.tile = {1, 1, queries.count <= kNarrowTile ? kNarrowTile : kWideTile};
  block.halo = line(example, {keys.begin, 1, keys.size()});
  block.panel = {1, 1, capacity_};
  block.global_keys = {0, 1, 0};
  block.rounds =
      std::max({int64_t{1}, panel_count(block), ceil_div(problem_.additional, capacity_)});
  return block;
}

std::optional<Block> Plan::window_block(int64_t example, int64_t head, int64_t number) const {
  const Tiling& shapes = tiling(example, head);
  int64_t index = number;
  if (index >= block_count(shapes)) return std::nullopt;
  Block block{};
  block.example = example;
  block.head = head;
  block.tile = shapes.tile;
  block.panel = shapes.panel;
  for (int a = kAxes - 1; a >= 0; --a) {
    const int64_t group = index % shapes.groups[a];
    const int64_t piece = index / shapes.groups[a] % shapes.blocks[a];
    index /= shapes.groups[a] * shapes.blocks[a];
    const Run members{anchor(example, a).query_origin + group, shapes.dilation[a],
                      ceil_div(problem_.queries[a] - group, shapes.dilation[a])};
    block.queries[a] = members.piece(piece, shapes.block[a]);
    if (block.queries[a].count == 0) return std::nullopt;
    block.halo[a] = halo(example, a, block.queries[a]);
  }
  block.global_keys = reachable_global_keys(example, block.queries[2]);
  const int64_t listed = greater(block.global_keys.count, problem_.additional);
  block.rounds = std::max({int64_t{1}, panel_count(block), ceil_div(listed, capacity_)});
  if (cuts_.empty()) return block;
  const Cuts& cuts = cuts_[example * problem_.heads + head];
  block.cuts = cuts.by_round.data() + cuts.first_round[number];
  block.rounds = cuts.first_round[number + 1] - cuts.first_round[number];
  return block;
}

// The keys that exist, and that segments and ranges may leave to the `present` among `queries`.
Interval Plan::reachable(int64_t example, int axis, const Run& queries, Interval present) const {
  const Anchor own = anchor(example, axis);
  Interval keys = own.present(problem_.keys[axis]);
  if (axis != 2) return keys;
  if (problem_.data.segment_bounds) {
    keys = intersect(keys, segments_between(problem_, example, own.key_origin,
                                            queries[present.begin], queries[present.end - 1]));
  }
  if (!problem_.data.key_ranges) return keys;
  Interval ranges = kNothing;
  for (int64_t i = present.begin; i < present.end; ++i) {
    const Interval range = intersect(keys, allowed(problem_, example, own, queries[i]));
    if (range.size() > 0) ranges = hull(ranges, range);
  }
  return ranges.size() > 0 ? ranges : Interval{0, 0};
}

Run Plan::halo(int64_t example, int axis, const Run& queries) const {
  const Interval present = anchor(example, axis).present(room_for_queries(problem_, axis));
  const auto [begin, end] = queries.within(present);
  if (begin >= end) return {0, 1, 0};
  const Interval keys = reachable(example, axis, queries, {begin, end});
  const int64_t step = queries.step, group = queries[begin] % step;
  const int64_t members = ceil_div(anchor(example, axis).extent - group, step);
  const Window window(problem_.rules[axis]);
  const Interval ranks =
      intersect({window.keys(queries[begin] / step, members).begin,
                 window.keys(queries[end - 1] / step, members).end},
                {ceil_div(keys.begin - group, step), ceil_div(keys.end - group, step)});
  return {group + ranks.begin * step, step, ranks.size()};
}

std::array<Panel, kPanelsPerRound> Plan::panels(const Block& block, int64_t round) const {
  const Box nothing = line(block.example, {0, 1, 0});
  Box halo = nothing;
  if (block.cuts) {
    halo = block.halo;
    halo[2] = halo[2].part({block.cuts[round].begin, block.cuts[round].end});
  } else if (round < panel_count(block)) {
    int64_t rest = round;
    for (int a = kAxes - 1; a >= 0; --a) {
      const int64_t pieces = ceil_div(block.halo[a].count, block.panel[a]);
      halo[a] = block.halo[a].piece(rest % pieces, block.panel[a]);
      rest /= pieces;
    }
  }
  const Box global = line(block.example, block.global_keys.piece(round, capacity_));
  const Run additional = Run{0, 1, problem_.additional}.piece(round, capacity_);
  return {{{block.global ? KeySet::kAll : KeySet::kWindow, halo},
           {KeySet::kGlobal, global},
           {KeySet::kAdditional, {Run{kAdditionalPlane}, Run{0}, additional}}}};
}

}  // namespace jax_attn::cpu
