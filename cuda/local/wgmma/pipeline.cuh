// What joins a block's producer to its two consumers. Each is a warpgroup.
//
// The producer plans each item and publishes it. It then publishes the item's rows, each tile of
// columns that any row sees, and a stage that ends the walk. It goes straight on to the next item,
// while the consumers are still multiplying and storing this one.
#pragma once

#include "cuda/local/wgmma/config.cuh"
#include "cuda/local/wgmma/ring.cuh"
#include "cuda/local/wgmma/schedule.cuh"

namespace jax_attn::cuda::wgmma {

constexpr int kConsumers = 2;

template <class C>
struct Pipeline {
  using Rows = Ring<RowTiles<C>, C::kRowSlots>;
  using Stages = Ring<Stage<C>, C::kStages>;
  using Values = Ring<typename C::template Tile<C::kColumns>, C::kValueSlots>;
  using Tasks = Ring<Task<C>, kTaskSlots>;

  Rows rows;
  Stages stages;
  Optional<C::kIsForward, Values> values;
  Tasks tasks;
  Schedule schedule;
  Barrier turns[kConsumers];     // at the tensor cores
  Barrier producers, consumers;  // for a `Meeting` of each
  Optional<C::kGeneral, Stops<C>> stops;
  Optional<C::kIsForward, SoftmaxState<C>> softmax;
  Optional<C::kMaySumBias, BiasTerms<C>> bias_terms;

  // The whole block calls this.
  JAX_ATTN_DEVICE static Pipeline& set_up() {
    Pipeline& pipeline = *static_cast<Pipeline*>(ptx::shared_memory());
    if (threadIdx.x == 0) pipeline.init();
    __syncthreads();
    return pipeline;
  }

 private:
  JAX_ATTN_DEVICE void init() {
    rows.init(C::kProducerWarps, C::kWarps);
    stages.init(C::kProducerWarps, C::kWarps);
    if constexpr (C::kIsForward) values.init(C::kProducerWarps, C::kWarps);
    tasks.init(C::kProducerWarps, C::kWarps);
    for (Task<C>& task : tasks.slots) {
      for (uint32_t& is_unfinished : task.is_unfinished) is_unfinished = false;
    }
    schedule.init();
    for (Barrier& turn : turns) turn.init(kWarpgroupWarps);
    producers.init(C::kProducerWarps);
    consumers.init(C::kWarps);
  }
};

// What `__syncthreads` is to a block, for the warps that a barrier expects.
class Meeting {
 public:
  JAX_ATTN_DEVICE explicit Meeting(Barrier& barrier) : barrier_(barrier) {}

  JAX_ATTN_DEVICE void operator()() {
    barrier_.arrive();
    barrier_.wait(parity_);
    parity_ ^= 1;
  }

 private:
  Barrier& barrier_;
  uint32_t parity_ = 0;
};

// A cursor for each ring.
template <class C>
struct Cursors {
  using P = Pipeline<C>;

  P& pipeline;
  Cursor<typename P::Tasks> tasks;
  Cursor<typename P::Stages> stages;
  Optional<C::kIsForward, Cursor<typename P::Values>> values;

  JAX_ATTN_DEVICE explicit Cursors(P& pipeline)
      : pipeline(pipeline),
        tasks(pipeline.tasks),
        stages(pipeline.stages),
        values(pipeline.values) {}

  // Each task takes a slot of rows, even a rest, so their ring needs no register of its own.
  JAX_ATTN_DEVICE Cursor<typename P::Rows> rows() const {
    static_assert(kTaskSlots % C::kRowSlots == 0);
    return Cursor<typename P::Rows>(pipeline.rows, tasks.steps());
  }
};

}  // namespace jax_attn::cuda::wgmma
