#include "cuda/local/choice.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <stdexcept>
#include <string>

#include "common/features.h"
#include "common/scores.h"
#include "cuda/local/wgmma/proof.h"

namespace jax_attn::cuda {
namespace {

// These are estimates, which the `kernel-choice` stage of `make gpu-check` puts to the test.
// Wide tiles multiply faster, and are worth this many times the pairs.
constexpr double kWideAllowance = 1.15;
// The tiles of wgmma are 128 rows by up to 128 columns, and would be mostly hidden pairs.
constexpr int64_t kLeastWgmmaQueries = 64, kLeastWgmmaKeys = 256, kWgmmaTile = 128;
// A block for small windows has to use its survey again, and needs another to run while it waits.
constexpr int kLeastVisits = 2, kLeastBlocks = 2;

std::mutex preference_mutex;
Preference preferred;

// The general mma.sync kernels serve every feature. The general wgmma kernels add to the plain
// ones a cap, a table of biases, and whatever only decides which pairs attend.
constexpr char kPlainFeatures[] = JAX_ATTN_PLAIN "sinks ";
constexpr char kSmallFeatures[] = JAX_ATTN_PLAIN "bias ";
constexpr char kWgmmaFeatures[] = JAX_ATTN_PLAIN JAX_ATTN_BENDS
    "bias sinks additional_keys additional_values additional_mask global_query global_key "
    "global_value global_mask token_mask dense_mask mask_queries mask_keys segment_ids "
    "segment_bounds key_ranges query_bounds dilations ";

// Those kernels leave the scale to the softmax.
bool serves(const char* features, const LocalAttention& p) {
  return has_only(features, p) && p.score.scale > 0 && std::isnormal(2 * p.score.scale);
}

// Whether a mask's blocks would each bring a whole tile of wgmma's, and fill only part of it.
bool has_narrow_blocks(const LocalAttention& p) {
  const PairLayout& mask = p.dense_mask_layout;
  const auto is_narrow = [](int64_t stride, int block) {
    return stride != 0 && block < kWgmmaTile;
  };
  return p.score.mask_queries != 0 && (is_narrow(mask.query_stride, p.score.mask_queries) ||
                                       is_narrow(mask.key_stride, p.score.mask_keys));
}

// Only keys along the last axis have adjacent slots. So the halves take tiles of keys that are as
// long there as a window, up to the 32 slots that a warp moves at once.
int bits_of_a_line(const LocalAttention& p) {
  const AxisRule& rule = p.rules[kLastAxis];
  const int64_t keys = std::min(window_span(rule), ceil_div(p.keys[kLastAxis], rule.dilation));
  return std::ilogb(std::clamp<int64_t>(keys, 1, 32));
}

}  // namespace

void prefer(const Preference& preference) {
  const std::lock_guard lock(preference_mutex);
  preferred = preference;
}

Preference preference() {
  const std::lock_guard lock(preference_mutex);
  return preferred;
}

KernelSet kernels_for(Element element, bool is_exact, int architecture) {
  const KernelSet kernels = element == Element::kFloat16    ? kernel_set<Float16>()
                            : element == Element::kBFloat16 ? kernel_set<BFloat16>()
                            : is_exact                      ? kernel_set<Tf32x3>()
                                                            : kernel_set<Tf32>();
  if (architecture < kernels.architecture) {
    throw std::invalid_argument("this GPU runs kernels built for sm_" +
                                std::to_string(architecture) + ", which take float16 alone");
  }
  return kernels;
}

TiledKernel wgmma_kernel(const Device& device, Element element, Role role, Variant variant,
                         int64_t dim) {
  if constexpr (JAX_ATTN_HAS_WGMMA) {
    const bool is_h100 = device.architecture() == 90 && device.code_architecture() == 90;
    if (!is_h100 || element == Element::kFloat32) return {};
    return element == Element::kFloat16 ? wgmma::find_kernel<Float16>(role, variant, dim)
                                        : wgmma::find_kernel<BFloat16>(role, variant, dim);
  }
  return {};
}

Chooser::Chooser(const LocalAttention& problem, const KernelSet& kernels, const Device& device,
                 const Preference& preference)
    : p_(problem),
      kernels_(kernels),
      device_(device),
      preference_(preference),
      dim_(std::max(p_.head_dim, p_.value_dim)),
      family_(choose_family()) {}

Family Chooser::choose_family() const {
  if (!wgmma_kernel(device_, p_.element, Role::kForward, Variant::kGeneral, dim_).entry ||
      !serves(kWgmmaFeatures, p_) ||
      !(preference_.is_proof || wgmma::is_proven(p_.element, dim_))) {
    return Family::kMmaSync;
  }
  // In one dilation group, and in one window.
  int64_t queries = 1, keys = 1;
  for (int a = 0; a < kAxes; ++a) {
    const AxisRule& rule = p_.rules[a];
    queries *= ceil_div(p_.queries[a], rule.dilation);
    keys *= std::min(ceil_div(p_.keys[a], rule.dilation), window_span(rule));
  }
  const bool pays = dim_ > kLeastDim && queries >= kLeastWgmmaQueries && keys >= kLeastWgmmaKeys &&
                    !has_narrow_blocks(p_);
  return preference_.family.value_or(pays ? Family::kWgmma : Family::kMmaSync);
}

std::optional<small::Plan> Chooser::choose_small(Role role, const Pass& pass) const {
  if (family(role) != Family::kMmaSync || !serves(kSmallFeatures, p_)) return {};
  if (preference_.family && !preference_.is_small) return {};
  const std::optional<small::Plan> plan = small::plan(role, pass, device_);
  const bool pays = plan && plan->visits >= kLeastVisits && plan->resident_blocks >= kLeastBlocks;
  return pays || preference_.is_small ? plan : std::nullopt;
}

Choice Chooser::choose(Role role, const Pass& pass) const {
  std::optional<Choice> narrow, wide;
  if (serves(kPlainFeatures, p_) && !pass.adds_remainders &&
      preference_.variant != Variant::kGeneral) {
    narrow = fit(role, Variant::kPlain, pass);
    wide = fit(role, Variant::kWide, pass);
  }
  if (!narrow && !wide) return fit(role, Variant::kGeneral, pass).value();
  if (!narrow || !wide) return narrow ? *narrow : *wide;
  if (preference_.variant) return preference_.variant == Variant::kWide ? *wide : *narrow;

  const int64_t blocks = wide->tiling.row_tiles * p_.examples * pass.results.heads.value();
  const bool pays = blocks >= device_.multiprocessors() &&
                    wide->tiling.pairs <= kWideAllowance * narrow->tiling.pairs;
  return pays ? *wide : *narrow;
}

std::optional<Choice> Chooser::fit(Role role, Variant variant, const Pass& pass) const {
  const bool is_wgmma = family(role) == Family::kWgmma;
  const TiledKernel kernel = is_wgmma ? wgmma_kernel(device_, p_.element, role, variant, dim_)
                                      : kernels_.tiled(role, variant, dim_);
  if (!kernel.entry) return {};
  const Blocking& sizes = kernel.blocking;
  int stages = 2;
  if (!is_wgmma) {
    const auto blocks = [&](int n) { return device_.resident_blocks(kernel.shared_bytes(n)); };
    if (blocks(1) < (variant == Variant::kWide ? 2 : 1)) return {};
    // Two blocks of one stage overlap copies and products better than one block of two.
    if (blocks(2) < std::min(blocks(1), 2)) stages = 1;
  }
  if (pass.rows.kind == SetKind::kWindow) {
    return Choice{kernel,
                  tile_windows(p_, pass.rows, sizes.rows, pass.column_sets[0], sizes.columns,
                               preference_.shape, is_half(role) ? bits_of_a_line(p_) : 0),
                  stages};
  }
  const TileShape shape = tile_whole(pass.rows, sizes.rows);
  return Choice{kernel, {shape, {}, tile_count(pass.rows, shape), 0}, stages};
}

}  // namespace jax_attn::cuda
