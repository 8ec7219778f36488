// The keys and values that a strip's current quads see, as float32, with their gradients' sums.
//
// The ring holds the last few slabs, which are the halo's lines in an image and its keys in a
// sequence. A key is packed once, shortly before the walk reaches it, and the key whose place it
// takes has its gradient stored. Each quad does a share of that, so that it overlaps their
// arithmetic. The additional keys have the places after the ring's, and keep them.
#pragma once

#include <algorithm>

#include "cpu/local/quads/products.h"
#include "cpu/local/quads/rows.h"
#include "cpu/scratch.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class Ring {
 public:
  // `arrays` are the inputs or their tangents, of which one that is null is not packed, or is zeros
  // beside additional keys.
  // `gradients` is null except in a backward pass. With no arrays, it may have only the values'.
  Ring(const LocalAttention& p, const Strips& strips, const LocalInputs& arrays,
       const LocalGradients* gradients)
      : p_(p),
        arrays_(arrays),
        gradients_(gradients),
        lead_(strips.lead()),
        step_(strips.quad()[lead_]),
        slabs_(strips.halo()[lead_] + step_),
        row_size_(value_gradient_column() + padded(p.value_dim)),
        spare_row_(padded(greater(p.head_dim, p.value_dim))) {}

  // What is dotted lies in planes: the keys, and backwards the values too. What is summed lies in
  // rows: forwards the value, and backwards key | key's gradient | value's gradient.
  Planes key_planes() const { return {planes_.data(), plane_stride_, p_.head_dim}; }
  Planes value_planes() const {
    return {planes_.data() + planes_of(p_.head_dim) * plane_stride_, plane_stride_, p_.value_dim};
  }
  // With a token mask, a byte for each key, which is 0 unless it is real. Four may be read at once.
  const uint8_t* real_keys() const { return real_keys_.data(); }
  float* rows() const { return rows_.data(); }
  int64_t row_size() const { return row_size_; }
  int64_t key_gradient_column() const {
    return gradients_ && gradients_->key ? padded(p_.head_dim) : 0;
  }
  int64_t value_gradient_column() const { return 2 * key_gradient_column(); }

  // In keys.
  int64_t slab_size() const { return slab_size_; }
  int64_t size() const { return slabs_ * slab_size_; }

  bool has_keys() const { return arrays_.key || arrays_.additional_keys; }
  bool has_values() const { return arrays_.value || arrays_.additional_values; }

  // So many quads make one step along the lead axis.
  void assign(const Strip& strip, int64_t quads) {
    strip_ = &strip;
    slab_size_ = other().halo.size();
    const int64_t places = size() + p_.additional;
    rows_.reserve(places * row_size_);
    // A run may overhang. An odd number of cache lines keeps the planes in different sets.
    plane_stride_ = (ceil_div((places + kRun) * kPlaneDims, 16) | 1) * 16;
    planes_.reserve(plane_stride_ * (planes_of(p_.head_dim) + planes_of(p_.value_dim)));
    real_keys_.resize(places + sizeof(uint32_t));
    pack_additional();
    share_ = ceil_div(step_ * slab_size_, quads);
    lookahead_ = ceil_div(kKeysAhead, slab_size_);
    next_ = {lead().halo.begin, other().halo.begin, 0};
    end_ = next_.rank;
  }

  // Makes sure of these slabs, and gives the place of their first key.
  int64_t enter(Range keys) {
    end_ = keys.end;
    pack(INT64_MAX);
    end_ = lesser(keys.begin + slabs_, lead().halo.end);
    return int32_t(keys.begin - lead().halo.begin) % int32_t(slabs_) * slab_size_;
  }

  // Packs a quad's share of the next slabs.
  void feed() { pack(share_); }

  // Stores the gradients that are left.
  void finish() {
    end_ = lead().owned.end + slabs_;
    if (gradients_) pack(INT64_MAX);
  }

  // Moves the additional keys' gradients, as key | value for each, and leaves zeros behind.
  void collect_additional(float* to) const {
    for (int64_t j = 0; j < p_.additional; ++j, to += p_.head_dim + p_.value_dim) {
      float* const own = rows() + (size() + j) * row_size_;
      std::copy_n(own + key_gradient_column(), p_.head_dim, to);
      std::copy_n(own + value_gradient_column(), p_.value_dim, to + p_.head_dim);
      std::fill(own + key_gradient_column(), own + row_size_, 0.0f);
    }
  }

 private:
  static constexpr int64_t kKeysAhead = 16;  // at least, for prefetching

  struct Cursor {
    int64_t rank, across, place;  // along the lead axis and the other, and in the ring
  };

  const StripAxis& lead() const { return strip_->axes[lead_]; }
  const StripAxis& other() const { return strip_->axes[1 - lead_]; }
  static int64_t planes_of(int64_t dim) { return ceil_div(dim, kPlaneDims); }

  void pack_additional() {
    const uint8_t* const real = p_.data.additional_mask;
    for (int64_t j = 0, place = size(); j < p_.additional; ++j, ++place) {
      const int64_t token = strip_->example * p_.additional + j;
      const int64_t row = token * p_.kv_heads + strip_->kv_head;
      const auto read = [&](const void* array, int64_t dim, float* to) {
        array && (!real || real[token]) ? load_row(p_.element, array, row * dim, dim, to)
                                        : clear_vectors(to, dim);
      };
      float *const own = rows() + place * row_size_, *const spare = spare_row_.data();
      clear_vectors(own, row_size_);
      read(arrays_.additional_keys, p_.head_dim, gradients_ ? own : spare);
      to_planes(gradients_ ? own : spare, p_.head_dim, key_planes(), place);
      read(arrays_.additional_values, p_.value_dim, gradients_ ? spare : own);
      if (gradients_) to_planes(spare, p_.value_dim, value_planes(), place);
    }
  }

  JAX_ATTN_INLINE void pack(int64_t most) {
    if (next_.rank >= end_) return;
    with_format(p_.element, [&](auto format) {
      using Format = decltype(format);
      const auto with_dims = [&](auto dim, auto value_dim) {
        has_zeros_ ? pack<Format, true>(most, dim, value_dim)
                   : pack<Format, false>(most, dim, value_dim);
      };
      if (p_.head_dim != p_.value_dim) return with_dims(p_.head_dim, p_.value_dim);
      with_dim(p_.head_dim, [&](auto dim) { with_dims(dim, dim); });
    });
  }

  template <class Format, bool kHasZeros, class Dim>
  __attribute__((noinline)) void pack(int64_t most, Dim dim, Dim value_dim) {
    const int64_t key_sums = key_gradient_column(), value_sums = 2 * key_sums;
    const int64_t row_size = row_size_, ring_size = size();
    const int64_t kv_heads = p_.kv_heads, kv_head = strip_->kv_head;
    const int64_t first = lead().first_token + other().first_token, halo_end = lead().halo.end;
    const int64_t lead_step = lead().token_step, across_step = other().token_step;
    const int64_t ahead = lookahead_ * lead_step * kv_heads, behind = slabs_ * lead_step * kv_heads;
    const Range slab = other().halo, owned = other().owned;
    const int64_t owned_begin = lead().owned.begin + slabs_, owned_end = lead().owned.end + slabs_;
    const void *const key = arrays_.key, *const value = arrays_.value;
    void* const d_key = gradients_ ? gradients_->key : nullptr;
    void* const d_value = gradients_ ? gradients_->value : nullptr;
    float *const rows = rows_.data(), *const spare = spare_row_.data();
    const Planes keys = key_planes(), values = value_planes();
    const uint8_t* const real = p_.data.token_mask;
    uint8_t* const real_keys = real_keys_.data();
    auto [rank, across, place] = next_;
    for (const int64_t end = end_; most > 0 && rank < end; --most) {
      const int64_t token = first + rank * lead_step + across * across_step;
      const int64_t row = token * kv_heads + kv_head, old = row - behind;
      float* const own = rows + place * row_size;
      if (d_value && owned.contains(across) && owned_begin <= rank && rank < owned_end) {
        if (d_key) {
          store_row<Format>(own + key_sums, dim, d_key, old * dim);
          fetch_row<Format>(d_key, old + ahead, dim);
        }
        store_row<Format>(own + value_sums, value_dim, d_value, old * value_dim);
        fetch_row<Format>(d_value, old + ahead, value_dim);
      }
      if (d_value && rank < halo_end) clear_vectors(own + key_sums, key_sums + value_dim);
      float *const key_row = d_key ? own : spare, *const value_row = d_key ? spare : own;
      if (rank < halo_end) {
        // What a masked token holds is never read.
        const bool is_real = !kHasZeros || !real || real[token];
        const auto read = [&](const void* array, Dim size, float* to)
                              __attribute__((always_inline)) {
                                if (kHasZeros && !(array && is_real))
                                  return clear_vectors(to, size);
                                load_row<Format>(array, row * size, size, to);
                                fetch_row<Format>(array, row + ahead, size);
                              };
        if (kHasZeros) real_keys[place] = is_real;
        if (kHasZeros ? has_keys() : key != nullptr) {
          read(key, dim, key_row);
          to_planes(key_row, dim, keys, place);
        }
        if (kHasZeros ? has_values() : value != nullptr) {
          read(value, value_dim, value_row);
          if (d_key) to_planes(value_row, value_dim, values, place);
        }
      }
      if (++place == ring_size) place = 0;
      if (++across == slab.end) across = slab.begin, ++rank;
    }
    next_ = {rank, across, place};
  }

  static JAX_ATTN_INLINE void to_planes(const float* row, int64_t dim, Planes planes,
                                        int64_t place) {
    float* to = planes.data + kPlaneDims * place;
    JAX_ATTN_UNROLL
    for (int64_t d = 0; d < dim; d += kPlaneDims, to += planes.stride) {
      std::memcpy(to, row + d, kPlaneDims * sizeof(float));
    }
  }

  const LocalAttention& p_;
  const LocalInputs& arrays_;
  const LocalGradients* const gradients_;
  // Some keys or values are packed as zeros.
  const bool has_zeros_ =
      p_.data.token_mask || (has_keys() && !arrays_.key) || (has_values() && !arrays_.value);
  const int lead_;
  const int64_t step_, slabs_, row_size_;
  const Strip* strip_ = nullptr;
  int64_t slab_size_ = 0;
  Scratch rows_, planes_, spare_row_;
  std::vector<uint8_t> real_keys_;
  int64_t plane_stride_ = 0, share_ = 0, lookahead_ = 0;
  Cursor next_{};
  int64_t end_ = 0;  // of the slabs that there is room for
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
