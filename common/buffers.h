// Takes a custom call's buffers in order, checking each one's type and shape.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "common/base.h"
#include "xla/ffi/api/ffi.h"

namespace jax_attn {

namespace ffi = xla::ffi;

// Throws std::invalid_argument unless `holds`.
void require(bool holds, const char* rule);

// Runs a handler's body. An exception that reached XLA would end the process.
template <class Body>
ffi::Error guarded(const char* target, Body body) noexcept {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string(target) + ": " + error.what());
  } catch (const std::bad_alloc&) {
    // Short enough for a string to hold without allocating.
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of memory");
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string(target) + ": " + error.what());
  }
}

using Shape = std::vector<int64_t>;

// A custom call's buffers, as XLA gives them.
struct CallBuffers {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;

  // XLA can split a custom call between devices only along leading axes. So a call on several
  // devices shows each buffer as [*batch, groups, ...], with its heads divided into the groups, and
  // in a layout that keeps them in their place in memory. This lists that place for each buffer,
  // counted from the end. 0 stands for a buffer without heads, which holds one whole copy after
  // another. It is empty in any other call.
  ffi::Span<const int32_t> head_axes;
};

// A buffer as it lies in memory.
struct Buffer {
  ffi::DataType type;
  Shape dims;
  void* data;
};

// The operands, then the results. All share the first operand's leading axes, and the shapes given
// here leave those out. A buffer with no elements stands for an optional one that is absent.
class Buffers {
 public:
  // `rank` counts the axes of one example of the first operand.
  Buffers(const CallBuffers& call, size_t operand_count, size_t result_count, size_t rank);

  int64_t examples() const;
  ffi::DataType activation_type() const { return buffers_[0].type; }
  Element element() const;

  // The shape of the buffer that is `ahead` places after the next, which must have `rank` axes.
  Shape peek(const char* name, size_t rank, size_t ahead = 0) const;
  bool next_is_present() const;

  template <class T>
  T* take(const char* name, ffi::DataType type, const Shape& shape) {
    return static_cast<T*>(take_checked(name, type, shape));
  }

  // For a buffer that must be there exactly when `present`.
  template <class T>
  T* take_if(bool present, const char* name, ffi::DataType type, const Shape& shape) {
    if (present) return take<T>(name, type, shape);
    skip_absent(name);
    return nullptr;
  }

  template <class T>
  T* take_optional(const char* name, ffi::DataType type, const Shape& shape) {
    return take_if<T>(next_is_present(), name, type, shape);
  }

 private:
  void* take_checked(const char* name, ffi::DataType type, const Shape& shape);
  void skip_absent(const char* name);

  std::vector<Buffer> buffers_;
  Shape leading_;
  size_t next_ = 0;
};

}  // namespace jax_attn
