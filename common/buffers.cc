#include "common/buffers.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace jax_attn {
namespace {

// Streams are avoided: their locale state breaks when a process holds two C++ runtimes.
std::string describe(ffi::DataType type, const Shape& dims) {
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

[[noreturn]] void refuse(const char* name, const std::string& rule, const Buffer& buffer) {
  throw std::invalid_argument(std::string(name) + " must " + rule + ", got " +
                              describe(buffer.type, buffer.dims));
}

Buffer unpack(const ffi::AnyBuffer& buffer) {
  const auto dims = buffer.dimensions();
  return {buffer.element_type(), Shape(dims.begin(), dims.end()), buffer.untyped_data()};
}

// Removes the axis of groups, which is at `place`. The buffer never comes out larger than it is.
void join_groups(Shape& dims, size_t place, int64_t head_axis) {
  require(place < dims.size() && dims[place] > 0, "every buffer must have a group of heads");
  const int64_t groups = dims[place];
  dims.erase(dims.begin() + place);
  require(head_axis <= 0 && static_cast<size_t>(-head_axis) <= dims.size() - place,
          "a buffer's heads must follow its batch axes");
  if (head_axis < 0) dims.end()[head_axis] *= groups;
}

}  // namespace

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

Buffers::Buffers(const CallBuffers& call, size_t operand_count, size_t result_count, size_t rank) {
  const auto& [operands, results, head_axes] = call;
  if (operands.size() != operand_count || results.size() != result_count) {
    throw std::invalid_argument("expected " + std::to_string(operand_count) + " operands and " +
                                std::to_string(result_count) + " results, got " +
                                std::to_string(operands.size()) + " and " +
                                std::to_string(results.size()));
  }
  for (size_t i = 0; i < operand_count; ++i) {
    auto buffer = operands.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "every operand must be an array");
    buffers_.push_back(unpack(*buffer));
  }
  for (size_t i = 0; i < result_count; ++i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "every result must be an array");
    buffers_.push_back(unpack(**buffer));
  }
  const Shape& dims = buffers_[0].dims;
  if (head_axes.size() > 0) {
    require(head_axes.size() == buffers_.size(), "head_axes must have an entry for each buffer");
    require(dims.size() > rank, "every buffer must have a group of heads");
    const size_t place = dims.size() - rank - 1;
    for (size_t i = 0; i < buffers_.size(); ++i) join_groups(buffers_[i].dims, place, head_axes[i]);
  }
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
  const Buffer& buffer = buffers_.at(next_ + ahead);
  const Shape& dims = buffer.dims;
  if (dims.size() != leading_.size() + rank) {
    refuse(name, "have " + std::to_string(leading_.size() + rank) + " axes", buffer);
  }
  return Shape(dims.end() - rank, dims.end());
}

void* Buffers::take_checked(const char* name, ffi::DataType type, const Shape& shape) {
  const Buffer& buffer = buffers_.at(next_++);
  Shape expected = leading_;
  expected.insert(expected.end(), shape.begin(), shape.end());
  if (buffer.type != type || buffer.dims != expected) {
    refuse(name, "be " + describe(type, expected), buffer);
  }
  return buffer.data;
}

bool Buffers::next_is_present() const {
  const Shape& dims = buffers_.at(next_).dims;
  return std::find(dims.begin(), dims.end(), 0) == dims.end();
}

void Buffers::skip_absent(const char* name) {
  if (next_is_present()) refuse(name, "be empty in this call", buffers_[next_]);
  ++next_;
}

}  // namespace jax_attn
