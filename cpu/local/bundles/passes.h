// Dense attention in each lane of a bundle, and its two derivatives. Both compute the softmax
// again.
#pragma once

#include "cpu/local/bundles/bundle.h"
#include "cpu/simd/math.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class BundleWorker {
 protected:
  explicit BundleWorker(const LocalAttention& p) : p_(p) {}

  // Reads the inputs, and leaves the probabilities in `weights_`. Calls visit(query, its largest
  // logit, its total), of which the total is 0 in a lane that sees nothing.
  template <class Visit>
  JAX_ATTN_INLINE void find_weights(int64_t index, Visit visit) {
    bundle_.assign(index);
    bundle_.read(p_.inputs.query, queries_);
    bundle_.read(p_.inputs.key, keys_);
    bundle_.read(p_.inputs.value, values_);
    bundle_.read_table(p_.inputs.bias, table_);
    multiply(queries_, keys_.transposed(), weights_);
    for (int64_t i = 0; i < tokens_; ++i) {
      Floats* const row = &weights_(i, 0);
      Floats row_max = splat(-kInfinity), total{};
      scale_and_add_table(i, row);
      for (int64_t j = 0; j < tokens_; ++j) row_max = maximum(row[j], row_max);
      const Floats shift = row_max == -kInfinity ? Floats{} : row_max;
      for (int64_t j = 0; j < tokens_; ++j) total += row[j] = exp_nonpositive(row[j] - shift);
      const Floats inverse = total == 0 ? Floats{} : 1.0f / total;
      for (int64_t j = 0; j < tokens_; ++j) row[j] *= inverse;
      visit(i, row_max, total);
    }
  }

  JAX_ATTN_INLINE void scale_and_add_table(int64_t query, Floats* row) const {
    for (int64_t j = 0; j < tokens_; ++j) {
      row[j] = row[j] * p_.score.scale +
               (p_.inputs.bias ? table_.data[bundle_.entry(query, j)] : Floats{});
    }
  }

  // Zeroes the lanes of a row that are not live, whatever they hold.
  JAX_ATTN_INLINE static void keep(Ints is_live, LaneMatrix matrix, int64_t row) {
    for (int64_t c = 0; c < matrix.columns; ++c)
      matrix(row, c) = is_live ? matrix(row, c) : Floats{};
  }

  const LocalAttention& p_;
  const int64_t tokens_ = p_.key_count();
  Bundle bundle_{p_};
  OwnedLaneMatrix queries_{tokens_, p_.head_dim}, keys_{tokens_, p_.head_dim};
  OwnedLaneMatrix values_{tokens_, p_.value_dim}, outputs_{tokens_, p_.value_dim};
  OwnedLaneMatrix weights_{tokens_, tokens_}, table_{1, p_.inputs.bias ? p_.bias_count() : 0};
  Ints is_live_[kMostBundleTokens];  // by query
};

class BundleForwardWorker : BundleWorker {
 public:
  explicit BundleForwardWorker(const LocalForward& call)
      : BundleWorker(call.problem), results_(call.results) {}

  void run(int64_t index) {
    find_weights(index, [&](int64_t i, Floats row_max, Floats total) {
      is_live_[i] = total != 0;
      bundle_.for_each_row(i, [&](int lane, int64_t row) {
        results_.normalizers[row] =
            total[lane] != 0 ? Normalizer{row_max[lane], total[lane]} : Normalizer{};
      });
    });
    multiply(weights_, values_, outputs_);
    for (int64_t i = 0; i < tokens_; ++i) keep(is_live_[i], outputs_, i);
    bundle_.write(outputs_, results_.out, results_.remainder);
  }

 private:
  const LocalResults results_;
};

// With P the probabilities and dO the cotangent:
//   dP = dO V',  dS = P (dP - sum(P dP) + dlse),  dV = P' dO,  dK = dS' Q,  dQ = dS K.
class BundleBackwardWorker : BundleWorker {
 public:
  explicit BundleBackwardWorker(const LocalBackward& call)
      : BundleWorker(call.problem), call_(call) {}

  void run(int64_t index) {
    find_weights(index, [&](int64_t i, Floats, Floats total) { is_live_[i] = total != 0; });
    bundle_.read(call_.cotangents.out, outputs_);
    multiply(outputs_, values_.transposed(), changes_);
    bundle_.read_table(nullptr, table_);
    for (int64_t i = 0; i < tokens_; ++i) through_softmax(i);
    if (p_.inputs.bias) bundle_.write_table(table_, call_.gradients.bias);

    // Two gradients take the places of inputs that are no longer needed.
    multiply(weights_.transposed(), outputs_, values_);
    bundle_.write(values_, call_.gradients.value);
    multiply(changes_.transposed(), queries_, key_gradients_);
    bundle_.write(key_gradients_, call_.gradients.key);
    multiply(changes_, keys_, queries_);
    for (int64_t i = 0; i < tokens_; ++i) keep(is_live_[i], queries_, i);
    bundle_.write(queries_, call_.gradients.query);
  }

 private:
  // Turns a row of dP into dS times the scale, and adds dS to the table's gradient.
  JAX_ATTN_INLINE void through_softmax(int64_t i) {
    Floats d_lse{};
    if (const float* given = call_.cotangents.lse) {
      bundle_.for_each_row(i, [&](int lane, int64_t row) { d_lse[lane] = given[row]; });
    }
    // An output that the loss does not use passes nothing back, even if it is NaN.
    Ints is_used = d_lse != 0;
    for (int64_t c = 0; c < outputs_.columns; ++c) is_used |= outputs_(i, c) != 0;
    const Ints is_live = is_live_[i] &= is_used;
    keep(is_live, weights_, i), keep(is_live, queries_, i), keep(is_live, outputs_, i);

    Floats *const row = &changes_(i, 0), baseline{};
    const Floats* const weights = &weights_(i, 0);
    for (int64_t j = 0; j < tokens_; ++j) baseline += weights[j] * row[j];
    baseline -= d_lse;
    for (int64_t j = 0; j < tokens_; ++j) {
      const Floats change = is_live ? weights[j] * (row[j] - baseline) : Floats{};
      if (p_.inputs.bias) table_.data[bundle_.entry(i, j)] += change;
      row[j] = change * p_.score.scale;
    }
  }

  const LocalBackward& call_;
  OwnedLaneMatrix changes_{tokens_, tokens_}, key_gradients_{tokens_, p_.head_dim};
};

// With tS the logits' tangents:  tlse = sum(P tS),  tO = (P (tS - tlse)) V + P tV.
class BundleTangentWorker : BundleWorker {
 public:
  explicit BundleTangentWorker(const LocalTangent& call)
      : BundleWorker(call.problem), call_(call) {}

  void run(int64_t index) {
    const LocalInputs& tangents = call_.tangents;
    find_weights(index, [&](int64_t i, Floats, Floats total) {
      is_live_[i] = total != 0;
      std::fill_n(&changes_(i, 0), tokens_, Floats{});
    });
    if (tangents.query) {
      bundle_.read(tangents.query, moved_);
      multiply(moved_, keys_.transposed(), changes_);
    }
    if (tangents.key) {
      bundle_.read(tangents.key, moved_);
      multiply(queries_, moved_.transposed(), changes_, true);
    }
    bundle_.read_table(tangents.bias, table_);
    for (int64_t i = 0; i < tokens_; ++i) through_softmax(i);
    multiply(changes_, values_, outputs_);
    if (tangents.value) {
      bundle_.read(tangents.value, values_);
      multiply(weights_, values_, outputs_, true);
    }
    for (int64_t i = 0; i < tokens_; ++i) keep(is_live_[i], outputs_, i);
    bundle_.write(outputs_, call_.changes.out);
  }

 private:
  JAX_ATTN_INLINE void through_softmax(int64_t i) {
    Floats *const row = &changes_(i, 0), mean{};
    const Floats* const weights = &weights_(i, 0);
    scale_and_add_table(i, row);
    for (int64_t j = 0; j < tokens_; ++j) mean += weights[j] * row[j];
    for (int64_t j = 0; j < tokens_; ++j) row[j] = weights[j] * (row[j] - mean);
    bundle_.for_each_row(i, [&](int lane, int64_t at) {
      call_.changes.lse[at] = is_live_[i][lane] ? mean[lane] : 0;
    });
  }

  const LocalTangent& call_;
  OwnedLaneMatrix changes_{tokens_, tokens_}, moved_{tokens_, p_.head_dim};
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
