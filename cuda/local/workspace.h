// How local attention divides its workspace.
//
// Its size does not depend on the device, so a lowered program runs on any GPU. It is at most
// linear in the number of tokens.
#pragma once

#include <optional>

#include "cuda/device.h"
#include "cuda/local/pass.h"

namespace jax_attn::cuda {

struct WorkspaceParts {
  WorkspaceArrays arrays;
  int64_t partial_words;  // for each example: all that the other parts leave
};

class WorkspacePlan {
 public:
  // Reads the problem's rules and extents, and none of its pointers.
  WorkspacePlan(const LocalAttention& problem, bool has_globals, bool is_backward);

  // What to ask of XLA. It is more than a call must have only if one GPU's `examples` are known.
  int64_t words_per_example(std::optional<int64_t> examples) const;

  // Throws std::invalid_argument if the workspace is too small.
  WorkspaceParts divide(const Workspace& workspace) const;

  Splitting splitting(const TokenSet& rows, const WorkspaceParts& workspace) const;

  // How many copies of each head's bias table there is room for.
  int64_t bias_copies() const;

 private:
  // What every workspace has room for, in a pass over such rows.
  Splitting sure_splitting(SetKind kind, bool are_queries) const;
  int64_t spare_words(int64_t examples) const;

  // Of one partial result for each key head.
  int64_t key_row_words() const { return p_.kv_heads * (p_.head_dim + p_.value_dim); }
  int64_t other_words() const { return list_words_ + statistic_words_ + bias_words_; }

  const LocalAttention& p_;
  const bool has_globals_, is_backward_;
  int64_t list_words_ = 0, statistic_words_ = 0, bias_words_ = 0, partial_words_ = 0;
};

}  // namespace jax_attn::cuda
