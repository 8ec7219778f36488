// Moves a quad's pairs between its [keys, 4] and the queries' rows of slots.
//
// They pass through a row of keys for each query, in which each line of its window is one copy.
#pragma once

#include "cpu/local/quads/walk.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class QuadSlots {
 public:
  QuadSlots(const Product& call, const QuadWalk& walk)
      : call_(call),
        width_(padded(walk.most_pairs() / kQuad)),
        pairs_(kQuad * width_),
        rows_(kQuad * width_) {}

  float* pairs() const { return pairs_.data(); }

  // Fills `pairs` with the weights, and with 0 where a pair does not attend.
  JAX_ATTN_INLINE const float* read(const Quad& quad) const {
    float *const rows = rows_.data(), *const pairs = pairs_.data();
    const int64_t width = width_, count = quad.keys.count;
    for (int lane = 0; lane < kQuad; ++lane) {
      fetch_row<Float32>(call_.weights, quad.rows[lane] + quad.ahead, call_.slots);
      clear_vectors(rows + lane * width, count);
      if (!(quad.present >> lane & 1)) continue;
      for_each_line(quad, lane, [=, from = call_.weights](auto copy, int64_t at, int64_t slot) {
        copy(from + slot, rows + at);
      });
    }
    for (int64_t j = 0; j < count; j += kWidth) {
      Floats x[kQuad];
      JAX_ATTN_UNROLL
      for (int i = 0; i < kQuad; ++i) x[i] = load(rows + i * width + j);
      zip_halves(x);
      zip_halves(x);
      JAX_ATTN_UNROLL
      for (int i = 0; i < kQuad; ++i) store(pairs + j * kQuad + i * kWidth, x[i]);
    }
    return pairs;
  }

  // Writes the rows of all queries that exist, from `pairs` and with `fill`.
  JAX_ATTN_INLINE void write(const Quad& quad) const {
    float *const rows = rows_.data(), *const scores = static_cast<float*>(call_.result);
    const float* const pairs = pairs_.data();
    const int64_t width = width_, count = quad.present ? quad.keys.count : 0, slots = call_.slots;
    for (int64_t j = 0; j < count; j += kWidth) {
      Floats x[kQuad];
      JAX_ATTN_UNROLL
      for (int i = 0; i < kQuad; ++i) x[i] = load(pairs + j * kQuad + i * kWidth);
      unzip_halves(x);
      unzip_halves(x);
      JAX_ATTN_UNROLL
      for (int i = 0; i < kQuad; ++i) store(rows + i * width + j, x[i]);
    }
    for (int lane = 0; lane < kQuad; ++lane) {
      if (!(quad.existing >> lane & 1)) continue;
      fetch_row<Float32>(scores, quad.rows[lane] + quad.ahead, slots);
      const bool is_present = quad.present >> lane & 1;
      if (!is_present || seen(*quad.down, lane) * seen(*quad.across, lane) < slots) {
        fill_row(call_.fill, slots, scores + quad.rows[lane] * slots);
      }
      if (!is_present) continue;
      for_each_line(quad, lane,
                    [=](auto copy, int64_t at, int64_t slot) { copy(rows + at, scores + slot); });
    }
  }

 private:
  static int64_t seen(const Side& side, int lane) { return side.end[lane] - side.begin[lane]; }

  // Takes the lanes of the first two vectors and of the last two in turns.
  static JAX_ATTN_INLINE void zip_halves(Floats (&x)[kQuad]) {
    const Floats a = x[0], b = x[1], c = x[2], d = x[3];
    x[0] = zip<false>(a, c), x[1] = zip<true>(a, c);
    x[2] = zip<false>(b, d), x[3] = zip<true>(b, d);
  }

  static JAX_ATTN_INLINE void unzip_halves(Floats (&x)[kQuad]) {
    const Floats a = x[0], b = x[1], c = x[2], d = x[3];
    x[0] = unzip<false>(a, b), x[1] = unzip<false>(c, d);
    x[2] = unzip<true>(a, b), x[3] = unzip<true>(c, d);
  }

  // Calls visit(copy, offset in `rows_`, offset in the array of slots), for a lane that is present.
  template <class Visit>
  JAX_ATTN_INLINE void for_each_line(const Quad& quad, int lane, Visit visit) const {
    const Side &down = *quad.down, &across = *quad.across;
    const int64_t length = quad.pairs_per_line() / kQuad, span = call_.spans[2];
    const int64_t top = down.begin[lane], left = across.begin[lane], lines = seen(down, lane);
    const int64_t at = lane * width_ + top * length + left;
    const int64_t slot = quad.rows[lane] * call_.slots + (top - down.first_slot[lane]) * span +
                         left - across.first_slot[lane];
    with_copy(seen(across, lane), [&](auto copy) {
      for (int64_t line = 0; line < lines; ++line)
        visit(copy, at + line * length, slot + line * span);
    });
  }

  const Product& call_;
  const int64_t width_;
  Scratch pairs_, rows_;  // [keys, 4] and [4, width_]
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
