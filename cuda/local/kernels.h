// The kernels of local attention, as host code sees them.
#pragma once

#include "cuda/local/blocking.h"
#include "cuda/local/pass.h"

namespace jax_attn::cuda {

struct TiledKernel {
  void (*entry)(Pass);  // null for a variant that does not exist
  Blocking blocking;
  int fixed_bytes, stage_bytes;

  int threads() const { return 32 * (blocking.producers + blocking.warps()); }
  int shared_bytes(int stages) const { return fixed_bytes + stages * stage_bytes; }
};

// Of the kernels that have no tiles. They stride over their work, so any number of blocks will do.
constexpr int kFlatThreads = 256;

constexpr int kStatisticsThreads = 2;  // for each query

struct StatisticsCall {
  LocalSaved saved;
  LocalCotangents cotangents;
  QueryStatistics* statistics;
  int64_t count, value_dim;
};

// What is compiled for each arithmetic.
struct KernelSet {
  int architecture;  // the oldest that can run them
  TiledKernel (*tiled)(Role role, Variant variant, int64_t dim);
  void (*statistics)(StatisticsCall);
  void (*merge)(Pass);  // `blocks_per_head` blocks for each example and head of the results
};

struct Float16;
struct BFloat16;
struct Tf32;
struct Tf32x3;

template <class Math>
KernelSet kernel_set();

// Those of `KernelSet::tiled` that are compiled apart.
template <class Math>
TiledKernel tangent_kernel(Variant variant, int64_t dim);
template <class Math>
TiledKernel half_kernel(Role role, Variant variant, int64_t dim);

namespace wgmma {

constexpr int kMaxDim = 128;

// For Float16 and BFloat16, in a build for sm_90.
template <class Math>
TiledKernel find_kernel(Role role, Variant variant, int64_t dim);

}  // namespace wgmma

struct ListingCall {
  LocalAttention problem;
  WorkspaceArrays workspace;
};

// One block of kListingThreads for each example, with a word of shared memory for each warp.
constexpr int kListingThreads = 512;
extern void (*const list_global_tokens)(ListingCall);

struct BiasSumCall {
  const float* copies;  // [tables, copy_count, entries]
  float* gradient;      // [tables, entries]
  int64_t tables, copy_count, entries;
};

extern void (*const sum_bias_copies)(BiasSumCall);

struct SinkSumCall {
  const float* sinks;                 // [examples, heads]
  const QueryStatistics* statistics;  // [examples, queries, heads]
  float* gradient;
  int64_t queries, heads;
};

// One block of kSinkThreads for each example and head, with a float of shared memory for each warp.
constexpr int kSinkThreads = 512;
extern void (*const sum_sink_terms)(SinkSumCall);

}  // namespace jax_attn::cuda
