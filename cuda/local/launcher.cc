#include "cuda/local/launcher.h"

#include <algorithm>
#include <atomic>

#include "cuda/local/step/launch.h"
#include "cuda/local/wgmma/proof.h"

namespace jax_attn::cuda {
namespace {

std::atomic<int64_t> wgmma_launch_count = 0, small_window_launch_count = 0;

int64_t round_count(const Pass& pass) {
  const LocalAttention& p = pass.problem;
  if (pass.has_rounds) return p.heads_per_kv_head();
  const auto& [array, layout] = pass.dense_gradient;
  return array ? p.examples * p.heads / (layout.examples * layout.heads) : 1;
}

// A block of a wgmma kernel does the work of several, so that it can fetch for one while it
// multiplies for another. Eight are enough for that. With no more, the GPU can still even out
// unequal work, or do without the multiprocessors that a collective holds.
int64_t persistent_blocks(int64_t blocks, int multiprocessors) {
  return lesser(blocks, multiprocessors * greater(blocks / (8 * multiprocessors), 1));
}

// Fills in `cuts` and `items`, for rows that are the whole of their arrays.
void cut_rows(Pass& pass) {
  const TokenSet& rows = pass.rows;
  uint32_t later_tiles = 1;
  for (int a = kAxes - 1; a >= 0; --a) {
    const Divisor step(rows.kind == SetKind::kWindow ? pass.problem.rules[a].dilation : 1);
    Cut& cut = pass.cuts[a] = {0, rows.extents[a], step, {}, Divisor(later_tiles)};
    const uint32_t tiles = cut.count_tiles(rows.shape.bits[a]);
    cut.tiles = Divisor(tiles);
    later_tiles *= tiles;
  }
  const int parts = pass.splitting.parts(rows.count);
  pass.items = {later_tiles * parts, Divisor(parts), rows.count};
}

}  // namespace

int64_t wgmma_launches() { return wgmma_launch_count; }
int64_t small_window_launches() { return small_window_launch_count; }

void load_local_kernels(Element element, bool exact_float32, bool with_tangents) {
  const Device device(nullptr);
  const KernelSet kernels = kernels_for(element, exact_float32, device.code_architecture());
  for (Role role : {Role::kForward, Role::kQueryGradient, Role::kKeyGradient}) {
    for (Variant variant : {Variant::kPlain, Variant::kWide, Variant::kGeneral}) {
      for (int dim = kLeastDim; dim <= kMaxDim; dim *= 2) {
        load_kernel(kernels.tiled(role, variant, dim).entry);
        if (wgmma::is_proven(element, dim)) {
          load_kernel(wgmma_kernel(device, element, role, variant, dim).entry);
        }
      }
    }
  }
  for (int dim = kLeastDim; with_tangents && dim <= kMaxDim; dim *= 2) {
    for (Variant variant : {Variant::kPlain, Variant::kGeneral}) {
      load_kernel(kernels.tiled(Role::kTangent, variant, dim).entry);
    }
  }
  small::load_kernels(element, {Role::kForward, Role::kQueryGradient, Role::kKeyGradient});
  load_kernel(kernels.statistics);
  load_kernel(kernels.merge);
  load_kernel(list_global_tokens);
  load_kernel(sum_bias_copies);
  load_kernel(sum_sink_terms);
  load_step_kernels(element);
}

void load_half_kernels(Element element, bool exact_float32) {
  const KernelSet kernels = kernels_for(element, exact_float32, code_architecture());
  const auto roles = {Role::kQk, Role::kAv, Role::kAvt};
  small::load_kernels(element, roles);
  for (Role role : roles) {
    for (int dim = kLeastDim; dim <= kMaxDim; dim *= 2) {
      load_kernel(kernels.tiled(role, Variant::kGeneral, dim).entry);
    }
  }
  load_kernel(kernels.merge);
}

Launcher::Launcher(const LocalAttention& problem, const LaunchRule& rule,
                   const Preference& preference, const Workspace& workspace, const Device& device,
                   bool is_backward)
    : p_(problem),
      device_(device),
      rule_(rule),
      is_proof_(preference.is_proof),
      kernels_(kernels_for(problem.element, rule.exact_float32, device.code_architecture())),
      chooser_(problem, kernels_, device, preference),
      plan_(problem, problem.data.global_mask, is_backward),
      workspace_(plan_.divide(workspace)) {
  if (!p_.data.global_mask) return;
  device_.launch(list_global_tokens, p_.examples, kListingThreads,
                 kListingThreads / 32 * sizeof(int), {p_, workspace_.arrays});
}

void Launcher::gather_statistics(const LocalBackward& call) const {
  const int64_t count = p_.examples * p_.query_count() * p_.heads;
  launch_flat(kernels_.statistics, kStatisticsThreads * count,
              {call.saved, call.cotangents, workspace_.arrays.statistics, count, p_.value_dim});
}

void Launcher::sum_sink_gradients(float* gradient) const {
  device_.launch(
      sum_sink_terms, p_.examples * p_.heads, kSinkThreads, kSinkThreads / 32 * sizeof(float),
      {p_.inputs.sinks, workspace_.arrays.statistics, gradient, p_.query_count(), p_.heads});
}

void Launcher::run(Role role, const std::optional<TokenSet>& rows,
                   std::initializer_list<std::optional<TokenSet>> column_sets,
                   const RowResults& results, float* bias_gradient,
                   const DenseGradient& dense_gradient, const Tangents& tangents,
                   const Slots& slots) const {
  if (!rows) return;
  Pass pass = {};
  pass.problem = p_;
  for (int a = 0; a < kAxes; ++a) pass.windows[a] = Window(p_.rules[a]);
  pass.group = Divisor(p_.heads_per_kv_head());
  pass.workspace = workspace_.arrays;
  pass.rows = *rows;
  pass.results = results;
  pass.tangents = tangents;
  pass.slots = slots;
  pass.sums_bias = bias_gradient;
  pass.adds_remainders = role == Role::kForward && rule_.trains &&
                         (p_.inputs.bias || p_.inputs.dense_bias || p_.inputs.sinks);
  pass.clips_bias = !p_.bias_covers_window(kAxes - 1);
  if (rows->kind != SetKind::kAdditional) pass.dense_gradient = dense_gradient;
  const bool has_own_dilations = p_.data.dilations && rows->kind == SetKind::kWindow;
  pass.rows_depend_on_operands = has_own_dilations || rows->kind == SetKind::kGlobal;
  pass.has_rounds = has_own_dilations && !rows->are_queries && p_.heads != p_.kv_heads;
  for (const auto& column_set : column_sets) {
    if (column_set) pass.column_sets[pass.column_set_count++] = *column_set;
  }

  if (const auto plan = chooser_.choose_small(role, pass)) {
    return run_small(*plan, pass, bias_gradient);
  }
  const auto [kernel, tiling, stages] = chooser_.choose(role, pass);
  pass.stages = stages;
  pass.rows.shape = tiling.rows;
  for (int l = 0; l < pass.column_set_count; ++l) {
    TokenSet& column_set = pass.column_sets[l];
    column_set.shape = column_set.kind == SetKind::kWindow
                           ? tiling.columns
                           : tile_whole(column_set, kernel.blocking.columns);
  }
  const int64_t blocks_per_head = share_out(pass, tiling.row_tiles);

  float* bias_sums = pass.workspace.bias_sums;
  const int64_t heads = p_.examples * results.heads.value(), blocks = heads * blocks_per_head;
  const bool is_wgmma = chooser_.family(role) == Family::kWgmma;
  const int64_t grid = !is_wgmma   ? blocks
                       : is_proof_ ? 1
                                   : persistent_blocks(blocks, device_.multiprocessors());
  pass.blocks = static_cast<uint32_t>(blocks);
  if (bias_gradient) device_.clear(bias_sums, blocks * p_.bias_count() * sizeof(float));
  for (const int64_t rounds = round_count(pass); pass.round < rounds; ++pass.round) {
    device_.launch(kernel.entry, grid, kernel.threads(), kernel.shared_bytes(stages), pass);
    wgmma_launch_count += blocks > 0 && is_wgmma && !is_proof_;
  }
  if (pass.splitting.most > 1 && role != Role::kQk) merge(pass);
  if (bias_gradient) sum_bias(blocks_per_head, bias_gradient);
}

void Launcher::run_small(const small::Plan& plan, Pass pass, float* bias_gradient) const {
  pass.rows.shape = plan.rows;
  pass.splitting = {0, 1};
  cut_rows(pass);
  pass.blocks_per_head = Divisor(pass.items.count);
  device_.launch(plan.kernel, plan.layout.teams * pass.items.count, small::kThreads,
                 plan.shared_bytes, {pass, plan.layout});
  ++small_window_launch_count;
  if (bias_gradient) sum_bias(pass.items.count, bias_gradient);
}

void Launcher::sum_bias(int64_t copies, float* gradient) const {
  const int64_t tables = p_.examples * p_.heads, entries = p_.bias_count();
  launch_flat(sum_bias_copies, tables * entries,
              {workspace_.arrays.bias_sums, gradient, tables, copies, entries});
}

// Gives the blocks for each head. Columns are split only while multiprocessors would be idle.
int64_t Launcher::share_out(Pass& pass, int64_t row_tiles) const {
  const int64_t heads = pass.results.heads.value(), filling = blocks_to_fill(4, heads);
  // Global tokens usually fit one tile, and may fill them all.
  const bool is_listed = pass.rows.kind == SetKind::kGlobal;
  const int64_t usual_tiles = is_listed ? 1 : std::max<int64_t>(row_tiles, 1);
  Splitting& splitting = pass.splitting = plan_.splitting(pass.rows, workspace_);
  splitting.most = static_cast<int>(lesser(splitting.most, ceil_div(filling, usual_tiles)));
  // Parts would add to the same entries of a gradient that broadcasts over the columns.
  const auto& [dense, layout] = pass.dense_gradient;
  if (dense && (pass.rows.are_queries ? layout.key_stride : layout.query_stride) == 0)
    splitting.most = 1;
  if (!is_listed) splitting.most = pass.has_rounds ? 1 : splitting.parts(pass.rows.count);
  cut_rows(pass);

  int64_t blocks = is_listed ? std::min(row_tiles * splitting.most, filling) : pass.items.count;
  if (pass.sums_bias) blocks = std::min({blocks, plan_.bias_copies(), 4 * filling});
  blocks = std::min(blocks, greater(INT32_MAX / (p_.examples * heads), 1));
  pass.blocks_per_head = Divisor(blocks);
  return blocks;
}

void Launcher::merge(Pass pass) const {
  const int64_t heads = pass.results.heads.value();
  const int64_t rows = lesser(pass.rows.count, pass.splitting.capacity);
  const int64_t needed = ceil_div(rows * pass.results.partial_offset(p_, 2) / 8, kFlatThreads);
  const int64_t blocks = std::min(needed, blocks_to_fill(8, heads));
  pass.blocks_per_head = Divisor(blocks);
  device_.launch(kernels_.merge, p_.examples * heads * blocks, kFlatThreads, 0, pass);
}

// The blocks for each example and head that give every multiprocessor `waves` of them.
int64_t Launcher::blocks_to_fill(int waves, int64_t heads) const {
  return ceil_div(waves * device_.multiprocessors(), p_.examples * heads);
}

template <class Call>
void Launcher::launch_flat(void (*kernel)(Call), int64_t threads, const Call& call) const {
  const int64_t blocks = lesser(ceil_div(threads, kFlatThreads), 32 * device_.multiprocessors());
  device_.launch(kernel, blocks, kFlatThreads, 0, call);
}

}  // namespace jax_attn::cuda
