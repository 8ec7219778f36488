// The tangent pass for small windows.
//
// With P the probabilities and tS the logits' tangents:
//   tlse = sum(P tS),  tO = (P (tS - tlse)) V + P tV.
// A quad has its rows of tS whole, so it subtracts tlse from them, and no output is read.
#pragma once

#include "cpu/local/quads/walk.h"
#include "cpu/simd/math.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class QuadTangentWorker {
 public:
  QuadTangentWorker(const LocalTangent& call, const Strips& strips)
      : call_(call),
        p_(call.problem),
        tangents_(call.tangents),
        moves_logits_(tangents_.query || tangents_.key || tangents_.additional_keys ||
                      tangents_.bias || tangents_.sinks),
        value_width_(padded(p_.value_dim)),
        walk_(p_, strips, nullptr, &tangents_),
        queries_(kQuad * padded(p_.head_dim)),
        query_tangents_(kQuad * padded(p_.head_dim)),
        sums_(kQuad * value_width_),
        other_sums_(kQuad * value_width_),
        weights_(walk_.most_pairs()),
        changes_(walk_.most_pairs()) {
    for (int64_t i = 0; tangents_.bias && i < p_.heads_per_kv_head(); ++i) {
      bias_tangents_.push_back({SpreadBias(p_, strips)});
    }
  }

  void run(int64_t strip) {
    walk_.run(strip, [&](const Quad& quad) { visit(quad); }, [](const Side&) {});
  }

 private:
  JAX_ATTN_INLINE void visit(const Quad& quad) {
    const unsigned seeing = load_statistics(quad);
    const Floats lse_changes = seeing ? push_forward(quad, seeing) : Floats{};
    store_quad(quad, seeing, sums_.data(), p_.element, call_.changes.out, p_.value_dim);
    for (int lane = 0; lane < kQuad; ++lane) {
      if (!(quad.existing >> lane & 1)) continue;
      call_.changes.lse[quad.rows[lane]] = seeing >> lane & 1 ? lse_changes[lane] : 0;
    }
  }

  // Gives the lanes that see anything.
  JAX_ATTN_INLINE unsigned load_statistics(const Quad& quad) {
    unsigned seeing = 0;
    for (int lane = 0; lane < kQuad; ++lane) {
      const bool is_present = quad.present >> lane & 1;
      const Normalizer own = is_present ? call_.saved.normalizers[quad.rows[lane]] : Normalizer{};
      seeing |= unsigned{own.total != 0} << lane;
      row_maxima_[lane] = own.row_max;
      inverses_[lane] = own.total != 0 ? 1 / own.total : 0;
    }
    return seeing;
  }

  // Leaves the outputs' tangents in `sums_`, and gives the log-sum-exp's.
  JAX_ATTN_INLINE Floats push_forward(const Quad& quad, unsigned seeing) {
    float *const weights = weights_.data(), *const sums = sums_.data();
    const float *const pattern = quad.pattern, scale = p_.score.scale;
    load_quad(quad, seeing, p_.element, p_.inputs.query, p_.head_dim, queries_.data());
    dot_quad(queries_.data(), walk_.ring().key_planes(), quad.keys, [&](int at, Floats products) {
      const Floats added = load(pattern + at);
      store(weights + at, added != -kInfinity ? products * scale + added : added);
    });
    const Floats row_max = repeat(row_maxima_);
    for (int at = 0, pairs = quad.keys.pairs(); at < pairs; at += kWidth) {
      store(weights + at, exp_nonpositive(load(weights + at) - row_max));
    }

    Floats lse_changes{};
    if (moves_logits_) {
      compute_logit_tangents(quad, seeing);
      lse_changes = through_softmax(quad, row_max);
      gather(quad, walk_.ring(), changes_.data(), sums);
    } else {
      clear_vectors(sums, kQuad * value_width_);
    }
    if (walk_.tangent_ring().has_values()) {
      gather(quad, walk_.tangent_ring(), weights, other_sums_.data());
      add_row(other_sums_.data(), kQuad * value_width_, sums);
    }
    return lse_changes;
  }

  // tS = scale * (tQ K' + Q tK') + the bias's tangent
  JAX_ATTN_INLINE void compute_logit_tangents(const Quad& quad, unsigned seeing) {
    float* const changes = changes_.data();
    const int biased = tangents_.bias ? quad.keys_in_lines() * kQuad : 0;
    if (tangents_.bias) copy_bias_tangent(quad);
    clear_vectors(changes + biased, quad.keys.pairs() - biased);
    const auto add = [=, scale = p_.score.scale](int at, Floats products) {
      add_to(changes + at, products * scale);
    };
    if (tangents_.query) {
      load_quad(quad, seeing, p_.element, tangents_.query, p_.head_dim, query_tangents_.data());
      dot_quad(query_tangents_.data(), walk_.ring().key_planes(), quad.keys, add);
    }
    const Ring& ring = walk_.tangent_ring();
    if (ring.has_keys()) dot_quad(queries_.data(), ring.key_planes(), quad.keys, add);
  }

  void copy_bias_tangent(const Quad& quad) {
    auto& [bias, head] = bias_tangents_[quad.member];
    if (std::exchange(head, quad.head) != quad.head) {
      bias.spread(tangents_.bias + quad.head * p_.bias_count());
    }
    const float* entries = bias.of(*quad.down, *quad.across);
    float* changes = changes_.data();
    const int pairs = quad.pairs_per_line();
    for (int line = 0; line < quad.lines(); ++line, changes += pairs, entries += bias.line_size()) {
      for (int at = 0; at < pairs; at += kWidth) store(changes + at, load(entries + at));
    }
  }

  // Turns the logits' tangents into the weights', and gives the log-sum-exp's.
  JAX_ATTN_INLINE Floats through_softmax(const Quad& quad, Floats row_max) {
    const float *const weights = weights_.data(), *const pattern = quad.pattern;
    float* const changes = changes_.data();
    const int pairs = quad.keys.pairs();
    Floats drift{};
    for (int at = 0; at < pairs; at += kWidth) {
      const Floats change = load(pattern + at) != -kInfinity ? load(changes + at) : Floats{};
      store(changes + at, change);
      drift += load(weights + at) * change;
    }
    drift = sum_by_query(drift);
    // A sink is a logit whose value is 0.
    if (tangents_.sinks && p_.inputs.sinks[quad.head] != -kInfinity) {
      drift += exp_nonpositive(p_.inputs.sinks[quad.head] - row_max) * tangents_.sinks[quad.head];
    }
    const Floats mean = drift * repeat(inverses_);
    for (int at = 0; at < pairs; at += kWidth) {
      store(changes + at, load(weights + at) * (load(changes + at) - mean));
    }
    return mean;
  }

  JAX_ATTN_INLINE void gather(const Quad& quad, const Ring& ring, const float* weights,
                              float* sums) const {
    QuadKeys keys = quad.keys;
    keys.rows = ring.rows();
    if (gather_keys(keys, weights, kEveryPair, inverses_, value_width_, sums)) return;
    // 0 times NaN is NaN, so the hidden pairs have to be left out.
    gather_keys(keys, weights, Attending{quad.pattern, quad.present}, inverses_, value_width_,
                sums);
  }

  struct BiasTangent {
    SpreadBias entries;
    int64_t head = -1;  // whose table it holds
  };

  const LocalTangent& call_;
  const LocalAttention& p_;
  const LocalInputs& tangents_;
  const bool moves_logits_;
  const int64_t value_width_;
  QuadWalk walk_;
  std::vector<BiasTangent> bias_tangents_;  // by member

  // The current quad's. Weights are not divided by their total until the sums are stored.
  Scratch queries_, query_tangents_, sums_, other_sums_, weights_, changes_;
  float row_maxima_[kQuad], inverses_[kQuad];
};

inline void quad_tangent(const LocalTangent& call, const Workers& workers) {
  const Strips strips(call.problem, false, kRun, workers.threads());
  for_each_strip(strips, workers, [&] { return QuadTangentWorker(call, strips); });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
