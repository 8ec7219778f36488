#include "cuda/local/workspace.h"

#include <algorithm>
#include <utility>

#include "common/buffers.h"

namespace jax_attn::cuda {
namespace {

constexpr int64_t kAlignmentWords = 4;

// A part with fewer columns would spend more on its partial result than on them.
constexpr int64_t kLeastColumns = 512, kMostParts = 128;

int most_parts(int64_t columns, int64_t least) {
  return static_cast<int>(std::clamp<int64_t>(columns / least, 1, kMostParts));
}

}  // namespace

WorkspacePlan::WorkspacePlan(const LocalAttention& problem, bool has_globals, bool is_backward)
    : p_(problem) {
  const auto reserve = [&](bool are_queries, int64_t width) {
    int64_t rows = splitting(Layout::kWindow, are_queries).capacity;
    if (has_globals) rows = std::max(rows, splitting(Layout::kGlobal, are_queries).capacity);
    if (has_globals) rows = std::max(rows, splitting(Layout::kGrid, are_queries).capacity);
    if (!are_queries) rows = std::max(rows, splitting(Layout::kAdditional, false).capacity);
    partial_words_ = std::max(partial_words_, p_.heads * rows * width);
  };
  if (has_globals) list_words_ = round_up(GlobalList::word_count(p_.keys[2]), kAlignmentWords);
  if (!is_backward) {
    reserve(true, p_.value_dim + kDimStep);
    return;
  }
  reserve(true, p_.head_dim);
  reserve(false, p_.head_dim + p_.value_dim);
  statistic_words_ = round_up(2 * p_.query_count() * p_.heads, kAlignmentWords);
  bias_words_ = p_.heads * bias_copies() * p_.bias_count();
}

Scratch WorkspacePlan::divide(const Workspace& workspace) const {
  require(workspace.size >= p_.examples * words_per_example(), "the workspace is too small");
  uint32_t* next = workspace.words;
  const auto take = [&](int64_t words) -> void* {
    return std::exchange(next, next + p_.examples * words);
  };
  return {static_cast<int32_t*>(take(list_words_)),
          static_cast<QueryStatistics*>(take(statistic_words_)),
          static_cast<float*>(take(partial_words_)), static_cast<float*>(take(bias_words_))};
}

Splitting WorkspacePlan::splitting(Layout layout, bool are_queries) const {
  const int64_t rows = layout == Layout::kAdditional ? p_.additional
                       : are_queries                 ? p_.query_count()
                                                     : p_.key_count();
  int64_t columns = 1;
  for (int a = 0; a < kAxes; ++a) {
    const int64_t extent = are_queries ? p_.keys[a] : p_.queries[a];
    columns *= layout == Layout::kWindow ? std::min(extent, window_span(p_.rules[a])) : extent;
  }
  if (are_queries) columns += p_.additional;

  // Partial results take a fraction of the room of the columns that they summarise.
  Splitting splitting;
  if (layout == Layout::kGlobal) {
    splitting.most = most_parts(columns, kLeastColumns);
    splitting.capacity = splitting.most > 1 ? columns / 8 : 0;
  } else {
    splitting.most = most_parts(columns, std::max(4 * rows, kLeastColumns));
    splitting.capacity = splitting.most > 1 ? splitting.most * rows : 0;
  }
  // Each query head has its own dilation and so its own tiles, and their sums meet in the merge.
  if (!are_queries && p_.heads != p_.kv_heads)
    splitting.capacity = std::max(splitting.capacity, rows);
  return splitting;
}

// Together they hold no more floats than the queries have elements.
int64_t WorkspacePlan::bias_copies() const {
  if (p_.bias_count() == 0) return 0;
  const int64_t affordable = p_.query_count() * p_.head_dim / p_.bias_count();
  return std::max<int64_t>(std::min(affordable, p_.query_count() / 16), 1);
}

}  // namespace jax_attn::cuda
