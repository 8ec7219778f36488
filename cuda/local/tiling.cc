#include "cuda/local/tiling.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <limits>
#include <tuple>
#include <vector>

#include "cuda/memo.h"

namespace jax_attn::cuda {
namespace {

using Bits = std::array<int, kAxes>;
constexpr int kMaxBits = 7;
constexpr int64_t kMostSamples = 255;  // of an axis's tiles of rows

// Rough costs of a tile and of a column of its warps, where copying a token of its halo costs 1.
constexpr int kTileCost = 256, kColumnCost = 4;

std::atomic<int64_t> searches = 0;

int log2(int count) { return __builtin_ctz(count); }

TileShape make_shape(const Bits& bits) {
  const int count = 1 << (bits[0] + bits[1] + bits[2]);
  TileShape shape = {{bits[0], bits[1], bits[2]}, {bits[1] + bits[2], bits[2], 0}, {}};
  for (int a = 0; a < kAxes; ++a) {
    for (int n = 0; n < std::min(count, 64); n += shape.size(a) << shape.shift[a]) {
      shape.starts[a] |= uint64_t{1} << n;
    }
  }
  return shape;
}

// Shapes that are long in the last axis come first, and win ties: their tokens are adjacent.
template <class Body>
void for_each_shape(const TokenSet& set, int count, Body body) {
  const int total = log2(count);
  for (int b0 = 0; b0 <= total && 1 << b0 < 2 * std::max(set.extents[0], 1); ++b0) {
    for (int b1 = 0; b0 + b1 <= total && 1 << b1 < 2 * std::max(set.extents[1], 1); ++b1) {
      body(Bits{b0, b1, total - b0 - b1});
    }
  }
}

// Tiles are boxes, so their number is a product of what each axis contributes.
struct AxisCounts {
  int64_t row_tiles[kMaxBits + 1];  // by the rows' bits
  double visits[kMaxBits + 1]
               [kMaxBits + 1];  // of one of those on average, by the columns' bits too
};

// All that the search depends on along one axis.
struct AxisProblem {
  AxisRule rule;
  int64_t keys, rows, columns;

  auto fields() const {
    return std::tie(rule.before, rule.after, rule.stride, rule.dilation, rule.shifts, rule.causal,
                    keys, rows, columns);
  }
  bool operator<(const AxisProblem& other) const { return fields() < other.fields(); }
};

using AxisProblems = std::array<AxisProblem, kAxes>;

AxisCounts count_axis(const AxisProblem& axis, bool rows_are_keys) {
  const int64_t dilation = axis.rule.dilation, longest = ceil_div(axis.rows, dilation);
  const int64_t members = std::max<int64_t>(ceil_div(axis.keys, dilation), 1);
  const auto seen = [&, window = Window(axis.rule)](int64_t rank) {
    return rows_are_keys ? window.queries(rank, members) : window.keys(rank, members);
  };
  // Only the device knows where fewer rows than keys lie, so they are taken to be in the middle.
  const int64_t origin = std::max<int64_t>(members - longest, 0) / 2;
  const int64_t last = std::clamp<int64_t>(origin + longest - 1, 0, members - 1);
  AxisCounts counts = {};
  for (int bits = 0; bits <= kMaxBits; ++bits) {
    const int64_t size = 1 << bits, tiles = ceil_div(longest, size);
    const int64_t samples = std::min(tiles, kMostSamples);
    counts.row_tiles[bits] = std::min(dilation, axis.rows) * tiles;
    for (int64_t sample = 0; sample < samples; ++sample) {
      const int64_t first = std::min(origin + sample * tiles / samples * size, last);
      const Interval halo = {seen(first).begin, seen(std::min(first + size - 1, last)).end};
      const int64_t length = std::min(halo.size(), ceil_div(axis.columns, dilation));
      for (int c = 0; c <= kMaxBits; ++c) counts.visits[bits][c] += ceil_div(length, 1 << c);
    }
    for (double& visits : counts.visits[bits]) visits /= std::max<int64_t>(samples, 1);
  }
  return counts;
}

Tiling search_windows(const AxisProblems& problem, const TokenSet& rows, int row_count,
                      const TokenSet& columns, int column_count, int rank, int key_bits) {
  ++searches;
  AxisCounts axes[kAxes];
  for (int a = 0; a < kAxes; ++a) axes[a] = count_axis(problem[a], !rows.are_queries);
  std::vector<Tiling> tilings;
  for_each_shape(rows, row_count, [&](const Bits& r) {
    if (!rows.are_queries && r[kLastAxis] < key_bits) return;
    const int64_t row_tiles =
        axes[0].row_tiles[r[0]] * axes[1].row_tiles[r[1]] * axes[2].row_tiles[r[2]];
    Bits best = {};
    double fewest = std::numeric_limits<double>::infinity();
    for_each_shape(columns, column_count, [&](const Bits& c) {
      if (rows.are_queries && c[kLastAxis] < key_bits) return;
      double visits = row_tiles;
      for (int a = 0; a < kAxes; ++a) visits *= axes[a].visits[r[a]][c[a]];
      if (visits >= fewest) return;
      fewest = visits;
      best = c;
    });
    tilings.push_back(
        {make_shape(r), make_shape(best), row_tiles, fewest * row_count * column_count});
  });
  std::stable_sort(tilings.begin(), tilings.end(),
                   [](const Tiling& a, const Tiling& b) { return a.pairs < b.pairs; });
  return tilings[std::min<size_t>(rank, tilings.size() - 1)];
}

// Of any tile of `size` rows. Unlike the counts above it is exact, since memory is laid out by it.
int longest_halo(const AxisProblem& axis, bool rows_are_keys, int size) {
  const Window window(axis.rule);
  const int64_t dilation = axis.rule.dilation;
  int longest = 1;
  for (const int64_t members : {axis.keys / dilation, ceil_div(axis.keys, dilation)}) {
    const auto seen = [&](int64_t rank) {
      return rows_are_keys ? window.queries(rank, members) : window.keys(rank, members);
    };
    // Away from the edges the halos repeat, so the tiles near those have every length.
    const int64_t tiles = ceil_div(members, size);
    const int64_t near = std::min(tiles, window_span(axis.rule) + 2 * axis.rule.stride);
    for (int64_t n = 0; n < near; ++n) {
      for (const int64_t first : {n * size, (tiles - 1 - n) * size}) {
        const int64_t last = std::min(first + size, members) - 1;
        longest = std::max(longest, seen(last).end - seen(first).begin);
      }
    }
  }
  return longest;
}

std::optional<HaloTiling> search_halos(const AxisProblems& problem, const TokenSet& rows,
                                       int row_count, int warp_row_count, int most_tokens) {
  ++searches;
  int halos[kAxes][kMaxBits + 1];
  for (int a = 0; a < kAxes; ++a) {
    const AxisProblem& axis = problem[a];
    if (std::min(window_span(axis.rule), ceil_div(axis.keys, axis.rule.dilation)) > most_tokens)
      return {};
    for (int bits = 0; bits <= log2(row_count); ++bits)
      halos[a][bits] = longest_halo(axis, !rows.are_queries, 1 << bits);
  }
  std::optional<HaloTiling> best;
  double least = std::numeric_limits<double>::infinity();
  for_each_shape(rows, row_count, [&](const Bits& r) {
    for_each_shape(rows, warp_row_count, [&](const Bits& w) {
      const Bits warps = {r[0] - w[0], r[1] - w[1], r[2] - w[2]};
      if (*std::min_element(warps.begin(), warps.end()) < 0) return;
      HaloTiling tiling = {make_shape(r), make_shape(warps), make_shape(w), {}, {}, 1};
      int64_t tokens = 1, columns = 1;
      for (int a = 0; a < kAxes; ++a) {
        const int64_t length = problem[a].rows, dilation = problem[a].rule.dilation;
        tokens *= tiling.halo[a] = halos[a][r[a]];
        columns *= tiling.warp_halo[a] = halos[a][w[a]];
        tiling.row_tiles *=
            std::min(dilation, length) * ceil_div(ceil_div(length, dilation), 1 << r[a]);
      }
      const double cost = static_cast<double>(tiling.row_tiles) *
                          (kTileCost + tokens + kColumnCost * round_up(columns, 16));
      if (tokens > most_tokens || cost >= least) return;
      least = cost;
      best = tiling;
    });
  });
  return best;
}

AxisProblems axis_problems(const LocalAttention& p, const TokenSet& rows, const TokenSet& columns) {
  AxisProblems problem;
  for (int a = 0; a < kAxes; ++a) {
    problem[a] = {p.rules[a], p.keys[a], rows.extents[a], columns.extents[a]};
  }
  return problem;
}

TileShape search_whole(const TokenSet& set, int count) {
  ++searches;
  TileShape best = make_shape({0, 0, log2(count)});
  for_each_shape(set, count, [&](const Bits& bits) {
    const TileShape shape = make_shape(bits);
    if (tile_count(set, shape) < tile_count(set, best)) best = shape;
  });
  return best;
}

}  // namespace

Tiling tile_windows(const LocalAttention& p, const TokenSet& rows, int row_count,
                    const TokenSet& columns, int column_count, int rank, int key_bits) {
  const AxisProblems problem = axis_problems(p, rows, columns);
  static Memo<std::tuple<AxisProblems, bool, int, int, int, int>, Tiling> known;
  return known.get({problem, rows.are_queries, row_count, column_count, rank, key_bits}, [&] {
    return search_windows(problem, rows, row_count, columns, column_count, rank, key_bits);
  });
}

std::optional<HaloTiling> tile_halos(const LocalAttention& p, const TokenSet& rows, int row_count,
                                     int warp_row_count, int most_tokens) {
  const AxisProblems problem = axis_problems(p, rows, rows);
  static Memo<std::tuple<AxisProblems, bool, int, int, int>, std::optional<HaloTiling>> known;
  return known.get({problem, rows.are_queries, row_count, warp_row_count, most_tokens}, [&] {
    return search_halos(problem, rows, row_count, warp_row_count, most_tokens);
  });
}

TileShape tile_whole(const TokenSet& set, int count) {
  static Memo<std::array<int, kAxes + 1>, TileShape> known;
  return known.get({set.extents[0], set.extents[1], set.extents[2], count},
                   [&] { return search_whole(set, count); });
}

int64_t tiling_searches() { return searches; }

int64_t tile_count(const TokenSet& set, const TileShape& shape) {
  int64_t tiles = 1;
  for (int a = 0; a < kAxes; ++a) tiles *= ceil_div(set.extents[a], shape.size(a));
  return tiles;
}

}  // namespace jax_attn::cuda
