// Raises the error of a precondition that only a running program can test.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/buffers.h"

namespace jax_attn {

// What one example has broken. See jax_attn/_dispatch/preconditions.py.
struct Verdict {
  int32_t rule;  // a line of the call's messages, counted from 1, or 0 for none
  int32_t values[3];
};

// Checks that both buffers are int32 [..., 4], and gives the number of verdicts.
int64_t count_verdicts(const ffi::AnyBuffer& operand, const ffi::AnyBuffer& result);

// Throws std::invalid_argument for the first that is broken. In its message, each "{}" stands for
// the next value, and "{:g}" for the float that has its bits.
void enforce(const Verdict* verdicts, int64_t count, std::string_view messages);

}  // namespace jax_attn
