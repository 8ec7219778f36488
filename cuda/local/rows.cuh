// Finds and fetches the rows that a warp looks after.
#pragma once

#include "cuda/local/shared.cuh"
#include "cuda/local/tokens.cuh"

namespace jax_attn::cuda {

template <class C>
class Rows {
 public:
  JAX_ATTN_DEVICE Rows(const Pass& pass, Work<C>& work)
      : pass_(pass), item_(work.item), work_(work) {
    const Token<C::kAnySets> token = row_token<C::kAnySets>(pass, item_, C::own_row());
    bool is_real = true;
    unrolled<kAxes>([&](int a) {
      is_real &= item_.rows[a].present_begin <= member(a) && member(a) < item_.rows[a].present_end;
    });
    if constexpr (C::kGeneral) {
      const uint32_t query_head = query_head_number(pass, item_.head);
      if (is_real) traits = read_traits<C>(pass, item_, pass.rows, token, query_head);
      is_real = traits.is_real();
      if (C::is_keeper()) {
        work.bias_labels[C::own_row()] = traits.bias_label;
        work.places[C::own_row()] = is_real ? token.index : 0;
      }
    }
    index_ = is_real ? token.index : kNoToken;
    if (C::is_keeper()) {
      work.tokens[C::own_row()] = token.index;
      work.is_real[C::own_row()] = is_real;
    }
  }

  // Starts to copy their vectors.
  JAX_ATTN_DEVICE void fetch(RowTiles<C>& to) const {
    // Warps that share rows fetch one array each.
    constexpr int kArrays = C::kIsTangent ? 1 : C::kRowArrays / C::kShares;
    const int first = warp() % C::kShares;
    Source sources[kArrays];
    unrolled<kArrays>([&](int i) { sources[i] = source(item_.head, pass_.rows, first + i); });
    gather<C::kKeptRows, kArrays>(to.tiles + first, sources, C::first_kept_row(), index_);
    if constexpr (C::kIsTangent) {
      if (!pass_.tangents.queries) return;
      const Source own = in_tangent(sources[0], pass_.rows.arrays[0], pass_.tangents.queries);
      gather<C::kKeptRows, 1>(to.tiles + 1, &own, C::first_kept_row(), index_);
    }
  }

  Traits traits;

  // For a row's keeper, and after a barrier for any lane.
  JAX_ATTN_DEVICE bool is_real() const { return work_.is_real[C::own_row()]; }

  JAX_ATTN_DEVICE int member(int a) const { return pass_.rows.shape.offset(C::own_row(), a); }

  // What the lane that looks after a fragment's row r holds in `value`.
  template <class T>
  JAX_ATTN_DEVICE static T of_row(int r, T value) {
    return __shfl_sync(kAllLanes, value, C::Pairs::row(r));
  }

  JAX_ATTN_DEVICE uint32_t dropout_code(uint32_t query_head) const {
    const Token<true> token = row_token<true>(pass_, item_, C::own_row());
    return cuda::dropout_code(pass_, item_, pass_.rows, token, query_head);
  }

  // In its array, or kNoToken if it is not real.
  JAX_ATTN_DEVICE int own_index() const { return index_; }
  JAX_ATTN_DEVICE int index(int r) const { return of_row(r, index_); }

 private:
  const Pass& pass_;
  const Item& item_;
  const Work<C>& work_;
  int index_;
};

}  // namespace jax_attn::cuda
