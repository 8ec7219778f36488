// Which keys of a panel each lane of a tile sees.
//
// Windows, causality, masks, ranges, segments and global tokens all end here, in a list of keys
// with a bit for each lane. A key that no lane sees is left off the list, so it costs no arithmetic
// and what it holds is never read.
#pragma once

#include <vector>

#include "cpu/local/mask.h"

namespace jax_attn::cpu {

struct VisibleKey {
  int32_t index;  // in the panel, counted from the list's `shift`
  Lanes lanes;
  int32_t bias_row;
};

// Consecutive entries of a tile's list.
struct Keys {
  const VisibleKey* first;
  int count;
  int64_t shift;

  int64_t index(int64_t j) const { return shift + first[j].index; }
  const VisibleKey& operator[](int64_t j) const { return first[j]; }
  Keys piece(int begin, int size) const {
    return {first + begin, int(lesser(size, count - begin)), shift};
  }
};

// The keys that a tile sees, in three parts: those that only the first half of its lanes sees, the
// rest, and those that only the second half sees. So each half can skip one part.
struct KeyList {
  const VisibleKey* first;
  std::array<int, 3> counts;
  int64_t shift;
  int64_t end;  // past every index, and also counted from `shift`

  Keys all() const { return {first, counts[0] + counts[1] + counts[2], shift}; }
};

class Visibility {
 public:
  static constexpr int64_t kHidden = -1;

  // The arguments must outlive the calls below. Keys that a mask shows to none of the block's
  // queries are left out of the panel.
  void assign(const LocalAttention& problem, const Block& block, const Tiles& tiles,
              const Panel& panel);

  int64_t size() const { return rows_.size(); }
  // All keys from here on are hidden, as padding at the end makes them.
  int64_t used() const { return used_; }
  // Each key's row in [examples, *keys, kv_heads], or kHidden.
  const int64_t* rows() const { return rows_.data(); }
  uint32_t dropout_code(int64_t index) const { return dropout_codes_[index]; }

  // In a call with a dense mask or bias: each key's place in its array, and where a real lane's row
  // starts in its head's matrix.
  const int32_t* key_places() const { return key_places_.data(); }
  int64_t dense_row(const PairLayout& layout, const Tile& tile, int lane) const;

  // A window's keys form a box with these sides. Along an axis, the first slot of the block's query
  // `i` stands for the key at `first_slot`, which may lie outside the box.
  int64_t side(int axis) const { return panel_.keys[axis].count; }
  int64_t first_slot(int axis, int64_t i) const { return first_slots_[axis][i]; }

  // Valid until the next call. A sequence's keys are in order.
  KeyList list(const Tile& tile);

  // The bias of a key for all lanes depends only on where the key lies from the tile's origin. So
  // the table is spread into one row of lanes for each such displacement, and the kernel adds
  // whole vectors where it would have had to gather.
  int64_t bias_rows() const;
  void spread_bias(const float* table, float* rows) const;
  // The transpose of spread_bias, which adds to `table`.
  void collect_bias(const float* rows, float* table) const;

 private:
  // The keys in the windows of every tile of one kind, whatever the masks hide.
  struct Shared {
    Extents kind;
    Lanes lanes;   // that see any of them
    KeyList list;  // for a tile at the block's origin
  };

  // Along an axis, tiles of one kind have the same intervals, less their shifts.
  struct Kind {
    int64_t first, shift;  // the first is such a tile's origin
  };

  // The rows of bias from here to the next stretch's have their displacements less by `gaps`.
  struct BiasStretch {
    int64_t first, gaps;
  };

  void keep_shown_keys();
  void close_bias_gaps(const std::vector<Interval>& shown);
  void find_rows();
  void find_key_places();
  void find_intervals(int axis);
  void narrow_to_segments();
  void narrow_to_allowed();
  void find_kinds(int axis);
  int64_t bias_place(int64_t j) const { return bias_places_.empty() ? j : bias_places_[j]; }
  int64_t index_of(const Extents& place) const;
  int64_t shift_of(const Tile& tile) const;
  const Shared& in_windows(const Tile& tile);
  KeyList write_list(const Tile& tile, VisibleKey* list);
  int write_box(const Tile& tile, const std::array<Interval, kAxes>& seen, VisibleKey* list) const;
  Interval mark_lanes(const Tile& tile, int axis);
  int apply_masks(const Tile& tile, Keys keys, VisibleKey* list) const;
  int apply_segments(const Tile& tile, VisibleKey* list, int count) const;
  template <class Visit>
  void for_each_bias_entry(Visit visit) const;

  const LocalAttention* problem_ = nullptr;
  const Block* block_ = nullptr;
  const Tiles* tiles_ = nullptr;
  Panel panel_{};
  MaskRows mask_;
  bool masks_lanes_ = false;  // the block's queries have several rows of the mask

  // By key.
  std::vector<int64_t> rows_;
  int64_t first_hidden_ = 0, used_ = 0;
  std::vector<int32_t> segments_, key_places_;
  std::vector<int32_t> listed_;       // the positions, where a mask leaves gaps between them
  std::vector<int32_t> bias_places_;  // for those, what stands for the index in a displacement
  std::vector<uint32_t> dropout_codes_;
  // By axis: the keys that each of the block's queries sees, and their displacements.
  std::array<std::vector<Interval>, kAxes> intervals_;
  std::array<Interval, kAxes> displacements_;
  std::vector<BiasStretch> bias_stretches_;  // along the last axis
  std::array<std::vector<int64_t>, kAxes> first_slots_;
  std::array<std::vector<Kind>, kAxes> kinds_;  // by axis and tile's origin
  // For the current tile.
  std::array<std::vector<Lanes>, kAxes> axis_lanes_;
  std::vector<Lanes> shown_lanes_;  // by key

  std::vector<Shared> shared_;
  std::vector<VisibleKey> shared_lists_, own_list_;
};

}  // namespace jax_attn::cpu
