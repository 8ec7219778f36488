// Which kernel serves a pass, and in what tiles.
#pragma once

#include <optional>

#include "cuda/device.h"
#include "cuda/local/kernels.h"
#include "cuda/local/small/plan.h"
#include "cuda/local/tiling.h"

namespace jax_attn::cuda {

// What a benchmark or a test asks for, in place of the usual choice. Each part holds for the calls
// that such kernels can serve.
struct Preference {
  std::optional<Family> family;
  std::optional<Variant> variant;
  int shape = 0;          // among the rows' shapes, from the least wasteful
  bool is_proof = false;  // see wgmma/proof.h
  // The kernels for small windows. Without this, a family stands for its tiled kernels.
  bool is_small = false;
};

// For the whole process.
void prefer(const Preference& preference);
Preference preference();

// Throws std::invalid_argument if the device's code has none for such elements.
KernelSet kernels_for(Element element, bool is_exact, int architecture);

// Its entry is null if the build or the device has no such kernel.
TiledKernel wgmma_kernel(const Device& device, Element element, Role role, Variant variant,
                         int64_t dim);

struct Choice {
  TiledKernel kernel;
  Tiling tiling;
  int stages;
};

class Chooser {
 public:
  Chooser(const LocalAttention& problem, const KernelSet& kernels, const Device& device,
          const Preference& preference);

  // Of all the call's passes, and of its backward call's, so that both find the same scores.
  // The halves have no wgmma kernels.
  Family family(Role role) const { return is_half(role) ? Family::kMmaSync : family_; }

  // These kernels find the same scores as the tiled ones of mma.sync, so each pass has the choice.
  std::optional<small::Plan> choose_small(Role role, const Pass& pass) const;

  Choice choose(Role role, const Pass& pass) const;

 private:
  Family choose_family() const;
  std::optional<Choice> fit(Role role, Variant variant, const Pass& pass) const;

  const LocalAttention& p_;
  const KernelSet kernels_;
  const Device& device_;
  const Preference preference_;
  const int64_t dim_;
  const Family family_;
};

}  // namespace jax_attn::cuda
