// How local attention divides its workspace.
//
// Its size depends on one example's shapes alone, and not on the batch or the device, so a lowered
// program runs on any GPU. It is linear in the number of tokens.
#pragma once

#include "cuda/device.h"
#include "cuda/local/pass.h"

namespace jax_attn::cuda {

class WorkspacePlan {
 public:
  // Reads the problem's rules and extents, and none of its pointers.
  WorkspacePlan(const LocalAttention& problem, bool has_globals, bool is_backward);

  int64_t words_per_example() const {
    return list_words_ + statistic_words_ + partial_words_ + bias_words_;
  }

  // Throws std::invalid_argument if the workspace is too small.
  Scratch divide(const Workspace& workspace) const;

  // For a pass over such rows.
  Splitting splitting(Layout layout, bool are_queries) const;

  // How many copies of each head's bias table there is room for.
  int64_t bias_copies() const;

 private:
  const LocalAttention& p_;
  int64_t list_words_ = 0, statistic_words_ = 0, partial_words_ = 0, bias_words_ = 0;
};

}  // namespace jax_attn::cuda
