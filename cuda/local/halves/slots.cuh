// Moves a tile's slots between global and shared memory.
//
// In a fragment, a warp's lanes are spread over eight queries. Here a warp takes one query at a
// time, with a lane for each key, since those slots are adjacent.
#pragma once

#include "cuda/local/halves/terms.cuh"
#include "cuda/local/walk.cuh"

namespace jax_attn::cuda {

// A float for each pair of a tile. The padding keeps a fragment's accesses in different banks.
template <class C>
struct alignas(16) SlotTile {
  static constexpr int kQueries = C::kRowsAreKeys ? C::kColumns : C::kRows;
  static constexpr int kKeys = C::kRowsAreKeys ? C::kRows : C::kColumns;

  float pairs[kQueries][kKeys + (C::kRowsAreKeys ? 4 : 8)];

  JAX_ATTN_DEVICE void store(typename C::Pairs& from) {
    for_each_couple([&](int row, int column, int r, int j) {
      *reinterpret_cast<float2*>(&pairs[row][column]) = {from(r, j), from(r, j + 1)};
    });
  }

  JAX_ATTN_DEVICE typename C::Pairs load() const {
    typename C::Pairs to;
    for_each_couple([&](int row, int column, int r, int j) {
      const float2 both = C::kRowsAreKeys ? float2{pairs[column][row], pairs[column + 1][row]}
                                          : *reinterpret_cast<const float2*>(&pairs[row][column]);
      to(r, j) = both.x;
      to(r, j + 1) = both.y;
    });
    return to;
  }

 private:
  // A fragment's (r, j) and (r, j + 1) are in adjacent columns.
  template <class Body>
  JAX_ATTN_DEVICE static void for_each_couple(Body body) {
    using Pairs = typename C::Pairs;
    unrolled<Pairs::kWidth / 2>([&](int n) {
      unrolled<Pairs::kRows>(
          [&](int r) { body(C::first_row() + Pairs::row(r), Pairs::column(2 * n), r, 2 * n); });
    });
  }
};

template <class C>
JAX_ATTN_DEVICE void replace_hidden(TileMask<C> mask, typename C::Pairs& pairs, float value) {
  if (__all_sync(kAllLanes, mask.bits == mask.kFull)) return;
  mask.for_each_pair([&](bool attends, int r, int j) {
    if (!attends) pairs(r, j) = value;
  });
}

// One query's part of a tile.
struct alignas(16) QuerySlots {
  int64_t origin;  // the index that the slot of the tile's first key has, or would have
  uint64_t keys;   // a bit for each that lies in the query's window
};

template <class C>
struct StageSlots {
  QuerySlots queries[SlotTile<C>::kQueries];
  Optional<C::kRole != Role::kQk, SlotTile<C>> weights;
};

// `slot_along` for a lane's row, which is a real query, and the start of the columns' run.
template <class C>
JAX_ATTN_DEVICE int slot_of_run(const Pass& pass, const Item& item, int a) {
  const int rank = item.rows[a].run.rank + pass.rows.shape.offset(C::own_row(), a);
  return slot_along(pass, item, a, rank, item.column_sets[0].runs[a].rank);
}

// Where a query's slots start, for the head that is `offset` past the block's first.
JAX_ATTN_DEVICE int64_t start_of_slots(const Pass& pass, const Item& item, const TokenSet& queries,
                                       int token, int offset = 0) {
  return (entry_of(item.head, queries, token, pass.problem.heads) + offset) * pass.slots.count;
}

// The slots of one item.
template <class C>
class ItemSlots {
 public:
  JAX_ATTN_DEVICE ItemSlots(const Pass& pass, const Item& item, const Rows<C>& rows)
      : pass_(pass), item_(item) {
    const TileShape& shape = C::kRowsAreKeys ? pass.rows.shape : pass.column_sets[0].shape;
    unrolled<kWords>([&](int w) {
      const auto steps = [&](int a) { return shape.offset(kLanes * w + lane(), a); };
      const int64_t term = slots_between(pass.slots, steps);
      // Or each move would add the array's address anew.
      if constexpr (kWrites) {
        by_key_[w] = ptx::opaque_global(pass.slots.scores + term);
      } else {
        by_key_[w] = ptx::opaque_global(pass.slots.weights + term);
      }
    });
    if (C::kRowsAreKeys || rows.own_index() == kNoToken) return;
    row_origin_ = start_of_slots(pass, item, pass.rows, rows.own_index()) +
                  slots_between(pass.slots, [&](int a) { return slot_of_run<C>(pass, item, a); });
  }

  // For the walk. Finds a tile's slots, and starts to copy any weights. `mask` is the window's.
  JAX_ATTN_DEVICE void fetch(const Corner& corner, TileMask<C> mask, Stage<C>& stage) const {
    // Where rows are queries, no warp needs another's.
    if (!C::kRowsAreKeys && mask.is_empty()) return;
    const QuerySlots own = C::kRowsAreKeys ? of_column(corner) : of_row(corner, mask);
    if (lane() < kCount) stage.slots.queries[warp() * kCount + lane()] = own;
    if constexpr (!kWrites) {
      __syncwarp();
      for_each(stage, stage.slots.weights, [](float& weight, const float* slot, bool exists) {
        start_copy<uint32_t>(&weight, slot, exists);
      });
    }
  }

  // Calls `move(its float in the tile, its slot, whether it has one)` for each pair of the warp's
  // queries.
  template <class Move>
  JAX_ATTN_DEVICE void for_each(const Stage<C>& stage, SlotTile<C>& tile, Move move) const {
    // A move waits for its query to be read, so several are read at once.
    constexpr int kBatch = C::kDim < kMaxDim ? 8 : 4;
    const int own_first = warp() * kCount, own_lane = lane();
    const uint32_t bit = 1u << own_lane;
    unrolled<kCount / kBatch>([&](int batch) {
      const int first = own_first + batch * kBatch;
      QuerySlots queries[kBatch];
      unrolled<kBatch>([&](int i) { queries[i] = stage.slots.queries[first + i]; });
      unrolled<kBatch * kWords>([&](int n) {
        const int i = n / kWords, w = n % kWords;
        move(tile.pairs[first + i][kLanes * w + own_lane], by_key_[w] + queries[i].origin,
             (word_of(queries[i].keys, w) & bit) != 0);
      });
    });
  }

 private:
  static constexpr bool kWrites = C::kRole == Role::kQk;
  static constexpr int kWords = SlotTile<C>::kKeys / kLanes;
  static constexpr int kCount = SlotTile<C>::kQueries / C::kWarps;
  using Float = std::conditional_t<kWrites, float, const float>;

  JAX_ATTN_DEVICE QuerySlots of_row(const Corner& corner, TileMask<C> mask) const {
    const auto steps = [&](int a) { return corner.members[a]; };
    return {row_origin_ + slots_between(pass_.slots, steps), mask.bits};
  }

  JAX_ATTN_DEVICE QuerySlots of_column(const Corner& corner) const {
    const TokenSet& queries = pass_.column_sets[0];
    const auto runs = [&](int a) { return item_.column_sets[0].runs[a]; };
    const Token<false> query(pass_, item_.head, queries, runs, corner, Column<C>::number());
    if (query.index == kNoToken) return {};

    uint64_t keys = ~uint64_t{0};
    unrolled<kAxes>([&](int a) {
      const RowAxis& rows = item_.rows[a];
      const Range ranks = pass_.windows[a].keys(query.ranks[a], rows.group_size);
      const int first = rows.run.rank, begin = max(ranks.begin - first, rows.present_begin);
      const int end = min(ranks.end - first, rows.present_end);
      keys &= tokens_between<unsigned long long>(pass_.rows.shape, a, begin, max(begin, end));
    });
    const auto steps = [&](int a) {
      return slot_along(pass_, item_, a, query.ranks[a], item_.rows[a].run.rank);
    };
    return {start_of_slots(pass_, item_, queries, query.index, corner.head) +
                slots_between(pass_.slots, steps),
            keys};
  }

  const Pass& pass_;
  const Item& item_;
  Float* by_key_[kWords];   // the array, plus the terms of the lane's keys within a tile
  int64_t row_origin_ = 0;  // in the first tile, where rows are queries
};

}  // namespace jax_attn::cuda
