// A sequence's mask, whose entries stand for pairs or for blocks of them. It is read where it lies,
// through the cache: first to find the next tile that it shows, and then for that tile's pairs.
#pragma once

#include "cuda/local/tiles.cuh"
#include "cuda/local/visibility.cuh"

namespace jax_attn::cuda {

template <class C>
JAX_ATTN_DEVICE bool has_mask(const Pass& pass, int l) {
  return C::kAnySets && pass.problem.data.dense_mask && is_in_sequence(pass, pass.column_sets[l]);
}

// The lines of a mask's matrix that a warp's rows have. Lanes take the columns.
template <class C>
class MaskLines {
 public:
  JAX_ATTN_DEVICE MaskLines(const Pass& pass, const Work<C>& work)
      : mask_(pass.problem.data.dense_mask), layout_(pass.problem.dense_mask_layout) {
    const bool is_real = work.is_real[C::own_row()];
    const unsigned real = __ballot_sync(kAllLanes, is_real);
    const uint32_t own = row_stride() == 0 ? 0 : work.places[C::own_row()] / row_block();
    const uint32_t first = __shfl_sync(kAllLanes, own, max(__ffs(real) - 1, 0));
    line_ = is_real ? own : first;
    count_ = real == 0 ? 0 : __all_sync(kAllLanes, line_ == first) ? 1 : C::kKeptRows;
  }

  JAX_ATTN_DEVICE bool is_empty() const { return count_ == 0; }

  JAX_ATTN_DEVICE const Divisor& column_block() const {
    return C::kRowsAreKeys ? layout_.query_block : layout_.key_block;
  }

  // Whether any row is shown the column at a lane's `place`, in the head's `matrix`.
  JAX_ATTN_DEVICE bool show(uint32_t matrix, uint32_t place) const {
    const uint8_t* entries = column(matrix * layout_.matrix_size, place);
    if (count_ == 1) return entries[line(0)];
    uint32_t any = 0;
#pragma unroll 4
    for (int row = 0; row < C::kKeptRows; ++row) any |= entries[line(row)];
    return any;
  }

  JAX_ATTN_DEVICE void apply(const ColumnTraits<C::kColumns>& columns, TileMask<C>& mask) const {
    const auto attends = [&](int row, int c) {
      return column(columns.dense_mask_at, columns.places[c])[line(row)] != 0;
    };
    if (count_ > 1) return mask.restrict_by(attends);
    mask.bits &= mask.columns_where([&](int c) { return attends(0, c); });
  }

 private:
  JAX_ATTN_DEVICE const Divisor& row_block() const {
    return C::kRowsAreKeys ? layout_.key_block : layout_.query_block;
  }
  JAX_ATTN_DEVICE uint32_t row_stride() const {
    return C::kRowsAreKeys ? layout_.key_stride : layout_.query_stride;
  }
  JAX_ATTN_DEVICE uint64_t line(int row) const {
    return uint64_t{__shfl_sync(kAllLanes, line_, row)} * row_stride();
  }
  JAX_ATTN_DEVICE const uint8_t* column(int64_t start, uint32_t place) const {
    const uint32_t stride = C::kRowsAreKeys ? layout_.query_stride : layout_.key_stride;
    return mask_ + start + uint64_t{place / column_block()} * stride;
  }

  const uint8_t* mask_;
  const PairLayout& layout_;
  uint32_t line_;  // of a lane's row, or of a real one in its stead
  int count_;      // 1 if all the rows have the same
};

// Leads a walk past the tiles in which the mask shows nothing. Each warp that fetches notes the
// next *stop* for its own rows, and the walk goes to the earliest. `turn` changes by one from call
// to call, and a barrier goes between them.
template <class C>
class Route {
 public:
  JAX_ATTN_DEVICE Route(const Pass& pass, const Work<C>& work, int l, Stops<C>& stops)
      : pass_(pass), work_(work), l_(l), stops_(stops) {}

  JAX_ATTN_DEVICE void start(uint32_t turn, const TileSpan<C>& span) const {
    const Corner corner = span.first_corner();
    note(turn, seek({matrix_of(corner.head), corner.members[kLastAxis], corner.head, span.count}));
  }

  // Gives the next tile's corner, if there is one.
  JAX_ATTN_DEVICE bool take(uint32_t turn, Corner& corner) const {
    const auto& noted = stops_[turn % 2];
    int earliest = 0;
    unrolled<C::kFetchingWarps>([&](int w) {
      if (noted[w].left > noted[earliest].left) earliest = w;
    });
    Stop stop = noted[earliest];
    if (__all_sync(kAllLanes, stop.left == 0)) return false;
    corner = stop.corner();
    // A warp whose own stop is still ahead need not look again.
    const bool has_arrived = __all_sync(kAllLanes, noted[warp()].left == stop.left);
    note(turn - 1, has_arrived ? seek(after(stop)) : noted[warp()]);
    return true;
  }

 private:
  JAX_ATTN_DEVICE void note(uint32_t turn, const Stop& stop) const {
    if (lane() == 0) stops_[turn % 2][warp()] = stop;
    __syncwarp();  // or ptxas would take the lanes to stay apart
  }

  JAX_ATTN_DEVICE uint32_t matrix_of(int later_head) const {
    const Head& head = work_.item.head;
    return pass_.problem.dense_mask_layout.matrix(head.example, head.query_head + later_head);
  }

  JAX_ATTN_DEVICE Stop after(Stop stop) const {
    const Corner next = next_tile<C>(pass_, work_.item, l_, stop.corner());
    if (C::kRowsAreKeys && next.head != stop.head) stop.matrix = matrix_of(next.head);
    return {stop.matrix, next.members[kLastAxis], next.head, stop.left - 1};
  }

  // The first tile from `stop` on that shows something to the warp's rows.
  JAX_ATTN_DEVICE Stop seek(Stop stop) const {
    const MaskLines<C> lines(pass_, work_);
    if (lines.is_empty()) return {};
    const int bits = pass_.column_sets[l_].shape.bits[kLastAxis];
#pragma unroll 1
    for (; __all_sync(kAllLanes, stop.left > 0); stop = after(stop)) {
      const uint32_t tiles = min(stop.left, ((run().count - stop.member - 1u) >> bits) + 1);
      const uint32_t end = min(stop.member + (tiles << bits), static_cast<uint32_t>(run().count));
      const uint32_t found = first_shown(lines, stop, end);
      const uint32_t skipped = (min(found, end - 1) - stop.member) >> bits;
      stop.member += skipped << bits;
      stop.left -= skipped;
      if (__all_sync(kAllLanes, found < end)) break;
    }
    return stop;
  }

  // Among the run's members from the stop's to `end`. Each lane tries one entry.
  JAX_ATTN_DEVICE uint32_t first_shown(const MaskLines<C>& lines, const Stop& stop,
                                       uint32_t end) const {
    const SetAxis<true> axis = {
        pass_, pass_.column_sets[l_], work_.item.head.example, kLastAxis, {}};
    const Divisor& block = lines.column_block();
    const uint32_t step = run().step;
    // The first member of the entry that is `n` after that of `member`.
    const auto later = [&](uint32_t member, uint32_t n) {
      if (n == 0 || axis.is_listed() || block.value() <= step) return member + n;
      const uint64_t distance = uint64_t{n} * block.value() - axis.place(run(), member) % block;
      const auto places = static_cast<uint32_t>(lesser(distance, kMaxTokens));
      return member + (step == 1 ? places : (places - 1) / step + 1);
    };
#pragma unroll 1
    for (uint32_t member = stop.member; __all_sync(kAllLanes, member < end);
         member = later(member, kLanes)) {
      const uint32_t own = min(later(member, lane()), end - 1);
      const unsigned shown =
          __ballot_sync(kAllLanes, lines.show(stop.matrix, axis.place(run(), own)));
      if (shown != 0) return __shfl_sync(kAllLanes, own, __ffs(shown) - 1);
    }
    return end;
  }

  JAX_ATTN_DEVICE const Run& run() const { return work_.item.column_sets[l_].runs[kLastAxis]; }

  const Pass& pass_;
  const Work<C>& work_;
  const int l_;
  Stops<C>& stops_;
};

}  // namespace jax_attn::cuda
