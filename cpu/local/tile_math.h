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
  for (int lane = 0; lane < lanes; ++lane, rows += padded(dim)) {
    if (tile.is_real(lane)) {
      load_row(element, buffer, tile.rows[lane] * dim, dim, rows);
    } else {
      std::fill_n(rows, padded(dim), 0.0f);
    }
  }
}

inline void want_lanes(const Tile& tile, int lanes, Element element, const void* buffer,
                       int64_t dim, Prefetcher& prefetcher) {
  for (int lane = 0; lane < lanes; ++lane) {
    if (tile.is_real(lane)) prefetcher.want(element, buffer, tile.rows[lane] * dim, dim);
  }
}

inline void multiply(float* data, int64_t size, float factor) {
  for (int64_t i = 0; i < size; i += kWidth) store(data + i, load(data + i) * factor);
}

// scores[j, lane] = rows[keys[j]] . columns[:, lane]
__attribute__((noinline)) inline void dot_keys(Keys keys, const KeyRows& rows, const float* columns,
                                               int lanes, float* scores, Prefetcher& prefetcher) {
  const float* data = rows.data();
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
  const float* data = rows.data();
  const int64_t stride = rows.stride();
  product<2>(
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
  float* data = rows.data();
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

// Gives the logits of a chunk: scaled, capped, biased, and -inf where a lane does not see a key.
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

  Lanes see_all = ~Lanes{0};
  for (int j = 0; j < keys.count; ++j) see_all &= keys[j].lanes;
  if (see_all == ~Lanes{0} >> (kWideTile - lanes)) return;
  for_each_vector(keys, lanes, [=](int j, int lane, int at) {
    const Words bits = (Words{} + 1) << Words(lane_indices()) << lane;
    store(logits + at, (bits & keys[j].lanes) != 0 ? load(logits + at) : splat(-kInfinity));
  });
}

// Gives each pair's dropout factor, 0 or the gain, to apply(offset in the chunk, factors).
template <class Apply>
JAX_ATTN_INLINE void draw_dropout(ScoreRule rule, const Tile& tile, const PackedPanel& panel,
                                  Keys keys, int lanes, Apply apply) {
  for_each_vector(keys, lanes, [&](int j, int lane, int at) {
    Words codes;
    std::memcpy(&codes, tile.dropout_codes + lane, sizeof(codes));
    const uint32_t key_code = panel.visibility.dropout_code(keys[j].index);
    const Ints kept = is_kept(codes, key_code, rule.dropout_threshold);
    apply(at, Floats(kept & Ints(splat(rule.dropout_gain))));
  });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
