// The operations on one tile and one chunk of its keys.
//
// Everything is stored with queries along the lanes: a tile's vectors as [dim, lanes] and its
// scores as [keys, lanes]. A softmax then needs no sums across lanes, and keys are read one float
// at a time from wherever they lie, so a halo of any shape wastes none.
#pragma once

#include "common/dropout.h"
#include "common/scores.h"
#include "cpu/local/panel.h"
#include "cpu/simd/math.h"
#include "cpu/simd/product.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// Scores in a chunk: a quarter of a first-level cache.
constexpr int kChunkFloats = 2048;

// Some keys, and the lanes that may see them: all of the tile's, or one half.
struct Chunk {
  Keys keys;
  int first_lane, lanes, tile_lanes;
};

// `list` is from the panel's `keys_of`.
template <class Visit>
JAX_ATTN_INLINE void for_each_chunk(PackedPanel& panel, const KeyList& list, int tile_lanes,
                                    Prefetcher& prefetcher, Visit visit) {
  const auto visit_part = [&](Keys keys, int first_lane, int lanes) {
    const int size = kChunkFloats / lanes;
    for (int first = 0; first < keys.count; first += size) {
      const Chunk chunk{keys.piece(first, size), first_lane, lanes, tile_lanes};
      panel.pack(chunk.keys, prefetcher);
      visit(chunk);
    }
  };
  const Keys keys = list.all();
  const int half = tile_lanes / 2;
  if (half < kWidth) return visit_part(keys, 0, tile_lanes);  // the halves share a vector
  for (int part = 0, first = 0; part < 3; first += list.counts[part++]) {
    visit_part(keys.piece(first, list.counts[part]), part == 2 ? half : 0,
               part == 1 ? tile_lanes : half);
  }
}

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

// Reads the real lanes' rows as [words, lanes], to be dotted with keys. `rows` is scratch.
inline void load_columns(const Tile& tile, int lanes, const RowFormat& format, const void* buffer,
                         float* rows, float* columns) {
  load_lanes(tile, lanes, format.element, buffer, format.words, rows);
  transpose(rows, lanes, padded(format.words), columns);
}

// Makes twins of each two rows, in place of the first half of them.
inline void twin_lanes(float* rows, int lanes, int64_t width) {
  for (int lane = 0; lane < lanes; lane += 2) {
    for (int64_t d = 0; d < width; d += kWidth) {
      const float* earlier = rows + lane * width + d;
      store(rows + lane / 2 * width + d, Twins::of_exact(load(earlier), load(earlier + width)));
    }
  }
}

// A chunk's weights, as a sum over its keys takes them. With twins, a key that follows the one
// before it in the panel makes one term with it.
class KeyTerms {
 public:
  KeyTerms(const Chunk& own, const float* own_weights, bool has_twins)
      : chunk(own), weights(own_weights) {
    if (!kHasTwins || !has_twins) return;
    const Keys keys = own.keys;
    const int lanes = own.lanes;
    int count = 0;
    for (int j = 0; j < keys.count; ++j, ++count) {
      const bool is_twin = j + 1 < keys.count && keys[j + 1].index == keys[j].index + 1;
      earlier_lanes[count] = is_twin ? keys[j].lanes : 0;
      j += is_twin;
      keys_[count] = keys[j];
      const float* later = own_weights + j * lanes;
      for (int i = 0; i < lanes; i += kWidth) {
        const Floats earlier = is_twin ? load(later - lanes + i) : Floats{};
        store(words_ + count * lanes + i, Twins::of(earlier, load(later + i)));
      }
    }
    chunk.keys = {keys_, count, keys.shift};
    weights = words_;
  }

  static constexpr int kMost = kChunkFloats / kWidth;
  Chunk chunk;
  const float* weights;
  Lanes earlier_lanes[kMost];  // that see each term's earlier twin

 private:
  VisibleKey keys_[kMost];
  alignas(64) float words_[kChunkFloats];
};

// Makes twins of each key's neighbouring lanes, in place. There is room up to two whole vectors.
inline void twin_weights(const Chunk& chunk, float* weights) {
  for (int at = 0, size = chunk.keys.count * chunk.lanes; at < size; at += 2 * kWidth) {
    store(weights + at / 2, Twins::of_neighbours(load(weights + at), load(weights + at + kWidth)));
  }
}

// scores[j, lane] = scale * rows[keys[j]] . columns[:, lane], or += if it adds.
template <bool kAdds = false>
__attribute__((noinline)) void dot_keys(const Chunk& chunk, const KeyRows& rows,
                                        const float* columns, float scale, float* scores,
                                        Prefetcher& prefetcher) {
  const Keys keys = chunk.keys;
  const float* data = rows.row(keys.shift);
  const int64_t stride = rows.stride(), lanes = chunk.lanes;
  with_arithmetic(rows.has_twins(), [&](auto arithmetic) {
    product<decltype(arithmetic), 2>(
        keys.count, lanes, rows.words(),
        [=, &prefetcher](int64_t j) {
          prefetcher.issue_some();
          return
              [=, first = &keys[j]](int r, int64_t d) { return data[first[r].index * stride + d]; };
        },
        columns + chunk.first_lane, chunk.tile_lanes,
        [=](int64_t j, int64_t lane, Floats x) {
          float* score = scores + j * lanes + lane;
          kAdds ? add_to(score, x * scale) : store(score, x * scale);
        });
  });
}

// columns[:, lane] = decay[lane] * columns[:, lane] + sum over j of weights[j, lane] *
// rows[keys[j]]
__attribute__((noinline)) inline void sum_keys(const KeyTerms& terms, const KeyRows& rows,
                                               const float* decay, float* columns,
                                               Prefetcher& prefetcher) {
  const Chunk& chunk = terms.chunk;
  const Keys keys = chunk.keys;
  const float* data = rows.row(keys.shift);
  const int64_t stride = rows.stride(), tile_lanes = chunk.tile_lanes;
  decay += chunk.first_lane;
  columns += chunk.first_lane;
  with_arithmetic(rows.has_twins(), [&](auto arithmetic) {
    // A block's rows share one address here, so it can have twice as many.
    product<decltype(arithmetic), 2, 16>(
        rows.words(), chunk.lanes, keys.count,
        [=, &prefetcher](int64_t d) {
          prefetcher.issue_some();
          return [=, first = data + d](int r, int64_t j) {
            return (first + keys[j].index * stride)[r];
          };
        },
        terms.weights, chunk.lanes,
        [=](int64_t d, int64_t lane, Floats x) {
          float* sum = columns + d * tile_lanes + lane;
          store(sum, load(sum) * load(decay + lane) + x);
        });
  });
}

// rows[keys[j]] += scale * sum over lanes of weights[j, lane] * lane_rows[lane]
template <class Arithmetic, int kLanes = kWideTile>
__attribute__((noinline)) void sum_lanes_into(const Chunk& chunk, const float* weights,
                                              const float* lane_rows, float scale, KeyRows& rows,
                                              Prefetcher& prefetcher) {
  // A constant stride between the weights' rows saves a register for each.
  if constexpr (kLanes > greater(kWidth, kNarrowTile / 2)) {
    if (chunk.lanes < kLanes) {
      return sum_lanes_into<Arithmetic, kLanes / 2>(chunk, weights, lane_rows, scale, rows,
                                                    prefetcher);
    }
  }
  constexpr int kWords = kLanes / Arithmetic::kPerWord;
  const Keys keys = chunk.keys;
  float* data = rows.row(keys.shift);
  const int64_t stride = rows.stride(), width = padded(rows.words());
  product<Arithmetic>(
      keys.count, width, kWords,
      [=, &prefetcher](int64_t j) {
        prefetcher.issue_some();
        const float* first = weights + j * kWords;
        return [=](int r, int64_t i) { return first[r * kWords + i]; };
      },
      lane_rows + chunk.first_lane / Arithmetic::kPerWord * width, width,
      [=](int64_t j, int64_t d, Floats x) {
        add_to(data + keys[j].index * stride + d, x * scale);
      });
}

// Calls visit(j, lane of the tile, offset in the chunk's scores) for each vector of a chunk.
template <class Visit>
JAX_ATTN_INLINE void for_each_vector(const Chunk& chunk, Visit visit) {
  const int count = chunk.keys.count, first_lane = chunk.first_lane, lanes = chunk.lanes;
  for (int i = 0; i < lanes; i += kWidth) {
    for (int j = 0; j < count; ++j) visit(j, first_lane + i, j * lanes + i);
  }
}

// Where a vector's bias, or its gradient, lies in the panel's.
JAX_ATTN_INLINE int64_t bias_at(const Chunk& chunk, int j, int lane) {
  return int64_t{chunk.keys[j].bias_row} * chunk.tile_lanes + lane;
}

// `bias` is a panel's, or its tangent.
JAX_ATTN_INLINE void add_bias(const Chunk& chunk, const float* bias, float* logits) {
  for_each_vector(chunk, [=](int j, int lane, int at) {
    add_to(logits + at, load(bias + bias_at(chunk, j, lane)));
  });
}

// Gives the logits of a chunk: scaled, bent and biased, but not yet masked.
// `slopes`, unless null, gets the derivative of `bend`. Each feature is a pass of its own over the
// cached chunk, so none costs anything when it is off.
inline void compute_logits(const ScoreRule& rule, const PackedPanel& panel, const Chunk& chunk,
                           const float* queries, float* logits, float* slopes,
                           Prefetcher& prefetcher) {
  dot_keys(chunk, panel.keys, queries, rule.scale, logits, prefetcher);

  if (bends(rule)) {
    for_each_vector(chunk, [=](int, int, int at) {
      Floats slope;
      store(logits + at, bend<ScoreMath>(rule, load(logits + at), slope));
      if (slopes) store(slopes + at, slope);
    });
  }
  if (panel.has_bias) add_bias(chunk, panel.bias.data(), logits);
}

constexpr Lanes kEveryLane = ~Lanes{0};

// Replaces what one vector of lanes has for a key, in those that do not see it or are not `live`.
class Mask {
 public:
  explicit Mask(int lane, Lanes live = kEveryLane)
      : bits_((Words{} + 1) << Words(lane_indices()) << lane & live) {}

  JAX_ATTN_INLINE Ints among(Lanes lanes) const { return (bits_ & lanes) != 0; }

  JAX_ATTN_INLINE Floats operator()(const VisibleKey& key, Floats x, float hidden) const {
    return (bits_ & key.lanes) != 0 ? x : splat(hidden);
  }

 private:
  Words bits_;
};

// Gives the dropout factors, 0 or the gain, of key j and one vector of lanes.
class Dropout {
 public:
  Dropout(ScoreRule rule, const Tile& tile, const PackedPanel& panel, Keys keys)
      : rule_(rule), tile_(tile), visibility_(panel.visibility), keys_(keys) {}

  JAX_ATTN_INLINE Floats operator()(int j, int lane) const {
    Words codes;
    std::memcpy(&codes, tile_.dropout_codes + lane, sizeof(codes));
    const uint32_t key_code = visibility_.dropout_code(keys_.index(j));
    const Ints kept = is_kept(codes, key_code, rule_.dropout_threshold);
    return Floats(kept & Ints(splat(rule_.dropout_gain)));
  }

 private:
  ScoreRule rule_;
  const Tile& tile_;
  const Visibility& visibility_;
  Keys keys_;
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
