// Shares each pass of a call out among blocks, and launches it.
#pragma once

#include <initializer_list>
#include <optional>

#include "cuda/local/choice.h"
#include "cuda/local/workspace.h"

namespace jax_attn::cuda {

// All that a call of this type may launch. Few programs have tangents, so those come on request.
void load_local_kernels(Element element, bool exact_float32, bool with_tangents);
void load_half_kernels(Element element, bool exact_float32);

// How many this process has made for its programs.
int64_t wgmma_launches();
int64_t small_window_launches();

class Launcher {
 public:
  // Lists the global tokens, if there is a mask of them.
  Launcher(const LocalAttention& problem, const LaunchRule& rule, const Preference& preference,
           const Workspace& workspace, const Device& device, bool is_backward);

  void gather_statistics(const LocalBackward& call) const;
  // After that.
  void sum_sink_gradients(float* gradient) const;

  // Skips a pass that has no rows, and column sets that are absent. A window must be the first
  // column set.
  void run(Role role, const std::optional<TokenSet>& rows,
           std::initializer_list<std::optional<TokenSet>> column_sets, const RowResults& results,
           float* bias_gradient = nullptr, const DenseGradient& dense_gradient = {},
           const Tangents& tangents = {}, const Slots& slots = {}) const;

 private:
  void run_small(const small::Plan& plan, Pass pass, float* bias_gradient) const;
  void sum_bias(int64_t copies, float* gradient) const;
  int64_t share_out(Pass& pass, int64_t row_tiles) const;
  void merge(Pass pass) const;
  int64_t blocks_to_fill(int waves, int64_t heads) const;

  template <class Call>
  void launch_flat(void (*kernel)(Call), int64_t threads, const Call& call) const;

  const LocalAttention& p_;
  const Device& device_;
  const LaunchRule rule_;
  const bool is_proof_;
  const KernelSet kernels_;
  const Chooser chooser_;
  const WorkspacePlan plan_;
  const WorkspaceParts workspace_;
};

}  // namespace jax_attn::cuda
