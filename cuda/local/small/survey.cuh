// What a block finds once for all its visits: its tokens, where they lie in a stage, and which
// pairs attend.
#pragma once

#include "cuda/local/halves/terms.cuh"
#include "cuda/local/small/config.cuh"
#include "cuda/local/tokens.cuh"

namespace jax_attn::cuda::small {

// All that a lane needs for a step, in one word: a bit for each of its pairs, and the chunk of the
// halo at which it points ldmatrix for each of the two products.
struct Step {
  static constexpr int kChunkBits = 12;
  static_assert(kChunkBytes << kChunkBits == kMostHaloBytes);

  uint32_t word;

  JAX_ATTN_DEVICE static constexpr uint32_t bit(int r, int j) { return 1u << (2 * j + r); }

  JAX_ATTN_DEVICE static Step of(uint32_t bits, uint32_t dots_chunk, uint32_t sums_chunk) {
    return {bits | dots_chunk << 8 | sums_chunk << (8 + kChunkBits)};
  }
  JAX_ATTN_DEVICE bool attends(int r, int j) const { return word & bit(r, j); }
  JAX_ATTN_DEVICE uint32_t dots_offset() const { return offset(8); }
  JAX_ATTN_DEVICE uint32_t sums_offset() const { return offset(8 + kChunkBits); }

 private:
  JAX_ATTN_DEVICE uint32_t offset(int shift) const {
    return word >> (shift - 4) & (kMostHaloBytes - kChunkBytes);
  }
};

// A word for each of a lane's columns in a step.
struct ColumnWords {
  uint32_t words[Pairs::kWidth];

  JAX_ATTN_DEVICE uint32_t operator[](int j) const { return words[j]; }
};

template <class C>
class Survey {
 public:
  // The whole block calls this, and a barrier then publishes its tables.
  JAX_ATTN_DEVICE Survey(const Call& call, const Item& item)
      : pass_(call.pass),
        layout_(call.layout),
        first_step_(warp() * layout_.steps),
        own_steps_(layout_.steps_at + (first_step_ * kLanes + lane()) * sizeof(Step)),
        own_words_((first_step_ * (kStepColumns / 4) + lane_in_quad()) * sizeof(uint4)) {
    list_slots(item);
    Corner origin;
    const Sight sight = find_row(item, origin);
    list_steps(item, origin, sight);
  }

  int own_index;                  // of the warp's row `lane() % kWarpRows`, or kNoToken
  int indices[Pairs::kRows];      // of a fragment's rows
  uint32_t labels[Pairs::kRows];  // see `label_of`
  int steps = 1;                  // up to the last in which a pair of the warp's attends

  JAX_ATTN_DEVICE Slot slot(int number) const {
    const uint2 words = shared_at<uint2>(layout_.slots_at)[number];
    return {static_cast<int>(words.x), words.y};
  }
  JAX_ATTN_DEVICE Step step(int s) const { return shared_at<Step>(own_steps_)[s * kLanes]; }
  JAX_ATTN_DEVICE ColumnWords column_places(int s) const { return words(layout_.places_at, s); }
  JAX_ATTN_DEVICE ColumnWords column_labels(int s) const { return words(layout_.labels_at, s); }

 private:
  // Coordinates in a warp's halo lie in one word, each below a guard bit. A subtraction that leaves
  // all the guards standing has then compared all three.
  static constexpr int kFieldBits = 10;
  static constexpr uint32_t kOnes = 1 | 1 << kFieldBits | 1 << 2 * kFieldBits;
  static constexpr uint32_t kGuards = kOnes << (kFieldBits - 1);
  static_assert(kMostSlots < 1 << (kFieldBits - 1));

  JAX_ATTN_DEVICE static uint32_t pack(const Corner& at) {
    return at.members[0] | at.members[1] << kFieldBits | at.members[2] << 2 * kFieldBits;
  }

  // The box of columns that a row sees.
  struct Sight {
    uint32_t begin, end;

    JAX_ATTN_DEVICE bool contains(uint32_t at) const {
      return ((at + kGuards - begin) & (end + kGuards - kOnes - at) & kGuards) == kGuards;
    }
  };

  JAX_ATTN_DEVICE static Corner coordinates(const Box& box, uint32_t number) {
    const uint32_t line = number / box.sizes[2];
    Corner at = {};
    at.members[0] = line / box.sizes[1];
    at.members[1] = line % box.sizes[1];
    at.members[2] = number % box.sizes[2];
    return at;
  }

  JAX_ATTN_DEVICE uint32_t place_of(const Corner& at) const {
    uint32_t place = 0;
    unrolled<kAxes>([&](int a) { place += at.members[a] * layout_.skews[a]; });
    return place;
  }

  JAX_ATTN_DEVICE Token<false> column_token(const Item& item, const Corner& at) const {
    const auto runs = [&](int a) { return item.column_sets[0].runs[a]; };
    return {pass_, item.head, pass_.column_sets[0], runs, at, 0};
  }

  JAX_ATTN_DEVICE static int index_of(const Token<false>& token, int64_t heads) {
    return token.index == kNoToken ? kNoToken : token.index * static_cast<int>(heads);
  }

  // A row's and a column's add up to their entry in the bias table. In a half they give their slot:
  // among those of the block's rows for qk and av, and past the visit's first for avt.
  JAX_ATTN_DEVICE uint32_t label_of(const Item& item, const TokenSet& set, bool is_query,
                                    const Token<false>& token) const {
    if (!C::kIsHalf) return bias_label(pass_.problem, set, token.ranks);
    if (token.index == kNoToken) return 0;
    const auto steps = [&](int a) -> int {
      return is_query ? slot_along(pass_, item, a, token.ranks[a], 0) : token.ranks[a];
    };
    const uint32_t query =
        C::kRowsAreKeys ? index_of(token, pass_.problem.heads) : first_row() + lane() % kWarpRows;
    return slots_between(pass_.slots, steps) + (is_query ? query * pass_.slots.count : 0);
  }

  JAX_ATTN_DEVICE void list_slots(const Item& item) const {
#pragma unroll 1
    for (int slot = ptx::thread_index(); slot < layout_.halo.count; slot += kThreads) {
      const Corner at = coordinates(layout_.halo, slot);
      const uint32_t place = place_of(at), offset = C::first_chunk(slot, place) * kChunkBytes;
      const int index = index_of(column_token(item, at), pass_.problem.kv_heads);
      shared_at<uint2>(layout_.slots_at)[slot] = {static_cast<uint32_t>(index),
                                                  place * kMostHaloBytes + offset};
    }
  }

  // Gives the sight of the lane's own row, from the `origin` of the warp's halo in the tile's.
  JAX_ATTN_DEVICE Sight find_row(const Item& item, Corner& origin) {
    Corner at = {}, begin, end;
    unrolled<kAxes>([&](int a) {
      at.members[a] = (layout_.warps.offset(warp(), a) << layout_.warp_rows.bits[a]) +
                      layout_.warp_rows.offset(lane() % kWarpRows, a);
      Range seen = {0, 0};
      if (at.members[a] < item.rows[a].run.count) {
        const Range ranks = reach<C>(pass_, item.head.example, pass_.column_sets[0], a,
                                     item.rows[a], at.members[a]);
        const int first = item.column_sets[0].runs[a].rank;
        seen = {ranks.begin - first, ranks.end - first};
      }
      const int size = layout_.warp_halo.sizes[a].value();
      const int latest = layout_.halo.sizes[a].value() - size;
      origin.members[a] = max(min(__shfl_sync(kAllLanes, seen.begin, 0), latest), 0);
      const auto within = [&](int member) { return max(min(member - origin.members[a], size), 0); };
      begin.members[a] = within(seen.begin);
      end.members[a] = within(seen.end);
    });
    const Token<false> token(
        pass_, item.head, pass_.rows, [&](int a) { return item.rows[a].run; }, at, 0);
    own_index = index_of(token, pass_.problem.heads);
    const uint32_t label = label_of(item, pass_.rows, !C::kRowsAreKeys, token);
    unrolled<Pairs::kRows>([&](int r) {
      indices[r] = __shfl_sync(kAllLanes, own_index, Pairs::row(r));
      if constexpr (C::kHasLabels) labels[r] = __shfl_sync(kAllLanes, label, Pairs::row(r));
    });
    return {pack(begin), pack(end)};
  }

  // Each lane finds one column of a step, and the others ask it.
  JAX_ATTN_DEVICE void list_steps(const Item& item, const Corner& origin, Sight own) {
    Sight sights[Pairs::kRows];
    unrolled<Pairs::kRows>([&](int r) {
      sights[r] = {__shfl_sync(kAllLanes, own.begin, Pairs::row(r)),
                   __shfl_sync(kAllLanes, own.end, Pairs::row(r))};
    });
    const int own_lane = lane(), count = layout_.warp_halo.count;
#pragma unroll 1
    for (int s = 0; s < layout_.steps; ++s) {
      // Columns past the last one repeat it, and lie in no row's sight.
      const int column = s * kStepColumns + own_lane % kStepColumns;
      Corner at = coordinates(layout_.warp_halo, min(column, count - 1));
      const uint32_t packed = column < count ? pack(at) : kGuards - kOnes;
      uint32_t bits = 0, slot = 0;
      unrolled<Pairs::kWidth>([&](int j) {
        const uint32_t other = __shfl_sync(kAllLanes, packed, Pairs::column(j));
        unrolled<Pairs::kRows>([&](int r) {
          if (sights[r].contains(other)) bits |= Step::bit(r, j);
        });
      });
      if (__any_sync(kAllLanes, bits != 0)) steps = s + 1;

      unrolled<kAxes>([&](int a) {
        at.members[a] += origin.members[a];
        slot = slot * layout_.halo.sizes[a].value() + at.members[a];
      });
      const uint32_t place = place_of(at), first = C::first_chunk(slot, place);
      const uint32_t for_dots = __shfl_sync(kAllLanes, first, own_lane % 8 + own_lane / 16 * 8);
      shared_at<Step>(own_steps_)[s * kLanes] =
          Step::of(bits, for_dots ^ own_lane / 8 % 2, first ^ own_lane / 16);

      if (own_lane >= kStepColumns) continue;
      // The four columns of each lane of a quad lie side by side.
      const int word =
          (first_step_ + s) * kStepColumns + own_lane % 8 / 2 * 4 + own_lane / 8 * 2 + own_lane % 2;
      if constexpr (C::kIsKeyGradient) shared_at<uint32_t>(layout_.places_at)[word] = place;
      if constexpr (C::kHasLabels) {
        shared_at<uint32_t>(layout_.labels_at)[word] =
            label_of(item, pass_.column_sets[0], C::kRowsAreKeys, column_token(item, at));
      }
    }
  }

  JAX_ATTN_DEVICE ColumnWords words(uint32_t table_at, int s) const {
    const uint4 four = shared_at<uint4>(table_at + own_words_)[s * (kStepColumns / 4)];
    return {{four.x, four.y, four.z, four.w}};
  }

  const Pass& pass_;
  const Layout& layout_;
  const int first_step_;                  // of the warp's, among the block's
  const uint32_t own_steps_, own_words_;  // where the lane's start
};

}  // namespace jax_attn::cuda::small
