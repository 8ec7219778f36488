#include "cuda/local/small/plan.h"

#include <algorithm>
#include <utility>

#include "cuda/local/kernels.h"
#include "cuda/local/tiling.h"
#include "cuda/local/workspace.h"

namespace jax_attn::cuda::small {
namespace {

// A block's survey and its wait for the first copies take about as long as so many visits.
constexpr int64_t kStartingVisits = 2;

Kernel kernel_for(Element element, Role role, bool is_biased, int64_t dim) {
  if (element == Element::kFloat32 || dim > kMaxDim) return nullptr;
  return element == Element::kFloat16 ? find_kernel<Float16>(role, is_biased, dim)
                                      : find_kernel<BFloat16>(role, is_biased, dim);
}

// Whether all heads of all examples have the same tiles, their vectors and weights are few enough,
// and a visit gives finished results.
bool is_regular(Role role, const Pass& pass) {
  const LocalAttention& p = pass.problem;
  return !p.data.anchors && p.key_count() > 0 &&
         p.key_count() <= kMostVectors / (p.examples * p.heads) &&
         std::equal(p.keys, p.keys + kAxes, p.queries) &&
         (!has_keys_as_rows(role) || p.heads == p.kv_heads) &&
         pass.slots.count <= UINT32_MAX / (p.key_count() * p.heads) &&
         !(p.inputs.bias && pass.clips_bias);
}

Box box_of(const int (&sizes)[kAxes]) {
  return {{Divisor(sizes[0]), Divisor(sizes[1]), Divisor(sizes[2])},
          sizes[0] * sizes[1] * sizes[2]};
}

Layout lay_out(Role role, const Pass& pass, const HaloTiling& tiling, int row_bytes) {
  Layout layout = {};
  layout.warps = tiling.warps;
  layout.warp_rows = tiling.warp_rows;
  layout.halo = box_of(tiling.halo);
  layout.warp_halo = box_of(tiling.warp_halo);
  layout.steps = static_cast<int>(ceil_div(layout.warp_halo.count, kStepColumns));
  int places = 1;
  for (int a = kAxes - 1, stride = 1; a >= 0; stride *= tiling.warp_halo[a--]) {
    layout.skews[a] = places + ((stride - places) & 7);
    places += layout.skews[a] * (tiling.halo[a] - 1);
  }

  const bool has_bias = pass.problem.inputs.bias;
  const int entries = layout.bias_entries = static_cast<int>(pass.problem.bias_count());
  const int64_t column_words = kWarps * layout.steps * kStepColumns;
  int end = kItemBytes;
  const auto take = [&](int64_t count, int64_t bytes) {
    return std::exchange(end, static_cast<int>(round_up(end + count * bytes, kLineBytes)));
  };
  layout.slots_at = take(layout.halo.count, sizeof(Slot));
  layout.steps_at = take(kThreads * layout.steps, sizeof(uint32_t));
  layout.places_at = take(role == Role::kKeyGradient ? column_words : 0, sizeof(uint32_t));
  layout.labels_at = take(has_bias || is_half(role) ? column_words : 0, sizeof(uint32_t));
  layout.cells_at = take(pass.sums_bias ? entries * kCellsInLine : 0, sizeof(float));
  layout.scores_at = take(role == Role::kQk ? kRows * pass.slots.count : 0, sizeof(float));
  layout.stages_at[0] = end;

  end = row_arrays(role) * kRows * row_bytes;
  layout.halo_at = take(layout.halo.count, slot_bytes(role, row_bytes));
  layout.statistics_at = take(role == Role::kKeyGradient     ? places
                              : role == Role::kQueryGradient ? kRows
                                                             : 0,
                              sizeof(QueryStatistics));
  layout.bias_at = take(entries, sizeof(float));
  layout.weights_at = take(role == Role::kAv ? kRows * pass.slots.count : 0, sizeof(float));
  layout.stage_bytes = end;
  return layout;
}

// The number that ends soonest, if the device runs `room` blocks at once.
int64_t count_teams(int64_t tiles, int64_t heads, int64_t room) {
  const auto duration = [&](int64_t teams) {
    return ceil_div(teams * tiles, room) * (ceil_div(heads, teams) + kStartingVisits);
  };
  int64_t best = 1;
  for (int waves = 1; waves <= 8; ++waves) {
    const int64_t most = std::clamp<int64_t>(waves * room / tiles, 1, heads);
    const int64_t teams = ceil_div(heads, ceil_div(heads, most));  // no more visits than `most`
    if (duration(teams) < duration(best)) best = teams;
  }
  return best;
}

}  // namespace

std::optional<Plan> plan(Role role, const Pass& pass, const Device& device) {
  const LocalAttention& p = pass.problem;
  const int64_t dim = std::max(p.head_dim, p.value_dim);
  const Kernel kernel = kernel_for(p.element, role, p.inputs.bias, dim);
  if (!kernel || !is_regular(role, pass)) return {};
  if (p.bias_count() * static_cast<int64_t>(sizeof(float)) > device.most_shared_bytes()) return {};
  if (pass.slots.count > kMostSlots) return {};

  const int row_bytes = 2 * (dim > kLeastDim ? kMaxDim : kLeastDim);
  const int most_slots = std::min(kMostSlots, kMostHaloBytes / slot_bytes(role, row_bytes));
  const auto tiling = tile_halos(p, pass.rows, kRows, kWarpRows, most_slots);
  if (!tiling) return {};
  Layout layout = lay_out(role, pass, *tiling, row_bytes);
  if (role == Role::kForward && layout.steps > kMostForwardSteps) return {};
  if (pass.sums_bias && tiling->row_tiles > WorkspacePlan(p, false, true).bias_copies()) return {};

  const auto bytes = [&](int stages) -> int {
    return layout.stages_at[0] + stages * layout.stage_bytes;
  };
  const auto blocks = [&](int n) { return std::min(device.resident_blocks(bytes(n)), kBlocks); };
  if (blocks(1) == 0) return {};
  // Two blocks of one stage overlap copies and products better than one block of two.
  const int stages = blocks(2) < std::min(blocks(1), 2) ? 1 : 2;
  if (stages == 2) layout.stages_at[1] = bytes(1);
  const int64_t heads = layout.heads = static_cast<uint32_t>(p.examples * p.heads);
  const int64_t room = blocks(stages) * device.multiprocessors();
  layout.teams = static_cast<int>(count_teams(tiling->row_tiles, heads, room));
  const int64_t visits = ceil_div(heads, layout.teams);
  return Plan{kernel, layout, tiling->rows, bytes(stages), blocks(stages), visits};
}

void load_kernels(Element element, std::initializer_list<Role> roles) {
  for (Role role : roles) {
    for (int dim = kLeastDim; dim <= kMaxDim; dim *= 2) {
      for (bool is_biased : {false, true}) load_kernel(kernel_for(element, role, is_biased, dim));
    }
  }
}

}  // namespace jax_attn::cuda::small
