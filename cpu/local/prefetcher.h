// Fetches what the next tile needs while this one computes.
//
// A core has room for a few dozen outstanding misses, and stalls on the next prefetch. A tile needs
// over 100 lines, so they wait here, and the products ask for a share with each register block.
#pragma once

#include "cpu/local/plan.h"
#include "cpu/simd/rows.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

class Prefetcher {
 public:
  // Drops the rows that are still waiting.
  void restart() { next_ = unhurried_ = end_ = kMostHurried; }

  // `rows` must last until the next restart. They need not lie in the buffer.
  void want(Element element, const void* buffer, int64_t dim, const int64_t* rows, int64_t count) {
    if (count > 0) lists_[end_++] = {element, buffer, dim, rows, count};
  }

  // Drops what is left of the rows that were hurried.
  void end_hurry() { next_ = unhurried_ = greater(next_, unhurried_); }

  // As `want`, ahead of all that is waiting, and to be asked for within so many bursts.
  void hurry(Element element, const void* buffer, int64_t dim, const int64_t* rows, int64_t count,
             int64_t bursts) {
    List& list = lists_[--next_] = {element, buffer, dim, rows, count};
    list.burst_bytes = greater(list.bytes() / greater(bursts, 1), kSmallestBurst);
  }

  // Sizes the bursts so that so many of them ask for all that is waiting.
  void spread_over(int64_t bursts) {
    int64_t bytes = 0;
    for (int i = next_; i < end_; ++i) bytes += lists_[i].bytes();
    const int64_t burst_bytes = greater(bytes / greater(bursts, 1), kSmallestBurst);
    for (int i = next_; i < end_; ++i) lists_[i].burst_bytes = burst_bytes;
  }

  JAX_ATTN_INLINE void issue_some() {
    if (next_ != end_) issue_burst();
  }

 private:
  // Inlined into a product, these loops make GCC spill its registers.
  __attribute__((noinline)) void issue_burst() {
    List& list = lists_[next_];
    const int64_t* row = list.next;
    for (int64_t bytes = 0; bytes < list.burst_bytes && row != list.end; bytes += list.row_bytes) {
      prefetch_bytes(list.buffer + *row++ * list.row_bytes, list.row_bytes);
    }
    list.next = row;
    next_ += row == list.end;
  }

  static constexpr int64_t kSmallestBurst = 512;
  // A panel's keys and values with their tangents. A tile has up to five arrays of its own.
  static constexpr int kMostHurried = 4, kMostWanted = 5 + 4 * kPanelsPerRound;

  struct List {
    List() = default;
    List(Element element, const void* array, int64_t dim, const int64_t* rows, int64_t count)
        : buffer(reinterpret_cast<uintptr_t>(array)),
          row_bytes(dim * element_bytes(element)),
          next(rows),
          end(rows + count) {}

    int64_t bytes() const { return (end - next) * row_bytes; }

    uintptr_t buffer;
    int64_t row_bytes, burst_bytes = kSmallestBurst;
    const int64_t *next, *end;
  };
  List lists_[kMostHurried + kMostWanted];
  int next_ = kMostHurried, unhurried_ = kMostHurried, end_ = kMostHurried;
};

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
