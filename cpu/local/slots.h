// Moves a chunk's pairs between its [keys, lanes] and the queries' rows of slots.
//
// Keys that are neighbours along the last axis have neighbouring slots in every row that holds
// them. So a chunk is transposed, and then each lane's share of each such stretch is one short
// copy.
#pragma once

#include "common/products.h"
#include "cpu/local/isolation.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class Slots {
 public:
  explicit Slots(const Product& call) : call_(call) {}

  // Before a tile's chunks in a panel.
  void assign(const Tiles& tiles, const Tile& tile, const Visibility& panel) {
    height_ = panel.side(1);
    length_ = panel.side(2);
    for_each_lane(tile.real, [&](int lane) {
      const auto first = [&](int a) {
        return panel.first_slot(a, tile.origin[a] + tiles.offset(lane)[a]);
      };
      firsts_[lane] = first(2);
      origins_[lane] = tile.rows[lane] * call_.slots - line_start(first(0), first(1)) - first(2);
    });
  }

  // Gives the hidden pairs weights of 0.
  void read(const Chunk& chunk, float* weights) {
    for_each_share(chunk, [&, from = call_.weights](auto copy, int64_t at, int64_t slot) {
      copy(from + slot, rows_ + at);
    });
    transpose(rows_, chunk.lanes, padded(chunk.keys.count), weights);
    clear_hidden(chunk, kEveryLane, weights);
  }

  // A hidden pair's slot either gets `fill` or is left alone.
  void write(const Chunk& chunk, float* scores) {
    clear_hidden(chunk, kEveryLane, scores, call_.fill);
    transpose(scores, padded(chunk.keys.count), chunk.lanes, rows_);
    for_each_share(
        chunk, [&, to = static_cast<float*>(call_.result)](auto copy, int64_t at, int64_t slot) {
          copy(rows_ + at, to + slot);
        });
  }

  void prefetch(const Tiles& tiles, const Tile& tile, Prefetcher& prefetcher) const {
    if (call_.slots > kMostPrefetched) return;
    const void* array = call_.weights ? call_.weights : call_.result;
    prefetcher.want(Element::kFloat32, array, call_.slots, tile.rows, tiles.lanes());
  }

 private:
  // A tile's longer rows would push its keys out of the cache, and hardware follows them well.
  static constexpr int64_t kMostPrefetched = 1024;

  int64_t line_start(int64_t plane, int64_t line) const {
    return (plane * call_.spans[1] + line) * call_.spans[2];
  }

  // Calls visit(copy, offset in the transposed chunk, offset in the array of slots).
  template <class Visit>
  JAX_ATTN_INLINE void for_each_share(const Chunk chunk, Visit visit) const {
    const Keys keys = chunk.keys;
    const int64_t width = padded(keys.count), span = call_.spans[2];
    for (int j = 0, count; j < keys.count; j += count) {
      const uint32_t index = keys.index(j), line = index / length_, place = index % length_;
      const int most = lesser(keys.count - j, length_ - place);
      Lanes lanes = keys[j].lanes;
      for (count = 1; count < most && keys[j + count].index == keys[j].index + count; ++count) {
        lanes |= keys[j + count].lanes;
      }
      const Interval stretch{place, place + count};
      const int64_t slot = line_start(line / height_, line % height_);
      const int64_t at = j - stretch.begin - chunk.first_lane * width;
      for_each_lane(lanes, [&](int lane) {
        const auto [begin, end] = intersect(stretch, {firsts_[lane], firsts_[lane] + span});
        with_copy(end - begin, [&, begin = begin](auto copy) {
          visit(copy, at + lane * width + begin, origins_[lane] + slot + begin);
        });
      });
    }
  }

  const Product& call_;
  uint32_t height_ = 0, length_ = 0;  // of the panel
  // By lane: the key along the last axis that its first slot stands for, and where in the array the
  // panel's first key would have its slot.
  int64_t firsts_[kWideTile], origins_[kWideTile];
  alignas(64) float rows_[kChunkFloats]{};  // the transposed chunk
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
