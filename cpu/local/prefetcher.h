// Fetches what the next tile needs while this one computes.
//
// A core has room for a few dozen outstanding misses, and stalls on the next prefetch. A tile needs
// over 100 lines, so they wait here, and the products ask for a few with each register block.
#pragma once

#include "cpu/simd/rows.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class Prefetcher {
 public:
  // Drops the lines that are still waiting.
  void restart() { next_ = end_ = 0; }

  void want(Element element, const void* buffer, int64_t offset, int64_t size) {
    int end = end_;
    for_each_line(element, buffer, offset, size, [&](const void* line) {
      if (end < kCapacity) lines_[end++] = line;
    });
    end_ = end;
  }

  JAX_ATTN_INLINE void issue_some() {
    const int stop = lesser(next_ + kBurst, end_);
    for (int i = next_; i < stop; ++i) prefetch_line(lines_[i]);
    next_ = stop;
  }

 private:
  static constexpr int kBurst = 12, kCapacity = 2048;

  const void* lines_[kCapacity];
  int next_ = 0, end_ = 0;
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
