// The three products of common/products.h, for small windows.
#pragma once

#include "cpu/local/isolation.h"
#include "cpu/local/quads/slots.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

// Calls visit(quad, its ring, its slots, room for its rows) for each quad. With `sums`, the strips
// are those of a backward pass.
template <class Visit>
void for_each_quad(const Product& call, const LocalGradients* sums, const Workers& workers,
                   Visit visit) {
  struct Worker {
    void run(int64_t strip) {
      walk.run(
          strip, [&](const Quad& quad) { visit(quad, walk.ring(), slots, rows.data()); },
          [](const Side&) {});
    }

    const Product& call;
    Visit visit;
    QuadWalk walk;
    QuadSlots slots{call, walk};
    Scratch rows{kQuad * padded(call.problem.head_dim)};
  };
  const Strips strips(call.problem, sums != nullptr, kRun, workers.threads());
  for_each_strip(strips, workers,
                 [&] { return Worker{call, visit, QuadWalk(call.problem, strips, sums)}; });
}

inline void quad_qk(const Product& call, const Workers& workers) {
  const LocalAttention& p = call.problem;
  const auto multiply = [&](const Quad& quad, const Ring& ring, QuadSlots& slots, float* rows) {
    if (quad.present) {
      load_quad(quad, quad.present, p.element, p.inputs.query, p.head_dim, rows);
      dot_quad(rows, ring.key_planes(), quad.keys,
               [scores = slots.pairs(), scale = p.score.scale](int at, Floats products) {
                 store(scores + at, products * scale);
               });
    }
    slots.write(quad);
  };
  for_each_quad(call, nullptr, workers, multiply);
}

inline void quad_av(const Product& call, const Workers& workers) {
  const LocalAttention& p = call.problem;
  const int64_t width = padded(p.head_dim);
  float scales[kQuad];
  std::fill_n(scales, kQuad, p.score.scale);
  const auto multiply = [&](const Quad& quad, const Ring&, QuadSlots& slots, float* rows) {
    if (quad.present &&
        !gather_keys(quad.keys, slots.read(quad), kEveryPair, scales, width, rows)) {
      const Attending attending{quad.pattern, quad.present};
      gather_keys(quad.keys, slots.pairs(), attending, scales, width, rows);
    }
    store_quad(quad, quad.present, rows, p.element, call.result, p.head_dim);
  };
  for_each_quad(call, nullptr, workers, multiply);
}

inline void quad_avt(const Product& call, const LocalGradients& sums, const Workers& workers) {
  const LocalAttention& p = call.problem;
  const int64_t width = padded(p.head_dim);
  const auto multiply = [&](const Quad& quad, const Ring&, QuadSlots& slots, float* rows) {
    if (!quad.present) return;
    const float *const weights = slots.read(quad), scale = p.score.scale;
    load_quad(quad, quad.present, p.element, p.inputs.query, p.head_dim, rows);
    for (int64_t i = 0; i < kQuad * width; i += kWidth) store(rows + i, load(rows + i) * scale);
    if (is_finite(rows, kQuad * width)) {
      scatter_to_keys(quad.keys, weights, kEveryPair, width, rows);
    } else {
      scatter_to_keys(quad.keys, weights, Attending{quad.pattern, quad.present}, width, rows);
    }
  };
  for_each_quad(call, &sums, workers, multiply);
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
