// The operations on one tile and one chunk of its keys.
//
// Everything is stored with queries along the lanes: a tile's vectors as [dim, lanes] and its
// scores as [keys, lanes]. A softmax then needs no sums across lanes, and keys are read one float
// at a time from wherever they lie, so a halo of any shape wastes none.
#pragma once

#include "common/dropout.h"
#include "cpu/local/panel.h"
#include "cpu/simd/math.h"
#include "cpu/simd/product.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// Scores in a chunk: a quarter of a first-level cache.
constexpr int kChunkFloats = 2048;

// Reads the real lanes' rows as [lanes, padded(dim)]. The other lanes are zero.
inline void load_lanes(const Tile& tile, int lanes, Element element, const void* buffer,
                       int64_t dim, float* rows) {
  with_format(element, [=, real = tile.real, &tile](auto format) {
    float* row = rows;
    for (int lane = 0; lane < lanes; ++lane, row += padded(dim)) {
      if (real >> lane & 1) {
        load_row<decltype(format)>(buffer, tile.rows[lane] * dim, dim, row);
      } else {
        std::fill_n(row, padded(dim), 0.0f);
      }
    }
  });
}

// The reverse, for the lanes in `chosen`. The tile's other rows get zeros.
inline void store_lanes(const Tile& tile, Lanes chosen, const float* rows, Element element,
                        void* buffer, int64_t dim) {
  with_format(element, [=, &tile](auto format) {
    for_each_lane(chosen, [=, &tile](int lane) {
      store_row<decltype(format)>(rows + lane * padded(dim), dim, buffer, tile.rows[lane] * dim);
    });
  });
  for_each_lane(tile.owned & ~chosen,
                [&](int lane) { clear_row(element, dim, buffer, tile.rows[lane] * dim); });
}

inline void multiply(float* data, int64_t size, float factor) {
  for (int64_t i = 0; i < size; i += kWidth) store(data + i, load(data + i) * factor);
}

// scores[j, lane] = rows[keys[j]] . columns[:, lane]
__attribute__((noinline)) inline void dot_keys(Keys keys, const KeyRows& rows, const float* columns,
                                               int lanes, float* scores, Prefetcher& prefetcher) {
  const float* data = rows.row(keys.shift);
  const int64_t stride = rows.stride();
  product<2>(
      keys.count, lanes, rows.dim(),
      [=, &prefetcher](int64_t j) {
        prefetcher.issue_some();
        return
            [=, first = &keys[j]](int r, int64_t d) { return data[first[r].index * stride + d]; };
      },
      columns, [=](int64_t j, int64_t lane, Floats x) { store(scores + j * lanes + lane, x); });
}

// columns[:, lane] = decay[lane] * columns[:, lane] + sum over j of weights[j, lane] *
// rows[keys[j]]
__attribute__((noinline)) inline void sum_keys(Keys keys, const KeyRows& rows, const float* weights,
                                               int lanes, const float* decay, float* columns,
                                               Prefetcher& prefetcher) {
  const float* data = rows.row(keys.shift);
  const int64_t stride = rows.stride();
  // A block's rows share one address here, so it can have twice as many.
  product<2, 16>(
      rows.dim(), lanes, keys.count,
      [=, &prefetcher](int64_t d) {
        prefetcher.issue_some();
        return
            [=, first = data + d](int r, int64_t j) { return (first + keys[j].index * stride)[r]; };
      },
      weights,
      [=](int64_t d, int64_t lane, Floats x) {
        float* sum = columns + d * lanes + lane;
        store(sum, load(sum) * load(decay + lane) + x);
      });
}

// rows[keys[j]] += sum over lanes of weights[j, lane] * lane_rows[lane]
template <int kLanes>
__attribute__((noinline)) void sum_lanes_into(Keys keys, const float* weights,
                                              const float* lane_rows, KeyRows& rows) {
  float* data = rows.row(keys.shift);
  const int64_t stride = rows.stride();
  product(
      keys.count, padded(rows.dim()), kLanes,
      [=](int64_t j) {
        return [first = weights + j * kLanes](int r, int64_t lane) {
          return first[r * kLanes + lane];
        };
      },
      lane_rows,
      [=](int64_t j, int64_t d, Floats x) { add_to(data + keys[j].index * stride + d, x); });
}

inline void sum_lanes_into(Keys keys, const float* weights, int lanes, const float* lane_rows,
                           KeyRows& rows) {
  // A constant stride between the weights' rows saves a register for each.
  if (lanes == kWideTile) return sum_lanes_into<kWideTile>(keys, weights, lane_rows, rows);
  sum_lanes_into<kNarrowTile>(keys, weights, lane_rows, rows);
}

// Calls visit(j, lane, offset in the chunk) for each vector of a chunk.
template <class Visit>
JAX_ATTN_INLINE void for_each_vector(Keys keys, int lanes, Visit visit) {
  for (int lane = 0; lane < lanes; lane += kWidth) {
    for (int j = 0; j < keys.count; ++j) visit(j, lane, j * lanes + lane);
  }
}

// Gives the logits of a chunk: scaled, capped and biased, but not yet masked.
// `slopes`, unless null, gets the soft cap's derivative. Each feature is a pass of its own over the
// cached chunk, so none costs anything when it is off.
inline void compute_logits(const ScoreRule& rule, const PackedPanel& panel, Keys keys,
                           const float* scaled_queries, int lanes, float* logits, float* slopes,
                           Prefetcher& prefetcher) {
  dot_keys(keys, panel.keys, scaled_queries, lanes, logits, prefetcher);

  if (const float cap = rule.softcap; cap > 0) {
    for_each_vector(keys, lanes, [=, inverse = 1 / cap](int, int, int at) {
      const Floats t = tanh(load(logits + at) * inverse);
      store(logits + at, t * cap);
      if (slopes) store(slopes + at, 1.0f - t * t);
    });
  }
  if (panel.has_bias) {
    for_each_vector(keys, lanes, [=, bias = panel.bias.data()](int j, int lane, int at) {
      add_to(logits + at, load(bias + int64_t{keys[j].bias_row} * lanes + lane));
    });
  }
}

// Replaces the logits of one vector of lanes with -inf where they do not see a key.
class Mask {
 public:
  explicit Mask(int lane) : bits_((Words{} + 1) << Words(lane_indices()) << lane) {}

  JAX_ATTN_INLINE Floats operator()(const VisibleKey& key, Floats logits) const {
    return (bits_ & key.lanes) != 0 ? logits : splat(-kInfinity);
  }

 private:
  Words bits_;
};

// Gives each pair's dropout factor, 0 or the gain, to apply(j, lane, offset, factors).
template <class Apply>
JAX_ATTN_INLINE void draw_dropout(ScoreRule rule, const Tile& tile, const PackedPanel& panel,
                                  Keys keys, int lanes, Apply apply) {
  for_each_vector(keys, lanes, [&](int j, int lane, int at) {
    Words codes;
    std::memcpy(&codes, tile.dropout_codes + lane, sizeof(codes));
    const uint32_t key_code = panel.visibility.dropout_code(keys.index(j));
    const Ints kept = is_kept(codes, key_code, rule.dropout_threshold);
    apply(j, lane, at, Floats(kept & Ints(splat(rule.dropout_gain))));
  });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
