// The recurrence's backward pass, which recovers each step's matrix by undoing its update.
//
// With G the cotangent of the matrix after a step, and W the matrix before it:
//
//   d_change = k G                    d_key   = G change - d_probe
//   d_response = rates * d_change     d_probe = W d_response         d_query = d_probe
//   d_projection: the cotangent of y, and the rest back through the softmaxes and the sigmoid
//   d_x = W d_projection              G += outer(probe, d_response) + outer(x, d_projection)
//
// The last line waits for the sweeps of the step before, so each matrix is swept once a step.
#pragma once

#include "cpu/self_referential/residuals.h"
#include "cpu/workers.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// Products of a matrix's rows with a vector. Each stays a vector of partial sums until a sweep is
// over, when many are added up at once.
class RowSums {
 public:
  explicit RowSums(int64_t rows) : rows_(rows), partial_((padded(rows) + kWidth) * kWidth) {}

  void set(int64_t row, Floats sums) { store(partial_ + row * kWidth, sums); }

  void total(float* to) const {
    for (int64_t row = 0; row < rows_; row += kWidth) {
      Floats sums[kWidth];
      JAX_ATTN_UNROLL
      for (int i = 0; i < kWidth; ++i) sums[i] = load(partial_ + (row + i) * kWidth);
      store(to + row, sum_each(sums));
    }
  }

 private:
  int64_t rows_;
  Row partial_;
};

class RecurrenceBackwardWorker {
 public:
  explicit RecurrenceBackwardWorker(const SelfReferentialBackward& call)
      : call_(call), p_(call.problem) {}

  void run(const Sequence& sequence) {
    const int64_t offset = sequence.matrix_offset(), size = p_.dim * p_.columns();
    std::fill_n(call_.gradients.weights + offset, size, 0.0f);
    if (p_.inputs.state) std::fill_n(call_.gradients.state + offset, size, 0.0f);
    matrix_.rewind();
    cotangent_.rewind();

    matrix_.load(call_.saved.final_state + offset);
    call_.cotangents.final_state ? cotangent_.load(call_.cotangents.final_state + offset)
                                 : cotangent_.clear();
    for (Interval episode = sequence.episode_until(p_.length);;) {
      undo_episode(sequence, episode);
      float* sum =
          sequence.starts_from_state(episode) ? call_.gradients.state : call_.gradients.weights;
      cotangent_.save(sum + offset, /*add=*/true);
      if (episode.begin == 0) return;
      episode = sequence.episode_until(episode.begin);
      replay(sequence, episode);
      cotangent_.clear();
    }
  }

 private:
  // Three coefficients and one sum for each row of a band fill half of the registers.
  static constexpr int kBand = kRegisters / 8;
  static constexpr int64_t kNoStep = -1;

  void load_update(const Sequence& sequence, int64_t t) {
    residuals_.read(call_.saved.residuals + sequence.residual_offset(t), query_, key_, rates_,
                    change_);
  }

  // A reset cannot be undone, so the matrix that it discarded is rebuilt from the residuals.
  void replay(const Sequence& sequence, Interval episode) {
    matrix_.load(sequence.first_matrix(episode));
    const int64_t width = matrix_.width();
    const float *key = key_, *change = change_;
    for (int64_t t = episode.begin; t < episode.end; ++t) {
      if (!sequence.is_real(t)) continue;
      load_update(sequence, t);
      matrix_.sweep([&](int64_t row, Floats* band) {
        for (int64_t c = 0; c < width; c += kWidth, band += kBand) {
          JAX_ATTN_UNROLL
          for (int r = 0; r < kBand; ++r) band[r] += key[row + r] * load(change + c);
        }
      });
    }
  }

  void undo_episode(const Sequence& sequence, Interval episode) {
    for (Row* row : {&input_, &probe_, &d_response_, &d_projection_}) row->clear();
    int64_t later = kNoStep;
    for (int64_t t = episode.end - 1; t >= episode.begin; --t) {
      if (!sequence.is_real(t)) {
        const int64_t end = t + 1;
        while (t > episode.begin && !sequence.is_real(t - 1)) --t;
        sequence.clear_rows({t, end}, call_.gradients.x, p_.dim);
        continue;
      }
      if (t > 0) prefetch(sequence, t - 1);
      undo_step(sequence, t, later);
      later = t;
    }
    // A step that changes nothing settles what the first one left waiting.
    key_.clear();
    change_.clear();
    sweep_cotangent();
    sweep_matrix();
    store_input_gradient(sequence, later);
  }

  void prefetch(const Sequence& sequence, int64_t t) const {
    prefetch_row(Element::kFloat32, call_.saved.residuals, sequence.residual_offset(t),
                 p_.residual_width());
    prefetch_row(p_.element, p_.inputs.x, sequence.row(t) * p_.dim, p_.dim);
    prefetch_row(p_.element, call_.gradients.x, sequence.row(t) * p_.dim, p_.dim);
    prefetch_row(p_.element, call_.cotangents.y, sequence.row(t) * p_.output_dim, p_.output_dim);
  }

  void undo_step(const Sequence& sequence, int64_t t, int64_t later) {
    load_update(sequence, t);
    spread_rates(p_, rates_, column_rates_);

    sweep_cotangent();
    const float *const d_change = d_change_, *const column_rates = column_rates_;
    float* const d_response = d_response_;
    for (int64_t c = 0, width = matrix_.width(); c < width; c += kWidth) {
      store(d_response + c, load(d_change + c) * load(column_rates + c));
    }
    sweep_matrix();
    store_input_gradient(sequence, later);

    load_row(p_.element, p_.inputs.x, sequence.row(t) * p_.dim, p_.dim, input_);
    d_probe_sums_.total(d_query_);
    d_key_sums_.total(d_key_);
    for (int64_t i = 0; i < p_.dim; i += kWidth) {
      store(probe_ + i, load(query_ + i) - load(key_ + i));
      store(d_key_ + i, load(d_key_ + i) - load(d_query_ + i));
    }
    // From left to right, since each block's padding spills into the next.
    load_row(p_.element, call_.cotangents.y, sequence.row(t) * p_.output_dim, p_.output_dim,
             d_projection_);
    through_softmax(query_, d_query_, d_projection_ + p_.query_column());
    through_softmax(key_, d_key_, d_projection_ + p_.key_column());
    through_sigmoid(rates_, d_projection_ + p_.rate_column());
  }

  void through_softmax(const float* result, const float* cotangent, float* to) const {
    const float mean = dot(result, cotangent, padded(p_.dim));
    for (int64_t i = 0; i < p_.dim; i += kWidth) {
      store(to + i, load(result + i) * (load(cotangent + i) - mean));
    }
  }

  // change = rate * response, so the sigmoid's own factor of `rate` is in it already.
  void through_sigmoid(const float* rates, float* to) const {
    const int64_t edges[] = {0, p_.query_column(), p_.key_column(), p_.rate_column(), p_.columns()};
    for (int block = 0; block < kRates; ++block) {
      Floats sums{};
      for (int64_t c = edges[block]; c < edges[block + 1]; c += kWidth) {
        const Floats products = load(d_change_ + c) * load(change_ + c);
        sums += lane_indices() < int32_t(edges[block + 1] - c) ? products : Floats{};
      }
      to[block] = sum_lanes(sums) * (1 - rates[block]);
    }
  }

  void store_input_gradient(const Sequence& sequence, int64_t t) {
    if (t == kNoStep) return;
    d_input_sums_.total(d_input_);
    store_row(p_.element, d_input_, p_.dim, call_.gradients.x, sequence.row(t) * p_.dim);
  }

  // Adds the later step's share to G, then takes k G and G change.
  __attribute__((noinline, flatten)) void sweep_cotangent() {
    const int64_t width = matrix_.width();
    const float *probe = probe_, *x = input_, *key = key_, *change = change_;
    const float *d_response = d_response_, *d_projection = d_projection_;
    float* d_change = d_change_;
    clear_vectors(d_change, width);
    cotangent_.sweep([&](int64_t row, Floats* band) {
      Floats probes[kBand], inputs[kBand], keys[kBand], d_keys[kBand] = {};
      JAX_ATTN_UNROLL
      for (int r = 0; r < kBand; ++r) {
        probes[r] = splat(probe[row + r]);
        inputs[r] = splat(x[row + r]);
        keys[r] = splat(key[row + r]);
      }
      for (int64_t c = 0; c < width; c += kWidth, band += kBand) {
        const Floats d_responses = load(d_response + c), d_projections = load(d_projection + c);
        const Floats changes = load(change + c);
        Floats d_changes = load(d_change + c);
        JAX_ATTN_UNROLL
        for (int r = 0; r < kBand; ++r) {
          const Floats g = band[r] = band[r] + probes[r] * d_responses + inputs[r] * d_projections;
          d_changes += keys[r] * g;
          d_keys[r] += g * changes;
        }
        store(d_change + c, d_changes);
      }
      JAX_ATTN_UNROLL
      for (int r = 0; r < kBand; ++r) d_key_sums_.set(row + r, d_keys[r]);
    });
  }

  // Takes the later step's W d_projection, undoes this step's update, then takes W d_response.
  __attribute__((noinline, flatten)) void sweep_matrix() {
    const int64_t width = matrix_.width();
    const float *key = key_, *change = change_;
    const float *d_response = d_response_, *d_projection = d_projection_;
    matrix_.sweep([&](int64_t row, Floats* band) {
      Floats keys[kBand], d_inputs[kBand] = {}, d_probes[kBand] = {};
      JAX_ATTN_UNROLL
      for (int r = 0; r < kBand; ++r) keys[r] = splat(key[row + r]);
      for (int64_t c = 0; c < width; c += kWidth, band += kBand) {
        const Floats d_responses = load(d_response + c), d_projections = load(d_projection + c);
        const Floats changes = load(change + c);
        JAX_ATTN_UNROLL
        for (int r = 0; r < kBand; ++r) {
          d_inputs[r] += band[r] * d_projections;
          band[r] -= keys[r] * changes;
          d_probes[r] += band[r] * d_responses;
        }
      }
      JAX_ATTN_UNROLL
      for (int r = 0; r < kBand; ++r) {
        d_input_sums_.set(row + r, d_inputs[r]);
        d_probe_sums_.set(row + r, d_probes[r]);
      }
    });
  }

  const SelfReferentialBackward& call_;
  const SelfReferential& p_;
  Matrix<kBand> matrix_{p_.dim, p_.columns()}, cotangent_{p_.dim, p_.columns()};
  Row input_{p_.dim}, query_{p_.dim}, key_{p_.dim}, probe_{p_.dim}, change_{p_.columns()};
  Row d_input_{p_.dim}, d_query_{p_.dim}, d_key_{p_.dim};
  Row d_change_{p_.columns()}, d_response_{p_.columns()}, d_projection_{p_.columns()};
  Row column_rates_{p_.columns()};
  float rates_[kRates];
  Residuals residuals_{p_};
  RowSums d_input_sums_{p_.dim}, d_probe_sums_{p_.dim}, d_key_sums_{p_.dim};
};

inline void self_referential_backward(const SelfReferentialBackward& call, const Workers& workers) {
  workers.run(call.problem.examples * call.problem.heads, [&](Queue& queue) {
    RecurrenceBackwardWorker worker(call);
    for (int64_t item; queue.pop(item);) worker.run(Sequence(call.problem, item));
  });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
