// The recurrence's backward pass, which recovers each step's matrix W by undoing its update. With G
// the cotangent of the matrix after the step, a step is:
//
//   d_change = k G             d_response = rates * d_change
//   d_q = W d_response         d_k = G change - d_q            G += outer(q - k, d_response)
//   -- barrier --
//   d_logits, back through the softmaxes and the sigmoid, beside the cotangent of y
//   -- barrier --
//   G += outer(x, d_logits)    d_x = W d_logits
//
// d_x waits for the step before, whose sweep of W and first barrier it shares.
#include "cuda/self_referential/matrix.cuh"

namespace jax_attn::cuda {

template <int kBands>
class RecurrenceBackward {
  using S = Sequence<SelfReferentialBackward, kBands>;

 public:
  JAX_ATTN_DEVICE explicit RecurrenceBackward(const PlannedCall<SelfReferentialBackward>& planned)
      : call_(planned.call),
        p_(call_.problem),
        s_(planned),
        cotangent_(s_, 0),
        matrix_(s_, planned.plan.cotangent_cells) {}

  JAX_ATTN_DEVICE void run() {
    cotangent_.load(nullptr);
    cotangent_.store(call_.gradients.weights);
    cotangent_.load(call_.cotangents.final_state);
    matrix_.load(call_.saved.final_state);
    s_.walk([&](float* inputs, int t, auto take) { list_inputs({s_, inputs}, t, take); },
            [&](float* inputs, int t, bool is_real, bool resets) {
              is_real ? undo({s_, inputs}, t)
                      : s_.clear_activations(call_.gradients.x, s_.entry(t) * p_.dim, s_.dim());
              if (!resets) return;
              finish_episode(call_.gradients.weights, true);
              cotangent_.load(nullptr);
              if (t > 0) replay(t);
            });
    finish_episode(p_.inputs.state ? call_.gradients.state : call_.gradients.weights,
                   !p_.inputs.state);
  }

 private:
  enum Product { kDQuery, kDKey, kDInput };
  static constexpr int kNoStep = -1;

  // What is fetched of a step.
  struct Step {
    float *query, *key, *x, *rates, *change, *d_y;

    JAX_ATTN_DEVICE Step(const S& s, float* inputs)
        : query(inputs),
          key(query + s.rows()),
          x(key + s.rows()),
          rates(x + s.rows()),
          change(rates + kRates),
          d_y(change + s.plan.columns()) {}
  };

  // What the warps pass each other. Each has its own share of every product with a matrix's rows.
  JAX_ATTN_DEVICE float* d_logits() const { return s_.passed_vectors(); }
  JAX_ATTN_DEVICE float* rate_terms() const { return d_logits() + s_.plan.columns(); }
  JAX_ATTN_DEVICE float* share(int product, int warp) const {
    return rate_terms() + s_.plan.columns() / 4 + (product * s_.plan.warps + warp) * s_.rows();
  }

  JAX_ATTN_DEVICE int output_columns() const { return s_.plan.columns() - s_.plan.output_column(); }

  template <class Take>
  JAX_ATTN_DEVICE void list_inputs(const Step& step, int t, Take take) const {
    const float* row = call_.saved.residuals + s_.residual_offset(t);
    const int fours = s_.plan.width / 4, words = fours * p_.words_per_four();
    take(Residuals{step.query, row, fours, s_.rows() / 4});
    take(Residuals{step.key, row + words, fours, s_.rows() / 4});
    // The change follows the rates, here as there.
    take(Residuals{step.rates, row + 2 * words, static_cast<int>(p_.residual_fours()) - 2 * fours,
                   1 + s_.plan.columns() / 4});
    take(Activations{step.x, p_.inputs.x, s_.entry(t) * p_.dim, s_.dim(), s_.rows()});
    take(Activations{step.d_y, call_.cotangents.y, s_.entry(t) * p_.output_dim, s_.outputs(),
                     output_columns()});
  }

  JAX_ATTN_DEVICE void undo(const Step& step, int t) {
    s_.for_each_slab([&](int slab) { sweep(step, slab); });
    __syncthreads();
    s_.template share_jobs<4>([&](int job) {
      if (job == kDInput) return store_d_x();
      job < kDInput ? through_softmax(step, job) : through_sigmoid(step);
    });
    __syncthreads();
    s_.for_each_slab([&](int slab) {
      const Four right = Four::load(d_logits() + first_column(slab));
      cotangent_.update(slab, [&](Cell& g, int band) {
        g.add_outer(Four::load(step.x + first_row(band)), right);
      });
    });
    waiting_ = t;
  }

  JAX_ATTN_DEVICE void sweep(const Step& step, int slab) {
    // Read at each use, since there are no registers to keep them in.
    const auto key = [&](int band) { return Four::load(step.key + first_row(band)); };
    const auto change = [&] { return Four::load(step.change + first_column(slab)); };
    Four d_change = {};
    cotangent_.read(slab, [&](const Cell& g, int band) {
      g.add_columns(key(band), d_change);
      add_share(kDKey, slab, band, g.times(change()));
    });
    d_change = column_totals(d_change);
    if (quad() == 0) rate_terms()[first_column(slab) / 4] = d_change.dot(change());
    const Four d_response = d_change * step.rates[s_.own_columns(slab).block];

    matrix_.update(slab, [&](Cell& w, int band) {
      add_d_x(w, slab, band);
      w.add_outer(key(band) * -1, change());
      const float d_query = w.times(d_response);
      add_share(kDQuery, slab, band, d_query);
      share(kDKey, warp())[band * kBandRows + lane()] -= d_query;
    });
    cotangent_.update(slab, [&](Cell& g, int band) {
      g.add_outer(Four::load(step.query + first_row(band)) - key(band), d_response);
    });
  }

  JAX_ATTN_DEVICE void add_share(Product product, int slab, int band, float term) const {
    float& sum = share(product, warp())[band * kBandRows + lane()];
    sum = kBands == kAnyBands && slab >= s_.plan.warps ? sum + term : term;
  }

  JAX_ATTN_DEVICE Four total(int product, int at) const {
    Four sum = {};
#pragma unroll 2
    for (int w = 0; w < s_.plan.warps; ++w) sum = sum + Four::load(share(product, w) + at);
    return sum;
  }

  JAX_ATTN_DEVICE void add_d_x(const Cell& w, int slab, int band) const {
    if (waiting_ == kNoStep) return;
    add_share(kDInput, slab, band, w.times(Four::load(d_logits() + first_column(slab))));
  }

  JAX_ATTN_DEVICE void store_d_x() const {
    if (waiting_ == kNoStep) return;
    s_.for_each_four([&](int at) {
      const Four sum = total(kDInput, at);
      const int64_t first = s_.entry(waiting_) * p_.dim + at;
      unrolled<4>([&](int i) {
        if (at + i < s_.dim()) store_element(p_.element, call_.gradients.x, first + i, sum.x[i]);
      });
    });
  }

  JAX_ATTN_DEVICE void through_softmax(const Step& step, int product) const {
    const float* weights = product == kDQuery ? step.query : step.key;
    float* to = d_logits() + product * s_.plan.width;
    float mean = 0;
    s_.for_each_four([&](int at) {
      const Four d_weights = total(product, at);
      d_weights.store(to + at);
      mean += d_weights.dot(Four::load(weights + at));
    });
    mean = lane_sum(mean);
    s_.for_each_four([&](int at) {
      const Four weight = Four::load(weights + at), d_weight = Four::load(to + at);
      Four::of([&](int i) { return weight.x[i] * (d_weight.x[i] - mean); }).store(to + at);
    });
  }

  // Eight lanes take each rate. change = rate * response, so the sigmoid's own factor of the rate
  // is in the terms already.
  JAX_ATTN_DEVICE void through_sigmoid(const Step& step) const {
    const RecurrencePlan& plan = s_.plan;
    const int block = lane() / 8;
    const int first = block == kOutput ? plan.output_column() : (block - kQuery) * plan.width;
    const int count = block == kOutput ? output_columns() : block == kRate ? kRates : plan.width;
    float sum = 0;
    for (int i = lane() % 8; i < count / 4; i += 8) sum += rate_terms()[first / 4 + i];
    sum = lane_sum<1, 8>(sum);
    if (lane() % 8 == 0) d_logits()[plan.rate_column() + block] = sum * (1 - step.rates[block]);

    for (int i = lane(); i < output_columns(); i += kLanes)
      d_logits()[plan.output_column() + i] = step.d_y[i];
  }

  // Settles the d_x that waits, and gives G to the matrix from which the episode started.
  JAX_ATTN_DEVICE void finish_episode(float* gradient, bool adds) {
    s_.for_each_slab([&](int slab) {
      matrix_.read(slab, [&](const Cell& w, int band) { add_d_x(w, slab, band); });
    });
    __syncthreads();
    if (warp() == 0) store_d_x();
    __syncthreads();
    waiting_ = kNoStep;
    cotangent_.store(gradient, adds);
  }

  // A reset cannot be undone, so the matrix that the one at `end` discarded is rebuilt from the
  // residuals, in which a masked step is zeros.
  JAX_ATTN_DEVICE void replay(int end) {
    int begin = end;
    for (unsigned found = 0; found == 0;) {
      const int t = begin - 1 - lane();
      found = __ballot_sync(kAllLanes, t <= 0 || s_.resets(t));
      begin -= found ? __ffs(found) : kLanes;
    }
    matrix_.load(p_.inputs.state && !s_.resets(begin) ? p_.inputs.state : p_.inputs.weights);
    s_.for_each_slab([&](int slab) {
      const OwnColumns own = s_.own_columns(slab);
      matrix_.update(slab, [&](Cell& w, int band) {
        if (first_row(band) >= s_.dim() || own.count <= 0) return;
#pragma unroll 1
        for (int t = begin; t < end; ++t) {
          const float* row = call_.saved.residuals + s_.residual_offset(t);
          w.add_outer(load_residuals(p_, row, (s_.plan.width + first_row(band)) / 4),
                      load_residuals(p_, row, s_.residual_change(slab)));
        }
      });
    });
  }

  const SelfReferentialBackward& call_;
  const SelfReferential& p_;
  const S s_;
  Matrix<S, held_bands(kBands).cotangent> cotangent_;
  Matrix<S, held_bands(kBands).backward_matrix> matrix_;
  int waiting_ = kNoStep;  // the step whose d_x has yet to be taken
};

template <int kBands>
__global__ void __launch_bounds__(most_warps(kBands) * kLanes, 1)
    recurrence_backward(const __grid_constant__ PlannedCall<SelfReferentialBackward> planned) {
  RecurrenceBackward<kBands>(planned).run();
}

const BackwardKernel kRecurrenceBackward[] = {recurrence_backward<0>, recurrence_backward<1>,
                                              recurrence_backward<2>, recurrence_backward<3>};

}  // namespace jax_attn::cuda
