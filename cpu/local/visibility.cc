#include "cpu/local/visibility.h"

#include <algorithm>

#include "common/dropout.h"
#include "common/visibility.h"

namespace jax_attn::cpu {
namespace {

constexpr size_t kMostShared = 16;  // lists, which are searched one by one

}  // namespace

void Visibility::assign(const LocalAttention& problem, const Block& block, const Tiles& tiles,
                        const Panel& panel) {
  problem_ = &problem;
  block_ = &block;
  tiles_ = &tiles;
  panel_ = panel;
  const bool is_in_sequence = panel.set != KeySet::kAdditional;
  masks_lanes_ = false;
  bias_places_.clear();
  bias_stretches_.assign(1, {INT32_MIN, 0});
  if (is_in_sequence && problem.data.dense_mask) keep_shown_keys();
  find_rows();
  if (is_in_sequence && (masks_lanes_ || problem.inputs.dense_bias)) find_key_places();
  for (int a = 0; a < kAxes; ++a) {
    find_intervals(a);
    if (a == 2 && is_in_sequence && problem.data.segment_bounds) narrow_to_segments();
    // A window is causal by itself.
    const bool is_limited = problem.data.key_ranges || panel.set != KeySet::kWindow;
    if (a == 2 && is_in_sequence && is_limited) narrow_to_allowed();
    find_kinds(a);
    axis_lanes_[a].resize(panel_.keys[a].count + 1);
  }
  shared_.clear();
  if (own_list_.size() < rows_.size()) {
    own_list_.resize(size());
    shared_lists_.resize(2 * size());
  }
}

void Visibility::keep_shown_keys() {
  Run& keys = panel_.keys[2];
  mask_.assign(*problem_, *block_);
  masks_lanes_ = !mask_.is_one_row();
  const std::vector<Interval>& shown = mask_.shown(keys, panel_.set);
  const Run all = keys;
  keys = all.part(shown.empty() ? Interval{0, 0} : shown[0]);
  if (shown.size() <= 1) return;

  listed_.resize(all.count);
  int32_t* to = listed_.data();
  for (const auto [begin, end] : shown) {
    for (int64_t j = begin; j < end; ++j) *to++ = all[j];
  }
  keys.list = listed_.data();
  keys.count = to - listed_.data();
  if (problem_->inputs.bias && panel_.set == KeySet::kWindow) close_bias_gaps(shown);
}

// Keys further apart than the block is long share no displacement, so rows of bias for the rest of
// such a gap would never be read.
void Visibility::close_bias_gaps(const std::vector<Interval>& shown) {
  const int64_t longest = block_->queries[2].count - 1;
  int64_t end = shown[0].begin, gaps = 0;
  for (const Interval& stretch : shown) {
    if (stretch.begin - end > longest) {
      gaps += stretch.begin - end - longest;
      bias_stretches_.push_back({bias_places_.back() + 1, gaps});
    }
    for (int64_t j = stretch.begin; j < stretch.end; ++j) {
      bias_places_.push_back(j - shown[0].begin - gaps);
    }
    end = stretch.end;
  }
}

void Visibility::find_rows() {
  const LocalAttention& p = *problem_;
  const auto [run0, run1, run2] = panel_.keys;  // copies, which the stores below cannot alias
  const int64_t kv_heads = p.kv_heads;
  const int64_t example = block_->example, kv_head = block_->head / p.heads_per_kv_head();
  const Anchor anchors[] = {p.anchor(example, 0), p.anchor(example, 1), p.anchor(example, 2)};
  const bool additional = panel_.set == KeySet::kAdditional;
  const uint8_t* real = additional ? p.data.additional_mask : p.data.token_mask;
  // Global keys come once, in their own panels.
  const uint8_t* elsewhere = panel_.set == KeySet::kWindow ? p.data.global_mask : nullptr;
  const int32_t* segment_ids = additional ? nullptr : p.data.segment_ids;
  const uint32_t* seed = p.data.dropout_seeds
                             ? p.data.dropout_seeds + (example * p.heads + block_->head) * 2 + 1
                             : nullptr;
  const auto code_at = [&](int64_t i0, int64_t i1, int64_t i2) {
    if (additional) return token_code(*seed, i0, i1, i2);
    if (const int32_t* homes = p.data.key_homes) {
      return token_code(*seed, 0, 0, homes[example * p.keys[2] + i2 - anchors[2].key_origin]);
    }
    return token_code(*seed, anchors[0].token_at(i0), anchors[1].token_at(i1),
                      anchors[2].token_at(i2));
  };

  const bool has_traits = elsewhere || segment_ids || seed;

  rows_.resize(volume(panel_.keys));
  segments_.resize(segment_ids ? size() : 0);
  dropout_codes_.resize(seed ? size() : 0);
  int64_t index = 0;
  for (int64_t j0 = 0; j0 < run0.count; ++j0) {
    for (int64_t j1 = 0; j1 < run1.count; ++j1) {
      int64_t line = example * p.additional;
      if (!additional) {
        const int64_t plane = example * p.keys[0] + run0[j0] - anchors[0].key_origin;
        line = (plane * p.keys[1] + run1[j1] - anchors[1].key_origin) * p.keys[2] -
               anchors[2].key_origin;
      }
      int64_t* const rows = rows_.data() + index;
      const int64_t count = run2.count;
      for (int64_t j2 = 0; j2 < count; ++j2) rows[j2] = (line + run2[j2]) * kv_heads + kv_head;
      for (int64_t j2 = 0; real && j2 < count; ++j2) {
        rows[j2] = real[line + run2[j2]] ? rows[j2] : kHidden;
      }
      for (int64_t j2 = 0; has_traits && j2 < count; ++j2) {
        const int64_t token = line + run2[j2];
        if (elsewhere && elsewhere[token]) rows[j2] = kHidden;
        if (segment_ids) segments_[index + j2] = segment_ids[token];
        if (seed) dropout_codes_[index + j2] = code_at(run0[j0], run1[j1], run2[j2]);
      }
      index += count;
    }
  }
  first_hidden_ = used_ = size();
  if (!real && !elsewhere) return;
  first_hidden_ = std::find(rows_.begin(), rows_.end(), kHidden) - rows_.begin();
  used_ = rows_.rend() -
          std::find_if(rows_.rbegin(), rows_.rend(), [](int64_t row) { return row != kHidden; });
}

void Visibility::find_key_places() {
  const int64_t origin = problem_->anchor(block_->example, 2).key_origin;
  key_places_.resize(size());
  for (int64_t j = 0; j < size(); ++j) key_places_[j] = panel_.keys[2][j] - origin;
}

int64_t Visibility::dense_row(const PairLayout& layout, const Tile& tile, int lane) const {
  const int64_t position = block_->queries[2][tile.origin[2] + tiles_->offset(lane)[2]];
  const int64_t place = position - problem_->anchor(block_->example, 2).query_origin;
  return place * layout.query_stride;
}

void Visibility::find_intervals(int axis) {
  const Run &queries = block_->queries[axis], &keys = panel_.keys[axis];
  const AxisRule& rule = problem_->rules[axis];
  std::vector<Interval>& intervals = intervals_[axis];
  intervals.assign(queries.count, {0, keys.count});
  displacements_[axis] = {0, 0};
  if (panel_.set != KeySet::kWindow) return;

  const int64_t extent = problem_->anchor(block_->example, axis).extent;
  const int64_t group = keys.first % keys.step, first_key = keys.first / keys.step;
  const int64_t first_query = (queries.first - group) / keys.step;
  const int64_t members = ceil_div(extent - group, keys.step);
  const Window window(rule);
  Interval displacements = kNothing;
  first_slots_[axis].resize(queries.count);
  for (int64_t i = 0; i < queries.count; ++i) {
    const int64_t rank = first_query + i;
    const Range ranks = rank >= 0 && rank < members ? window.keys(rank, members) : Range{};
    intervals[i] =
        keys.list ? keys.within({group + ranks.begin * keys.step, group + ranks.end * keys.step})
                  : intersect(intervals[i], {ranks.begin - first_key, ranks.end - first_key});
    if (intervals[i].size() == 0) continue;
    first_slots_[axis][i] = window.first_slot(rank, members) - first_key;
    const int64_t origin = i & -block_->tile[axis];  // a tile's sides are powers of two
    const Interval seen =
        axis < 2 ? intervals[i]
                 : Interval{bias_place(intervals[i].begin), bias_place(intervals[i].end - 1) + 1};
    displacements = hull(displacements, {seen.begin - origin, seen.end - origin});
  }
  displacements_[axis] = displacements;
}

void Visibility::narrow_to_segments() {
  const Run &queries = block_->queries[2], &keys = panel_.keys[2];
  const Anchor anchor = problem_->anchor(block_->example, 2);
  const Interval present = queries.within(anchor.present(problem_->keys[2]));
  Interval segment{}, indices{};
  for (int64_t i = present.begin; i < present.end; ++i) {
    const Interval own =
        segments_between(*problem_, block_->example, anchor.key_origin, queries[i], queries[i]);
    if (own.begin != segment.begin || own.end != segment.end) indices = keys.within(segment = own);
    intervals_[2][i] = intersect(intervals_[2][i], indices);
  }
}

void Visibility::narrow_to_allowed() {
  const Run &queries = block_->queries[2], &keys = panel_.keys[2];
  const Anchor anchor = problem_->anchor(block_->example, 2);
  for (int64_t i = 0; i < queries.count; ++i) {
    const Interval range = allowed(*problem_, block_->example, anchor, queries[i]);
    intervals_[2][i] = intersect(intervals_[2][i], keys.within(range));
  }
}

void Visibility::find_kinds(int axis) {
  const std::vector<Interval>& intervals = intervals_[axis];
  const int64_t side = block_->tile[axis], count = intervals.size();
  std::vector<Kind>& kinds = kinds_[axis];
  kinds.resize(count);
  for (int64_t origin = 0; origin < count; origin += side) {
    const Interval* own = intervals.data() + origin;
    const auto repeats = [&](int64_t shift) {
      return origin > 0 && origin + side <= count &&
             std::equal(own - side, own, own, [shift](Interval a, Interval b) {
               return b.begin == a.begin + shift && b.end == a.end + shift;
             });
    };
    // A list also has each key's row of the bias, which follows its distance from the tile.
    if (bias_places_.empty() && repeats(side)) {
      kinds[origin] = {kinds[origin - side].first, kinds[origin - side].shift + side};
    } else if (!problem_->inputs.bias && repeats(0)) {
      kinds[origin] = kinds[origin - side];
    } else {
      kinds[origin] = {origin, origin};
    }
  }
}

// Fills axis_lanes_ with the lanes that see each key along an axis, and gives the keys that any do.
Interval Visibility::mark_lanes(const Tile& tile, int axis) {
  const Interval* intervals = intervals_[axis].data() + tile.origin[axis];
  const int64_t count = lesser(block_->tile[axis], block_->queries[axis].count - tile.origin[axis]);
  Interval seen = kNothing;
  for (int64_t i = 0; i < count; ++i) {
    if (intervals[i].size() > 0) seen = hull(seen, intervals[i]);
  }
  if (seen.size() == 0) return seen;

  // Toggle a slice's bits at both ends of its interval, then carry them along.
  Lanes* lanes = axis_lanes_[axis].data();
  std::fill(lanes + seen.begin, lanes + seen.end + 1, 0);
  for (int64_t i = 0; i < count; ++i) {
    if (intervals[i].size() == 0) continue;
    lanes[intervals[i].begin] ^= tiles_->slice(axis, i);
    lanes[intervals[i].end] ^= tiles_->slice(axis, i);
  }
  Lanes carried = 0;
  for (int64_t j = seen.begin; j < seen.end; ++j) lanes[j] = carried ^= lanes[j];
  return seen;
}

KeyList Visibility::list(const Tile& tile) {
  const Shared& shared = in_windows(tile);
  KeyList list = shared.list;
  list.shift += shift_of(tile);

  const Keys keys = list.all();
  const auto is_hidden = [&](VisibleKey key) { return rows_[keys.shift + key.index] == kHidden; };
  const bool may_be_hidden = list.shift + list.end > first_hidden_;
  if ((shared.lanes & ~tile.real) == 0 && segments_.empty() && !masks_lanes_ &&
      !(may_be_hidden && std::any_of(keys.first, keys.first + keys.count, is_hidden))) {
    return list;
  }

  if (masks_lanes_ && keys.count > 0) {
    const int64_t first = keys.index(0), count = list.shift + list.end - first;
    shown_lanes_.resize(size());
    mask_.read(*tiles_, tile, key_places_.data() + first, count, shown_lanes_.data() + first);
  }
  KeyList own{own_list_.data(), {}, 0, lesser(list.shift + list.end, used_)};
  for (int part = 0, read = 0; part < 3; read += list.counts[part++]) {
    VisibleKey* const to = own_list_.data() + own.all().count;
    own.counts[part] = apply_masks(tile, keys.piece(read, list.counts[part]), to);
  }
  if (!(tile.real & ~tiles_->first_half())) own.counts = {own.all().count, 0, 0};
  if (!(tile.real & tiles_->first_half())) own.counts = {0, 0, own.all().count};
  return own;
}

int64_t Visibility::index_of(const Extents& place) const {
  return (place[0] * panel_.keys[1].count + place[1]) * panel_.keys[2].count + place[2];
}

int64_t Visibility::shift_of(const Tile& tile) const {
  const auto along = [&](int a) { return kinds_[a][tile.origin[a]].shift; };
  return index_of({along(0), along(1), along(2)});
}

const Visibility::Shared& Visibility::in_windows(const Tile& tile) {
  Extents kind;
  for (int a = 0; a < kAxes; ++a) kind[a] = kinds_[a][tile.origin[a]].first;
  int64_t used = 0;
  for (const Shared& shared : shared_) {
    const Extents& other = shared.kind;
    if (other[0] == kind[0] && other[1] == kind[1] && other[2] == kind[2]) return shared;
    used += shared.list.all().count;
  }
  if (used > size() || shared_.size() == kMostShared) {
    shared_.clear();
    used = 0;
  }
  KeyList list = write_list(tile, shared_lists_.data() + used);
  list.shift = -shift_of(tile);
  Lanes lanes = 0;
  for (int j = 0; j < list.all().count; ++j) lanes |= list.first[j].lanes;
  return shared_.emplace_back(Shared{kind, lanes, list});
}

KeyList Visibility::write_list(const Tile& tile, VisibleKey* list) {
  std::array<Interval, kAxes> seen;
  for (int a = 0; a < kAxes; ++a) {
    seen[a] = mark_lanes(tile, a);
    if (seen[a].size() == 0) return {list, {}, 0, 0};
  }

  // Windows only move forwards, so the keys of one half alone lie at one end of this axis.
  const int axis = halving_axis(block_->tile);
  const Lanes first_half = tiles_->first_half(), *lanes = axis_lanes_[axis].data();
  Interval both = seen[axis];
  while (both.size() > 0 && !(lanes[both.begin] & ~first_half)) ++both.begin;
  while (both.size() > 0 && !(lanes[both.end - 1] & first_half)) --both.end;
  const Interval parts[] = {{seen[axis].begin, both.begin}, both, {both.end, seen[axis].end}};

  KeyList written{list, {}, 0, index_of({seen[0].end - 1, seen[1].end - 1, seen[2].end})};
  for (int i = 0; i < 3; ++i) {
    seen[axis] = parts[i];
    written.counts[i] = write_box(tile, seen, list + written.all().count);
  }
  return written;
}

int Visibility::write_box(const Tile& tile, const std::array<Interval, kAxes>& seen,
                          VisibleKey* list) const {
  const auto bias_index = [&](int a, int64_t j) {
    return j - tile.origin[a] - displacements_[a].begin;
  };
  const Lanes* const last_lanes = axis_lanes_[2].data();
  int count = 0;
  for (int64_t j0 = seen[0].begin; j0 < seen[0].end; ++j0) {
    for (int64_t j1 = seen[1].begin; j1 < seen[1].end; ++j1) {
      const Lanes line_lanes = axis_lanes_[0][j0] & axis_lanes_[1][j1];
      const int64_t line = index_of({j0, j1, 0});
      const int64_t bias_line = (bias_index(0, j0) * displacements_[1].size() + bias_index(1, j1)) *
                                    displacements_[2].size() +
                                bias_index(2, 0);
      for (int64_t j2 = seen[2].begin; j2 < seen[2].end; ++j2) {
        const Lanes lanes = line_lanes & last_lanes[j2];
        if (lanes != 0) list[count++] = {int32_t(line + j2), lanes, int32_t(bias_line + j2)};
      }
    }
  }
  for (int j = 0; !bias_places_.empty() && j < count; ++j) {
    list[j].bias_row = bias_index(2, bias_places_[list[j].index]);
  }
  return count;
}

int Visibility::apply_masks(const Tile& tile, Keys keys, VisibleKey* list) const {
  int count = 0;
  for (int j = 0; j < keys.count; ++j) {
    const Lanes lanes = keys[j].lanes & (masks_lanes_ ? shown_lanes_[keys.index(j)] : tile.real);
    list[count] = {int32_t(keys.index(j)), lanes, keys[j].bias_row};
    count += lanes != 0 && rows_[keys.index(j)] != kHidden;
  }
  return segments_.empty() ? count : apply_segments(tile, list, count);
}

int Visibility::apply_segments(const Tile& tile, VisibleKey* list, int count) const {
  int kept = 0;
  int32_t segment = 0;
  Lanes members = 0;
  for (int j = 0; j < count; ++j) {
    VisibleKey key = list[j];
    if (j == 0 || segments_[key.index] != segment) {
      segment = segments_[key.index];
      members = 0;
      for (int lane = 0; lane < kWideTile; ++lane) {
        members |= Lanes{tile.segments[lane] == segment} << lane;
      }
    }
    key.lanes &= members;
    if (key.lanes != 0) list[kept++] = key;
  }
  return kept;
}

int64_t Visibility::bias_rows() const {
  return displacements_[0].size() * displacements_[1].size() * displacements_[2].size();
}

// Calls visit(index in the rows, index in the table). Along the last axis, whatever lies beyond the
// table takes the entry at its end.
template <class Visit>
void Visibility::for_each_bias_entry(Visit visit) const {
  const int64_t* shape = problem_->bias_shape;
  const int64_t lanes = tiles_->lanes();
  const int64_t size1 = displacements_[1].size(), size2 = displacements_[2].size();
  const bool clips = !problem_->bias_covers_window(2);
  Extents corner;  // the table index of the first row, for the lane at the tile's origin
  for (int a = 0; a < kAxes; ++a) {
    const Run& keys = panel_.keys[a];
    corner[a] = problem_->rules[a].bias_center + displacements_[a].begin +
                (keys.first - block_->queries[a].first) / keys.step;
  }
  for (int64_t j0 = 0; j0 < displacements_[0].size(); ++j0) {
    for (int64_t j1 = 0; j1 < size1; ++j1) {
      for (int lane = 0; lane < lanes; ++lane) {
        const Extents& offset = tiles_->offset(lane);
        const int64_t i0 = corner[0] + j0 - offset[0], i1 = corner[1] + j1 - offset[1];
        if (i0 < 0 || i0 >= shape[0] || i1 < 0 || i1 >= shape[1]) continue;
        const int64_t in_rows = (j0 * size1 + j1) * size2 * lanes + lane;
        const int64_t line = (i0 * shape[1] + i1) * shape[2], last = shape[2] - 1;
        int64_t stop = size2;
        for (auto own = bias_stretches_.rbegin(); own != bias_stretches_.rend(); ++own) {
          const int64_t start = std::clamp<int64_t>(own->first - displacements_[2].begin, 0, stop);
          const int64_t i2 = corner[2] + own->gaps - offset[2];
          const int64_t begin = std::clamp<int64_t>(-i2, start, stop);
          const int64_t end = std::clamp<int64_t>(last + 1 - i2, begin, stop);
          for (int64_t j2 = begin; j2 < end; ++j2) visit(in_rows + j2 * lanes, line + i2 + j2);
          for (int64_t j2 = start; clips && j2 < begin; ++j2) visit(in_rows + j2 * lanes, line);
          for (int64_t j2 = end; clips && j2 < stop; ++j2) visit(in_rows + j2 * lanes, line + last);
          stop = start;
        }
      }
    }
  }
}

void Visibility::spread_bias(const float* table, float* rows) const {
  std::fill_n(rows, bias_rows() * tiles_->lanes(), 0.0f);
  for_each_bias_entry([=](int64_t in_rows, int64_t in_table) { rows[in_rows] = table[in_table]; });
}

void Visibility::collect_bias(const float* rows, float* table) const {
  for_each_bias_entry([=](int64_t in_rows, int64_t in_table) { table[in_table] += rows[in_rows]; });
}

}  // namespace jax_attn::cpu
