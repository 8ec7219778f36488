// What the host tells a kernel of local attention.
//
// Every kernel computes with tiles of pairs. A block owns a tile of *rows* and walks the tiles of
// *columns* that they see. Rows are keys for avt and for the keys' and values' gradients, and
// otherwise queries. Columns come in up to three *sets*, such as the window, the global tokens and
// the additional keys. A *pass* is one launch over one set of rows.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/divisor.h"
#include "common/local_attention.h"
#include "common/visibility.h"
#include "cuda/source.h"

namespace jax_attn::cuda {

constexpr int kLeastDim = 32, kMaxDim = 256;      // there are kernels for each power of 2 between
constexpr int kDimStep = 8;                       // head sizes are multiples of this
constexpr int64_t kMaxTokens = int64_t{1} << 30;  // in one example, so that indices fit 32 bits
constexpr int kMaxColumnSets = 3;

// A box of 2^bits[0] x 2^bits[1] x 2^bits[2] tokens, numbered row-major.
struct TileShape {
  int bits[kAxes];
  int shift[kAxes];        // of each axis's field in a token's number
  uint64_t starts[kAxes];  // of the first 64 tokens, those whose offsets from this axis on are 0

  JAX_ATTN_INLINE int size(int a) const { return 1 << bits[a]; }
  JAX_ATTN_INLINE int offset(int number, int a) const { return number >> shift[a] & (size(a) - 1); }
};

enum class SetKind {
  kWindow,      // the grid, in dilation groups. As columns, bounded by each row's window
  kGrid,        // the grid, undivided
  kGlobal,      // the global tokens, through their list
  kAdditional,  // the additional keys
};

// The rows of a pass, or one set of its columns.
struct TokenSet {
  SetKind kind;
  bool are_queries;
  bool skips_global;       // global tokens are another set's
  int32_t extents[kAxes];  // of the arrays
  int32_t count;           // their product
  int32_t room[kAxes];     // how far from the keys' origin a token that is present may lie
  Source arrays[2];        // queries and the output's cotangent, or keys and values, from the start
  TileShape shape;
};

// What a pass gives for each row. Any may be null.
struct RowResults {
  void* arrays[2];  // of head_dim and of value_dim elements
  Normalizer* normalizers;
  void* remainder;  // of array 1
  Divisor heads;    // of the rows. A key head sums over the query heads that share it

  // A partial result is a row of floats: each array's elements, then a `PartialEnd` if the rows
  // have normalizers or are tangents.
  JAX_ATTN_INLINE int partial_offset(const LocalAttention& p, int part) const {
    return static_cast<int>((part > 0 && arrays[0] ? p.head_dim : 0) +
                            (part > 1 && arrays[1] ? p.value_dim : 0));
  }
  JAX_ATTN_INLINE int partial_width(const LocalAttention& p, bool is_tangent) const {
    return partial_offset(p, 2) + (normalizers || is_tangent ? kDimStep : 0);
  }
};

struct PartialEnd {
  Normalizer normalizer;
  float lse_tangent;
};

// Few rows that see many columns would leave most of the device idle, so several blocks each take a
// part of the columns. Only the device knows how many global tokens there are, and so how many
// parts fit.
struct Splitting {
  int64_t capacity;  // partial results for each example and head of the rows
  int most;

  JAX_ATTN_INLINE int parts(int64_t rows) const {
    return most == 1 || rows == 0 ? 1 : static_cast<int>(greater(lesser(capacity / rows, most), 1));
  }
};

// How the rows are cut into tiles along one axis. Tiles take the dilation groups in turn.
struct Cut {
  int first, length;  // of the list's ranks or the array's places
  Divisor step;
  Divisor tiles, later_tiles;  // along this axis, and in a box of the axes after it

  // Of 2^bits members each. None is empty.
  JAX_ATTN_INLINE uint32_t count_tiles(int bits) const {
    const uint32_t whole = (length / step >> bits) * step.value();
    return whole + lesser(length - (whole << bits), step.value());
  }
};

// A head's items: each part of each tile of rows.
struct Items {
  uint32_t count;
  Divisor parts;
  int rows;
};

// Beyond this, the rounding of `row_max * log2(e)` would show in a probability of 16 bits.
constexpr float kLargeExponent = 256;

// A query's probabilities are 2^((logit - row_max) * log2(e) - log2_total), and `baseline` is the
// sum that the softmax's gradient subtracts.
struct alignas(16) QueryStatistics {
  float row_max, log2_total, baseline;
  float log2_sum;  // row_max * log2(e) + log2_total, or NaN if that is large

  // For a query that passes no gradient back, since it sees nothing or its cotangents are 0. All
  // its probabilities come out as 0.
  JAX_ATTN_INLINE static QueryStatistics idle() { return {INFINITY, 0, 0, INFINITY}; }
  JAX_ATTN_INLINE bool is_idle() const { return row_max == INFINITY; }
};

// One example's global tokens, by their places in the keys' last axis, which has `length`.
struct GlobalList {
  int32_t* words;
  int64_t length;

  JAX_ATTN_INLINE static int64_t word_count(int64_t length) { return 2 * length + 1; }

  JAX_ATTN_INLINE int32_t* places() const { return words; }
  // How many lie before each place, and then in all.
  JAX_ATTN_INLINE int32_t* before() const { return words + length; }

  JAX_ATTN_INLINE Range ranks(Interval places) const {
    return {before()[greater(lesser(places.begin, length), 0)],
            before()[greater(lesser(places.end, length), 0)]};
  }
};

// The parts of the call's workspace.
struct WorkspaceArrays {
  int32_t* global_lists;        // [examples, GlobalList::word_count]
  QueryStatistics* statistics;  // [examples, *queries, heads]
  float* bias_sums;             // [examples, heads, blocks_per_head, *bias_shape]
  float* partials;              // [examples, the rows' heads, Splitting::capacity, partial_width]

  JAX_ATTN_INLINE GlobalList global_list(const LocalAttention& p, int64_t example) const {
    return {global_lists + example * GlobalList::word_count(p.keys[2]), p.keys[2]};
  }
};

// A dense bias's gradient, if this pass adds to it. Its rows' axis is never broadcast, so within
// one head each entry has one owner. Heads that share entries take turns, in a launch each.
struct DenseGradient {
  float* array;
  PairLayout layout;
};

// What only a tangent pass has. Each tangent is laid out as its input is, or null where it is 0.
struct Tangents {
  const void* queries;
  const void* column_sets[kMaxColumnSets][2];  // of the keys and the values
  const float *bias, *dense_bias, *sinks;
  const void *out, *remainder;  // from the forward pass
  float* lse;                   // a result
};

// What only a half of an attention has: its array of [examples, *queries, heads, count].
struct Slots {
  const float* weights;  // which av and avt read
  float* scores;         // which qk writes
  uint32_t count;
  Divisor strides[kAxes];  // between neighbours along each axis of a window
  float fill;
};

struct Pass {
  LocalAttention problem;
  Window windows[kAxes];
  Divisor group;  // the query heads that share a key head
  WorkspaceArrays workspace;
  TokenSet rows, column_sets[kMaxColumnSets];
  int column_set_count;
  RowResults results;
  Splitting splitting;
  bool sums_bias;
  // A bias's or a sink's gradient is float32, and would show the rounding of the forward pass's
  // weights in its baselines. So that pass then takes a second product, with what the rounding took
  // away.
  bool adds_remainders;
  bool clips_bias;
  DenseGradient dense_gradient;
  uint32_t blocks;          // of all heads. One block of a wgmma kernel stands for several
  Divisor blocks_per_head;  // they take the head's items in turn, however many there are
  int stages;               // of an mma.sync kernel: 2 overlap copies with products, 1 saves room

  // The host can read neither the list of global tokens nor each head's own dilation. Where the
  // rows depend on those, each block finds these two again.
  Cut cuts[kAxes];
  Items items;
  bool rows_depend_on_operands;

  // Query heads of different dilations cut their key head into different tiles, so no one block can
  // sum over them. There is then a launch for each head of a group, its *round*. The first head of
  // each dilation takes all that have it, and adds to the results of the rounds before.
  bool has_rounds;
  int round;  // also counts the turns at a dense gradient

  Tangents tangents;
  Slots slots;
};

}  // namespace jax_attn::cuda
