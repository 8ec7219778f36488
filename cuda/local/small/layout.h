// What the host tells a kernel for small windows.
//
// A block keeps one tile of rows, and *visits* it in one head of one example after another. A visit
// has the tile's whole halo in shared memory, with a *slot* for each token. Each warp takes a box
// of 16 rows, and multiplies only the halo of those, in *steps* of 16 columns.
#pragma once

#include "cuda/local/blocking.h"
#include "cuda/local/pass.h"
#include "cuda/matrix_descriptor.h"

namespace jax_attn::cuda::small {

constexpr int kWarps = 4, kWarpRows = 16, kStepColumns = 16;
constexpr int kThreads = 32 * kWarps, kRows = kWarpRows * kWarps;
constexpr int kMaxDim = 64;
constexpr int kBlocks = 3;  // that a multiprocessor's registers hold

// The forward pass keeps the logits of all its steps in registers, and these hold 9 x 9.
constexpr int kMostForwardSteps = 9;

// So that places and offsets can share words. See survey.cuh.
constexpr int kMostSlots = 511, kMostHaloBytes = 1 << 16;

JAX_ATTN_INLINE constexpr int slot_bytes(Role role, int row_bytes) {
  return is_half(role) ? kLineBytes : 2 * row_bytes;
}

// A box of any size, whose tokens are numbered row-major.
struct Box {
  Divisor sizes[kAxes];
  int count;
};

// A token of the halo.
struct alignas(8) Slot {
  int index;      // see `Visit`. It may be kNoToken
  uint32_t word;  // the offset of its first chunk, and above that its place

  JAX_ATTN_INLINE uint32_t offset() const { return word % kMostHaloBytes; }
  JAX_ATTN_INLINE uint32_t place() const { return word / kMostHaloBytes; }
};

// The bias table's gradient has a line of cells for each entry, with one cell for each row. The
// padding puts the lines that eight threads read at once in different banks.
constexpr int kCellsInLine = kRows + 4;

// The vectors of one array. 32 bits then count its pieces of 8 bytes.
constexpr int64_t kMostVectors = (int64_t{1} << 32) / (kMaxDim / 4);

constexpr int kItemBytes = 512;

struct Layout {
  TileShape warps, warp_rows;  // a tile in warps' boxes, and a box in rows
  Box halo, warp_halo;         // the largest of any tile, and of any warp
  int steps;                   // that cover the second
  uint32_t heads;              // of all examples
  int teams;                   // a team has a block for each tile, and teams take the heads in turn
  int bias_entries;            // of one head's table

  // A token's *place* is the sum of these times its coordinates in the tile's halo, and decides its
  // banks. Modulo 8 they are the strides of a warp's halo. So any eight columns in a row have eight
  // different banks, even where they run from one line of that halo into the next.
  int skews[kAxes];

  // Offsets in shared memory, which starts with the block's Item.
  int slots_at;           // Slot[halo.count]
  int steps_at;           // Step[kWarps][steps][32]
  int places_at;          // uint32_t[kWarps][steps][kStepColumns], for dK and dV
  int labels_at;          // the same, with a bias and in the halves
  int cells_at;           // float[bias_entries][kCellsInLine], if the pass sums its gradient
  int scores_at;          // qk's float[kRows][Slots::count]
  uint32_t stages_at[2];  // the second is 0 if there is no room for it
  int stage_bytes;

  // Offsets in a stage, which starts with the rows' vectors.
  int halo_at;        // the vectors for each slot
  int statistics_at;  // QueryStatistics for each row, or for each place
  int bias_at;        // the head's table
  int weights_at;     // av's float[kRows][Slots::count]
};

struct Call {
  Pass pass;  // `blocks_per_head` is the number of tiles
  Layout layout;
};

using Kernel = void (*)(Call);

// For Float16 and BFloat16, and a `dim` up to kMaxDim.
template <class Math>
Kernel find_kernel(Role role, bool is_biased, int64_t dim);

}  // namespace jax_attn::cuda::small
