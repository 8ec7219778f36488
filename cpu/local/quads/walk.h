// The walk over a strip's quads, which all passes share: where each quad's queries and keys lie,
// and which of its pairs attend.
#pragma once

#include <optional>
#include <tuple>
#include <utility>

#include "cpu/local/quads/bias.h"
#include "cpu/local/quads/ring.h"
#include "cpu/workers.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

struct Quad : QuadRows {
  const Side *down, *across;
  int64_t head;      // among the heads of all examples
  int64_t member;    // among those that share the key head
  unsigned present;  // lanes
  bool is_owned;
  QuadKeys keys;         // line after line and then the additional ones, each in whole runs
  const float* pattern;  // for each pair, its bias or 0, and -inf if it does not attend

  int lines() const { return down->keys.size(); }
  int pairs_per_line() const { return padded(across->keys.size() * kQuad); }
  int keys_in_lines() const { return lines() * pairs_per_line() / kQuad; }
};

class QuadWalk {
 public:
  // A backward pass gives `gradients`, and a tangent pass `tangents`.
  QuadWalk(const LocalAttention& p, const Strips& strips, const LocalGradients* gradients = nullptr,
           const LocalInputs* tangents = nullptr)
      : p_(p),
        strips_(strips),
        lead_(strips.lead()),
        sharing_(p.heads_per_kv_head()),
        additional_(round_up(p.additional, kRun)),
        ring_(p, strips, p.inputs, gradients),
        pattern_(most_pairs()),
        masked_pattern_(most_pairs()),
        pattern_places_(padded(most_pairs() / kQuad)),
        row_offsets_(pattern_places_.size()),
        plane_offsets_(pattern_places_.size()) {
    if (tangents) tangent_ring_.emplace(p, strips, *tangents, nullptr);
    for (int64_t i = 0; p.inputs.bias && i < sharing_; ++i) biases_.emplace_back(p, strips);
    for (int lane = 0; lane < kQuad; ++lane) {
      lane_tokens_[lane] = strips.token_offset(lane);
      lane_rows_[lane] = lane_tokens_[lane] * p.heads;
    }
  }

  const Ring& ring() const { return ring_; }
  // It has each key in the same place, so a quad's offsets serve both rings.
  const Ring& tangent_ring() const { return *tangent_ring_; }
  const Strip& strip() const { return strip_; }
  int64_t first_head() const { return strip_.example * p_.heads + strip_.kv_head * sharing_; }
  int64_t most_pairs() const {
    return (strips_.halo()[kDown] * strips_.halo()[kAcross] + additional_) * kQuad;
  }

  // Calls visit(quad) for each quad and query head, and passed(side) after each step along the
  // lead axis.
  template <class Visit, class Passed>
  JAX_ATTN_INLINE void run(int64_t index, Visit visit, Passed passed) {
    strips_.find(index, strip_);
    const StripAxis &lead = strip_.axes[lead_], &other = strip_.axes[1 - lead_];
    if (lead.sides.empty() || other.sides.empty()) return;
    const int64_t quads = other.sides.size() * sharing_;
    ring_.assign(strip_, quads);
    if (tangent_ring_) tangent_ring_->assign(strip_, quads);
    for (size_t i = 0; i < biases_.size(); ++i) {
      biases_[i].spread(p_.inputs.bias + (first_head() + i) * p_.bias_count());
    }
    pattern_kind_ = {-1, -1, -1};

    Quad quad;
    // A few quads ahead, or one step if that is further.
    quad.ahead =
        ceil_div(4, other.sides.size()) * strips_.quad()[lead_] * lead.token_step * p_.heads;
    for (const Side& step : lead.sides) {
      const int64_t slab = step.present ? ring_.enter(step.keys) : 0;
      if (tangent_ring_ && step.present) tangent_ring_->enter(step.keys);
      for (quad.member = 0; quad.member < sharing_; ++quad.member) {
        for (const Side& side : other.sides) {
          quad.down = lead_ == kDown ? &step : &side;
          quad.across = lead_ == kDown ? &side : &step;
          find_queries(quad);
          if (quad.present) find_keys(quad, slab + side.keys.begin - other.halo.begin);
          visit(quad);
          ring_.feed();
          if (tangent_ring_) tangent_ring_->feed();
        }
      }
      passed(step);
    }
    ring_.finish();
  }

 private:
  JAX_ATTN_INLINE void find_queries(Quad& quad) const {
    const Side &a = *quad.down, &b = *quad.across;
    quad.head = first_head() + quad.member;
    quad.existing = a.existing & b.existing;
    quad.present = a.present & b.present;
    quad.is_owned = a.is_owned & b.is_owned;
    const int64_t first = (a.token + b.token) * p_.heads + strip_.kv_head * sharing_ + quad.member;
    JAX_ATTN_UNROLL
    for (int lane = 0; lane < kQuad; ++lane) quad.rows[lane] = first + lane_rows_[lane];
    if (p_.data.token_mask) quad.present = real_lanes(a.token + b.token, quad.present);
  }

  __attribute__((noinline)) unsigned real_lanes(int64_t first, unsigned present) const {
    unsigned real = 0;
    for (int lane = 0; lane < kQuad; ++lane) {
      if (present >> lane & 1)
        real |= (p_.data.token_mask[first + lane_tokens_[lane]] != 0) << lane;
    }
    return real;
  }

  // `first` is the place of its first key in the ring.
  JAX_ATTN_INLINE void find_keys(Quad& quad, int32_t first) {
    const Kind kind{quad.down->kind, quad.across->kind, biases_.empty() ? 0 : quad.member};
    if (std::exchange(pattern_kind_, kind) != kind) write_pattern(quad);
    const int32_t size = ring_.size(), row_size = ring_.row_size();
    const int in_lines = quad.keys_in_lines(), count = in_lines + additional_;
    for (int j = 0; j < count; j += kWidth) {
      const Ints own = load_ints(&pattern_places_[j]);
      Ints places = own + first;
      places = places < size ? places : places - size;
      places = own < size ? places : own;  // an additional key stays where it is
      store_ints(&row_offsets_[j], places * row_size);
      store_ints(&plane_offsets_[j], places * kPlaneDims);
    }
    quad.keys = {ring_.rows(), row_offsets_.data(), plane_offsets_.data(), count};
    quad.pattern = p_.data.token_mask ? mask_pattern(in_lines) : pattern_.data();
  }

  __attribute__((noinline)) const float* mask_pattern(int in_lines) const {
    const float* const pattern = pattern_.data();
    const uint8_t* const real = ring_.real_keys();
    const int32_t* const offsets = plane_offsets_.data();
    float* const masked = masked_pattern_.data();
    const Words own_byte = (Words{} + 1) << Words(lane_indices() / kQuad * 8);
    for (int j = 0; j < in_lines; j += kRun) {
      uint32_t run;
      std::memcpy(&run, real + uint32_t(offsets[j]) / kPlaneDims, sizeof(run));
      const Floats own = load(pattern + j * kQuad);
      store(masked + j * kQuad, (own_byte & run) != 0 ? own : splat(-kInfinity));
    }
    for (int j = in_lines, count = in_lines + additional_; j < count; j += kRun) {
      store(masked + j * kQuad, load(pattern + j * kQuad));
    }
    return masked;
  }

  // A line is filled up with copies of its last key, which no lane sees.
  void write_pattern(const Quad& quad) {
    const auto sees = [](const Side* side, Ints key) {
      return (key >= repeat<Ints>(side->begin)) & (key < repeat<Ints>(side->end));
    };
    const int length = quad.across->keys.size(), lines = quad.lines(),
              pairs = quad.pairs_per_line();
    const SpreadBias* bias = biases_.empty() ? nullptr : &biases_[quad.member];
    const float* entries = bias ? bias->of(*quad.down, *quad.across) : nullptr;
    const int32_t entries_per_line = bias ? bias->line_size() : 0, slab_size = ring_.slab_size();
    float* const pattern = pattern_.data();
    int32_t* const places = pattern_places_.data();
    for (int j = 0; j < length; j += kRun) {
      const Ints sees_run = sees(quad.across, lane_indices() / kQuad + j);
      const Ints keys = lane_indices() + j, last = Ints{} + (length - 1);
      for (int line = 0; line < lines; ++line) {
        const int at = line * pairs + j * kQuad;
        const Ints seen = sees_run & sees(quad.down, Ints{} + line);
        const Floats added = bias ? load(entries + line * entries_per_line + j * kQuad) : Floats{};
        store(pattern + at, seen != 0 ? added : splat(-kInfinity));
        const Ints run_places = (keys < last ? keys : last) + line * slab_size;
        std::memcpy(places + at / kQuad, &run_places, kRun * sizeof(int32_t));
      }
    }
    const uint8_t* const real = p_.data.additional_mask;
    for (int j = 0, at = quad.keys_in_lines(); j < additional_; ++j, ++at) {
      const bool is_seen = j < p_.additional && (!real || real[strip_.example * p_.additional + j]);
      std::fill_n(pattern + at * kQuad, kQuad, is_seen ? 0 : -kInfinity);
      places[at] = ring_.size() + lesser(j, p_.additional - 1);
    }
  }

  const LocalAttention& p_;
  const Strips& strips_;
  const int lead_;
  const int64_t sharing_;
  const int additional_;                           // keys, filled up to whole runs
  int64_t lane_tokens_[kQuad], lane_rows_[kQuad];  // from the first lane's
  Strip strip_;
  Ring ring_;
  std::optional<Ring> tangent_ring_;
  std::vector<SpreadBias> biases_;  // by member

  // Quads of one kind share these. Places are from the first key's, before the ring wraps.
  using Kind = std::tuple<int32_t, int32_t, int64_t>;
  Kind pattern_kind_;
  Scratch pattern_, masked_pattern_;
  std::vector<int32_t> pattern_places_;

  std::vector<int32_t> row_offsets_, plane_offsets_;
};

// Calls make_worker() on each thread, and its run(index) for each strip. A thread takes several in
// a row, since neighbouring heads write the same cache lines of `normalizers`.
template <class MakeWorker>
void for_each_strip(const Strips& strips, const Workers& workers, MakeWorker make_worker) {
  const int64_t each = ceil_div(greater(strips.size(), 1), 8 * workers.threads());
  workers.run(ceil_div(strips.size(), each), [&](Queue& queue) {
    auto worker = make_worker();
    for (int64_t item; queue.pop(item);) {
      for (int64_t i = item * each; i < lesser((item + 1) * each, strips.size()); ++i)
        worker.run(i);
    }
  });
}

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
