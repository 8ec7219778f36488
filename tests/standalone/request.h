// One custom call, read from standard input as tests/standalone/__init__.py writes it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace standalone {

using Bytes = std::vector<char>;

class Request {
 public:
  Request();

  std::string target, instruction_set;
  int64_t threads;
  bool fails_allocations;
  XLA_FFI_CallFrame frame{};
  std::vector<Bytes*> results;

 private:
  template <class T>
  T* keep(T value) {
    auto kept = std::make_shared<T>(std::move(value));
    storage_.push_back(kept);
    return kept.get();
  }
  template <class List, class Type>
  List read_buffers(Type type, std::vector<Bytes*>& contents);
  XLA_FFI_Attrs read_attributes();

  // Each buffer is an allocation of exactly its size, so AddressSanitizer sees any overrun.
  std::vector<std::shared_ptr<void>> storage_;
};

}  // namespace standalone
