// Writes and reads a step's row of the residuals, which common/self_referential.h lays out.
#pragma once

#include "common/packed_four.h"
#include "cpu/self_referential/matrix.h"
#include "cpu/self_referential/sequence.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class Residuals {
 public:
  explicit Residuals(const SelfReferential& p)
      : p_(p), size_(4 * p.residual_fours()), floats_(size_), words_(size_) {}

  void write(const float* query, const float* key, const float* rates, const float* change,
             float* row) {
    // From left to right, since each part's padding spills into the next.
    load_row<Float32>(query, 0, p_.dim, floats_);
    load_row<Float32>(key, 0, p_.dim, at(p_.residual_key()));
    std::copy_n(rates, kRates, at(p_.residual_rates()));
    for_each_change([&](int64_t column, int64_t size, float* own) {
      load_row<Float32>(change, column, size, own);
    });
    if (p_.packs_residuals()) pack(EachLane{});
    store_row<Float32>(p_.packs_residuals() ? words_ : floats_, p_.residual_width(), row, 0);
  }

  void read(const float* row, float* query, float* key, float* rates, float* change) {
    if (p_.packs_residuals()) {
      load_row<Float32>(row, 0, p_.residual_width(), words_);
      unpack(EachLane{});
      row = floats_;
    }
    load_row<Float32>(row, 0, p_.dim, query);
    load_row<Float32>(row, 4 * p_.residual_key(), p_.dim, key);
    std::copy_n(row + 4 * p_.residual_rates(), kRates, rates);
    for_each_change([&](int64_t column, int64_t size, float* own) {
      store_row<Float32>(row + (own - floats_), size, change, column);
    });
  }

 private:
  float* at(int64_t four) const { return floats_ + 4 * four; }

  // Calls visit(first column, size, place in the row) for each block of the change.
  template <class Visit>
  JAX_ATTN_INLINE void for_each_change(Visit visit) const {
    visit(p_.query_column(), p_.dim, at(p_.residual_change()));
    visit(p_.key_column(), p_.dim, at(p_.residual_change() + p_.residual_key()));
    visit(p_.rate_column(), kRates, at(p_.residual_output() - 1));
    visit(0, p_.output_dim, at(p_.residual_output()));
  }

  template <int... kLane>
  void pack(std::integer_sequence<int, kLane...>) {
    using namespace packed_four;
    const auto larger = [](Words a, Words b) { return a > b ? a : b; };
    const Words shifts{(kLane % 4 * kTailBits)...};
    for (int64_t i = 0; i < size_; i += kWidth) {
      const Floats x = load(floats_ + i);
      Words largest = Words(x) & kMagnitude;
      largest = larger(largest, JAX_ATTN_SHUFFLE(largest, largest, (kLane ^ 1)...));
      largest = larger(largest, JAX_ATTN_SHUFFLE(largest, largest, (kLane ^ 2)...));
      const Words power = exponent(largest), own = Words(rounded(x * Floats(inverse(power))));
      const Words tail = JAX_ATTN_SHUFFLE(own, own, (kLane | 3)...) << 8 | power;
      const Floats words = Floats(own << kTailBits | (tail >> shifts & kTailMask));
      store(words_ + i / 4 * 3, JAX_ATTN_SHUFFLE(words, words, (kLane / 3 * 4 + kLane % 3)...));
    }
  }

  template <int... kLane>
  void unpack(std::integer_sequence<int, kLane...>) {
    using namespace packed_four;
    for (int64_t i = 0; i < size_; i += kWidth) {
      const Words words = Words(load(words_ + i / 4 * 3)), low = words & kTailMask;
      const Words tail = JAX_ATTN_SHUFFLE(low, low, (kLane / 4 * 3)...) |
                         JAX_ATTN_SHUFFLE(low, low, (kLane / 4 * 3 + 1)...) << kTailBits |
                         JAX_ATTN_SHUFFLE(low, low, (kLane / 4 * 3 + 2)...) << 2 * kTailBits;
      const Words own = JAX_ATTN_SHUFFLE(words, words, (kLane / 4 * 3 + kLane % 4)...);
      const Ints integers = Ints(lane_indices() % 4 == 3 ? tail << 2 : own) >> kTailBits;
      store(floats_ + i, __builtin_convertvector(integers, Floats) * Floats((tail & 0xff) << 23));
    }
  }

  const SelfReferential& p_;
  const int64_t size_;
  Row floats_, words_;
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
