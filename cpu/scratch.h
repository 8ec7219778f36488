// A thread's working memory.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace jax_attn::cpu {

// Floats that start on a cache line. It only ever grows, and starts uninitialised.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t size) { reserve(size); }

  // Growing discards the contents.
  float* reserve(int64_t size) {
    if (size > capacity_) {
      data_.reset(static_cast<float*>(::operator new(size * sizeof(float), kAlignment)));
      capacity_ = size;
    }
    return data();
  }

  float* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(float* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<float, Free> data_;
  int64_t capacity_ = 0;
};

}  // namespace jax_attn::cpu
