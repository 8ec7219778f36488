// A dense bias and its gradient, which have an entry for each pair of a sequence. They are read
// where they lie, through the cache.
#pragma once

#include "cuda/local/visibility.cuh"

namespace jax_attn::cuda {

// For thread 0, as a stage is filled. `head` is the query head's number in its example.
template <int kColumns>
JAX_ATTN_DEVICE void find_dense_matrices(const Pass& pass, uint32_t example, uint32_t head,
                                         ColumnTraits<kColumns>& traits) {
  const LocalAttention& p = pass.problem;
  if (p.data.dense_mask) traits.dense_mask_at = p.dense_mask_layout.start(example, head);
  if (p.inputs.dense_bias) traits.dense_bias_at = p.dense_bias_layout.start(example, head);
  if (pass.dense_gradient.array) {
    traits.dense_gradient_at = pass.dense_gradient.layout.start(example, head);
  }
}

// One tile of them. Each method does nothing where the call or the tile has no such operand.
template <class C>
class DensePairs {
 public:
  using Pairs = typename C::Pairs;

  JAX_ATTN_DEVICE DensePairs(const Pass& pass, const Work<C>& work, const TokenSet& column_set,
                             const Stage<C>& stage)
      : pass_(pass),
        row_places_(work.places + C::first_kept_row()),
        columns_(stage.traits),
        applies_(is_in_sequence(pass, column_set)) {}

  JAX_ATTN_DEVICE void add_bias(Pairs& scores) const {
    add(scores, pass_.problem.inputs.dense_bias);
  }

  // `array` is the bias or its tangent.
  JAX_ATTN_DEVICE void add(Pairs& scores, const float* array) const {
    if (!array || !applies_) return;
    const Strides strides(pass_.problem.dense_bias_layout);
    unrolled<Pairs::kRows>([&](int r) {
      const float* row = array + columns_.dense_bias_at + strides.row(row_place(r));
      unrolled<Pairs::kWidth>([&](int j) { scores(r, j) += row[strides.column(column_place(j))]; });
    });
  }

  JAX_ATTN_DEVICE bool has_gradient() const { return pass_.dense_gradient.array && applies_; }

  // `gradients` are 0 for hidden pairs, whose entries may be another block's.
  JAX_ATTN_DEVICE void add_gradient(Pairs& gradients) const {
    if (warp() % C::kShares != 0) return;
    const Strides strides(pass_.dense_gradient.layout);
    unrolled<Pairs::kRows>([&](int r) {
      float* row =
          pass_.dense_gradient.array + columns_.dense_gradient_at + strides.row(row_place(r));
      if (strides.of_columns == 0) {
        float sum = 0;
        unrolled<Pairs::kWidth>([&](int j) { sum += gradients(r, j); });
        sum = quad_sum(sum);
        if (sum != 0 && lane_in_quad() == 0) *row += sum;
        return;
      }
      unrolled<Pairs::kWidth>([&](int j) {
        if (gradients(r, j) != 0) row[strides.column(column_place(j))] += gradients(r, j);
      });
    });
  }

 private:
  struct Strides {
    uint32_t of_rows, of_columns;

    JAX_ATTN_DEVICE explicit Strides(const PairLayout& layout)
        : of_rows(static_cast<uint32_t>(C::kRowsAreKeys ? layout.key_stride : layout.query_stride)),
          of_columns(
              static_cast<uint32_t>(C::kRowsAreKeys ? layout.query_stride : layout.key_stride)) {}

    JAX_ATTN_DEVICE uint64_t row(uint32_t place) const {
      return static_cast<uint64_t>(place) * of_rows;
    }
    JAX_ATTN_DEVICE uint64_t column(uint32_t place) const {
      return static_cast<uint64_t>(place) * of_columns;
    }
  };

  JAX_ATTN_DEVICE uint32_t row_place(int r) const { return row_places_[Pairs::row(r)]; }
  JAX_ATTN_DEVICE uint32_t column_place(int j) const { return columns_.places[Pairs::column(j)]; }

  const Pass& pass_;
  const uint32_t* row_places_;
  const ColumnTraits<C::kColumns>& columns_;
  bool applies_;
};

}  // namespace jax_attn::cuda
