// The steps of a walk over an item's column tiles, for the warps that fetch.
#pragma once

#include "cuda/local/dense.cuh"
#include "cuda/local/mask.cuh"

namespace jax_attn::cuda {

// Each warp that fetches takes an equal share of a tile's columns, one to a lane.
template <class C>
struct Column {
  static constexpr int kShare = C::kColumns / C::kFetchingWarps;

  int index;  // in its array, unless the tile reaches past the runs
  Traits traits;

  // In the tile of set `l` that starts at `corner`.
  JAX_ATTN_DEVICE Column(const Pass& pass, const Item& item, int l, const Corner& corner) {
    const TokenSet& set = pass.column_sets[l];
    const Token<C::kAnySets> token(
        pass, item.head, set, [&](int a) { return item.column_sets[l].runs[a]; }, corner, number());
    index = token.index;
    if constexpr (C::kGeneral) {
      const uint32_t head = query_head_number(pass, item.head, C::kRowsAreKeys ? corner.head : 0);
      if (index != kNoToken) traits = read_traits<C>(pass, item, set, token, head);
    }
  }

  JAX_ATTN_DEVICE static int number() { return warp() * kShare + lane() % kShare; }
};

// Brings a tile's columns into a stage. Each lane gives its own.
template <class C>
class Columns {
 public:
  JAX_ATTN_DEVICE Columns(const Pass& pass, const Item& item, int l, const Corner& corner,
                          const Column<C>& own)
      : pass_(pass),
        item_(item),
        l_(l),
        corner_(corner),
        index_(!C::kGeneral || own.traits.is_real() ? own.index : kNoToken),
        traits_(own.traits) {}

  // For the general kernels.
  JAX_ATTN_DEVICE void note_traits(const Rows<C>& rows, Stage<C>& stage) const {
    auto& noted = stage.traits;
    if (lane() < kCount) {
      noted.is_real[number()] = index_ != kNoToken;
      noted.segments[number()] = traits_.segment;
      noted.places[number()] = max(index_, 0);
      noted.bias_labels[number()] = traits_.bias_label;
      if (C::kHasDropout) noted.dropout_codes[number()] = traits_.dropout_code;
    }
    if (!C::kIsHalf && threadIdx.x == 0) {
      for (int a = 0; C::kMaySumBias && a < kAxes; ++a) {
        noted.first_ranks[a] = item_.column_sets[l_].runs[a].rank + corner_.members[a];
      }
      const LocalAttention& p = pass_.problem;
      const bool has_bias = p.inputs.bias && pass_.column_sets[l_].kind == SetKind::kWindow;
      noted.bias_table = has_bias ? p.inputs.bias + query_head() * p.bias_count() : nullptr;
      find_dense_matrices(pass_, item_.head.example, item_.head.query_head + head(), noted);
    }
    if constexpr (C::kHasDropout && C::kRowsAreKeys) {
      if (pass_.problem.data.dropout_seeds && C::is_keeper()) {
        stage.row_dropout_codes[C::own_row()] = rows.dropout_code(query_head());
      }
    }
  }

  // Starts to copy all that a stage holds of them.
  JAX_ATTN_DEVICE void fetch(Stage<C>& stage) const {
    if constexpr (C::kIsKeyGradient) {
      const QueryStatistics* own =
          pass_.workspace.statistics + head() +
          entry_of(item_.head, pass_.column_sets[l_], index_, pass_.problem.heads);
      if (lane() < kCount) {
        const bool is_real = index_ != kNoToken;
        start_copy<uint2>(stage.statistics.exponents + number(), &own->row_max, is_real);
        start_copy<uint32_t>(stage.statistics.baselines + number(), &own->baseline, is_real);
      }
    }
    fetch_arrays<0, lesser(C::kStageArrays, 2)>(stage.tiles);
    if constexpr (C::kIsTangent) {
      unrolled<2>([&](int i) {
        const void* tangent = pass_.tangents.column_sets[l_][i];
        if (!tangent) return;
        const Source own =
            in_tangent(item_.column_sets[l_].sources[i], pass_.column_sets[l_].arrays[i], tangent);
        gather<kCount, 1>(stage.tiles + 2 + i, &own, warp() * kCount, index_);
      });
    }
  }

  template <int kFirst, int kArrays, class Tile>
  JAX_ATTN_DEVICE void fetch_arrays(Tile* tiles) const {
    Source sources[kArrays];
    unrolled<kArrays>(
        [&](int i) { sources[i] = item_.column_sets[l_].sources[kFirst + i].later_head(head()); });
    gather<kCount, kArrays>(tiles, sources, warp() * kCount, index_);
  }

 private:
  static constexpr int kCount = Column<C>::kShare;

  JAX_ATTN_DEVICE static int number() { return Column<C>::number(); }
  JAX_ATTN_DEVICE int head() const { return C::kRowsAreKeys ? corner_.head : 0; }
  JAX_ATTN_DEVICE uint32_t query_head() const {
    return query_head_number(pass_, item_.head, head());
  }

  const Pass& pass_;
  const Item& item_;
  const int l_;
  const Corner corner_;
  const int index_;  // or kNoToken if it is not real
  const Traits traits_;
};

// From what the window lets a lane's row see to what it does see, a barrier after `note_traits`.
template <class C>
JAX_ATTN_DEVICE void apply_masks(const Pass& pass, const Work<C>& work, const Rows<C>& rows, int l,
                                 const Stage<C>& stage, TileMask<C>& mask) {
  const LocalData& data = pass.problem.data;
  const bool in_sequence = !C::kAnySets || is_in_sequence(pass, pass.column_sets[l]);
  mask.restrict_to(stage.traits, rows.traits, in_sequence && data.segment_ids);
  if (!C::kAnySets) return;
  if constexpr (C::kRowsAreKeys) {
    if (in_sequence && data.key_ranges) restrict_to_ranges(pass, work, stage, mask);
  }
  if (has_mask<C>(pass, l) && !mask.is_empty()) MaskLines<C>(pass, work).apply(stage.traits, mask);
}

}  // namespace jax_attn::cuda
