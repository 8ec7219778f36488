// Takes a custom call's buffers in order, and holds each to its declaration.
#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/base.h"
#include "common/descriptors.h"
#include "common/operands.h"
#include "common/pair_layout.h"
#include "common/require.h"
#include "xla/ffi/api/ffi.h"

namespace jax_attn {

namespace ffi = xla::ffi;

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
  BufferRule rule;
};

// The operands, then the results. All share the first one's leading axes. Each axis that the
// declarations name has one extent, which the first buffer that has the axis sets.
class Buffers {
 public:
  static constexpr const char* kGradient = "'s gradient";

  Buffers(const CallBuffers& call, size_t operand_count, size_t result_count);

  // Fills a struct of operands.h from the next buffers. An optional one with no elements is absent.
  template <class Arrays>
  void take(Arrays& arrays, const char* role = "") {
    arrays.for_each([&](auto*& array, const Operand& operand) {
      const bool is_present = operand.presence == Operand::kRequired || !is_empty(next_);
      array = static_cast<std::decay_t<decltype(array)>>(take_one(operand, role, is_present));
    });
  }

  // The first operands have a gradient exactly where they are present. One that broadcasts may also
  // be a constant, and have none.
  template <class Arrays>
  void take_gradients(Arrays& arrays) {
    size_t input = 0;
    arrays.for_each([&](auto*& array, const Operand& operand) {
      bool is_present = !is_empty(input++) || operand.presence == Operand::kRequired;
      if (operand.presence == Operand::kBroadcast) is_present &= !is_empty(next_);
      array = static_cast<std::decay_t<decltype(array)>>(take_one(operand, kGradient, is_present));
    });
  }

  // Any of the first operands may have a tangent, which has its shape.
  template <class Arrays>
  void take_tangents(Arrays& arrays) {
    size_t input = 0;
    arrays.for_each([&](auto*& array, const Operand& operand) {
      const auto shape = buffers_[input].dimensions(), own = buffers_[next_].dimensions();
      const bool is_present = !is_empty(input++) && !is_empty(next_);
      require(!is_present || shape == own, "a tangent must have its input's shape");
      array =
          static_cast<std::decay_t<decltype(array)>>(take_one(operand, "'s tangent", is_present));
    });
  }

  // Sets the extent of an axis that no buffer so far has.
  void define(std::string_view axis, int64_t extent) { known_.push_back({axis, 0, extent}); }

  // These follow from the buffers that have been taken. An axis that none has is empty.
  Element element() const;
  Element cached_element() const;  // the same, unless there is a cache
  int64_t examples() const;
  int64_t groups() const { return rule_.has_groups ? leading_.back() : 1; }
  int64_t extent(std::string_view axis, int index = 0) const;
  void read_grid(std::string_view axis, int64_t (&extents)[kAxes]) const;
  // Of an array that broadcasts over heads, and over blocks of so many queries and keys. Its size
  // is 0 if it is absent.
  PairLayout pair_layout(const std::string& name, Divisor query_block = {},
                         Divisor key_block = {}) const;

 private:
  struct Axis {
    std::string_view name;
    int index;  // within a grid
    int64_t extent;
  };

  bool is_empty(size_t buffer) const { return buffers_[buffer].element_count() == 0; }
  const Axis* find(std::string_view name, int index) const;
  std::vector<Axis> axes_of(const Operand& operand) const;
  void* take_one(const Operand& operand, const char* role, bool is_present);

  const BufferRule rule_;
  std::vector<ffi::AnyBuffer> buffers_;
  size_t next_ = 0, first_cached_ = 0;
  Shape leading_;
  std::vector<Axis> known_;
  std::map<std::string, size_t> broadcasts_;  // their buffers, by name and role
};

}  // namespace jax_attn
