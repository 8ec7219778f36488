// The recurrence, with two barriers for each step: one before the softmaxes and one after.
#include "cuda/self_referential/matrix.cuh"

namespace jax_attn::cuda {

template <int kBands>
class RecurrenceForward {
  using S = Sequence<SelfReferentialForward, kBands>;

 public:
  JAX_ATTN_DEVICE explicit RecurrenceForward(const PlannedCall<SelfReferentialForward>& planned)
      : call_(planned.call),
        p_(call_.problem),
        s_(planned),
        matrix_(s_, 0),
        first_y_(s_.entry(0) * p_.output_dim) {}

  JAX_ATTN_DEVICE void run() {
    s_.clear(activation(0), 2 * s_.rows());
    matrix_.load(p_.inputs.state ? p_.inputs.state : p_.inputs.weights);
    s_.walk(
        [&](float* x, int t, auto take) {
          take(Activations{x, p_.inputs.x, s_.entry(t) * p_.dim, s_.dim(), s_.rows()});
        },
        [&](const float* x, int t, bool is_real, bool resets) {
          if (resets) matrix_.load(p_.inputs.weights);
          if (!is_real) return skip(t);
          project(x, t);
          __syncthreads();
          s_.template share_jobs<3>([&](int job) { job < 2 ? softmax(job, t) : sigmoid(); });
          __syncthreads();
          update(t);
        });
    matrix_.store(call_.results.final_state);
  }

 private:
  // What the warps pass each other: the logits of q | k | beta, and then their activations.
  JAX_ATTN_DEVICE float* logits() const { return s_.passed_vectors(); }
  JAX_ATTN_DEVICE float* activation(int which) const {
    return logits() + s_.plan.output_column() + which * s_.rows();
  }

  JAX_ATTN_DEVICE int64_t y_offset(int t) const { return first_y_ + t * p_.heads * p_.output_dim; }
  JAX_ATTN_DEVICE float* residuals(int t) const {
    return call_.results.residuals + s_.residual_offset(t);
  }
  JAX_ATTN_DEVICE bool saves(int block) const {
    return call_.results.residuals && s_.stores(block);
  }

  JAX_ATTN_DEVICE void skip(int t) const {
    s_.clear_activations(call_.results.y, y_offset(t) + s_.first_output(), s_.outputs());
    if (saves(kQuery)) s_.clear(residuals(t), static_cast<int>(p_.residual_width()));
  }

  // Eight lanes have each total, so one store does for four columns.
  JAX_ATTN_DEVICE void store_y(int t, const OwnColumns& own, const Four& totals) const {
    if (quad() >= min(own.count, 4)) return;
    store_element(p_.element, call_.results.y, y_offset(t) + own.first + quad(),
                  totals.pick(quad()));
  }

  JAX_ATTN_DEVICE void project(const float* x, int t) {
    s_.for_each_slab([&](int slab) {
      const Four totals = matrix_.times(slab, [&](int row) { return Four::load(x + row); });
      if (first_column(slab) >= s_.plan.output_column()) {
        store_y(t, s_.own_columns(slab), totals);
      } else if (quad() == 0) {
        totals.store(logits() + first_column(slab));
      }
    });
  }

  // Of q for 0, and of k for 1.
  JAX_ATTN_DEVICE void softmax(int which, int t) const {
    const auto logits_at = [&](int at) {
      const Four four = Four::load(logits() + which * s_.plan.width + at);
      return Four::of([&](int i) { return at + i < s_.dim() ? four.x[i] : -kInfinity; });
    };
    float row_max = -kInfinity, total = 0;
    s_.for_each_four([&](int at) {
      const Four four = logits_at(at);
      unrolled<4>([&](int i) { row_max = fmaxf(row_max, four.x[i]); });
    });
    unrolled<5>(
        [&](int bit) { row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 1 << bit)); });

    float* weights = activation(which);
    s_.for_each_four([&](int at) {
      const Four four = logits_at(at),
                 powers = Four::of([&](int i) { return expf(four.x[i] - row_max); });
      powers.store(weights + at);
      total += (powers.x[0] + powers.x[1]) + (powers.x[2] + powers.x[3]);
    });
    const float normaliser = __fdividef(1, lane_sum(total));
    s_.for_each_four([&](int at) {
      const Four four = Four::load(weights + at) * normaliser;
      four.store(weights + at);
      if (saves(kQuery)) store_residuals(p_, residuals(t), (which * s_.plan.width + at) / 4, four);
    });
  }

  JAX_ATTN_DEVICE void sigmoid() const {
    if (lane() >= kRates) return;
    activation(2)[lane()] = __fdividef(1, 1 + expf(-logits()[s_.plan.rate_column() + lane()]));
  }

  JAX_ATTN_DEVICE void update(int t) {
    const auto key = [&](int row) { return Four::load(activation(1) + row); };
    s_.for_each_slab([&](int slab) {
      const OwnColumns own = s_.own_columns(slab);
      const Four response =
          matrix_.times(slab, [&](int row) { return Four::load(activation(0) + row) - key(row); });
      const Four change = response * activation(2)[own.block];
      matrix_.update(slab,
                     [&](Cell& cell, int band) { cell.add_outer(key(first_row(band)), change); });
      // Eight lanes have the change. One stores it, and beside beta's another stores the rates.
      if (!saves(own.block) || own.count <= 0 || quad() > (own.block == kRate)) return;
      const bool has_rates = quad() == 1;
      store_residuals(p_, residuals(t), has_rates ? s_.plan.width / 2 : s_.residual_change(slab),
                      has_rates ? Four::load(activation(2)) : change);
    });
  }

  const SelfReferentialForward& call_;
  const SelfReferential& p_;
  const S s_;
  Matrix<S, held_bands(kBands).forward_matrix> matrix_;
  const int64_t first_y_;
};

template <int kBands>
__global__ void __launch_bounds__(most_warps(kBands) * kLanes, 1)
    recurrence_forward(const __grid_constant__ PlannedCall<SelfReferentialForward> planned) {
  RecurrenceForward<kBands>(planned).run();
}

const ForwardKernel kRecurrenceForward[] = {recurrence_forward<0>, recurrence_forward<1>,
                                            recurrence_forward<2>, recurrence_forward<3>};

}  // namespace jax_attn::cuda
