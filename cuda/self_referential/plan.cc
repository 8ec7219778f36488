#include "cuda/self_referential/plan.h"

#include <algorithm>

namespace jax_attn::cuda {
namespace {

constexpr int kLongestChunk = 16;  // one vote of a warp gives two flags for each step

// What each of the two buffers may take, unless one step needs more.
constexpr int64_t kChunkFloats = 4 * 1024;

// Every chip has this much shared memory.
constexpr int64_t kSureSharedFloats = 64 * 1024 / sizeof(float);

int64_t cells_beyond_registers(const RecurrencePlan& plan, int held) {
  return int64_t{plan.slabs} * plan.bands - plan.warps * std::min(held, plan.bands);
}

// All that does not depend on the chip.
RecurrencePlan lay_out(const SelfReferential& p, bool is_backward, int64_t parts) {
  RecurrencePlan plan = {};
  plan.bands = static_cast<int>(ceil_div(p.dim, kBandRows));
  plan.width = static_cast<int>(round_up(p.dim, 4));
  plan.part_outputs = static_cast<int>(round_up(ceil_div(p.output_dim, parts), 4));
  plan.parts = static_cast<int>(ceil_div(p.output_dim, plan.part_outputs));
  plan.slabs = static_cast<int>(ceil_div(plan.output_column() + plan.part_outputs, kSlabColumns));
  const bool has_own_kernel = plan.bands <= kMostBands && plan.slabs <= most_warps(plan.bands);
  plan.kernel_bands = has_own_kernel ? plan.bands : kAnyBands;
  plan.warps = std::min(plan.slabs, most_warps(plan.kernel_bands));

  // These follow the order in which forward.cu and backward.cu divide the vectors.
  const int64_t rows = plan.rows(), columns = plan.columns();
  const int64_t step = is_backward ? 3 * rows + kRates + 2 * columns - plan.output_column() : rows;
  const int64_t passed = is_backward ? columns + columns / 4 + 3 * plan.warps * rows
                                     : plan.output_column() + 2 * rows + kRates;
  plan.step_floats = static_cast<int>(step);
  plan.chunk = kLongestChunk;
  while (plan.chunk > 1 && plan.chunk * step > kChunkFloats) plan.chunk /= 2;
  plan.vector_floats = 2 * plan.chunk * step + passed;

  const HeldBands held = held_bands(plan.kernel_bands);
  if (is_backward) plan.cotangent_cells = cells_beyond_registers(plan, held.cotangent);
  plan.cells =
      plan.cotangent_cells +
      cells_beyond_registers(plan, is_backward ? held.backward_matrix : held.forward_matrix);
  return plan;
}

}  // namespace

RecurrencePlan plan_recurrence(const SelfReferential& p, bool is_backward, ChipLimits chip) {
  RecurrencePlan plan = lay_out(p, is_backward, 1);

  // Idle multiprocessors take shares of the y columns, down to a slab each, if every share then
  // fits registers. Backwards, all columns feed the same gradients, and so stay together.
  const int64_t idle = chip.multiprocessors / greater(p.examples * p.heads, 1);
  const int64_t parts = lesser(idle, ceil_div(p.output_dim, kSlabColumns));
  if (!is_backward && parts > 1) {
    const RecurrencePlan divided = lay_out(p, false, parts);
    if (divided.kernel_bands != kAnyBands) plan = divided;
  }

  int64_t room = chip.shared_bytes / sizeof(float);
  plan.vectors_on_chip = plan.vector_floats <= room;
  if (plan.vectors_on_chip) room -= plan.vector_floats;
  plan.shared_cells = std::min(plan.cells, room / kCellFloats);
  return plan;
}

int64_t recurrence_workspace_floats(const SelfReferential& p, bool is_backward) {
  const RecurrencePlan plan = lay_out(p, is_backward, 1);
  return plan.cells * kCellFloats +
         (plan.vector_floats > kSureSharedFloats ? plan.vector_floats : 0);
}

}  // namespace jax_attn::cuda
