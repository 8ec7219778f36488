#pragma once

#include <cstddef>
#include <map>
#include <mutex>

namespace jax_attn::cuda {

// Remembers answers for the life of the process, and may be asked from any thread.
template <class Key, class Value>
class Memo {
 public:
  // Calls `find()` for a new key. Nothing is kept if that throws.
  template <class Find>
  Value get(const Key& key, Find find) {
    const std::lock_guard lock(mutex_);
    const auto known = values_.find(key);
    return known != values_.end() ? known->second : values_.emplace(key, find()).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value> values_;
};

}  // namespace jax_attn::cuda
