// Cuts a sequence or an image with small windows into strips, and a strip into quads.
//
// A quad is a tile of four queries. A strip is a rectangle of one dilation group of one key head,
// which a thread walks along its lead axis: down an image, or along a sequence. All coordinates are
// ranks.
//
// Backwards, a strip owns the gradients of its keys as well, so it also visits the quads of other
// strips that see them. No thread then waits for another, and a key's terms are added in the same
// order wherever strips end. So their length can suit the number of threads without changing a bit.
#pragma once

#include <array>
#include <vector>

#include "common/products.h"

namespace jax_attn::cpu {

constexpr int kQuad = 4;

// The grid's last two axes. A sequence is one line across.
constexpr int kDown = 0, kAcross = 1;
using Pair = std::array<int64_t, 2>;

// Whether the quad kernels can run a call, and are the faster. All passes get the same answer.
bool suits_quads(const LocalAttention& problem);
inline bool suits_quads(const Product& call) {
  // A line of slots is one copy, which cannot leave out a masked key.
  return call.spans[0] == 1 && !call.problem.data.token_mask && suits_quads(call.problem);
}

// A quad along one axis.
struct Side {
  int32_t begin[kQuad], end[kQuad];  // by lane: the keys that it sees, counted from keys.begin
  int32_t first_slot[kQuad];         // and the key that its first slot stands for, likewise
  Range keys;                        // that any lane sees
  int32_t first;                     // query
  int32_t kind;                      // sides of one kind differ only by a shift
  int64_t token;                     // the first query's share of its index in the buffers
  uint8_t existing, present;         // a bit for each lane: within the buffers, and not padding
  bool is_owned;
};

struct StripAxis {
  Range owned, halo;
  int64_t first_token, token_step;  // the shares of rank 0 and of each further rank
  std::vector<Side> sides;
};

struct Strip {
  int64_t example, kv_head;
  int64_t rectangle = -1;  // the same for strips that differ only in their head
  int64_t first_cell;      // of this strip's track, among those of one head
  std::array<StripAxis, 2> axes;
};

class Strips {
 public:
  // A quad takes its keys in runs of `run` across.
  Strips(const LocalAttention& problem, bool is_backward, int run, int64_t threads);

  int64_t size() const { return p_.examples * p_.kv_heads * tracks_ * pieces_[lead_]; }
  void find(int64_t index, Strip& strip) const;

  const AxisRule& rule(int axis) const { return p_.rules[axis + 1]; }
  int lead() const { return lead_; }
  const Pair& quad() const { return quad_; }
  Pair offset(int lane) const { return {lane / quad_[kAcross], lane % quad_[kAcross]}; }
  int64_t token_offset(int lane) const;
  // The most keys that a quad takes along each axis, and where they may lie from its first query.
  const Pair& halo() const { return halo_; }
  Interval displacements(int axis) const;

  // Strips are made of cells, whose length along the lead axis is fixed. What is summed over a
  // whole head, such as a bias's gradient, is summed over each cell first.
  int64_t cell_length() const { return cell_length_; }
  int64_t cells_per_head() const { return tracks_ * cells_; }

 private:
  int64_t token_stride(int axis) const { return axis == kDown ? p_.keys[2] : 1; }
  int64_t alignment(int axis) const;
  void choose_quad();
  void choose_width();
  void choose_length(int64_t threads);
  void find_axis(int axis, int64_t example, int64_t group, int64_t piece, StripAxis& found) const;

  const LocalAttention& p_;
  const bool is_backward_;
  const int run_;
  int lead_;
  Pair ranks_, groups_;  // `ranks_` are those of the largest group
  Pair quad_{}, halo_{}, lengths_{}, pieces_{1, 1};
  std::array<Window, 2> windows_;
  int64_t tracks_ = 0;  // in one head. A track is the strips that follow on along the lead axis
  int64_t cell_length_ = 0, cells_ = 0;  // in a track
};

}  // namespace jax_attn::cpu
