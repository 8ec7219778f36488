#include "tests/standalone/allocations.h"

#include <atomic>
#include <cstdlib>
#include <new>

namespace standalone {
namespace {

// Relaxed, or they would order the kernels' threads and hide races.
constexpr auto kRelaxed = std::memory_order_relaxed;
std::atomic<int64_t> remaining{INT64_MAX};
std::atomic<bool> keeps_failing{false};
thread_local bool is_reliable = false;

void* allocate(size_t bytes, size_t alignment) {
  if (!is_reliable) {
    const int64_t left = remaining.fetch_sub(1, kRelaxed);
    if (left == 0 || (left < 0 && keeps_failing.load(kRelaxed))) throw std::bad_alloc();
  }
  void* data;
  if (posix_memalign(&data, alignment, bytes) != 0) throw std::bad_alloc();
  return data;
}

}  // namespace

void fail_after(int64_t allocations, bool for_good) {
  keeps_failing = for_good;
  remaining = allocations;
}

bool stop_failing() { return remaining.exchange(INT64_MAX) < 0; }

Reliable::Reliable() { is_reliable = true; }
Reliable::~Reliable() { is_reliable = false; }

}  // namespace standalone

void* operator new(size_t bytes) { return standalone::allocate(bytes, 16); }
void* operator new(size_t bytes, std::align_val_t alignment) {
  return standalone::allocate(bytes, static_cast<size_t>(alignment));
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t) noexcept { std::free(data); }
void operator delete(void* data, std::align_val_t) noexcept { std::free(data); }
void operator delete(void* data, size_t, std::align_val_t) noexcept { std::free(data); }
