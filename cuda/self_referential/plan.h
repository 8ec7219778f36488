// How the recurrence lies on a chip: one block for each example and head, for the whole sequence.
//
// The matrix is cut into *cells* of 32 rows by 16 columns, of which each lane of a warp holds 4
// x 4. A *band* is a row of cells and a *slab* a column of them. A warp owns whole slabs, so a
// vector times the matrix needs shuffles and no barrier. Cells are in registers while those last,
// then in shared memory, and then in the workspace.
#pragma once

#include "common/self_referential.h"

namespace jax_attn::cuda {

constexpr int kBandRows = 32, kSlabColumns = 16, kCellFloats = kBandRows * kSlabColumns;

// The kernels for 1 to kMostBands bands have a warp for each slab. The others take any shape.
constexpr int kMostBands = 3, kAnyBands = 0;

JAX_ATTN_INLINE constexpr int most_warps(int bands) { return bands == kMostBands ? 20 : 16; }

// The bands of each warp's first slab that are in registers.
struct HeldBands {
  int forward_matrix, cotangent, backward_matrix;
};

JAX_ATTN_INLINE constexpr HeldBands held_bands(int bands) {
  if (bands == kAnyBands) return {4, 3, 0};
  return {bands, bands, bands < kMostBands ? bands : 0};
}

// A block's columns are q | k | beta | y, each from a multiple of four, so that a lane's four share
// one rate. The y columns never feed back, so blocks that repeat the others can divide them.
struct RecurrencePlan {
  int kernel_bands;
  int warps, bands, slabs;
  int width;                // of q and of k
  int parts, part_outputs;  // blocks for each head, and the y columns of each

  // Inputs are copied a chunk of steps ahead, into one of two buffers. A chunk is a power of 2.
  int chunk, step_floats;
  int64_t vector_floats;  // those buffers, and what warps pass each other
  bool vectors_on_chip;

  // Those that are not in registers. Backwards, the cotangent's come first.
  int64_t cells, cotangent_cells, shared_cells;

  JAX_ATTN_INLINE int rows() const { return bands * kBandRows; }
  JAX_ATTN_INLINE int columns() const { return slabs * kSlabColumns; }
  JAX_ATTN_INLINE int rate_column() const { return 2 * width; }
  JAX_ATTN_INLINE int output_column() const { return rate_column() + kRates; }

  int64_t shared_floats() const {
    return (vectors_on_chip ? vector_floats : 0) + shared_cells * kCellFloats;
  }
};

struct ChipLimits {
  int multiprocessors, shared_bytes;
};

// Both read the problem's extents alone.
RecurrencePlan plan_recurrence(const SelfReferential& problem, bool is_backward, ChipLimits chip);

// For each example and head, on any chip.
int64_t recurrence_workspace_floats(const SelfReferential& problem, bool is_backward);

}  // namespace jax_attn::cuda
