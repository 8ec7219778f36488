// A custom call's attributes. Its version is read first, so that a program from another one is told
// so, whatever else has changed.
#pragma once

#include <string_view>

#include "common/calls.h"
#include "common/descriptor_decoding.h"
#include "common/version.h"

namespace jax_attn {

class Attributes {
 public:
  explicit Attributes(ffi::Dictionary all) : all_(all) {
    const auto found = all.get<std::string_view>("version");
    const std::string version(found.has_value() ? *found : "0.1.0");  // which wrote none
    if (version == kVersion) return;
    throw std::invalid_argument("this program was exported with jax_attn " + version + ", and " +
                                kVersion + " is installed. Export it again, or install " + version);
  }

  template <class T>
  T get(const char* name) const {
    const auto value = all_.get<T>(name);
    if (value.has_value()) return *value;
    throw std::invalid_argument(std::string("the attribute ") + name + " is missing or mistyped");
  }

  CallBuffers buffers(ffi::RemainingArgs operands, ffi::RemainingRets results) const {
    return {operands, results, get<BufferRule>("buffers")};
  }

  AxisRules axes() const {
    return {get<AxisRule>("axis0"), get<AxisRule>("axis1"), get<AxisRule>("axis2")};
  }

 private:
  ffi::Dictionary all_;
};

}  // namespace jax_attn
