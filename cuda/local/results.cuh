// Stores the results of a warp's rows.
#pragma once

#include "cuda/local/shared.cuh"

namespace jax_attn::cuda {

template <class C>
class Results {
 public:
  // `is_isolated` tells whether the last walk kept NaN apart, as in isolation.cuh.
  JAX_ATTN_DEVICE Results(const Pass& pass, const Work<C>& work, bool is_isolated)
      : pass_(pass), item_(work.item), work_(work), is_isolated_(is_isolated) {}

  // NaN if a fragment's row r saw a column that was not finite, and otherwise `factor`.
  JAX_ATTN_DEVICE float spoil(int r, float factor) const {
    return is_isolated_ && work_.is_exposed[C::first_row() + C::Pairs::row(r)] ? NAN : factor;
  }

  // Where a row's results go.
  struct Target {
    bool exists, is_real, is_partial;
    int64_t entry;  // a vector's number in a result, or a float's among the partial results
  };

  // From shared memory, to keep no registers busy until now.
  JAX_ATTN_DEVICE Target target(int r) const {
    const int number = C::first_row() + C::Pairs::row(r), index = work_.tokens[number];
    const RowResults& results = pass_.results;
    Target target = {index != kNoToken, work_.is_real[number] != 0, item_.parts > 1, 0};
    if (target.is_partial) {
      const bool is_listed = C::kAnySets && pass_.rows.kind == SetKind::kGlobal;
      const int rank = item_.rows[kAxes - 1].run.rank + pass_.rows.shape.offset(number, kAxes - 1);
      const int64_t slot = item_.head.number * pass_.splitting.capacity +
                           int64_t{item_.part} * item_.row_count +
                           (is_listed ? rank - item_.first_listed : index);
      target.entry = slot * results.partial_width(pass_.problem, C::kIsTangent);
    } else {
      target.entry = entry_of(item_.head, pass_.rows, index, results.heads.value());
    }
    return target;
  }

  // Stores row r of `sums`, times `factor`, as the results' array `which`. A row that is not real
  // may hold anything, and gets zeros.
  JAX_ATTN_DEVICE void store(const Target& target, int r, int which, typename C::Sums& sums,
                             float factor) const {
    const int dim = static_cast<int>(which == 0 ? pass_.problem.head_dim : pass_.problem.value_dim);
    const bool adds = C::kGeneral && C::kRowsAreKeys && pass_.round > 0;
    if constexpr (C::kIsWgmma) {
      if (__all_sync(kAllLanes, !target.is_partial && !adds)) {
        return store_rounded(target, r, which, dim, sums, factor);
      }
    }
    unrolled<C::kDim / C::kShares / 32>([&](int group) {
      Octet octet = sums.octet(r, group);
      unrolled<8>([&](int i) { octet.x[i] = target.is_real ? octet.x[i] * factor : 0; });
      const int at = C::first_dim() + 32 * group + 8 * lane_in_quad();
      if (!target.exists || at >= dim) return;
      if (target.is_partial) {
        octet.store<Float32>(partial(target, which), at);
        return;
      }
      void* array = pass_.results.arrays[which];
      if (adds) {
        octet += Octet::load<typename C::Math>(array, target.entry * dim + at);
      }
      octet.store<typename C::Math>(array, target.entry * dim + at);
      if constexpr (C::kRole == Role::kForward) {
        octet.store_remainder<typename C::Math>(pass_.results.remainder, target.entry * dim + at);
      }
    });
  }

  // The same for `factor * (gain * sums - baseline * the forward pass's output)`.
  JAX_ATTN_DEVICE void store_tangent(const Target& target, int r, typename C::Sums& sums,
                                     float gain, float baseline, float factor) const {
    using Math = typename C::Math;
    const Tangents& tangents = pass_.tangents;
    const int dim = static_cast<int>(pass_.problem.value_dim);
    const int index = work_.tokens[C::first_row() + C::Pairs::row(r)];
    const int64_t first =
        entry_of(item_.head, pass_.rows, index, pass_.results.heads.value()) * dim;
    unrolled<C::kDim / 32>([&](int group) {
      const Octet own = sums.octet(r, group);
      const int at = 32 * group + 8 * lane_in_quad();
      if (!target.exists || at >= dim) return;
      Octet octet = {};
      if (target.is_real) {
        Octet out = Octet::load<Math>(tangents.out, first + at);
        if (tangents.remainder) out += Octet::load<Math>(tangents.remainder, first + at);
        unrolled<8>(
            [&](int i) { octet.x[i] = fmaf(-baseline, out.x[i], gain * own.x[i]) * factor; });
      }
      if (target.is_partial) {
        octet.store<Float32>(partial(target, 1), at);
      } else {
        octet.store<Math>(pass_.results.arrays[1], first + at);
      }
    });
  }

  JAX_ATTN_DEVICE void store_lse_tangent(const Target& target, PartialEnd end) const {
    if (!target.exists || lane_in_quad() != 0) return;
    if (!target.is_real) end = {};
    if (target.is_partial) {
      *reinterpret_cast<PartialEnd*>(partial(target, 2)) = end;
    } else {
      pass_.tangents.lse[target.entry] = end.lse_tangent;
    }
  }

  JAX_ATTN_DEVICE void store_normalizer(const Target& target, Normalizer normalizer) const {
    if (!target.exists || lane_in_quad() != 0) return;
    Normalizer* to = target.is_partial ? reinterpret_cast<Normalizer*>(partial(target, 2))
                                       : pass_.results.normalizers + target.entry;
    *to = target.is_real ? normalizer : Normalizer{};
  }

 private:
  // The tensor cores wait for the end of a wgmma kernel's item. Rounding first halves the words
  // that lanes exchange.
  JAX_ATTN_DEVICE void store_rounded(const Target& target, int r, int which, int dim,
                                     typename C::Sums& sums, float factor) const {
    using Math = typename C::Math;
    const auto store_to = [&](void* array, auto element) {
      uint4* own = static_cast<uint4*>(array) + target.entry * (dim / 8) + lane_in_quad();
      unrolled<C::kDim / 32>([&](int group) {
        uint32_t words[4];
        unrolled<4>([&](int i) {
          const auto at = [&](int j) { return element(__fmul_rn(sums(r, 8 * group + j), factor)); };
          words[i] = target.is_real ? Math::pack(at(2 * i), at(2 * i + 1)) : 0;
        });
        transpose_quad(words);
        if (target.exists && 32 * group + 8 * lane_in_quad() < dim) {
          own[4 * group] = {words[0], words[1], words[2], words[3]};
        }
      });
    };
    store_to(pass_.results.arrays[which], [](float x) { return x; });
    if (C::kRole == Role::kForward && pass_.results.remainder) {
      store_to(pass_.results.remainder, [](float x) { return remainder_of<Math>(x); });
    }
  }

  JAX_ATTN_DEVICE float* partial(const Target& target, int part) const {
    return pass_.workspace.partials + target.entry +
           pass_.results.partial_offset(pass_.problem, part);
  }

  const Pass& pass_;
  const Item& item_;
  const Work<C>& work_;
  bool is_isolated_;
};

}  // namespace jax_attn::cuda
