#include "common/buffers.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace jax_attn {
namespace {

// Streams are avoided: their locale state breaks when a process holds two C++ runtimes.
template <class Dims>
std::string describe(ffi::DataType type, const Dims& dims) {
  std::string text;
  switch (type) {
    case ffi::PRED:
      text = "bool";
      break;
    case ffi::S32:
      text = "int32";
      break;
    case ffi::U32:
      text = "uint32";
      break;
    case ffi::F16:
      text = "float16";
      break;
    case ffi::BF16:
      text = "bfloat16";
      break;
    case ffi::F32:
      text = "float32";
      break;
    case ffi::F64:
      text = "float64";
      break;
    default:
      text = "another type";
  }
  text += "[";
  for (size_t i = 0; i < dims.size(); ++i) text += (i ? ", " : "") + std::to_string(dims[i]);
  return text + "]";
}

[[noreturn]] void refuse(const char* name, const std::string& rule, const ffi::AnyBuffer& buffer) {
  throw std::invalid_argument(std::string(name) + " must " + rule + ", got " +
                              describe(buffer.element_type(), buffer.dimensions()));
}

}  // namespace

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

Buffers::Buffers(ffi::RemainingArgs operands, size_t operand_count, ffi::RemainingRets results,
                 size_t result_count, size_t rank) {
  if (operands.size() != operand_count || results.size() != result_count) {
    throw std::invalid_argument("expected " + std::to_string(operand_count) + " operands and " +
                                std::to_string(result_count) + " results, got " +
                                std::to_string(operands.size()) + " and " +
                                std::to_string(results.size()));
  }
  for (size_t i = 0; i < operand_count; ++i) {
    auto buffer = operands.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "every operand must be an array");
    buffers_.push_back(*buffer);
  }
  for (size_t i = 0; i < result_count; ++i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "every result must be an array");
    buffers_.push_back(**buffer);
  }
  const auto dims = buffers_[0].dimensions();
  if (dims.size() < rank) {
    refuse("the first operand", "have at least " + std::to_string(rank) + " axes", buffers_[0]);
  }
  leading_.assign(dims.begin(), dims.end() - rank);
}

int64_t Buffers::examples() const {
  return std::accumulate(leading_.begin(), leading_.end(), int64_t{1}, std::multiplies<>());
}

Element Buffers::element() const {
  switch (activation_type()) {
    case ffi::F32:
      return Element::kFloat32;
    case ffi::BF16:
      return Element::kBFloat16;
    case ffi::F16:
      return Element::kFloat16;
    default:
      refuse("the first operand", "be float32, bfloat16 or float16", buffers_[0]);
  }
}

Shape Buffers::peek(const char* name, size_t rank, size_t ahead) const {
  const ffi::AnyBuffer& buffer = buffers_.at(next_ + ahead);
  const auto dims = buffer.dimensions();
  if (dims.size() != leading_.size() + rank) {
    refuse(name, "have " + std::to_string(leading_.size() + rank) + " axes", buffer);
  }
  return Shape(dims.end() - rank, dims.end());
}

void* Buffers::take_checked(const char* name, ffi::DataType type, const Shape& shape) {
  const ffi::AnyBuffer& buffer = buffers_.at(next_++);
  const auto dims = buffer.dimensions();
  Shape expected = leading_;
  expected.insert(expected.end(), shape.begin(), shape.end());
  if (buffer.element_type() != type ||
      !std::equal(dims.begin(), dims.end(), expected.begin(), expected.end())) {
    refuse(name, "be " + describe(type, expected), buffer);
  }
  return buffer.untyped_data();
}

void Buffers::skip_absent(const char* name) {
  if (next_is_present()) refuse(name, "be empty in this call", buffers_[next_]);
  ++next_;
}

}  // namespace jax_attn
