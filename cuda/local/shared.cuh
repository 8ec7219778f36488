// A kernel's compile-time choices, and its shared memory.
#pragma once

#include <cstddef>
#include <type_traits>

#include "cuda/local/item.cuh"
#include "cuda/local/kernels.h"
#include "cuda/products.cuh"

namespace jax_attn::cuda {

// `kDim_` is at least head_dim and value_dim. Elements past those are zeros.
template <class Math_, Role kRole_, Variant kVariant, int kDim_, Family kFamily = Family::kMmaSync>
struct Config {
  using Math = Math_;
  static constexpr Role kRole = kRole_;
  static constexpr bool kIsWgmma = kFamily == Family::kWgmma;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr bool kIsHalf = is_half(kRole);
  // Without this a pass has one set of columns, in windows, and no operand for pairs or ranges.
  static constexpr bool kAnySets = kGeneral && !kIsHalf;
  static constexpr bool kHasDropout = kGeneral && !kIsWgmma && !kIsHalf;
  static constexpr bool kIsKeyGradient = kRole == Role::kKeyGradient;
  static constexpr bool kRowsAreKeys = has_keys_as_rows(kRole);
  static constexpr bool kIsTangent = kRole == Role::kTangent;
  static constexpr bool kMaySumBias = kGeneral && kRole == Role::kQueryGradient;
  static constexpr int kDim = kDim_, kRowBytes = kDim * Math::kBytes;

  static constexpr Blocking kBlocking = blocking(kFamily, kRole, kVariant, kDim, Math::kBytes);
  static constexpr int kRows = kBlocking.rows, kColumns = kBlocking.columns;
  static constexpr int kBands = kBlocking.bands, kShares = kBlocking.shares;
  static constexpr int kRowArrays = row_arrays(kRole);
  // The tangents of a tile's arrays come after those arrays.
  static constexpr int kStageArrays = kIsTangent                                         ? 4
                                      : kIsHalf || (kIsWgmma && kRole == Role::kForward) ? 1
                                                                                         : 2;

  // *Workers* multiply. Producers come before them in the block, and without any the workers fetch.
  static constexpr int kWarps = kBlocking.warps(), kWorkers = kWarps * kLanes;
  static constexpr int kProducerWarps = kBlocking.producers;
  static constexpr int kThreads = kProducerWarps * kLanes + kWorkers;
  static constexpr int kFetchingWarps = kIsWgmma ? kProducerWarps : kWarps;
  static constexpr int kWarpRows = 16 * kBands, kKeptRows = kRows * kShares / kFetchingWarps;

  // The blocks that a multiprocessor's registers should hold: left to choose, ptxas spills to reach
  // the next number. A thread needs its accumulators, and room for operands and addresses.
  static constexpr int kSumColumns = kDim / kShares * (kIsKeyGradient ? 2 : 1);
  static constexpr int kPairColumns = kColumns * (kIsHalf ? 1 : kRowArrays + kGeneral);
  static constexpr int kHalfRegisters = std::is_same_v<Math, Tf32x3> ? 104 : 64;
  static constexpr int kOtherRegisters = kIsHalf ? kHalfRegisters : kGeneral ? 100 : 72;
  static constexpr int kRegisters = kWarpRows * (kSumColumns + kPairColumns) / kLanes +
                                    kOtherRegisters + (Math::kBytes == 4 ? 16 : 0);
  static constexpr int kBlocks = (kRegisters <= 128 ? 16 : kRegisters <= 168 ? 12 : 8) / kWarps;

  // One for each column.
  using Bits =
      std::conditional_t<(kColumns > 64), unsigned __int128,
                         std::conditional_t<(kColumns > 32), unsigned long long, unsigned>>;
  template <int kCount>
  using Tile = SharedTile<kCount, kRowBytes, kIsWgmma>;
  using Pairs = Fragment<kBands, kColumns>;
  using Sums = WeightedSums<Math, kBands, kDim / kShares>;

  JAX_ATTN_DEVICE static uint32_t worker() { return ptx::thread_index() - kProducerWarps * kLanes; }
  JAX_ATTN_DEVICE static int first_row() { return worker() / kLanes / kShares * kWarpRows; }
  JAX_ATTN_DEVICE static int first_dim() { return warp() % kShares * (kDim / kShares); }

  // Each lane that fetches looks after one row. Where several have the same, one is its keeper.
  JAX_ATTN_DEVICE static int first_kept_row() { return warp() / kShares * kKeptRows; }
  JAX_ATTN_DEVICE static int own_row() { return first_kept_row() + lane() % kKeptRows; }
  JAX_ATTN_DEVICE static bool is_keeper() { return lane() < kKeptRows && warp() % kShares == 0; }
};

template <int kColumns>
struct alignas(8) ColumnTraits {
  int64_t dense_mask_at, dense_bias_at, dense_gradient_at;  // where the head's matrices start
  const float* bias_table;  // the head's, if the tile has a bias. Only pairs in a window do
  uint32_t is_real[kColumns];
  int32_t segments[kColumns];
  uint32_t dropout_codes[kColumns], bias_labels[kColumns];
  uint32_t places[kColumns];  // in their array, or 0 for those that are not real
  uint32_t first_ranks[kAxes];
};

// Apart, so that a thread need not hold the baselines while it finds the probabilities.
template <int kColumns>
struct ColumnStatistics {
  float2 exponents[kColumns];  // row_max and log2_total
  float baselines[kColumns];

  JAX_ATTN_DEVICE QueryStatistics operator[](int column) const {
    const float2 exponent = exponents[column];
    return {exponent.x, exponent.y, baselines[column], 0};
  }
};

struct Unused {};

template <bool kNeeded, class T>
using Optional = std::conditional_t<kNeeded, T, Unused>;

// How much of a tile a warp's rows see. A stage that says `kEnd` holds no tile, and ends a walk.
enum class Sight { kNone, kPart, kWhole, kEnd };

// In halves/slots.cuh.
template <class C>
struct StageSlots;
template <class C>
struct SlotTile;

// One tile of columns.
template <class C>
struct Stage {
  typename C::template Tile<C::kColumns> tiles[C::kStageArrays];
  typename C::Bits masks[C::kRows];  // with mma.sync, what the window alone lets each row see
  // For a walk that isolates, one bit for each column. See isolation.cuh.
  uint32_t spoiled_columns[ceil_div(C::kColumns, kLanes)];
  alignas(16) Optional<C::kIsKeyGradient, ColumnStatistics<C::kColumns>> statistics;
  Optional<C::kGeneral, ColumnTraits<C::kColumns>> traits;
  // A key's code depends on the query head, which changes as the walk goes on.
  Optional<C::kHasDropout && C::kRowsAreKeys, uint32_t[C::kRows]> row_dropout_codes;
  Optional<C::kIsHalf, StageSlots<C>> slots;
  Optional<C::kIsWgmma, Sight[C::kWarps]> sights;
};

// The box of a set's columns that each row sees, in members of the set's runs.
template <class C>
struct alignas(8) VisibleBoxes {
  Range members[kAxes][C::kRows];
};

// Each row's largest score so far, and the sum of its weights in one thread's columns. Were the
// sums in registers, ptxas would put off their additions until after the next product, and spill to
// keep the terms.
template <class C>
using SoftmaxState = float2[C::Pairs::kRows][C::kWorkers];

// One tile's terms of the bias table's gradient. The padding puts the pairs that a half-warp stores
// at once in different banks.
template <class C>
struct BiasTerms {
  float2 clipped_sums[C::kWarps];
  float pairs[C::kRows][C::kColumns + 8];
};

// An item, and what is known of its rows. What is seldom needed lies here too, since the largest
// kernels have no register to spare.
template <class C>
struct Work {
  Item item;
  VisibleBoxes<C> visible;
  int tokens[C::kRows];                              // each row's index in its array
  uint32_t is_real[C::kRows], is_exposed[C::kRows];  // for the second, see isolation.cuh
  Optional<C::kGeneral, uint32_t[C::kRows]> bias_labels, places;
};

// A tile on a walk under a mask. See mask.cuh.
struct alignas(16) Stop {
  uint32_t matrix;   // of the mask, for the query head
  int member, head;  // of its corner
  uint32_t left;     // the tiles from it on, shown or not. With 0 the walk has ended

  JAX_ATTN_DEVICE Corner corner() const { return {{0, 0, member}, head}; }
};

template <class C>
using Stops = Stop[2][C::kFetchingWarps];

template <class C>
struct RowTiles {
  typename C::template Tile<C::kRows> tiles[C::kRowArrays];
};

// That of an mma.sync kernel.
template <class C>
struct Shared {
  Optional<(C::kRowArrays > 0), RowTiles<C>> rows;
  Work<C> work;
  Corner corners[2];  // of the tile to fetch next, and of the one after it, in turns
  Optional<C::kAnySets, Stops<C>> stops;
  Optional<C::kMaySumBias, BiasTerms<C>> bias_terms;
  Optional<C::kRole == Role::kQk, SlotTile<C>> scores;
  Optional<C::kRole == Role::kForward || C::kIsTangent, SoftmaxState<C>> softmax;
  Stage<C> stages[2];  // a launch may leave out the second

  JAX_ATTN_DEVICE static Shared& get() { return *static_cast<Shared*>(ptx::shared_memory()); }

  static TiledKernel describe(void (*entry)(Pass)) {
    return {entry, C::kBlocking, static_cast<int>(sizeof(Shared) - sizeof(stages)),
            static_cast<int>(sizeof(Stage<C>))};
  }
};

}  // namespace jax_attn::cuda
