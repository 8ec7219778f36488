#include "common/buffers.h"

#include <algorithm>
#include <cctype>
#include <functional>
#include <map>
#include <numeric>

namespace jax_attn {
namespace {

// Streams are avoided: their locale state breaks when a process holds two C++ runtimes.
template <class Dims>
std::string describe(ffi::DataType type, const Dims& dims) {
  const std::map<ffi::DataType, const char*> names = {
      {ffi::PRED, "bool"},     {ffi::S32, "int32"},   {ffi::U32, "uint32"}, {ffi::F16, "float16"},
      {ffi::BF16, "bfloat16"}, {ffi::F32, "float32"}, {ffi::F64, "float64"}};
  std::string text = std::string(names.count(type) ? names.at(type) : "another type") + "[";
  for (size_t i = 0; i < dims.size(); ++i) text += (i ? ", " : "") + std::to_string(dims[i]);
  return text + "]";
}

[[noreturn]] void refuse(const std::string& name, const std::string& rule,
                         const ffi::AnyBuffer& buffer) {
  throw std::invalid_argument(name + " must " + rule + ", got " +
                              describe(buffer.element_type(), buffer.dimensions()));
}

Element element_of(const char* name, const ffi::AnyBuffer& buffer) {
  if (buffer.element_type() == ffi::F32) return Element::kFloat32;
  if (buffer.element_type() == ffi::BF16) return Element::kBFloat16;
  if (buffer.element_type() == ffi::F16) return Element::kFloat16;
  refuse(name, "be float32, bfloat16 or float16", buffer);
}

}  // namespace

Buffers::Buffers(const CallBuffers& call, size_t operand_count, size_t result_count)
    : rule_(call.rule) {
  if (call.operands.size() != operand_count || call.results.size() != result_count) {
    throw std::invalid_argument("expected " + std::to_string(operand_count) + " operands and " +
                                std::to_string(result_count) + " results, got " +
                                std::to_string(call.operands.size()) + " and " +
                                std::to_string(call.results.size()));
  }
  require(rule_.grid_axes >= 1 && rule_.grid_axes <= kAxes, "a grid must have 1 to 3 axes");
  for (size_t i = 0; i < operand_count; ++i) {
    auto buffer = call.operands.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "every operand must be an array");
    buffers_.push_back(*buffer);
  }
  for (size_t i = 0; i < result_count; ++i) {
    auto buffer = call.results.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "every result must be an array");
    buffers_.push_back(**buffer);
  }
  element();
}

Element Buffers::element() const { return element_of("the first operand", buffers_[0]); }

Element Buffers::cached_element() const { return element_of("a cache", buffers_[first_cached_]); }

int64_t Buffers::examples() const {
  return std::accumulate(leading_.begin(), leading_.end() - rule_.has_groups, int64_t{1},
                         std::multiplies<>());
}

int64_t Buffers::extent(std::string_view axis, int index) const {
  const Axis* known = find(axis, index);
  return known ? known->extent : 0;
}

void Buffers::read_grid(std::string_view axis, int64_t (&extents)[kAxes]) const {
  const bool is_known = find(axis, kAxes - 1);
  for (int a = 0; a < kAxes; ++a)
    extents[a] = a < kAxes - rule_.grid_axes ? is_known : extent(axis, a);
}

PairLayout Buffers::pair_layout(const std::string& name, Divisor query_block,
                                Divisor key_block) const {
  const auto found = broadcasts_.find(name);
  if (found == broadcasts_.end()) return {};
  const ffi::AnyBuffer& buffer = buffers_[found->second];
  const auto dims = buffer.dimensions();

  PairLayout layout{};
  layout.example_run = layout.examples = 1;
  bool is_whole = true;  // along the batch axes since the last that is not 1
  for (size_t a = leading_.size() - rule_.has_groups; a-- > 0;) {
    if (layout.examples == 1) {
      layout.example_run *= leading_[a] / dims[a];
    } else if (dims[a] != 1 && !(is_whole && dims[a] == leading_[a])) {
      refuse(name, "have all examples between its first and last batch axis that is not 1", buffer);
    } else {
      is_whole &= dims[a] == leading_[a];
    }
    layout.examples *= dims[a];
  }
  const int64_t heads = dims[leading_.size()], keys = dims.back();
  const int64_t queries = dims[leading_.size() + rule_.grid_axes];
  const auto fits = [&](int64_t size, const char* tokens, const Divisor& block) {
    return size == 1 || size == ceil_div(extent(tokens, kAxes - 1), block.value());
  };
  if (!fits(queries, "*queries", query_block) || !fits(keys, "*keys", key_block)) {
    refuse(name, "have one entry, or one for each block, along queries and along keys", buffer);
  }
  layout.query_block = query_block;
  layout.key_block = key_block;
  layout.heads = groups() * heads;
  layout.head_run = extent("heads") / heads;
  layout.query_stride = queries == 1 ? 0 : keys;
  layout.key_stride = keys == 1 ? 0 : 1;
  layout.matrix_size = queries * keys;
  return layout;
}

const Buffers::Axis* Buffers::find(std::string_view name, int index) const {
  for (const Axis& axis : known_) {
    if (axis.index == index && axis.name == name) return &axis;
  }
  return nullptr;
}

std::vector<Buffers::Axis> Buffers::axes_of(const Operand& operand) const {
  std::vector<Axis> axes;
  axes.reserve(2 * kAxes);
  for (size_t start = 0; start < operand.axes.size();) {
    const std::string_view name = operand.axes.substr(start, operand.axes.find(' ', start) - start);
    start += name.size() + 1;
    if (name[0] != '*') axes.push_back({name, 0, 0});
    for (int a = kAxes - rule_.grid_axes; name[0] == '*' && a < kAxes; ++a)
      axes.push_back({name, a, 0});
  }
  return axes;
}

void* Buffers::take_one(const Operand& operand, const char* role, bool is_present) {
  const ffi::AnyBuffer& buffer = buffers_[next_++];
  const auto fail = [&](const std::string& rule) {
    refuse(std::string(operand.name) + role, rule, buffer);
  };
  if (!is_present) {
    if (buffer.element_count() > 0) fail("be empty in this call");
    return nullptr;
  }

  const auto dims = buffer.dimensions();
  const std::vector<Axis> axes = axes_of(operand);
  if (next_ == 1) {
    const size_t least = axes.size() + rule_.has_groups;
    if (dims.size() < least) fail("have at least " + std::to_string(least) + " axes");
    leading_.assign(dims.begin(), dims.end() - axes.size());
  }
  const size_t rank = leading_.size() + axes.size();
  if (dims.size() != rank) fail("have " + std::to_string(rank) + " axes");

  Shape shape = leading_;
  shape.reserve(rank);
  for (const auto& [name, index, _] : axes) {
    const int64_t first = std::isdigit(name[0]) ? std::stoi(std::string(name)) : dims[shape.size()];
    if (!find(name, index)) known_.push_back({name, index, first});
    shape.push_back(extent(name, index));
  }
  if (operand.presence == Operand::kBroadcast) {
    broadcasts_[std::string(operand.name) + role] = next_ - 1;
    const size_t batch_rank = leading_.size() - rule_.has_groups;
    for (size_t a = 0; a < rank; ++a) {
      const bool fits =
          a < batch_rank ? shape[a] % dims[a] == 0 : a >= leading_.size() && dims[a] == 1;
      if (fits) shape[a] = dims[a];
    }
  }
  if (operand.type == Operand::kCached && first_cached_ == 0) first_cached_ = next_ - 1;
  const ffi::DataType types[] = {buffers_[0].element_type(),
                                 buffers_[first_cached_].element_type(),
                                 ffi::F32,
                                 ffi::PRED,
                                 ffi::S32,
                                 ffi::U32};
  if (buffer.element_type() != types[operand.type] ||
      !std::equal(shape.begin(), shape.end(), dims.begin())) {
    fail("be " + describe(types[operand.type], shape));
  }
  return buffer.untyped_data();
}

}  // namespace jax_attn
