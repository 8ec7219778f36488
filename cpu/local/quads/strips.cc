#include "cpu/local/quads/strips.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "common/features.h"

namespace jax_attn::cpu {
namespace {

// With larger windows the wide tiles waste little, and read each key less often. In a video a
// quad's keys no longer stay in the cache.
constexpr int64_t kMostKeys = 81;
// Every quad multiplies all additional keys, which the wide tiles do with no waste.
constexpr int64_t kMostAdditional = 16;
// These bound the scratch: each cell has a gradient of the bias, and each key in the ring four
// rows.
constexpr int64_t kMostBiasEntries = 4096, kMostDims = 1024;

constexpr int64_t kRingBytes = 512 << 10;  // to stay in a second-level cache
constexpr int64_t kCellQueries = 128;

constexpr char kFeatures[] =
    JAX_ATTN_PLAIN "bias sinks token_mask additional_keys additional_values additional_mask ";

// Queries and keys are the same tokens, from the grid's origin on.
bool attends_to_itself(const LocalAttention& p) {
  if (!std::equal(p.queries, p.queries + kAxes, p.keys)) return false;
  const Anchor* anchors = p.data.anchors;
  return !anchors || std::all_of(anchors, anchors + p.examples * kAxes, [](Anchor anchor) {
    return anchor.query_origin == 0 && anchor.key_origin == 0;
  });
}

bool is_shifted(const Side& a, const Side& b) {
  return a.keys.begin - a.first == b.keys.begin - b.first && a.keys.size() == b.keys.size() &&
         std::equal(a.begin, a.begin + kQuad, b.begin) && std::equal(a.end, a.end + kQuad, b.end);
}

}  // namespace

bool suits_quads(const LocalAttention& p) {
  const bool has_small_bias =
      p.bias_shape[0] == 1 && p.rules[0].bias_center == 0 && p.bias_count() <= kMostBiasEntries;
  return has_only(kFeatures, p) && p.keys[0] == 1 && p.key_count() > 0 &&
         double(window_span(p.rules[1])) * window_span(p.rules[2]) <= kMostKeys &&
         (!p.inputs.bias || has_small_bias) && p.head_dim + p.value_dim <= kMostDims &&
         p.additional <= kMostAdditional && attends_to_itself(p);
}

Strips::Strips(const LocalAttention& problem, bool is_backward, int run, int64_t threads)
    : p_(problem), is_backward_(is_backward), run_(run) {
  for (int a : {kDown, kAcross}) {
    ranks_[a] = ceil_div(p_.keys[a + 1], rule(a).dilation);
    groups_[a] = lesser(p_.keys[a + 1], rule(a).dilation);
    windows_[a] = Window(rule(a));
  }
  lead_ = ranks_[kDown] > 1 ? kDown : kAcross;
  choose_quad();
  choose_width();
  choose_length(threads);
}

int64_t Strips::token_offset(int lane) const {
  const auto [down, across] = offset(lane);
  return down * rule(kDown).dilation * token_stride(kDown) + across * rule(kAcross).dilation;
}

Interval Strips::displacements(int axis) const {
  const Interval reach = window_reach(rule(axis));
  return {reach.begin - (alignment(axis) - 1), reach.end - 1 + quad_[axis]};
}

// Of a quad's first key. A run must not straddle the place where the ring wraps.
int64_t Strips::alignment(int axis) const { return axis == lead_ && axis == kAcross ? run_ : 1; }

void Strips::choose_quad() {
  const auto keys = [&](int a, int64_t sliding) {
    return round_up(lesser(ranks_[a], window_span(rule(a)) + sliding), a == kAcross ? run_ : 1);
  };
  double least = std::numeric_limits<double>::infinity();
  for (int64_t height = 1; height <= (lead_ == kDown ? kQuad : 1); height *= 2) {
    const Pair quad{height, kQuad / height};
    double products = 1;
    for (int a : {kDown, kAcross}) {
      products *= round_up(ranks_[a], quad[a]) *
                  keys(a, quad[a] - std::gcd(quad[a], int64_t{rule(a).stride}));
    }
    if (products < least) least = products, quad_ = quad;
  }
  for (int a : {kDown, kAcross}) halo_[a] = keys(a, quad_[a] + rule(a).stride + alignment(a) - 3);
}

// As wide as the cache allows, but several windows wide, since each cut repeats a window's work.
void Strips::choose_width() {
  int64_t width = 1;
  lengths_[kDown] = 1;
  if (lead_ == kDown) {
    const int64_t column_bytes = halo_[kDown] * 2 * sizeof(float) * (p_.head_dim + p_.value_dim);
    const int64_t pieces = ranks_[kAcross] / greater(kRingBytes / column_bytes, 4 * halo_[kAcross]);
    width = round_up(ceil_div(ranks_[kAcross], greater(pieces, 1)), quad_[kAcross]);
    lengths_[kAcross] = width;
    pieces_[kAcross] = ceil_div(ranks_[kAcross], width);
  }
  tracks_ = groups_[kDown] * groups_[kAcross] * pieces_[kAcross];
  cell_length_ = round_up(ceil_div(kCellQueries, width), quad_[lead_]);
  cells_ = ceil_div(ranks_[lead_], cell_length_);
}

// Short strips share the work evenly, and long ones repeat less of it.
void Strips::choose_length(int64_t threads) {
  const int64_t tracks = p_.examples * p_.kv_heads * tracks_;
  // Forwards, a cut only packs some keys twice.
  const double repeated = (halo_[lead_] - quad_[lead_]) * (is_backward_ ? 1.0 : 0.2);
  double least = std::numeric_limits<double>::infinity();
  for (int64_t pieces = 1; pieces <= lesser(cells_, 8 * threads); ++pieces) {
    const int64_t length = ceil_div(cells_, pieces) * cell_length_;
    const int64_t count = ceil_div(ranks_[lead_], length);
    const double each = lesser(length, ranks_[lead_]) + repeated * (count - 1) / count;
    // Threads seldom keep in step, so the last to finish is about half a strip late.
    const double time = (ceil_div(tracks * count, threads) + 0.5 * (threads > 1)) * each;
    if (time < least) least = time, lengths_[lead_] = length, pieces_[lead_] = count;
  }
}

// Heads count fastest, since their rows lie side by side.
void Strips::find(int64_t index, Strip& strip) const {
  const auto take = [](int64_t& from, int64_t count) {
    return std::exchange(from, from / count) % count;
  };
  strip.kv_head = take(index, p_.kv_heads);
  if (std::exchange(strip.rectangle, index) == index) return;
  int64_t track = take(index, tracks_);
  const int64_t lead_piece = take(index, pieces_[lead_]);
  strip.example = index;
  strip.first_cell = track * cells_;
  for (int a : {kAcross, kDown}) {
    const int64_t group = take(track, groups_[a]);
    const int64_t piece = a == lead_ ? lead_piece : take(track, pieces_[a]);
    find_axis(a, strip.example, group, piece, strip.axes[a]);
  }
}

void Strips::find_axis(int a, int64_t example, int64_t group, int64_t piece,
                       StripAxis& found) const {
  const int64_t dilation = rule(a).dilation;
  const auto count_before = [=](int64_t end) {
    return int32_t(ceil_div(greater(end - group, 0), dilation));
  };
  const int32_t existing = count_before(p_.keys[a + 1]);
  const int32_t members = count_before(p_.anchor(example, a + 1).extent);
  const int32_t present = p_.anchor(example, 0).extent > 0 ? lesser(existing, members) : 0;
  found.first_token = group * token_stride(a) + (a == kDown ? example * p_.key_count() : 0);
  found.token_step = dilation * token_stride(a);
  found.owned = {int32_t(lesser(piece * lengths_[a], existing)),
                 int32_t(lesser((piece + 1) * lengths_[a], existing))};
  found.halo = found.owned;
  found.sides.clear();
  if (found.owned.size() == 0) return;

  const Window& window = windows_[a];
  Range queries = found.owned;
  if (const Range own = intersect(queries, Range{0, present}); is_backward_ && own.size() > 0) {
    queries = hull(queries, {window.queries(own.begin, members).begin,
                             lesser(window.queries(own.end - 1, members).end, present)});
  }
  const int64_t offsets[] = {offset(0)[a], offset(1)[a], offset(2)[a], offset(3)[a]};
  const auto aligned = int32_t(-alignment(a));
  for (int64_t first = queries.begin & -quad_[a]; first < queries.end; first += quad_[a]) {
    Side side{};
    side.first = first;
    side.token = found.first_token + first * found.token_step;
    side.is_owned = found.owned.contains(first);
    for (int lane = 0; lane < kQuad; ++lane) {
      const int64_t rank = first + offsets[lane];
      side.existing |= (rank < existing) << lane;
      if (rank >= present) continue;
      const Range keys = intersect(window.keys(rank, members), Range{0, present});
      if (lane == 0) side.keys.begin = keys.begin & aligned;  // no window starts earlier
      side.keys.end = greater(side.keys.end, keys.end);
      side.present |= 1 << lane;
      side.begin[lane] = keys.begin - side.keys.begin;
      side.end[lane] = keys.end - side.keys.begin;
      side.first_slot[lane] = window.first_slot(rank, members) - side.keys.begin;
    }
    if (side.present) found.halo = hull(found.halo, side.keys);
    const bool repeats = !found.sides.empty() && is_shifted(found.sides.back(), side);
    side.kind = repeats ? found.sides.back().kind : found.sides.size();
    found.sides.push_back(side);
  }
}

}  // namespace jax_attn::cpu
