// Which pairs of a tile attend. Each lane reduces its row to one bit for each column, and two votes
// then tell the warp whether the tile is empty, partial or full.
#pragma once

#include "cuda/local/rows.cuh"

namespace jax_attn::cuda {

template <class Bits>
JAX_ATTN_DEVICE uint32_t word_of(Bits bits, int w) {
  return static_cast<uint32_t>(bits >> 32 * w);
}

// Calls `body(attends, r, j)` for each of a lane's pairs. `word(r, w)` gives 32 of row r's bits.
template <class Pairs, class Word, class Body>
JAX_ATTN_DEVICE void for_each_pair(Word word, Body body) {
  // A lane has two bits in each byte of a row's. Four words' make one, whose bytes each become
  // predicates in one instruction.
  constexpr int kRowWords = ceil_div(Pairs::kWidth, 8), kWords = Pairs::kRows * kRowWords;
  unrolled<(kWords + 3) / 4>([&](int group) {
    uint32_t own = 0;
    unrolled<lesser(kWords, 4)>([&](int i) {
      const int w = 4 * group + i;
      own |= (word(w / kRowWords, w % kRowWords) >> Pairs::column(0) & 0x03030303) << 2 * i;
    });
    own = ptx::opaque(own);
    unrolled<32>([&](int bit) {
      const int w = 4 * group + bit % 8 / 2, j = w % kRowWords * 8 + bit / 8 * 2 + bit % 2;
      if (w < kWords && j < Pairs::kWidth) body((own & 1u << bit) != 0, w / kRowWords, j);
    });
  });
}

// In the registers of the lanes that look after the rows.
template <class C>
class TileMask {
 public:
  using Bits = typename C::Bits;
  static constexpr Bits kFull = ~Bits{0} >> (8 * sizeof(Bits) - C::kColumns);

  Bits bits;

  // Removes masked columns, and those of other segments where `has_segments`.
  JAX_ATTN_DEVICE void restrict_to(const ColumnTraits<C::kColumns>& columns, const Traits& row,
                                   bool has_segments) {
    bits &= columns_where([&](int c) { return columns.is_real[c] != 0; });
    if (!has_segments) return;
    // One round for each segment among the rows, of which there are seldom more than two.
    for (unsigned left = __ballot_sync(kAllLanes, bits != 0); left != 0;) {
      const int32_t segment = __shfl_sync(kAllLanes, row.segment, __ffs(left) - 1);
      const Bits same = columns_where([&](int c) { return columns.segments[c] == segment; });
      if (row.segment == segment) bits &= same;
      left &= ~__ballot_sync(kAllLanes, row.segment == segment);
    }
  }

  // Keeps the pairs that `attends(the warp's row, column)`. Lanes take the columns, a row at a
  // time.
  template <class Test>
  JAX_ATTN_DEVICE void restrict_by(Test attends) {
#pragma unroll 4
    for (int row = 0; row < C::kKeptRows; ++row) {
      const Bits seen = columns_where([&](int c) { return attends(row, c); });
      if (lane() % C::kKeptRows == row) bits &= seen;
    }
  }

  JAX_ATTN_DEVICE bool is_empty() const { return !__any_sync(kAllLanes, bits != 0); }

  // Sets the logits of hidden pairs to -inf. Rows that are not real are discarded later, so they do
  // not make a tile partial.
  JAX_ATTN_DEVICE void hide(typename C::Pairs& logits, const Rows<C>& rows) const {
    if (__all_sync(kAllLanes, bits == kFull || !rows.is_real())) return;
    for_each_pair([&](bool attends, int r, int j) {
      if (!attends) logits(r, j) = -kInfinity;
    });
  }

  template <class Body>
  JAX_ATTN_DEVICE void for_each_pair(Body body) const {
    const auto word = [&](int r, int w) { return Rows<C>::of_row(r, word_of(bits, w)); };
    cuda::for_each_pair<typename C::Pairs>(word, body);
  }

  template <class Test>
  JAX_ATTN_DEVICE static Bits columns_where(Test test) {
    Bits found = 0;
    unrolled<sizeof(Bits) / 4>([&](int w) {
      const int column = (kLanes * w + lane()) % C::kColumns;
      found |= static_cast<Bits>(__ballot_sync(kAllLanes, test(column))) << kLanes * w;
    });
    return found;
  }
};

// Where rows are keys, each column has a range of its own.
template <class C>
JAX_ATTN_DEVICE void restrict_to_ranges(const Pass& pass, const Work<C>& work,
                                        const Stage<C>& stage, TileMask<C>& mask) {
  const Item& item = work.item;
  const Range* ranges =
      pass.problem.data.key_ranges + item.head.example * pass.problem.queries[kAxes - 1];
  const Range first = ranges[stage.traits.places[lane() % C::kColumns]];
  const Range last = ranges[stage.traits.places[(kLanes + lane()) % C::kColumns]];
  const uint32_t origin = item.rows[kAxes - 1].anchor.key_origin;
  mask.restrict_by([&](int row, int column) {
    return (column < kLanes ? first : last)
        .contains(static_cast<int>(origin + work.places[C::first_kept_row() + row]));
  });
}

// The ranks in a column set that a real query's range leaves it.
template <class C>
JAX_ATTN_DEVICE Range ranks_in_range(const Pass& pass, const Work<C>& work, int column_set) {
  constexpr int kLast = kAxes - 1;
  const Item& item = work.item;
  const Anchor& anchor = item.rows[kLast].anchor;
  const SetAxis<true> columns = {pass, pass.column_sets[column_set], item.head.example, kLast,
                                 anchor};
  const Range range =
      pass.problem.data
          .key_ranges[item.head.example * pass.problem.queries[kLast] + work.places[C::own_row()]];
  if (columns.is_listed()) return columns.ranks(range);
  const Run run = item.column_sets[column_set].runs[kLast];
  const int group = static_cast<int>(run.first + anchor.key_origin - run.rank * run.step);
  const auto rank = [&](int position) {
    return position > group ? static_cast<int>((position - group - 1) / run.step) + 1 : 0;
  };
  return {rank(range.begin), rank(range.end)};
}

// For a row's keeper, at the start of a column set.
template <class C>
JAX_ATTN_DEVICE void find_visible_box(const Pass& pass, int column_set, const Rows<C>& rows,
                                      Work<C>& work) {
  const Item& item = work.item;
  const bool is_real = rows.is_real();
  const auto find = [&](int a) {
    Range ranks = {0, 0};
    if (is_real) {
      ranks = reach<C>(pass, item.head.example, pass.column_sets[column_set], a, item.rows[a],
                       rows.member(a));
      if constexpr (C::kAnySets && !C::kRowsAreKeys) {
        if (a == kAxes - 1 && pass.problem.data.key_ranges &&
            is_in_sequence(pass, pass.column_sets[column_set])) {
          ranks = intersect(ranks, ranks_in_range(pass, work, column_set));
        }
      }
    }
    const Run run = item.column_sets[column_set].runs[a];
    const auto member = [&](int rank) {
      return max(min(rank - static_cast<int>(run.rank), run.count), 0);
    };
    work.visible.members[a][C::own_row()] = {member(ranks.begin),
                                             member(max(ranks.begin, ranks.end))};
  };
  unrolled<kAxes>(find);
}

// The tokens of a tile whose offsets are 0 after axis `a`, and `offset` along it. That may be the
// tile's size, which stands for 0 in the next period.
template <class Bits>
JAX_ATTN_DEVICE Bits tokens_at(const TileShape& shape, int a, int offset) {
  const int shift = offset << shape.shift[a];
  if constexpr (sizeof(Bits) <= sizeof(uint64_t)) {
    return ptx::shift_left(static_cast<Bits>(shape.starts[a]), shift);
  } else {
    const uint64_t upper = shape.bits[a] + shape.shift[a] <= 6 ? shape.starts[a] : 0;
    return shift < 128 ? (Bits{upper} << 64 | shape.starts[a]) << shift : 0;
  }
}

// The tokens of a tile whose offsets along axis `a` lie in a range, which may reach past the tile.
// That is one stretch of bits in every period, and one subtraction sets all the stretches.
template <class Bits>
JAX_ATTN_DEVICE Bits tokens_between(const TileShape& shape, int a, int begin, int end) {
  const auto at = [&](int offset) {
    return tokens_at<Bits>(shape, a, max(min(offset, shape.size(a)), 0));
  };
  return at(end) - at(begin);
}

// What a lane's row sees of the tile that starts at `corner`.
template <class C>
JAX_ATTN_DEVICE TileMask<C> window_mask(const VisibleBoxes<C>& visible, const TileShape& shape,
                                        const Corner& corner) {
  using Bits = typename C::Bits;
  Bits bits = TileMask<C>::kFull;
  unrolled<kAxes>([&](int a) {
    const Range seen = visible.members[a][C::own_row()];
    const int begin = seen.begin - corner.members[a], end = seen.end - corner.members[a];
    // In wide windows this branch nearly always pays.
    if (C::kIsWgmma && begin <= 0 && end >= shape.size(a)) return;
    bits &= tokens_between<Bits>(shape, a, begin, end);
  });
  return {bits};
}

}  // namespace jax_attn::cuda
