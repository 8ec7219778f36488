// The self-referential recurrence, with one sweep over the matrix for each step.
//
// Step t needs x_t W before it knows q and k, and (q - k) W before it can update W. So the update
// waits for the next sweep, and that sweep also reads the next input through the matrix. The one
// update which that product misses has rank 1, and is added to it afterwards.
#pragma once

#include "cpu/self_referential/residuals.h"
#include "cpu/simd/math.h"
#include "cpu/workers.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class RecurrenceForwardWorker {
 public:
  explicit RecurrenceForwardWorker(const SelfReferentialForward& call)
      : call_(call), p_(call.problem) {}

  void run(const Sequence& sequence) {
    matrix_.rewind();
    Interval episode{0, 0};
    do {
      episode = sequence.episode_from(episode.end);
      run_episode(sequence, episode);
    } while (episode.end < p_.length);
    sweep();  // applies the last update
    matrix_.save(call_.results.final_state + sequence.matrix_offset());
  }

 private:
  // Three coefficients for each row of a band fill three quarters of the registers.
  static constexpr int kBand = kRegisters / 4;

  void run_episode(const Sequence& sequence, Interval episode) {
    matrix_.load(sequence.first_matrix(episode));
    pending_key_.clear();
    pending_change_.clear();
    load_next_input(sequence, episode);
    sweep();
    for (int64_t t = episode.begin; t < episode.end;) {
      if (sequence.is_real(t)) {
        load_next_input(sequence, {t + 1, episode.end});
        step(sequence, t++);
      } else {
        const Interval padding{t, sequence.next_real({t, episode.end})};
        skip(sequence, padding);
        t = padding.end;
      }
    }
  }

  void skip(const Sequence& sequence, Interval padding) const {
    sequence.clear_rows(padding, call_.results.y, p_.output_dim);
    if (!call_.results.residuals) return;
    float* residuals = call_.results.residuals + sequence.residual_offset(padding.begin);
    std::fill_n(residuals, padding.size() * p_.residual_width(), 0.0f);
  }

  void load_next_input(const Sequence& sequence, Interval steps) {
    const int64_t t = sequence.next_real(steps);
    if (t == steps.end) return next_input_.clear();
    load_row(p_.element, p_.inputs.x, sequence.row(t) * p_.dim, p_.dim, next_input_);
    if (t + 1 == steps.end) return;
    prefetch_row(p_.element, p_.inputs.x, sequence.row(t + 1) * p_.dim, p_.dim);
    prefetch_row(p_.element, call_.results.y, sequence.row(t) * p_.output_dim, p_.output_dim);
  }

  // On entry `projection_` is x_t W, and on return the same for the next real step.
  void step(const Sequence& sequence, int64_t t) {
    softmaxes();
    alignas(64) float rates[kWidth];
    store(rates, sigmoid(load(projection_ + p_.rate_column())));
    spread_rates(p_, rates, column_rates_);
    store_row(p_.element, projection_, p_.output_dim, call_.results.y,
              sequence.row(t) * p_.output_dim);
    for (int64_t i = 0; i < p_.dim; i += kWidth)
      store(probe_ + i, load(query_ + i) - load(key_ + i));

    sweep();

    const float overlap = dot(next_input_, key_, padded(p_.dim));
    const float *const response = response_, *const column_rates = column_rates_;
    float *const changes = pending_change_, *const projection = projection_;
    for (int64_t c = 0, width = matrix_.width(); c < width; c += kWidth) {
      const Floats change = load(response + c) * load(column_rates + c);
      store(changes + c, change);
      add_to(projection + c, overlap * change);
    }
    std::swap(key_, pending_key_);

    if (float* residuals = call_.results.residuals) {
      residuals_.write(query_, pending_key_, rates, changes,
                       residuals + sequence.residual_offset(t));
    }
  }

  // Both at once, so that the steps of one fill the other's waits.
  JAX_ATTN_INLINE void softmaxes() {
    const int64_t dim = p_.dim;
    const float* const logits[] = {projection_ + p_.query_column(), projection_ + p_.key_column()};
    float* const results[] = {query_, key_};
    const auto for_each_vector = [=](auto visit) {
      for (int64_t i = 0; i < dim; i += kWidth) visit(0, i), visit(1, i);
    };
    const auto logits_at = [=](int which, int64_t i) {
      return lane_indices() < int32_t(dim - i) ? load(logits[which] + i) : splat(-kInfinity);
    };
    Floats maxima[] = {splat(-kInfinity), splat(-kInfinity)}, totals[2] = {};
    for_each_vector([&](int w, int64_t i) { maxima[w] = maximum(logits_at(w, i), maxima[w]); });
    const float shifts[] = {max_lane(maxima[0]), max_lane(maxima[1])};
    for_each_vector([&](int w, int64_t i) {
      const Floats weights = exp_nonpositive(logits_at(w, i) - shifts[w]);
      store(results[w] + i, weights);
      totals[w] += weights;
    });
    const float inverses[] = {1 / sum_lanes(totals[0]), 1 / sum_lanes(totals[1])};
    for_each_vector(
        [&](int w, int64_t i) { store(results[w] + i, load(results[w] + i) * inverses[w]); });
  }

  // W += outer(pending key, pending change); response = probe W; projection = next input W.
  __attribute__((noinline, flatten)) void sweep() {
    const int64_t width = matrix_.width();
    const float *key = pending_key_, *change = pending_change_, *probe = probe_, *x = next_input_;
    float *response = response_, *projection = projection_;
    clear_vectors(response, width);
    clear_vectors(projection, width);
    matrix_.sweep([&](int64_t row, Floats* band) {
      Floats keys[kBand], probes[kBand], inputs[kBand];
      JAX_ATTN_UNROLL
      for (int r = 0; r < kBand; ++r) {
        keys[r] = splat(key[row + r]);
        probes[r] = splat(probe[row + r]);
        inputs[r] = splat(x[row + r]);
      }
      for (int64_t c = 0; c < width; c += kWidth, band += kBand) {
        const Floats changes = load(change + c);
        Floats responses = load(response + c), projections = load(projection + c);
        JAX_ATTN_UNROLL
        for (int r = 0; r < kBand; ++r) {
          const Floats w = band[r] += keys[r] * changes;
          responses += probes[r] * w;
          projections += inputs[r] * w;
        }
        store(response + c, responses);
        store(projection + c, projections);
      }
    });
  }

  const SelfReferentialForward& call_;
  const SelfReferential& p_;
  Matrix<kBand> matrix_{p_.dim, p_.columns()};
  Row next_input_{p_.dim}, query_{p_.dim}, key_{p_.dim}, pending_key_{p_.dim};
  Row probe_{p_.dim};  // q - k
  Row projection_{p_.columns()}, response_{p_.columns()}, pending_change_{p_.columns()};
  Row column_rates_{p_.columns()};
  Residuals residuals_{p_};
};

inline void self_referential_forward(const SelfReferentialForward& call, const Workers& workers) {
  workers.run(call.problem.examples * call.problem.heads, [&](Queue& queue) {
    RecurrenceForwardWorker worker(call);
    for (int64_t item; queue.pop(item);) worker.run(Sequence(call.problem, item));
  });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
