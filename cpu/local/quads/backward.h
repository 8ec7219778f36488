// The backward pass for small windows.
//
// With P the probabilities and dO the cotangent:
//   dP = dO V',  dS = P (dP - baseline),  dV += P' dO,  dK += dS' Q,  dQ = dS K.
// A quad has its rows of P and dP whole, so the baseline is their dot product, and no output is
// read.
#pragma once

#include "cpu/local/quads/cells.h"
#include "cpu/local/quads/walk.h"
#include "cpu/simd/math.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class QuadBackwardWorker {
 public:
  QuadBackwardWorker(const LocalBackward& call, const Strips& strips, HeadGradients& cell_sums)
      : call_(call),
        p_(call.problem),
        strips_(strips),
        cell_sums_(cell_sums),
        width_(padded(p_.head_dim)),
        value_width_(padded(p_.value_dim)),
        walk_(p_, strips, &call.gradients),
        queries_(kQuad * width_),
        cotangents_(kQuad * value_width_),
        query_gradients_(kQuad * width_),
        probabilities_(walk_.most_pairs()),
        logit_gradients_(walk_.most_pairs()),
        sink_gradients_(p_.heads_per_kv_head()) {
    for (int64_t i = 0; p_.inputs.bias && i < p_.heads_per_kv_head(); ++i) {
      bias_gradients_.emplace_back(p_, strips);
    }
    std::fill_n(scales_, kQuad, p_.score.scale);
  }

  void run(int64_t strip) {
    walk_.run(
        strip, [&](const Quad& quad) { visit(quad); }, [&](const Side& side) { end_cell(side); });
  }

 private:
  JAX_ATTN_INLINE void visit(const Quad& quad) {
    unsigned live = load_statistics(quad, quad.present);
    if (live && !differentiate(quad, live, kEveryPair)) live = isolate(quad, live);
    if (!quad.is_owned) return;
    store_quad(quad, live, query_gradients_.data(), p_.element, call_.gradients.query, p_.head_dim);
  }

  // 0 times NaN is NaN, so this leaves out the hidden pairs. An output that the loss does not use
  // passes nothing back either.
  __attribute__((noinline)) unsigned isolate(const Quad& quad, unsigned live) {
    for (int lane = 0; lane < kQuad; ++lane) {
      const float* row = cotangents_.data() + lane * value_width_;
      const bool is_unused = std::count(row, row + value_width_, 0.0f) == value_width_;
      if (is_unused && lse_cotangents_[lane] == 0) live &= ~(1 << lane);
    }
    differentiate(quad, live, Attending{quad.pattern, live});
    return live;
  }

  // Gives the lanes that see anything.
  JAX_ATTN_INLINE unsigned load_statistics(const Quad& quad, unsigned present) {
    unsigned live = 0;
    for (int lane = 0; lane < kQuad; ++lane) {
      const bool is_present = present >> lane & 1;
      const Normalizer own = is_present ? call_.saved.normalizers[quad.rows[lane]] : Normalizer{};
      live |= unsigned{own.total != 0} << lane;
      row_maxima_[lane] = own.row_max;
      totals_[lane] = own.total;
      const float* d_lse = call_.cotangents.lse;
      lse_cotangents_[lane] = d_lse && own.total != 0 ? d_lse[quad.rows[lane]] : 0;
    }
    return live;
  }

  // Unless it leaves pairs out, it gives up at anything that is not finite, having added nothing.
  template <class Includes>
  JAX_ATTN_INLINE bool differentiate(const Quad& quad, unsigned live, Includes includes) {
    constexpr bool kIsolates = std::is_same_v<Includes, Attending>;
    float *const p = probabilities_.data(), *const ds = logit_gradients_.data();
    float *const queries = queries_.data(), *const cotangents = cotangents_.data();
    const float *const pattern = quad.pattern, scale = p_.score.scale;
    const Ring& ring = walk_.ring();
    load_quad(quad, live, p_.element, p_.inputs.query, p_.head_dim, queries);
    load_quad(quad, live, p_.element, call_.cotangents.out, p_.value_dim, cotangents);

    const Ints is_live = (Ints{} + int32_t(live)) >> (lane_indices() % kQuad) & 1;
    const auto if_attending = [&](int at, Floats x) {
      if constexpr (kIsolates) x = is_live != 0 ? x : Floats{};
      return load(pattern + at) != -kInfinity ? x : Floats{};
    };

    dot_quad(queries, ring.key_planes(), quad.keys, [&](int at, Floats products) {
      store(p + at, products * scale + load(pattern + at));
    });
    const Floats row_max = is_live != 0 ? repeat(row_maxima_) : splat(kInfinity);
    const Floats inverse = is_live != 0 ? 1.0f / repeat(totals_) : Floats{};
    Floats baseline{};
    dot_quad(cotangents, ring.value_planes(), quad.keys, [&](int at, Floats dp) {
      const Floats probability = exp_nonpositive(load(p + at) - row_max) * inverse;
      store(p + at, if_attending(at, probability));
      store(ds + at, dp);
      baseline += if_attending(at, probability * dp);
    });
    baseline = sum_by_query(baseline) - repeat(lse_cotangents_);
    for (int at = 0, pairs = quad.keys.pairs(); at < pairs; at += kWidth) {
      store(ds + at, if_attending(at, load(p + at) * (load(ds + at) - baseline)));
    }

    Floats zeros = baseline * 0.0f;
    for (int64_t i = 0; i < kQuad * value_width_; i += kWidth) zeros += load(cotangents + i) * 0.0f;
    for (int64_t i = 0; i < kQuad * width_; i += kWidth) {
      store(queries + i, load(queries + i) * scale);
      zeros += load(queries + i) * 0.0f;
    }
    const bool keys_are_finite = !quad.is_owned || gather_keys(quad.keys, ds, includes, scales_,
                                                               width_, query_gradients_.data());
    if (!kIsolates && !(keys_are_finite && sum_lanes(zeros) == 0)) return false;

    // Only the strip that owns a quad adds its share to the additional keys.
    QuadKeys keys = quad.keys;
    if (!quad.is_owned) keys.count = quad.keys_in_lines();
    const QuadKeys key_sums = keys.from_column(ring.key_gradient_column());
    const QuadKeys value_sums = keys.from_column(ring.value_gradient_column());
    scatter_to_keys(key_sums, ds, includes, width_, queries);
    scatter_to_keys(value_sums, p, includes, value_width_, cotangents);
    if (p_.inputs.bias && quad.is_owned) add_to_bias(quad);
    if (p_.inputs.sinks && quad.is_owned) {
      // A sink is a logit whose value is 0.
      const Floats weight = exp_nonpositive(p_.inputs.sinks[quad.head] - row_max) * inverse;
      const Floats terms = is_live != 0 ? weight * baseline : Floats{};
      sink_gradients_[quad.member] -= terms[0] + terms[1] + terms[2] + terms[3];
    }
    return true;
  }

  void add_to_bias(const Quad& quad) {
    const SpreadBias& sums = bias_gradients_[quad.member];
    const float* ds = logit_gradients_.data();
    float* entries = sums.of(*quad.down, *quad.across);
    const int pairs = quad.pairs_per_line();
    for (int line = 0; line < quad.lines(); ++line, ds += pairs, entries += sums.line_size()) {
      for (int at = 0; at < pairs; at += kWidth) add_to(entries + at, load(ds + at));
    }
  }

  void end_cell(const Side& side) {
    if (!p_.inputs.bias && !p_.inputs.sinks && p_.additional == 0) return;
    const Strip& strip = walk_.strip();
    const int lead = strips_.lead();
    const int64_t end = side.first + strips_.quad()[lead], length = strips_.cell_length();
    if (!side.is_owned || (end % length != 0 && end < strip.axes[lead].owned.end)) return;
    const int64_t cell = strip.first_cell + side.first / length, sharing = p_.heads_per_kv_head();
    for (int64_t i = 0; i < sharing; ++i) {
      const int64_t head = walk_.first_head() + i;
      if (p_.inputs.bias) bias_gradients_[i].collect(cell_sums_.bias.share(head, cell));
      if (p_.inputs.sinks)
        *cell_sums_.sinks.share(head, cell) = std::exchange(sink_gradients_[i], 0);
    }
    if (p_.additional == 0) return;
    walk_.ring().collect_additional(
        cell_sums_.additional.share(walk_.first_head() / sharing, cell));
  }

  const LocalBackward& call_;
  const LocalAttention& p_;
  const Strips& strips_;
  HeadGradients& cell_sums_;
  const int64_t width_, value_width_;
  QuadWalk walk_;

  // The current quad's.
  Scratch queries_, cotangents_, query_gradients_, probabilities_, logit_gradients_;
  float row_maxima_[kQuad], totals_[kQuad], lse_cotangents_[kQuad], scales_[kQuad];

  // The current cell's, by member.
  std::vector<SpreadBias> bias_gradients_;
  std::vector<float> sink_gradients_;
};

inline void quad_backward(const LocalBackward& call, const Workers& workers) {
  const Strips strips(call.problem, true, kRun, workers.threads());
  HeadGradients cell_sums(call.problem, strips);
  for_each_strip(strips, workers, [&] { return QuadBackwardWorker(call, strips, cell_sums); });
  cell_sums.store(call.problem, call.gradients, workers);
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
