// A block's sequence: where it lies in the buffers, and the walk along its steps.
#pragma once

#include <type_traits>

#include "cuda/copies.cuh"
#include "cuda/self_referential/activations.cuh"
#include "cuda/self_referential/kernels.h"
#include "cuda/self_referential/residuals.cuh"

namespace jax_attn::cuda {

// The blocks of columns, in the order of the weights and the rates.
enum Block { kOutput, kQuery, kKey, kRate };

// A lane's four columns, of which the first `count` exist.
struct OwnColumns {
  int block, first, count;  // `first` is a column of the weights
};

// `count` elements of the caller's dtype, wanted as floats, with zeros up to `padded`.
struct Activations {
  float* to;
  const void* array;
  int64_t first;
  int count, padded;
};

// The same for `count` fours of the residuals, with zeros up to `padded` fours.
struct Residuals {
  float* to;
  const float* from;
  int count, padded;
};

// It keeps little of its own: registers are for the matrix.
template <class Call, int kBands_>
class Sequence {
 public:
  static constexpr int kBands = kBands_;
  static constexpr bool kReversed = std::is_same_v<Call, SelfReferentialBackward>;

  const SelfReferential& p;
  const RecurrencePlan& plan;

  JAX_ATTN_DEVICE explicit Sequence(const PlannedCall<Call>& planned)
      : p(planned.call.problem),
        plan(planned.plan),
        planned_(planned),
        number_(kReversed ? blockIdx.x : blockIdx.x / plan.parts) {}

  JAX_ATTN_DEVICE int dim() const { return static_cast<int>(p.dim); }
  JAX_ATTN_DEVICE int bands() const { return kBands == kAnyBands ? plan.bands : kBands; }
  JAX_ATTN_DEVICE int rows() const { return bands() * kBandRows; }

  // Blocks that share a head all compute its q, k and beta columns, and the first stores them.
  JAX_ATTN_DEVICE int part() const { return kReversed ? 0 : blockIdx.x - number_ * plan.parts; }
  JAX_ATTN_DEVICE int first_output() const { return part() * plan.part_outputs; }
  JAX_ATTN_DEVICE int outputs() const {
    return min(plan.part_outputs, static_cast<int>(p.output_dim) - first_output());
  }
  JAX_ATTN_DEVICE bool stores(int block) const { return block == kOutput || part() == 0; }

  // In x and y, counted in vectors.
  JAX_ATTN_DEVICE int64_t entry(int t) const {
    return number_ + (example() * (p.length - 1) + t) * p.heads;
  }
  JAX_ATTN_DEVICE int64_t matrix_offset() const { return number_ * p.dim * p.columns(); }
  JAX_ATTN_DEVICE int64_t residual_offset(int t) const {
    return (uint64_t(number_) * length() + t) * p.residual_width();
  }

  JAX_ATTN_DEVICE uint8_t resets(int t) const { return p.data.reset ? p.data.reset[token(t)] : 0; }

  JAX_ATTN_DEVICE OwnColumns own_columns(int slab) const {
    const int at = first_column(slab), query_column = static_cast<int>(p.query_column());
    if (at < plan.width) return {kQuery, query_column + at, dim() - at};
    const int key = at - plan.width, output = at - plan.output_column();
    if (key < plan.width) return {kKey, query_column + dim() + key, dim() - key};
    if (output < 0) return {kRate, query_column + 2 * dim(), kRates};
    return {kOutput, first_output() + output, outputs() - output};
  }

  // Which four of a step's residuals has the change of those columns. As many floats come before
  // the change as columns come before y.
  JAX_ATTN_DEVICE int residual_change(int slab) const {
    const int at = first_column(slab);
    return (plan.output_column() + at + (at < plan.output_column() ? 0 : first_output())) / 4;
  }

  template <class Body>
  JAX_ATTN_DEVICE void for_each_slab(Body body) const {
    if constexpr (kBands != kAnyBands) {
      body(warp());
    } else {
#pragma unroll 1
      for (int slab = warp(); slab < plan.slabs; slab += plan.warps) body(slab);
    }
  }

  // Gives jobs 0 to kCount - 1 to different warps, while there are enough.
  template <int kCount, class Body>
  JAX_ATTN_DEVICE void share_jobs(Body body) const {
#pragma unroll 1
    for (int job = warp(); job < kCount; job += plan.warps) body(job);
  }

  // A warp goes over a vector of q's width, with four elements from `at` on to a lane.
  template <class Body>
  JAX_ATTN_DEVICE void for_each_four(Body body) const {
    for (int at = 4 * lane(); at < plan.width; at += 4 * kLanes) {
      body(at);
      if (kBands != kAnyBands) break;
    }
  }

  JAX_ATTN_DEVICE void clear(float* vector, int count) const {
    for (int i = ptx::thread_index(); i < count; i += plan.warps * kLanes) vector[i] = 0;
  }

  // For y and x's gradient.
  JAX_ATTN_DEVICE void clear_activations(void* array, int64_t first, int count) const {
#pragma unroll 1
    for (int i = ptx::thread_index(); i < count; i += plan.warps * kLanes) {
      store_element(p.element, array, first + i, 0);
    }
  }

  JAX_ATTN_DEVICE float* cell(int index) const {
    const bool is_shared = index < static_cast<int>(plan.shared_cells);
    return (is_shared ? shared() : workspace()) + int64_t{index} * kCellFloats;
  }

  // What follows the two buffers of inputs.
  JAX_ATTN_DEVICE float* passed_vectors() const {
    return vectors() + 2 * plan.chunk * plan.step_floats;
  }

  // Calls `step(inputs, t, is_real, resets)` on the whole block for each step in turn. A chunk of
  // steps earlier, one warp fetches what `list_inputs(inputs, t, take)` names, by calling `take`
  // with `Activations` or `Residuals`.
  template <class ListInputs, class Step>
  JAX_ATTN_DEVICE void walk(ListInputs list_inputs, Step step) const {
    const int length = static_cast<int>(p.length), chunk = plan.chunk;
    const auto time = [&](int i) { return kReversed ? length - 1 - i : i; };
    const auto inputs = [&](int i) { return vectors() + (i & (2 * chunk - 1)) * plan.step_floats; };

    // Two lanes read ahead for each step: whether it is masked, and whether it resets.
    unsigned flags = 0;
    uint8_t coming_flag = 0;
#pragma unroll 1
    for (int i = -chunk; i < length; flags >>= 2, i = i < 0 ? 0 : i + 1) {
      if ((i & (chunk - 1)) == 0) {
        wait_for_copies();
        if (i >= 0 && p.element != Element::kFloat32) {
#pragma unroll 1
          for (int j = i + warp(); j < min(i + chunk, length); j += plan.warps) {
            list_inputs(inputs(j), time(j), [&](const auto& input) { widen_in_place(input); });
          }
        }
        __syncthreads();
        flags = __ballot_sync(kAllLanes, coming_flag || (lane() % 2 == 0 && !p.data.token_mask));
        const int next = i + chunk, end = min(next + chunk, length);
        const uint8_t* array = lane() % 2 ? p.data.reset : p.data.token_mask;
        if (array && next + lane() / 2 < end) coming_flag = array[token(time(next + lane() / 2))];
#pragma unroll 1
        for (int j = next + warp(); j < end; j += plan.warps) {
          list_inputs(inputs(j), time(j), [&](const auto& input) { fetch(input); });
        }
      }
      if (i >= 0) step(inputs(i), time(i), flags & 1, flags & 2);
    }
  }

 private:
  // Starts to copy a float into a buffer of inputs, or a zero unless it `exists`.
  JAX_ATTN_DEVICE void fetch(float* to, const float* from, bool exists) const {
    if (vectors_on_chip()) return start_copy<float>(to, from, exists);
    *to = exists ? *from : 0;
  }

  JAX_ATTN_DEVICE void fetch(const Residuals& r) const {
    if (!p.packs_residuals()) {
#pragma unroll 1
      for (int i = lane(); i < 4 * r.padded; i += kLanes)
        fetch(r.to + i, r.from + i, i < 4 * r.count);
      return;
    }
#pragma unroll 1
    for (int i = lane(); i < r.padded; i += kLanes) {
#pragma unroll 1  // or the backward kernel takes a register more than there is
      for (int w = 0; w < 3; ++w) fetch(r.to + 4 * i + w, r.from + 3 * i + w, i < r.count);
    }
  }

  JAX_ATTN_DEVICE void fetch(const Activations& a) const {
    if (p.element == Element::kFloat32) {
      const float* from = static_cast<const float*>(a.array) + a.first;
#pragma unroll 1
      for (int i = lane(); i < a.padded; i += kLanes) fetch(a.to + i, from + i, i < a.count);
      return;
    }
    const uint16_t* from = static_cast<const uint16_t*>(a.array) + a.first;
#pragma unroll 1
    for (int i = lane(); i < a.padded; i += kLanes) {
      if (vectors_on_chip()) {
        start_half_copy(reinterpret_cast<uint32_t*>(a.to + i), from + i, i < a.count);
      } else {
        a.to[i] = i < a.count ? widen(p.element, from[i]) : 0;
      }
    }
  }

  // Each lane widens what it copied itself, so this needs no barrier.
  JAX_ATTN_DEVICE void widen_in_place(const Residuals& r) const {
#pragma unroll 1
    for (int i = lane(); i < r.padded; i += kLanes)
      unpack_residuals(r.to + 4 * i).store(r.to + 4 * i);
  }

  JAX_ATTN_DEVICE void widen_in_place(const Activations& a) const {
    if (!vectors_on_chip()) return;
    const uint16_t* from = static_cast<const uint16_t*>(a.array) + a.first;
#pragma unroll 1
    for (int i = lane(); i < a.count; i += kLanes) {
      uint32_t& word = reinterpret_cast<uint32_t*>(a.to)[i];
      word = __float_as_uint(widen(p.element, copied_half(word, from + i)));
    }
  }

  JAX_ATTN_DEVICE uint32_t length() const { return static_cast<uint32_t>(p.length); }
  JAX_ATTN_DEVICE uint32_t example() const { return number_ / static_cast<uint32_t>(p.heads); }
  JAX_ATTN_DEVICE int64_t token(int t) const { return uint64_t(example()) * length() + t; }
  JAX_ATTN_DEVICE float* workspace() const {
    return planned_.workspace + number_ * planned_.workspace_floats;
  }
  JAX_ATTN_DEVICE static float* shared() { return static_cast<float*>(ptx::shared_memory()); }
  JAX_ATTN_DEVICE bool vectors_on_chip() const {
    return kBands != kAnyBands || plan.vectors_on_chip;
  }

  JAX_ATTN_DEVICE float* vectors() const {
    if (!vectors_on_chip()) return workspace() + plan.cells * kCellFloats;
    return shared() + static_cast<int>(plan.shared_cells) * kCellFloats;
  }

  const PlannedCall<Call>& planned_;
  uint32_t number_;
};

}  // namespace jax_attn::cuda
