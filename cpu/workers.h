// Shares work items among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace jax_attn::cpu {

// Hands out the items 0 to size - 1, in order.
class Queue {
 public:
  explicit Queue(int64_t size) : size_(size) {}

  bool pop(int64_t& item) {
    item = next_.fetch_add(1, std::memory_order_relaxed);
    return item < size_ && !cancelled();
  }
  void cancel() { cancelled_.store(true, std::memory_order_relaxed); }
  bool cancelled() const { return cancelled_.load(std::memory_order_relaxed); }

 private:
  const int64_t size_;
  std::atomic<int64_t> next_{0};
  std::atomic<bool> cancelled_{false};
};

class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Workers(int64_t threads, Schedule schedule)
      : threads_(std::max<int64_t>(threads, 1)), schedule_(std::move(schedule)) {}

  int64_t threads() const { return threads_; }

  // Calls `drain` on this thread and on each helper that starts in time, and rethrows the first
  // exception. The caller may itself be a thread of a busy pool, so it never waits for a helper
  // that has not started.
  void run(int64_t items, const std::function<void(Queue&)>& drain) const;

  struct Region {
    void* data;
    int64_t bytes;
  };
  // Fills the regions that are not null with zeros.
  void clear(const std::vector<Region>& regions) const;

 private:
  int64_t threads_;
  Schedule schedule_;
};

// Makes items add to shared sums in the queue's order, whichever threads run them, so that the
// sums repeat bit for bit. Item i belongs to accumulator i % accumulators, and accumulators share
// nothing.
//
// Waiting cannot deadlock: every earlier item is already in the hands of a running thread.
class Turns {
 public:
  Turns(int64_t items, int64_t accumulators) : accumulators_(accumulators), states_(items) {}

  // Calls `add` once the accumulator's earlier items are finished, unless the queue is cancelled.
  template <class Add>
  void take(int64_t item, const Queue& queue, Add add) {
    if (!wait(item, queue)) return;
    add();
    states_[item].store(kAdded, std::memory_order_release);
  }

  // For an item with nothing to add, which need not wait.
  void pass(int64_t item) { states_[item].store(kPassed, std::memory_order_release); }

 private:
  enum State : uint8_t { kPending = 0, kPassed, kAdded };

  bool wait(int64_t item, const Queue& queue) const;

  int64_t accumulators_;
  std::vector<std::atomic<State>> states_;
};

}  // namespace jax_attn::cpu
